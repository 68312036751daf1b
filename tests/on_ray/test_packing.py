"""The partial-GPU example on one logical GPU."""

import threading
import time

import pytest
import ray

import sweeps
from packtune.cli import frontend
from packtune.sweeps.scheduling import dispatch
from tests.helpers import RECIPE_1, most_at_once, probe, tiny


def open_when(gate, ready):
    def watch():
        deadline = time.monotonic() + 150
        while not ready() and time.monotonic() < deadline:
            time.sleep(0.2)
        time.sleep(0.5)
        gate.touch()

    threading.Thread(target=watch, daemon=True).start()


@pytest.mark.parametrize(
    ("share", "runners", "at_once"),
    [RECIPE_1[0], *(pytest.param(*row, marks=pytest.mark.long) for row in RECIPE_1[1:])],
)
def test_the_published_number_of_trials_overlap_and_never_more(tmp_path, share, runners, at_once):
    """No trial can end before that many have started, and one more is always waiting."""
    gate, out = tmp_path / "gate", tmp_path / "out"
    params = {"num_gpus": share, "num_env_runners": runners, "num_gpus_per_env_runner": 0.1}
    spec = tiny(params, env=probe("Gated"), env_config={"gate": str(gate)}, seeds=at_once + 1)
    open_when(gate, lambda: len(list(out.glob("runs/*.json"))) >= at_once)
    overrides = ["packing.max_stack=1", "stop.iterations=1"]
    runs = sweeps.run(spec, out, overrides=overrides, simulate_gpus=1).runs
    assert list(runs["status"]) == ["finished"] * (at_once + 1)
    assert most_at_once(runs) == at_once
    for actors in runs["actors"]:
        assert [actor["gpu_ids"] for actor in actors] == [[0]] * (1 + runners)


@pytest.mark.long
def test_the_gpu_env_trains_in_a_runner_with_a_share(tmp_path):
    params = {"num_env_runners": 1, "num_gpus_per_env_runner": 0.1}
    run = sweeps.run(tiny(params, env="packtune/GpuCartPole-v0"), tmp_path, simulate_gpus=1).runs
    assert (run["status"].item(), run["steps"].item() >= 384) == ("finished", True)
    assert [actor["gpu_ids"] for actor in run["actors"].item()] == [[], [0]]


@pytest.mark.long
def test_a_trial_that_ray_cannot_place_says_what_it_waits_for(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dispatch, "_PENDING_SECONDS", 0.5)
    monkeypatch.setattr(frontend, "PLAIN_SECONDS", 0.3)
    someone_elses = ray.util.placement_group([{"GPU": 0.75}])
    assert someone_elses.wait(30)
    said, print_ = [], frontend.Console.print

    def listen(console, *lines, **options):
        said.extend(line.plain for line in lines if "waits for Ray" in line.plain)
        if said and "0.25 GPUs free" in said[-1]:
            ray.util.remove_placement_group(someone_elses)
        print_(console, *lines, **options)

    monkeypatch.setattr(frontend.Console, "print", listen)
    sweeps.run(tiny({"num_gpus": 0.5}), tmp_path, simulate_gpus=1)
    assert "needs 1 main = 1 CPUs and 0.5 main = 0.5 GPUs" in capsys.readouterr().err
