"""Runs a CNN or a user's torch module on rows of a stack's weight matrix, one row after another."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from packtune.engines.encoders import Encoder, UserCode, mlp, orthogonal
from packtune.engines.fused.nets.base import TWIN_HEADS, HeadLayout, Heads
from packtune.engines.fused.nets.mlp import VECTOR
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.stackable import StackableParams

# The prefix of the weights on which only the true value depends.
_VALUE = "value"
# The hidden layers in which a Q net joins an encoder's features with the action.
_JOINING_WIDTHS = (256, 256)


class ActorCritic(nn.Module):
    """One run's policy and value net: linear heads on an encoder's features."""

    def __init__(
        self, params: StackableParams, env: EnvFacts, layout: HeadLayout, code: UserCode
    ) -> None:
        super().__init__()
        self._layout = layout
        self.encoder = Encoder(params, env, code)
        features = self.encoder.features
        # Small, so that a new policy is close to uniform.
        self.policy_head = orthogonal(nn.Linear(features, layout.outputs), 0.01)
        if layout.free_outputs:
            self.log_std = nn.Parameter(torch.zeros(layout.free_outputs))
        if layout.auxiliary_value:
            self.auxiliary_head = orthogonal(nn.Linear(features, 1), 0.1)
        if not layout.shared:
            self.value_encoder = Encoder(params, env, code, params.critic)
            features = self.value_encoder.features
        self.value_head = orthogonal(nn.Linear(features, 1), 0.1 if layout.auxiliary_value else 1)

    def forward(self, seen: Tensor, policy: bool = True, value: bool = True) -> list[Tensor]:
        """Returns the fields of `Heads` that are asked for, without their axis of runs."""
        layout, heads = self._layout, []
        if policy or layout.shared:
            features = self.encoder(seen)
        if policy:
            outputs = [self.policy_head(features)]
            if layout.free_outputs:
                outputs.append(self.log_std.expand(len(seen), -1))
            heads.append(torch.cat(outputs, dim=1).T)
        if value and not layout.shared:
            heads.append(self.value_head(self.value_encoder(seen))[:, 0])
        elif value:
            heads.append(
                self.value_head(features.detach() if layout.auxiliary_value else features)[:, 0]
            )
        if policy and value and layout.auxiliary_value:
            heads.append(self.auxiliary_head(features)[:, 0])
        return heads


class QNet(nn.Module):
    """Q of rows that hold a flat observation and then an action.

    The encoder reads both as one vector if it can. One that needs the observation's own shape, as
    a CNN does, reads that alone, and an MLP reads its features and the action.
    """

    def __init__(self, params: StackableParams, env: EnvFacts, code: UserCode) -> None:
        super().__init__()
        self._size = env.observation_size
        both = _reading_actions(params, env, code)
        self.encoder = both or Encoder(params, env, code, params.critic)
        joined = self.encoder.features + env.axes
        self.join = None if both else mlp(joined, _JOINING_WIDTHS, "relu", layer_norm=False)
        self.head = nn.Linear(self.encoder.features if both else _JOINING_WIDTHS[-1], 1)

    def forward(self, rows: Tensor) -> Tensor:
        if self.join is None:
            return self.head(self.encoder(rows))
        features = self.encoder(rows[:, : self._size])
        actions = rows[:, self._size :].to(features.dtype)
        return self.head(self.join(torch.cat([features, actions], dim=1)))


def _reading_actions(params: StackableParams, env: EnvFacts, code: UserCode) -> Encoder | None:
    """The critic's encoder, built for an observation and an action, if it then reads the action."""
    if ":" not in (params.critic or params.model):
        return None
    try:
        with _seeded(0), torch.enable_grad():
            trial = Encoder(params, env, code, params.critic, env.axes)
            rows = torch.rand(64, env.observation_size + env.axes, requires_grad=True)
            features = trial(rows)
            (slopes,) = torch.autograd.grad(features, rows, torch.rand_like(features))
    except Exception:
        return None
    reads_all = slopes[:, env.observation_size :].any(dim=0).all()
    return Encoder(params, env, code, params.critic, env.axes) if reads_all else None


class TwinQ(nn.Module):
    """One run's two Q nets, with the results of `ActorCritic` under `TWIN_HEADS`."""

    def __init__(self, params: StackableParams, env: EnvFacts, code: UserCode) -> None:
        super().__init__()
        self.first, self.second = (QNet(params, env, code) for _ in range(2))

    def forward(self, rows: Tensor, policy: bool = True, value: bool = True) -> list[Tensor]:
        first = [self.first(rows).T] if policy else []
        return [*first, self.second(rows)[:, 0]] if value else first


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _as_stored(weight: Tensor) -> Tensor:
    """A weight as the flat row holds it: a convolution's has channels last, as its inputs do."""
    return weight.permute(0, 2, 3, 1) if weight.dim() == 4 else weight


