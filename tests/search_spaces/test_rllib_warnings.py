"""A spec hears of each RLlib setting that may do nothing, and the manual lists those that work."""

import json
import re

import pytest

from packtune.engines.rllib.effects import ALL, EFFECTS, WITHOUT_EFFECT
from packtune.errors import BadInput
from packtune.search_spaces.reading.validation import SpecReader
from packtune.search_spaces.schema.spec import LATEST_DEFAULTS
from packtune.sweeps.preparation.preparing import prepare, prepare_spec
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
def test_an_idle_setting_warns_or_needs_a_stored_sweep(params, rllib, warnings):
    reader = SpecReader(spec := tiny(params, rllib=rllib))
    found = prepare_spec(reader.spec.under_defaults(LATEST_DEFAULTS), reader.document).warnings
    assert [each.removeprefix("spec: ") for each in found] == warnings
    if IDLE not in str(warnings):
        assert prepare(spec).warnings == found
        return
    with pytest.raises(BadInput) as refused:
        prepare(spec)
    assert refused.value.problems == [f"{found[0]}. Delete it from the spec"]


@pytest.mark.slow
def test_the_plan_shows_the_warning_and_the_setting_still_reaches_rllib(tmp_path):
    from typer.testing import CliRunner

    from packtune.cli.main import app
    from packtune.engines.rllib.settings import algorithm_config

    (path := tmp_path / "spec.json").write_text(json.dumps(tiny(rllib={"log_gradients": True})))
    planned = CliRunner().invoke(app, ["plan", str(path), "--gpus", "0", "--cpus", "2"])
    assert planned.exit_code == 0
    assert f"rllib.log_gradients: {UNSHOWN}" in " ".join(planned.output.split())
    assert algorithm_config(prepare(path).configs[0].params).log_gradients is True


@pytest.mark.slow
def test_a_setting_that_one_of_two_algorithms_reads_only_warns():
    spec = {"env": "CartPole-v1", "algorithm": {"grid": ["PPO", "DQN"]}, "stop": {"steps": 20_000}}
    (warning,) = prepare(spec | {"rllib": {"shuffle_batch_per_epoch": False}}).warnings
    assert "has no effect on DQN" in warning


def test_no_setting_is_on_both_lists_for_an_algorithm():
    shared = EFFECTS.keys() & WITHOUT_EFFECT.keys()
    assert [name for name in shared if {*EFFECTS[name].algorithms} & {*WITHOUT_EFFECT[name]}] == []


def rows_under(heading):
    """The rows of a table in the manual, by each name in their first cell."""
    page = (ROOT / "docs" / "reference" / "spec.md").read_text()
    section = page.partition(f"\n### {heading}\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return {
        name: [cell.strip().replace("`", "") for cell in cells]
        for names, *cells in rows
        for name in re.findall("`(.*?)`", names)
    }


def named(algorithms):
    return "all" if algorithms == ALL else ", ".join(each for each in ALL if each in algorithms)


def test_the_manual_lists_the_settings_that_take_effect():
    assert rows_under("Settings that take effect") == {
        name: [named(algorithms), only_if.text if only_if else ""]
        for name, (algorithms, only_if) in EFFECTS.items()
    }
