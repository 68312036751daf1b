"""The `Trainer` of the fused engine. It holds the runs, and leaves learning to their algorithm."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from packtune.engines.base import require_same_weights
from packtune.engines.devices import set_up_device
from packtune.engines.fused.algorithms.base import FusedAlgorithm, StackSetup, Update
from packtune.engines.fused.device.gpu import Snapshot
from packtune.engines.fused.device.transfers import PhaseClock, to_host
from packtune.engines.fused.draws import draws_for
from packtune.engines.fused.episodes.evaluations import Evaluations
from packtune.engines.fused.episodes.metric_totals import MetricTotals
from packtune.engines.fused.episodes.summaries import DeviceSummariser, Summariser, Summary
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import initial_moments
from packtune.engines.fused.numbers import as_tensors, current_numbers
from packtune.engines.fused.rounds import rounds_for
from packtune.engines.fused.sampling.samplers import sampler_for
from packtune.engines.fused.sampling.saved_envs import require_plain_envs
from packtune.engines.fused.sampling.stack_envs import EnvSource
from packtune.engines.fused.state import EPISODE_LENGTHS, EPISODE_RETURNS, MOMENTS, Arrays, Tensors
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

# The entries of the state that make up a policy. `restore_best` keeps a copy of each.
_ACTING, _BEST = ("weights", MOMENTS), "best_"
AHEAD_FROM = 32
"""From this many runs on, the host's work is worth hiding behind one iteration too many."""


class _Iteration(NamedTuple):
    """An iteration whose results are on their way. `played` is the policy that sampled."""

    update: Update
    clock: PhaseClock
    learning_rates: np.ndarray | None
    env_seconds: float
    played: Tensors
    metrics: dict[str, np.ndarray]


