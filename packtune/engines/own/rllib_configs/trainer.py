"""Trains one run of the user's `AlgorithmConfig`, in the trial's actor on its placement group."""

import contextlib
import math
import os
import pickle
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import ray.cloudpickle
import ray.rllib.utils.metrics
import ray.tune.result
import torch

from packtune.engines.devices import set_up_device
from packtune.engines.own.base import OpaqueTrainer
from packtune.engines.own.rllib_configs.callbacks import (
    callback_functions,
    has_callback_objects,
    restore_callbacks,
    saved_callbacks,
    with_added_policies,
)
from packtune.engines.rllib.setup import seed_global_generators
from packtune.engines.rllib.trainer import STRICT, divergence
from packtune.engines.seeding import Stream, derived_seed
from packtune.engines.trainer import Allocation, IterationResult, Outcome, PolicyWeights, RunFailure
from packtune.envs.stepping.stalls import Stalled, StallWatch
from packtune.errors import close_name
from packtune.provenance.code_hashes import users_modules
from packtune.resources.bundles import ONE, units
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.metrics import MAX_METRICS
from packtune.secret_values import Mask
from packtune.store.runs.checkpoints import EngineState
from packtune.store.runs.work_folders import WorkFolder
from packtune.user_code import MODULE_PREFIX

_RLLIBS = {
    value
    for module in (ray.rllib.utils.metrics, ray.tune.result)
    for value in vars(module).values()
    if isinstance(value, str)
}
_RLLIBS_PREFIXES = ("num_", "time_", "iterations_", "env_to_module_", "rlmodule_")
_LISTED = 20


def _finite(value: Any) -> np.ndarray:
    """Wrap a finite number in an array. Anything else, as before any episode ends, gives none."""
    is_number = isinstance(value, int | float | np.number) and math.isfinite(value)
    return np.array([value] if is_number else [], float)


class _Result:
    """The numbers in one result of RLlib's `train`, each as an array with one value or none."""

    def __init__(self, result: Mapping[str, Any]) -> None:
        self._result, self._sampled = result, result.get("env_runners", {})
        self.steps = int(self._sampled.get("num_env_steps_sampled_lifetime", 0))
        self.score = _finite(self._sampled.get("episode_return_mean"))
        evaluated = result.get("evaluation", {}).get("env_runners", {})
        self.evaluation_score = _finite(evaluated.get("episode_return_mean"))
        means = self._sampled.get("module_episode_returns_mean", {})
        self.policy_returns = {str(name): _finite(mean) for name, mean in means.items()}

    def metric(self, name: str) -> np.ndarray:
        """Look up a metric: a policy's return, or a value that a callback has logged."""
        logged = self._sampled.get(name, self._result.get(name))
        return self.policy_returns.get(name, _finite(logged))

    @property
    def logged_names(self) -> set[str]:
        """The names that could serve as metrics: the policies', and those that callbacks logged."""
        names = (str(name) for each in (self._sampled, self._result) for name in each)
        names = (n for n in names if n not in _RLLIBS and not n.startswith(_RLLIBS_PREFIXES))
        return {name for name in (*self.policy_returns, *names) if len(self.metric(name))}


def _never_logged(name: str, logged: Collection[str]) -> str:
    listed = ", ".join(sorted(logged)[:_LISTED]) or "nothing"
    hint = close_name(name, logged)
    return f"no policy or callback gave the metric '{name}'; they gave {listed}" + (
        f"; {hint}" if hint else ""
    )


