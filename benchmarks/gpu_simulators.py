"""The parts of gpu_check.py on batched simulators, and on the share that JAX and torch have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
from gpu_bench import BRIEF, HERE, STAND_IN, Bench, notes
from gpu_graphs import OFF_POLICY

HOARDER = f"{HERE / 'gpu_jax_env.py'}:JaxHoarder"


def _learns_and_resumes(bench: Bench, params: dict, target: float | None, **keys) -> pd.DataFrame:
    """A sweep that stops once on the way must equal its reruns, which do not."""
    keys = {"seeds": 2, "packing": {"max_trials": 1}} | keys
    checks = {"reruns": 1} | ({"reward": {"target": target, "configs": "all"}} if target else {})
    bench.sweep("resumed", params, **keys | {"stop": {"iterations": 2}})
    runs = bench.sweep("resumed", params, checks=checks, **keys)
    assert set(runs["resumed"][runs["rerun"] == 0]) == {"exactly"}, notes(runs)
    assert (runs.groupby("seed")["fingerprint"].nunique() == 1).all()
    return runs


def _facts(runs: pd.DataFrame) -> dict:
    means = runs[["score", "steps_per_second"]].mean().round(1).to_dict()
    return means | {"compiled": runs["compiled"][0], "notes": notes(runs)}


def a_jax_env_learns_and_resumes(
    bench: Bench, env: str, algorithm: str, params: dict, steps: int, target: float | None
) -> dict:
    bench.require(env.partition("/")[0])
    keys = {"env": env, "algorithm": algorithm, "stop": {"steps": steps}}
    runs = _learns_and_resumes(bench, params, target, **keys)
    assert notes(runs) == [], notes(runs)
    if bench.is_real:
        assert {actors[0]["jax"] for actors in runs["actors"]} == {"gpu"}
    return _facts(runs)


def torch_and_jax_keep_to_one_share(bench: Bench) -> dict:
    """The env takes more than JAX's half of an eighth, and less than its half of a quarter.

    With no share it must find no card, or it would take twice the card.
    """
    bench.require("jax")
    marker = None if bench.is_real else str(bench.scratch / "raised")
    keys = {"env": HOARDER, "env_config": {"part": 0.08, "marker": marker}}
    run = bench.sweep("greedy", BRIEF | {"num_gpus": 0.125}, **keys).iloc[0]
    assert run["gpu_share"] == 0.25, run["notes"]
    keys["env_config"]["part"] = 2
    bench.passing(bench.run("no share", bench.spec(BRIEF | {"num_gpus": 0}, **keys)))
    in_processes = bench.sweep("processes", BRIEF | {"num_env_processes": 2}, **keys)
    assert any("JAX computed on the CPU" in each for each in notes(in_processes)) == bench.is_real
    return {"peak_gpu_memory": run["peak_gpu_memory"], "notes": list(run["notes"])}


def a_tensor_simulator_learns_and_repeats(bench: Bench, algorithm: str) -> dict:
    """The stand-in has Isaac Lab's contract, and allows one simulator to a process.

    Random play scores about 5, and the best about 14.
    """
    is_ppo = algorithm == "PPO"
    keys = {"env": STAND_IN, "algorithm": algorithm, "seeds": 2, "checks": {"reruns": 1}}
    keys["env_config"] = {"once": True, "actions": "unbounded" if is_ppo else "bounded"}
    if is_ppo:
        keys |= {"stop": {"steps": 60_000}, "final_evaluation": {"episodes": 10}}
    runs = bench.sweep("simulator", ({} if is_ppo else OFF_POLICY) | {"num_gpus": 1}, **keys)
    assert [each.startswith("it shared a simulator") for each in notes(runs)] == [True], notes(runs)
    assert not is_ppo or runs["evaluation.score"].min() > 10, runs["evaluation.score"].tolist()
    return _facts(runs)


def a_librarys_task_trains(bench: Bench, package: str, env: str) -> dict:
    bench.require(package)
    params = {"num_gpus": 1, "num_envs_per_env_runner": 256}
    return _facts(bench.sweep("task", params, env=env))


def no_step_copies_to_the_host(bench: Bench, env: str, *packages: str) -> dict:
    """An iteration has a few copies of its own, for its statistics."""
    bench.require(*packages)
    steps = 128
    params = BRIEF | {"train_batch_size": 8 * steps, "minibatch_size": 8 * steps}
    with bench.trainer(params, env=env, seeds=2) as trainer:
        work = bench.host_work(trainer)
    assert work.downloads < steps / 4, work
    return {"downloads_an_iteration": work.downloads, "launches_a_step": work.launches / steps}


def jax_and_torch_wait_for_each_other(bench: Bench) -> None:
    """Each has streams of its own. Making the host wait around each step must change nothing."""
    bench.require("gymnax")
    import torch

    def waiting(step: Callable, *given: Any) -> Any:
        wait()
        result = step(*given)
        wait()
        return result

    wait, weights = torch.cuda.synchronize if bench.is_real else lambda: None, []
    params = {"cuda_graphs": False} | ({} if bench.is_real else BRIEF)
    for waits in (False, True):
        with bench.trainer(params, env="gymnax/CartPole-v1", seeds=8) as trainer:
            if waits:
                trainer.sampler.envs.step = partial(waiting, trainer.sampler.envs.step)
            for _ in range(5):
                trainer.iterate()
            weights.append(trainer.state["weights"].clone())
    assert torch.equal(*weights)


def vmas_learns_and_resumes_in_one_simulator(bench: Bench) -> dict:
    bench.require("vmas")
    learns = {"preset": "fast", "stop": {"steps": 100_000}}
    keys = {"env": "vmas/balance"} | (learns if bench.is_real else {})
    params = {"num_gpus": 1, "agents": "shared", "lr": 1e-3}
    runs = _learns_and_resumes(bench, params, 10 if bench.is_real else None, **keys)
    assert notes(runs) == [], notes(runs)
    return _facts(runs)


def vmas_repeats_where_a_step_draws(bench: Bench) -> dict:
    """Each run then has a simulator of its own, and its own state of CUDA's generator."""
    bench.require("vmas")
    params = {"num_gpus": 1, "num_envs_per_env_runner": 32, "train_batch_size": 1024}
    runs = _learns_and_resumes(bench, params, None, env="vmas/discovery", stop={"iterations": 5})
    assert [each.startswith("each run had a simulator") for each in notes(runs)] == [True]
    return _facts(runs)
