"""Envs with known answers, each of which isolates one thing, and envs that misbehave."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.utils import EzPickle

from packtune.engines.seeding import Stream, derived_seed
from packtune.envs.torch_env import TorchEnv


class Corridor(gym.Env):
    """`length` steps with a one-hot clock as observation, and a reward of 1 on the last."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=1):
        self.length = length
        self.observation_space = gym.spaces.Discrete(length + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.clock, {}

    def step(self, action):
        self.clock += 1
        ended = self.clock == self.length
        return self.clock, float(ended), ended, False, {}


class CutShort(Corridor):
    """One state for ever, with a reward of 1, truncated after each step: V = 1 / (1 - gamma)."""

    def step(self, action):
        return 0, 1.0, False, True, {}


class CutAtTwo(Corridor):
    """Steps from state 0 into state 1, then stays there and earns 1, and is truncated."""

    def step(self, action):
        self.clock += 1
        return 1, float(self.clock > 1), False, self.clock == 2, {}


class Ageing(Corridor):
    """Episodes of one step, each of which earns the number of steps that this env has taken."""

    age = 0

    def step(self, action):
        self.age += 1
        return 1, float(self.age), True, False, {}


class MatchTheSign(gym.Env):
    """The reward is 1 for the action, counted from 5, that names the observation."""

    observation_space = gym.spaces.Dict({"sign": gym.spaces.Discrete(2)})
    action_space = gym.spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(2))
        return {"sign": self.sign}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return {"sign": self.sign}, float(action - 5 == self.sign), True, False, {}


class HitTheMark(gym.Env):
    """The best action is (14, 17), in a Box that is not centred on 0."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(10, 20, (2, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.ones(1, np.float32), -np.abs(action[:, 0] - (14, 17)).sum(), True, False, {}


class ManyButtons(Corridor):
    action_space = gym.spaces.MultiDiscrete([2, 3])


class Switchable(HitTheMark):
    """Counts its builds, and changes the `options` that it is given."""

    builds = 0

    def __init__(self, discrete=False, options=None, wind=0.0):
        Switchable.builds += 1
        if discrete == "exit":
            raise SystemExit(3)
        if discrete:
            self.action_space = gym.spaces.Discrete(2)
        if options is not None:
            options.setdefault("speed", 1)

    def step(self, action):
        return np.ones(1, np.float32), 0.0, True, False, {}


class TakesOneDict(Corridor):
    def __init__(self, config):
        super().__init__(config["length"])


class Unseeded(CartPoleEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + np.random.default_rng().random(), *rest


class ForgetsItsState(CartPoleEnv, EzPickle):
    """Pickles as Box2D and MuJoCo envs do."""

    def __init__(self):
        CartPoleEnv.__init__(self)
        EzPickle.__init__(self)


class NeverLoads(CartPoleEnv):
    def __setstate__(self, state):
        raise RuntimeError("this pickles, and does not load")


class Slow(CartPoleEnv):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


class Lopsided(CartPoleEnv):
    """Slow for the fused runs whose seeds are listed."""

    def __init__(self, slow_seeds):
        super().__init__()
        self.slow, self.pause = [derived_seed(seed, Stream.ENVS, 0) for seed in slow_seeds], 0

    def reset(self, *, seed=None, options=None):
        self.pause = 0.002 if seed in self.slow else self.pause
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(self.pause)
        return super().step(action)


class Gated(CartPoleEnv):
    """Steps only while the file `gate` exists, and takes GATED_PAUSE seconds for a step.

    It lets the driver try it out, which is with the seed 0.
    """

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)

    def step(self, action):
        while self.np_random_seed and not self.gate.exists():
            time.sleep(0.05)
        time.sleep(float(os.environ.get("GATED_PAUSE", 0)))
        return super().step(action)


class Faulty(CartPoleEnv):
    """Misbehaves at step `at` of the fused run with seed `victim`, or of any run if that is None.

    With `while_exists`, only as long as that file exists.
    """

    def __init__(self, fault, victim=2, at=40, while_exists=None):
        super().__init__()
        self.fault, self.victim, self.at, self.while_exists = fault, victim, at, while_exists
        self.steps, self.chosen = 0, victim is None

    def reset(self, *, seed=None, options=None):
        if self.victim is not None and seed == derived_seed(self.victim, Stream.ENVS, 0):
            self.chosen = True
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        armed = self.while_exists is None or os.path.exists(self.while_exists)
        if self.chosen and self.steps == self.at and armed:
            observation, reward = getattr(self, self.fault)(observation, reward)
        return observation, reward, *rest

    def raises(self, *_):
        raise RuntimeError("the pole snapped")

    def hangs(self, *_):
        while True:
            try:
                time.sleep(1)
            except Exception:
                continue

    def hangs_deaf(self, *_):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(600)

    def nan_reward(self, observation, reward):
        return observation, float("nan")

    def nan_observation(self, observation, reward):
        return observation * np.nan, reward

    def dies(self, *_):
        os.kill(os.getpid(), signal.SIGKILL)

    def dies_once(self, *_):
        os.remove(self.while_exists)
        self.dies()


class Drift(TorchEnv):
    """A user's batched env: steer a noisy point to 0."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    max_episode_steps = 10

    def reset(self, noise):
        return 2 * noise - 1

    def step(self, state, action, noise):
        state = state + 0.5 * action + 0.01 * (noise - 0.5)
        return state, -state[:, 0].abs(), state[:, 0].abs() > 100


