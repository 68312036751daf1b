import csv
import io
import json
import re
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest

import analysis
from packtune.analysis.report.curves import band
from packtune.errors import BadInput
from tests.helpers import BY_SCORE, probe, render, scripted, tiny

FORMATS = ["table", "csv", "json", "markdown", "parquet", "html", "svg"]
HOSTILE = [
    "=HYPERLINK(1)",
    "</script><img src=x onerror=console.error(1)>",
    "[red]a|b\x1b[2J\nc",
]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    params = {
        "env_config.fault": {"grid": HOSTILE},
        "precision": {"grid": ["fp32", "bf16-mixed"]},
        "grad_clip": {"grid": [None, 0.5]},
        "fcnet_hiddens": {"grid": [[8], [8, 8]]},
    }

    def curve(run):
        return "failed" if run.seed == 3 and run.params.grad_clip else [-9, -run.seed]

    spec = tiny(
        params, env=probe("Faulty"), name=HOSTILE[1], seeds=3, checks={"reward": 0}, search=BY_SCORE
    )
    return scripted(tmp_path_factory.mktemp("hostile"), spec, curve)


def test_no_cell_of_a_csv_file_is_a_formula_and_numbers_stay_numbers(hostile):
    rows = list(csv.DictReader(io.StringIO(render(hostile, "csv").decode())))
    assert "'=HYPERLINK(1)" in {row["env_config.fault"] for row in rows}
    assert (rows[0]["score"], json.loads(rows[0]["fcnet_hiddens"])[0]) == ("-2.0", 8)


def test_the_terminal_and_markdown_show_text_as_text(hostile):
    table, markdown = (render(hostile, format).decode() for format in ("table", "markdown"))
    assert "[red]a|b\\x1b[2J\\nc" in table
    assert "\x1b" not in table + markdown
    assert "<img" not in markdown.replace("\\<", "")
    first_table = next(part for part in markdown.split("\n\n") if part.startswith("| rank"))
    assert len({row.replace("\\|", "").count("|") for row in first_table.splitlines()}) == 1


@pytest.mark.parametrize("frame", ["configs", "runs", "history"])
def test_parquet_holds_each_frame(hostile, frame):
    stored = pd.read_parquet(io.BytesIO(render(hostile, "parquet", frame)))
    assert stored["score"].equals(getattr(hostile, frame)["score"])


def test_json_is_strict(hostile):
    data = json.loads(render(hostile, "json"), parse_constant=pytest.fail)
    assert {run["env_config.fault"] for run in data["runs"]} == set(HOSTILE)
    assert [check["outcome"] for check in data["checks"]] == ["fail", "fail"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("state", ["skipped", "diverged", [None], "nothing"])
@pytest.mark.long_except(
    "diverged-table", "diverged-html", "diverged-json", "state2-table", "state2-markdown"
)
def test_a_sweep_with_no_scores_still_reports(tmp_path, format, state):
    params = {"precision": {"grid": ["fp32", "bf16-mixed"]}}
    spec = tiny(params, seeds=2, stop={"steps": 1, "reward": 1}, checks={"reward": 1, "reruns": 1})
    scripted(tmp_path, spec, lambda run: "skipped" if state == "nothing" else state)
    if state == "nothing":
        shutil.rmtree(tmp_path / "runs")
    expected = {"csv": b"config_id", "parquet": b"config_id", "svg": b"env steps"}.get(
        format, b"the target is 1"
    )
    assert expected in render(analysis.load(tmp_path), format)


def test_a_figure_has_the_chosen_curves_with_text_as_text(hostile):
    svg = render(hostile, "svg", names=["2", hostile.configs["config_id"][23]])
    texts = [each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")]
    assert [each.split(".")[0] for each in texts if re.match(r"\d+\. ", each)] == ["2", "24"]
    assert {"env steps", "score"} <= set(texts)
    assert render(hostile, "svg") == render(hostile, "svg") != svg
    assert b">episodes<" in render(hostile, "svg", column="episodes", by="seconds")
    assert (render(hostile, "pdf")[:5], render(hostile, "png")[1:4]) == (b"%PDF-", b"PNG")
    for choice, message in [
        ({"names": ["25"]}, "id or rank"),
        ({"column": "scor"}, "score"),
    ]:
        with pytest.raises(BadInput, match=message):
            render(hostile, "png", **choice)


def test_a_band_is_the_interquartile_mean_within_the_seeds_range(tmp_path):
    sweep = scripted(tmp_path, tiny(seeds=4), lambda run: [0, run.seed**2][: 1 + (run.seed > 1)])
    curve = band(sweep.internal, sweep.configs["config_id"][0], "CartPole-v1", "score", "steps")
    assert [each[-1] for each in curve] == [2000, (4 + 9) / 2, 0, 16]


def test_the_answer_comes_first_and_the_ranked_column_is_marked(tmp_path):
    """The config that reaches the target sooner ends with the lower score."""
    spec = tiny({"lr": {"grid": [0.1, 0.2]}}, stop={"steps": 9000, "reward": 5, "window": 1})
    sweep = scripted(tmp_path, spec, lambda run: [6] if run.params.lr == 0.2 else [1, 9])
    _, answer, _, header, *_ = render(sweep, "table").decode().splitlines()
    assert answer.startswith(
        "Best: lr 0.2, but perhaps by luck. 100% of its seeds reach 5, after 1,000 "
    )
    assert re.findall(r"\w+\*", header) == ["reached*", "target*"]
