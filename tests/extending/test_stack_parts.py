"""A way to sample and an episode hook are each a class and an entry in a list."""

import torch

from packtune.engines.fused import stack
from packtune.engines.fused.episodes.hooks import HOOKS, EpisodeHook
from packtune.engines.fused.sampling import registry
from packtune.engines.fused.sampling.in_torch import StepSampler
from tests.helpers import tiny, train, trainer_for


class Unrewarded(StepSampler):
    def play(self, members, state, noise):
        rollout = super().play(members, state, noise)
        return rollout._replace(rewards=torch.zeros_like(rollout.rewards))


class StopsLearning(EpisodeHook):
    """Sets the learning rate to 0 once any episode has ended."""

    def is_wanted(self, params):
        return True

    def initial_experience(self, params):
        return {"ended": 0}

    def before_iteration(self, members, state, numbers):
        numbers["lr"] *= [not member.experience["ended"] for member in members]

    def after_iteration(self, member, episodes, state, row):
        member.experience["ended"] += len(episodes)
        return {"ended": member.experience["ended"]}


def test_a_new_sampler_feeds_the_update(monkeypatch):
    (usual,) = trainer_for(tiny()).iterate().values()
    monkeypatch.setattr(registry, "SAMPLERS", [Unrewarded, *registry.SAMPLERS])
    (result,) = trainer_for(tiny()).iterate().values()
    assert result.statistics["vf_loss"] < usual.statistics["vf_loss"] / 10


def test_a_new_hook_changes_numbers_adds_a_column_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(stack, "HOOKS", [*HOOKS, StopsLearning])
    train(tiny(), tmp_path, ["stop.iterations=1"])
    history = train(tiny(), tmp_path).history
    assert list(history["ended"]) == list(history["episodes"])
    assert list(history["learning_rate"]) == [1e-3, 0, 0]
    assert history["weights_hash"].nunique() == 1
