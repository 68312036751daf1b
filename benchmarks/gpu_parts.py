"""The parts of gpu_check.py. Each raises if it fails, and may return facts for the result."""

import json
import os
import threading
import time
from collections.abc import Callable
from functools import partial

import gpu_forms as forms
import gpu_graphs as graphs
import gpu_simulators as simulators
from gpu_bench import BRIEF, EXAMPLES, FAULTS, PROBES, STAND_IN, TORCH_ENV, Bench, notes, speeds

LEARNS = {"stop": {"steps": 100_000, "reward": 100}}
LEARNS["checks"] = {"reward": {"target": 100, "configs": "all"}, "reruns": 1}
# Learner's share, env runners with 0.1 each, and the published trials at once on one card.
PACKINGS = [(0.5, 0, 2), (0.3, 0, 3), (0.25, 0, 4), (0.2, 1, 3), (0.2, 2, 2), (0.4, 2, 1)]


def every_precision_learns_and_repeats(bench: Bench) -> dict:
    modes = ["fp32", "bf16-mixed", "fp16-mixed"] + ["tf32"] * bench.is_real
    runs = bench.sweep("modes", {"precision": {"grid": modes}}, seeds=3, **LEARNS)
    assert set(runs["learner_dtype"]) == {"float32", "bfloat16", "float16"}
    return {"compiled": dict(zip(runs["precision"], runs["compiled"], strict=True))}


def triton_agrees_with_torch(bench: Bench, env: str, params: dict) -> dict:
    """Each trial makes the comparison itself before it trains, and leaves a note if that fails."""
    modes = ["fp32", "bf16-mixed"] + ["tf32"] * bench.is_real
    runs = bench.on_triton("modes", params | {"precision": {"grid": modes}}, env=env)
    return {"steps_per_second": speeds(runs, "precision")}


def the_kernels_work_without_wgmma(bench: Bench) -> dict:
    """The form that a Hopper falls back on. Triton's own variable asks for it."""
    os.environ["DISABLE_MMA_V3"] = "1"
    keys = LEARNS | {"seeds": 2} if bench.is_real else {"stop": {"iterations": 1}}
    runs = bench.on_triton("second form", {"num_gpus": 1}, **keys)
    assert all(each["compiler"].endswith("without wgmma") for each in runs["replay"])
    return {"steps_per_second": runs["steps_per_second"].mean()}


def no_engine_fills_new_tensors(bench: Bench) -> None:
    for engine in ("fused", "rllib"):
        bench.sweep(engine, BRIEF, env=f"{FAULTS}:Unfilled", engine=engine)


def the_same_bits_alone_stacked_and_resumed(bench: Bench, env: str) -> None:
    """The stack is large enough to work an iteration ahead."""
    params = {"num_gpus": 1, "normalize_observations": True, "normalize_rewards": True}
    keys = {"env": env, "stop": {"iterations": 5 if bench.is_real else 2}}
    stacked = bench.on_triton("stacked", params, seeds=40 if bench.is_real else 2, **keys)
    bench.on_triton("alone", params, seeds=[2], env=env, stop={"iterations": 1})
    alone = bench.on_triton("alone", params, seeds=[2], **keys).iloc[0]
    assert alone["resumed"] == "exactly"
    assert alone["fingerprint"] == stacked["fingerprint"][stacked["seed"] == 2].item()


def a_padded_stack_resumes_exactly(bench: Bench) -> None:
    params, keys = {"compile": "eager", "num_gpus": 1}, {"seeds": 8, "env": "CartPole-v1"}
    bench.sweep("resumed", params, stop={"iterations": 1}, **keys)
    resumed, whole = (bench.sweep(name, params, **keys) for name in ("resumed", "whole"))
    assert list(resumed["fingerprint"]) == list(whole["fingerprint"])


def graphs_give_the_eager_results(bench: Bench, env: str, params: dict) -> dict:
    params = params | {"cuda_graphs": {"grid": [False, "auto"]}, "normalize_observations": True}
    keys = {"seeds": 2, "packing": {"max_trials": 2}, "stop": {"iterations": 5}}
    runs = bench.sweep("graphs", params, env=env, **keys)
    assert notes(runs) == [], notes(runs)
    assert (runs.groupby("seed")["fingerprint"].nunique() == 1).all()
    return {"steps_per_second": speeds(runs.astype({"cuda_graphs": str}), "cuda_graphs")}


