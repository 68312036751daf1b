"""Evaluates the greedy policies of a stack's runs, on envs that training does not use."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import Learner
from packtune.engines.fused.device.transfers import to_device, to_host
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.steps import Steps
from packtune.engines.fused.members import Member
from packtune.engines.fused.sampling.registry import choose_greedy_play
from packtune.engines.fused.state import Tensors
from packtune.engines.seeding import Stream
from packtune.engines.trainer import Evaluated, RunFailure
from packtune.envs.failures import EnvFailure
from packtune.envs.stepping.metrics import METRICS, episode_values, new_totals
from packtune.envs.videos import MAX_FRAMES, frame_of
from packtune.search_spaces.schema.metrics import Metric
from packtune.search_spaces.schema.sections import FinalEvaluation

_STEPS_AT_A_TIME = 32
_FINAL_ENVS = 10


class Evaluation(NamedTuple):
    """One run's mean evaluation return, its episodes' metrics, and its video if one is wanted.

    `frames` show the first episode of the first env.
    """

    score: float
    metrics: dict[str, np.ndarray]
    frames: Sequence[np.ndarray]


class Evaluator:
    """Scores the greedy policy of each run of a stack.

    Every evaluation of a run starts from the same env seeds, and touches no training stream.

    A greedy policy can keep an episode going for ever. So an env stops after
    `max_steps` for each episode of its quota, and the one under way counts as it stands.
    """

    def __init__(
        self, algorithm: Learner[Any], source: EnvSource, final: FinalEvaluation | None
    ) -> None:
        """With `final` it plays a final evaluation, and else the algorithm's periodic one."""
        params = algorithm.params
        if final:
            episodes, envs, max_steps = final.episodes, _FINAL_ENVS, final.max_steps
        else:
            episodes, max_steps = params.evaluation_duration, params.evaluation_max_steps
            envs = params.evaluation_num_envs or episodes
        envs = min(envs, episodes)
        self._player, self._facts = choose_greedy_play(algorithm, source, envs), source.facts
        self._metrics, self._films = source.metrics, not final and params.evaluation_video
        self._stream = Stream.FINAL_EVALUATION if final else Stream.EVALUATION
        # Each env's episodes are fixed beforehand: the first to finish would be the short ones.
        self._quotas = (episodes + np.arange(envs)) // envs
        self._limits = max_steps * self._quotas

    @torch.no_grad()
    def evaluate(
        self, trained: Sequence[Member], due: list[bool], training: Tensors
    ) -> list[Evaluation]:
        """Evaluate the runs that are `due`.

        Returns a result for each row, which means something only where it is `due`. A run whose
        evaluation env fails is marked as failed.
        """
        members = [
            Member(member.run, active=wanted, env_stream=self._stream, slot=member.slot)
            for member, wanted in zip(trained, due, strict=True)
        ]
        try:
            return self._play(members, training)
        finally:
            for member, original in zip(members, trained, strict=True):
                original.failure = original.failure or member.failure
                member.close()

    def _play(self, members: list[Member], training: Tensors) -> list[Evaluation]:
        device = training["weights"].device
        opened = [self._player.start_envs(member) for member in members]
        state = {n: to_device(np.stack([each[n] for each in opened]), device) for n in opened[0]}
        shape = len(members), len(self._quotas)
        totals, finished, begun = np.zeros(shape), np.zeros(shape, int), np.ones(shape, int)
        frames: list[list[np.ndarray]] = [[] for _ in members]
        metrics = _MetricsSoFar(self._metrics, *shape)
        for first in range(0, self._limits.max(), _STEPS_AT_A_TIME):
            shown: list[Tensor] = []
            film = shown.append if self._films else None
            steps = self._player.play(members, state, training, _STEPS_AT_A_TIME, film)
            for member in members:
                member.iterations += 1  # So that `CountedDraws` gives new noise next time.
            rewards, done, is_reset, *seen = to_host(
                steps.scores, steps.done, steps.is_reset, *shown
            )
            counted, ended = np.zeros((2, *done.shape), bool)
            for step in range(_STEPS_AT_A_TIME):
                if self._films and first + step < min(MAX_FRAMES, self._limits[0]):
                    for row in np.flatnonzero(finished[:, 0] == 0):
                        frames[row].append(frame_of(seen[step][row], self._facts))
                counts = (
                    (finished < self._quotas) & (first + step < self._limits) & ~is_reset[:, step]
                )
                totals += np.where(counts, rewards[:, step], 0)
                begun = np.where(counts, finished + 1, begun)
                finished += counts & done[:, step]
                counted[:, step] = counts
                ended[:, step] = counts & (done[:, step] | (first + step + 1 == self._limits))
            metrics.add(steps, ended, counted)
            over = (finished == self._quotas).all(axis=1)
            if all(
                over[i] or not member.active or member.failure for i, member in enumerate(members)
            ):
                break
        scores = (totals.sum(axis=1) / begun.sum(axis=1)).tolist()
        return [Evaluation(*each) for each in zip(scores, metrics.by_run(), frames, strict=True)]


