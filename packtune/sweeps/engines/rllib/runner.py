"""RLlib's env runner, on packtune's envs, seeds, devices and precision."""

from typing import Any

import numpy as np
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from packtune.analysis.scores import Episode
from packtune.resources.bundles import units
from packtune.sweeps.devices import DTYPES, Claim, claim
from packtune.sweeps.engines.rllib.precision import DtypeWitness, hold_in_half
from packtune.sweeps.engines.rllib.setup import EVALUATION_RUNNER, TRAINING_RUNNER, RunSetup
from packtune.sweeps.envs.episodes import EpisodeTally
from packtune.sweeps.envs.flat import EnvNotFinite, FlatEnvs, guarded
from packtune.sweeps.envs.source import facts_of, spaces_of
from packtune.sweeps.seeding import Stream
from packtune.sweeps.stalls import StallWatch


class TalliedEnvs(FlatEnvs):
    """Keeps its own count of steps and episodes: RLlib reports only means of means."""

    steps = 0
    clips_rewards = False
    episodes: tuple[Episode, ...] = ()
    _pending: list[tuple[np.ndarray, ...]] | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.settle()
        self._tally, self._pending = EpisodeTally.empty(1, self.num_envs), []
        self._done = np.zeros(self.num_envs, bool)
        return super().reset(seed=seed)[0], {}

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, _ = super().step(actions)
        is_finite = observations.dtype == np.uint8 or np.isfinite(observations).all()
        if not (is_finite and np.isfinite(rewards).all()):
            raise EnvNotFinite("the env gave a reward or an observation that is not finite")
        real, self._done = ~self._done, np.logical_or(terminated, truncated)
        assert self._pending is not None
        self._pending.append((np.array(rewards, float), self._done, real))
        rewards = np.sign(rewards) if self.clips_rewards else rewards
        return observations, rewards, terminated, truncated, {}

    def settle(self) -> None:
        if self._pending:
            rewards, done, real = (np.stack(c)[:, None] for c in zip(*self._pending, strict=True))
            self.episodes += tuple(self._tally.add(rewards, done, real)[0])
            self.steps += int(real.sum())
            self._pending = []


class Runner(SingleAgentEnvRunner):
    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        self._setup = setup = RunSetup.of(config)
        params, index = setup.run.config.params, kwargs.get("worker_index") or 0
        self._claim: Claim | None = None
        self._envs: TalliedEnvs | None = None
        if index:
            share = units(params["num_gpus_per_env_runner"])
            self._claim = claim(share, setup.site.simulated, params["inference_precision"])
        self._watch = StallWatch(setup.stall_seconds)
        config = config.copy(copy_frozen=False)
        config.gym_env_vectorize_mode = "vector_entry_point"
        if setup.site.simulated:
            config.num_gpus_per_env_runner = 0
        super().__init__(config=config, **kwargs)
        kind = EVALUATION_RUNNER if config.in_evaluation else TRAINING_RUNNER
        self._seed = setup.seed(Stream.ENVS, kind, index)
        if self._envs:
            self._envs.action_space.seed(setup.seed(Stream.ACTIONS, kind, index))
        if self._claim:
            setup.seed_process(kind, index)
            self._claim.confirm(next(self.module.parameters()))

    def make_env(self) -> None:
        """The config names the env's maker only meanwhile, because configs are copied and sent."""
        name, self.config.env = self.config.env, self._build_envs
        try:
            super().make_env()
        finally:
            self.config.env = name

    def _build_envs(self, context: dict[str, Any]) -> TalliedEnvs:
        run, source = self._setup.run, self._setup.site.env
        params = run.config.params
        sizes = context["num_envs"], params["num_env_threads"]
        inner = guarded(self._watch, "", source.vector, run.config.env_config, *sizes)
        uint8 = facts_of(*spaces_of(inner)).keeps_uint8(params.get("model", "mlp"))
        self._envs = TalliedEnvs(inner, self._watch, run.key, uint8)
        self._envs.clips_rewards = params.get("clip_rewards", False)
        return self._envs

    def _try_env_step(self, actions: Any) -> Any:
        """RLlib would hide the env's failure behind an error with no message."""
        try:
            return super()._try_env_step(actions)
        except RuntimeError as error:
            raise (error.__cause__ or error) from None

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """RLlib's own ends the process on any error, and the cause is lost with it."""
        if self.config.restart_failed_env_runners:
            return super().apply(func, *args, **kwargs)
        return func(self, *args, **kwargs)

    def make_module(self) -> None:
        """A restarted runner comes through here too. One that never samples stays in float32."""
        super().make_module()
        mode = self._setup.run.config.params["inference_precision"]
        if mode != "fp32" and self._envs:
            hold_in_half(self.module, DTYPES[mode])
        self._witness = DtypeWitness(self.module)

    def drain(self) -> dict[str, Any]:
        """What the runner has done since it was last asked."""
        envs, report = self._envs, {"steps": 0, "episodes": ()}
        if envs:
            envs.settle()
            report = {"steps": envs.steps, "episodes": envs.episodes}
            envs.steps, envs.episodes = 0, ()
        role = "evaluation runner" if self.config.in_evaluation else "env runner"
        return report | {
            "dtype": self._witness.seen,
            "actor": self._claim and self._claim.facts(role),
        }

    def stop(self) -> None:
        try:
            super().stop()
        finally:
            self._watch.close()
