"""Simulators with the contracts of Isaac Lab and ManiSkill, trained in this process."""

import contextlib
import os
import pkgutil
import sys
import types
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import packtune
from benchmarks.stand_in_card import Card
from packtune.analysis.checks.reruns import judge_reruns
from packtune.cli.simulator_specs import simulator_rows, simulator_steps
from packtune.cluster.connection import RayOptions
from packtune.cluster.requests import TrialRequest
from packtune.engines.base import start_trainer
from packtune.engines.fused.algorithms.ppo import PPO
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.envs.registry import choose_env_source
from packtune.engines.fused.envs.simulators import SimulatorSource
from packtune.engines.fused.members import Member
from packtune.engines.fused.sampling.registry import choose_sampler
from packtune.engines.trainer import Allocation
from packtune.envs.inspection.catalog import env_of
from packtune.envs.kinds import simulators as kind
from packtune.envs.simulators.arrays import LARGEST_ACTION, Actions, Observations
from packtune.envs.simulators.sources import sources_of
from packtune.envs.stepping.run_envs import FINAL
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.hyperparameters.values import GIB
from packtune.resources.bundles import ONE
from packtune.resources.machines.nodes import Node
from packtune.search_spaces.reading.validation import SpecReader
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.verification import verify_sweep
from packtune.sweeps.scheduling.actor_reuse import OwnActors
from tests.helpers import fingerprints, learnt, tiny, tiny_replay, train, trainer_for, written
from tests.simulators import stand_ins

ISAAC, MANISKILL, FOREIGN = (
    f"tests.simulators.stand_ins:{name}" for name in ("IsaacLike", "ManiSkillLike", "Foreign")
)
HERE = "tests.simulators.test_tensor_envs"
SHORT = {"limit": 3}
CPU, META = torch.device("cpu"), torch.device("meta")


class Here:
    """Stands in for a `SimulatorProcess`, which takes seconds to import torch."""

    def __init__(self, maker, env, stall_seconds, *arguments):
        self._generator = torch.get_rng_state()
        self._held = self._apart(pkgutil.resolve_name(maker), env, *arguments)

    def _apart(self, function, *arguments):
        with torch.random.fork_rng(), torch.enable_grad():
            torch.set_rng_state(self._generator)
            result, self._generator = function(*arguments), torch.get_rng_state()
        return result

    def call(self, method, *arguments):
        return self._apart(getattr(self._held, method), *arguments)

    def close(self):
        self.call("close")


@pytest.fixture(autouse=True)
def _no_processes(monkeypatch):
    monkeypatch.setattr(kind, "SimulatorProcess", Here)
    monkeypatch.setattr("packtune.engines.fused.envs.simulators.SimulatorProcess", Here)


def on(env, settings=None, params=None, **keys):
    return tiny(params, env=env, env_config=SHORT | (settings or {}), **keys)


def facts_of(spec):
    return prepare(spec).configs[0].env.facts


def rollout_of(spec):
    stack = trainer_for(spec)
    return stack.sampler.collect(stack.members, stack.state)


@pytest.mark.parametrize(
    ("env", "settings", "last_age"),
    [
        (ISAAC, {}, 2),
        (MANISKILL, {}, 2),
        (FOREIGN, {"library": "none"}, 2),
        (ISAAC, {"finals": "none"}, 1),
        (ISAAC, {"finals": "aliased"}, 1),
    ],
)
def test_an_episode_ends_in_its_last_observation_or_else_the_one_before(env, settings, last_age):
    rollout = rollout_of(on(env, {"task": "clock", "limit": 2} | settings, seeds=2))
    ages = rollout.observations[..., :3].argmax(3)
    assert ages[:, :5, 0].tolist() == [[0, 1, 0, 1, 0]] * 2
    assert rollout.rewards[0, :4, 0].tolist() == [stand_ins.FIRST_PAY, 1] * 2
    assert (rollout.real.all(), rollout.terminated.any()) == (True, False)
    assert set(rollout.info[FINAL][:, 1:, :, :3][rollout.done].argmax(1).tolist()) == {last_age}


