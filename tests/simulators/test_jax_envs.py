"""Envs of gymnax and Brax, and users' envs in their forms."""

import os
import sys

import numpy as np
import pytest
import torch

import packtune
from packtune.cli.first_spec import first_spec
from packtune.engines.base import start_trainer
from packtune.engines.fused.sampling.in_kernel import KernelSampler, ReplayKernelSampler
from packtune.engines.trainer import Allocation
from packtune.envs.kinds.registry import kind_of
from packtune.envs.stepping.run_envs import FINAL
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import packtune as command
from tests.helpers import tiny, tiny_ppg, tiny_replay, train, trainer_for

CARTPOLE, PENDULUM = "gymnax/CartPole-v1", "gymnax/Pendulum-v1"
ROBOT = {"env": "brax/inverted_pendulum", "env_config": {"episode_length": 20}}
SHORT = {"train_batch_size": 32, "minibatch_size": 16}


def own(name):
    return f"tests.simulators.pure_envs:{name}"


def rollout_of(spec):
    stack = trainer_for(spec)
    return stack.sampler.collect(stack.members, stack.state)


def weights_after(runs, iterations, saved=None):
    stack = start_trainer(runs, Allocation(), saved or {}, StallWatch(60))
    for _ in range(iterations):
        stack.iterate()
    assert not stack.inexact
    return stack, {run.key: stack.save(run.key)["arrays"]["weights"].tobytes() for run in runs}


@pytest.mark.parametrize(
    "spec",
    [
        tiny(env=CARTPOLE),
        tiny_replay("DQN", {"num_envs_per_env_runner": 4}, env=CARTPOLE),
        tiny({"num_envs_per_env_runner": 35, "train_batch_size": 700}, env=PENDULUM),
        tiny({"use_lstm": True, "evaluation_interval": 1}, env=own("sticky")),
        tiny_ppg(env=CARTPOLE),
        tiny_replay("DQN", {"n_step": 3}, env="gymnax/Breakout-MinAtar"),
        tiny_replay("SAC", env=PENDULUM),
        tiny_replay("TD3", env=PENDULUM),
        tiny(**ROBOT),
    ],
    ids=["ppo", "dqn", "spare-rows", "lstm", "ppg", "minatar", "sac", "td3", "brax"],
)
@pytest.mark.long_except("ppo", "dqn")
def test_a_run_has_the_same_bits_alone_stacked_and_resumed(spec):
    runs = prepare(spec | {"seeds": 5}).runs
    _, together = weights_after(runs, 4)
    assert len(set(together.values())) == 5
    alone, _ = weights_after(runs[3:4], 2)
    _, resumed = weights_after([runs[3]], 2, {runs[3].key: alone.save(runs[3].key)})
    assert resumed.items() <= together.items()


@pytest.mark.parametrize("keys", [{"env": CARTPOLE}, ROBOT], ids=["gymnax", "brax"])
@pytest.mark.long
def test_a_stack_too_large_for_the_usual_program_gives_the_same_bits(keys):
    from packtune.envs.jax_envs.programs import TiledEnvs, first_words

    env, results = kind_of(prepare(tiny(**keys)).runs[0].env).traced(), {}
    for most in (4, 5000):
        tiles = TiledEnvs(env, 4, most)
        tiles.load(first_words(env, 0, 8))[:] = 1
        results[tiles.room] = [tiles.advance(not step).words.tobytes() for step in range(30)]
    first, second = results.values()
    assert first == second


def test_a_cpu_acts_in_the_kernels():
    dqn = tiny_replay("DQN", {"num_envs_per_env_runner": 4}, env=CARTPOLE)
    assert type(trainer_for(tiny(env=CARTPOLE)).sampler) is KernelSampler
    assert type(trainer_for(dqn).sampler) is ReplayKernelSampler


