"""Small goal envs whose every step is known."""

import gymnasium as gym
import numpy as np

KEYS = "observation", "achieved_goal", "desired_goal"


class Line(gym.Env):
    """Whatever the action, step t achieves start + t. Episodes start at 0, 10, 20 and so on.

    The goal is `distance` from the start. `ends` names what ends an episode before its time limit.
    """

    observation_space = gym.spaces.Dict({k: gym.spaces.Box(-np.inf, np.inf, (1,)) for k in KEYS})

    def __init__(self, length=3, distance=7, ends=None, box=False, pay=2.0):
        self.length, self.distance, self.ends, self.pay = length, distance, ends, pay
        self.action_space = gym.spaces.Box(-1, 1, (2,)) if box else gym.spaces.Discrete(2)
        self.start = -10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.clock = self.start + 10, 0
        return self.observe(), {}

    def observe(self):
        values = self.clock, self.start + self.clock, self.start + self.distance
        return {key: np.float32([value]) for key, value in zip(KEYS, values, strict=True)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.where((achieved_goal == desired_goal).all(axis=-1), self.pay, -self.pay)

    def step(self, action):
        self.clock += 1
        seen = self.observe()
        is_success, is_last = self.clock == self.distance, self.clock == self.length
        info = {"is_success": is_success, "weights": np.float32([self.clock, 100])}
        info |= {"crashed": True} if is_last and self.ends == "crash" else {}
        reward = float(self.compute_reward(seen["achieved_goal"], seen["desired_goal"], info))
        terminated = "crashed" in info or (self.ends == "goal" and is_success)
        return seen, reward, terminated, is_last, info


class OneAtATime(Line):
    """Its methods give one answer for a whole batch, without an error. It ends near a goal."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(np.linalg.norm(achieved_goal - desired_goal))

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) <= 1)


class Dense(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(axis=-1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


class ReadsInfo(Line):
    """One key has the name of an entry of the stack's state, and the other is seldom there."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        cost = info["weights"][0] + (50 if "crashed" in info else 0)
        return super().compute_reward(achieved_goal, desired_goal, info) - cost


class Cells(Line):
    observation_space = gym.spaces.Dict({key: gym.spaces.Discrete(8) for key in KEYS})

    def observe(self):
        return dict(zip(KEYS, (self.clock, self.clock, self.distance), strict=True))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(10 * int(achieved_goal) + int(desired_goal))


class ReadsItsOwnGoal(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - (self.start + self.distance)).sum(axis=-1)


class IgnoresTheGoal(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0


class ReadsText(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) * len(info.get("x", "a"))

    def step(self, action):
        *results, info = super().step(action)
        return *results, info | {"x": "b"}


class CannotJudge(Line):
    def step(self, action):
        return self.observe(), 0.0, False, False, {}

    compute_reward = None


class FailsLater(Line):
    """Raises when it is asked about many goals from beyond the episodes of an inspection."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        if np.ndim(desired_goal) == 2 and len(desired_goal) < 100 and desired_goal.max() > 30:
            raise ValueError("too far")
        return super().compute_reward(achieved_goal, desired_goal, info)


class ShiftsGoals(gym.ObservationWrapper):
    def observation(self, observation):
        return {key: each + 1 for key, each in observation.items()}


class ShiftsObservations(gym.ObservationWrapper):
    def observation(self, observation):
        return observation | {"observation": observation["observation"] + 1}


class AddsBonus(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 5, *rest


class DeclaresBonus(AddsBonus):
    def compute_reward(self, *arguments):
        return self.env.compute_reward(*arguments) + 5


def lines(num_envs):
    return gym.vector.SyncVectorEnv([Line] * num_envs)


class Pictures(Line):
    """Its goals are small images of bytes, with the position in every pixel."""

    observation_space = gym.spaces.Dict(
        {k: gym.spaces.Box(0, 255, (3, 3, 1), "uint8") for k in KEYS}
    )

    def observe(self):
        seen = super().observe().items()
        return {key: np.full((3, 3, 1), each[0] % 256, np.uint8) for key, each in seen}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=(-3, -2, -1)) - 1.0


class Unmoved(Line):
    """Its reward is dense, but what it achieves moves only from one episode to the next."""

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.clock, self.places = 0, self.np_random.uniform(-1, 1, (3, 1)).astype(np.float32)
        return self.observe(), {}

    def observe(self):
        return dict(zip(KEYS, self.places, strict=True))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(axis=-1)


class ReadsItsEpisode(Unmoved):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.places[0, 0] * super().compute_reward(achieved_goal, desired_goal, info)
