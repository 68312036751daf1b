"""Trains a model of Stable-Baselines3 or SBX for a stretch of steps, each time that it is asked.

Usage: off_policy.py LIBRARY ALGORITHM ENV SETTINGS.json. Each line of input is a number of steps,
and is answered by the number that it took.
"""

import importlib
import json
import sys

import torch

library, algorithm, env, settings = sys.argv[1:]
torch.set_num_threads(1)
kind = getattr(importlib.import_module(library), algorithm)
model = kind("MlpPolicy", env, seed=0, device="cpu", **json.loads(settings))
for line in sys.stdin:
    before = model.num_timesteps
    model.learn(int(line), reset_num_timesteps=False)
    print(model.num_timesteps - before, flush=True)
