"""Small envs in gymnax's and Brax's forms, whose right results are known."""

import time

import gymnax
import jax
import jax.numpy as jnp
from brax.envs import base
from brax.envs.wrappers import training
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import GymnaxWrapper, StickyActionWrapper


@struct.dataclass
class State(environment.EnvState):
    start: jax.Array
    is_odd: jax.Array
    key: jax.Array


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 3
    falls_at: int = 100
    pay: float = 1.0


class Clock(environment.Environment):
    """Shows its age and its random start. Only the action that its mask allows is paid."""

    def __init__(self, tracing_seconds=0):
        self.tracing_seconds = tracing_seconds

    default_params = property(lambda self: Params())

    def observation_space(self, params):
        clock, mask = spaces.Box(0, 100, (2,)), spaces.Box(0, 1, (2,))
        return spaces.Dict({"clock": clock, "action_mask": mask})

    def action_space(self, params):
        return spaces.Discrete(2)

    def get_obs(self, state, params=None, key=None):
        mask = jnp.array([~state.is_odd, state.is_odd])
        return {"clock": jnp.array([state.time, state.start]), "action_mask": mask}

    def reset_env(self, key, params):
        state = State(0, jax.random.uniform(key), jnp.array(False), jax.random.wrap_key_data(key))
        return self.get_obs(state), state

    def is_terminated(self, state, params):
        return state.time >= params.falls_at

    def step_env(self, key, state, action, params):
        time.sleep(self.tracing_seconds)
        reward = params.pay * (action == state.is_odd)
        state = state.replace(time=state.time + 1, is_odd=~state.is_odd)
        ended, info = self.is_terminated(state, params), {"age": state.time, "all": jnp.ones(3)}
        return self.get_obs(state), state, reward, ended, info


class OldClock(Clock):
    """As envs were written for gymnax 0.x: the time limit is among its ends."""

    def is_terminated(self, state, params):
        return (state.time >= params.falls_at) | (state.time >= params.max_steps_in_episode)


class FiveValues(Clock):
    def step(self, key, state, action, params=None):
        return self.step_env(key, state, action, params)


class WrongShape(Clock):
    def get_obs(self, state, params=None, key=None):
        return super().get_obs(state) | {"clock": jnp.zeros(5)}


class Branches(Clock):
    def is_terminated(self, state, params):
        return bool(state.time >= params.falls_at)


def old_api(falls_at=100):
    return LegacyStepAPIWrapper(Clock()), Params(falls_at=falls_at)


def sticky():
    env, params = gymnax.make("CartPole-v1")
    return StickyActionWrapper(env, 0.25), params


class Doubled(GymnaxWrapper):
    def __init__(self, env, with_final):
        super().__init__(env)
        self._with_final = with_final

    def step(self, key, state, action, params=None):
        seen, *rest, info = self._env.step(key, state, action, params)
        final = info["final_observation"] * (2 if self._with_final else 1)
        return 2 * seen, *rest, info | {"final_observation": final}


def doubled(with_final):
    env, params = gymnax.make("CartPole-v1")
    return StickyActionWrapper(Doubled(env, with_final), 0.25), params


class BraxClock(base.Env):
    """It lives again after its fall, as a robot may whose action is repeated."""

    observation_size, action_size, backend = 2, 1, "none"

    def __init__(self, falls_at=100):
        self.falls_at = falls_at

    def reset(self, rng):
        seen, zero = jnp.array([0, jax.random.uniform(rng)]), jnp.zeros(())
        return base.State(seen, seen, zero, zero, {"age": zero})

    def step(self, state, action):
        seen = state.obs + jnp.array([1, 0])
        state.metrics.update(age=seen[0])
        done = (seen[0] == self.falls_at).astype(float)
        return state.replace(pipeline_state=seen, obs=seen, reward=jnp.ones(()), done=done)


def as_brax_creates_it(falls_at=100):
    return training.AutoResetWrapper(training.EpisodeWrapper(BraxClock(falls_at), 3, 1))


def batched():
    return training.wrap(BraxClock())