def an_env_that_cannot_be_captured_runs_eagerly(bench: Bench) -> dict:
    said = notes(bench.sweep("branching", {}, env=f"{PROBES}:Branching"))
    assert [each.startswith("sampling ran without") for each in said] == [True] * bench.is_real
    return {"notes": said}


def torch_compile_learns_and_repeats(bench: Bench) -> dict:
    runs = bench.sweep("compiled", {"compile": "torch", "num_gpus": 1}, seeds=2, **LEARNS)
    assert set(runs["compiled"]) == {"torch"}
    return {"notes": notes(runs)}


def rllib_holds_shares_in_half_precision_and_repeats(bench: Bench) -> None:
    params = {"precision": "fp16-mixed", "inference_precision": "fp16", "num_epochs": 1}
    params |= {"num_env_runners": 1, "num_gpus_per_env_runner": 0.1}
    runs = bench.sweep("rllib", params, checks={"reruns": 1})
    assert all(actor["gpu_ids"] for actors in runs["actors"] for actor in actors)


def a_greedy_run_keeps_its_progress_and_gets_a_larger_share(bench: Bench) -> None:
    """It outgrows an eighth of the card in its third iteration. A graph would not count steps."""
    config = {"part": 0.14, "at": 150, "marker": str(bench.scratch / "raised")}
    keys = {"env": f"{FAULTS}:Hoarder", "env_config": config, "stop": {"iterations": 6}}
    run = bench.sweep("greedy", {"num_gpus": 0.125, "cuda_graphs": False}, **keys).iloc[0]
    assert (run["gpu_share"], run["resumed"]) == (0.25, "exactly")


def a_poisoned_actor_is_replaced(bench: Bench) -> dict:
    params = {"num_gpus": 1, "env_config.is_broken": {"grid": [True, False]}}
    spec = bench.spec(
        params, env=f"{FAULTS}:OutOfBounds", recovery={"retries": 1}, search={"objective": "score"}
    )
    runs = bench.run("poisoned", spec).runs.set_index("env_config.is_broken")
    assert runs["status"].to_dict() == {True: "failed", False: "finished"}, runs["error"].tolist()
    return {"error": runs["error"][True]}


def a_layer_that_does_not_repeat_trains_and_says_so(bench: Bench) -> dict:
    spec = bench.spec({"model": f"{FAULTS}:pooling"}, env=f"{PROBES}:Beacon")
    del spec["params"]["fcnet_hiddens"]
    said = notes(bench.passing(bench.run("pooling", spec)))
    assert any("does not repeat" in each for each in said) == bench.is_real, said
    return {"notes": said}


def auto_measures_and_remembers(bench: Bench) -> dict:
    """The budget is long enough to measure for, from a cold cache. The runs end at their reward."""
    os.environ["TRITON_CACHE_DIR"] = str(bench.scratch / "triton")
    keys = {"seeds": 256 if bench.is_real else 4, "stop": {"steps": 10**9, "reward": 30}}
    spec, launches = bench.spec({"num_gpus": "auto"}, env="packtune/CartPole-v1", **keys), []
    for name in ("first", "second"):
        runs = bench.passing(bench.run(name, spec))
        launches += json.loads((bench.scratch / name / "sweep.json").read_text())["launches"]
    assert len(launches[0]["measured"]) == (2 if bench.is_real else 1)
    assert launches[1]["measured"] == launches[0]["measured"]
    loads = sorted(each["load"] for each in launches[0]["measured"].values())
    assert 0 < loads[-1] <= 1 if bench.is_real else loads == [0], loads
    columns = ["gpu_share", "stack_size", "peak_gpu_memory"]
    return {"costs": launches[0]["measured"]} | runs[columns].dropna(axis=1).mean().to_dict()


