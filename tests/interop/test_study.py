"""The exported study has the objective's own direction and values."""

import optuna
import pytest

import packtune
from tests.own_trainers.scripts import function, sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_ray")]

COSTS = """
for steps in (500, 1000):
    if params["cost"] == 9:
        raise ValueError("too dear")
    run.report(steps, params["cost"], waste=2 * params["cost"])
"""


def exported(folder, costs, **keys):
    sweep(function(folder, COSTS, params={"cost": costs}, **keys))
    packtune.export(folder / "out", folder / "best", onnx=False)
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{folder}/best/study.db")
    return study, {int(trial.params["cost"]): trial for trial in study.trials}


def test_a_cost_is_minimised_and_a_config_that_broke_has_no_value(tmp_path):
    study, trials = exported(tmp_path, {"grid": [3, 7, 9]}, search={"direction": "min"})
    assert (study.direction.name, study.best_value) == ("MINIMIZE", 3)
    assert {cost: each.value for cost, each in trials.items()} == {3: 3, 7: 7, 9: None}
    assert trials[9].state.name == "FAIL"


@pytest.mark.long
def test_a_pruned_trial_has_its_metrics_own_value_at_its_rung(tmp_path):
    search = {"method": "optuna", "samples": 2, "halving": {"factor": 2, "rungs": 1}}
    search |= {"objective": "metrics.waste", "direction": "min"}
    study, trials = exported(tmp_path, {"choice": [3, 7]}, search=search, stop={"steps": 1000})
    assert (study.direction.name, study.best_value) == ("MINIMIZE", 6)
    assert (trials[7].state.name, trials[7].intermediate_values) == ("PRUNED", {500: 14})


@pytest.mark.long
def test_steps_to_a_target_are_minimised(tmp_path):
    study, _ = exported(tmp_path, {"grid": [3, 7]}, stop={"steps": 1000, "reward": 5})
    assert (study.direction.name, study.best_value) == ("MINIMIZE", 500)
