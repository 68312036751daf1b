"""Saving an env never harms it, and a resume is exact or says that it is not."""

import gymnasium as gym
import pytest

import packtune
from packtune.envs.saving.pickles import saved_state, with_state
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import learnt, probe, tiny, train, training_for, written


@pytest.fixture
def workshop(tmp_path):
    """Makes specs for an env that works in folders of its own, and checks that none is left."""
    (root := tmp_path / "benches").mkdir()
    yield lambda name, params=None, **keys: tiny(
        params, env=written(name), env_config={"root": str(root)}, **keys
    )
    assert not list(root.iterdir())


def extended_and_whole(spec, out):
    train(spec | {"stop": {"iterations": 2}}, out / "extended")
    return [train(spec | {"stop": {"iterations": 4}}, out / name) for name in ("extended", "whole")]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Workshop", "Workshop holds something that its close() releases"),
        ("HalfSavedWorkshop", "does not go on as the original does"),
    ],
)
def test_an_env_with_a_folder_of_its_own_extends_inexactly(tmp_path, workshop, name, reason):
    run = extended_and_whole(workshop(name), tmp_path)[0].runs.iloc[0]
    assert (run["status"], run["iterations"], run["resumed"]) == ("finished", 4, "inexactly")
    assert reason in " ".join(run["notes"])


def test_with_get_state_and_set_state_it_extends_exactly(tmp_path, workshop):
    normalise = ["gymnasium.wrappers:NormalizeReward"]
    spec = workshop("SavedWorkshop", {"train_batch_size": 64}, wrappers=normalise)
    extended, whole = extended_and_whole(spec, tmp_path)
    assert extended.runs["resumed"].item() == "exactly"
    assert learnt(extended).equals(learnt(whole))


@pytest.mark.parametrize(("name", "moves"), [("Workshop", False), ("SavedWorkshop", True)])
def test_dividing_a_stack_harms_no_run(tmp_path, workshop, name, moves):
    training = training_for(workshop(name, seeds=2), tmp_path / "out")
    training.advance(1e-9)
    training.hand_over()
    assert training.done == moves
    training.advance(float("inf"))
    training.close(save=False)
    runs = train(workshop(name, seeds=2), tmp_path / "out").runs
    assert list(runs["status"]) == ["finished"] * 2


@pytest.mark.usefixtures("without_ray")
def test_nor_does_halving(tmp_path, workshop):
    search = {"method": "optuna", "samples": 2, "halving": {"factor": 2}}
    spec = workshop(
        "Workshop", {"lr": {"uniform": [1e-4, 0.01]}}, search=search, stop={"steps": 300}
    )
    assert "runs resume inexactly at each rung" in prepare(spec).warnings[0]
    runs = packtune.run(spec, tmp_path / "out").runs
    assert runs["error"].isna().all()
    assert runs["steps"].min() < 300 <= runs["steps"].max()


@pytest.mark.parametrize(
    ("env", "saving"),
    [
        ("CartPole-v1", "pickle"),
        ("Acrobot-v1", "pickle"),
        ("Hopper-v5", "state"),
        (probe("ForgetsItsState"), None),
    ],
)
def test_each_env_is_saved_in_the_way_that_suits_it(env, saving):
    assert prepare(tiny(env=env)).runs[0].env.facts.saving == saving


MUJOCO = ["HalfCheetah", "Walker2d", "Swimmer", "Humanoid", "Reacher", "Pusher", "InvertedPendulum"]


@pytest.mark.parametrize(
    "name", ["Ant", "Hopper", *(pytest.param(each, marks=pytest.mark.long) for each in MUJOCO)]
)
@pytest.mark.usefixtures("in_tmp_path")
def test_a_mujoco_env_goes_on_bit_for_bit_from_its_state(name):
    def play(env, actions):
        for action in actions:
            seen, reward, *ends, _ = env.step(action)
            yield seen.tobytes(), reward, ends
            if any(ends):
                yield env.reset()[0].tobytes()

    original, other = (gym.make(f"{name}-v5", max_episode_steps=70) for _ in range(2))
    original.reset(seed=1), original.action_space.seed(0)
    actions = [original.action_space.sample() for _ in range(150)]
    list(play(original, actions[:50]))
    restored = with_state(other, saved_state(original))
    assert list(play(restored, actions[50:])) == list(play(original, actions[50:]))


@pytest.mark.parametrize(
    "env", ["Hopper-v5", pytest.param("envpool/Hopper-v4", marks=pytest.mark.long)]
)
@pytest.mark.slow
def test_a_mujoco_run_extends_exactly(tmp_path, env):
    spec = tiny({"normalize_observations": True}, env=env)
    extended, whole = extended_and_whole(spec, tmp_path)
    assert extended.runs["resumed"].item() == "exactly"
    assert learnt(extended).equals(learnt(whole))
