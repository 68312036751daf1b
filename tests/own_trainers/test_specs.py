"""Reading a spec that brings its own trainer, and filling its command."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import packtune
from packtune.engines.own.reports import Report, Rows
from packtune.search_spaces.reading.own_trainers import COLUMNS, column_for
from packtune.search_spaces.reading.validation import load_spec
from packtune.search_spaces.schema.commands import (
    filled,
    filled_settings,
    literally,
    nested,
    overrides_in,
)
from tests.helpers import EXAMPLES, scripted, tiny
from tests.own_trainers.scripts import function, script, write_spec

TEXT = st.text("ab{}?!*$ '\"=\\", max_size=12)


@given(TEXT, TEXT)
def test_a_value_and_escaped_text_come_out_as_they_are(value, text):
    assert filled("--x={a}", {"a": value}) == [f"--x={value}"]
    assert filled(literally(text), {"a": "filled", "b": "filled"}) == [text]


@pytest.mark.parametrize(
    ("value", "text"),
    [(1e6, "1000000"), (1e-5, "1e-05"), (True, "True"), ([64, "a"], '[64, "a"]'), (None, "None")],
)
def test_a_value_is_written_as_scripts_parse_it(value, text):
    assert filled("{x}", {"x": value}) == [text]


def test_a_switch_or_a_missing_value_leaves_its_argument_out():
    assert [filled("--on{x?}", {"x": each}) for each in (True, False)] == [["--on"], []]
    assert [filled("--no-on{x!}", {"x": each}) for each in (True, False)] == [[], ["--no-on"]]
    assert filled("--y={y}", {}) == []
    assert filled('{"a": {"b": {x}}}', {"x": 1}) == ['{"a": {"b": 1}}']


def test_a_list_is_spread_and_a_form_may_be_named():
    values = {"x": [64, "a b"], "none": None, "empty": []}
    assert filled("{x*}", values) == ["64", "a b"]
    assert filled("--tag={x*}", values) == ["--tag=64", "--tag=a b"]
    assert filled("{empty*}", values) == []
    assert filled("{none:json} {x:python}", values) == ["null [64, 'a b']"]


def test_only_what_hydra_would_take_is_an_override():
    command = ["env", "A={x}", "python", "a.py", "--b={x}", "c.d={x}", "+e={x}", "with", "f={x}"]
    assert list(itertools.compress(command, overrides_in(command))) == ["c.d={x}", "+e={x}"]


def test_parameters_nest_by_their_dots_or_as_a_template_says():
    values = {"a.b.c": 1, "a": {"d": 2}, "e": 3, "e.f": 4}
    assert nested(values) == {"a": {"d": 2, "b": {"c": 1}}, "e": 3, "e.f": 4}
    assert values["a"] == {"d": 2}
    template = {"x": {"y": "{a}"}, "name": "run-{e}", "off": "{missing}", "list": ["{e}", 0]}
    assert filled_settings(template, values) == [
        {"x": {"y": {"d": 2}}, "name": "run-3", "list": [3, 0]}
    ]


def test_a_command_may_be_one_line_or_have_unquoted_placeholders(tmp_path):
    forms = ["[python, a b.py, --lr, {lr}, 5]", "python 'a b.py' --lr {lr} 5"]
    for form in forms:
        (tmp_path / "s.yaml").write_text(f"script:\n  command: {form}\n  score: s\n")
        command = load_spec(tmp_path / "s.yaml").script.command
        assert command == ["python", "a b.py", "--lr", "{lr}", "5"]


@pytest.mark.parametrize(
    ("arguments", "keys", "fault"),
    [
        (["{rate}"], {"params": {"rates": 1}}, "{rate} is not under params; did you mean 'rates'"),
        ([], {"params": {"lr": 1}}, 'params.lr: the command never gets it: add "--lr={lr}"'),
        (["{steps}"], {}, "{steps} needs stop.steps"),
        ([], {"env": ["A", "B"]}, "no {env}"),
        (["{a*}{b*}"], {"params": {"a": 1, "b": 2}}, "one argument can spread one list"),
        (
            ["{a}", "--b", "{b*}"],
            {"params": {"a": 1, "b": {"value": [2], "when": {"a": 1}}}},
            'write "--b{b?}"',
        ),
        ([">", "log"], {}, "without a shell"),
        (["{seed}"], {"params": {"seed": {"grid": [1, 2]}}}, "under 'seeds'"),
        ([], {"preset": "fast"}, "preset: is for packtune's own algorithms"),
        ([], {"trainer": "train.py:train"}, "give script or trainer, not both"),
        ([], {"stop": {"iterations": 3}}, "use stop.steps"),
        ([], {"params": {"num_gpus": "auto"}}, "give a share"),
        ([], {"search": {"objective": "evaluation.score"}}, "rank by metrics.NAME"),
        ([], {"metrics": [{"cost": "sum"}]}, "list only the names"),
        (
            ["{a}", "--b", "{b}"],
            {"params": {"a": 1, "b": {"value": 2, "when": {"a": 1}}}},
            "join it to its flag",
        ),
        (
            ["{a}"],
            {
                "params": {"a": {"uniform": [0, 1]}},
                "search": {"method": "pbt", "interval": 5},
                "stop": {"steps": 50},
            },
            "pbt",
        ),
    ],
)
def test_a_faulty_spec_is_refused_with_its_cause(tmp_path, arguments, keys, fault):
    with pytest.raises(packtune.BadInput) as caught:
        packtune.plan(script(tmp_path, "", *arguments, **keys), cpus=2)
    assert fault in str(caught.value)


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        (["python", "trian.py"], "did you mean 'train.py'"),
        (["pythno", "train.py"], "no program 'pythno'"),
        (["./train.py"], "is not executable"),
        (["A=1", "python"], "begin with 'env'"),
    ],
)
def test_a_command_that_cannot_start_is_refused(tmp_path, command, fault):
    (tmp_path / "train.py").touch()
    with pytest.raises(packtune.BadInput, match=fault):
        packtune.plan(write_spec(tmp_path, {"script": {"command": command, "score": "s"}}), cpus=2)


def test_a_function_that_could_not_report_is_refused(tmp_path):
    with pytest.raises(packtune.BadInput, match="plain function"):
        packtune.expand(function(tmp_path, "yield 1"))
    with pytest.raises(packtune.BadInput, match="two arguments"):
        packtune.expand({"trainer": lambda config: None})


def test_any_name_is_a_parameter_and_means_nothing_to_the_planner(tmp_path):
    params = {"num_learners": 9, "model": "x.py:Y", "score": {"grid": [1, 2]}, "lambda": 0.5}
    params |= {"optimizer.lr": 1, "algorithm": {"value": "a", "when": {"score": 2}}}
    spec = function(tmp_path, "pass", params=params)
    configs = packtune.expand(spec, overrides=["optimizer.lr={grid: [3]}", "lambda=0.7"])
    assert configs[["params.score", "optimizer.lr", "lambda"]].to_numpy().tolist() == [
        [1, 3, 0.7],
        [2, 3, 0.7],
    ]
    assert configs["params.algorithm"].isna().tolist() == [True, False]
    assert load_spec(load_spec(spec).written()).params == load_spec(spec).params
    plan = packtune.plan(spec, overrides=["num_gpus=0.25", "num_cpus=2"], gpus=1, cpus=8)
    assert [(b["CPU"], b["GPU"]) for b in plan.trial_kinds[0]["bundles"]] == [(2, 0.25)]
    assert "sees no GPU" in packtune.plan(spec, gpus=1, cpus=8).warnings[0]


def test_every_column_of_the_frames_is_known_to_be_taken(tmp_path):
    sweep = scripted(tmp_path, tiny(), lambda run: [1.0])
    columns = {*sweep.runs, *sweep.configs} - sweep.internal.spec.params_class.declared.keys()
    assert {name for name in columns if not name.startswith("confirmed_")} - COLUMNS == {"cost"}


def test_ids_follow_the_command_and_the_values_and_never_change(tmp_path):
    def id_of(*arguments, **params):
        spec = script(tmp_path, "", "--lr={lr}", *arguments, params={"lr": 0.1} | params)
        return packtune.expand(spec)["config_id"][0]

    assert id_of() == id_of(num_gpus=0.5, num_cpus=2) == "681d8d33128c"
    assert column_for("utility") == "params.utility"  # No frame has it, but stored ids hash this.
    assert len({id_of(), id_of("--more"), id_of(lr=0.2)}) == 3
    spec = function(tmp_path, "pass", params={"lr": 0.1})
    assert packtune.expand(spec)["config_id"][0] == "8173104af670"


@pytest.mark.parametrize(
    ("name", "window"),
    [("charts/episodic_return", 100), ("episode_reward_mean", 1), ("rollout/ep_rew_mean", 1)],
)
def test_only_a_folder_of_the_first_defaults_takes_the_window_from_a_name(tmp_path, name, window):
    spec = load_spec(script(tmp_path, "", score=name))
    assert [spec.under_defaults(each).stop.window for each in (1, 2)] == [window, None]


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=300), st.integers(1, 100_000))
def test_rows_keep_every_score_and_end_at_a_mark(gaps, mark):
    rows, taken, steps = Rows([], [mark]), [], 0
    for gap in gaps:
        steps += gap
        rows.add(Report(steps, float(gap), {}))
        if rows.is_due:
            taken.append(rows.take())
        assert (sum(row.steps for row in taken) >= mark) == (steps >= mark)
    assert all(row.steps > 0 for row in taken)
    taken.append(rows.take())
    assert [score for row in taken for score, _ in row.episodes] == gaps
    assert sum(row.steps for row in taken) == steps


@pytest.mark.slow
@pytest.mark.parametrize("name", ["script", "sb3", "two_policies"])
def test_each_example_is_valid(name):
    configs = packtune.expand(EXAMPLES / "own_trainers" / f"{name}.yaml")
    assert configs["skipped"].isna().tolist() == [True, True]
