"""`packtune tune`: the spec that it writes, its refusals, and what it finds."""

import itertools
import json
import subprocess
import time
from pathlib import Path
from unittest import mock

import gymnasium as gym
import pytest

import packtune
from packtune.cli.tuning import command, sizing
from packtune.cli.tuning.tuned_spec import tuned_spec
from packtune.errors import BadInput
from packtune.hyperparameters.env_facts import EnvTiming
from packtune.resources import run_time
from packtune.resources.machines.nodes import this_machine
from packtune.resources.machines.speed import Slowness
from packtune.sweeps.preparation import wall_clock
from packtune.sweeps.preparation.preparing import prepare
from tests import helpers

HARD = helpers.ROOT / "tests" / "hard_envs.py"


@pytest.fixture
def steady(monkeypatch):
    """The reference machine, on which a step of any env takes 50 microseconds."""
    timing = EnvTiming(50e-6, 50e-6, 200)
    monkeypatch.setattr("packtune.envs.kinds.base.timing_from_play", lambda *_: timing)
    monkeypatch.setattr(sizing, "_LONGEST_TIMING", 0.01)
    for module in (run_time, wall_clock):
        monkeypatch.setattr(module, "slowness_here", Slowness)


def written(seconds, env="Pendulum-v1", overrides=(), cpus=2, algorithm="PPO", **head):
    head = {"env": env, "algorithm": algorithm} | head
    return tuned_spec(head, seconds, overrides, [this_machine(cpus)])


def test_more_time_gives_longer_runs_more_of_them_and_more_held_out_seeds(steady):
    minute, ten, hour = (written(seconds).sizes for seconds in (60, 600, 3600))
    assert 50_000 < minute.steps < ten.steps < hour.steps
    assert 14 <= minute.runs < ten.runs < hour.runs
    assert (minute.finalists, minute.doubt) == (1, None)
    assert hour.finalists == 3
    assert hour.confirm_seeds > 4
    assert 0.7 < ten.runs * ten.steps * 50e-6 / (2 * 600) < 1


def test_a_large_task_in_little_time_gets_fewer_and_longer_runs(steady):
    small, large = (written(120, env).sizes for env in ("Pendulum-v1", "LunarLander-v3"))
    assert large.steps > 1.5 * small.steps
    assert (large.runs, large.confirm_seeds) == (14, 3)
    assert small.runs > 18


def test_a_slow_moment_of_the_machine_does_not_shorten_the_runs(steady, monkeypatch):
    usual, seconds = written(60).sizes, itertools.chain([1e-4] * 3, itertools.repeat(50e-6))
    monkeypatch.setattr(sizing, "_LONGEST_TIMING", 0.5)
    monkeypatch.setattr(
        "packtune.envs.kinds.base.timing_from_play", lambda *_: EnvTiming(*[next(seconds)] * 2)
    )
    assert written(60).sizes == usual


def test_more_cores_get_larger_rounds(steady):
    tuned = written(120, cpus=32)
    assert tuned.data["search"]["batch"] == 32
    assert tuned.sizes.runs >= 4 * 32


