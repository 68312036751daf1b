import csv
import html
import io
import json
import os
import re
import shutil
import subprocess

import pandas as pd
import pytest

import analysis
from packtune.analysis.reports import render
from tests.helpers import ROOT, probe, scripted, tiny

FORMATS = ["table", "csv", "json", "markdown", "parquet", "html"]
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

    spec = tiny(params, env=probe("Faulty"), name=HOSTILE[1], seeds=3, checks={"reward": 0})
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
def test_a_sweep_with_no_scores_still_reports(tmp_path, format, state):
    params = {"precision": {"grid": ["fp32", "bf16-mixed"]}}
    spec = tiny(params, seeds=2, stop={"steps": 1, "reward": 1}, checks={"reward": 1, "reruns": 1})
    scripted(tmp_path, spec, lambda run: "skipped" if state == "nothing" else state)
    if state == "nothing":
        shutil.rmtree(tmp_path / "runs")
    expected = b"config_id" if format in ("csv", "parquet") else b"the target is 1"
    assert expected in render(analysis.load(tmp_path), format)


def in_chromium(tmp_path, page):
    """-> (the page once its scripts have run, what it wrote to the console)."""
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    (tmp_path / "report.html").write_bytes(page)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom enable-logging=stderr"
    command = [
        chromium,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/user",
    ]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    done = subprocess.run(
        [*command, (tmp_path / "report.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    return done.stdout, [
        line for line in done.stderr.splitlines() if re.search(":CONSOLE.*file:", line)
    ]


@pytest.mark.slow
def test_the_page_draws_sorts_and_keeps_text_as_text_with_no_console_error(tmp_path, hostile):
    click = b"<script>const h = document.querySelector('th'); h.click(); h.click()</script></body>"
    page, console = in_chromium(tmp_path, render(hostile, "html").removesuffix(b"</html>") + click)
    assert console == []
    assert page.count('class="js-plotly-plot') == 1 + 4 + 1 + 1
    assert f"<h1>{html.escape(HOSTILE[1])}</h1>" in page
    assert re.search(r"<tbody>\s*<tr><td>24</td>", page), "sorted by rank, descending"
    assert page.index("FAIL reward") < page.index("<h2>Ranking") < page.index("Learning curves")


@pytest.mark.slow
def test_the_page_of_a_real_sweep_has_a_timeline_and_the_console_check_can_fail(tmp_path):
    page = render(analysis.load(ROOT / "tests" / "data" / "format-1"), "html")
    page, console = in_chromium(tmp_path, page + b"<img src='http://127.0.0.1:1/outside.png'>")
    assert "node 0, CPU #1</text>" in page
    assert len(console) == 1