class Stack:
    """Trains runs of one shape together: samples, calls the update, evaluates and checkpoints.

    Run i is `members[i]` on the host, and row i of every tensor in `state`.
    """

    def __init__(
        self,
        algorithm: type[FusedAlgorithm[Any]],
        runs: Sequence[Run],
        allocation: Allocation,
        saved: Mapping[str, EngineState],
        watch: StallWatch,
    ) -> None:
        self.members = [Member(run) for run in runs]
        self._params = params = self.members[0].params
        modes = *params.learner_precisions.values(), params.inference_precision
        self._is_half = not set(modes) <= {"fp32", "tf32"}
        self._process = set_up_device(allocation.share, allocation.simulated, *modes)
        allow_tf32(params.precision)
        self._env_source = EnvSource(runs[0], len(runs), watch)
        try:
            self._set_up(algorithm, runs, allocation, saved)
        except BaseException:
            for member in self.members:
                member.close()
            self._env_source.close()
            raise

    def _set_up(
        self,
        algorithm: type[FusedAlgorithm[Any]],
        runs: Sequence[Run],
        allocation: Allocation,
        saved: Mapping[str, EngineState],
    ) -> None:
        params, source = self._params, self._env_source
        self._device = device = self._process.device
        on_gpu_path = self._process.on_gpu_path
        padded = [each.params for each in self.members]
        padded += [params] * (allocation.padded_size - len(runs))
        draws = draws_for(device, on_gpu_path)
        envs = source.envs(params.num_envs_per_env_runner, draws)
        self._facts, self._is_on_device = envs.facts, envs.on_device
        self._has_schedules = bool(runs[0].config.schedule)
        where = runs[0].env.folder, device, on_gpu_path
        setup = StackSetup(envs.facts, envs.action_space, *where, self._has_schedules)
        self.algorithm = algorithm(padded, setup)
        self.sampler = sampler_for(source, self.algorithm, envs)
        self._rounds = rounds_for(self.algorithm, self.sampler, envs)
        self._evaluations = Evaluations(self.algorithm, source)
        self._metrics = MetricTotals(envs.metrics, params.num_envs_per_env_runner)

        backend = self.algorithm.backend
        if backend.needs_one_size:
            self.members += [Member(runs[0], active=False) for _ in padded[len(runs) :]]
        self._first_size = len(self.members)
        for slot, member in enumerate(self.members):
            member.slot = slot
        self._keeps_size = on_gpu_path or backend.needs_one_size
        self.inexact: dict[str, str | None] = {}
        self.notes = setup.notes
        self.warm_up_iterations = 2 if self.algorithm.captures else 1
        rows = [
            self._restored(member, saved[member.run.key])
            if member.active and member.run.key in saved
            else self._fresh(member)
            for member in self.members
        ]
        self._rows = {run.key: row for row, run in enumerate(runs)}
        self.state = {
            name: torch.tensor(np.stack([row[name] for row in rows]), device=device)
            for name in rows[0]
        }
        self._process.confirm(self.state["weights"])

        self._summariser = DeviceSummariser(backend.reductions) if on_gpu_path else Summariser()
        self._snapshot = Snapshot(self.state) if on_gpu_path else None
        self._is_all_in_state = self._is_on_device and not self.algorithm.changes_members
        may_work_ahead = on_gpu_path and self._is_all_in_state and not self._has_schedules
        self.works_ahead = may_work_ahead and len(runs) >= AHEAD_FROM
        self.reports_tables = on_gpu_path
        self._next: _Iteration | Exception | None = None
        self._has_lost_envs = False

    def _new_episodes(self, member: Member) -> Arrays:
        count = self._params.num_envs_per_env_runner
        under_way = {
            EPISODE_RETURNS: np.zeros(count),
            EPISODE_LENGTHS: np.zeros(count, np.int64),
        }
        return self.sampler.start_envs(member) | under_way | self._metrics.initial_state()

    def _untrained(self, member: Member) -> Arrays:
        """The part of a run's state that training changes, as it begins."""
        arrays = self.algorithm.initial_state(
            member.params, generator(member.run.seed, Stream.WEIGHTS)
        )
        if self._params.normalize_observations:
            arrays[MOMENTS] = initial_moments(self._facts.observation_size)
        return arrays

    def _fresh(self, member: Member) -> Arrays:
        arrays = self._new_episodes(member) | self._untrained(member)
        if self._params.restore_best:
            arrays |= {_BEST + name: arrays[name] for name in _ACTING if name in arrays}
        return arrays

    def _restored(self, member: Member, saved: EngineState) -> Arrays:
        member.restore(saved)
        if replay := self.algorithm.replay:
            replay.restore(member, saved[REPLAY])
        arrays = self._metrics.restored(saved["arrays"], saved.get("metrics", []))
        reason = self._facts.why_unsaved
        fault = reason and f"it began new episodes when it was resumed, since {reason}"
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

    @property
    def _settled(self) -> Tensors:
        """The state as the last iteration that `iterate` returned has left it."""
        return (self._snapshot and self._snapshot.state) or self.state

    def policy(self, key: str) -> PolicyWeights:
        row, state = self._rows[key], self._settled
        prefix = "" if self.members[row].recent.best_score is None else _BEST
        tensors = self.algorithm.policy_weights(state[f"{prefix}weights"][row : row + 1])
        if MOMENTS in state:
            tensors[MOMENTS] = state[prefix + MOMENTS][row]
        return {name: np.ascontiguousarray(each.detach().cpu()) for name, each in tensors.items()}

    def evaluate(
        self, keys: Collection[str], settings: FinalEvaluation
    ) -> dict[str, Evaluated | RunFailure]:
        rows, state = {self._rows[key]: key for key in keys}, self._settled
        policies = {name: state[name].clone() for name in _ACTING if name in state}
        for row in (row for row in rows if self.members[row].recent.best_score is not None):
            for name, tensor in policies.items():
                tensor[row] = state[_BEST + name][row]
        results = self._evaluations.final(self.members, rows, policies, settings)
        return {key: results[row] for row, key in rows.items()}

    def copy_run(self, source: str, run: Run) -> None:
        row, saved = self._rows[run.key], self.save(source)
        self.members[row].close()
        self.members[row] = Member(run, slot=self.members[row].slot)
        for name, array in self._restored(self.members[row], saved).items():
            self.state[name][row] = torch.tensor(array)
        if self._snapshot:
            self._snapshot.take(self.state, self.members)

    def start_from_policy(self, key: str, weights: PolicyWeights) -> None:
        require_same_weights(weights, self.policy(key))
        row, tensors = self._rows[key], {n: torch.tensor(each) for n, each in weights.items()}
        if MOMENTS in tensors:
            self.state[MOMENTS][row] = tensors.pop(MOMENTS)
        self.algorithm.set_policy_weights(self.state["weights"][row : row + 1], tensors)
        self.algorithm.adopt_policy(self.state, row)

    def save(self, key: str) -> EngineState:
        row, state = self._rows[key], self._settled
        if self._snapshot and self._snapshot.state:
            copies = self._snapshot.on_host(row)
        else:
            copies = to_host(*(tensor[row] for tensor in state.values()))
        envs = None if self._has_lost_envs else self.sampler.save(self.members[row])
        replay = self.algorithm.replay
        return self.members[row].saved() | {
            **({REPLAY: replay.saved(self.members[row])} if replay else {}),
            "exact": envs is not None,
            "arrays": {name: each.copy() for name, each in zip(state, copies, strict=True)},
            "envs": envs,
            "metrics": self._metrics.written,
        }

    def roll_back(self) -> bool:
        """Envs on the host have moved on, so their runs then go on with new episodes."""
        if not self._snapshot or not self._snapshot.state:
            return False
        self._snapshot.restore_buffers(self.members)
        self._has_lost_envs = not self._is_all_in_state
        return True

    def is_movable(self) -> bool:
        return self.algorithm.backend.starts_quickly and all(
            map(self.sampler.is_movable, self.members)
        )

    def iterate(self) -> IterationTable:
        iteration, self._next = self._next or self._begin_iteration(), None
        if isinstance(iteration, Exception):
            raise iteration
        results = self._results(iteration, self._summariser.finish())
        if self._snapshot:
            self._snapshot.take(self.state, self.members)
        try:
            self._next = self._begin_iteration() if self.works_ahead else None
        except Exception as error:
            self._next = error  # It belongs to the next iteration, which may never be asked for.
        return results

    def _begin_iteration(self) -> _Iteration:
        """Give the device all of an iteration's work. A GPU is still at it when this returns."""
        state, clock = self.state, PhaseClock(self._device)
        played = {name: state[name].clone() for name in _ACTING if _BEST + name in state}
        for member in self.members if self._has_schedules else ():
            member.follow_schedule()
        current = current_numbers(self.members)
        numbers = as_tensors(type(self._params), current, self._device)
        update, outcomes, env_seconds = self._rounds.take(self.members, state, numbers, clock)
        self._summariser.begin(state, outcomes, update.statistics)
        metrics = self._metrics.add(state, outcomes)
        return _Iteration(update, clock, current.get("lr"), env_seconds, played, metrics)

    def _results(self, iteration: _Iteration, summary: Summary) -> IterationTable:
        update, timings = iteration.update, iteration.clock.seconds()
        if not self._is_on_device:
            timings["env_seconds"] = iteration.env_seconds
        statistics = dict(zip(update.names, summary.statistics.T, strict=True))
        statistics |= {name: np.full(len(self.members), each) for name, each in timings.items()}
        if iteration.learning_rates is not None:
            statistics["learning_rate"] = iteration.learning_rates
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
                if iteration.played or member.has_moving_numbers:
                    episodes = summary.episodes[summary.bounds[row] : summary.bounds[row + 1]]
                    if columns := self._follow_episodes(row, episodes, iteration.played):
                        occasional[row] |= columns
        for row, evaluation in evaluations.items():
            occasional[row] |= {"evaluation_score": evaluation.score, "evaluation_seconds": seconds}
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
            iteration.metrics,
        )

    def _follow_episodes(self, row: int, episodes: np.ndarray, played: Tensors) -> dict[str, float]:
        """Update a run's gamma and its best policy. Returns columns of history."""
        params, recent, columns = self.members[row].params, self.members[row].recent, {}
        if params.adaptive_gamma:
            columns["discount"] = recent.gamma
            recent.adapt_gamma(episodes.tolist(), params.max_return)
        if played and recent.is_new_best(episodes.tolist()):
            for name, tensor in played.items():
                self.state[_BEST + name][row] = tensor[row]
        if recent.best_score is not None:
            columns["best_score"] = recent.best_score
        return columns

    def drop(self, keys: Collection[str]) -> None:
        """On a GPU the stack keeps its size, which its graphs and torch's kernels depend on."""
        for key in self._rows.keys() & keys:
            self.members[self._rows.pop(key)].close()
        if keys and not self._keeps_size:
            kept = list(self._rows.values())
            self.members = [self.members[row] for row in kept]
            self.state = {name: tensor[kept] for name, tensor in self.state.items()}
            self._rows = {key: row for row, key in enumerate(self._rows)}

    def actors(self) -> list[dict[str, Any]]:
        return [self._process.facts("main")]

    def computed_in(self) -> dict[str, Any]:
        seen = {
            "learner_dtype": self.algorithm.learner_dtype,
            "inference_dtype": self._rounds.computed_in,
        }
        dtypes = {name: dtype_name(dtype) for name, dtype in seen.items() if dtype}
        backend = self.algorithm.backend
        compilers = dict.fromkeys(filter(None, (backend.compiler, self.sampler.compiler)))
        is_half_on_cpu = self._is_half and self._device.type == "cpu"
        return dtypes | {
            "device": str(self._device),
            "stack_size": self._first_size,
            "needs_one_size": backend.needs_one_size,
            "streams": "counted" if self._process.on_gpu_path else None,
            "sampling": self.sampler.changed_bits,
            "products": "by one kernel" if is_half_on_cpu else None,
            "compiled": backend.name,
            "compiler": "; ".join(compilers) or None,
        }

    def close(self) -> None:
        self.drop(list(self._rows))
        self.state, self._snapshot, self._next, self._summariser = {}, None, None, Summariser()
        self.sampler.close()
        self._evaluations.close()
        self._env_source.close()
        self.algorithm.close()
