"""Labels tell configs apart, and the list of failures names configs by them."""

import json
from xml.etree import ElementTree

import pytest

from packtune.analysis.report.incidents import incidents
from packtune.analysis.report.labels import distinct_cells, short_labels
from tests.helpers import BY_SCORE, probe, render, scripted, tiny


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The configs differ in a fifth parameter, and at the end of a long text."""
    params = {name: {"grid": [1, 2]} for name in ("lr", "num_epochs", "vf_loss_coeff")}
    params |= {"env_config.fault": {"grid": ["x" * 100 + end for end in "ab"]}}
    params |= {"env_config.at": {"grid": [1, 2]}}

    def curve(run):
        return "failed" if run.params.lr == 1 else [run.params.num_epochs]

    return scripted(
        tmp_path_factory.mktemp("sweep"), tiny(params, env=probe("Faulty"), search=BY_SCORE), curve
    )


def test_a_label_has_what_differs_among_the_configs_shown(sweep):
    assert len(set(labels := short_labels(sweep.internal.spec, sweep.configs))) == 32
    assert not any(", id " in each for each in labels)
    pair = sweep.configs.sort_values(sweep.internal.spec.searched)[:2]
    assert short_labels(sweep.internal.spec, pair) == [
        f"lr 1, num_epochs 1, env_config.at {n}" for n in (1, 2)
    ]


def test_configs_with_the_same_values_are_told_apart_by_id(sweep):
    twins = sweep.configs.iloc[[0, 0]].assign(config_id=["a", "b"])
    assert [each[-6:] for each in short_labels(sweep.internal.spec, twins)] == [", id a", ", id b"]


def test_a_label_leaves_out_what_its_algorithm_does_not_take(tmp_path):
    params = {"PPO.clip_param": {"grid": [0.1, 0.2]}}
    spec = tiny(algorithm={"grid": ["PPO", "DQN"]}, search=BY_SCORE, stop={"steps": 1000}) | {
        "params": params
    }
    sweep = scripted(tmp_path, spec, lambda run: [1])
    labels = sorted(short_labels(sweep.internal.spec, sweep.configs))
    assert labels == ["DQN", "PPO, clip_param 0.1", "PPO, clip_param 0.2"]


@pytest.mark.parametrize(
    "values",
    [[0.1, 0.10000001], [1e5, 1e5 + 0.25], [(0.1,), (0.10000001,)], [1, "1"], [None, "none", ()]],
)
def test_only_values_that_look_alike_are_given_in_full(values):
    *cells, other = distinct_cells([*values, 1 / 3])
    assert (len(set(cells)), other) == (len(values), "0.333333")


def test_a_figures_legend_cuts_no_label(sweep):
    texts = [each.text for each in ElementTree.fromstring(render(sweep, "svg")).iter() if each.text]
    legend = "".join("".join(texts).split())
    labels = short_labels(sweep.internal.spec, sweep.configs[:6])
    assert all(each.replace(" ", "") in legend for each in labels)


def test_a_failure_names_a_few_configs_and_in_json_all(sweep):
    failed = sweep.configs[sweep.configs["lr"] == 1]["config_id"].tolist()
    (line,) = incidents(sweep.internal)
    assert line.startswith(f"16 runs: failed: scripted to be failed; in configs {failed[0]} (lr 1,")
    assert line.endswith(" and 13 more")
    assert line in render(sweep, "table").decode()
    assert f"in configs {failed[0]} (lr 1," in render(sweep, "markdown").decode()
    (line,) = json.loads(render(sweep, "json"))["incidents"]
    assert all(each in line for each in failed)
