"""A stack's evaluations: those that its parameters ask for as it trains, and the final one."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from packtune.engines.fused.algorithms.base import FusedAlgorithm
from packtune.engines.fused.members import Member
from packtune.engines.fused.sampling.evaluation import Evaluation, EvaluationPlan, Evaluator
from packtune.engines.fused.sampling.stack_envs import EnvSource
from packtune.engines.fused.state import Tensors
from packtune.engines.trainer import Evaluated, RunFailure
from packtune.envs.failures import EnvFailure
from packtune.search_spaces.schema.sections import FinalEvaluation


class Evaluations:
    def __init__(self, algorithm: FusedAlgorithm[Any], source: EnvSource) -> None:
        self._algorithm, self._source, params = algorithm, source, algorithm.params
        self._periodic: Evaluator | None = None
        self._final: Evaluator | None = None
        self._final_source: EnvSource | None = None
        if params.evaluation_interval:
            self._periodic = Evaluator(EvaluationPlan.periodic(params), algorithm, source)

    def periodic(
        self, members: Sequence[Member], state: Tensors
    ) -> tuple[dict[int, Evaluation], float]:
        """The evaluations that are due, by row, and the seconds that they took."""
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
        """The settings must be the same in each call."""
        try:
            self._final = self._final or Evaluator(
                EvaluationPlan.final(settings), self._algorithm, self._envs_for(settings)
            )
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

    def _envs_for(self, settings: FinalEvaluation) -> EnvSource:
        run = self._source.run
        if (env := run.env.with_settings(settings.env_config)).settings == run.env.settings:
            return self._source
        self._final_source = self._source.like(replace(run, env=env))
        return self._final_source

    def close(self) -> None:
        if self._final_source:
            self._final_source.close()
