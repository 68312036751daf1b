"""How long runs take to train on one CPU core: by a model alone, or with this machine's timings.

The model counts an iteration's calls and multiplications, and prices them at its engine's `Rates`.
Its constants are seconds on the reference machine; benchmarks/run_time.py checks them.
"""

import math
from typing import NamedTuple

from packtune.hyperparameters.env_facts import EnvFacts, EnvTiming
from packtune.hyperparameters.groups.agents import AgentParams
from packtune.resources.machines.speed import Slowness, slowness_here
from packtune.search_spaces.configs import Config, Rates
from packtune.search_spaces.schema.sections import FinalEvaluation, Stop

_ACTING_PRODUCT, _LEARNING_PRODUCT = 4.5e-11, 1.6e-11
# A tensor operation of a torch env: the call, and each env in it.
_TORCH_CALL, _TORCH_ROW = 3e-6, 30e-9
# The guesses of an env's step, where no clock may be read.
_PLAIN_ENV, _VECTOR_CALL, _EMULATOR, _DRAWING_ENV = 40e-6, 66e-6, 100e-6, 600e-6
_VECTOR_ROW, _PLAIN_AGENT, _BATCHED_AGENT = 0.1e-6, 100e-6, 1e-3
# A step of a stack's JAX envs: the call, and the guesses of each env for a byte of its state.
_JAX_CALL, _JAX_GAME_BYTE, _JAX_PHYSICS_BYTE = 90e-6, 1e-9, 20e-9
_JAX_ROW = 0.4e-6
# The calls of a VMAS step, which a stack shares, take as long as this many envs add to them.
_VMAS_CALLS = 1000
# Choosing random actions between the timed steps slows them a little.
_OF_TIMED = 0.93
_FINAL_EVALUATION_ENVS = 10


class RunTime(NamedTuple):
    """The seconds of a stack's training: those that its runs share, and those of each one."""

    shared: float
    each: float

    def of_stack(self, runs: float) -> float:
        return self.shared + runs * self.each

    def times(self, factor: float) -> "RunTime":
        return RunTime(factor * self.shared, factor * self.each)


def total(*parts: RunTime) -> RunTime:
    return RunTime(*map(sum, zip(*parts, strict=True)))


class Phases(NamedTuple):
    """A `RunTime` in the parts that different processes may take over."""

    acting: RunTime
    envs: RunTime
    learning: RunTime

    def times(self, factor: float) -> "Phases":
        return Phases(*(each.times(factor) for each in self))


class Pace(NamedTuple):
    """The modelled seconds of one env step of a lone run. A record keeps it, for the `cost` column.

    `learning` is spent only after the first `warm_up` steps. An iteration has `batch` steps.
    """

    sampling: float
    learning: float
    warm_up: int
    batch: int

    def cost(self, stop: Stop, steps_to_reward: float = math.nan) -> float:
        """The seconds until the run has used its budget, or has met `stop.reward` at that step."""
        steps = steps_of_budget(stop, self.batch)
        steps = steps_to_reward if steps_to_reward < steps else steps
        if steps == math.inf:
            return stop.seconds or math.nan
        seconds = steps * self.sampling + max(steps - self.warm_up, 0) * self.learning
        return min(seconds, stop.seconds or math.inf)


def steps_of_budget(stop: Stop, batch: int) -> float:
    """The steps that `stop` allows a run, in whole iterations. Infinite if it counts neither."""
    iterations = stop.iterations, stop.steps and math.ceil(stop.steps / batch)
    return batch * min(filter(None, iterations), default=math.inf)


def modelled_time(config: Config, steps: float) -> RunTime:
    """The time of a run's first `steps` on the config's first env, without its final evaluation.

    It reads no clock, so a search may use it.
    """
    return total(*TimeModel.guessed(config).training(steps))


def expected_time(config: Config, steps: float) -> RunTime:
    """As `modelled_time`, for this machine. The first call times the machine and plays the env."""
    return total(*TimeModel.measured(config).training(steps))


def expected_evaluation_time(config: Config, settings: FinalEvaluation) -> RunTime:
    """The time of a final evaluation on this machine. The length of its episodes is a guess."""
    return total(*TimeModel.measured(config).final_evaluation(settings))


def modelled_pace(config: Config) -> Pace:
    """`modelled_time` of a lone run, as plain numbers."""
    params = config.params
    acting, envs, learning = TimeModel.guessed(config).iteration().times(1 / params.batch_rows)
    sampling = total(acting, envs).of_stack(1)
    return Pace(sampling, learning.of_stack(1), params.warm_up, params.batch_rows)


