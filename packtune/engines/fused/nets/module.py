"""Runs a CNN or a user's torch module on rows of a stack's weight matrix."""

import functools
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from packtune.engines.encoders import Encoder, UserCode, mlp, orthogonal, plain_tensors
from packtune.engines.fused.nets.base import TWIN_HEADS, HeadLayout, Heads
from packtune.engines.fused.nets.batching import Batch, run_by_run
from packtune.engines.fused.nets.mlp import VECTOR
from packtune.engines.fused.nets.tracing import Untraceable
from packtune.engines.seeding import seeded
from packtune.errors import describe_error
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.stackable import StackableParams

# The prefix of the weights on which only the true value depends.
_VALUE = "value"
_OF_POLICY = ("encoder", "policy_head")
# The hidden layers in which a Q net joins an encoder's features with the action.
_JOINING_WIDTHS = (256, 256)
_TRIAL_SAMPLES, _TRIAL_TOLERANCE = 16, 0.01
# On a CPU the update takes as many runs at a time as keep their activations within this.
_CACHE_BYTES = 2**23


class _Wanted(NamedTuple):
    """Which heads to compute."""

    policy: bool
    value: bool


_ALL, _POLICY, _VALUES = _Wanted(True, True), _Wanted(True, False), _Wanted(False, True)


class ActorCritic(nn.Module):
    """One run's policy and value net: linear heads on an encoder's features."""

    def __init__(
        self, params: StackableParams, env: EnvFacts, layout: HeadLayout, code: UserCode
    ) -> None:
        super().__init__()
        self._layout = layout
        own = params.as_seen(env.without_state or env)
        self._observed = own.observation_size
        self.encoder = Encoder(params, own, code)
        features = self.encoder.features
        # Small, so that a new policy is close to uniform.
        self.policy_head = orthogonal(nn.Linear(features, layout.outputs), 0.01)
        if layout.free_outputs:
            self.log_std = nn.Parameter(torch.zeros(layout.free_outputs))
        if layout.auxiliary_value:
            self.auxiliary_head = orthogonal(nn.Linear(features, 1), 0.1)
        if not layout.shared:
            # A user's model is made for an observation, and need not take a state.
            usual = "mlp" if env.without_state and "model" in params.own_modules else None
            self.value_encoder = Encoder(params, env, code, params.critic or usual)
            features = self.value_encoder.features
        self.value_head = orthogonal(nn.Linear(features, 1), 0.1 if layout.auxiliary_value else 1)

    def forward(self, seen: Tensor, policy: bool = True, value: bool = True) -> list[Tensor]:
        """Returns the fields of `Heads` that are asked for, without their axis of runs."""
        layout, heads = self._layout, []
        if policy or layout.shared:
            features = self.encoder(seen[:, : self._observed] if layout.value_features else seen)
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
        with seeded(0), torch.enable_grad():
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


def _is_recorded() -> bool:
    """Whether torch is compiling or exporting the call, and so wants the module's own code."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _as_stored(weight: Tensor) -> Tensor:
    """A weight as the flat row holds it: a convolution's has channels last, as its inputs do."""
    return weight.permute(0, 2, 3, 1) if weight.dim() == 4 else weight


