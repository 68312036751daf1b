"""A final evaluation for any engine: it plays a loaded policy in one env, an episode at a time."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from packtune.engines.base import LoadedPolicy
from packtune.engines.seeding import Stream, derived_seed
from packtune.engines.trainer import Evaluated
from packtune.envs.stepping.hosts import InProcess
from packtune.envs.stepping.metrics import METRICS, episode_values, new_totals, wanted_info
from packtune.envs.stepping.run_envs import EnvsWanted
from packtune.envs.stepping.stalls import StallWatch
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.sections import FinalEvaluation


def evaluate_alone(
    run: Run,
    settings: FinalEvaluation,
    load: Callable[[gym.Space[Any], gym.Space[Any]], LoadedPolicy],
    watch: StallWatch,
) -> Evaluated:
    """Play a run's final evaluation in one new env, an episode at a time. Raises EnvFailure.

    `load` builds the policy from the env's observation and action space.
    """
    env, metrics = run.env.with_settings(settings.env_config), run.env.metrics
    wanted = EnvsWanted(1, 0, info=wanted_info(metrics))
    total, ends = 0.0, []
    values: list[np.ndarray] = []
    with contextlib.closing(InProcess(env, watch).open(run.key, wanted)) as envs:
        policy, features = load(*envs.envs.spaces), gym.spaces.flatdim(envs.envs.spaces[0])
        latest = EnvsWanted(1, features, info=wanted.info).blank()
        for episode in range(settings.episodes):
            envs.reset(derived_seed(run.seed, Stream.FINAL_EVALUATION, episode), latest)
            policy.reset()
            for _ in range(settings.max_steps):
                envs.step(policy.act(latest.observations[0].copy(), {})[None], latest)
                outcome = latest.outcomes[0]
                total += float(outcome["score"])
                values += [latest.info[METRICS].copy()] if metrics else [np.empty((1, 0))]
                if outcome["terminated"] or outcome["truncated"]:
                    break
            ends.append(len(values) - 1)
    done = np.isin(np.arange(len(values)), ends)[None, :, None]
    totals, real = new_totals(metrics, 1, 1), np.ones_like(done)
    found = episode_values(metrics, totals, np.array(values)[None], done, real)
    return Evaluated(total / settings.episodes, found)
