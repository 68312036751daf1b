"""Divides the envs of one simulator among the runs of a stack."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.draws import Draws
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.saved_envs import joined_parts, parts_of
from packtune.engines.fused.envs.steps import InfoDefaults, Steps
from packtune.engines.fused.members import Member
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.seeding import Stream, derived_seed
from packtune.envs.building.builder import mask_of
from packtune.envs.failures import EnvFailure, call_env
from packtune.envs.granted_gpu import granted_device
from packtune.envs.simulators.process import SimulatorProcess
from packtune.envs.simulators.simulator import Simulator, Step, Wanted
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.run_envs import SavedEnvs
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.hyperparameters.groups.agents import with_state
from packtune.hyperparameters.groups.policy_gradient import PolicyGradientParams
from packtune.search_spaces.configs import Run, RunEnv, digest

_SHARED = "its envs were part of a simulator that other runs shared"


class SimulatorEnvs:
    """The `StackEnvs` of a simulator. The run in slot i has the i-th `count` of its envs.

    All envs step together, so those of a run that has ended get an action of 0, or a legal one.
    """

    def __init__(self, source: "SimulatorSource", wanted: Wanted) -> None:
        self.facts, self._source, self._wanted = source.facts, source, wanted
        self._count, self._runs = wanted.envs // source.runs, source.runs
        self._simulator: Any = None
        self._first: Arrays | None = None
        self._places: tuple[list[int], list[int]] = [], []
        self._mask = mask_of(source.run.env)

    def _call(self, method: str, *arguments: Any) -> Any:
        source, mask = self._source, self._mask
        if self._simulator is None:
            wanted = self._wanted._replace(seed=derived_seed(source.seed, Stream.PROCESS))
            build = Simulator, source.run.env, wanted
            self._simulator = call_env(source.watch, "", *build, mask=mask)
        return call_env(source.watch, "", getattr(self._simulator, method), *arguments, mask=mask)

    def open(self, member: Member) -> Arrays:
        """The first call after a rollout resets all envs, since a simulator has one seed."""
        if self._first is None:
            seed = derived_seed(self._source.seed, member.env_stream, member.steps)
            observations, info = self._call("reset", seed)
            found = info | {"observation": observations}
            self._first = {name: each.cpu().numpy() for name, each in found.items()}
            self._first["done"] = np.zeros(self._wanted.envs, bool)
            self._masks = info.get(MASK)
        first = min(member.slot, self._runs - 1) * self._count
        return {name: each[first : first + self._count] for name, each in self._first.items()}

    def reopen(self, member: Member, saved: bytes) -> None:
        (part, *_), way = parts_of(saved, self._count), self.facts.saving
        if part.kind != way:
            raise EnvFailure(self.facts.why_unsaved or "the env is now saved in another way")
        self.open(member)
        first, self._first = self._first, None
        self._call("restore", way, part.content)
        self._first = first  # The stack's padding opens next, and must not reset it.

    def save(self, member: Member) -> bytes | None:
        with contextlib.suppress(EnvFailure):
            if way := self.facts.saving:
                return joined_parts([SavedEnvs(way, 0, self._count, self._call("save", way))])
        return None

    def is_movable(self, member: Member) -> bool:
        return False

    def noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """An empty row for each step, since a simulator has generators of its own."""
        return torch.empty(steps, 0)

    def begin(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> None:
        self._first, self._steps, self.seconds = None, list[Step](), 0.0
        rows = [row for row, each in enumerate(members) if each.active and not each.failure]
        slots = [min(each.slot, self._runs - 1) for each in members]
        if (rows, slots) != self._places:
            self._places, self._is_whole = (rows, slots), rows == slots == list(range(self._runs))
            self._rows, self._slots, self._playing = (
                to_device(np.array(each, np.int64), self._wanted.device)
                for each in (rows, slots, [slots[row] for row in rows])
            )

    def step(self, step: int, actions: Tensor) -> Tensor:
        flat = actions.reshape(len(actions), self._count, -1).float()
        if not self._is_whole:
            flat = self._idle(flat).index_copy_(0, self._playing, flat[self._rows])
        began = time.perf_counter()
        result = self._call("step", flat.flatten(0, 1))
        self.seconds += time.perf_counter() - began
        self._masks = result.info.get(MASK)
        observations, *outcome = tree_map_only(Tensor, self._by_run, result)
        self._steps.append(Step(observations.new_empty(0), *outcome))
        return observations

    def _idle(self, like: Tensor) -> Tensor:
        idle = like.new_zeros(self._runs, *like.shape[1:])
        if self._masks is not None:
            masks = self._masks.view(self._runs, self._count, -1).split(list(self.facts.choices), 2)
            for choice, legal in enumerate(masks):
                idle[..., choice] = legal.byte().argmax(2)
        return idle

    def _by_run(self, values: Tensor) -> Tensor:
        values = values.unflatten(0, (self._runs, self._count))
        return values if self._is_whole else values[self._slots]

    def signals(self, step: int, names: Sequence[str]) -> Tensors:
        latest = self._steps[-1]
        return {
            name: latest.terminated | latest.truncated if name == "done" else latest.info[name]
            for name in names
        }

    def finish(self, state: Tensors) -> Steps:
        steps, self._steps = self._steps, []
        _, *outcomes, infos = zip(*steps, strict=True)
        rewards, scores, terminated, truncated = (torch.stack(each, 1) for each in outcomes)
        info = {name: torch.stack([each[name] for each in infos], 1) for name in infos[0]}
        return Steps.following(state, rewards, scores, terminated, truncated, info)

    def close(self) -> None:
        if self._simulator is not None:
            with contextlib.suppress(EnvFailure):
                self._call("close")


class _EnvsApart(SimulatorEnvs):
    """The envs of an evaluation. Training's simulator cannot step some envs and hold the others."""

    def _call(self, method: str, *arguments: Any) -> Any:
        source = self._source
        if self._simulator is None:
            wanted = self._wanted._replace(seed=derived_seed(source.seed, Stream.EVALUATION))
            maker = f"{__name__}:{_ThroughArrays.__name__}"
            try:
                self._simulator = SimulatorProcess(
                    maker, source.run.env, source.watch.seconds, wanted
                )
            except BadInput as error:
                raise EnvFailure(self._mask.text(str(error))) from None
        answer = self._simulator.call(method, *_as_arrays(arguments))
        return _as_tensors(answer, self._wanted.device)

    def close(self) -> None:
        if self._simulator is not None:
            self._simulator.close()