@pytest.mark.long
def test_a_rollout_is_what_gymnax_itself_gives_under_the_spec_s_params():
    import gymnax
    import jax
    from gymnax.environments.classic_control.cartpole import EnvState

    rollout = rollout_of(tiny(env=CARTPOLE, env_config={"gravity": 20}))
    env, params = gymnax.make("CartPole-v1")
    state = EnvState(np.zeros(128, int), *rollout.observations[0, :-1].flatten(0, 1).T.numpy())
    actions, finals = rollout.actions.flatten().numpy(), rollout.info[FINAL][0, 1:].flatten(0, 1)
    step = jax.jit(jax.vmap(env.step_env, (None, 0, 0, None)))
    seen, _, _, ended, _ = step(None, state, actions, params.replace(gravity=20.0))
    assert np.allclose(seen, finals.numpy(), atol=1e-5)
    assert ended.tolist() == rollout.terminated.flatten().tolist()
    assert ended.any()
    assert not np.allclose(step(None, state, actions, params)[0], finals.numpy(), atol=1e-5)


ENDS = {
    "gymnax": ("Clock", {}, 3, False),
    "falls": ("Clock", {"falls_at": 2}, 2, True),
    "0.x": ("OldClock", {}, 3, False),
    "0.x-falls-at-the-limit": ("OldClock", {"falls_at": 3}, 3, True),
    "five-values": ("old_api", {}, 3, False),
    "brax": ("BraxClock", {"episode_length": 3}, 3, False),
    "brax-falls": ("BraxClock", {"falls_at": 2}, 2, True),
    "brax-create": ("as_brax_creates_it", {}, 3, False),
    "brax-falls-at-the-limit": ("as_brax_creates_it", {"falls_at": 3}, 3, True),
}


@pytest.mark.parametrize(("name", "settings", "length", "falls"), ENDS.values(), ids=ENDS)
@pytest.mark.parametrize("path", ["cpu", "gpu"])
@pytest.mark.long_except("cpu-gymnax", "cpu-0.x", "cpu-brax-create", "gpu-gymnax")
def test_a_time_limit_is_no_termination_and_each_episode_starts_anew(
    monkeypatch, path, name, settings, length, falls
):
    monkeypatch.setenv("PACKTUNE_GPU_PATH", "1" if path == "gpu" else "")
    spec = tiny(SHORT | {"compile": "eager"}, env=own(name), env_config=settings, seeds=2)
    rollout = rollout_of(spec)
    ages, starts = rollout.observations[..., -2:].unbind(3)
    final_ages, final_starts = rollout.info[FINAL][:, 1:, :, -2:].unbind(3)
    assert (ages == (torch.arange(9) % length)[:, None]).all()
    assert rollout.real.all()
    assert (rollout.done == (ages[:, 1:] == 0)).all()
    assert (rollout.terminated == (rollout.done & falls)).all()
    assert (final_ages[rollout.done] == length).all()
    assert (final_starts == starts[:, :-1]).all()
    assert len(starts.unique()) == (ages == 0).sum()


def test_a_wrapper_that_leaves_the_last_observation_unchanged_is_refused():
    assert prepare(tiny(env=own("doubled"), env_config={"with_final": True})).runs
    with pytest.raises(BadInput, match="a wrapper must change both alike"):
        prepare(tiny(env=own("doubled"), env_config={"with_final": False}))
    assert not kind_of(prepare(tiny(env=own("sticky"))).runs[0].env).traced().env.has_own_step


@pytest.mark.parametrize("falls_at", [100, 2])
@pytest.mark.long_except("100")
def test_a_replay_buffer_holds_the_last_observation_and_bootstraps_at_a_time_limit(falls_at):
    settings = {"falls_at": falls_at} if falls_at < 3 else {}
    spec = tiny_replay("DQN", {"num_envs_per_env_runner": 4}, env=own("Clock"), env_config=settings)
    stack = trainer_for(spec)
    stack.iterate()
    observations, table = (each[0, :24] for each in stack.algorithm.replay.stored)
    (age, start), (next_age, next_start) = observations[..., -2:].permute(1, 2, 0)
    assert (next_age == age + 1).all()
    assert (next_start == start).all()
    assert next_age.max() == min(falls_at, 3)
    assert ((table[:, 2] == 0) == (next_age == falls_at)).all()


@pytest.mark.long
def test_an_export_has_a_video_and_an_onnx_graph(tmp_path, without_ray):
    spec = tiny(env="gymnax/Breakout-MinAtar")
    del spec["params"]["fcnet_hiddens"]
    config = packtune.run(spec, out=tmp_path / "out").configs["config_id"][0]
    packtune.export(tmp_path / "out", tmp_path / "best", config_id=config)
    assert {".gif", ".onnx"} <= {each.suffix for each in (tmp_path / "best").iterdir()}


