"""A kind of env that packtune knows only through a registry entry has all that Gymnasium's has."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import packtune
from packtune.envs.kinds.registry import ENV_KINDS, kind_of
from packtune.sweeps.preparation.preparing import prepare
from tests.extending.pure_functions import PureKind, Walk
from tests.helpers import fingerprints, tiny

SPEC = tiny({"lr": 0.02}, env="pure/Walk", env_config={"steps": 5}, seeds=2, stop={"iterations": 8})


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(ENV_KINDS, "pure", PureKind)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": "pure/Run"}, "the only pure env is pure/Walk"),
        ({"wrappers": ["gymnasium.wrappers:ClipAction"]}, "takes no wrappers"),
        ({"metrics": ["is_success"]}, "pure functions give no metrics"),
        ({"algorithm": "TD3", "params": {}}, "TD3"),
    ],
)
def test_it_validates(keys, message):
    with pytest.raises(packtune.BadInput, match=message):
        packtune.plan(SPEC | keys)


def test_it_plans_as_one_stack():
    (kind,) = packtune.plan(SPEC, cpus=1).trial_kinds
    assert (kind["engine"], kind["trials"], kind["runs_each"]) == ("fused", 1, 2)


def test_a_run_carries_it_to_a_worker_whose_registry_never_heard_of_it(monkeypatch):
    sent = pickle.dumps(prepare(SPEC).runs[0].env)
    monkeypatch.delitem(ENV_KINDS, "pure")
    assert type(kind_of(pickle.loads(sent))) is PureKind


@pytest.mark.slow
@pytest.mark.usefixtures("without_ray")
def test_it_learns_resumes_exactly_and_exports(tmp_path):
    whole = packtune.run(SPEC, tmp_path / "whole", cpus=1)
    packtune.run(SPEC, tmp_path / "cut", cpus=1, overrides=["stop.iterations=3"])
    resumed = packtune.run(SPEC, tmp_path / "cut", cpus=1)
    assert set(resumed.runs.query("rerun == 0")["resumed"]) == {"exactly"}
    assert fingerprints(resumed) == fingerprints(whole)
    packtune.export(tmp_path / "cut", tmp_path / "best", onnx=False)
    env = SimpleNamespace(observation_space=Walk.spaces[0], action_space=Walk.spaces[1])
    act = packtune.load_policy(tmp_path / "best", env)
    assert [act(np.float32([place])) for place in (-0.8, 0.8)] == [1, 0]