class _ThroughArrays:
    """A `Simulator` in a process of its own, whose tensors travel as numpy's arrays."""

    def __init__(self, env: RunEnv, wanted: Wanted) -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self._simulator, self._device = Simulator(env, wanted), wanted.device

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._simulator, name)
        return lambda *arguments: _as_arrays(method(*_as_tensors(arguments, self._device)))


def _as_arrays(tensors: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.cpu().numpy().copy(), tensors)


def _as_tensors(arrays: Any, device: torch.device) -> Any:
    return tree_map_only(np.ndarray, lambda each: to_device(each, device), arrays)


class SimulatorSource(EnvSource):
    """The source of a simulator, which is built when its first envs are opened."""

    on_device = True

    @staticmethod
    def suits(run: Run) -> bool:
        return bool(run.env.facts.simulation)

    def __init__(self, run: Run, runs: int, watch: StallWatch) -> None:
        super().__init__(run, runs, watch)
        facts, params = run.env.facts, run.params
        assert facts.simulation
        granted_device(facts.needs_gpu)
        self._simulation, self.action_space = facts.simulation, facts.simulation.spaces[1]
        has_value_mlp = isinstance(params, PolicyGradientParams) and not params.vf_share_layers
        if facts.simulation.critic_size and has_value_mlp and params.is_all_mlp:
            facts = facts if facts.images else with_state(facts, facts.simulation.critic_size)
        self.facts = replace(facts, saving=None, why_unsaved=_SHARED) if runs > 1 else facts
        self.seed, self._kind, self._opened = run.seed, SimulatorEnvs, list[SimulatorEnvs]()

    def meet(self, runs: Sequence[Run]) -> None:
        if runs[1:]:
            self.seed = int(digest([run.seed for run in runs]), 16)
            self.neighbours = [run.run_id for run in runs]

    def envs(self, count: int, info: InfoDefaults, draws: Draws) -> SimulatorEnvs:
        facts, uint8 = self.facts, self.run.params.keeps_uint8(self.facts)
        form = self._simulation.mode, bool(facts.without_state), uint8, info
        self._opened.append(self._kind(self, Wanted(self.runs * count, 0, draws.device, *form)))
        return self._opened[-1]

    def for_evaluation(self, run: Run) -> Self:
        source = self.like(run)
        source.seed, source._kind = self.seed, _EnvsApart
        return source

    def close(self) -> None:
        while self._opened:
            self._opened.pop().close()