def test_too_short_a_time_is_refused_and_a_doubtful_one_is_announced(steady, tmp_path):
    with pytest.raises(BadInput, match=r"too short to learn anything(.|\n)*give it --seconds \d+"):
        packtune.tune("Pendulum-v1", seconds=5, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert "many tasks are not learnt" in written(25).sizes.doubt


@pytest.mark.parametrize("algorithm", ["PPO", "DQN", "SAC", "TD3"])
def test_the_written_spec_is_valid_and_has_its_ranges_in_full(steady, tmp_path, algorithm):
    env = "CartPole-v1" if algorithm == "DQN" else "Pendulum-v1"
    (file := tmp_path / "spec.yaml").write_text(written(90, env, algorithm=algorithm).as_yaml())
    spec = prepare(file).spec
    assert (spec.search.method, spec.search.seconds, spec.search.space) == ("auto", 90, None)
    assert "gamma" in spec.searched
    assert spec.checks.confirm_seeds >= 3


def test_what_the_user_sets_stays(steady, tmp_path):
    overrides = ["gamma=0.9", "stop.steps=12000", "checks.confirm_seeds=6", "env_config.g=9.0"]
    tuned = written(60, overrides=overrides, wrappers=["gymnasium.wrappers:ClipAction"])
    (file := tmp_path / "spec.yaml").write_text(tuned.as_yaml())
    spec = prepare(file).spec
    assert (spec.params["gamma"].values, spec.stop.steps) == ([0.9], 12_000)
    assert (spec.checks.confirm_seeds, spec.env_config, len(spec.wrappers)) == (6, {"g": 9}, 1)
    assert spec.params["train_batch_size"].values == [512, 2048]


def test_the_users_checks_and_budgets_count_in_the_sizes(steady):
    usual = written(300).sizes
    assert written(300, overrides=["checks.reruns=1"]).sizes.steps < usual.steps
    assert written(300, overrides=["checks.confirm_seeds=40"]).sizes.runs > 80 > usual.runs
    assert written(1e5, overrides=["stop.steps=1e7"]).sizes.steps == 10**7
    for overrides in (
        ["search.steps=5e6", "checks=null"],
        ["exclude=[{num_epochs: 10}]"],
        ["PPO.lr=1e-3"],
    ):
        assert written(300, overrides=overrides).sizes.steps == usual.steps


def test_an_evaluation_is_no_longer_than_its_run(steady):
    data = written(60).data
    assert 20 * data["final_evaluation"]["max_steps"] <= data["stop"]["steps"]


@pytest.mark.slow
def test_a_replay_buffer_of_frames_is_made_to_fit():
    tuned = written(86_400, "ALE/Pong-v5", algorithm="DQN")
    assert tuned.data["params"]["replay_capacity"] == 50_000


def test_a_spec_that_was_edited_before_anything_trained_is_kept(steady, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "run_sweep", mock.Mock(side_effect=KeyboardInterrupt))
    for env in ("Acrobot-v1", "Pendulum-v1"):
        with pytest.raises(KeyboardInterrupt):
            packtune.tune(env, seconds=60, out=tmp_path)
    edited = "# mine\n" + (tmp_path / "spec.yaml").read_text()
    (tmp_path / "spec.yaml").write_text(edited)
    with pytest.raises(BadInput, match="give that to packtune run"):
        packtune.tune("Pendulum-v1", seconds=60, out=tmp_path)
    assert "Pendulum" in edited == (tmp_path / "spec.yaml").read_text()
    with pytest.raises(BadInput, match="give out"):
        packtune.tune(lambda: gym.make("Pendulum-v1"), seconds=60)


def test_the_spec_finds_the_users_files_from_the_sweep_folder(steady, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my envs.py").write_text(HARD.read_text())
    (folder := tmp_path / "results" / "Wait").mkdir(parents=True)
    text = written(60, "my envs.py:Patience").moved_to(folder).as_yaml()
    (folder / "spec.yaml").write_text(text)
    assert prepare(folder / "spec.yaml").spec.env == "../../my envs.py:Patience"
    assert command.default_folder("my envs.py:Patience", "dqn") == "results/Patience-DQN"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"seconds": 0}, "--seconds: expected a number above 0"),
        ({"seconds": float("nan")}, "--seconds: expected a number above 0"),
        ({"algorithm": "APPO"}, "--algorithm: "),
        ({"algorithm": "DQN"}, "DQN needs an env with Discrete actions"),
        ({"overrides": ["search.method=random"]}, "--set: search.method: tune decides that"),
        ({"overrides": ["gama=0.9"]}, "did you mean 'gamma'"),
        ({"overrides": ["lr={loguniform: [1, 0.1]}"]}, "the low end comes first"),
        ({"overrides": ["env_config.api_key=sesame-12345"]}, "from_env"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, keywords, message):
    with pytest.raises(BadInput, match=message):
        packtune.tune("Pendulum-v1", **{"seconds": 60, "out": tmp_path / "out"} | keywords)
    assert not (tmp_path / "out").exists()


def test_a_users_own_spec_and_another_sweep_are_left_alone(tmp_path):
    (tmp_path / "spec.yaml").write_text("env: mine")
    helpers.train(helpers.tiny(), tmp_path / "sweep")
    (tmp_path / "mine" / "best").mkdir(parents=True)
    (tmp_path / "mine" / "best" / "policy.safetensors").touch()
    for out in (tmp_path, tmp_path / "sweep", tmp_path / "mine"):
        with pytest.raises(BadInput, match="that tune did not write; choose another --out"):
            packtune.tune("Pendulum-v1", seconds=60, out=out)
    assert (tmp_path / "spec.yaml").read_text() == "env: mine"


SMALL = ["stop.steps=4096", "search.samples=5", "checks={confirm_seeds: 3, finalists: 1}"]


@pytest.mark.ray
def test_it_trains_confirms_and_exports_and_the_same_call_trains_no_more(tmp_path):
    arguments = {"out": tmp_path, "overrides": SMALL}
    sweep = packtune.tune("CartPole-v1", seconds=100, **arguments)
    assert len(sweep.configs) == 5
    assert sweep.best["confirmed_seeds"] == 3
    assert sweep.gain.value >= 0
    env = gym.make("CartPole-v1")
    assert packtune.load_policy(tmp_path / "best", env)(env.reset(seed=0)[0]) in (0, 1)
    assert packtune.expand(tmp_path / "best" / "spec.yaml")["lr"].item() == sweep.best["lr"]

    again = packtune.tune("CartPole-v1", seconds=200, **arguments)
    assert again.spec["search"]["seconds"] == 200
    assert again.runs["started"].equals(sweep.runs["started"])
    with pytest.raises(BadInput, match="tuned with other arguments"):
        packtune.tune("Acrobot-v1", seconds=200, **arguments)