class TimeModel(NamedTuple):
    """Works out the times of a config's runs, for some speed of the env and of the machine."""

    config: Config
    timing: EnvTiming
    slowness: Slowness

    @staticmethod
    def guessed(config: Config) -> "TimeModel":
        seconds = _guessed_step(config.env.facts)
        return TimeModel(config, EnvTiming(seconds, seconds), Slowness())

    @staticmethod
    def measured(config: Config) -> "TimeModel":
        """An env that could not be timed, as before the spec's `setup`, keeps its guess."""
        kind, guess = config.env.facts.kind, TimeModel.guessed(config).timing
        seconds, cpu_seconds, length = kind(config.env).timing() if kind else guess
        timing = EnvTiming(_OF_TIMED * seconds, _OF_TIMED * cpu_seconds) if seconds else guess
        return TimeModel(config, timing._replace(episode_steps=length), slowness_here())

    def training(self, steps: float) -> Phases:
        params = self.config.params
        acting, envs, learning = self.iteration().times(1 / params.batch_rows)
        learnt = max(steps - params.warm_up, 0)
        return Phases(acting.times(steps), envs.times(steps), learning.times(learnt))

    def iteration(self) -> Phases:
        """One iteration that learns, with its part of the periodic evaluations."""
        params, rates, python = self.config.params, self._rates, self.slowness.python
        stepped = params.num_envs_per_env_runner + params.scoring_envs
        acting, envs, _ = self._play(rates.step, stepped).times(params.rollout_length)
        turns = total(RunTime(*rates.iteration), RunTime(*rates.round).times(params.rounds))
        acting = total(acting, turns.times(python))
        if interval := params.evaluation_interval:
            episodes = params.evaluation_duration
            played = self._evaluation(episodes, episodes, math.inf).times(1 / interval)
            acting, envs = total(acting, played.acting), total(envs, played.envs)
        arithmetic = calls = 0.0
        for own, facts in params.policies(self.config.env.facts):
            net = own.net_size(facts)
            a_pass = net.products * _LEARNING_PRODUCT + net.activations * rates.activation
            arithmetic += own.passes * a_pass + own.updates * net.weights * rates.weight
            calls += own.updates * rates.update
        return Phases(acting, envs, RunTime(calls * python, arithmetic * self.slowness.arithmetic))

    def final_evaluation(self, settings: FinalEvaluation) -> Phases:
        envs = min(settings.episodes, _FINAL_EVALUATION_ENVS)
        return self._evaluation(settings.episodes, envs, settings.max_steps)

    def _evaluation(self, episodes: int, envs: int, max_steps: float) -> Phases:
        steps = math.ceil(episodes / envs) * min(self.timing.episode_steps, max_steps)
        return self._play(self._rates.greedy_step, envs).times(steps)

    @property
    def _rates(self) -> Rates:
        return self.config.engine.rates(self.config.params, self.config.env.facts)

    def _play(self, call: float, envs: int) -> Phases:
        """One step of this many envs a run, where asking the policy takes `call` seconds."""
        params, (python, arithmetic) = self.config.params, self.slowness
        products: float = sum(
            own.net_size(facts).products * own.num_envs_per_env_runner
            for own, facts in params.policies(self.config.env.facts)
        )
        products *= _ACTING_PRODUCT * arithmetic / params.num_envs_per_env_runner
        acting = RunTime(call * python, envs * (self._rates.sample * python + products))
        return Phases(acting, self._env_step(envs), RunTime(0, 0))

    def _env_step(self, envs: int) -> RunTime:
        params, facts, seconds = self.config.params, self.config.env.facts, self.timing.seconds
        if facts.is_torch:
            an_operation = RunTime(_TORCH_CALL, envs * _TORCH_ROW)
            return an_operation.times(facts.torch_calls * self.slowness.python)
        if facts.is_jax:
            return RunTime(_JAX_CALL * self.slowness.python, envs * seconds)
        is_team = isinstance(params, AgentParams) and params.plays_in_lockstep(facts)
        if is_team and not facts.why_apart:
            an_env = seconds / (_VMAS_CALLS + params.num_envs_per_env_runner)
            return RunTime(_VMAS_CALLS * an_env, envs * an_env)
        if facts.steps_jointly:
            return RunTime(seconds, envs * _VECTOR_ROW)
        if facts.is_vector and not facts.threaded:
            # It was timed as a whole, with as many envs as it trains with.
            return RunTime(0, seconds * envs / params.num_envs_per_env_runner)
        return RunTime(0, seconds * envs)


def _guessed_step(facts: EnvFacts) -> float:
    if facts.is_jax:
        a_byte = _JAX_PHYSICS_BYTE if facts.axes and not facts.images else _JAX_GAME_BYTE
        return _JAX_ROW + facts.state_bytes * a_byte
    if facts.has_frames:
        return _DRAWING_ENV
    if facts.threaded:
        return _EMULATOR
    if facts.agents:
        acting = 1 if facts.takes_turns else len(facts.agents)
        return acting * (_BATCHED_AGENT if facts.is_vector else _PLAIN_AGENT)
    return _VECTOR_CALL if facts.is_vector else _PLAIN_ENV
