"""A goal env is judged by several episodes, since one may show a single goal."""

import pytest

from packtune import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import tiny_replay


def goals_of(name):
    spec = tiny_replay("DQN", {"her": True}, env=f"tests.goals.envs:{name}")
    return prepare(spec | {"env_config": {"length": 500}}).runs[0].env.facts.goals


def test_a_dense_reward_is_not_taken_for_sparse_where_random_play_moves_nothing():
    assert (goals_of("Unmoved").is_sparse, goals_of("Line").is_sparse) == (False, True)


def test_a_reward_that_depends_on_its_episode_is_refused():
    with pytest.raises(BadInput, match="from its three arguments alone"):
        goals_of("ReadsItsEpisode")
