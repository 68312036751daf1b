"""What `import packtune` and the four top-level packages offer."""

import json
import os
import subprocess
import sys

import pytest

import analysis
import packtune
import resources
import search_spaces
import sweeps
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import EXAMPLES, ROOT, tiny


def test_packtune_offers_every_public_name_and_no_other():
    facades = (sweeps, search_spaces, resources, analysis)
    offered = {name: getattr(facade, name) for facade in facades for name in facade.__all__}
    assert {name: getattr(packtune, name) for name in packtune.__all__} == offered
    assert set(offered) <= set(dir(packtune))
    assert all(each.__doc__ for each in offered.values())
    assert not hasattr(packtune, "prepare")


def test_expand_lists_the_configs_that_a_sweep_trains():
    spec = tiny({"minibatch_size": {"grid": [64, 999]}, "env_config.sutton_barto_reward": True})
    configs = search_spaces.expand(spec, overrides=["num_env_runners={grid: [0, 1]}"])
    assert configs[["minibatch_size", "engine"]].to_numpy().tolist() == [
        [64, "fused"],
        [64, "rllib"],
        [999, "fused"],
        [999, "rllib"],
    ]
    assert list(configs["skipped"].str.contains("above train_batch_size", na=False)) == [
        False,
        False,
        True,
        True,
    ]
    assert configs["config_id"][0] == prepare(spec).configs[0].config_id
    assert (configs["fcnet_hiddens"][0], configs["env_config.sutton_barto_reward"][0]) == (
        (16,),
        True,
    )


def test_expand_does_not_pass_off_random_samples_as_optunas():
    with pytest.raises(packtune.BadInput, match="cannot be listed in advance"):
        search_spaces.expand(EXAMPLES / "optuna.yaml")


def test_plan_gives_the_counts_the_json_and_the_picture():
    plan = resources.plan(EXAMPLES / "cartpole.yaml", overrides=["num_gpus=0.3"], gpus=2, cpus=8)
    assert (plan.configs, plan.runs, plan.concurrent_trials, plan.limited_by) == (4, 12, 6, "GPU")
    assert json.loads(json.dumps(plan.as_dict()))["trials"] == plan.trials == 6
    picture, estimate = str(plan).rsplit("\n\n", 1)
    assert estimate == plan.estimate, "which follows this machine's speed"
    assert picture in (ROOT / "docs" / "guides" / "gpus.md").read_text()
    with pytest.raises(packtune.BadInput, match="there is no GPU"):
        resources.plan(EXAMPLES / "fractional_gpus.yaml", gpus=0, cpus=8)


def test_a_users_folder_with_a_facades_name_can_still_be_imported_from(tmp_path):
    (tmp_path / "resources").mkdir()
    (tmp_path / "resources" / "maps.py").write_text("SIZE = 7")
    script = "from resources.maps import SIZE; print(SIZE)"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env) == b"7\n"
