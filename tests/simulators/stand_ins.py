"""Simulators with the contracts of Isaac Lab and ManiSkill, as their sources have them.

In `reach`, a point is to stay near a goal. In `clock`, every step pays 1 whatever the action, an
observation is the episode's age, one-hot, and the first step pays `FIRST_PAY` instead.
"""

import os
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

FIRST_PAY = -3.0
LOG = "STAND_IN_LOG"
"""Names a file that gets a line for each simulator: its process id and its number of envs."""
built = []


def _note_build(simulator, once):
    """With `once`, a process can never hold a second simulator, as with Isaac Sim's app."""
    if once and built:
        raise RuntimeError("Simulation context already exists. Cannot create a new one.")
    built.append(simulator)
    if path := os.environ.get(LOG):
        with Path(path).open("a") as log:
            log.write(f"{os.getpid()} {simulator.num_envs}\n")


class _World:
    """The physics. It draws from torch's global generator, and never reads a value back."""

    def __init__(self, count, task, limit, device):
        self.count, self.task, self.limit, self.device = count, task, limit, device
        self.age = torch.zeros(count, dtype=torch.long, device=device)
        self.place = torch.zeros(count, 2, device=device)
        self.size = 3 if task == "clock" else 2

    def reset(self, ended):
        fresh = 2 * torch.rand(self.count, 2, device=self.device) - 1
        self.place = torch.where(ended[:, None], fresh, self.place)
        self.age = torch.where(ended, 0, self.age)

    def step(self, actions):
        assert actions.device == self.place.device
        push = actions[:, None] - 1.0 if actions.dim() == 1 else actions
        self.place = self.place + 0.3 * push.clamp(-1, 1) * self.place.new_tensor([1, 0])
        self.age = self.age + 1
        if self.task == "clock":
            return torch.where(self.age == 1, FIRST_PAY, 1.0), self.age >= self.limit
        return 1 - self.distance(), self.age >= self.limit

    def distance(self):
        return (self.place[:, 0] - self.place[:, 1]).abs()

    def observe(self):
        if self.task == "clock":
            return (self.age.clamp(max=2)[:, None] == torch.arange(3, device=self.device)).float()
        return self.place


def _actions(kind):
    if kind == "discrete":
        return gym.spaces.Discrete(3)
    return gym.spaces.Box(*((-1, 1) if kind == "bounded" else (-np.inf, np.inf)), (1,))


class IsaacLike(gym.Env):
    """A gym.Env with `num_envs`, groups of observations, and buffers that it overwrites.

    `finals` is 'kept' as in Isaac Lab 3, 'none' as in 2, or 'aliased', as where a task's
    `_get_observations` hands out the buffer that the reset then overwrites.
    """

    is_vector_env = True

    def __init__(
        self,
        num_envs,
        device,
        task="reach",
        limit=16,
        finals="kept",
        actions="unbounded",
        once=False,
        finite_horizon=False,
    ):
        self.num_envs, self.device, self._finals = num_envs, device, finals
        _note_build(self, once)
        self.cfg = types.SimpleNamespace(is_finite_horizon=finite_horizon)
        self.world = world = _World(num_envs, task, limit, device)
        self.single_observation_space = gym.spaces.Dict()
        self.single_observation_space["policy"] = gym.spaces.Box(-np.inf, np.inf, (world.size,))
        self.single_observation_space["critic"] = gym.spaces.Box(-np.inf, np.inf, (1,))
        self.single_action_space = _actions(actions)
        batched = gym.vector.utils.batch_space
        self.observation_space = batched(self.single_observation_space["policy"], num_envs)
        self.action_space = batched(self.single_action_space, num_envs)
        self._seen = {
            name: torch.zeros(num_envs, *space.shape, device=device)
            for name, space in self.single_observation_space.items()
        }
        self._reward = torch.zeros(num_envs, device=device)
        self._terminated, self._time_outs = torch.zeros(2, num_envs, dtype=bool, device=device)
        self.extras, self.last_actions = {}, None

    def __del__(self):
        """Isaac Lab's envs close themselves so, and therefore do not pickle."""

    def _observe(self):
        self._seen["policy"].copy_(self.world.observe())
        if self.world.task == "reach":
            self._seen["critic"].copy_(self.world.distance()[:, None])
        return self._seen

    def reset(self, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self.world.reset(~torch.zeros_like(self._terminated))
        return self._observe(), self.extras

    def step(self, action):
        self.last_actions = action
        self._reward[:], self._time_outs[:] = self.world.step(action)
        if self._finals != "none":
            last = self._observe()
            kept = self._finals == "kept"
            self.extras["final_obs"] = {n: x.clone() for n, x in last.items()} if kept else last
        self.extras["log"] = {"Metrics/distance": self.world.distance().mean()}
        self.world.reset(self._time_outs)
        return self._observe(), self._reward, self._terminated, self._time_outs, self.extras


class ManiSkillLike(VectorEnv):
    """Gives `final_observation` and `final_info` only in a step in which some episode ends."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs, task="reach", limit=16, actions="bounded", ends_on_success=False):
        self.num_envs, self._ends_on_success = num_envs, ends_on_success
        _note_build(self, False)
        self.world = _World(num_envs, task, limit, "cpu")
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (self.world.size,))
        self.single_action_space = _actions(actions)

    def _info(self):
        return {"success": self.world.distance() < 0.1, "elapsed_steps": self.world.age}

    def reset(self, *, seed=None, options=None):
        self.world.reset(torch.ones(self.num_envs, dtype=bool))
        return self.world.observe(), self._info()

    def step(self, actions):
        reward, truncated = self.world.step(actions)
        info = self._info()
        terminated = info["success"] & self._ends_on_success
        if (done := terminated | truncated).any():
            last = {"final_observation": self.world.observe(), "final_info": info}
            self.world.reset(done)
            info = self._info() | last | {"_final_info": done, "_final_observation": done}
        return self.world.observe(), reward, terminated, truncated, info


class OnlyDLPack:
    """An array that offers nothing but DLPack. Its library is this module."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def from_dlpack(tensor):
    return OnlyDLPack(tensor)


class Foreign(ManiSkillLike):
    """The same env with JAX's arrays, or with `OnlyDLPack`. It does not say when it resets."""

    metadata = {}  # noqa: RUF012

    def __init__(self, num_envs, library="jax", **settings):
        super().__init__(num_envs, **settings)
        self._library = library

    def _converted(self, results):
        convert = OnlyDLPack
        if self._library == "jax":
            from jax.numpy import asarray as convert
        return torch.utils._pytree.tree_map_only(torch.Tensor, convert, results)

    def reset(self, **keywords):
        return self._converted(super().reset(**keywords))

    def step(self, actions):
        assert type(actions) is type(self._converted(torch.zeros(1)))
        return self._converted(super().step(torch.from_dlpack(actions)))
