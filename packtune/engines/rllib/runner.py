"""RLlib's env runner, on packtune's envs, seeds, devices and precision."""

from typing import Any

from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from packtune.engines.devices import ProcessDevice, set_up_device
from packtune.engines.precision import DTYPES
from packtune.engines.rllib.envs import CountingEnvs
from packtune.engines.rllib.modules import squash_greedy_actions
from packtune.engines.rllib.precision import DtypeRecorder, hold_in_half
from packtune.engines.rllib.setup import EVALUATION_RUNNER, TRAINING_RUNNER, RunSetup
from packtune.engines.seeding import Stream
from packtune.envs.stepping.hosts import InProcess
from packtune.envs.stepping.stalls import StallWatch
from packtune.ray_compat import EnvRunnerHooks
from packtune.resources.bundles import units


class Runner(EnvRunnerHooks, SingleAgentEnvRunner):
    """The env runner of every RLlib run, local or remote, for training or for evaluation."""

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        self._setup = setup = RunSetup.of(config)
        params, index = setup.run.params, kwargs.get("worker_index") or 0
        self._process: ProcessDevice | None = None
        self._envs: CountingEnvs | None = None
        if index:
            share = units(params.num_gpus_per_env_runner)
            self._process = set_up_device(
                share, setup.allocation.simulated, params.inference_precision
            )
        self._watch = StallWatch(setup.stall_seconds)
        config = config.copy(copy_frozen=False)
        config.gym_env_vectorize_mode = "vector_entry_point"
        if setup.allocation.simulated:
            config.num_gpus_per_env_runner = 0
        super().__init__(config=config, **kwargs)
        kind = EVALUATION_RUNNER if config.in_evaluation else TRAINING_RUNNER
        self.set_env_seed(setup.seed(Stream.ENVS, kind, index))
        if self._envs:
            self._envs.action_space.seed(setup.seed(Stream.ACTIONS, kind, index))
        if self._process:
            setup.seed_process(kind, index)
            self._process.confirm(next(self.module.parameters()))

    def make_env(self) -> None:
        """Build packtune's envs in place of the one that the config names.

        The config holds the builder only during this call, because configs are copied and sent.
        """
        name, self.config.env = self.config.env, self._build_envs
        try:
            super().make_env()
        finally:
            self.config.env = name

    def _build_envs(self, context: dict[str, Any]) -> CountingEnvs:
        run = self._setup.run
        host = InProcess(run.env, self._watch)
        self._envs = CountingEnvs(
            host, run.key, context["num_envs"], run.params, self.config, run.env.metrics
        )
        return self._envs

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Call `func` on this runner, and let its errors reach the caller.

        RLlib's own version ends the process on any error, and the cause is lost with it. That is
        used only where failed runners are to be restarted.
        """
        if self.config.restart_failed_env_runners:
            return super().apply(func, *args, **kwargs)
        return func(self, *args, **kwargs)

    def make_module(self) -> None:
        """Build the module in the run's inference precision. Also called when a runner restarts.

        A runner that never samples stays in float32.
        """
        super().make_module()
        if self.config.in_evaluation:
            squash_greedy_actions(self.module)
        mode = self._setup.run.params.inference_precision
        if mode != "fp32" and self._envs:
            hold_in_half(self.module, DTYPES[mode])
        self._dtype_recorder = DtypeRecorder(self.module)

    def drain(self) -> dict[str, Any]:
        """Return the steps and episodes since the last call, and the runner's dtype and facts."""
        envs, report = self._envs, {"steps": 0, "episodes": (), "metrics": []}
        if envs:
            envs.settle()
            report = {"steps": envs.steps, "episodes": envs.episodes, "metrics": envs.metrics}
            envs.steps, envs.episodes, envs.metrics = 0, (), []
        role = "evaluation runner" if self.config.in_evaluation else "env runner"
        return report | {
            "dtype": self._dtype_recorder.seen,
            "actor": self._process and self._process.facts(role),
        }

    def stop(self) -> None:
        try:
            super().stop()
        finally:
            self._watch.close()