class ModuleNet:
    """The `Net` of every model but `mlp`. It calls one torch module with each run's weights.

    A module's buffers and frozen parameters are constants, the same in every run.
    """

    def __init__(
        self,
        params: StackableParams,
        env: EnvFacts,
        layout: HeadLayout,
        folder: Path,
        device: torch.device,
        notes: list[str] | None = None,
        objects: Mapping[str, Any] | None = None,
    ) -> None:
        code = UserCode(folder, objects or {})
        self._build = lambda: self.module(params, env, layout, code)
        with _seeded(0):
            self._net = self._build().eval()
        learnt = {name: each for name, each in self._net.named_parameters() if each.requires_grad}
        tensors = dict(self._net.named_parameters()) | dict(self._net.named_buffers())
        self._constants = {n: each.to(device) for n, each in tensors.items() if n not in learnt}
        self._shapes = {name: _as_stored(each).shape for name, each in learnt.items()}
        sizes = [shape.numel() for shape in self._shapes.values()]
        # Each piece is followed by its padding.
        self._pieces = [part for size in sizes for part in (size, -size % VECTOR)]
        self.size = sum(self._pieces)

    @staticmethod
    def module(
        params: StackableParams, env: EnvFacts, layout: HeadLayout, code: UserCode
    ) -> nn.Module:
        """Build one run's nets, with new weights."""
        return ActorCritic(params, env, layout, code)

    def of_one_run(self, row: Tensor, seen: Tensor, **wanted: bool) -> list[Tensor]:
        """The fields of `Heads` for one run, by a plain call with views of `row` as the weights."""
        return functional_call(self._net, self._named(row), (seen,), wanted)

    def _named(self, row: Tensor) -> dict[str, Tensor]:
        named = {
            name: each.to(row.dtype) if each.is_floating_point() else each
            for name, each in self._constants.items()
        }
        pieces = row.split(self._pieces)[::2]
        for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True):
            view = piece.view(shape)
            named[name] = view.permute(0, 3, 1, 2) if len(shape) == 4 else view
        return named

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        with _seeded(int(generator.integers(2**63))):
            fresh = dict(self._build().named_parameters())
        row = torch.zeros(self.size)
        views = self._named(row)
        for name in self._shapes:
            views[name].copy_(fresh[name].detach())
        return row.numpy()

    def _call_each_run(
        self, runs: list[dict[str, Tensor]], observations: Tensor, **wanted: bool
    ) -> list[Tensor]:
        results = [
            functional_call(self._net, named, (seen,), wanted)
            for named, seen in zip(runs, observations, strict=True)
        ]
        return [torch.stack(column) for column in zip(*results, strict=True)]

    def forward(self, weights: Tensor, observations: Tensor) -> Heads:
        return Heads(*self._call_each_run([self._named(row) for row in weights], observations))

    def policy(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        runs = [self._named(row) for row in weights]
        return lambda seen: self._call_each_run(runs, seen, value=False)[0]

    def policy_and_values(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """As `policy`, with the value as one more output."""
        runs = [self._named(row) for row in weights]

        def both(seen: Tensor) -> Tensor:
            outputs, values, *_ = self._call_each_run(runs, seen)
            return torch.cat([outputs, values[:, None]], dim=1)

        return both

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        return self._call_each_run(
            [self._named(row) for row in weights], observations, policy=False
        )[0]

    def value_weights(self) -> Tensor:
        row = torch.zeros(self.size)
        for name, view in self._named(row).items():
            if name.startswith(_VALUE) and name in self._shapes:
                view.fill_(1)
        return row > 0

    def log_std_biases(self, weights: Tensor, axes: int) -> Tensor:
        named = self._named(weights[0])
        return named.get("log_std", named["policy_head.bias"])[-axes:]

    def named_policy(self, weights: Tensor) -> dict[str, Tensor]:
        """The module's state dict, without what only the value needs."""
        named = self._named(weights[0])
        return {name: each for name, each in named.items() if not name.startswith(_VALUE)}

    @torch.no_grad()
    def set_named_policy(self, weights: Tensor, named: dict[str, Tensor]) -> None:
        """Load what `named_policy` returned into one run's weights.

        The constants are set too, for every run, since a module may draw them at random.
        """
        for name, view in self.named_policy(weights).items():
            self._constants.get(name, view).copy_(named[name].reshape(view.shape))

    def runs_in_cache(self, samples: int) -> int:
        return 1


class ModuleCritics(ModuleNet):
    """The two Q nets of SAC and TD3, from the config's `critic` or else its `model`."""

    def __init__(
        self,
        params: StackableParams,
        env: EnvFacts,
        folder: Path,
        device: torch.device,
        notes: list[str] | None = None,
        objects: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(params, env, TWIN_HEADS, folder, device, notes, objects)

    @staticmethod
    def module(
        params: StackableParams, env: EnvFacts, layout: HeadLayout, code: UserCode
    ) -> nn.Module:
        return TwinQ(params, env, code)
