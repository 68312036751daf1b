"""The model of a run's time, and the timings that go into it."""

import contextlib
import time
from typing import ClassVar

import gymnasium as gym
import pytest

from packtune.engines.base import start_trainer
from packtune.engines.fused.rates import acts_in_kernel, learns_in_kernel
from packtune.engines.trainer import Allocation
from packtune.envs.inspection.timing import episode_steps
from packtune.envs.kinds.registry import kind_of
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.env_facts import EnvTiming
from packtune.resources import run_time
from packtune.resources.machines.speed import Slowness, slowness_here
from packtune.resources.run_time import (
    expected_evaluation_time,
    expected_time,
    modelled_pace,
    modelled_time,
)
from packtune.search_spaces.schema.sections import FinalEvaluation, Stop
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import tiny, tiny_ppg, tiny_replay


class Timed(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    built: ClassVar = []

    def __init__(self, step_seconds=0.0, reset_seconds=0.0, breaks_at=0):
        self.seconds, self.breaks_at = (step_seconds, reset_seconds), breaks_at
        self.built.append(1)

    def reset(self, *, seed=None, options=None):
        time.sleep(self.seconds[1])
        self.age = 0
        return self.observation_space.low, {}

    def step(self, action):
        time.sleep(self.seconds[0])
        self.age += 1
        assert self.age != self.breaks_at
        return self.observation_space.low, 0.0, False, self.age == 10, {}


def config_of(algorithm="PPO", env="CartPole-v1", keys=None, **params):
    spec = {"env": env, "algorithm": algorithm, "preset": "fast", "params": params}
    return prepare(spec | {"stop": {"steps": 10**5}} | (keys or {})).configs[0]


def alone(config):
    return modelled_time(config, 10**5).of_stack(1)


@pytest.mark.parametrize(
    ("algorithm", "env", "params", "measured"),
    [
        ("PPO", "CartPole-v1", {}, 15),
        ("PPO", "CartPole-v1", {"num_epochs": 20}, 23),
        ("PPO", "CartPole-v1", {"num_envs_per_env_runner": 1}, 86),
        ("PPO", "CartPole-v1", {"compile": "eager", "fcnet_hiddens": [256, 256]}, 192),
        ("PPO", "packtune/CartPole-v1", {}, 62),
        ("PPO", "packtune/Acrobot-v1", {}, 149),
        ("DQN", "CartPole-v1", {}, 130),
        ("DQN", "CartPole-v1", {"n_step": 1}, 50),
        ("SAC", "Pendulum-v1", {"train_batch_size": 256}, 295),
        ("SAC", "Pendulum-v1", {"n_step": 3}, 698),
    ],
)
def test_the_model_is_near_the_microseconds_a_step_of_the_reference_machine(
    algorithm, env, params, measured
):
    assert 10 * alone(config_of(algorithm, env, **params)) == pytest.approx(measured, rel=0.25)


def test_a_stack_shares_a_torch_env_and_not_a_python_one():
    shared, own = (modelled_time(config_of(env=f"{n}Pendulum-v1"), 1) for n in ("packtune/", ""))
    assert shared.of_stack(8) < 2 * shared.of_stack(1)
    assert own.of_stack(8) > 7 * own.of_stack(1)


def test_rllib_costs_many_times_more():
    fused, rllib = (prepare(tiny(engine=each)).configs[0] for each in ("fused", "rllib"))
    assert alone(rllib) > 10 * alone(fused)


def test_steps_before_learning_starts_are_cheap_and_the_pace_agrees():
    config = config_of("SAC", "Pendulum-v1", num_steps_sampled_before_learning_starts=5000)
    first, both = (modelled_time(config, steps).of_stack(1) for steps in (5000, 10_000))
    assert first == pytest.approx(5000 * modelled_pace(config).sampling)
    assert both > 2.2 * first
    assert modelled_pace(config).cost(Stop(steps=10_000)) == pytest.approx(both)


def test_only_the_expected_time_follows_the_machine_and_the_env(monkeypatch):
    quick = config_of(env=Timed)
    slow = config_of(env=Timed, keys={"env_config": {"step_seconds": 0.003}})
    assert alone(quick) == alone(slow)
    assert 2.7 < expected_time(slow, 1000).each < 10
    assert expected_time(quick, 1000).each < 0.5
    assert 0.1 < min(slowness_here()) <= max(slowness_here()) < 20
    torch_env = config_of(env="packtune/CartPole-v1")
    monkeypatch.setattr(run_time, "slowness_here", lambda: Slowness(3, 3))
    assert expected_time(torch_env, 10**5).of_stack(1) == pytest.approx(3 * alone(torch_env))


def test_an_evaluation_takes_its_episodes_steps():
    config = config_of(env=Timed)
    config.env.facts.timings.append(EnvTiming(0.01, 0, 10))
    whole, cut = (FinalEvaluation(episodes=20, max_steps=steps) for steps in (99, 5))
    assert expected_evaluation_time(config, whole).each == pytest.approx(200 * 0.01, rel=0.1)
    assert expected_evaluation_time(config, cut).each == pytest.approx(100 * 0.01, rel=0.1)


def test_the_timing_counts_resets_and_plays_only_once_and_when_asked():
    env = config_of(env=Timed, keys={"env_config": {"reset_seconds": 0.02}}).env
    assert not env.facts.timings
    timing, built = kind_of(env).timing(), len(Timed.built)
    assert timing.cpu_seconds < 0.001 < timing.seconds
    assert (kind_of(env).timing(), len(Timed.built)) == (timing, built)


def test_an_env_that_breaks_while_it_is_timed_keeps_its_facts():
    env = config_of(env=Timed, keys={"env_config": {"breaks_at": 5}}).env
    assert kind_of(env).timing()[:2] == env.facts.step_time
    assert not env.facts.trouble


@pytest.mark.parametrize(
    ("limit", "ends", "guess"),
    [(500, [], 500), (None, [], 200), (500, [10, 30], 260), (None, [10, 30], 40), (99, [8, 8], 8)],
)
def test_the_guess_of_an_episodes_length(limit, ends, guess):
    assert episode_steps(limit, ends, 7) == guess


@pytest.mark.parametrize(
    "spec",
    [
        tiny(),
        tiny(env="packtune/CartPole-v1"),
        tiny({"compile": "eager"}),
        tiny({"use_lstm": True, "lstm_cell_size": 8}),
        tiny_ppg(),
        tiny_replay("SAC"),
        tiny_replay("DQN", {"n_step": 2}),
    ],
)
def test_the_rates_foresee_where_the_kernel_is_used(spec):
    run = prepare(spec).runs[0]
    with (
        contextlib.closing(StallWatch(60)) as watch,
        contextlib.closing(start_trainer([run], Allocation(), {}, watch)) as stack,
    ):
        backend, sampler = type(stack.algorithm.backend).__name__, type(stack.sampler).__name__
    assert learns_in_kernel(run.params, run.env.facts) == (
        backend in ("CBackend", "CReplayBackend")
    )
    assert acts_in_kernel(run.params, run.env.facts) == ("Kernel" in sampler)
