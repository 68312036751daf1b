"""Whole sweeps through Tune."""

import json

import gymnasium as gym
import pytest

import analysis
import sweeps
from packtune.cli.frontend import TERMINAL
from packtune.cluster.connection import RayOptions
from packtune.resources import device_split
from packtune.resources.machines.nodes import Node
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.verification import verify_sweep
from packtune.sweeps.scheduling import dispatch
from tests.helpers import EXAMPLES, fingerprints, probe, render, tiny, train

ONE_AT_A_TIME = {"num_gpus": 1}


def run(spec, out, **options):
    return sweeps.run(spec, out, simulate_gpus=1, **options)


def outcomes(sweep):
    return {verdict.check: verdict.outcome for verdict in analysis.check(sweep)}


@pytest.mark.usefixtures("trials_in_this_process")
def test_a_sweep_only_ever_trains_what_is_missing(tmp_path):
    params = {"lr": {"grid": [1e-3]}, "minibatch_size": {"grid": [64, 999]}}
    spec, out = tiny(params), tmp_path / "out"
    first = run(spec, out)
    assert dict(first.runs["status"].value_counts()) == {"finished": 1, "skipped": 1}
    assert "999 is above train_batch_size" in first.runs["error"].dropna().item()
    assert first.runs["simulated"].all()
    assert outcomes(first) == {"runs": "pass"}
    manifest = json.loads((out / "sweep.json").read_text())
    assert (manifest["format"], manifest["spec"]["stop"]["window"]) == (5, None)
    assert manifest["launches"][0]["versions"]["ray"].startswith("2.61")

    assert run(spec, out).runs.equals(first.runs)

    more = ["seeds=2", "lr={grid: [1e-3, 1e-2]}"]
    wider = run(spec, out, overrides=more).runs
    assert (wider["status"] == "finished").sum() == 4
    assert set(first.runs["trial_id"].dropna()) < set(wider["trial_id"].dropna())

    more.append("stop.iterations=5")
    longer = run(spec, out, overrides=more)
    assert set(longer.runs["resumed"].dropna()) == {"exactly"}
    at_once = train(spec, tmp_path / "once", [*more, "minibatch_size=64"])
    assert fingerprints(at_once).items() <= fingerprints(longer).items()

    for change, shown in [
        ("gamma=0.5", "params.gamma: was not set, now 0.5"),
        ("seeds=1", r"seeds: was \[1, 2\], now \[1\]"),
        ("stop.iterations=4", "stop.iterations: was 5, now 4"),
        ("stop.window=5", "stop.window: was not set, now 5"),
    ]:
        with pytest.raises(sweeps.BadInput, match=shown):
            run(spec, out, overrides=[*more, change])
    assert analysis.load(out).runs.equals(longer.runs)


def test_extending_a_schedule_is_refused_with_the_remedy(tmp_path):
    spec = tiny({"lr_schedule": "linear"}, stop={"steps": 200})
    train(spec, tmp_path)
    with pytest.raises(sweeps.BadInput, match="set schedule_steps: 200"):
        run(spec, tmp_path, overrides=["stop.steps=400"])


@pytest.mark.long
def test_one_actor_serves_both_engines_and_reruns_get_another(tmp_path):
    gym.register("Registered-v0", lambda: gym.make("CartPole-v1"))
    params = ONE_AT_A_TIME | {"rollout_fragment_length": {"grid": [None, 32]}}
    spec = tiny(
        params, env="Registered-v0", seeds=2, checks={"reruns": 1}, packing={"max_stack": 1}
    )
    sweep = run(spec, tmp_path)
    assert sweep.runs.groupby("engine")["trial_id"].nunique().to_dict() == {"fused": 4, "rllib": 4}
    assert sweep.runs.groupby("rerun")["process"].nunique().tolist() == [1, 1]
    assert sweep.runs["process"].nunique() == 2
    assert analysis.check(sweep)[1].detail.startswith("4 of 4 reruns match")


@pytest.mark.long
def test_an_unseeded_env_fails_the_check_and_verify(tmp_path):
    sweep = run(tiny(env=probe("Unseeded"), checks={"reruns": 1}), tmp_path)
    for verdict in (analysis.check(sweep)[1], verify_sweep(tmp_path, RayOptions(), TERMINAL)):
        assert verdict.outcome == "fail"
        assert "first differ at iteration 1, in episode returns" in verdict.detail