class _MetricsSoFar:
    """Gathers the sweep's metrics for each episode of an evaluation."""

    def __init__(self, metrics: Sequence[Metric], runs: int, envs: int) -> None:
        self._metrics, self._runs, self._totals = metrics, runs, new_totals(metrics, runs, envs)
        self._owners: list[np.ndarray] = []
        self._found: list[dict[str, np.ndarray]] = []

    def add(self, steps: Steps, ended: np.ndarray, counted: np.ndarray) -> None:
        if self._metrics:
            (values,) = to_host(steps.info[METRICS])
            self._found.append(episode_values(self._metrics, self._totals, values, ended, counted))
            self._owners.append(ended.nonzero()[0])

    def by_run(self) -> list[dict[str, np.ndarray]]:
        owners = np.concatenate([[], *self._owners])
        names = [each.name for each in self._metrics]
        joined = {name: np.concatenate([each[name] for each in self._found]) for name in names}
        return [{n: each[owners == run] for n, each in joined.items()} for run in range(self._runs)]


class Evaluations:
    """Runs a stack's evaluations: one each `evaluation_interval` iterations, and the final one."""

    def __init__(self, algorithm: Learner[Any], source: EnvSource) -> None:
        self._algorithm, self._source, params = algorithm, source, algorithm.params
        self._periodic: Evaluator | None = None
        self._final: Evaluator | None = None
        self._own_sources: list[EnvSource] = []
        if params.evaluation_interval:
            self._periodic = Evaluator(algorithm, self._envs_for({}), None)

    def periodic(
        self, members: Sequence[Member], state: Tensors
    ) -> tuple[dict[int, Evaluation], float]:
        """Evaluate the runs that are due. Returns the results by row, and the seconds taken."""
        interval, began = self._algorithm.params.evaluation_interval, time.perf_counter()
        if not self._periodic or not interval:
            return {}, 0
        due = [each.active and not (each.iterations + 1) % interval for each in members]
        results = self._periodic.evaluate(members, due, state) if any(due) else []
        return {i: each for i, each in enumerate(results) if due[i]}, time.perf_counter() - began

    def final(
        self,
        members: Sequence[Member],
        rows: Collection[int],
        policies: Tensors,
        settings: FinalEvaluation,
    ) -> Mapping[int, Evaluated | RunFailure]:
        """Evaluate the `policies` of these rows. `settings` must be the same in each call."""
        try:
            if not self._final:
                source = self._envs_for(settings.env_config)
                self._final = Evaluator(self._algorithm, source, settings)
            due = [row in rows for row in range(len(members))]
            results = self._final.evaluate(members, due, policies)
        except EnvFailure as failure:
            return dict.fromkeys(rows, RunFailure("failed", str(failure)))
        return {
            row: RunFailure("failed", reason)
            if (reason := members[row].failure)
            else Evaluated(results[row].score, results[row].metrics)
            for row in rows
        }

    def _envs_for(self, changes: Mapping[str, Any]) -> EnvSource:
        run = self._source.run
        source = self._source.for_evaluation(replace(run, env=run.env.with_settings(changes)))
        if source is not self._source:
            self._own_sources.append(source)
        return source

    def close(self) -> None:
        for source in self._own_sources:
            source.close()
