"""A spec hears of each RLlib setting that may do nothing, and the manual lists those that work."""

import json
import re

import pytest

from packtune.engines.rllib.effects import ALL, EFFECTS, WITHOUT_EFFECT
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import ROOT, tiny

UNSHOWN = "is passed to RLlib, but not shown to take effect on PPO; see docs/reference/spec.md"
IDLE = "has no effect on PPO; see docs/reference/spec.md"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("params", "rllib", "warnings"),
    [
        ({}, {"batch_mode": "complete_episodes", "model_config": {"use_lstm": True}}, []),
        ({}, {"shuffle_buffer_size": 5}, [f"rllib.shuffle_buffer_size: {IDLE}"]),
        ({}, {"log_gradients": True}, [f"rllib.log_gradients: {UNSHOWN}"]),
        ({}, {"evaluation_config": {"explor": 1}}, [f"rllib.evaluation_config.explor: {UNSHOWN}"]),
        (
            {"rllib.model_config": {"value": {"fusionnet_hiddens": [4]}}},
            {},
            [f"params.rllib.model_config.fusionnet_hiddens: {IDLE}"],
        ),
        (
            {},
            {"grad_clip_by": "value"},
            ["rllib.grad_clip_by: has no effect: it applies only where grad_clip is set"],
        ),
        ({"grad_clip": {"grid": [None, 1]}}, {"grad_clip_by": "value"}, []),
    ],
)
def test_a_warning_names_the_setting_and_says_what_is_known(params, rllib, warnings):
    found = prepare(tiny(params, rllib=rllib)).warnings
    assert [each.removeprefix("spec: ") for each in found] == warnings


@pytest.mark.slow
def test_the_plan_shows_the_warning_and_the_setting_still_reaches_rllib(tmp_path):
    from typer.testing import CliRunner

    from packtune.cli.main import app
    from packtune.engines.rllib.settings import algorithm_config

    (path := tmp_path / "spec.json").write_text(json.dumps(tiny(rllib={"shuffle_buffer_size": 5})))
    planned = CliRunner().invoke(app, ["plan", str(path), "--gpus", "0", "--cpus", "2"])
    assert planned.exit_code == 0
    assert f"rllib.shuffle_buffer_size: {IDLE}" in " ".join(planned.output.split())
    assert algorithm_config(prepare(path).configs[0].params).shuffle_buffer_size == 5


def test_no_setting_is_on_both_lists_for_an_algorithm():
    shared = EFFECTS.keys() & WITHOUT_EFFECT.keys()
    assert [name for name in shared if {*EFFECTS[name].algorithms} & {*WITHOUT_EFFECT[name]}] == []


def rows_under(heading):
    """The rows of a table in the manual, by each name in their first cell."""
    page = (ROOT / "docs" / "rllib.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return {
        name: [cell.strip().replace("`", "") for cell in cells]
        for names, *cells in rows
        for name in re.findall("`(.*?)`", names)
    }


def named(algorithms):
    return "all" if algorithms == ALL else ", ".join(each for each in ALL if each in algorithms)


def test_the_manual_has_both_lists():
    assert rows_under("Settings that take effect") == {
        name: [named(algorithms), only_if.text if only_if else ""]
        for name, (algorithms, only_if) in EFFECTS.items()
    }
    assert rows_under("Settings without effect") == {
        name: [named(algorithms)] for name, algorithms in WITHOUT_EFFECT.items()
    }
