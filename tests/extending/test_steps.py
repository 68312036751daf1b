"""A policy can read `info` as it acts, and carry state from step to step."""

from typing import ClassVar

import numpy as np
import pytest
import torch

from packtune.engines.fused.algorithms.base import Decision
from packtune.engines.fused.algorithms.registry import FUSED_ALGORITHMS
from packtune.hyperparameters.registry import ALGORITHMS
from tests.extending.reinforce import Reinforce, ReinforceParams
from tests.helpers import probe, tiny, train, trainer_for


class Masked(Reinforce):
    info_defaults: ClassVar = {"action_mask": np.ones(3, bool)}

    def act(self, net, step, memory, noise):
        penalty = torch.where(step.signals["action_mask"], 0, -1e9).mT
        return super().act(lambda seen: net(seen) + penalty, step, memory, noise)


class Counting(Reinforce):
    """Takes action 0, 1, 2, 0, ... from the start of each episode, whatever it sees."""

    def initial_memory(self, envs):
        return {"count": np.zeros(envs, np.int64)}

    def act(self, net, step, memory, noise):
        actions = memory["count"] % 3
        memory["count"].copy_(torch.where(step.signals["done"], 0, memory["count"] + 1))
        return Decision(net(step.observation), actions[:, None], actions)


def spec_for(monkeypatch, algorithm):
    monkeypatch.setitem(ALGORITHMS, "REINFORCE", ReinforceParams)
    monkeypatch.setitem(FUSED_ALGORITHMS, "REINFORCE", f"{__name__}:{algorithm.__name__}")
    params = {"fcnet_hiddens": [4], "num_envs_per_env_runner": 2, "train_batch_size": 16}
    params |= {"evaluation_interval": 1, "evaluation_duration": 3, "lr": 1e-9}
    params |= {"action_mask": False}
    return tiny(algorithm="REINFORCE", env=probe("InTurn"), seeds=2) | {"params": params}


@pytest.mark.parametrize("algorithm", [Masked, Counting, Reinforce])
def test_such_a_policy_is_always_right_across_rollouts_a_resume_and_evaluation(
    tmp_path, monkeypatch, algorithm
):
    spec = spec_for(monkeypatch, algorithm)
    train(spec, tmp_path, ["stop.iterations=2"])
    scores = train(spec, tmp_path, ["stop.iterations=4"]).history[["score", "evaluation_score"]]
    assert (scores.to_numpy() == 5).all() == (algorithm is not Reinforce)


def test_the_update_gets_the_info_that_went_with_each_observation(monkeypatch):
    trainer = trainer_for(spec_for(monkeypatch, Masked))
    masks = trainer.sampler.collect(trainer.members, trainer.state).info["action_mask"]
    assert masks[1, :, 0].int().argmax(dim=1).tolist() == [0, 1, 2, 0, 1, 2, 0, 1, 2]
