"""The `Trainer` of the fused engine. It holds the runs, and leaves learning to their algorithm."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from packtune.engines.base import (
    Allocation,
    IterationResult,
    PolicyWeights,
    RunFailure,
    require_same_weights,
)
from packtune.engines.devices import set_up_device
from packtune.engines.fused.algorithms.base import FusedAlgorithm, StackSetup
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import initial_moments
from packtune.engines.fused.numbers import numbers_of
from packtune.engines.fused.sampling.evaluation import Evaluation, Evaluator, episode_quotas
from packtune.engines.fused.sampling.rollout import Sampler
from packtune.engines.fused.sampling.stack_envs import stack_envs
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors
from packtune.engines.fused.transfers import PhaseClock, to_host
from packtune.engines.precision import allow_tf32, dtype_name
from packtune.engines.seeding import Stream, generator
from packtune.envs.episodes import EpisodeTally
from packtune.envs.flat import EnvFailure
from packtune.envs.stalls import StallWatch
from packtune.search_spaces.configs import Run
from packtune.store.checkpoints import EngineState
from packtune.store.scores import Episode

# The entries of the state that make up a policy. `restore_best` keeps a copy of each.
_ACTING, _BEST = ("weights", MOMENTS), "best_"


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
        self._process = set_up_device(allocation.share, allocation.simulated, *modes)
        allow_tf32(params.precision)
        self._device = device = self._process.device
        self._keeps_size = self._process.on_gpu or params.cuda_graphs
        if self._keeps_size:
            padding = range(allocation.padded_size - len(runs))
            self.members += [Member(runs[0], active=False) for _ in padding]
        self._first_size = len(self.members)

        self._envs = stack_envs(runs[0], params.num_envs_per_env_runner, device, watch)
        setup = StackSetup(self._envs.facts, self._envs.action_space, runs[0].env.folder, device)
        self.algorithm = algorithm([member.params for member in self.members], setup)
        self.sampler = Sampler(params, self.algorithm, self._envs)
        self._evaluator = None
        if params.evaluation_interval:
            envs = stack_envs(runs[0], len(episode_quotas(params)), device, watch)
            self._evaluator = Evaluator(params, self.algorithm, envs)

        self.inexact: dict[str, str | None] = {}
        self.notes = list(self.algorithm.backend.notes)
        self.warm_up_iterations = 2 if params.cuda_graphs else 1
        rows = [
            self._restored(member, saved[member.run.key])
            if member.active and member.run.key in saved
            else self._fresh(member)
            for member in self.members
        ]
        stacked = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        self._tally = EpisodeTally(stacked.pop("episode_returns"), stacked.pop("episode_lengths"))
        self.state = {name: torch.tensor(each, device=device) for name, each in stacked.items()}
        self._process.confirm(self.state["weights"])

    def _new_episodes(self, member: Member) -> Arrays:
        count = self._params.num_envs_per_env_runner
        under_way = {
            "episode_returns": np.zeros(count),
            "episode_lengths": np.zeros(count, np.int64),
        }
        return self.sampler.start_envs(member) | under_way

    def _untrained(self, member: Member) -> Arrays:
        """The part of a run's state that training changes, as it begins."""
        arrays = self.algorithm.initial_state(
            member.params, generator(member.run.seed, Stream.WEIGHTS)
        )
        if self._params.normalize_observations:
            arrays[MOMENTS] = initial_moments(self._envs.facts.observation_size)
        return arrays

    def _fresh(self, member: Member) -> Arrays:
        arrays = self._new_episodes(member) | self._untrained(member)
        if self._params.restore_best:
            arrays |= {_BEST + name: arrays[name] for name in _ACTING if name in arrays}
        return arrays

    def _restored(self, member: Member, saved: EngineState) -> Arrays:
        member.restore(saved)
        fault = None
        if saved["envs"] is not None:
            try:
                self._envs.reopen(member, saved["envs"])
                return dict(saved["arrays"])
            except EnvFailure as failure:
                fault = f"its saved envs did not load, so it began new episodes: {failure}"
        self.inexact[member.run.key] = fault
        return dict(saved["arrays"]) | self._new_episodes(member)

    def _row(self, key: str) -> int:
        return next(i for i, each in enumerate(self.members) if each.active and each.run.key == key)

    def policy(self, key: str) -> PolicyWeights:
        row = self._row(key)
        prefix = "" if self.members[row].recent.best_score is None else _BEST
        tensors = self.algorithm.policy_weights(self.state[f"{prefix}weights"][row : row + 1])
        if MOMENTS in self.state:
            tensors[MOMENTS] = self.state[prefix + MOMENTS][row]
        return {name: np.ascontiguousarray(each.detach().cpu()) for name, each in tensors.items()}

    def start_from_policy(self, key: str, weights: PolicyWeights) -> None:
        require_same_weights(weights, self.policy(key))
        row, tensors = self._row(key), {n: torch.tensor(each) for n, each in weights.items()}
        if MOMENTS in tensors:
            self.state[MOMENTS][row] = tensors.pop(MOMENTS)
        self.algorithm.set_policy_weights(self.state["weights"][row : row + 1], tensors)

    def start_from_checkpoint(self, key: str, saved: EngineState) -> None:
        row = self._row(key)
        for name in self._untrained(self.members[row]):
            self.state[name][row] = torch.tensor(saved["arrays"][name])

    def save(self, key: str) -> EngineState:
        row = self._row(key)
        arrays = {name: tensor[row].cpu().numpy().copy() for name, tensor in self.state.items()}
        arrays["episode_returns"] = self._tally.returns[row].copy()
        arrays["episode_lengths"] = self._tally.lengths[row].copy()
        envs = self._envs.save(self.members[row])
        return self.members[row].saved() | {
            "exact": envs is not None,
            "arrays": arrays,
            "envs": envs,
        }

    def is_movable(self) -> bool:
        return self.algorithm.backend.starts_quickly and all(
            map(self._envs.is_movable, self.members)
        )

    def iterate(self) -> dict[str, IterationResult | RunFailure]:
        state, clock = self.state, PhaseClock(self._device)
        played = {name: state[name].clone() for name in _ACTING if _BEST + name in state}
        rollout = self.sampler.collect(self.members, state)
        clock.ended("sample")
        numbers = numbers_of(self.members, self._device)
        update = self.algorithm.update(self.members, state, rollout, numbers, clock)
        table, weights, *steps = to_host(
            update.statistics, state["weights"], rollout.rewards, rollout.done, rollout.real
        )
        timings = clock.seconds()
        if not self._envs.on_device:
            timings["env_seconds"] = self._envs.seconds
        statistics = [
            dict(zip(update.names, values, strict=True)) | update.occasional.get(row, {}) | timings
            for row, values in enumerate(table.tolist())
        ]
        return self._results(statistics, weights, played, *steps)

    def _results(
        self,
        statistics: list[dict[str, float]],
        weights: np.ndarray,
        played: Tensors,
        *steps: np.ndarray,
    ) -> dict[str, IterationResult | RunFailure]:
        """`played` is the policy that sampled. `steps` are the rollout's rewards, done and real."""
        rewards, _, real = steps
        episodes = self._tally.add(*(each.swapaxes(0, 1) for each in steps))
        counts, finite = real.sum(axis=(1, 2)).tolist(), np.isfinite(rewards).all(axis=(1, 2))
        evaluations, seconds = self._evaluate()
        results: dict[str, IterationResult | RunFailure] = {}
        for row, (member, columns) in enumerate(zip(self.members, statistics, strict=True)):
            key = member.run.key
            if member.active and member.failure:
                results[key] = RunFailure("failed", member.failure)
            elif member.active and not finite[row]:
                results[key] = RunFailure("diverged", "the env gave a reward that is not finite")
            elif member.active:
                columns |= self._count_iteration(row, counts[row], episodes[row], played)
                score, frames = evaluations.get(row, (None, ()))
                if score is not None:
                    columns |= {"evaluation_score": score, "evaluation_seconds": seconds}
                results[key] = IterationResult(
                    counts[row], episodes[row], columns, weights[row], frames
                )
        return results

    def _count_iteration(
        self, row: int, steps: int, episodes: Sequence[Episode], played: Tensors
    ) -> dict[str, float]:
        """Advance a run's counters, its gamma and its best policy. Returns columns of history."""
        member = self.members[row]
        params, recent = member.params, member.recent
        columns = {"learning_rate": params.scheduled("lr", member.steps, member.iterations)}
        member.steps, member.iterations = member.steps + steps, member.iterations + 1
        if params.adaptive_gamma:
            columns["discount"] = recent.gamma
            recent.adapt_gamma(episodes, params.max_return)
        if played and recent.is_new_best(episodes):
            for name, tensor in played.items():
                self.state[_BEST + name][row] = tensor[row]
        if recent.best_score is not None:
            columns["best_score"] = recent.best_score
        return columns

    def _evaluate(self) -> tuple[dict[int, Evaluation], float]:
        """The evaluations that are due, by row, and the seconds that they took."""
        interval, began = self._params.evaluation_interval, time.perf_counter()
        if not self._evaluator or not interval:
            return {}, 0
        due = [each.active and not (each.iterations + 1) % interval for each in self.members]
        results = self._evaluator.evaluate(self.members, due, self.state) if any(due) else []
        return {i: each for i, each in enumerate(results) if due[i]}, time.perf_counter() - began

    def drop(self, keys: Collection[str]) -> None:
        """On a GPU the stack keeps its size, because the choice of kernels follows it."""
        for member in self.members:
            if member.run.key in keys:
                member.close()
        if keys and not self._keeps_size:
            kept = [row for row, member in enumerate(self.members) if member.active]
            self.members = [self.members[row] for row in kept]
            self.state = {name: tensor[kept] for name, tensor in self.state.items()}
            self._tally = EpisodeTally(self._tally.returns[kept], self._tally.lengths[kept])

    def actors(self) -> list[dict[str, Any]]:
        return [self._process.facts("main")]

    def computed_in(self) -> dict[str, Any]:
        seen = {
            "learner_dtype": self.algorithm.learner_dtype,
            "inference_dtype": self.sampler.computed_in,
        }
        dtypes = {name: dtype_name(dtype) for name, dtype in seen.items() if dtype}
        backend = self.algorithm.backend
        where = {"device": str(self._device), "stack_size": self._first_size}
        return where | dtypes | {"compiled": backend.name, "compiler": backend.compiler}

    def close(self) -> None:
        self.drop({member.run.key for member in self.members})
        self.state = {}
        self.sampler.close()
        self.algorithm.close()
