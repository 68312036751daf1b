"""The `Trainer` of the fused engine: runs of one shape, trained as one batched model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from packtune.engines.base import require_same_weights
from packtune.engines.devices import set_up_device
from packtune.engines.fused.algorithms.base import MakeLearner, Update
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.device.cpu_or_gpu import GpuDevice, StackDevice
from packtune.engines.fused.device.transfers import PhaseClock
from packtune.engines.fused.envs.registry import choose_env_source
from packtune.engines.fused.envs.saved_envs import require_plain_envs
from packtune.engines.fused.episodes.evaluations import Evaluations
from packtune.engines.fused.episodes.hooks import HOOKS
from packtune.engines.fused.episodes.summaries import Summariser, Summary
from packtune.engines.fused.members import Member
from packtune.engines.fused.numbers import as_tensors, current_numbers
from packtune.engines.fused.sampling.registry import choose_sampler
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors, policy_names
from packtune.engines.precision import allow_tf32, dtype_name
from packtune.engines.seeding import Stream, generator
from packtune.engines.table import IterationTable
from packtune.engines.trainer import Allocation, Evaluated, PolicyWeights, RunFailure
from packtune.envs.failures import EnvFailure
from packtune.envs.stepping.stalls import StallWatch
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.sections import FinalEvaluation
from packtune.store.runs.buffers import REPLAY
from packtune.store.runs.checkpoints import UNTRUSTED, EngineState


class _Iteration(NamedTuple):
    """An iteration that the device may still be working on. `summary()` waits for it."""

    update: Update
    summary: Callable[[], Summary]
    clock: PhaseClock
    numbers: dict[str, np.ndarray]


class Stack:
    """Holds the runs of one trial, and saves, restores, evaluates and drops them.

    Run i is `members[i]` on the host, and row i of every tensor in `state`. The stack leaves the
    rest to parts that it chooses once: the `algorithm` learns, the `sampler` plays the envs, hooks
    react to finished episodes, and a `StackDevice` hides whether this is a CPU or a GPU.
    """

    def __init__(
        self,
        algorithm: MakeLearner,
        runs: Sequence[Run],
        allocation: Allocation,
        saved: Mapping[str, EngineState],
        watch: StallWatch,
    ) -> None:
        self.members = [Member(run) for run in runs]
        self._rows = {run.key: row for row, run in enumerate(runs)}
        self._params = params = self.members[0].params
        modes = *params.learner_precisions.values(), params.inference_precision
        self._process = set_up_device(allocation.share, allocation.simulated, *modes)
        allow_tf32(params.precision)
        self._device = GpuDevice() if self._process.on_gpu_path else StackDevice()
        self._source = choose_env_source(runs[0], len(runs), watch)
        self._source.meet(runs)
        self.inexact: dict[str, str | None] = {}
        self.state: Tensors = {}
        self._episode_names: list[str] = []
        try:
            self._choose_parts(algorithm, max(allocation.padded_size - len(runs), 0))
            self._fill_state(saved)
        except BaseException:
            for member in self.members:
                member.close()
            self._source.close()
            raise

    def _choose_parts(self, algorithm: MakeLearner, padding: int) -> None:
        source, process, run = self._source, self._process, self._source.run
        setup = StackSetup(
            source.facts,
            source.action_space,
            run.env.folder,
            process.device,
            process.on_gpu_path,
            has_schedules=bool(run.config.schedule),
            objects=run.env.objects,
            agent_spaces=source.agent_spaces,
            watch=source.watch,
        )
        each_params = [each.params for each in self.members] + [self._params] * padding
        self.algorithm = algorithm(each_params, setup)
        self.sampler = choose_sampler(self.algorithm, source)
        hooks = (kind() for kind in HOOKS)
        self._hooks = [hook for hook in hooks if any(map(hook.is_wanted, each_params))]
        envs = self.sampler.counted_envs
        self._summariser = Summariser(self.algorithm.backend.reductions, source.metrics, envs)
        self._evaluations = Evaluations(self.algorithm, source)
        self._needs_one_size = self.algorithm.backend.needs_one_size or source.needs_one_size
        if self._needs_one_size:
            self.members += [Member(run, active=False) for _ in range(padding)]
        self.notes, self._first_size = setup.notes, len(self.members)
        self.warm_up_iterations = 2 if self.algorithm.graphs.enabled else 1

    def _fill_state(self, saved: Mapping[str, EngineState]) -> None:
        rows = [
            self._initial_row(member, slot, saved.get(member.run.key) if member.active else None)
            for slot, member in enumerate(self.members)
        ]
        self.state = {
            name: torch.tensor(np.stack([row[name] for row in rows]), device=self._process.device)
            for name in rows[0]
        }
        self._process.confirm(self.state["weights"])
        self._is_all_in_state = (
            self.sampler.keeps_envs_in_state and not self.algorithm.changes_members
        )
        may_go_ahead = self._is_all_in_state and not self.algorithm.setup.has_schedules
        self._device.prepare(self.state, len(self._rows) if may_go_ahead else 0)
        self.works_ahead, self.reports_tables = self._device.works_ahead, self._device.keeps_rows
        self._has_lost_envs = False

    def _initial_row(self, member: Member, slot: int, saved: EngineState | None) -> Arrays:
        """Set up a run, anew or from its checkpoint. Returns its part of the state."""
        member.slot = slot
        for kind in HOOKS:
            member.experience |= kind().initial_experience(member.params)
        if saved:
            return self._restored(member, saved)
        arrays = self._new_episodes(member) | self.sampler.initial_state()
        weights_stream = generator(member.run.seed, Stream.WEIGHTS)
        arrays |= self.algorithm.initial_state(member.params, weights_stream)
        for hook in self._hooks:
            arrays |= hook.initial_state(arrays)
        return arrays

    def _new_episodes(self, member: Member) -> Arrays:
        """Envs that a stack shares cannot start anew for one run, so a copied run takes them on."""
        if self.state and self._source.neighbours:
            row = self._device.settled_row(self.state, self._rows[member.run.key])
            return {name: row[name] for name in self._episode_names}
        arrays = self.sampler.start_envs(member) | self._summariser.initial_state()
        self._episode_names = list(arrays)
        return arrays

    def _restored(self, member: Member, saved: EngineState) -> Arrays:
        """Load a checkpoint. If its envs do not load, begin new episodes and note the resume."""
        member.restore(saved)
        if replay := self.algorithm.replay:
            replay.restore(member, saved[REPLAY])
        arrays = self._summariser.restored(saved["arrays"], saved.get("metrics", []))
        reason = self._source.facts.why_unsaved
        fault = reason and f"it began new episodes when it was resumed, since {reason}"
        if self.state and self._source.neighbours:
            fault = "it went on in its own envs when it copied another run's state"
        if saved["envs"] is not None:
            try:
                if saved.get(UNTRUSTED):
                    require_plain_envs(saved["envs"])
                self.sampler.reopen(member, saved["envs"])
                return arrays
            except EnvFailure as failure:
                fault = f"its saved envs did not load, so it began new episodes: {failure}"
        self.inexact[member.run.key] = fault
        return arrays | self._new_episodes(member)

    def iterate(self) -> IterationTable:
        return self._device.iterate(self._begin_iteration, self._finish_iteration)

    def _begin_iteration(self) -> _Iteration:
        """Give the device all of an iteration's work. A GPU is still at it when this returns."""
        members, state, clock = self.members, self.state, PhaseClock(self._process.device)
        for member in members:
            if member.scheduled_names or self.algorithm.setup.has_schedules:
                member.follow_schedule()
        current = current_numbers(members)
        for hook in self._hooks:
            hook.before_iteration(members, state, current)
        numbers = as_tensors(type(self._params), current, self._process.device)
        update, outcomes = self.sampler.iterate(members, state, numbers, clock)
        weights = self._device.weights_to_hash(state["weights"])
        summary = self._summariser.begin(state, outcomes, update.statistics, weights)
        return _Iteration(update, summary, clock, current)

    def _finish_iteration(self, iteration: _Iteration) -> IterationTable:
        """Wait for an iteration's results, evaluate where that is due, and move each run on."""
        update, summary = iteration.update, iteration.summary()
        statistics = dict(zip(update.names, summary.statistics.T, strict=True))
        for name, seconds in iteration.clock.seconds().items():
            statistics[name] = np.full(len(self.members), seconds)
        if "lr" in iteration.numbers:
            statistics["learning_rate"] = iteration.numbers["lr"]
        evaluations, seconds = self._evaluations.periodic(self.members, self.state)
        failures, occasional = {}, defaultdict(dict, update.occasional)
        steps, is_finite = summary.steps.tolist(), summary.has_finite_rewards.tolist()
        for row in self._rows.values():
            member = self.members[row]
            if member.failure:
                failures[row] = RunFailure("failed", member.failure)
            elif not is_finite[row]:
                failures[row] = RunFailure("diverged", "the env gave a reward that is not finite")
            else:
                member.steps, member.iterations = member.steps + steps[row], member.iterations + 1
                for name in member.scheduled_names:
                    occasional[row][f"scheduled_{name}"] = float(iteration.numbers[name][row])
                for hook in (each for each in self._hooks if each.is_wanted(member.params)):
                    episodes = summary.episodes[summary.bounds[row] : summary.bounds[row + 1]]
                    if columns := hook.after_iteration(member, episodes.tolist(), self.state, row):
                        occasional[row] |= columns
        for row, evaluation in evaluations.items():
            occasional[row] |= {"evaluation_score": evaluation.score, "evaluation_seconds": seconds}
        self._device.take_snapshot(self.state, self.members)
        return IterationTable(
            dict(self._rows),
            summary.steps,
            summary.episodes,
            summary.bounds,
            statistics,
            summary.weights,
            occasional,
            {row: each.frames for row, each in evaluations.items() if each.frames},
            failures,
            summary.metrics,
        )

    def _final_policy(self, row: int) -> Tensors:
        """The policy that a run would end with now, as entries of the state."""
        state = self._device.settled(self.state)
        for hook in self._hooks:
            state = hook.final_policy(self.members[row], state)
        return {name: state[name][row] for name in policy_names(state)}

    def _as_seen(self, state: Tensors) -> Tensors:
        """The state without the moments of what only a value net sees."""
        if MOMENTS not in state or not (seen := self._source.facts.without_state):
            return state
        return state | {MOMENTS: state[MOMENTS][..., : seen.observation_size]}

    def policy(self, key: str) -> PolicyWeights:
        tensors = self.algorithm.named_policy(self._as_seen(self._final_policy(self._rows[key])))
        return {name: np.ascontiguousarray(each.detach().cpu()) for name, each in tensors.items()}

    def evaluate(
        self, keys: Collection[str], settings: FinalEvaluation
    ) -> dict[str, Evaluated | RunFailure]:
        rows, state = {self._rows[key]: key for key in keys}, self._device.settled(self.state)
        policies = {name: state[name].clone() for name in policy_names(state)}
        for row in rows:
            for name, tensor in self._final_policy(row).items():
                policies[name][row] = tensor
        results = self._evaluations.final(self.members, rows, policies, settings)
        return {key: results[row] for row, key in rows.items()}

    def copy_run(self, source: str, run: Run) -> None:
        row, saved = self._rows[run.key], self.save(source)
        replaced, self.members[row] = self.members[row], Member(run)
        replaced.close()
        for name, array in self._initial_row(self.members[row], replaced.slot, saved).items():
            self.state[name][row] = torch.tensor(array)
        self._device.take_snapshot(self.state, self.members)

    def start_from_policy(self, key: str, weights: PolicyWeights) -> None:
        require_same_weights(weights, self.policy(key))
        row, tensors = self._rows[key], {n: torch.tensor(each) for n, each in weights.items()}
        self.algorithm.set_named_policy(self._as_seen(self.state), row, tensors)
        self.algorithm.adopt_policy(self.state, row)

    def save(self, key: str) -> EngineState:
        member, replay = self.members[self._rows[key]], self.algorithm.replay
        envs = None if self._has_lost_envs else self.sampler.save(member)
        return member.saved() | {
            **({REPLAY: replay.saved(member)} if replay else {}),
            "exact": envs is not None,
            "arrays": self._device.settled_row(self.state, self._rows[key]),
            "envs": envs,
            "metrics": self._summariser.written_metrics,
        }

    def roll_back(self) -> bool:
        """Envs on the host cannot be rolled back, so their runs will resume with new episodes."""
        has_rolled_back = self._device.roll_back(self.members)
        self._has_lost_envs = has_rolled_back and not self._is_all_in_state
        return has_rolled_back

    def is_movable(self) -> bool:
        starts_quickly = self.algorithm.backend.starts_quickly
        return starts_quickly and all(map(self.sampler.is_movable, self.members))

    def drop(self, keys: Collection[str]) -> None:
        for key in self._rows.keys() & keys:
            self.members[self._rows.pop(key)].close()
        if keys and not (self._device.keeps_rows or self._needs_one_size):
            kept = list(self._rows.values())
            self.members = [self.members[row] for row in kept]
            self.state = {name: tensor[kept] for name, tensor in self.state.items()}
            self._rows = {key: row for row, key in enumerate(self._rows)}

    def actors(self) -> list[dict[str, Any]]:
        return [self._process.facts("main")]

    def computed_in(self) -> dict[str, Any]:
        backend = self.algorithm.backend
        dtypes = {
            "learner_dtype": self.algorithm.learner_dtype,
            "inference_dtype": self.sampler.computed_in,
        }
        compilers = dict.fromkeys(filter(None, (backend.compiler, self.sampler.compiler)))
        return {name: dtype_name(dtype) for name, dtype in dtypes.items() if dtype} | {
            "device": str(self._process.device),
            "stack_size": self._first_size,
            "needs_one_size": self._needs_one_size,
            "neighbours": " ".join(self._source.neighbours) or None,
            "streams": self._device.streams,
            "compiled": backend.name,
            "compiler": "; ".join(compilers) or None,
        }

    def close(self) -> None:
        self.drop(list(self._rows))
        self.state, self._hooks = {}, []
        for part in (self._device, self._evaluations, self._source, self.algorithm):
            part.close()
