"""Scripts as people write them, through the whole driver."""

import json
import subprocess
import sys

import pytest

import packtune
from packtune.analysis.objectives.fitness import config_fitness
from packtune.engines.own.scripts import mirror
from packtune.search_spaces.reading.validation import load_spec
from tests.helpers import render
from tests.own_trainers.scripts import (
    PRELUDE,
    files_with,
    function,
    only_run,
    script,
    sweep,
    work_file,
    write_spec,
)

pytestmark = pytest.mark.usefixtures("without_ray")


def report(done):
    return render(done, "table").decode()


TWO_TAGS = """
for n in range(1, 101):
    episode, mean = (100, 2 * n) if sys.argv[1] == "good" else (150 if n == 100 else 10, 120)
    say(100 * n, **{"return": episode, "eval/episode_reward": mean})
"""


@pytest.mark.parametrize(
    ("tag", "scores", "window"),
    [("return", [100, 24], "latest 10 reports"), ("eval/episode_reward", [200, 120], "1 to 10")],
)
def test_the_window_follows_from_the_reports_and_is_stated(tmp_path, tag, scores, window):
    params = {"learner": {"grid": ["poor", "good"]}}
    done = sweep(script(tmp_path, TWO_TAGS, "{learner}", score=tag, params=params))
    assert (done.best["learner"], done.configs["score"].tolist()) == ("good", scores)
    assert window in report(done)


def test_a_scripts_target_waits_for_no_more_than_a_tenth_of_its_reports(tmp_path):
    body = "for n in range(1, 9): say(10 * n, score=n)"
    run = only_run(script(tmp_path, body, "{steps}", stop={"steps": 80, "reward": 3}))
    assert run["steps_to_target"] == 30


@pytest.mark.parametrize(
    ("scores", "status", "score"),
    [("nan -inf 50 100", "finished", 100), ("nan nan", "diverged", None)],
)
def test_there_is_no_score_before_the_first_finite_one(tmp_path, scores, status, score):
    body = "for n, text in enumerate(sys.argv[1:], 1): say(100 * n, score=float(text))"
    run = only_run(script(tmp_path, body, *scores.split()))
    assert (run["status"], run["score"] if score else None) == (status, score)


def test_a_better_source_replaces_the_scores_so_far_and_keeps_the_metrics(tmp_path):
    body = """
    print({"steps": 30, "score": 9, "cost": 4}, file=sys.stderr)
    time.sleep(0.3)
    say(10, score=1)
    """
    run = only_run(script(tmp_path, body, metrics=["cost"]))
    assert (run["steps"], run["score"], run["metrics.cost"], run["notes"]) == (10, 1, 4, ())


def test_seeds_that_change_nothing_count_as_one(tmp_path):
    keys = {"params": {"x": {"grid": [1, 2]}}, "seeds": 3, "checks": {"reward": 2}}
    done = sweep(script(tmp_path, "say(1, score=int(sys.argv[1]))", "{x}", **keys))
    assert done.configs["seeds"].tolist() == [1, 1]
    assert done.configs[["ci_low", "objective_high"]].isna().all(axis=None)
    text = report(done)
    assert "runs count as one" in text
    assert "over 1 seed" in text
    assert "of pairs" not in text


QUITS = "say(2, score=120) if sys.argv[1] == 'quits' else say(100, score=100)"


def test_a_run_far_short_of_its_budget_ranks_last_and_passes_no_check(tmp_path):
    keys = {"params": {"learner": {"grid": ["quits", "finishes"]}}, "stop": {"steps": 100}}
    spec = script(tmp_path, QUITS, "{learner}", "{steps}", checks={"reward": 110}, **keys)
    done = sweep(spec)
    columns = ["learner", "ended_early"]
    assert done.configs[columns].to_numpy().tolist() == [["finishes", False], ["quits", True]]
    assert [each.outcome for each in packtune.check(done)] == ["pass", "fail"]
    assert "ended early" in report(done)
    for_a_search = config_fitness(done.internal.spec, done.runs)
    assert [for_a_search[each] for each in done.configs["config_id"]] == [100, None]
    alone = packtune.run(
        spec, tmp_path / "alone", overrides=["learner=quits", "checks.objective=1"]
    )
    for verdict in packtune.check(alone)[1:3]:
        assert (verdict.outcome, "far short of its budget" in verdict.detail) == ("fail", True)


@pytest.mark.parametrize("command", [["python", "train.py"], ["sh", "run.sh"]])
def test_a_change_to_a_module_that_the_script_imports_is_noticed(tmp_path, command):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "rewards.py").write_text("SCALE = 1")
    (tmp_path / "run.sh").write_text('python "$(dirname "$0")/train.py"')
    body = "open('made.py', 'w'); sys.path.append('.'); import made; from lib.rewards import SCALE"
    script(tmp_path, body + "; say(1, score=SCALE)")
    spec = write_spec(tmp_path, {"script": {"command": command, "score": "score"}})
    assert only_run(spec)["code"].keys() - {"run.sh"} >= {"train.py", "lib/rewards.py"}
    assert len(sweep(spec).runs) == 1
    (tmp_path / "lib" / "rewards.py").write_text("SCALE = 100")
    with pytest.raises(packtune.BadInput, match=r"lib/rewards\.py has changed"):
        sweep(spec, "seeds=2")


