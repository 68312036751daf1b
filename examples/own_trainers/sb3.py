"""Stable-Baselines3's PPO as a trainer function, with a checkpoint from which it resumes."""

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

STEPS_A_REPORT = 2048


def train(params, run):
    envs, checkpoint = make_vec_env(run.env, n_envs=4, seed=4 * run.seed), run.folder / "model.zip"
    if checkpoint.exists():
        model = PPO.load(checkpoint, envs, device=run.device)
    else:
        model = PPO("MlpPolicy", envs, n_steps=128, seed=run.seed, device=run.device, **params)
    while model.num_timesteps < run.steps:
        model.learn(STEPS_A_REPORT, reset_num_timesteps=False)
        # Saved under another name first, so that a kill never leaves half a checkpoint.
        model.save(run.folder / "draft.zip")
        (run.folder / "draft.zip").replace(checkpoint)
        returns, lengths = np.mean(
            [(each["r"], each["l"]) for each in model.ep_info_buffer], axis=0
        )
        run.report(steps=model.num_timesteps, score=returns, episode_length=lengths)
