"""The nets that turn an observation into features, for both engines."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from packtune.errors import BadInput, describe_error
from packtune.hyperparameters.env_facts import NATURE_LAYERS, EnvFacts
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.user_code import load_attribute

# These act differently in training, so the learner would not see the policy that sampled.
_TRAIN_ONLY_LAYERS = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float) -> nn.Module:
    """Give a layer orthogonal weights and a zero bias, and return it."""
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def _with_dense(layers: list[nn.Module], image: Sequence[int], hidden: int) -> nn.Sequential:
    net = nn.Sequential(*layers, nn.Flatten())
    dense = nn.Linear(net(torch.zeros(1, *image)).shape[1], hidden)
    return net.extend([orthogonal(dense, math.sqrt(2)), nn.ReLU(inplace=True)])


def nature_cnn(image: Sequence[int], channels: Sequence[int], hidden: int) -> nn.Module:
    """The convolutional encoder of the DQN paper in Nature (Mnih et al. 2015)."""
    layers: list[nn.Module] = []
    for before, width, window in zip([image[0], *channels], channels, NATURE_LAYERS, strict=False):
        layers += [
            orthogonal(nn.Conv2d(before, width, *window), math.sqrt(2)),
            nn.ReLU(inplace=True),
        ]
    return _with_dense(layers, image, hidden)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.second(self.first(inputs.relu()).relu_())


def impala_cnn(image: Sequence[int], channels: Sequence[int], hidden: int) -> nn.Module:
    """IMPALA's residual encoder (Espeholt et al. 2018).

    For each of `channels` it has a convolution, a pooling and two residual blocks.
    """
    layers: list[nn.Module] = []
    for before, width in zip([image[0], *channels], channels, strict=False):
        layers += [nn.Conv2d(before, width, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)]
        layers += [_Residual(width), _Residual(width)]
    return _with_dense([*layers, nn.ReLU()], image, hidden)


def _interleaved(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy [B, C, H, W] to [B, H, W, C], in which layout convolutions run up to twice as fast.

    A copy for each channel is faster than one permuting copy.
    """
    result = images.new_empty(len(images), *images.shape[2:], images.shape[1], dtype=dtype)
    for channel, plane in enumerate(images.unbind(1)):
        result[..., channel] = plane
    return result


class Encoder(nn.Module):
    """Wraps a built-in CNN or a user's module, so that it takes flat observations.

    It maps [B, size] -> [B, features], in the dtype of the weights. The wrapped net gets an image
    as [B, channels, height, width], and uint8 scaled to 0 to 1.
    """

    def __init__(self, params: StackableParams, env: EnvFacts, folder: Path) -> None:
        super().__init__()
        self._env, shape = env, env.image or env.shape
        build = {"nature_cnn": nature_cnn, "impala_cnn": impala_cnn}.get(params.model)
        if build and env.image_parts:
            self.net: nn.Module = _Mixed(params, env, folder)
        elif build:
            self.net = build(shape, params.cnn_channels, params.cnn_hidden)
        else:
            self.net = load_attribute(params.model, folder)(shape)
        self.features = self._examined()

    def _examined(self) -> int:
        """Check that the net is usable, and return its number of features."""
        if not isinstance(self.net, nn.Module) or not list(self.net.parameters()):
            raise BadInput("expected a torch.nn.Module with parameters")
        for layer in self.net.modules():
            if isinstance(layer, _TRAIN_ONLY_LAYERS):
                raise BadInput(
                    f"its {type(layer).__name__} acts differently in training and in sampling, so "
                    "the learner would not see the policy that acted; use LayerNorm or GroupNorm"
                )
        with torch.no_grad():
            shape = tuple(self(torch.zeros(2, self._env.observation_size)).shape)
        if len(shape) != 2 or shape[0] != 2:
            raise BadInput(f"expected features [2, F] for 2 observations; found the shape {shape}")
        return shape[1]

    def forward(self, observations: Tensor) -> Tensor:
        env = self._env
        inputs = observations.reshape(-1, *env.shape)
        dtype = next(self.net.parameters()).dtype
        if env.image and not env.channels_last:
            inputs = _interleaved(inputs, dtype)
        else:
            inputs = inputs.to(dtype, copy=env.uint8)
        inputs = inputs.mul_(1 / 255) if env.uint8 else inputs
        return self.net(inputs.permute(0, 3, 1, 2) if env.image else inputs)


class _Mixed(nn.Module):
    """For a Dict or Tuple with images: a CNN for each, and a dense layer on theirs and the rest."""

    def __init__(self, params: StackableParams, env: EnvFacts, folder: Path) -> None:
        super().__init__()
        self.images = nn.ModuleList(Encoder(params, image, folder) for image in env.images)
        # Cut here, the flat observation has its images at the odd places.
        self._cuts = [
            edge for part in env.image_parts for edge in (part.first, part.first + part.size)
        ]
        rest = env.observation_size - sum(part.size for part in env.image_parts)
        joined = len(self.images) * params.cnn_hidden + rest
        self.dense = orthogonal(nn.Linear(joined, params.cnn_hidden), math.sqrt(2))

    def forward(self, observations: Tensor) -> Tensor:
        pieces = observations.tensor_split(self._cuts, dim=1)
        features = [encode(each) for encode, each in zip(self.images, pieces[1::2], strict=True)]
        return self.dense(torch.cat([*features, *pieces[::2]], dim=1)).relu_()


def model_fault(reference: str, env: EnvFacts, folder: Path) -> str | None:
    """Build a user's module for this env, and say what is wrong with it, if anything."""
    try:
        Encoder(StackableParams({"model": reference}), env, folder)
    except BadInput as error:
        return f"{reference}: {error}"
    except Exception as error:
        return (
            f"{reference}, given the shape {env.image or env.shape}, raised {describe_error(error)}"
        )
    return None