FROM_THE_ROOT = """
x, base = int(sys.argv[1]), json.load(open("configs/base.json"))["score"]
assert open("data/big.txt").read() == "old" * 100 and not list(pathlib.Path().rglob("*tfevents*"))
open("results.txt", "w").write(str(x))
open("data/big.txt", "a").write(str(x))
os.makedirs("many/new")
open("many/new/model", "w").write(str(x))
(pathlib.Path(__file__).parent / "beside.txt").write_text(str(x))
say(1, score=base + x)
"""


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file() or each.is_symlink())
    return {str(each.relative_to(folder)): each.read_text() for each in files}


@pytest.mark.parametrize(
    ("home", "keys"),
    [
        ("repo", {"command": "python -m pkg.train {x}"}),
        ("sweeps", {"command": "python pkg/train.py {x}", "cwd": "../repo"}),
    ],
)
def test_runs_work_in_the_repository_and_their_outputs_stay_apart(
    tmp_path, monkeypatch, home, keys
):
    monkeypatch.setattr(mirror, "MOST_ENTRIES", 30)
    monkeypatch.setattr(mirror, "MOST_BYTES", 250)
    files = {"configs/base.json": '{"score": 100}', "results.txt": "old", "runs/a.tfevents": ""}
    files |= {"data/big.txt": "old" * 100, "pkg/train.py": PRELUDE + FROM_THE_ROOT}
    for name, text in (files | {f"many/{n}": "" for n in range(20)}).items():
        (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "repo" / name).write_text(text)
    (tmp_path / home).mkdir(exist_ok=True)
    keys = {"script": keys | {"score": "score"}, "params": {"x": {"grid": [1, 2]}}}
    spec, before = write_spec(tmp_path / home, keys), contents(tmp_path / "repo")
    done = packtune.run(spec, tmp_path / "out")
    assert done.configs["score"].tolist() == [102, 101], done.runs["error"][0]
    assert contents(tmp_path / "repo") == before
    for run_id, x in done.runs[["run_id", "x"]].to_numpy():
        outputs = dict.fromkeys(["results.txt", "many/new/model", "pkg/beside.txt"], str(x))
        outputs["data/big.txt"] = "old" * 100 + str(x)
        assert contents(tmp_path / "out" / "work" / f"{run_id}-0" / "files") == outputs
    (tmp_path / "repo" / "pkg" / "train.py").write_text("")
    with pytest.raises(packtune.BadInput, match=r"pkg/train\.py has changed"):
        packtune.run(spec, tmp_path / "out", overrides=["seeds=2"])


def test_a_working_folder_that_is_a_link_or_is_entered_later_is_not_written_to(tmp_path):
    (tmp_path / "repo" / ".cache").mkdir(parents=True)
    (tmp_path / "sweeps").mkdir()
    (tmp_path / "sweeps" / "code").symlink_to(tmp_path / "repo")
    body = "os.system('touch a'); os.chdir('.cache'); os.system('touch b'); say(1, score=1)"
    assert only_run(script(tmp_path / "sweeps", body), "script.cwd=code")["score"] == 1
    assert contents(work_file(tmp_path / "sweeps", "files")) == {"code/a": "", "code/.cache/b": ""}
    assert contents(tmp_path / "repo") == {}


def test_a_printed_config_does_not_hurry_the_first_score(tmp_path):
    body = "for _ in range(12): print({'lr': 0.1}); time.sleep(0.1)\nsay(1, score=1)"
    assert only_run(script(tmp_path, body, recovery={"stall_seconds": 1}))["score"] == 1


def test_a_mirror_that_a_kill_left_gives_way_to_the_repository_as_it_is_now(tmp_path):
    source, folder = tmp_path / "repo", tmp_path / "files"
    for each in (source / "out" / "work", folder):
        each.mkdir(parents=True)
    for name in ("code", "checkpoint", "out/work/other"):
        (source / name).write_text("old")
    mirror.Mirror(source, folder, tmp_path / "journal").fill(source / "out")
    (folder / "checkpoint").write_text("the run's")
    (source / "code").write_text("mended")
    mirror.Mirror(source, folder, tmp_path / "journal").fill(source / "out")
    assert contents(folder) == {"code": "mended", "checkpoint": "the run's"}


def test_a_file_that_is_missed_beside_the_spec_gets_the_key_that_shows_it(tmp_path):
    (tmp_path / "base.json").touch()
    spec = script(tmp_path, "open('base.json')")
    assert only_run(spec)["error"].endswith("set script.cwd to '.'")
    with pytest.raises(packtune.BadInput, match=r"script\.cwd: there is no folder"):
        packtune.expand(spec, overrides=["script.cwd=nowhere"])


