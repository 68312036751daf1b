"""What is read from a script's output and event files, without starting a script."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboardX import SummaryWriter

from packtune.engines.own.reports import WITHDRAWN, BadReport
from packtune.engines.own.scripts.printed import mappings_in
from packtune.engines.own.scripts.sources import ScriptReports, StepCount
from packtune.store.runs.events import scalars_record
from packtune.store.runs.scores import reports_window


def printed(folder, line, is_errors=False, score="return"):
    source = ScriptReports(score, "steps", [], folder)
    return source, [each[:2] for each in source.from_output(f"{line}\n".encode(), is_errors)]


@pytest.mark.parametrize("is_errors", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "{'steps': 8, 'return': -2.5}",
        "{'steps': np.int64(8), 'return': np.float32(-2.5), 'done': np.True_, 'loss': nan}",
        "{'steps': 8, 'return': tensor(-2.5000, device='cuda:0', grad_fn=<MeanBackward0>)}",
        "{'steps': 8, 'return': Array([-2.5], dtype=float32), 'env': <Env object at 0x7f>}",
        '\x1b[32m{"steps": \x1b[1;36m8\x1b[0m, "return": -2.5}\x1b[0m',
        '[2026-01-01 10:00:00][{main}][INFO] - {"steps": 8, "return": -2.5} (0.3 s) {x}',
        "INFO:root:{'lr': 0.1} gave {'steps': 8, 'return': -2.5} {'a': 1}",
        '{"steps": 8, "return": -2.5}\r 50%|##  | 4/8',
        f'{{"steps": 8, "return": -2.5, "state": {"7" * 400}, "more": {"7" * 5000}}}',
        f"{{'steps': 8, 'return': -2.5, 'state': {'7' * 400}}}",
    ],
    ids=range(10),
)
def test_a_score_is_read_as_people_print_it(tmp_path, line, is_errors):
    assert printed(tmp_path, line, is_errors)[1] == [(8, -2.5)]


def test_a_nested_key_goes_by_its_path(tmp_path):
    line = '{"steps": 8, "eval": {"return": 3}}'
    assert printed(tmp_path, line, score="eval.return")[1] == [(8, 3)]


@pytest.mark.parametrize(
    ("line", "score", "fault"),
    [
        ("step 8: return=2.5", "return", "has no JSON object or Python dict"),
        ("|    ep_rew_mean | 21.3 |", "rollout/ep_rew_mean", "has no JSON object or Python dict"),
        ('  "return": 2.5,', "return", "on one line"),
        ("{'step': 8, 'return': 2.5}", "return", "no count of steps under 'steps'"),
        ("{'steps': 8, 'return': [1, 2]}", "return", "must be one number"),
        ("{'steps': 8, 'return': open('x')}", "return", "must be one number"),
    ],
)
def test_a_line_that_is_not_read_is_shown_with_its_fault(tmp_path, line, score, fault):
    source, reports = printed(tmp_path, line, score=score)
    assert reports == list(source.from_files(True)) == []
    assert line.strip() in source.never_reported(score)
    assert fault in source.never_reported(score)


@given(st.text("{}[]()'\":,-1e.\\ <>anTrue\0", max_size=40))
def test_no_text_raises(line):
    assert all(isinstance(each.entries, dict) for each in mappings_in(line))


@given(st.dictionaries(st.text(max_size=5), st.floats(allow_nan=False) | st.none(), max_size=4))
def test_a_dict_reads_as_its_json_does(entries):
    for text in (repr(entries), json.dumps(entries)):
        assert [each.entries for each in mappings_in(f"log: {text}.")] == [entries]


def test_a_score_counts_once_from_its_best_source(tmp_path):
    source, line = ScriptReports("r", "steps", [], tmp_path), b'{"steps": 8, "r": 1}\n'
    found = [*source.from_output(line, True), *source.from_output(line)]
    write_events(tmp_path / "runs", [(8, 1)], tag="r")
    found += [*source.from_files(True), *source.from_output(line, True)]
    assert found == [(8, 1, {}, 0), WITHDRAWN, (8, 1, {}, 0)]


def write_events(folder, points, began=0, tag="return"):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "events.out.tfevents.1").open("ab") as file:
        for time, (steps, value) in enumerate(points, began):
            file.write(scalars_record(steps, time, {tag: value}))
    return folder / "events.out.tfevents.1"


def curve(source):
    return [each[:2] for each in source.from_files(True)]


@pytest.mark.parametrize("has_folders", [True, False])
def test_calls_of_learn_make_one_curve(tmp_path, has_folders):
    source = ScriptReports("return", "steps", [], tmp_path)
    for call in range(11):
        folder = tmp_path / (f"PPO_{call + 1}" if has_folders else "logs")
        write_events(folder, [(256, 2 * call), (512, 2 * call + 1)], began=2 * call)
    assert curve(source) == [(256 * (n + 1), n) for n in range(22)]


@pytest.mark.parametrize(
    ("steps", "totals"),
    [
        ([100, 98, 105, 105], [100, 98, 105, 105]),
        ([90, 900, 400, 950], [90, 900, 1300, 1850]),
        ([0, 10, 0, 10], [0, 10, 10, 20]),
    ],
)
def test_only_steps_that_begin_again_are_added_up(steps, totals):
    assert list(map(StepCount().total, steps)) == totals


@pytest.mark.parametrize(
    ("first", "second", "hint"),
    [
        ("worker_0", "worker_1", "worker_1/return"),
        ("train/a", "eval/a", "eval/a/return"),
        ("eval", ".", "eval/return"),
    ],
)
def test_the_hint_for_two_writers_picks_one(tmp_path, first, second, hint):
    both, one = (ScriptReports(name, "steps", [], tmp_path) for name in ("return", hint))
    write_events(tmp_path / first, [(1, 1), (2, 1), (3, 1)])
    write_events(tmp_path / second, [(1, 2), (2, 2), (3, 2)], began=1)
    with pytest.raises(BadReport, match=f"as in {hint}"):
        curve(both)
    assert [steps for steps, _ in curve(one)] == [1, 2, 3]


def test_a_file_counts_once_however_it_is_linked(tmp_path):
    source = ScriptReports("return", "steps", [], tmp_path)
    events = write_events(tmp_path / "runs" / "a", [(1, 10), (2, 20)])
    (tmp_path / "a.tfevents").symlink_to(events)
    (tmp_path / "z.tfevents").hardlink_to(events)
    assert curve(source) == [(1, 10), (2, 20)]


@pytest.mark.parametrize("has_curve", [True, False])
def test_add_hparams_gives_only_what_has_no_curve(tmp_path, has_curve):
    source = ScriptReports("return", "steps", ["final"], tmp_path)
    with SummaryWriter(str(tmp_path / "a")) as writer:
        for steps in (100, 200):
            writer.add_scalar("return" if has_curve else "loss", steps / 2, steps)
        writer.add_hparams({"lr": 0.1}, {"return": 7, "final": 3})
    reports = list(source.from_files(True))
    scores = [each[:2] for each in reports if each.score is not None]
    assert scores == ([(100, 50), (200, 100)] if has_curve else [(200, 7)])
    assert [each.metrics for each in reports if each.metrics] == [{"final": 3}]


def test_a_curve_that_follows_hyperparameters_in_its_file_is_whole(tmp_path):
    source = ScriptReports("return", "steps", [], tmp_path)
    write_events(tmp_path, [(0, 0)], tag="_hparams_/session_start_info")
    write_events(tmp_path, [(1, 10), (2, 20)])
    assert curve(source) == [(1, 10), (2, 20)]


@given(st.integers(2, 99), st.floats(-100, 100), st.floats(0.01, 100))
def test_a_steady_climb_counts_at_its_end_and_a_lucky_report_never_alone(usual, level, size):
    assert reports_window([level + size * n for n in range(100)], usual) == 1
    assert reports_window([level] * 99 + [level + size], usual) == usual
    assert reports_window([level + size * math.sin(2.0 * n) for n in range(100)], usual) == usual
