"""What a report says of each parameter, held to truths that are known."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML

import packtune
from packtune.analysis.model.additive import AdditiveModel, Basis
from packtune.analysis.report.page.figures import CHARTS
from packtune.analysis.report.remarks import remarks
from packtune.analysis.results.effects import effects_among
from packtune.analysis.results.widening import widened
from packtune.search_spaces.expansion import draw
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import render, scripted, tiny

RATES = [1e-5, 1e-4, 1e-3, 1e-2]


def sweep_of(out, params, result, noise=5, **keys):
    random = np.random.default_rng(0)

    def curve(run):
        return [0, result(run.params) + random.normal(0, noise)]

    return scripted(out, tiny(params, **{"seeds": 3} | keys), curve)


def script(params, **keys):
    command = ["python", *(f"--{name}={{{name}}}" for name in params)]
    return {"script": {"command": command, "score": "return"}, "params": params} | keys


def test_a_grid_gives_a_plateau_an_idle_parameter_and_good_options(tmp_path):
    by_rate, by_name = dict(zip(RATES, [100, 500, 500, 200], strict=True)), {"silu": -150}
    params = {"lr": {"grid": RATES}, "gamma": {"grid": [0.9, 0.99]}}
    params["fcnet_activation"] = {"grid": ["tanh", "relu", "silu"]}
    sweep = sweep_of(tmp_path, params, lambda p: by_rate[p.lr] + by_name.get(p.fcnet_activation, 0))
    found = sweep.parameters
    assert found["matters"].to_dict() == {"lr": "yes", "fcnet_activation": "yes", "gamma": "little"}
    assert list(found["good_options"]) == [[1e-4, 1e-3], ["relu", "tanh"], [0.9, 0.99]]
    assert (found["best"]["lr"], found.attrs["margin"]) == (sweep.best["lr"], 25)
    assert found["edge"].isna().all()
    assert found["importance"].to_dict() == packtune.importances(sweep).to_dict()
    for text in (render(sweep, "table").decode(), sweep._repr_html_()):
        assert all(each in text for each in ("up to about 25 in score", "0.0001 to 0.001"))
    assert json.loads(render(sweep, "json"))["parameters"]["lr"]["good_high"] == 1e-3
    lines = {
        each["name"]: each for each in next(CHARTS["parameters"].figures(sweep.internal))["data"]
    }
    assert list(lines["good"]["x"]) == [1e-4, 1e-3]
    assert list(lines["predicted"]["y"]) == pytest.approx([100, 500, 500, 200], abs=25)


@pytest.mark.parametrize(
    ("name", "values", "results", "direction", "line"),
    [
        ("lr", RATES[:3], [100, 300, 500], "max", "lr: {grid: [1e-05, 0.0001, 0.001, 0.01]}"),
        ("lr", RATES[1:], [100, 300, 500], "min", "lr: {grid: [1e-05, 0.0001, 0.001, 0.01]}"),
        ("lr", RATES[:3], [100, 490, 500], "max", None),
        ("lr", RATES[:3], [100, 500, 300], "max", None),
        ("lr", RATES[:2], [100, 500], "max", None),
        ("gamma", [0.9, 0.99, 1], [100, 300, 500], "max", None),
        ("vf_loss_coeff", [0, 0.5, 1], [500, 300, 100], "max", None),
    ],
)
def test_an_edge_is_noted_only_where_there_is_more_to_gain(
    tmp_path, name, values, results, direction, line
):
    def result(params):
        return results[values.index(getattr(params, name))]

    sweep = sweep_of(tmp_path, {name: {"grid": values}}, result, 2, search={"direction": direction})
    assert sweep.parameters.loc[name, ["matters", "widened"]].tolist() == ["yes", line]
    said = [
        each.partition("params: ")[2] for each in remarks(sweep.internal) if "its range" in each
    ]
    assert said == ([line] if line else [])


@pytest.mark.parametrize(
    ("name", "entry", "side", "values"),
    [
        ("lr", {"loguniform": [1e-4, 1e-2]}, -1, [1e-5, 1e-2]),
        ("gamma", {"one_minus_loguniform": [0.9, 0.999]}, 1, [0.9, 0.9999]),
        ("gamma", {"uniform": [0.9, 0.99]}, 1, [0.9, 0.9982]),
        ("gamma", {"choice": [0.99, 0.9, 0.95]}, -1, [0.8, 0.9, 0.95, 0.99]),
        ("gamma", {"loguniform": [0.01, 0.5]}, 1, [0.01, 0.929289]),
        ("gamma", {"uniform": [0.9, 1]}, 1, None),
        ("train_batch_size", {"pow2": [128, 512]}, 1, [128, 1024]),
        ("train_batch_size", {"logint": [128, 512], "multiple_of": 64}, 1, [128, 1024]),
        ("num_epochs", {"choice": [3, 5, 10]}, 1, [3, 5, 10, 20]),
        ("num_epochs", {"int": [2, 10]}, -1, [1, 10]),
        ("num_epochs", {"int": [1, 10]}, -1, None),
        ("x", {"uniform": [-1, 1]}, 1, [-1, 2]),
        ("x", {"uniform": [0, 1]}, 1, None),
        ("x", {"uniform": [0, 8]}, -1, None),
        ("x", {"choice": [1, 2, 3]}, -1, None),
    ],
)
def test_a_wider_range_is_a_valid_line_within_the_parameters_limits(name, entry, side, values):
    def spec_with(params):
        written = (script if name == "x" else tiny)(
            params, search={"method": "random", "samples": 1}
        )
        return prepare(written).spec

    line = widened(spec_with({name: entry}), name, side)
    found = line and spec_with(YAML(typ="safe").load(line)).params[name].values
    assert found == (values and pytest.approx(values))


def test_a_good_value_is_good_beside_the_winners_other_values(tmp_path):
    """Neither has any effect alone."""
    params = {"lr": {"grid": RATES[:2]}, "gamma": {"grid": [0.9, 0.99]}}
    sweep = sweep_of(tmp_path, params, lambda p: 100 + 400 * ((p.lr > 1e-5) == (p.gamma > 0.9)))
    assert list(sweep.parameters["matters"]) == ["yes", "yes"]
    assert [[each] for each in sweep.parameters["best"]] == list(sweep.parameters["good_options"])


def test_a_conditional_parameter_counts_only_where_it_applies(tmp_path):
    params = {"kind": {"grid": ["a", "b"]}, "size": {"grid": [2, 4, 8], "when": {"kind": ["a"]}}}
    params["rate"] = {"grid": [0.1, 0.2, 0.3], "when": {"kind": ["b"]}}
    random = np.random.default_rng(0)

    def curve(run):
        own = run.params.own
        return [0, (50 * own["size"] if own["kind"] == "a" else 300) + random.normal()]

    found = scripted(tmp_path, script(params, seeds=3), curve).parameters
    assert found["widened"]["size"] == 'size: {grid: [2, 4, 8, 16], when: {"kind": ["a"]}}'
    assert (found["good_options"]["kind"], repr(found["best"]["size"])) == (["a"], "8")
    assert (found["best"]["rate"], found["matters"]["rate"] == "yes") == (None, False)


def test_each_algorithm_is_judged_by_its_best_config_over_all_envs(tmp_path):
    params = {"PPO.lr": {"grid": RATES[:3]}, "n_step": {"grid": [1, 3, 5]}}
    spec = {"env": ["CartPole-v1", "Acrobot-v1"], "algorithm": {"grid": ["PPO", "DQN"]}, "seeds": 3}
    spec |= {"params": params, "search": {"objective": "score"}, "stop": {"steps": 100_000}}
    random = np.random.default_rng(0)

    def curve(run):
        end = 300 if run.params.algorithm == "DQN" else 500 if run.params.lr == 1e-4 else 20
        return [1, end * (1 + random.normal(0, 0.01))]

    found = scripted(tmp_path, spec, curve).parameters
    assert found["good_options"].to_dict() == {
        "algorithm": ["PPO"],
        "PPO.lr": [1e-4],
        "n_step": None,
    }


def test_few_runs_get_one_line_and_no_table(tmp_path):
    names = ["gamma", "lambda_", "clip_param", "vf_loss_coeff", "kl_coeff", "weight_decay"]
    params = {name: {"uniform": [0.1, 0.9]} for name in ["lr", *names]}
    search = {"method": "random", "samples": 18}
    sweep = sweep_of(tmp_path, params, lambda p: 500 * p.lr, 10, seeds=1, search=search)
    assert "Each parameter" not in render(sweep, "table").decode()
    assert remarks(sweep.internal)[-1].endswith("and 1 more matter; only lr is shown to.")
    assert sweep.parameters[["good_low", "edge"]].isna().all(axis=None)


def test_an_axis_gets_no_credit_for_moving_with_another():
    def fitted(apart):
        random = np.random.default_rng(0)
        first = random.random(60)
        positions = np.column_stack([first, first + apart * random.normal(size=60)]).clip(0, 1)
        targets = (first - 0.5 + random.normal(0, 0.1, 60)) / 0.305
        return AdditiveModel([Basis.of(0, True)] * 2, positions, targets, np.arange(60))

    model = fitted(0.15)
    assert [model.is_shown(axis, 0.05) for axis in (0, 1)] == [True, False]
    # A uniform draw has a variance of 1/12, and the noise one of 1/100.
    assert (model.share(0).value, model.share(1).value) == pytest.approx((0.89, 0), abs=0.05)
    assert not any(fitted(0).is_shown(axis, 0.05) for axis in (0, 1))


@pytest.fixture(scope="module")
def unit_spec():
    params = {name: {"uniform": [-1, 1]} for name in "abcd"}
    return prepare(script(params, search={"method": "random", "samples": 1})).spec


def simulated(spec, truth, count, seed, seeds=1):
    """The effects in a random search, each of whose seeds repeats its config's noise."""
    samples = pd.DataFrame(draw(spec, 1000 * seed + index) for index in range(count))
    scores = truth(samples) + np.random.default_rng(seed).normal(0, 20, count)
    runs = samples.assign(config_id=samples.index.map(str), compared_score=scores, auc=0)
    runs = runs.assign(status="finished", ended_early=False, algorithm="script", lowest_score=0)
    runs = pd.concat([runs.assign(seed=each) for each in range(seeds)], ignore_index=True)
    return effects_among(spec, runs, str(np.argmax(scores)), 25).of