def _value_of_the_last_age(stack):
    algorithm, state, seen = stack.algorithm, stack.state, torch.tensor([[[0.0, 0, 1]]])
    if isinstance(algorithm, PPO):
        rollout = stack.sampler.collect(stack.members, state)
        memory = rollout.outputs[:, algorithm.distribution.outputs :].permute(0, 2, 3, 1)
        rows = torch.cat([rollout.observations[:, :-1], memory], 3).flatten(1, 2)
        rows = rows if algorithm.params.use_lstm else rows[..., : state["observation"].shape[2]]
        return algorithm.backend.values(state["weights"], rows)[rows[..., 2] == 1].mean().item()
    if algorithm.params.algorithm == "DQN":
        return algorithm.acting_net(state["weights"])(seen).max().item()
    with_action = torch.nn.functional.pad(seen, (0, 1))
    return algorithm.backend.critics.policy(state["critic_weights"])(with_action).mean().item()


ON_POLICY = {"lr": 2e-2, "num_envs_per_env_runner": 16, "train_batch_size": 96, "num_epochs": 4}
ON_POLICY |= {"minibatch_size": 48, "vf_clip_param": None}
OFF_POLICY = {"gradient_steps": 12, "num_steps_sampled_before_learning_starts": 6}
CRITICS = OFF_POLICY | {"critic_lr": 1e-2, "tau": 0.2}
LEARNERS = {
    "PPO": tiny(ON_POLICY),
    "LSTM": tiny(ON_POLICY | {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 3}),
    "DQN": tiny_replay("DQN", OFF_POLICY | {"lr": 1e-2, "dueling": False, "n_step": 2}),
    "SAC": tiny_replay("SAC", CRITICS | {"initial_alpha": 1e-6}),
    "TD3": tiny_replay("TD3", CRITICS),
}


@pytest.mark.parametrize(
    ("settings", "value"),
    [({}, 2), ({"finals": "none"}, 2), ({"finite_horizon": True}, 1)],
    ids=["given", "not given", "finite"],
)
@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.long_except("PPO-given", "PPO-finite", "DQN-not given", "SAC-given", "TD3-not given")
def test_the_value_at_a_time_limit_is_learnt_rightly(name, settings, value):
    """The last age pays 1 for ever, so at gamma 0.5 it is worth 2.

    It would be worth 1 if the limit ended the task, and -2/7 if the next episode followed on.
    """
    actions = {"PPO": "unbounded", "LSTM": "unbounded", "DQN": "discrete"}.get(name, "bounded")
    spec = LEARNERS[name] | {"env": ISAAC}
    spec["env_config"] = SHORT | settings | {"task": "clock", "actions": actions}
    stack = trainer_for(spec | {"params": spec["params"] | {"gamma": 0.5}})
    for _ in range(25 if isinstance(stack.algorithm, PPO) else 10):
        stack.iterate()
    with torch.no_grad():
        assert _value_of_the_last_age(stack) == pytest.approx(value, abs=0.25)


@pytest.mark.parametrize("actions", ["unbounded", "discrete"])
@pytest.mark.long_except("discrete")
def test_no_tensor_leaves_the_device(monkeypatch, actions):
    """A meta tensor holds no data: reading one raises, and so does mixing it with a CPU tensor."""
    params = {"normalize_observations": True, "compile": "eager", "train_batch_size": 64}
    spec = on(ISAAC, {"actions": actions}, params, seeds=2, metrics=["Metrics/distance"])
    state = {name: each.to(META) for name, each in trainer_for(spec).state.items()}
    runs = prepare(spec).runs
    members = [Member(runs[0], slot=0), Member(runs[1], slot=1, active=False)]
    source = choose_env_source(runs[0], 2, StallWatch(60))
    setup = StackSetup(source.facts, source.action_space, runs[0].env.folder, META, True)
    sampler = choose_sampler(PPO([runs[0].params] * 2, setup), source)
    # Only the first observations go through the host, to make the stack's state.
    with pytest.raises(NotImplementedError, match="meta tensor"):
        sampler.start_envs(members[0])
    sampler.envs._masks = None
    rollout = sampler.collect(members, state)
    assert {each.device for each in torch.utils._pytree.tree_leaves(rollout)} == {META}
    assert stand_ins.built[-1].last_actions.is_meta
    monkeypatch.setattr(
        stand_ins._World, "observe", lambda world: world.place * world.age[0].item()
    )
    with pytest.raises(Exception, match="meta"):
        sampler.collect(members, state)


