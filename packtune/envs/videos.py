"""Turns the image observations of an episode into an animated GIF."""

import io
from collections.abc import Sequence

import numpy as np

from packtune.hyperparameters.env_facts import EnvFacts

MAX_FRAMES = 3000
# Atari at a frame skip of 4 and Procgen both take 15 steps a second.
_FRAME_MILLISECONDS, _SMALLEST_SIDE = 70, 160


def frame_of(observation: np.ndarray, env: EnvFacts) -> np.ndarray:
    """Turn an image observation into a uint8 video frame.

    Three channels are taken as colours. Of any other number only the last is shown, which is the
    newest of a frame stack.
    """
    image = observation.reshape(env.shape)
    image = image if env.channels_last else image.transpose(1, 2, 0)
    image = image if image.shape[2] == 3 else image[:, :, -1]
    return (image if env.uint8 else image.clip(0, 1) * 255).astype(np.uint8)


def gif(frames: Sequence[np.ndarray], milliseconds: float = _FRAME_MILLISECONDS) -> bytes:
    """Encode frames as a looping GIF. Small frames are enlarged."""
    from PIL import Image

    zoom = max(_SMALLEST_SIDE // min(frames[0].shape[:2]), 1)
    first, *rest = (Image.fromarray(frame.repeat(zoom, 0).repeat(zoom, 1)) for frame in frames)
    content = io.BytesIO()
    first.save(content, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
    return content.getvalue()