@pytest.mark.parametrize("reruns", [0, 1])
@pytest.mark.long
def test_the_deterministic_example_passes_with_gpu_shares(tmp_path, reruns):
    overrides = ["num_gpus=0.5", "num_gpus_per_env_runner=0.25", f"checks.reruns={reruns}"]
    sweep = run(EXAMPLES / "deterministic" / "sweep.yaml", tmp_path, overrides=overrides)
    assert list(outcomes(sweep).values()) == ["pass"] * (1 + reruns)
    assert list(sweep.history["steps"] // 100) == [1, 2] * (1 + reruns)
    assert [actor["gpu_ids"] for actor in sweep.runs["actors"][0]] == [[0], [0]]


@pytest.mark.long
def test_a_killed_worker_is_retried_to_the_same_bits(tmp_path):
    (armed := tmp_path / "armed").touch()
    config = {"fault": "dies_once", "while_exists": str(armed)}
    spec = tiny(ONE_AT_A_TIME, env=probe("Faulty"), env_config=config, seeds=2)
    sweep = run(spec, tmp_path / "out", overrides=["recovery.checkpoint_seconds=0"])
    assert set(sweep.runs["notes"]) == {("retried after its worker died",)}
    assert set(sweep.runs["resumed"]) == {"exactly"}
    assert fingerprints(sweep) == fingerprints(train(spec, tmp_path / "calm"))


@pytest.mark.parametrize(("fault", "error"), [("dies", "died"), ("hangs_deaf", "did not answer")])
@pytest.mark.long
def test_a_run_that_takes_its_process_down_fails_alone_and_can_be_retried(tmp_path, fault, error):
    (armed := tmp_path / "armed").touch()
    config = {"fault": fault, "while_exists": str(armed)}
    recovery = {"stall_seconds": 1, "retries": 1}
    spec = tiny(ONE_AT_A_TIME, env=probe("Faulty"), env_config=config, seeds=2, recovery=recovery)
    sweep = run(spec, tmp_path / "out")
    assert list(sweep.runs["status"]) == ["finished", "failed"]
    assert error in sweep.runs["error"][1]
    assert outcomes(sweep) == {"runs": "fail"}
    armed.unlink()
    assert run(spec, tmp_path / "out").runs.equals(sweep.runs)
    if fault == "dies":
        assert outcomes(run(spec, tmp_path / "out", retry_failed=True)) == {"runs": "pass"}


@pytest.mark.long
def test_a_stack_that_runs_out_of_memory_is_retried_in_halves(tmp_path):
    sweep = run(tiny(ONE_AT_A_TIME, env=probe("Greedy"), env_config={"most": 8}, seeds=4), tmp_path)
    assert list(sweep.runs["stack_size"]) == [2] * 4
    assert b"4 runs: ran out of memory in a stack of 4; retried in halves" in render(sweep, "table")


@pytest.fixture
def measures(monkeypatch, tmp_path):
    """`auto` has time to measure, and remembers nothing."""
    monkeypatch.setattr(device_split, "MEASURING_PART", 100)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.long
def test_auto_measures_the_cpus_too_and_trains_on_both(tmp_path, monkeypatch, measures):
    """The logical card counts as real, and the choice is made up."""
    monkeypatch.setattr(device_split, "has_real_gpus", lambda nodes: True)
    monkeypatch.setattr(
        device_split.DeviceSplitter,
        "_choose",
        lambda *_: device_split.DeviceSplit(frozenset({2}), 60),
    )
    sweep = run(tiny({"num_gpus": "auto"}, seeds=2, checks={"reruns": 1}), tmp_path / "out")
    assert outcomes(sweep) == {"runs": "pass", "reruns": "pass"}
    assert list(sweep.runs["gpu_ids"].map(len)) == list(2 - sweep.runs["seed"])
    (launch,) = json.loads((tmp_path / "out" / "sweep.json").read_text())["launches"]
    assert list(launch["devices"].values()) == [{"gpu": [1], "cpu": [2]}]
    assert [cost["steps"] > 100 for cost in launch["measured"].values()] == [True, True]


@pytest.mark.long
def test_auto_measures_each_shape_and_the_gpu_env_trains_on_the_fused_engine(tmp_path, measures):
    spec = tiny({"num_gpus": "auto"}, env="packtune/GpuCartPole-v0", seeds=2)
    runs = run(spec, out := tmp_path / "out").runs
    assert list(runs["status"]) == ["finished"] * 2
    assert (runs["gpu_share"] >= 0.5).all()
    assert (runs["gpu_seconds"] > 0).all()
    (cost,) = json.loads((out / "sweep.json").read_text())["launches"][0]["measured"].values()
    assert cost["seconds"] + cost["seconds_per_run"] > 0


@pytest.mark.long
def test_an_idle_core_takes_over_half_of_a_stack(tmp_path, monkeypatch):
    """Two trials of two runs, of which one is slow."""
    monkeypatch.setattr(dispatch, "_DIVIDE_SECONDS", 0.5)
    spec = tiny(env=probe("Lopsided"), seeds=4, packing={"max_trials": 2}, stop={"iterations": 70})
    slow = [
        run.seed
        for run in prepare(spec | {"env": "CartPole-v1"}).plan([Node("n", 2, 0)])[1].trials[0].runs
    ]
    runs = run(spec | {"env_config": {"slow_seeds": slow}}, tmp_path / "out").runs.set_index("seed")
    assert list(runs.loc[slow, "stack_size"]) == [1, 1]
    assert set(runs.loc[slow, "resumed"]) == {"exactly"}
    assert runs["process"].nunique() == 2, "the halves took the actors that were there"
    undivided = train(spec | {"env_config": {"slow_seeds": []}}, tmp_path / "whole").runs
    assert list(runs["fingerprint"]) == list(undivided["fingerprint"])


def test_cpus_cannot_size_a_ray_that_already_runs(tmp_path):
    with pytest.raises(sweeps.BadInput, match="already runs one"):
        run(tiny(), tmp_path, cpus=2)