@pytest.mark.usefixtures("gpu_path")
@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
@pytest.mark.long_except("PPO")
def test_the_policy_is_recorded_and_the_simulator_is_not(tmp_path, monkeypatch, algorithm):
    spec = LEARNERS[algorithm] | {"env": ISAAC, "seeds": 2, "stop": {"iterations": 3}}
    spec["env_config"] = SHORT | {"actions": "bounded"}
    spec["params"] = spec["params"] | {"compile": "eager"}
    spec["params"] |= {"gradient_steps": 1} if algorithm == "SAC" else {"num_epochs": 1}
    eager = train(spec, tmp_path / "eager")
    with Card().in_place() as card:
        captured = train(spec, tmp_path / "graphs", ["cuda_graphs=true"])
    assert learnt(captured).equals(learnt(eager))
    assert card.replays > 15
    assert not any("graph" in note for notes in captured.runs["notes"] for note in notes)


def test_the_critics_group_is_for_the_value_net_alone(tmp_path):
    spec = on(ISAAC, params={"normalize_observations": True})
    stack = trainer_for(spec)
    stack.iterate()
    seen, other = stack.state["observation"], stack.state["observation"] + torch.eye(3)[2]
    net, weights = stack.algorithm.backend.net, stack.state["weights"]
    assert torch.equal(net.policy(weights)(seen), net.policy(weights)(other))
    assert not torch.equal(net.values(weights, seen), net.values(weights, other))
    assert trainer_for(
        LEARNERS["TD3"] | {"env": ISAAC, "env_config": {"actions": "bounded"}}
    ).state["observation"].shape == (1, 2, 2)

    train(spec, tmp_path / "sweep")
    packtune.export(tmp_path / "sweep", tmp_path / "best", onnx=False)
    env = stand_ins.IsaacLike(4, "cpu")
    policy, first = packtune.load_policy(tmp_path / "best", env), env.reset()[0]
    assert policy({"policy": first["policy"][0]}) == policy(first["policy"][0].numpy())
    resumed = trainer_for(spec)
    resumed.start_from_policy(key := resumed.members[0].run.key, stack.policy(key))
    assert all(np.array_equal(x, stack.policy(key)[n]) for n, x in resumed.policy(key).items())


@pytest.mark.parametrize("path", ["cpu", "gpu"])
def test_an_ended_run_idles_and_a_diverged_one_harms_no_neighbour(monkeypatch, path):
    monkeypatch.setenv("PACKTUNE_GPU_PATH", str(int(path == "gpu")))
    spec, weights = on(ISAAC, params={"compile": "eager"}, seeds=3), []
    for fault in (0.0, torch.nan):
        stack = trainer_for(spec)
        stack.state["weights"][0] += fault
        stack.iterate()
        assert stand_ins.built[-1].last_actions.isfinite().all()
        stack.drop([member.run.key for member in stack.members[:2]])
        stack.iterate()
        actions = stand_ins.built[-1].last_actions
        assert (actions[:8].any(), actions[8:].all()) == (False, True)
        weights.append(stack.state["weights"][-1])
    assert torch.equal(*weights)


def test_evaluations_leave_training_as_it_is(tmp_path):
    spec = on(ISAAC, {"limit": 5}, seeds=2)
    final = {"episodes": 3, "env_config": {"task": "reach", "limit": 1}}
    plain = train(spec, tmp_path / "plain")
    sweep = train(spec | {"final_evaluation": final}, tmp_path / "both", ["evaluation_interval=1"])
    assert set(sweep.history["weights_hash"]) == set(plain.history["weights_hash"])
    assert sweep.history["evaluation_score"].between(-10, 5).all()
    assert sweep.runs["evaluation.score"].between(-1.3, 1).all()
    assert sweep.runs["evaluation.score"].nunique() == 2


def test_each_seed_gives_other_episodes():
    def starts(seeds):
        return trainer_for(on(MANISKILL, seeds=seeds)).state["observation"]

    assert torch.equal(starts([1, 2]), starts([1, 2]))
    assert not torch.equal(starts([1]), starts([2]))
    assert not torch.equal(starts([1, 2])[1], starts([1, 3])[1])


class Stateful(stand_ins.IsaacLike):
    def __init__(self, num_envs, forgets=False):
        super().__init__(num_envs, "cpu", limit=5)
        self._forgets = forgets

    def get_state(self):
        return self.world.place, self.world.age

    def set_state(self, state):
        self.world.place, self.world.age = state[0], self.world.age if self._forgets else state[1]