def packs_as_published(bench: Bench, share: float, runners: int, at_once: int) -> None:
    """No trial can step its env until that many have started, and one more is always waiting."""
    gate, records = bench.scratch / "gate", bench.scratch / "packed" / "runs"

    def open_gate() -> None:
        while len(list(records.glob("*.json"))) < at_once:
            time.sleep(0.2)
        time.sleep(1)
        gate.touch()

    threading.Thread(target=open_gate, daemon=True).start()
    params = BRIEF | {"num_gpus": share, "num_env_runners": runners, "num_gpus_per_env_runner": 0.1}
    keys = {"env": f"{PROBES}:Gated", "env_config": {"gate": str(gate)}, "seeds": at_once + 1}
    cpus = (at_once + 1) * (1 + runners)
    runs = bench.sweep("packed", params, cpus, packing={"max_stack": 1}, **keys)
    overlaps = [((runs["started"] <= t) & (t < runs["ended"])).sum() for t in runs["started"]]
    assert max(overlaps) == at_once, overlaps
    assert all(len(actor["gpu_ids"]) == 1 for actors in runs["actors"] for actor in actors)


def ppg_repeats(bench: Bench) -> None:
    """On a small image env, with a CNN and two auxiliary phases."""
    params = {"num_gpus": 0.25, "model": "impala_cnn", "cnn_channels": [4], "cnn_hidden": 16}
    params |= {"num_envs_per_env_runner": 16, "train_batch_size": 256, "updates_per_batch": 2}
    params |= {"skips": 0, "n_pi": 2, "retune_epochs": 2, "aux_minibatch_size": 64}
    spec = {"env": f"{PROBES}:Beacon", "algorithm": "PPG", "params": params}
    sweep = bench.run("ppg", spec | {"stop": {"iterations": 5}, "checks": {"reruns": 1}})
    assert notes(bench.passing(sweep)) == [], notes(sweep.runs)


def a_recipe_repeats(bench: Bench, package: str, name: str, *overrides: str) -> dict:
    """At its published sizes on a GPU, and reduced on a CPU. Eager and captured must agree."""
    bench.require(package)
    example = EXAMPLES / f"{name}{'' if bench.is_real else '-reduced'}.yaml"
    overrides += ("stop={iterations: 3}", "seeds=1", "checks.reruns=1", "schedule_steps=1e6")
    overrides += ("num_gpus=0.5",)
    overrides += ("cuda_graphs={grid: [false, auto]}", "num_env_threads=2") * bench.is_real
    runs = bench.passing(bench.run("recipe", example, *overrides))
    assert runs["fingerprint"].nunique() == 1
    return {"notes": notes(runs), "steps_per_second": runs["steps_per_second"].round().tolist()}


def _named(function: Callable, label: str = "", *arguments) -> tuple[str, Callable]:
    name = function.__name__.replace("_", " ") + (f": {label}" if label else "")
    return name, partial(_call, function, arguments)


def _call(function: Callable, arguments: tuple, bench: Bench) -> dict | None:
    return function(bench, *arguments)