@pytest.mark.parametrize(("count", "seeds"), [(12, 1), (48, 1), (16, 5)])
@pytest.mark.long_except("12-1")
def test_noise_rarely_matters(unit_spec, count, seeds):
    sweeps = [simulated(unit_spec, lambda _: 0, count, n, seeds).values() for n in range(25)]
    assert sum(any(each.matters == "yes" for each in own) for own in sweeps) <= 3
    assert sum(any(each.edge for each in own) for own in sweeps) <= 1


def test_a_peak_a_slope_and_a_plateau_are_told_apart(unit_spec):
    def truth(x):
        return 250 * np.exp(-((x["a"] / 0.4) ** 2)) - 100 * x["b"] + 150 * np.minimum(x["c"], 0)

    sweeps = [simulated(unit_spec, truth, 150, seed) for seed in range(10)]
    assert all(own[name].matters == "yes" for own in sweeps for name in "abc")
    assert sum(own["d"].matters == "yes" for own in sweeps) <= 1
    assert sum(own["b"].edge == -1 for own in sweeps) >= 7
    assert sum(bool(own[name].edge) for own in sweeps for name in "acd") <= 1
    # Within 0.13 of its peak, a loses 25.
    assert np.median([max(map(math.fabs, own["a"].good)) for own in sweeps]) < 0.2
    assert np.median([np.ptp(own["c"].good) for own in sweeps]) > 0.6