class Branching(Drift):
    """Reads a tensor's value, which no CUDA graph can hold."""

    def step(self, state, action, noise):
        return super().step(state, action if state.sum() > 0 else -action, noise)


class Greedy(Drift):
    """Runs out of memory, as torch does at its cap, when it steps more than `most` envs."""

    def __init__(self, most):
        self.most = most

    def step(self, state, action, noise):
        import torch

        if len(state) > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().step(state, action, noise)


class Beacon(TorchEnv):
    """An image with one bright quarter, which moves at each step. Naming it earns 1 of 2."""

    action_space = gym.spaces.Discrete(4)
    max_episode_steps = 2

    def __init__(self, side=8, channels_first=False):
        self.half, self.channels_first = side // 2, channels_first
        shape = (3, side, side) if channels_first else (side, side, 3)
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, noise):
        return (4 * noise).floor()

    def step(self, state, action, noise):
        return self.reset(noise), (action == state[:, 0]).float(), action < 0

    def observe(self, state):
        import torch

        quarters = (state == torch.arange(4, device=state.device)).view(-1, 2, 1, 2, 1, 1)
        image = quarters.expand(-1, 2, self.half, 2, self.half, 3).flatten(3, 4).flatten(1, 2) * 255
        return image.permute(0, 3, 1, 2) if self.channels_first else image


class TwoLives(Corridor):
    """Four steps. The second costs a life, and the last earns 5."""

    def __init__(self):
        super().__init__(length=4)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"lives": 2}

    def step(self, action):
        clock, reward, *ends, _ = super().step(action)
        return clock, 5 * reward, *ends, {"lives": 2 - clock // 2}


class Uneven(Corridor):
    """The envs of a vector play 1 step or 7, by the parity of their seed. Each step earns 1."""

    def __init__(self):
        super().__init__(length=7)

    def reset(self, *, seed=None, options=None):
        self.length = self.length if seed is None else (1, 7)[seed % 2]
        return super().reset(seed=seed)

    def step(self, action):
        clock, _, *rest = super().step(action)
        return clock, 1.0, *rest


class InTurn(Corridor):
    """Five steps, in which the actions 0, 1, 2, 0, 1 each earn 1. Only the mask shows which."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self):
        super().__init__(length=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {"action_mask": np.arange(3) == 0}

    def step(self, action):
        reward = float(action == self.clock % 3)
        clock, _, *ends, _ = super().step(action)
        return 0, reward, *ends, {"action_mask": np.arange(3) == clock % 3}


class Fading(Corridor):
    """One step, in which action 1 earns 1 for an env's first `good` episodes, and later -1."""

    def __init__(self, good):
        super().__init__()
        self.good = good

    def step(self, action):
        self.good -= 1
        return 1, float(action if self.good >= 0 else -action), True, False, {}


class FarFromZero(gym.Env):
    """The observation is 1000 or 1001, and the reward is 1 for the action that says which."""

    observation_space = gym.spaces.Box(0, 2000, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(2))
        return np.float32([1000 + self.sign]), {}

    def step(self, action):
        return np.float32([1000 + self.sign]), float(action == self.sign), True, False, {}