@pytest.mark.long
@pytest.mark.ray
def test_its_folder_goes_on_as_any_sweep(tmp_path):
    packtune.tune("CartPole-v1", seconds=300, out=tmp_path, overrides=SMALL)
    more = packtune.run(tmp_path / "spec.yaml", tmp_path, overrides=["search.samples=7"])
    assert len(more.configs) == 7
    longer = packtune.extend(tmp_path, top=1, steps=8192)
    assert longer.best["extended_to"] == 8192
    assert all(verdict.passed for verdict in packtune.check(longer))


@pytest.mark.own_ray
@pytest.mark.very_long
def test_a_search_is_the_same_on_one_core_and_on_two_after_a_kill(tmp_path):
    spec = {"env": "CartPole-v1", "stop": {"steps": 12_000}, "loggers": []}
    spec |= {"search": {"space": "builtin", "samples": 22}, "checks": {"confirm_seeds": 3}}
    (file := tmp_path / "spec.json").write_text(json.dumps(spec))
    assert not helpers.packtune("run", file, "--out", tmp_path / "one", "--cpus", 1).returncode
    command = ["run", file, "--out", tmp_path / "two", "--cpus", "2"]
    with subprocess.Popen([*helpers.PACKTUNE, *command]) as driver:
        while driver.poll() is None and not (tmp_path / "two/search/round-00003.json").exists():
            time.sleep(0.05)
        driver.kill()
    assert driver.returncode
    assert not helpers.packtune(*command).returncode
    one, two = (packtune.load(tmp_path / name) for name in ("one", "two"))
    assert helpers.fingerprints(one) == helpers.fingerprints(two)
    assert one.configs.equals(two.configs)


@pytest.mark.long
@pytest.mark.ray
def test_a_script_is_searched_and_its_duds_are_pruned(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import json, math, random, sys\n"
        "lr, random = float(sys.argv[1]), random.Random(repr(sys.argv[1:]))\n"
        "end = 1 if random.random() < 0.3 else 10 - abs(math.log10(lr / 0.01))\n"
        "for step in range(1, 9):\n"
        "    print(json.dumps({'steps': 100 * step, 'value': end * step / 8}), flush=True)\n"
    )
    spec = {"script": {"command": ["python", str(script), "{lr}", "{seed}"], "score": "value"}}
    spec |= {"params": {"lr": {"loguniform": [1e-6, 1]}}, "search": {"samples": 24}}
    sweep = packtune.run(spec | {"stop": {"steps": 800, "window": 1}}, tmp_path / "out")
    pruned = sweep.runs[sweep.runs["status"] == "pruned"]
    assert 0 < len(pruned) == (pruned["steps"] < 800).sum()
    assert sweep.best["score"] > 8
    assert all(verdict.passed for verdict in packtune.check(sweep))


@pytest.mark.own_ray
@pytest.mark.very_long
def test_the_same_actors_train_stacks_of_every_size(tmp_path):
    """With these buffers, one run needs a step of memory less than two."""
    spec = {"env": "InvertedPendulum-v5", "algorithm": "SAC", "stop": {"steps": 2000}}
    spec["search"] = {"space": "builtin", "samples": 16}
    (file := tmp_path / "spec.json").write_text(json.dumps(spec))
    assert helpers.packtune("run", file, "--out", tmp_path / "out", "--cpus", 2).returncode == 0
    runs = packtune.load(tmp_path / "out").runs
    assert {1, 2} <= set(runs.groupby("trial_id").size())
    assert runs["process"].nunique() == 2


@pytest.mark.own_ray
@pytest.mark.parametrize(("env", "steps"), [("Patience", 200_000), ("Precision", 50_000)])
@pytest.mark.very_long
def test_it_finds_what_the_preset_lacks(tmp_path, env, steps):
    fixed = ["--set", f"stop.steps={steps}", "--set", "search.samples=14", "--seconds", 600]
    fixed += ["--set", "checks={confirm_seeds: 5, finalists: 1}"]
    result = helpers.packtune("tune", f"{HARD}:{env}", "--out", tmp_path, *fixed)
    assert result.returncode == 0, result.stderr
    assert "The gain over the untuned preset" in result.stdout
    sweep = packtune.load(tmp_path)
    assert sweep.gain.value > 0
    assert sweep.best["gamma"] > 0.997 if env == "Patience" else sweep.best["lr"] < 2e-3