_EVALUATED = "evaluation_interval=3", "evaluation_max_steps=200"
_SHORT_PHASES = "skips=1", "n_pi=2", "retune_epochs=1"
_WIDEST = {"fcnet_hiddens": [256, 256], "fcnet_activation": "silu", "grad_clip": 0.5}
_IN_PIECES = {"num_envs_per_env_runner": 2, "train_batch_size": 256, "minibatch_size": 64}
_IN_PIECES |= {"use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 8}
_HALF = {"precision": "fp16-mixed"}
_EACH_FORM = forms.each_form_repeats_with_graphs_and_a_resume
_JAX_LEARNS = simulators.a_jax_env_learns_and_resumes
_TASK = simulators.a_librarys_task_trains
_JAX_DQN = graphs.OFF_POLICY | {"steps_per_iteration": 256}
PARTS = dict(
    [
        # The most telling first: what every sweep on a card rests on, and has never run on one.
        _named(triton_agrees_with_torch, "discrete", TORCH_ENV, {}),
        _named(triton_agrees_with_torch, "continuous, widest", "packtune/Pendulum-v1", _WIDEST),
        _named(the_kernels_work_without_wgmma),
        _named(the_same_bits_alone_stacked_and_resumed, "torch env", TORCH_ENV),
        _named(graphs_give_the_eager_results, "rollout", TORCH_ENV, {}),
        _named(graphs.a_long_rollout_is_recorded_in_bounded_pieces),
        _named(graphs.a_failed_recording_gives_its_memory_back),
        _named(graphs.a_round_is_a_few_replays, "SAC", "SAC"),
        _named(graphs.recorded_rounds_give_the_eager_results, "SAC", "SAC", "packtune/Pendulum-v1"),
        _named(auto_measures_and_remembers),
        _named(a_greedy_run_keeps_its_progress_and_gets_a_larger_share),
        _named(simulators.a_tensor_simulator_learns_and_repeats, "PPO", "PPO"),
        _named(simulators.no_step_copies_to_the_host, "tensor simulator", STAND_IN),
        _named(simulators.torch_and_jax_keep_to_one_share),
        _named(_JAX_LEARNS, "gymnax", "gymnax/CartPole-v1", "PPO", {}, 100_000, 100),
        _named(_JAX_LEARNS, "Brax", "brax/inverted_pendulum", "PPO", {}, 60_000, 25),
        _named(simulators.no_step_copies_to_the_host, "gymnax", "gymnax/CartPole-v1", "gymnax"),
        _named(simulators.jax_and_torch_wait_for_each_other),
        _named(simulators.vmas_learns_and_resumes_in_one_simulator),
        # Then their other forms, and the faults.
        *(_named(_EACH_FORM, group, group) for group in forms.FORMS),
        _named(forms.a_population_trains_and_its_winner_plays_on_a_cpu),
        _named(forms.a_tournament_rates_runs_from_the_card),
        _named(forms.an_own_trainer_is_held_to_its_share),
        _named(every_precision_learns_and_repeats),
        _named(the_same_bits_alone_stacked_and_resumed, "host env", "Pendulum-v1"),
        _named(graphs.a_round_is_a_few_replays, "DQN", "DQN"),
        _named(graphs.a_round_is_a_few_replays, "TD3", "TD3"),
        _named(graphs.recorded_rounds_give_the_eager_results, "DQN", "DQN", "CartPole-v1"),
        _named(graphs.recorded_rounds_give_the_eager_results, "TD3", "TD3", "packtune/Pendulum-v1"),
        _named(_JAX_LEARNS, "gymnax, DQN", "gymnax/CartPole-v1", "DQN", _JAX_DQN, 1280, None),
        _named(simulators.a_tensor_simulator_learns_and_repeats, "SAC", "SAC"),
        _named(_TASK, "ManiSkill", "mani_skill", "maniskill/PickCube-v1"),
        _named(_TASK, "Isaac Lab", "isaaclab", "isaaclab/Isaac-Cartpole"),
        _named(simulators.vmas_repeats_where_a_step_draws),
        _named(graphs_give_the_eager_results, "step", "CartPole-v1", {"fcnet_hiddens": [256, 256]}),
        _named(graphs_give_the_eager_results, "fp16", "packtune/Pendulum-v1", _HALF),
        _named(graphs_give_the_eager_results, "pieces, LSTM", TORCH_ENV, _IN_PIECES),
        _named(no_engine_fills_new_tensors),
        _named(a_poisoned_actor_is_replaced),
        _named(an_env_that_cannot_be_captured_runs_eagerly),
        _named(a_layer_that_does_not_repeat_trains_and_says_so),
        _named(ppg_repeats),
        _named(a_recipe_repeats, "Procgen", "envpool", "procgen/miner", *_SHORT_PHASES),
        *(_named(packs_as_published, f"{a} + {b} x 0.1", a, b, c) for a, b, c in PACKINGS),
        # Last, what an earlier version has passed on an H100.
        _named(a_recipe_repeats, "Atari", "ale_py", "atari/pong", *_EVALUATED),
        _named(torch_compile_learns_and_repeats),
        _named(a_padded_stack_resumes_exactly),
        _named(rllib_holds_shares_in_half_precision_and_repeats),
    ]
)
