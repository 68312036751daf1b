"""The nets that turn an observation into features, for both engines."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from packtune.engines.half_inputs import convert_where_needed
from packtune.engines.seeding import seeded
from packtune.errors import BadInput, suggestion
from packtune.hyperparameters.env_facts import NATURE_LAYERS, SMALL_KERNEL, EnvFacts
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.user_code import load_attribute

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "silu": nn.SiLU}


class UserCode(NamedTuple):
    """Where a user's modules are found: in files under `folder`, or among a program's `objects`."""

    folder: Path = Path()
    objects: Mapping[str, Any] = {}

    def load(self, reference: str) -> Any:
        return load_attribute(reference, self.folder, self.objects)


def plain_tensors(net: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each tensor that is an attribute, but no parameter or buffer, with its layer and name."""
    for layer in net.modules():
        yield from ((layer, n, x) for n, x in vars(layer).items() if isinstance(x, Tensor))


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


def mlp(features: int, hiddens: Sequence[int], activation: str, layer_norm: bool) -> nn.Module:
    """The hidden layers of `model: mlp`, for use beside other modules."""
    net = nn.Sequential()
    for before, width in zip([features, *hiddens], hiddens, strict=False):
        norm = [nn.LayerNorm(width)] if layer_norm else []
        net.extend([nn.Linear(before, width), *norm, _ACTIVATIONS[activation]()])
    return net


def small_cnn(
    image: Sequence[int], channels: Sequence[int], hidden: int, layer_norm: bool
) -> nn.Module:
    """MinAtar's encoder (Young and Tian 2019), with a 3 x 3 convolution for each of `channels`."""
    net, shape = nn.Sequential(), list(image)

    def add(layer: nn.Linear | nn.Conv2d, outputs: list[int]) -> None:
        norm = [nn.LayerNorm(outputs)] if layer_norm else []
        net.extend([orthogonal(layer, math.sqrt(2)), *norm, nn.ReLU()])

    for width in channels:
        before, shape = shape[0], [width, *(side - SMALL_KERNEL + 1 for side in shape[1:])]
        add(nn.Conv2d(before, width, SMALL_KERNEL), shape)
    net.append(nn.Flatten())
    add(nn.Linear(math.prod(shape), hidden), [hidden])
    return net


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


def keywords_of(maker: Callable[..., Any]) -> list[str] | None:
    """The keywords that a user's class or function takes after the shape; None if it takes any."""
    parameters = list(inspect.signature(maker).parameters.values())
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return [each.name for each in parameters[1:] if each.kind is not each.VAR_POSITIONAL]


def _observed(maker: Any, env: EnvFacts) -> tuple[list[slice], EnvFacts]:
    """The columns that a user's class names in `observes`, and the facts of those alone."""
    if (keys := getattr(maker, "observes", None)) is None:
        return [], env
    entries, keys = {each.key: each for each in env.entries}, [keys] if type(keys) is str else keys
    if not entries:
        raise BadInput("`observes` names entries of a Dict observation, and the env's is no Dict")
    if not keys:
        raise BadInput("`observes` names no entry")
    for key in keys:
        if key not in entries:
            raise BadInput(f"the observation has no entry '{key}'; {suggestion(key, entries)}")
    chosen = [entries[key] for key in keys]
    columns = [slice(each.first, each.first + each.size) for each in chosen]
    for part in env.image_parts:
        if columns == [slice(part.first, part.first + part.size)]:
            return columns, env.seeing(part.shape, part.uint8)
    return columns, env.seeing((sum(each.size for each in chosen),))


def _train_only_part(layer: nn.Module) -> str | None:
    """What makes a layer act differently in training, if anything does."""
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase) and layer.dropout:
        return f"{type(layer).__name__} with dropout={layer.dropout}"
    if isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p:
        return f"{type(layer).__name__} with p={layer.p}"
    return type(layer).__name__ if isinstance(layer, nn.modules.batchnorm._BatchNorm) else None