class RLlibConfigTrainer(OpaqueTrainer):
    """Trains a user's `AlgorithmConfig`. The score is RLlib's `episode_return_mean`.

    With several agents, each policy's return becomes a metric.
    """

    def __init__(
        self,
        config: Any,
        run: Run,
        allocation: Allocation,
        saved: EngineState | None,
        watch: StallWatch,
    ) -> None:
        super().__init__(run, allocation)
        self._watch = watch
        self._steps: int = saved["steps"] if saved else 0
        self._metrics = dict.fromkeys(each.name for each in run.env.metrics)
        self._logged: set[str] = set(saved.get("logged", ())) if saved else set()
        self.inexact = {run.key: None} if saved else {}
        share = 0 if run.params.num_learners else allocation.share
        self._process = set_up_device(share, allocation.simulated)
        torch.set_num_threads(max(int(run.params.num_cpus_for_main_process), 1))
        # Those steps enter the seed, so that a resumed run does not draw the same numbers again.
        seed = derived_seed(run.seed, Stream.PROCESS, self._steps) % 2**30
        seed_global_generators(seed)
        _send_users_code_by_value()
        if saved and "callbacks" in saved:
            config = with_added_policies(config, saved["callbacks"])
        self.algorithm: Any = self._placed(config).debugging(seed=seed).build_algo()
        if saved:
            self._restore(saved)

    def _restore(self, saved: EngineState) -> None:
        self.algorithm.set_state(pickle.loads(saved["algorithm"]))
        if saved["replay"]:
            self.algorithm.local_replay_buffer.set_state(pickle.loads(saved["replay"]))
        has_functions = any(callback_functions(self.algorithm.config))
        lost = ["whatever its callback functions keep"] if has_functions else []
        if "callbacks" in saved:
            lost += restore_callbacks(self.algorithm, saved["callbacks"])
        elif has_callback_objects(self.algorithm.config):
            lost.append("its callbacks' attributes")
        if lost:
            self.notes.append(f"when it resumed it lost {', '.join(lost)}, which began anew")

    def _placed(self, config: Any) -> Any:
        """Give the config the trial's GPU shares, and turn off time-outs that it leaves unset."""
        usual, is_real = type(config)(), not self.allocation.simulated
        for name, value in STRICT.items():
            if getattr(config, name) == getattr(usual, name):
                setattr(config, name, value)
        runner_share = units(self.run.params.num_gpus_per_env_runner) / ONE
        return config.env_runners(num_gpus_per_env_runner=runner_share * is_real).learners(
            num_gpus_per_learner=self.allocation.share / ONE * is_real,
            num_cpus_per_learner=1 if config.num_learners else "auto",
        )

    def iterate(self) -> dict[str, Outcome]:
        try:
            self._watch.begin(self.run.key)
            outcome = self._outcome(_Result(self.algorithm.train()))
        except Stalled:
            limit = f"{self._watch.seconds:g} s (recovery.stall_seconds)"
            outcome = RunFailure("failed", f"an iteration took more than {limit}")
        except (ValueError, RuntimeError) as error:
            outcome = divergence(error)
        finally:
            self._watch.end()
        return {self.run.key: outcome}

    def _outcome(self, result: _Result) -> Outcome:
        steps = max(result.steps - self._steps, 0)
        self._steps += steps
        if self.algorithm.config.is_multi_agent:
            policies = [name for name in result.policy_returns if name not in self._metrics]
            self._metrics |= dict.fromkeys(policies[: MAX_METRICS - len(self._metrics)])
        metrics = {name: result.metric(name) for name in self._metrics}
        self._logged |= result.logged_names | {name for name in metrics if len(metrics[name])}
        missing = [each.name for each in self.run.env.metrics if each.name not in self._logged]
        lack = RunFailure("failed", _never_logged(missing[0], self._logged)) if missing else None
        # A callback may log only now and then, so just a likely misspelling fails at once.
        if lack and close_name(missing[0], self._logged - self._metrics.keys()):
            return lack
        episodes = [(score, 0) for score in result.score]
        evaluated = result.evaluation_score
        statistics = {"evaluation_score": float(evaluated[0])} if len(evaluated) else {}
        weights = self._weights()
        return IterationResult(
            steps, episodes, statistics, weights, metrics=metrics, failure_if_last=lack
        )

    def _weights(self) -> np.ndarray:
        modules = self.algorithm.learner_group.get_weights()
        arrays = (
            np.asarray(weights[name], np.float32).ravel()
            for _, weights in sorted(modules.items())
            for name in sorted(weights)
        )
        return np.concatenate([np.empty(0, np.float32), *arrays])

    def save(self, key: str) -> EngineState:
        replay = getattr(self.algorithm, "local_replay_buffer", None)
        return {
            "exact": False,
            "steps": self._steps,
            "algorithm": ray.cloudpickle.dumps(self.algorithm.get_state()),
            "replay": replay is not None and ray.cloudpickle.dumps(replay.get_state()),
            "callbacks": saved_callbacks(self.algorithm),
            "logged": sorted(self._logged),
        }

    def policy(self, key: str) -> PolicyWeights:
        """Write an RLlib checkpoint to the run's folder, since only RLlib can load its modules."""
        with contextlib.closing(WorkFolder(self.allocation.location, key)) as work:
            self.algorithm.save_to_path(str(work.files / "checkpoint"))
            _blank_secrets(work.files / "checkpoint", Mask.of(self.run.params.as_dict()))
        return {}

    def actors(self) -> list[dict[str, Any]]:
        return [self._process.facts("main")]

    def close(self) -> None:
        algorithm, self.algorithm = self.algorithm, None
        if algorithm is not None:
            algorithm.stop()


def _blank_secrets(checkpoint: Path, mask: Mask) -> None:
    """Overwrite secrets in an RLlib checkpoint. Stars of equal length keep its pickles valid."""
    for secret in map(os.fsencode, mask.long_values):
        for path in checkpoint.rglob("*.pkl"):
            if secret in (content := path.read_bytes()):
                path.write_bytes(content.replace(secret, b"*" * len(secret)))


def _send_users_code_by_value() -> None:
    """Have Ray pickle the user's modules by value, since remote actors cannot import them."""
    files = [name for name in sys.modules if name.startswith(MODULE_PREFIX)]
    for name in (*files, *users_modules()):
        ray.cloudpickle.register_pickle_by_value(sys.modules[name])
