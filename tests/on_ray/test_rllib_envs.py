"""RLlib trains the envs that the fused engine does."""

import pytest

from tests.helpers import tiny, train, written
from tests.written_envs import ACTION_SPACES, LENGTH


def score(out, env, params=None, **settings):
    spec = tiny(params, env=written(env), env_config=settings, engine="rllib")
    run = train(spec | {"stop": {"iterations": 1}}, out).runs.iloc[0]
    assert run["status"] == "finished", run["error"]
    return run["score"]


@pytest.mark.parametrize(
    "space",
    [pytest.param(n, marks=[] if n == "nested" else pytest.mark.long) for n in ACTION_SPACES],
)
def test_every_action_lies_in_the_space(tmp_path, space):
    assert score(tmp_path, "Referee", space=space) == LENGTH


@pytest.mark.long
def test_the_score_is_the_raw_return(tmp_path):
    assert score(tmp_path, "normalised", records=False) == -7 * LENGTH


@pytest.mark.long
def test_info_may_change_its_shapes(tmp_path):
    assert score(tmp_path, "Talkative") > 0


@pytest.mark.long
def test_no_two_copies_on_remote_runners_get_the_same_indices(tmp_path):
    (root := tmp_path / "claims").mkdir()
    assert score(tmp_path / "out", "Listener", {"num_env_runners": 2}, root=str(root)) > 0