@pytest.mark.parametrize(
    ("spec", "why_inexact"),
    [
        (on(MANISKILL), None),
        (tiny(env=f"{HERE}:Stateful"), None),
        (tiny(env=f"{HERE}:Stateful", env_config={"forgets": True}), "does not go on alike"),
        (on(ISAAC), "neither pickles nor has get_state"),
        (on(MANISKILL, seeds=2), "a simulator that other runs shared"),
    ],
)
def test_it_resumes_exactly_only_if_it_is_saved(tmp_path, spec, why_inexact):
    train(spec, tmp_path / "parts", ["stop.iterations=1"])
    resumed, whole = train(spec, tmp_path / "parts"), train(spec, tmp_path / "whole")
    assert set(resumed.runs["resumed"]) == {"inexactly" if why_inexact else "exactly"}
    assert (fingerprints(resumed) == fingerprints(whole)) == (not why_inexact)
    assert not why_inexact or why_inexact in " ".join(resumed.runs["notes"][0])


def test_the_padding_of_a_resumed_run_leaves_its_simulator_as_it_was_saved(monkeypatch):
    monkeypatch.setattr(SimulatorSource, "needs_one_size", True)
    (run,) = prepare(on(MANISKILL, {"limit": 5})).runs

    def trained(iterations, saved):
        stack = start_trainer([run], Allocation(padded_size=2), saved, StallWatch(60))
        for _ in range(iterations):
            stack.iterate()
        assert (len(stack.members), stack.inexact) == (2, {})
        return stack.save(run.key)

    resumed, whole = trained(1, {run.key: trained(1, {})}), trained(2, {})
    assert np.array_equal(resumed["arrays"]["weights"], whole["arrays"]["weights"])


@pytest.mark.usefixtures("without_ray")
def test_runs_that_shared_a_simulator_are_rerun_together(tmp_path):
    from packtune.cli.frontend import TERMINAL

    spec = on(MANISKILL, seeds=4, checks={"reruns": 1}, packing={"max_trials": 2})
    sweep = packtune.run(spec, tmp_path)
    runs = sweep.internal.runs
    assert all("shared a simulator" in notes[0] for notes in runs["notes"])
    assert str(packtune.check(sweep)[1]).startswith("PASS  reruns: 4 of 4")
    verdict = verify_sweep(tmp_path, RayOptions(), TERMINAL, [runs["run_id"][0]])
    assert verdict.detail.startswith("1 of 1 rerun match")

    def judged(change):
        change(changed := runs.copy())
        return judge_reruns(changed, sweep.internal.history, [1])

    def break_one(changed):
        changed.loc[changed.index[changed["rerun"] == 0][0], "status"] = "diverged"

    def rerun_alone(changed):
        alone = [each | {"neighbours": ""} for each in changed["replay"]]
        changed["replay"] = changed["replay"].where(changed["rerun"] == 0, alone)

    assert "with a run that broke or was resumed" in judged(break_one).detail
    assert judged(rerun_alone).outcome == "not compared"


@pytest.mark.long
@pytest.mark.usefixtures("without_ray")
@pytest.mark.parametrize(
    "search",
    [{"method": "pbt", "population": 4, "interval": 128}, {"method": "auto", "samples": 4}],
    ids=["pbt", "auto"],
)
def test_a_search_trains_on_it_and_exports_its_winner(tmp_path, search):
    spec = on(ISAAC, params={"lr": {"loguniform": [1e-4, 1e-2]}}, search=search)
    sweep = packtune.run(spec | {"stop": {"steps": 512}}, tmp_path / "sweep")
    assert set(sweep.runs["status"]) <= {"finished", "pruned"}
    packtune.export(tmp_path / "sweep", tmp_path / "best")
    assert (tmp_path / "best" / "policy.onnx").exists()


class Camera(stand_ins.ManiSkillLike):
    def __init__(self, num_envs):
        super().__init__(num_envs, limit=3)
        self.single_observation_space = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)
        self.world.observe = lambda: self.world.age.byte()[:, None, None, None].expand(-1, 8, 8, 3)


