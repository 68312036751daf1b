"""Sweeps of trainer functions, through the whole driver."""

import pytest

import packtune
from packtune.cli.frontend import TERMINAL
from packtune.cluster.connection import RayOptions
from packtune.sweeps.resume.verification import verify_sweep
from tests.own_trainers.scripts import function, only_run, sweep, work_file

pytestmark = pytest.mark.usefixtures("without_ray")

RESUMES = """
saved = run.folder / "checkpoint"
for steps in range(int(saved.read_text()) + 10 if saved.exists() else 10, run.steps + 1, 10):
    open("trained", "a").write(f"{steps} ")
    if steps % params.get("every", 10) == 0:
        saved.write_text(str(steps))
    run.report(steps=steps, score=params.get("rate", 1) * steps)
    if steps == params.get("crash") and not os.path.exists("crashed"):
        open("crashed", "w")
        raise OSError("the simulator has gone")
"""


def test_a_function_gets_its_run_and_more_keywords_become_metrics(tmp_path):
    body = """
    import numpy as np, packtune
    assert isinstance(run, packtune.Run) and (run.steps, run.device) == (20, "cpu")
    assert run.folder.samefile(".") and list(params) == ["score"]
    run.report(steps=np.int64(10), score=np.float32(0), loss=9)
    run.report(steps=20, score=params["score"] + len(run.env), loss=np.array([run.seed]))
    run.report(steps=20, final=True)
    """
    keys = {"params": {"score": {"grid": [1, 2]}}, "seeds": [7], "stop": {"steps": 20}}
    done = sweep(function(tmp_path, body, env="Mine", search={"direction": "min"}, **keys))
    columns = ["params.score", "score", "metrics.loss", "metrics.final"]
    assert done.configs[columns].to_numpy().tolist() == [[1, 5, 7, 1], [2, 6, 7, 1]]
    assert set(done.runs["env"]) == {"Mine"}


def test_a_function_may_be_passed_itself_and_needs_no_budget(tmp_path):
    def train(params, run):
        run.report(steps=5, score=params["x"], cost=params["x"])

    search = {"objective": "metrics.cost", "direction": "min"}
    spec = {"trainer": train, "params": {"x": {"grid": [2, 1]}}, "search": search}
    assert packtune.run(spec, tmp_path).configs["x"].tolist() == [1, 2]


def test_a_function_resumes_from_its_checkpoint_with_a_whole_history(tmp_path):
    spec = function(tmp_path, RESUMES, params={"every": 20, "crash": 30}, stop={"steps": 50})
    assert "OSError: the simulator has gone" in only_run(spec)["error"]
    done = sweep(spec, retry_failed=True)
    assert work_file(tmp_path, "files/trained").read_text() == "10 20 30 30 40 50 "
    assert done.history["steps"].tolist() == done.history["score"].tolist() == [10, 20, 30, 40, 50]
    assert done.runs[["status", "resumed"]].to_numpy().tolist() == [["finished", "inexactly"]]


def test_halving_pauses_a_function_at_its_report_and_no_step_is_trained_twice(tmp_path):
    search = {"method": "optuna", "samples": 2, "batch": 2, "halving": {"factor": 2}}
    keys = {"params": {"rate": {"uniform": [1, 2]}}, "search": search, "stop": {"steps": 40}}
    sweep(function(tmp_path, RESUMES, **keys))
    trained = sorted(each.read_text() for each in tmp_path.glob("out/work/*/files/trained"))
    assert trained == ["10 20 ", "10 20 30 40 "]
    done = packtune.extend(tmp_path / "out", top=1, steps=60)
    assert (done.configs["steps"][0], len(done.history)) == (60, 8)


def test_a_checkpoint_that_says_all_is_done_restores_a_lost_record(tmp_path):
    spec = function(tmp_path, RESUMES, stop={"steps": 30})
    before = only_run(spec)
    for path in [*tmp_path.glob("out/runs/*"), *tmp_path.glob("out/checkpoints/*")]:
        path.unlink()
    assert only_run(spec)["fingerprint"] == before["fingerprint"]
    assert work_file(tmp_path, "files/trained").read_text() == "10 20 30 "


def test_each_verify_trains_in_an_empty_folder(tmp_path):
    sweep(function(tmp_path, RESUMES, stop={"steps": 20}))
    for _ in range(2):
        assert verify_sweep(tmp_path / "out", RayOptions(), TERMINAL).passed


@pytest.mark.parametrize(
    ("body", "keys", "error"),
    [
        ("return 3", {}, "never called run.report"),
        ("run.report(steps=1, score=[1, 2])", {}, "score must be one number"),
        (
            "run.report(1, 2, los=3)",
            {"metrics": ["loss"]},
            "never reported 'loss'; it reported los",
        ),
    ],
)
def test_a_function_that_reports_wrongly_fails_with_the_cause(tmp_path, body, keys, error):
    assert error in only_run(function(tmp_path, body, **keys))["error"]


def test_a_change_to_a_module_that_the_function_imports_is_noticed(tmp_path):
    (tmp_path / "rewards.py").write_text("SIZE = 1")
    spec = function(tmp_path, "import rewards; run.report(1, rewards.SIZE)")
    sweep(spec)
    (tmp_path / "rewards.py").write_text("SIZE = 22")
    with pytest.raises(packtune.BadInput, match=r"rewards\.py has changed"):
        sweep(spec, "seeds=2")


def test_a_run_that_fails_before_its_first_report_leaves_the_others_ranked(tmp_path):
    body = "run.report(steps=10, score=1 / params['x'])"
    sweep(function(tmp_path, body, params={"x": {"grid": [0, 1]}}))
    assert packtune.load(tmp_path / "out").runs["status"].sort_values().tolist() == [
        "failed",
        "finished",
    ]


def test_a_run_that_resumes_under_mended_code_has_both_versions(tmp_path):
    spec = function(tmp_path, RESUMES, params={"crash": 20}, stop={"steps": 30})
    (before,) = only_run(spec)["code"]["train.py"]
    (tmp_path / "train.py").write_text((tmp_path / "train.py").read_text() + "# mended")
    first, second = only_run(spec, retry_failed=True)["code"]["train.py"]
    assert first == before != second


def test_a_spawned_process_finds_what_the_trainers_file_defines(tmp_path):
    body = """
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply_async(say, (1,)).get(60)
    run.report(steps=1, score=1)
    """
    assert only_run(function(tmp_path, body))["status"] == "finished"


@pytest.mark.parametrize("keys", [{"stop": {"reward": 5}}, {"checks": {"reward": 5}}])
def test_a_reward_to_reach_is_refused_where_low_scores_win(tmp_path, keys):
    with pytest.raises(packtune.BadInput, match="min ranks low scores first"):
        packtune.expand(function(tmp_path, "pass", search={"direction": "min"}, **keys))