@pytest.mark.parametrize(
    ("command", "title"),
    [
        ("python -u -m pkg.train --lr 1", "python -m pkg.train"),
        ("env A=1 uv run train.py other.py", "uv train.py"),
        ("./train --token=abc", "./train"),
    ],
)
def test_a_report_names_a_script_by_its_file_or_module(command, title):
    assert load_spec({"script": {"command": command, "score": "s"}}).script.title == title


PARSERS = {
    "argparse": """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--hidden", type=int, nargs="+")
    parser.add_argument("--anneal", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    """,
    "tyro": """
    import dataclasses, tyro
    @dataclasses.dataclass
    class Args:
        hidden: tuple[int, ...] = ()
        anneal: bool = True
    args = tyro.cli(Args)
    """,
}


@pytest.mark.parametrize("parser", PARSERS)
def test_a_list_and_a_flag_that_is_on_by_default_reach_a_parser(tmp_path, parser):
    body = PARSERS[parser] + "say(1, score=sum(args.hidden) + args.anneal)"
    params = {"hidden": {"value": [64, 32]}, "anneal": {"grid": [True, False]}}
    spec = script(tmp_path, body, "--hidden", "{hidden*}", "--no-anneal{anneal!}", params=params)
    assert sweep(spec).configs[["anneal", "score"]].to_numpy().tolist() == [[True, 97], [False, 96]]


def test_a_hydra_script_gets_its_config_file_a_null_and_a_mapping(tmp_path):
    (tmp_path / "base.yaml").write_text("clip: 0.2\nnet: {sizes: [1], act: tanh}")
    body = """
    import hydra, logging, omegaconf
    @hydra.main(version_base=None, config_path=".")
    def main(config):
        open("../../../seen", "w").write(json.dumps(omegaconf.OmegaConf.to_container(config)))
        logging.info({"steps": 1, "score": 1})
    main()
    """
    arguments = "--config-name=base.yaml", "clip={clip}", "+top={clip}", "net={net}"
    params = {"clip": None, "net": {"value": {"sizes": [64, None], "act": "a,b"}}}
    run = only_run(script(tmp_path, body, *arguments, "hydra.job.chdir=True", params=params))
    assert run["score"] == 1, run["error"]
    seen = json.loads(work_file(tmp_path, "files/seen").read_text())
    assert seen == {"clip": None, "top": None, "net": params["net"]["value"]}


PRINTS_SECRETS = """
sys.stdout.write(token[:5]); time.sleep(0.05); print(token[5:])
print(sys.argv, file=sys.stderr)
assert token == "from-the-env-'é" and typed == "typed-0123456789"
exit("x" * 290 + token + typed)
"""


@pytest.mark.parametrize("kind", ["script", "function"])
def test_a_trainer_gets_its_secrets_and_the_folder_does_not(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("MY_TOKEN", "from-the-env-'é")
    params = {"t": {"from_env": "MY_TOKEN"}, "api_key": "typed-0123456789"}
    if kind == "script":
        body = "token, typed = json.load(open(sys.argv[1])).values()" + PRINTS_SECRETS
        spec = script(tmp_path, body, "{params_file}", "{settings_file}", "{t}", params=params)
    else:
        spec = function(tmp_path, "token, typed = params.values()" + PRINTS_SECRETS, params=params)
    assert "xxx***" in only_run(spec)["error"]
    assert files_with(tmp_path / "out", "from-the", "typed-0123") == []


def test_what_a_trainer_pickles_loads_wherever_its_file_can_be_imported(tmp_path):
    spec = function(
        tmp_path, "import pickle; pickle.dump(say, open('model', 'wb')); run.report(1, 1)"
    )
    only_run(spec)
    program = f"import pickle; pickle.load(open('{work_file(tmp_path, 'files/model')}', 'rb'))(1)"
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b'{"steps": 1}\n'
    )


LEARNS_IN_A_LOOP = """
from stable_baselines3 import PPO
from stable_baselines3.common.logger import configure
from torch.utils.tensorboard import SummaryWriter
import torch
model = PPO("MlpPolicy", "CartPole-v1", n_steps=256, n_epochs=1, seed=1, tensorboard_log="logs")
if sys.argv[1] == "one_log":
    model.set_logger(configure("logs", ["tensorboard"]))
for _ in range(3):
    model.learn(512)
with SummaryWriter("logs") as writer:
    writer.add_hparams({"lr": 0.1}, {"rollout/ep_rew_mean": 1000})
torch.save({}, "model.pt")
"""


@pytest.mark.long
def test_stable_baselines3_may_learn_in_a_loop_add_hparams_and_save(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "MOST_BYTES", 0)
    (tmp_path / "model.pt").write_text("the user's")
    keys = {"score": "rollout/ep_rew_mean", "params": {"logs": {"grid": ["folders", "one_log"]}}}
    done = sweep(script(tmp_path, LEARNS_IN_A_LOOP, "{logs}", **keys), "script.cwd=.")
    assert done.history["steps"].tolist() == list(range(256, 1537, 256)) * 2
    assert done.runs["score"][0] == done.runs["score"][1] < 100
    assert (tmp_path / "model.pt").read_text() == "the user's"