@pytest.mark.long
def test_images_stay_bytes_and_an_evaluation_films_them():
    params = {"evaluation_interval": 1, "evaluation_video": True, "model": "small_cnn"}
    spec = tiny(params, env=f"{HERE}:Camera")
    del spec["params"]["fcnet_hiddens"]
    stack = trainer_for(spec)
    assert stack.state["observation"].dtype == torch.uint8
    assert [frame.max() for frame in stack.iterate().frames[0]] == [0, 1, 2]


def test_a_copied_run_takes_on_the_envs_of_the_one_that_it_replaces():
    stack = trainer_for(on(ISAAC, {"limit": 5}, seeds=2))
    stack.iterate()
    (first, second), before = (
        (each.run for each in stack.members),
        stack.state["observation"].clone(),
    )
    stack.copy_run(first.key, second)
    assert torch.equal(*stack.state["weights"])
    assert torch.equal(stack.state["observation"], before)
    assert set(stack.iterate().episodes["length"]) == {5}
    assert second.key in stack.inexact


def test_metrics_come_from_an_episodes_last_step(tmp_path):
    spec = on(MANISKILL, {"ends_on_success": True, "limit": 50}, seeds=2, stop={"iterations": 2})
    history = train(spec | {"metrics": ["elapsed_steps"]}, tmp_path).history
    assert np.allclose(history["metrics.elapsed_steps"], history["episode_length"])
    with pytest.raises(BadInput, match="has no 'sucess'; did you mean 'success'"):
        prepare(spec | {"metrics": ["sucess"]})


def test_a_metric_of_all_envs_keeps_each_run_to_its_own_simulator():
    assert prepare(on(ISAAC)).configs[0].stacks
    assert not prepare(on(ISAAC, metrics=["Metrics/distance"])).configs[0].stacks


class Tenfold(gym.RewardWrapper):
    def reward(self, reward):
        return 10 * reward


def test_the_score_is_of_the_rewards_beneath_a_wrapper():
    rollout = rollout_of(on(ISAAC, {"task": "clock"}, wrappers=[f"{HERE}:Tenfold"]))
    assert (rollout.rewards.max(), rollout.scores.max()) == (10, 1)


def test_a_mode_that_another_vector_env_has_left_in_gymnasium_is_ignored(monkeypatch):
    monkeypatch.setitem(gym.Env.metadata, "autoreset_mode", gym.vector.AutoresetMode.NEXT_STEP)
    assert facts_of(on(ISAAC)).resets_at_once


class Doubled(gym.ObservationWrapper):
    def observation(self, observation):
        return {name: 2 * each for name, each in observation.items()}


class DoubledInPlace(gym.Wrapper):
    def reset(self, **keywords):
        return self.doubled(self.env.reset(**keywords))

    def step(self, actions):
        return self.doubled(self.env.step(actions))

    def doubled(self, results):
        results[0]["policy"] *= 2
        return results


class DoubledWithTheLast(DoubledInPlace):
    def doubled(self, results):
        *others, info = super().doubled(results)
        last = {name: 2 * each for name, each in info.get("final_obs", {}).items()}
        return *others, info | ({"final_obs": last} if last else {})


@pytest.mark.parametrize(
    ("wrapper", "unit"), [("gymnasium:Wrapper", 1), (f"{HERE}:DoubledWithTheLast", 2)]
)
def test_a_last_observation_that_is_like_the_others_is_used_beneath_a_wrapper(wrapper, unit):
    rollout = rollout_of(on(ISAAC, {"task": "clock", "limit": 2}, wrappers=[wrapper]))
    assert rollout.info[FINAL][:, 1:][rollout.done].unique(dim=0).tolist() == [[0, 0, unit, 0]]


@pytest.mark.parametrize("wrapper", ["Doubled", "DoubledInPlace"])
def test_a_last_observation_that_has_missed_a_wrapper_is_not_used(wrapper):
    spec = on(ISAAC, {"task": "clock"}, wrappers=[f"{HERE}:{wrapper}"])
    rollout = rollout_of(spec)
    assert rollout.info[FINAL][:, 1:][rollout.done].amax(1).unique().tolist() == [2]
    assert "info['final_obs']" in prepare(spec).warnings[0]


