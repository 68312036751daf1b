"""`packtune compare`: the numbers, the terms on which it compares or refuses, and its formats."""

import csv
import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import packtune
from packtune.analysis.objectives.fitness import fitness_bounds
from packtune.analysis.objectives.registry import objective_of
from packtune.cli.main import app
from packtune.search_spaces.reading.validation import load_spec
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import BY_SCORE, DATA, scripted_record, tiny, write_manifest

T2, T4 = 4.302653, 2.776445
ENVS = ["CartPole-v1", "Acrobot-v1"]
LEAD = ["difference", "difference_low", "difference_high"]


def around(middle):
    """Three seeds end at `middle` - 2, `middle` and `middle` + 2."""
    return lambda run: [-50, middle + 2 * (run.seed % 3 - 1)]


def stored(out, curve, params=None, held_out=None, edit=None, complete=True, **keys):
    """A folder whose runs have made-up curves, with a point each 1,000 steps and second.

    `held_out` gives the curves of all configs on 3 held-out seeds. A run's evaluation is 100 more
    than its last score, and `edit` may change its record.
    """
    keys = {"name": out.name, "seeds": 3, "stop": {"steps": 2000}} | keys
    keys |= {"checks": {"confirm_seeds": 3, "finalists": 1}} if held_out else {}
    prepared = prepare(keys if "script" in keys else tiny(params, **keys))
    spec, folder = prepared.spec, Folder(out)
    write_manifest(out, prepared, complete)
    listed = {}
    firsts = [run for run in prepared.runs if run.seed == 1]
    fresh = [replace(run, seed=seed) for run in firsts for seed in spec.held_out_seeds]
    for run in [*prepared.runs, *fresh]:
        record = scripted_record(run, (held_out if run in fresh else curve)(run))
        if spec.evaluation:
            entry = {"fingerprint": record.fingerprint, "settings": spec.evaluation_id}
            record.evaluations = [entry | {"values": {EVALUATION_SCORE: record.score + 100}}]
        if edit:
            edit(record)
        folder.write_record(record)
        listed[record.key] = record.fingerprint
    folder.write_manifest(replace(folder.require_manifest(), runs=listed))
    return out


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("compared") / "base", around(3))


@pytest.fixture
def mine(tmp_path):
    return tmp_path / "mine"


def compared(*folders, **options):
    frame = packtune.compare_sweeps(folders, **options)
    return frame.iloc[0], " ".join(frame.attrs["notes"])


def command(*arguments):
    done = CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)
    return done.stdout


def test_the_last_folder_is_the_baseline_and_the_numbers_are_welchs(mine, baseline):
    frame = packtune.compare_sweeps([stored(mine, around(10)), packtune.load(baseline)])
    assert frame[["label", "baseline", "value"]].to_numpy().tolist() == [
        ["mine", "base", 10],
        ["base", "base", 3],
    ]
    own, reach = frame.iloc[0], T4 * np.sqrt(8 / 3)
    assert own["high"] == pytest.approx(10 + T2 * 2 / np.sqrt(3))
    assert list(own[LEAD]) == pytest.approx([7, 7 - reach, 7 + reach])
    assert (own["probability"], own["seeds"], own["held_out"]) == (1, 3, False)
    assert frame.iloc[1][LEAD].isna().all()
    assert command(mine, baseline).startswith(
        "mine is better than the baseline, base: the difference in score is +7 "
        "(95% interval 2.466 to 11.53).\n"
    )
    assert command(baseline, mine).startswith("base is worse than the baseline, mine:")


def test_a_winner_that_is_scored_on_its_search_seeds_has_a_wider_low_end(mine, baseline):
    stored(mine, around(7), {"lr": {"grid": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]}})
    own, notes = compared(mine, baseline)
    above, below = own["difference_high"] - 4, 4 - own["difference_low"]
    # Blom's expected maximum of 8 normal values, times the standard error.
    assert below - above == pytest.approx(1.434200 * 2 / np.sqrt(3))
    assert own["low"] == pytest.approx(packtune.load(mine).best["ci_low"])
    # Wilson's low end for a share of 17 / 18 in 27 / 7 flips, at a risk of 2.5% / 8.
    assert own["probability_low"] == pytest.approx(0.3040, abs=1e-3)
    assert "chose it from 8 candidates" in notes
    assert "the search of mine took 8.0 times as many env steps" in notes


