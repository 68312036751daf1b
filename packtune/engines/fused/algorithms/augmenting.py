"""Random changes to the images of PPG's auxiliary phase."""

import numpy as np

from packtune.hyperparameters.env_facts import EnvFacts

# As parts of an image's side: the padding that is cropped from, and a cut-out's least and most.
_PADDING, _CUT = 1 / 16, (1 / 8, 3 / 8)


def augment(observations: np.ndarray, env: EnvFacts, generator: np.random.Generator) -> None:
    """In place, on flat uint8 images [B, size]. Each has one chance in three of a crop from its
    padded self, and one of a cut-out in a random colour."""
    images = observations.reshape(-1, *env.shape)
    images = images.transpose(0, 3, 1, 2) if env.channels_last else images
    channels, sides = images.shape[1], np.array(images.shape[2:])
    (height, width), pads = sides, np.ceil(sides * _PADDING).astype(int)
    least, most = (np.ceil(sides * part).astype(int) for part in _CUT)
    for image, kind in zip(images, generator.integers(3, size=len(images)), strict=True):
        if kind == 1:
            top, left = generator.integers(2 * pads + 1)
            padded = np.pad(image, [(0, 0), (pads[0], pads[0]), (pads[1], pads[1])])
            image[:] = padded[:, top : top + height, left : left + width]
        elif kind == 2:
            size = generator.integers(least, most + 1)
            top, left = generator.integers(sides - size + 1)
            colour = generator.integers(256, size=(channels, 1, 1))
            image[:, top : top + size[0], left : left + size[1]] = colour
