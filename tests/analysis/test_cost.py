"""The `cost` column: the modelled seconds of one run."""

import math

import pytest

import packtune
from packtune.analysis.measures import result_table
from packtune.resources.run_time import Pace, modelled_time
from packtune.search_spaces.schema.sections import Stop
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import scripted, scripted_record, tiny

PACE = Pace(sampling=0.001, learning=0.01, warm_up=200, batch=100)
BATCH = {"train_batch_size": 1000, "num_envs_per_env_runner": 4}


def alone(config, steps):
    return modelled_time(config, steps).of_stack(1)


@pytest.mark.parametrize(
    ("stop", "steps_to_reward", "seconds"),
    [
        ({"steps": 1000}, math.nan, 1 + 8),
        ({"steps": 901}, math.nan, 1 + 8),
        ({"steps": 100}, math.nan, 0.1),
        ({"steps": 1000, "iterations": 3}, math.nan, 0.3 + 1),
        ({"steps": 1000, "seconds": 5}, math.nan, 5),
        ({"seconds": 50}, math.nan, 50),
        ({"seconds": 50}, 400, 0.4 + 2),
        ({"steps": 1000}, 400, 0.4 + 2),
    ],
)
def test_a_run_costs_its_first_budget(stop, steps_to_reward, seconds):
    assert PACE.cost(Stop(**stop), steps_to_reward) == pytest.approx(seconds)


def test_a_config_costs_its_whole_budget_however_far_it_came(tmp_path):
    spec = tiny(BATCH | {"num_epochs": {"grid": [1, 4, 16]}}, stop={"steps": 3000})
    curves = {1: [1, 2, 3], 4: [1], 16: "diverged"}
    sweep = scripted(tmp_path, spec, lambda run: curves[run.params.num_epochs])
    prepared = prepare(spec)
    expected = {each.config_id: alone(each, 3000) for each in prepared.configs}
    assert list(expected.values()) == sorted(set(expected.values()))
    assert dict(sweep.configs[["config_id", "cost"]].to_numpy()) == pytest.approx(expected)
    assert list(sweep.runs["cost"]) == pytest.approx(list(sweep.runs["config_id"].map(expected)))
    for_search = result_table(prepared.spec, [scripted_record(prepared.runs[0], [1])])
    assert for_search["cost"] == pytest.approx([expected[prepared.runs[0].config.config_id]])


def test_a_run_that_met_its_reward_costs_the_steps_that_it_took(tmp_path):
    spec = tiny(BATCH, stop={"steps": 4000, "reward": 9}, seeds=2)
    sweep = scripted(tmp_path, spec, lambda run: [1, 9] if run.seed == 1 else [1, 2, 3, 4])
    assert sweep.configs["cost"][0] == pytest.approx(alone(prepare(spec).configs[0], 3000))


def test_an_extended_config_costs_its_longer_budget_and_an_old_record_nothing_known(tmp_path):
    spec = tiny(BATCH | {"lr": {"grid": [0.1, 0.2]}}, stop={"steps": 1000}, seeds=1)
    scripted(tmp_path, spec, lambda run: [1])
    folder, runs = Folder(tmp_path), prepare(spec).runs
    longer, old = scripted_record(runs[0], [1, 2, 3]), scripted_record(runs[1], [1])
    longer.extended_to, old.pace = 3000, {}
    folder.require_manifest()
    folder.write_record(longer)
    folder.write_record(old)
    costs = packtune.load(tmp_path).configs["cost"]
    assert list(costs) == pytest.approx([alone(runs[0].config, 3000), math.nan], nan_ok=True)


def test_with_several_envs_it_is_their_mean(tmp_path):
    spec = tiny(BATCH, env=["CartPole-v1", "Acrobot-v1"], stop={"steps": 1000})
    first, second = (alone(each, 1000) for each in prepare(spec).configs[0].per_env)
    assert first != second
    cost = scripted(tmp_path, spec, lambda run: [1]).configs["cost"][0]
    assert cost == pytest.approx((first + second) / 2)


def test_an_own_trainer_has_no_cost_but_its_parameter_of_that_name(tmp_path):
    (tmp_path / "own.py").write_text("def train(params, run): pass")
    spec = {"trainer": f"{tmp_path}/own.py:train", "params": {"lr": 1}}
    assert scripted(tmp_path / "a", spec, lambda run: [1]).configs["cost"].isna().all()
    spec["params"] = {"cost": {"grid": ["hinge", "square"]}}
    sweep = scripted(tmp_path / "b", spec, lambda run: [len(run.params.own["cost"])])
    assert list(sweep.configs["cost"]) == ["square", "hinge"]
    assert sorted(sweep.runs["cost"]) == ["hinge", "square"]