@pytest.mark.long
def test_a_repeated_action_stops_at_the_end_of_its_episode():
    settings = {"action_repeat": 2, "falls_at": 3}
    rollout = rollout_of(tiny(SHORT, env=own("BraxClock"), env_config=settings))
    assert rollout.rewards[0, :4, 0].tolist() == [2, 1, 2, 1]
    assert rollout.terminated[0, :4, 0].tolist() == [False, True, False, True]


@pytest.mark.parametrize("path", ["cpu", "gpu"])
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
@pytest.mark.long_except("PPO-cpu", "DQN-cpu")
def test_masks_metrics_and_evaluations(tmp_path, monkeypatch, algorithm, path):
    monkeypatch.setenv("PACKTUNE_GPU_PATH", "1" if path == "gpu" else "")
    params = {"action_mask": True, "num_envs_per_env_runner": 4}
    params |= {"compile": "eager"} if path == "gpu" else {}
    spec = tiny(params) if algorithm == "PPO" else tiny_replay("DQN", params)
    spec |= {"env": own("Clock"), "metrics": [{"age": "sum"}], "final_evaluation": {"episodes": 5}}
    (run,) = train(spec, tmp_path).runs.to_dict("records")
    assert (run["score"], run["evaluation.score"], run["metrics.age"]) == (3, 3, 1 + 2 + 3)


@pytest.mark.long
def test_a_final_evaluation_has_its_own_params_and_the_policy_exports(tmp_path, without_ray):
    from tests.simulators.pure_envs import Clock

    spec = tiny({"action_mask": True}, env=own("Clock"))
    spec["final_evaluation"] = {"episodes": 2, "env_config": {"pay": 2}}
    sweep = packtune.run(spec, out=tmp_path / "out")
    assert sweep.runs[["score", "evaluation.score"]].values.tolist() == [[3, 6]]
    config = sweep.configs["config_id"][0]
    packtune.export(tmp_path / "out", tmp_path / "best", config_id=config, onnx=False)
    policy = packtune.load_policy(tmp_path / "best", Clock())
    for legal in (0, 1):
        assert policy({"clock": np.zeros(2), "action_mask": np.eye(2)[legal]}) == legal


def test_on_a_gpu_s_path_no_step_goes_through_the_host(gpu_path, monkeypatch):
    import jax

    stack = trainer_for(tiny(SHORT | {"compile": "eager"}, env=own("Clock"), seeds=2))
    assert stack.computed_in()["needs_one_size"]
    envs, from_dlpack, shared = stack.sampler.envs, torch.from_dlpack, []

    def taken(array):
        tensor = from_dlpack(array)
        shared.append(tensor.data_ptr() == array.unsafe_buffer_pointer())
        return tensor

    def refuse(*_, **__):
        raise AssertionError("read on the host")

    with monkeypatch.context() as patch, jax.transfer_guard_host_to_device("disallow"):
        patch.setattr(torch, "from_dlpack", taken)
        for name in ("cpu", "numpy", "item", "tolist", "__bool__"):
            patch.setattr(torch.Tensor, name, refuse)
        envs.begin(stack.members, stack.state, envs.noise(stack.members, 1))
        envs.step(0, torch.zeros(2, 4, dtype=torch.int64))
        steps = envs.finish(stack.state)
    assert shared == [True] * 4
    assert steps.rewards.sum() == 8


@pytest.mark.long
def test_tracing_and_compiling_are_no_stall():
    from packtune.envs.kinds.jax_envs import _traced

    runs = prepare(tiny(env=own("Clock"), env_config={"tracing_seconds": 0.3})).runs
    _traced.cache_clear()
    watch = StallWatch(0.2, ends_process=False)
    try:
        start_trainer(runs, Allocation(), {}, watch).iterate()
    finally:
        watch.close()