class Late(stand_ins.ManiSkillLike):
    """Resets in the step after an episode's last, only when it is told to, or never."""

    def __init__(self, num_envs, mode=None, resets=True, pay=1.0):
        super().__init__(num_envs, "clock", limit=2)
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if mode else {}
        self._resets, self._pay = resets, pay

    def reset(self, *, seed=None, options=None):
        self._over = torch.zeros(self.num_envs, dtype=bool)
        self.world.reset(options["reset_mask"] if options else ~self._over)
        return self.world.observe(), {}

    def step(self, actions):
        reward, truncated = self.world.step(actions)
        self.world.reset(idle := self._over & self._resets)
        self._over = truncated & ~idle
        return self.world.observe(), self._pay * reward * ~idle, idle & False, self._over, {}


def test_each_of_gymnasiums_modes_is_kept_to():
    late = rollout_of(tiny(env=f"{HERE}:Late"))
    assert late.observations[0, :4, 0].argmax(1).tolist() == [0, 1, 2, 0]
    assert late.real[0, :4, 0].tolist() == [True, True, False, True]
    told = rollout_of(tiny(env=f"{HERE}:Late", env_config={"mode": "Disabled"}))
    assert told.observations[0, :4, 0].argmax(1).tolist() == [0, 1, 0, 1]
    assert told.info[FINAL][0, 2, 0].argmax() == 2


class Masked(stand_ins.ManiSkillLike):
    def __init__(self, num_envs):
        super().__init__(num_envs, limit=3, actions="discrete")

    def _info(self):
        return super()._info() | {"action_mask": torch.tensor([0, 1, 1]).expand(self.num_envs, 3)}

    def step(self, actions):
        assert actions.all()
        return super().step(actions)


def test_a_mask_holds_for_idle_envs_too():
    spec = tiny(env=f"{HERE}:Masked", seeds=2)
    assert (facts_of(spec).trouble, facts_of(spec).mask_source) == (None, "info")
    stack = trainer_for(spec)
    stack.drop([stack.members[0].run.key])
    assert not stack.iterate().failures


def fixed_size():
    return stand_ins.IsaacLike(4, "cpu")


def misshapen(num_envs):
    env = stand_ins.ManiSkillLike(num_envs)
    env.single_observation_space = gym.spaces.Box(-1, 1, (5,))
    return env


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (on(MANISKILL, engine="rllib"), "a simulator .* needs the fused engine"),
        (on(MANISKILL, params={"num_env_processes": 2}), "it steps on the training device"),
        (on(MANISKILL, {"num_envs": 2}), "num_envs is set by num_envs_per_env_runner"),
        (tiny_replay("SAC", env=ISAAC), "a simulator with actions other than a bounded Box"),
        (tiny(env=f"{HERE}:fixed_size"), "must take the keyword num_envs"),
        (
            tiny(env=f"{HERE}:misshapen"),
            r"of the shape \(4, 2\); it should have the shape \(4, 5\)",
        ),
        (tiny(env=f"{HERE}:Late", env_config={"pay": 0.0}), "does not say when it resets"),
        (
            tiny(env=f"{HERE}:Late", env_config={"mode": "SameStep", "resets": False}),
            "stay over once an episode has ended",
        ),
        (tiny(env="maniskill/PickCube-v1"), "mani_skill is not installed: pip install mani-skill"),
    ],
)
def test_what_cannot_work_is_refused_truly(spec, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec)


def test_a_missing_last_observation_draws_a_warning():
    assert "info['final_obs']" in prepare(on(ISAAC, {"finals": "none"})).warnings[0]
    assert not prepare(on(ISAAC)).warnings


@pytest.mark.parametrize(
    ("text", "is_suspected"),
    [
        ("import torch as t\nZERO = t.zeros(1)\ndef make(num_envs): return ZERO", True),
        ("import torch\nclass Net(torch.nn.Module): ...\ndef make(num_envs): ...", False),
        ("from isaaclab.app import AppLauncher\ndef make(num_envs): ...", True),
        (
            "import helper\nclass Base:\n def f(s, num_envs): helper\nclass make(Base): ...",
            True,
        ),
        ("def make(num_envs):\n from isaaclab.app import AppLauncher", True),
        ("import torch, unfound\ndef make(num_envs): unfound", True),
        ("from tests.simulators.stand_ins import IsaacLike\ndef make(num_envs): IsaacLike", True),
        ("import numpy\ndef make(num_envs): ...", False),
        ("import torch\ndef make(): torch\ndef other(num_envs): ...", False),
        ("import torch, vmas\ndef make(num_envs): torch, vmas", False),
    ],
)
def test_a_simulator_is_suspected_without_running_its_code(tmp_path, text, is_suspected):
    (tmp_path / "helper.py").write_text("import jax\nraise SystemExit")
    (tmp_path / "mine.py").write_text(f"{text}\nraise SystemExit")
    env = env_of(SpecReader(tiny(env=f"{tmp_path}/mine.py:make"), ()).spec, {})
    assert sources_of(env).may_be_simulator == is_suspected