class Encoder(nn.Module):
    """Wraps a built-in net or a user's module, so that it takes flat observations.

    It maps [B, size] -> [B, features], in the dtype of the weights. The wrapped net gets an image
    as [B, channels, height, width], and uint8 times `scale`. `model` stands in for the config's.
    With `actions`, that many numbers follow each observation, and the net gets one vector of both.

    Images, and on the fused engine convolutions' weights, have their channels last in memory. A
    module that fails on those, as `view` does, or that changes its input, gets copies.
    """

    def __init__(
        self,
        params: StackableParams,
        env: EnvFacts,
        code: UserCode,
        model: str | None = None,
        actions: int = 0,
    ) -> None:
        super().__init__()
        model, size = model or params.model, env.observation_size
        maker = code.load(model) if ":" in model else None
        self._columns, env = _observed(maker, env)
        if model == "mlp":
            env = env.seeing((env.observation_size,))
        if actions:
            if env.uint8 or len(env.shape) > 1:
                raise BadInput("an action can be joined only to a vector of floats")
            self._columns += [slice(size, None)] if self._columns else []
            env = env.seeing((env.observation_size + actions,))
        self._env, shape, self.scale = env, env.image or env.shape, 1 / 255
        if maker:
            names, given = keywords_of(maker), params.model_config
            self.net = maker(shape, **{n: given[n] for n in given if names is None or n in names})
        elif model == "mlp":
            self.net = mlp(size, params.fcnet_hiddens, params.fcnet_activation, params.layer_norm)
        elif env.image_parts:
            self.net = _Mixed(params, env, code)
        elif model == "small_cnn":
            self.net = small_cnn(shape, params.cnn_channels, params.cnn_hidden, params.layer_norm)
        else:
            build = nature_cnn if model == "nature_cnn" else impala_cnn
            self.net = build(shape, params.cnn_channels, params.cnn_hidden)
        self._copied_as: torch.memory_format | None = None
        self.needs_contiguous_weights = False
        self.features = self._examined(size + actions)
        if maker and not self.needs_contiguous_weights:
            self._try_as_in_training(size + actions)
        if maker:
            with seeded(0), torch.inference_mode(False), torch.no_grad():
                convert_where_needed(self, params, size + actions)

    def _examined(self, size: int) -> int:
        """Check that the net is usable, and return its number of features."""
        if not isinstance(self.net, nn.Module) or not list(self.net.parameters()):
            raise BadInput("expected a torch.nn.Module with parameters")
        for part in filter(None, map(_train_only_part, self.net.modules())):
            mend = "set it to 0" if "=" in part else "use LayerNorm or GroupNorm"
            raise BadInput(
                f"its {part} acts differently in training and in sampling, so the learner would "
                f"not see the policy that acted; {mend}"
            )
        with torch.inference_mode(False), torch.no_grad():
            zeros = torch.zeros(2, size)
            try:
                shape = tuple(self(zeros).shape)
            except RuntimeError:
                self._copied_as, self.needs_contiguous_weights = torch.contiguous_format, True
                shape = tuple(self(zeros).shape)
        if zeros._version and self._copied_as is None:
            self._copied_as = torch.preserve_format
        if len(shape) != 2 or shape[0] != 2:
            raise BadInput(f"expected features [2, F] for 2 observations; found the shape {shape}")
        return shape[1]

    def _try_as_in_training(self, size: int) -> None:
        """Find the copies that a user's module needs, though it got through the first call."""
        with seeded(0), torch.inference_mode(False), torch.no_grad():
            large = torch.full((2, size), 255.0)  # For such as `if x.max() > 1: x /= 255`.
            with contextlib.suppress(Exception):  # It need not take that value.
                self(large)
            if large._version:
                self._copied_as = torch.preserve_format
            try:
                if filters := self.filters():
                    functional_call(self, filters, (torch.zeros(2, size),))
            except RuntimeError:
                self.needs_contiguous_weights = True

    def filters(self) -> dict[str, Tensor]:
        """Copies of the learnt weights with four axes, laid out as the fused engine passes them."""
        layout = torch.contiguous_format if self.needs_contiguous_weights else torch.channels_last
        return {
            name: each.clone(memory_format=layout)
            for name, each in self.named_parameters()
            if each.requires_grad and each.dim() == 4
        }

    def forward(self, observations: Tensor) -> Tensor:
        inputs = self._inputs(observations)
        if self._copied_as is not None:
            inputs = inputs.clone(memory_format=self._copied_as)
        return self.net(inputs)

    def _inputs(self, observations: Tensor) -> Tensor:
        env = self._env
        if self._columns:
            observations = torch.cat([observations[:, each] for each in self._columns], dim=1)
        inputs = observations.reshape(-1, *env.shape)
        dtype = next(self.net.parameters()).dtype
        if env.has_grids and env.image:
            if not env.channels_last:
                inputs = inputs.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
            inputs = inputs.to(dtype) * self.scale if env.uint8 else inputs.to(dtype)
            return inputs.permute(0, 3, 1, 2)
        if env.image and not env.channels_last:
            inputs = _interleaved(inputs, dtype)
        else:
            inputs = inputs.to(dtype, copy=env.uint8)
        inputs = inputs.mul_(self.scale) if env.uint8 else inputs
        return inputs.permute(0, 3, 1, 2) if env.image else inputs


class _Mixed(nn.Module):
    """For a Dict or Tuple with images: a CNN for each, and a dense layer on theirs and the rest."""

    def __init__(self, params: StackableParams, env: EnvFacts, code: UserCode) -> None:
        super().__init__()
        self.images = nn.ModuleList(Encoder(params, image, code) for image in env.images)
        # Cut here, the flat observation has its images at the odd places.
        self._cuts = [
            edge for part in env.image_parts for edge in (part.first, part.first + part.size)
        ]
        rest = env.observation_size - sum(part.size for part in env.image_parts)
        joined = len(self.images) * params.cnn_hidden + rest
        self.dense = orthogonal(nn.Linear(joined, params.cnn_hidden), math.sqrt(2))
        self.norm = nn.LayerNorm(params.cnn_hidden) if params.layer_norm else nn.Identity()

    def forward(self, observations: Tensor) -> Tensor:
        pieces = observations.tensor_split(self._cuts, dim=1)
        features = [encode(each) for encode, each in zip(self.images, pieces[1::2], strict=True)]
        return self.norm(self.dense(torch.cat([*features, *pieces[::2]], dim=1))).relu_()
