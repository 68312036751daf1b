"""Trains one run with an RLlib `Algorithm`, built in the trial's actor on its placement group."""

import contextlib
import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import DEFAULT_MODULE_ID

from packtune.engines.base import require_same_weights
from packtune.engines.devices import set_up_device
from packtune.engines.encoders import UserCode
from packtune.engines.precision import dtype_name
from packtune.engines.rllib.learner import learner_class
from packtune.engines.rllib.modules import use_encoder
from packtune.engines.rllib.policy import final_evaluation
from packtune.engines.rllib.runner import Runner
from packtune.engines.rllib.settings import algorithm_config
from packtune.engines.rllib.setup import KEY, LEARNER, RunSetup
from packtune.engines.seeding import Stream, derived_seed, generator
from packtune.engines.trainer import (
    Allocation,
    Evaluated,
    IterationResult,
    PolicyWeights,
    RunFailure,
    SingleRunTrainer,
)
from packtune.envs.failures import EnvFailure
from packtune.envs.kinds.registry import kind_of
from packtune.envs.spaces.facts import facts_of
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.resources.bundles import ONE, units
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.sections import FinalEvaluation
from packtune.store.runs.checkpoints import EngineState

_RENAMED = {
    "entropy": "entropy",
    "mean_kl_loss": "kl",
    "curr_kl_coeff": "kl_coeff",
    "default_optimizer_learning_rate": "learning_rate",
    "qf_mean": "qf_mean",
    "alpha_value": "alpha",
}
_NAN_IN_A_DISTRIBUTION = (
    "found invalid values|tensor contains either `inf`|expects all elements of std"
)
_FOREVER = 365 * 24 * 3600.0
# Left to RLlib, a late runner's samples are dropped and a failed one starts over, both in silence.
STRICT = {
    "sample_timeout_s": _FOREVER,
    "evaluation_sample_timeout_s": _FOREVER,
    "sync_filters_on_rollout_workers_timeout_s": _FOREVER,
    "restart_failed_env_runners": False,
    "log_sys_usage": False,
}


def divergence(error: Exception) -> RunFailure:
    """Turn torch's error about NaNs in a distribution into a diverged run. Raises any other."""
    if not re.search(_NAN_IN_A_DISTRIBUTION, str(error)):
        raise error
    return RunFailure("diverged", "the policy's outputs are not finite")


def engine_config(setup: RunSetup) -> AlgorithmConfig:
    """The run's `AlgorithmConfig`, with packtune's runner, learner, seed and shares."""
    run, allocation, params = setup.run, setup.allocation, setup.run.params
    config = algorithm_config(params)
    if params.model != "mlp":
        # Examined again, since the driver only guesses the facts of an env that it cannot build.
        facts = facts_of(*kind_of(run.env).spaces())
        use_encoder(config, params, facts, UserCode(run.env.folder, run.env.objects))
    config.update_from_dict({k: v for k, v in STRICT.items() if k not in params.rllib})
    config.environment(run.config.config_id).debugging(seed=derived_seed(run.seed, Stream.WEIGHTS))
    runner_share = units(params.num_gpus_per_env_runner) / ONE
    config.env_runners(env_runner_cls=Runner, num_gpus_per_env_runner=runner_share)
    return config.learners(
        learner_class=learner_class(config.get_default_learner_class()),
        learner_config_dict={KEY: setup},
        num_gpus_per_learner=0 if allocation.simulated else allocation.share / ONE,
        num_cpus_per_learner=1 if params.num_learners else "auto",
    )


