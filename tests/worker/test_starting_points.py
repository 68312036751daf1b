"""A job may start from an exported policy."""

import numpy as np
import pytest

import sweeps
from packtune.store.runs.policies import StoredPolicy, policy_name
from tests.helpers import MODELS, fingerprints, probe, tiny, train

FROZEN = ["seeds=[2]", "lr=1e-30", "stop.iterations=1"]


def policy_of(out, run_id):
    return StoredPolicy.decoded((out / policy_name(f"{run_id}-0")).read_bytes()).weights


@pytest.mark.parametrize(
    "spec",
    [
        tiny({"free_log_std": True, "fcnet_hiddens": [7, 5]}, env=probe("HitTheMark")),
        tiny({"model": f"{MODELS}:Small", "vf_share_layers": True}),
        pytest.param(tiny(engine="rllib"), marks=pytest.mark.ray),
    ],
    ids=["MLP", "module", "RLlib"],
)
def test_a_new_run_begins_with_the_weights_and_keeps_its_own_rate(tmp_path, spec):
    donor = train(spec, tmp_path).runs["run_id"].item()
    sweeps.export(tmp_path, tmp_path / "best", onnx=False)
    start = tmp_path / "best"
    (heir,) = train(spec, tmp_path, FROZEN, start_from=start).runs.query("seed == 2").itertuples()
    assert (heir.status, heir.iterations) == ("finished", 1)
    np.testing.assert_equal(policy_of(tmp_path, heir.run_id), policy_of(tmp_path, donor))


def test_a_run_with_a_checkpoint_of_its_own_goes_on_from_that(tmp_path):
    train(tiny(stop={"iterations": 1}), tmp_path / "cut")
    resumed = train(tiny(), tmp_path / "cut", start_from=tmp_path / "nowhere")
    assert fingerprints(resumed) == fingerprints(train(tiny(), tmp_path / "whole"))


def test_a_start_that_is_missing_or_does_not_fit_fails_the_run(tmp_path):
    train(tiny({"fcnet_hiddens": [5]}), tmp_path / "donor")
    sweeps.export(tmp_path / "donor", tmp_path / "best", onnx=False)
    for start, cause in [
        (tmp_path / "nowhere", "holds no policy"),
        (tmp_path / "best", "does not fit"),
    ]:
        run = train(tiny(), tmp_path / "heir", start_from=start).runs.iloc[0]
        assert (run["status"], cause in run["error"]) == ("failed", True)