@pytest.mark.parametrize(
    "text",
    [
        "def make(num_envs): return IsaacLike(num_envs, 'cpu', limit=3)",
        "def make(num_envs): return ManiSkillLike(num_envs, limit=3)",
        "def make(num_envs, device): return IsaacLike(num_envs, device, limit=3)",
        "class make(IsaacLike): ...",
    ],
)
def test_one_whose_source_shows_nothing_is_found_by_what_it_gives(tmp_path, text):
    module = f"__import__('sys').modules['{stand_ins.__name__}']"
    unseen = f"IsaacLike, ManiSkillLike = {module}.IsaacLike, {module}.ManiSkillLike"
    (tmp_path / "hidden.py").write_text(f"{unseen}\n{text}")
    spec = tiny(env=f"{tmp_path}/hidden.py:make")
    assert not sources_of(env_of(SpecReader(spec, ()).spec, {})).may_be_simulator
    assert facts_of(spec).simulation


def test_a_suspect_that_gives_numpys_arrays_stays_on_the_host():
    spec = tiny(env=written("batch_of"), env_config={"mode": "SAME_STEP"})
    assert sources_of(prepare(spec).configs[0].env).may_be_simulator
    assert (facts_of(spec).simulation, facts_of(spec).is_vector) == (None, True)


class InJax(gym.vector.VectorWrapper):
    """Gymnasium's own conventions, with JAX's arrays. No step pays, so play shows no mode."""

    def __init__(self, num_envs, mode=None):
        makers = [lambda: gym.make("CartPole-v1", max_episode_steps=3)] * num_envs
        super().__init__(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode or "NextStep"))
        self.metadata = self.env.metadata if mode else {}
        self.env.metadata = self.metadata

    def reset(self, **keywords):
        import jax.numpy as jnp

        observations, info = super().reset(**keywords)
        return jnp.asarray(observations), info

    def step(self, actions):
        import jax.numpy as jnp

        observations, rewards, *ends, info = super().step(np.asarray(actions))
        return *map(jnp.asarray, (observations, 0 * rewards, *ends)), info


@pytest.mark.parametrize("mode", [None, "SameStep"])
def test_a_vector_env_of_jax_arrays_that_is_no_simulator_stays_on_the_host(mode):
    spec = tiny(env=f"{HERE}:InJax", env_config={"mode": mode})
    assert (facts_of(spec).simulation, facts_of(spec).resets_at_once) == (None, bool(mode))
    assert rollout_of(spec).done.any()


def test_any_space_is_laid_out_as_on_the_host():
    from packtune.envs.spaces.actions import ActionDecoder, flat_action

    spaces = gym.spaces
    parts = spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)
    boxes = {"a": spaces.Box(-1, 1, (2, 2)), "b": spaces.Box(0, 5, (1,), np.int64)}
    space = spaces.Dict(boxes | {"c": spaces.Tuple(parts)}, seed=0)
    samples = [space.sample() for _ in range(4)]
    flat = np.stack([flat_action(space, each) for each in samples])
    batch = Actions(space, CPU).decoded(torch.from_numpy(flat), lambda each: each)
    leaves = torch.utils._pytree.tree_leaves
    assert all(map(np.array_equal, leaves(batch), leaves(ActionDecoder(space).batch(flat))))
    flattener = Observations(space, 4, False, torch.float32, CPU)
    expected = [spaces.flatten(space, each) for each in samples]
    assert np.allclose(flattener.rows(flattener.parts(batch)), expected)
    wild = torch.tensor([[torch.nan], [torch.inf], [-1e30]])
    tamed = Actions(spaces.Box(-np.inf, np.inf, (1,)), CPU).decoded(wild, lambda each: each)
    assert tamed.flatten().tolist() == [0, LARGEST_ACTION, -LARGEST_ACTION]


class OnCard(stand_ins.ManiSkillLike):
    needs_gpu = True