def test_pruned_and_single_seed_configs_count_as_rivals_and_beaten_ones_do_not(mine, baseline):
    def curve(run):
        return [0] if run.params.lr > 0.25 else around(50 if run.params.lr == 0.1 else 0)(run)

    def prune(record):
        if record.steps == 1000:
            record.status, record.pruned_at = "pruned", 1000

    stored(mine, curve, {"lr": {"grid": [0.1, 0.2, 0.3, 0.4]}}, edit=prune)
    own, _ = compared(mine, baseline)
    assert list(own[["value", "chosen_from", "search_steps"]]) == [50, 3, 18_000]


def test_held_out_seeds_count_alone_and_are_budgeted_apart(mine, baseline):
    def curve(run):
        return around(1000 * run.params.lr)(run)

    def on_two_gpus(record):
        record.gpu_seconds = 2 * record.trial_seconds

    params = {"lr": {"grid": [0.1, 0.2]}, "num_cpus_for_main_process": 2}
    stored(mine, curve, params, held_out=around(4), edit=on_two_gpus)
    run = prepare(tiny(params)).runs[0]
    Folder(mine).write_record(scripted_record(replace(run, rerun=1), [1, 2]))
    own, notes = compared(mine, baseline)
    assert list(own[["value", "difference", "held_out", "chosen_from"]]) == [4, 1, True, 1]
    names = "configs", "runs", "steps", "core_seconds", "gpu_seconds"
    assert [own[f"search_{name}"] for name in names] == [2, 6, 12_000, 24, 24]
    assert (own["confirm_steps"], own["settings"]) == (12_000, "PPO, lr 0.2")
    assert "flatters" not in notes
    assert "mine cannot be told from the baseline" in command(mine, baseline)


def test_too_few_seeds_give_no_interval_and_say_how_to_get_one(mine, baseline):
    own, notes = compared(stored(mine, around(100), seeds=2), baseline)
    assert own[["low", "difference_low", "probability_low"]].isna().all()
    assert "--set seeds=5" in notes
    assert "cannot be told from" in command(mine, baseline)


def test_a_longer_run_is_read_at_the_steps_of_the_shorter(mine, baseline):
    stored(mine, lambda run: [*around(1)(run), 500, 900], stop={"steps": 4000})
    own, notes = compared(mine, baseline)
    assert list(own[["value", "difference", "steps", "search_steps"]]) == [1, -2, 2000, 12_000]
    assert "All are read at 2,000 steps" in notes


def test_the_objective_is_one_that_all_have_on_equal_terms(tmp_path, mine, baseline):
    stored(mine, around(10), search={"objective": EVALUATION_SCORE})
    assert list(compared(mine, baseline)[0][["objective", "value"]]) == ["score", 10]
    # An evaluation has no window, and can be given a setting that training had otherwise.
    keys = {"stop": {"steps": 2000, "window": 5}, "env_config": {"sutton_barto_reward": True}}
    other = stored(tmp_path / "other", around(3), final_evaluation=True, **keys)
    with pytest.raises(packtune.BadInput, match="sutton_barto_reward is unset in mine, and True"):
        compared(mine, other)
    alike = {"final_evaluation": {"env_config": keys["env_config"]}}
    own, _ = compared(stored(tmp_path / "alike", around(10), **alike), other)
    assert list(own[["objective", "value", "difference"]]) == [EVALUATION_SCORE, 110, 7]
    longer = stored(tmp_path / "longer", lambda _: [1] * 4, stop={"steps": 4000}, **alike)
    with pytest.raises(packtune.BadInput, match="trained unequally"):
        compared(longer, other)


