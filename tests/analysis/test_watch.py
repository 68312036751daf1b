"""The board that `run` and `watch` show."""

import pytest

from packtune.cli.board import Board, RunState, sparklines
from packtune.cli.watch import watch
from packtune.search_spaces.reading.validation import load_spec
from tests.helpers import scripted, tiny


def test_watch_shows_the_leaders_their_curves_and_the_failures(tmp_path, capsys):
    def curve(run):
        return {1: [0.0, 2.0], 2: [0.0, 7.0], 3: "failed"}[run.params.lr]

    spec = tiny({"lr": {"grid": [1, 2, 3]}}, seeds=2, name="[red]")
    best = scripted(tmp_path, spec, curve).configs["config_id"][0]
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    watch(tmp_path, once=False)
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split()[:5] == [best, "2", "2/2", "4,000", "7"]
    assert [line.rstrip()[-1] for line in lines[2:4]] == ["█", "▃"]
    assert "2 runs failed: scripted to be failed" in lines
    assert any("The sweep has ended" in line for line in lines)
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_curves_share_their_axes_and_end_where_their_runs_do():
    rising, short = [(1, 0.0), (16, 15.0)], [(1, 15.0), (4, 15.0)]
    assert sparklines([[rising], [short], [[]]], "0123456789abcdef") == [
        "0123456789abcdef",
        "ffff" + " " * 12,
        " " * 16,
    ]


@pytest.mark.parametrize(
    ("keys", "left"),
    [({}, 40), ({"checks": {"reruns": 1}}, 160), ({"stop": {"seconds": 40}}, 40)],
)
def test_the_time_left_allows_for_waiting_runs_and_those_at_once(keys, left):
    board = Board(load_spec(tiny(stop={"steps": 100}) | keys))
    board.planned = 6
    assert board.seconds_left() is None
    for key in "abc":
        board.runs[key] = RunState("config", status="finished", steps=100, seconds=40)
    for key in "de":
        board.runs[key] = RunState("config", status="running", steps=50, seconds=20)
    assert board.seconds_left() == left


@pytest.mark.parametrize(("direction", "best"), [("max", "high"), ("min", "low")])
def test_the_leader_follows_the_direction(direction, best):
    board = Board(load_spec(tiny(search={"direction": direction})))
    board.runs = {name: RunState(name, score=score) for name, score in (("low", 1), ("high", 2))}
    assert board.leader().startswith(f"best so far: {best}")