class ModuleNet:
    """The `Net` of every model but `mlp`. It calls one torch module with each run's weights.

    A module's buffers and frozen parameters are constants, the same in every run. All runs go
    through batched operators, unless its images are large or `notes` gets why they cannot.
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
        with seeded(0):
            self._net = self._build().eval()
        learnt = {name: each for name, each in self._net.named_parameters() if each.requires_grad}
        tensors = dict(self._net.named_parameters()) | dict(self._net.named_buffers())
        self._constants = {n: each.to(device) for n, each in tensors.items() if n not in learnt}
        for layer, name, each in list(plain_tensors(self._net)):
            setattr(layer, name, each.to(device))
        self._copied = [
            f"{path}.{name}"
            for path, part in self._net.named_modules()
            if isinstance(part, Encoder) and part.needs_contiguous_weights
            for name in part.filters()
        ]
        self._shapes = {name: _as_stored(each).shape for name, each in learnt.items()}
        sizes = [shape.numel() for shape in self._shapes.values()]
        # Each piece is followed by its padding.
        self._pieces = [part for size in sizes for part in (size, -size % VECTOR)]
        self.size = sum(self._pieces)
        self._name = " with ".join(params.own_modules.values()) or params.model
        self._notes = [] if notes is None else notes
        self._stacks = params.stacks and not (env.has_frames and "model" in params.own_modules)
        self._is_compiled, self._bytes_a_sample = params.compile == "torch", 0
        self._is_mlp = params.model == "mlp"
        self._env, self._device, self._batches = env, device, self._new_batches()
        if device.type != "cpu":
            _ = self._is_batched  # It waits for the device, which a CUDA graph may not.

    @functools.cached_property
    def _is_batched(self) -> bool:
        """Found at first use, since a back end may have a kernel for the module."""
        if not self._stacks or self._env.has_frames:
            return False
        with seeded(0), torch.inference_mode(False), torch.enable_grad():
            if fault := self._fault_in_batches():
                self._note(fault)
        return not fault

    def _new_batches(self) -> dict[_Wanted, Batch]:
        return {
            wanted: Batch(functools.partial(self.of_one_run, **wanted._asdict()))
            for wanted in (_ALL, _POLICY, _VALUES)
        }

    @staticmethod
    def _inputs(env: EnvFacts) -> int:
        return env.observation_size

    @staticmethod
    def module(
        params: StackableParams, env: EnvFacts, layout: HeadLayout, code: UserCode
    ) -> nn.Module:
        """Build one run's nets, with new weights."""
        return ActorCritic(params, env, layout, code)

    def of_one_run(self, row: Tensor, seen: Tensor, **wanted: bool) -> list[Tensor]:
        """The fields of `Heads` for one run, by a plain call with views of `row` as the weights."""
        return self._call(self._named(row), seen, **wanted)

    def _call(self, named: dict[str, Tensor], seen: Tensor, /, **wanted: bool) -> list[Tensor]:
        # `contiguous()` would keep a weight of one channel, which still counts as channels last.
        copies = {n: named[n].clone(memory_format=torch.contiguous_format) for n in self._copied}
        return functional_call(self._net, named | copies, (seen,), wanted)

    def _named(self, row: Tensor) -> dict[str, Tensor]:
        named = {
            name: each.to(row.dtype) if each.is_floating_point() else each
            for name, each in self._constants.items()
        }
        # Without the paddings of size 0, each of which would cost a call.
        sizes = [size for place, size in enumerate(self._pieces) if size or place % 2 == 0]
        pieces = iter(row.split(sizes))
        for (name, shape), padding in zip(self._shapes.items(), self._pieces[1::2], strict=True):
            piece, *_ = itertools.islice(pieces, 2 if padding else 1)
            view = piece.view(shape)
            named[name] = view.permute(0, 3, 1, 2) if len(shape) == 4 else view
        return named

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        with seeded(int(generator.integers(2**63))):
            return self._row_of(self._build()).numpy()

    def _row_of(self, net: nn.Module) -> Tensor:
        fresh, row = dict(net.named_parameters()), torch.zeros(self.size)
        views = self._named(row)
        for name in self._shapes:
            views[name].copy_(fresh[name].detach())
        return row

    def _fault_in_batches(self) -> str | None:
        """Why the module cannot be batched, if so. It is tried on one run of fixed weights.

        A trace misses whatever the module does in plain Python, which the comparison then shows.
        """
        device, batch = self._device, self._batches[_ALL]
        row = self._row_of(self._net).to(device).requires_grad_()
        seen = torch.rand(_TRIAL_SAMPLES, self._inputs(self._env)).round().to(device)

        def with_gradient(heads: Sequence[Tensor]) -> tuple[Tensor, ...]:
            flat = torch.cat([each.flatten() for each in heads])
            slopes = torch.linspace(0, 1, len(flat), device=device)
            return flat, *torch.autograd.grad(flat, row, slopes)

        try:
            self._bytes_a_sample = batch.program(row[None], seen[None]).kept_bytes // len(seen)
            if device.type == "meta":
                return None
            found = with_gradient(batch(row[None], seen[None]))
            with seeded(0):
                wanted = with_gradient(self.of_one_run(row, seen))
                draws = np.random.random(), random.random()
        except Untraceable as error:
            return str(error)
        except Exception as error:
            return f"a trial on zeros and ones raised {describe_error(error)}"
        with seeded(0):
            if draws != (np.random.random(), random.random()):
                return "it draws random numbers from numpy or Python, and not from the run's seed"
        for ours, theirs in zip(found, wanted, strict=True):
            if (ours - theirs).norm() > _TRIAL_TOLERANCE * theirs.norm():
                return "its results change from call to call, and not by torch's operators"
        return None

    def _bound(self, weights: Tensor, wanted: _Wanted) -> Callable[[Tensor], Sequence[Tensor]]:
        """A function from observations to the fields of `Heads` that are wanted."""
        if _is_recorded() or not self._is_batched:
            return self._each_run(weights, wanted)
        batch = self._batches[wanted].bound(weights)

        def call(seen: Tensor) -> Sequence[Tensor]:
            try:
                if not _is_recorded():
                    return batch(seen)
            except Untraceable as error:
                self._note(str(error))
            return self._each_run(weights, wanted)(seen)

        return call

    def _each_run(self, weights: Tensor, wanted: _Wanted) -> Callable[[Tensor], list[Tensor]]:
        heads = wanted._asdict()
        runs = [functools.partial(self._call, self._named(row), **heads) for row in weights]

        def call(seen: Tensor) -> list[Tensor]:
            if self._stacks and not _is_recorded():
                return run_by_run(runs, seen)
            results = [run(own) for run, own in zip(runs, seen, strict=True)]
            return [torch.stack(column) for column in zip(*results, strict=True)]

        return call

    def _note(self, fault: str) -> None:
        note = f"{self._name} was called run by run, which is slower: {fault}"
        if note not in self._notes:
            self._notes.append(note)

    def forward(self, weights: Tensor, observations: Tensor) -> Heads:
        return Heads(*self._bound(weights, _ALL)(observations))

    def policy(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        heads = self._bound(weights, _POLICY)
        return lambda seen: heads(seen)[0]

    def policy_and_values(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """As `policy`, with the value as one more output."""
        heads = self._bound(weights, _ALL)

        def both(seen: Tensor) -> Tensor:
            outputs, values, *_ = heads(seen)
            return torch.cat([outputs, values[:, None]], dim=1)

        return both

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        return self._bound(weights, _VALUES)(observations)[0]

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
        """The module's state dict, without what only the value needs.

        An MLP beside a critic has the names of `StackedMlp`, so it loads without that critic.
        """
        named = self._policy_views(weights)
        if self._is_mlp and (free := named.pop("log_std", None)) is not None:
            *_, weight, bias = named
            named[weight] = functional.pad(named[weight], (0, 0, 0, len(free)))
            named[bias] = torch.cat([named[bias], free])
        return named

    def _policy_views(self, weights: Tensor) -> dict[str, Tensor]:
        named = self._named(weights[0])
        if not self._is_mlp:
            return {name: each for name, each in named.items() if not name.startswith(_VALUE)}
        views, index = {name: named[name] for name in named.keys() & {"log_std"}}, -1
        for path, layer in self._net.named_modules():
            if isinstance(layer, nn.Linear | nn.LayerNorm) and path.startswith(_OF_POLICY):
                index += isinstance(layer, nn.Linear)
                names = ("weight", "bias") if isinstance(layer, nn.Linear) else ("gain", "shift")
                for ours, theirs in zip(names, ("weight", "bias"), strict=True):
                    views[f"{index}.{ours}"] = named[f"{path}.{theirs}"]
        return views

    @torch.no_grad()
    def set_named_policy(self, weights: Tensor, named: dict[str, Tensor]) -> None:
        """Load what `named_policy` returned into one run's weights.

        The constants are set too, for every run, since a module may draw them at random.
        """
        views = self._policy_views(weights)
        if self._is_mlp and "log_std" in views:
            *_, weight, bias = views
            biases, free = named[bias].tensor_split([len(views[bias])])
            named = named | {weight: named[weight][: len(biases)], bias: biases, "log_std": free}
        for name, view in views.items():
            self._constants.get(name, view).copy_(named[name].reshape(view.shape))
        self._batches = self._new_batches()  # A trace holds the old constants.

    def runs_in_cache(self, samples: int) -> int:
        """Compiled code is traced run by run, and would grow with each one."""
        if self._is_compiled or not self._is_batched:
            return 1
        return max(_CACHE_BYTES // (self._bytes_a_sample * samples + 16 * self.size), 1)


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

    @staticmethod
    def _inputs(env: EnvFacts) -> int:
        return env.observation_size + env.axes