def test_where_lower_is_better_a_lower_value_wins(tmp_path, mine, baseline):
    lowest = BY_SCORE | {"direction": "min"}
    other = stored(tmp_path / "other", around(10), search=lowest)
    own, _ = compared(stored(mine, around(3), search=lowest), other)
    assert list(own[LEAD]) == pytest.approx([-7, -11.534, -2.466], abs=1e-3)
    assert (own["value"], own["probability"]) == (3, 1)
    assert command(mine, other).startswith("mine is better than")
    assert compared(other, baseline, direction="max")[0]["probability"] == 1


def test_runs_that_stop_at_a_reward_compare_by_their_steps_to_it(mine, baseline):
    stored(mine, lambda _: [1], stop={"steps": 2000, "reward": 0})
    own, _ = compared(mine, baseline)
    assert list(own[["value", "difference", "higher_is_better"]]) == [1000, -1000, False]
    with pytest.raises(packtune.BadInput, match=r"ended at stop\.reward"):
        compared(mine, baseline, objective="score")


def test_several_envs_share_one_scale_and_each_has_its_rows(tmp_path, mine):
    ranges = dict(zip(ENVS, ([0, 10], [0, 20]), strict=True))
    stored(mine, lambda _: [0, 10], env=[*ENVS, "MountainCar-v0"])
    other = stored(tmp_path / "other", lambda _: [0, 5], env=ENVS, score_ranges=ranges)
    frame = packtune.compare_sweeps([mine, other])
    assert frame[["env", "value", "difference"]][::2].to_numpy().tolist() == [
        ["all envs", 0.75, 0.375],
        [ENVS[0], 10, 5],
        [ENVS[1], 10, 5],
    ]
    assert "Not every folder has MountainCar-v0" in frame.attrs["notes"][0]
    assert "Each env:" in command(mine, other)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"env": "Acrobot-v1"}, "share no env: mine has Acrobot-v1; base has CartPole-v1"),
        (
            {"wrappers": [{"use": "tests.metric_envs:Paid", "extra": 1}]},
            "wrappers is .*Paid.* in mine, and unset",
        ),
        ({"stop": {"steps": 2000, "window": 5}}, "stop.window is 5 in mine, and unset in base"),
        ({"search": BY_SCORE | {"direction": "min"}}, "search.direction is 'min' in mine"),
        ({"complete": False}, "is unfinished"),
        ({"edit": lambda record: vars(record).update(status="diverged")}, "has no winner"),
    ],
)
def test_unequal_terms_are_refused_with_their_cause(mine, baseline, keys, cause):
    with pytest.raises(packtune.BadInput, match=cause):
        compared(stored(mine, around(10), **keys), baseline)


def test_another_version_of_an_env_is_refused_unless_the_user_vouches_for_it(tmp_path):
    def version(name):
        edit = lambda record: record.conditions.update(env_code=name)  # noqa: E731
        return stored(tmp_path / name, around(3), edit=edit)

    folders = version("a"), version("b")
    with pytest.raises(packtune.BadInput, match=r"the code of the env is .*--same-task"):
        compared(*folders)
    assert "The task is taken as the same" in compared(*folders, same_task=True)[1]


def test_the_ends_of_a_share_follow_the_scale_of_several_envs():
    def ends(**keys):
        spec = load_spec(tiny(env=ENVS, search={"objective": "metrics.is_success"}, **keys))
        return fitness_bounds(spec, objective_of(spec))

    assert ends() == pytest.approx((0, np.log(2)))
    assert ends(score_ranges={ENVS[0]: [0, 0.5], ENVS[1]: [0.5, 1]}) == (-1, 2)


def test_a_baseline_that_learns_nothing_is_still_a_baseline(mine, baseline):
    stored(mine, lambda _: [-50, -50], {"lr": {"grid": [0.1, 0.2]}})
    own, notes = compared(baseline, mine)
    assert own["difference"] == 53
    assert "mine has no winner, so its rank 1 stands in" in notes