def test_a_checkpoint_of_another_form_of_state_begins_new_episodes():
    stack = trainer_for(tiny(env=CARTPOLE))
    run = stack.members[0].run
    saved = stack.save(run.key)
    saved["envs"] = saved["envs"].replace(b"theta_dot", b"theta_rot")
    resumed = start_trainer([run], Allocation(), {run.key: saved}, StallWatch(60))
    assert "state now has another form" in resumed.inexact[run.key]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": "gymnax/Cartpole-v1"}, "gymnax has no env 'Cartpole-v1'.*CartPole-v1"),
        ({"env": "brax/hoper"}, "brax has no env 'hoper'.*hopper"),
        ({"env": CARTPOLE, "env_config": {"gravty": 1}}, "env_config.gravty is none.*'gravity'"),
        ({"env": CARTPOLE, "env_config": {"gravity": "low"}}, "like its default, 9.8"),
        ({"env": "brax/hopper", "env_config": {"n_frame": 1}}, "n_frame is none.*'n_frames'"),
        ({"env": own("BraxClock"), "env_config": {"episode_length": 0}}, "a whole number from 1"),
        ({"env": own("batched")}, "it lies in a VmapWrapper"),
        ({"env": own("FiveValues")}, "a time limit cannot be told from an end.*pure_envs.py"),
        ({"env": own("WrongShape")}, r"\['clock'\] of the shape \(5,\)"),
        ({"env": own("Branches")}, "TracerBoolConversionError.*pure_envs.py"),
        ({"env": own("Clock"), "metrics": ["ages"]}, "info has no 'ages'.*'age'"),
        ({"env": CARTPOLE, "wrappers": ["gymnasium.wrappers:ClipReward"]}, "takes no wrappers"),
        ({"env": CARTPOLE, "engine": "rllib"}, "needs the fused engine"),
        ({"env": CARTPOLE, "params": {"num_env_processes": 2}}, "needs no processes"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(BadInput, match=f"(?s){message}"):
        prepare(tiny() | keys)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    with pytest.raises(BadInput, match=r"pip install 'packtune\[gymnax\]'"):
        prepare(tiny(env=CARTPOLE))


def test_the_vector_form_gives_gymnasium_s_step():
    envs = kind_of(prepare(tiny(SHORT, env=own("Clock"))).runs[0].env).vector(3)
    assert envs.reset(seed=0)[0] in envs.observation_space
    for action in (0, 1, 1):
        seen, rewards, terminated, truncated, info = envs.step(np.array([action, 0, 0]))
    assert (rewards.tolist(), truncated.all(), terminated.any()) == ([0, 1, 1], True, False)
    assert (seen["clock"][0, 0], info[FINAL][0]["clock"][0], info["age"][0]) == (0, 3, 3)


@pytest.mark.parametrize(
    ("env", "target"),
    [(CARTPOLE, 450), ("gymnax/Breakout-MinAtar", 6), ("brax/inverted_pendulum", 700)],
)
@pytest.mark.very_long
def test_the_spec_that_init_prints_learns(tmp_path, env, target):
    (tmp_path / "s.yaml").write_text(first_spec(env, None))
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = command("run", "s.yaml", "--set", "seeds=1", cwd=tmp_path, env=variables)
    assert (done.returncode, "os.fork" in done.stderr) == (0, False), done.stderr
    assert packtune.load(tmp_path / "results" / "s").configs["score"].max() > target
    assert any((tmp_path / "cache" / "packtune" / "jax").rglob("jit_advance*"))


@pytest.mark.long
def test_a_population_trains_and_its_runs_repeat(tmp_path, without_ray):
    search = {"method": "pbt", "population": 4, "interval": 256}
    spec = tiny({"lr": {"loguniform": [1e-4, 1e-2]}}, env=CARTPOLE, search=search)
    spec |= {"stop": {"steps": 768}, "checks": {"reruns": 1}}
    runs = packtune.run(spec, out=tmp_path).runs
    assert set(runs["rerun"]) == {0, 1}
    assert (runs.groupby("run_id")["fingerprint"].nunique() == 1).all()


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
@pytest.mark.long
def test_a_gpu_s_path_takes_actions_of_one_axis_and_resumes_exactly(gpu_path, algorithm):
    eager = {"compile": "eager"}
    spec = tiny(eager) if algorithm == "PPO" else tiny_replay(algorithm, eager)
    runs = prepare(spec | {"env": PENDULUM, "seeds": 2}).runs
    half, _ = weights_after(runs, 2)
    saved = {run.key: half.save(run.key) for run in runs}
    assert weights_after(runs, 2, saved)[1] == weights_after(runs, 4)[1]
