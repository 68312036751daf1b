"""The envs that come with packtune. Importing this registers their ids with Gymnasium."""

import gymnasium as gym

from packtune.envs.builtin import classic_control
from packtune.envs.torch_env import TorchEnv

ENV_CLASSES: dict[str, type[TorchEnv]] = {
    "packtune/GpuCartPole-v0": classic_control.GpuCartPole,
    "packtune/CartPole-v1": classic_control.TorchCartPole,
    "packtune/Pendulum-v1": classic_control.TorchPendulum,
    "packtune/Acrobot-v1": classic_control.TorchAcrobot,
}

for _id in ENV_CLASSES:
    gym.register(
        _id,
        entry_point="packtune.envs.stepping.torch_batch:make_single",
        vector_entry_point="packtune.envs.stepping.torch_batch:make_vector",
        kwargs={"env_id": _id},
    )