def test_a_simulator_on_a_gpu_gets_a_whole_card_a_bounded_stack_and_its_own_actor():
    spec = on(f"{HERE}:OnCard", params={"num_gpus": "auto"}, seeds=16)
    spec["params"] |= {"num_envs_per_env_runner": 2048, "train_batch_size": 2048}
    prepared = prepare(spec)
    _, plan = prepared.plan([Node("node", 16, 1, 64 * GIB, gpu_memory=80 * GIB)])
    assert [(len(each.runs), each.share) for each in plan.trials] == [(4, ONE)] * 4
    jobs = [types.SimpleNamespace(run=prepared.runs[0])]
    request, own = (
        TrialRequest(types.SimpleNamespace(jobs=jobs), plan.trials[0].bundles),
        OwnActors(),
    )
    assert len({request.bundles, *(own.for_trial(request).bundles for _ in range(3))}) == 4
    facts = prepared.runs[0].env.facts
    assert ("train_batch_size: 24576", "24 steps of each env") in simulator_rows("PPO", facts)
    assert not simulator_steps("PPO", replace(facts, needs_gpu=False))


@pytest.fixture
def isaac_lab(monkeypatch):
    """The parts of Isaac Lab 3 that `isaaclab/NAME` calls, with their real signatures."""
    launched, space = [], types.SimpleNamespace

    def parse_env_cfg(task_name, device=None, num_envs=None, use_fabric=None, overrides=()):
        rewards = space(alive=space(weight=1.0), pole=space(params={"range": (0, 1)}))
        return space(count=num_envs, device=device, overrides=overrides, rewards=rewards)

    @contextlib.contextmanager
    def launch_simulation(cfg, launcher_args=None):
        assert sys.argv == ["worker.py"]
        launched.append(cfg)
        yield

    def make(cfg, **keywords):
        assert launched[-1] is cfg
        finals = "kept" if cfg.compute_final_obs else "none"
        return stand_ins.IsaacLike(cfg.count, cfg.device, limit=3, finals=finals)

    app = space(launch_simulation=launch_simulation)
    modules = {"isaaclab": space(app=app, __spec__=os.__spec__), "isaaclab.app": app}
    modules |= {
        "isaaclab_tasks": space(),
        "isaaclab_tasks.utils": space(parse_env_cfg=parse_env_cfg),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    entry = gym.envs.registration.EnvSpec("Isaac-Reach", make, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, entry.id, replace(entry, kwargs={"env_cfg_entry_point": ""}))
    monkeypatch.setattr(sys, "argv", ["worker.py", "--node-ip-address"])
    return launched


def test_a_task_of_isaac_lab_is_built_by_its_name(isaac_lab):
    settings = {"physics": "newton_mjwarp", "action_limit": 2, "rewards.alive.weight": 3.0}
    settings |= {"rewards": {"pole": {"params": {"range": [1, 2]}}}}
    spec = tiny_replay("SAC", env="isaaclab/Isaac-Reach", env_config=settings, seeds=2)
    stack = trainer_for(spec)
    assert not stack.iterate().failures
    config = isaac_lab[-1]
    assert (config.count, config.overrides) == (4, ["physics=newton_mjwarp"])
    assert (config.rewards.alive.weight, config.rewards.pole.params) == (3, {"range": (1, 2)})
    assert not facts_of(spec).simulation.lacks_finals
    with pytest.raises(BadInput, match="there is no 'alve'; did you mean 'alive'"):
        prepare(spec | {"env_config": {"rewards.alve.weight": 1}})
    with pytest.raises(BadInput, match="has no task 'Isaac-Reech'; did you mean 'Isaac-Reach'"):
        prepare(spec | {"env": "isaaclab/Isaac-Reech"})


def test_isaac_lab_gets_a_discrete_action_as_a_column(monkeypatch):
    monkeypatch.setattr(stand_ins.IsaacLike, "__module__", "isaaclab.envs.direct_rl_env")
    rollout_of(on(ISAAC, {"actions": "discrete", "limit": 4}))
    assert stand_ins.built[-1].last_actions.shape == (4, 1)


@pytest.mark.long
def test_jax_arrays_give_the_bits_that_tensors_do(tmp_path):
    sweeps = (train(on(env, seeds=2), tmp_path / env[-5:]) for env in (FOREIGN, MANISKILL))
    assert len({tuple(sorted(each.runs["fingerprint"])) for each in sweeps}) == 1
