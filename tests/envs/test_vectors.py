"""Envs that come only as a vector env, in each of Gymnasium's autoreset modes."""

import gymnasium as gym
import pytest
import torch

from packtune.cli.first_spec import first_spec
from packtune.envs.simulators.sources import Sources
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import fingerprints, learnt, tiny, train, trainer_for, written
from tests.written_envs import batch_of

AT_ONCE = ["SAME_STEP", "DISABLED"]
MODES = ["NEXT_STEP", *AT_ONCE]


@pytest.fixture(autouse=True)
def _unsuspected(monkeypatch):
    """These envs can reach torch, so each would first be tried in a child process, for seconds."""
    monkeypatch.setattr(Sources, "may_be_simulator", False)


def batch(mode, kind="Short", params=None, **keys):
    return tiny(params, env=written("batch_of"), env_config={"mode": mode, "kind": kind}, **keys)


def history(spec, out):
    return train(spec, out).history["fingerprint"].tolist()


def test_one_that_resets_on_the_next_step_trains_as_copies_of_its_env_do(tmp_path):
    copies = tiny(env=written("Short"))
    assert history(batch("NEXT_STEP"), tmp_path / "a") == history(copies, tmp_path / "b")


def test_the_two_modes_that_reset_at_once_train_alike(tmp_path):
    first, second = (history(batch(mode, "CutAtTwo"), tmp_path / mode) for mode in AT_ONCE)
    assert first == second


@pytest.mark.parametrize("mode", MODES)
def test_every_step_and_episode_is_counted_once(tmp_path, mode):
    spec = batch(mode, "Corridor", {"evaluation_interval": 3})
    sweep = train(spec, tmp_path)
    steps = 3 * (64 if mode == "NEXT_STEP" else 128)
    assert sweep.runs[["steps", "episodes", "score"]].iloc[0].tolist() == [steps, steps, 1]
    assert sweep.history["evaluation_score"].iloc[-1] == 1


def first_value(mode, **more):
    params = {"gamma": 0.5, "lr": 0.01, "lr_schedule": "linear", "schedule_steps": 4000}
    trainer = trainer_for(batch(mode, "CutAtTwo", params | {"num_epochs": 4} | more))
    for _ in range(40):
        trainer.iterate()
    net = trainer.algorithm.net
    first = torch.zeros(1, 1, 2 + (1 + net.memory_size if more else 0))
    first[..., 0] = 1
    return net.values(trainer.state["weights"], first).item()


@pytest.mark.parametrize("mode", MODES)
def test_a_truncated_episode_is_bootstrapped_from_its_own_last_observation(mode):
    """From the next episode's first one, the value would be 2/3."""
    assert first_value(mode) == pytest.approx(1, abs=0.05)


@pytest.mark.long
def test_an_lstm_sees_that_observation_with_the_same_memory_in_each_mode():
    first, *others = (first_value(mode, use_lstm=True, lstm_cell_size=8) for mode in MODES)
    assert others == pytest.approx([first] * 2, abs=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_it_stacks_and_extends_exactly(tmp_path, mode):
    params = {"normalize_observations": True, "action_mask": True}
    whole = train(batch(mode, "Menu", params, seeds=2), tmp_path / "whole")
    train(batch(mode, "Menu", params, seeds=[2], stop={"iterations": 1}), tmp_path / "parts")
    parts = train(batch(mode, "Menu", params, seeds=2), tmp_path / "parts")
    assert list(parts.runs["resumed"].fillna("no")) == ["no", "exactly"]
    assert learnt(parts).equals(learnt(whole))


def test_an_id_may_have_only_a_vector_entry_point(tmp_path, monkeypatch):
    entry = gym.envs.registration.EnvSpec("Batch-v0", vector_entry_point=written("batch_of"))
    monkeypatch.setitem(gym.registry, entry.id, entry)
    by_id = batch("SAME_STEP") | {"env": entry.id}
    assert history(by_id, tmp_path / "a") == history(batch("SAME_STEP"), tmp_path / "b")


def test_rllib_refuses_one_that_resets_at_once():
    with pytest.raises(BadInput, match="needs the fused engine"):
        prepare(batch("SAME_STEP", engine="rllib"))


def test_a_factory_that_fixes_the_number_of_envs_is_refused():
    with pytest.raises(BadInput, match="must take the keyword num_envs"):
        prepare(tiny(env=lambda: gym.make_vec("CartPole-v1", 2)))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Walker2d-v4"])
@pytest.mark.long
def test_envpools_envs_train_and_repeat_in_any_stack(tmp_path, env):
    spec = tiny({"num_envs_per_env_runner": 1}, env=f"envpool/{env}", stop={"iterations": 2})
    stacked = train(spec | {"seeds": 3}, tmp_path / "stacked")
    assert stacked.runs["score"].notna().all()
    assert len(set(fingerprints(stacked).values())) == 3
    alone = train(spec | {"seeds": [2]}, tmp_path / "alone")
    assert fingerprints(alone).items() <= fingerprints(stacked).items()


def test_a_misspelt_envpool_id_gets_the_right_one():
    with pytest.raises(BadInput, match="envpool/Hopper-v4"):
        prepare(tiny(env="envpool/Hoper-v4"))


def in_threes(num_envs, kind="Menu"):
    if num_envs % 3:
        raise ValueError("each table seats three")
    return batch_of(num_envs, "NEXT_STEP", kind)


def test_one_that_needs_a_multiple_of_three_trains_and_is_evaluated(tmp_path):
    params = {"num_envs_per_env_runner": 6, "evaluation_interval": 3, "evaluation_duration": 8}
    keys = {"final_evaluation": {"episodes": 4}}
    picky = train(tiny(params, env=in_threes, **keys), tmp_path / "picky")
    easy = train(batch("NEXT_STEP", "Menu", params, **keys), tmp_path / "easy")
    columns = ["fingerprint", "score", "evaluation_score"]
    assert picky.history[columns].equals(easy.history[columns])
    assert picky.runs["evaluation.score"][0] == easy.runs["evaluation.score"][0] > 0


def test_a_number_of_envs_that_it_refuses_is_named_before_the_sweep():
    message = r"seats three \(test_vectors.py:\d+\); it was given num_envs=4, which num_envs_per"
    with pytest.raises(BadInput, match=message):
        prepare(tiny(env=in_threes))
    searched = tiny({"num_envs_per_env_runner": {"grid": [3, 4, 6]}}, env=in_threes)
    assert [bool(each.refusals) for each in prepare(searched).configs] == [False, True, False]


def test_one_that_ignores_the_number_is_refused():
    with pytest.raises(BadInput, match="asked for 4 envs, and has 3"):
        prepare(tiny(env=lambda num_envs: in_threes(3)))


def test_init_finds_a_number_that_it_takes(monkeypatch):
    entry = gym.envs.registration.EnvSpec("Threes-v0", vector_entry_point=in_threes)
    monkeypatch.setitem(gym.registry, entry.id, entry)
    assert "  num_envs_per_env_runner: 9 " in first_spec(entry.id, "PPO")