def test_bad_requests_are_refused(tmp_path, baseline):
    (link := tmp_path / "link").symlink_to(baseline)
    copy = shutil.copytree(baseline, tmp_path / "base")
    for folders, options, message in [
        ([baseline], {}, "needs two folders"),
        ([link, baseline], {}, "is given twice"),
        ([copy, baseline], {"labels": ["a"]}, "1 label for 2 folders"),
        ([copy, baseline], {"labels": ["a", "a"]}, "differ from the others"),
        ([copy, baseline], {"objective": "scor"}, "did you mean 'score'"),
        ([copy, baseline], {"objective": EVALUATION_SCORE}, "has no evaluation.score"),
    ]:
        with pytest.raises(packtune.BadInput, match=message):
            compared(*folders, **options)
    assert compared(copy, baseline)[0]["label"] == f"{tmp_path.name}/base"


@pytest.mark.parametrize(
    "name", ["format-2", "format-4-extended", "format-4-function", "format-4-population"]
)
def test_a_released_folder_equals_its_copy(tmp_path, name):
    copy = shutil.copytree(DATA / name, tmp_path / "copy")
    frame = packtune.compare_sweeps([copy, DATA / name])
    assert set(frame["difference"].dropna()) == {0}
    assert frame["config_id"][0] == packtune.load(copy).configs["config_id"][0]


def test_a_users_text_stays_text_in_every_format(mine, baseline):
    label = "=a_b|<i>$5 & 9%\\x\n"
    arguments = stored(mine, around(1)), baseline, "--label", label, "--label", "[b]", "--format"
    latex = command(*arguments, "latex")
    assert r"=a\_b\textbar{}\textless{}i\textgreater{}\$5 \& 9\%\textbackslash{}x" in latex
    assert "\n{[}b{]} (baseline) & 3 ($-$1.968 to 7.968)" in latex
    assert not [line for line in latex.splitlines() if "<i>" in line and line[0] != "%"]
    assert r"| =a\_b\|\<i\>\$5 \& 9%\\x\\n |" in command(*arguments, "markdown")
    first, _ = csv.DictReader(io.StringIO(command(*arguments, "csv")))
    assert (first["label"][:3], first["difference"]) == ("'=a", "-2.0")


@pytest.mark.slow
def test_the_figure_has_the_curves_and_the_differences(tmp_path, mine, baseline):
    labels = "--label", "$a<b$", "--label", "theirs"
    stored(mine, around(1))
    command(mine, baseline, *labels, "--format", "svg", "--output", tmp_path / "a.svg")
    drawn = (tmp_path / "a.svg").read_text()
    for text in ("$a&lt;b$, 3 search seeds", "theirs (baseline)", "score, minus that of theirs"):
        assert text in drawn


@pytest.mark.parametrize(
    ("name", "flags", "scale", "is_share"),
    [
        ("won", ["won"], 1, True),
        ("is_success", [], 1, True),
        ("distance", [], 1, False),
        ("success_rate", [], 100, False),
    ],
)
def test_only_a_known_share_keeps_its_intervals_within_0_and_1(
    tmp_path, name, flags, scale, is_share
):
    def measure(record):
        record.history[f"metrics.{name}"] = [0, scale * [0.1, 0.2, 0.9][record.seed - 1]]
        record.flags = flags

    script = {"command": ["true", "{seed}"], "score": "return"}
    keys = {"script": script, "search": {"objective": f"metrics.{name}"}, "edit": measure}
    mine = stored(tmp_path / "mine", around(1), **keys)
    best = packtune.load(mine).best
    assert (list(best[["objective_low", "objective_high"]]) == [0, 1]) == is_share
    own, _ = compared(mine, shutil.copytree(mine, tmp_path / "copy"))
    assert (own["low"], own["high"]) == (best["objective_low"], best["objective_high"])
    assert own["difference_high"] == pytest.approx(scale * T4 * np.sqrt(0.19 * 2 / 3))