class RLlibTrainer(SingleRunTrainer):
    """Trains one run of one of packtune's algorithms on RLlib."""

    warm_up_iterations = 1

    def __init__(
        self, run: Run, allocation: Allocation, saved: EngineState | None, watch: StallWatch
    ) -> None:
        super().__init__(run, allocation)
        self._runners: list[dict[str, Any]] = []
        self._evaluators: list[dict[str, Any]] = []
        self._watch, self._steps = watch, saved["steps"] if saved else 0
        self.inexact = {run.key: None} if saved else {}
        self._process = set_up_device(
            0 if run.params.num_learners else allocation.share, allocation.simulated
        )
        setup = RunSetup(run, allocation, watch.seconds, self._steps)
        self.algorithm: Any = engine_config(setup).build_algo()
        if saved:
            self._restore(saved)
        if self._replay is not None:
            self._replay.rng = generator(run.seed, Stream.REPLAY, self._steps)
        setup.seed_process(LEARNER)
        self._gather()

    @property
    def _replay(self) -> Any:
        return getattr(self.algorithm, "local_replay_buffer", None)

    def _on_learners(self, call: Any) -> list[Any]:
        return [result.get() for result in self.algorithm.learner_group.foreach_learner(call)]

    def _gather(self) -> None:
        """Collect what the runners and learners have done since the last call."""
        self._runners, self._evaluators = (
            group.foreach_env_runner(lambda runner: runner.drain()) if group else []
            for group in self._runner_groups
        )
        self._learners = self._on_learners(lambda learner: learner.report())

    def iterate(self) -> dict[str, IterationResult | RunFailure]:
        try:
            result = self.algorithm.train()
        except (ValueError, RuntimeError) as error:
            return {self.run.key: divergence(error)}
        self._gather()
        if not all(report["finite"] for report in self._learners):
            return {self.run.key: RunFailure("diverged", "the loss is not finite")}
        steps = sum(report["steps"] for report in self._runners)
        self._steps += steps
        episodes = [episode for report in self._runners for episode in report["episodes"]]
        weights = np.concatenate([each.ravel() for each in self._weights().values()])
        stretches = [each for report in self._runners for each in report["metrics"]]
        names = [each.name for each in self.run.env.metrics]
        metrics = {
            name: np.concatenate([[], *(each[name] for each in stretches)]) for name in names
        }
        statistics = self._statistics(result)
        return {self.run.key: IterationResult(steps, episodes, statistics, weights, (), metrics)}

    def _weights(self) -> dict[str, np.ndarray]:
        weights = self.algorithm.learner_group.get_weights()[DEFAULT_MODULE_ID]
        return {name: np.asarray(weights[name]) for name in sorted(weights)}

    def _statistics(self, result: dict[str, Any]) -> dict[str, float]:
        """Pick the losses and other statistics for the history from an iteration's result.

        NaNs are dropped: RLlib gives them for an iteration with no update, and the learner reports
        real ones itself.
        """
        reported = result.get("learners", {}).get(DEFAULT_MODULE_ID, {})
        statistics = {
            _RENAMED.get(name, name): float(np.mean(value))
            for name, value in reported.items()
            if name in _RENAMED or name.endswith("_loss")
        }
        if returns := [each[0] for report in self._evaluators for each in report["episodes"]]:
            statistics["evaluation_score"] = sum(returns) / len(returns)
        statistics |= self._learners[0]["statistics"]
        return {name: value for name, value in statistics.items() if math.isfinite(value)}

    def roll_back(self) -> bool:
        """Undo nothing. Saving is possible unless a learner is remote, since that may have died."""
        return not self.run.params.num_learners

    def save(self, key: str) -> EngineState:
        return {
            "exact": False,
            "steps": self._steps,
            "algorithm": self.algorithm.get_state(),
            "learner": self._on_learners(lambda learner: learner.unsaved_state())[0],
            "replay": None if self._replay is None else self._replay.get_state(),
        }

    def _restore(self, saved: EngineState) -> None:
        self.algorithm.set_state(saved["algorithm"])
        self._on_learners(lambda learner: learner.restore_unsaved(saved["learner"]))
        if saved["replay"] is not None:
            self._replay.set_state(saved["replay"])

    def start_from_policy(self, key: str, weights: PolicyWeights) -> None:
        require_same_weights(weights, self._weights())
        self.algorithm.learner_group.set_weights({DEFAULT_MODULE_ID: weights})
        for group in filter(None, self._runner_groups):
            group.foreach_env_runner(lambda runner: runner.module.set_state(weights))

    @property
    def _runner_groups(self) -> tuple[Any, Any]:
        return self.algorithm.env_runner_group, self.algorithm.eval_env_runner_group

    def policy(self, key: str) -> PolicyWeights:
        return {name: np.ascontiguousarray(each) for name, each in self._weights().items()}

    def evaluate(
        self, keys: Collection[str], settings: FinalEvaluation
    ) -> dict[str, Evaluated | RunFailure]:
        run, weights = self.run, self.policy(self.run.key)
        try:
            return {run.key: final_evaluation(run, weights, settings, self._watch)}
        except (EnvFailure, BadInput) as error:
            return {run.key: RunFailure("failed", str(error))}

    def actors(self) -> list[dict[str, Any]]:
        learners = self._learners if self.run.params.num_learners else []
        others = [report["actor"] for report in (*self._runners, *self._evaluators, *learners)]
        return [self._process.facts("main"), *filter(None, others)]

    def computed_in(self) -> dict[str, Any]:
        def seen(reports: list[dict[str, Any]]) -> str | None:
            names = {dtype_name(each["dtype"]) for each in reports if each["dtype"]}
            return ", ".join(sorted(names)) or None

        return {
            "device": self._learners[0]["actor"]["device"],
            "stack_size": 1,
            "compiled": "eager",
            "learner_dtype": seen(self._learners),
            "inference_dtype": seen(self._runners + self._evaluators),
        }

    def close(self) -> None:
        algorithm, self.algorithm = self.algorithm, None
        if algorithm is not None:
            with contextlib.suppress(EnvFailure):
                algorithm.stop()
