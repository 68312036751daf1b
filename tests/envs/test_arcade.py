"""Real Atari and Procgen."""

import sys

import envpool.procgen
import numpy as np
import pytest

from packtune.envs.kinds import emulators
from packtune.envs.kinds.registry import kind_of
from packtune.errors import BadInput
from packtune.hyperparameters.values import GIB
from packtune.resources.machines.nodes import Node
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import EXAMPLES, learnt, tiny, train

PONG, MINER = EXAMPLES / "atari" / "pong-reduced.yaml", EXAMPLES / "procgen" / "miner-reduced.yaml"
SHRUNK = ["cnn_channels=[4, 4, 4]", "cnn_hidden=16", "num_envs_per_env_runner=2", "seeds=1"]
SHRUNK += ["train_batch_size=64", "schedule_steps=1000"]
TINY = {PONG: [*SHRUNK, "minibatch_size=32"], MINER: [*SHRUNK, "aux_minibatch_size=32"]}


@pytest.mark.parametrize("example", TINY, ids=["Pong", "miner"])
@pytest.mark.slow
@pytest.mark.long
def test_a_game_repeats_on_other_threads_and_resumes_exactly(tmp_path, example):
    whole = train(example, tmp_path / "whole", [*TINY[example], "stop={iterations: 4}"])
    for iterations in (2, 4):
        more = [f"stop={{iterations: {iterations}}}", "num_env_threads=2"]
        resumed = train(example, tmp_path / "cut", TINY[example] + more)
    assert resumed.runs["resumed"].item() == "exactly"
    assert learnt(resumed).equals(learnt(whole))
    assert whole.history["weights_hash"].is_unique


@pytest.mark.slow
@pytest.mark.long
def test_past_the_replay_limit_a_run_goes_on_inexactly(tmp_path, monkeypatch):
    monkeypatch.setattr(emulators, "MAX_LOGGED_STEPS", 50)
    for iterations in (1, 2):
        runs = train(MINER, tmp_path, [*TINY[MINER], f"stop={{iterations: {iterations}}}"]).runs
    assert (runs["resumed"].item(), runs["iterations"].item()) == ("inexactly", 2)


@pytest.mark.slow
def test_atari_gives_whole_games_unclipped_and_counts_lives():
    envs, actions = emulators.ArcadeEnvs("ALE/SpaceInvaders-v5", {}, 1), np.random.default_rng(0)
    lives, rewards, over = {envs.reset(seed=0)[1]["lives"].item()}, set(), False
    while not over:
        _, reward, over, _, info = envs.step(actions.integers(6, size=1))
        lives.add(info["lives"].item())
        rewards.add(reward.item())
    assert lives >= {1, 2, 3}
    assert max(rewards) >= 5


@pytest.mark.parametrize(
    ("env", "shape"), [("ale_py:ALE/Pong-v5", (4, 84, 84)), ("ale_py:Pong-v4", (210, 160, 3))]
)
def test_the_planner_and_the_engines_see_the_same_env(env, shape):
    env = prepare(tiny(env=env)).runs[0].env
    assert env.facts.shape == kind_of(env).spaces()[0].shape == shape


def test_images_that_no_cnn_sees_draw_a_warning():
    spec = {"env": "ALE/Pong-v5", "stop": {"iterations": 1}}
    assert (
        "flattened into an MLP"
        in prepare(spec | {"algorithm": "DQN", "engine": "rllib"}).warnings[0]
    )
    assert not prepare(spec).warnings


@pytest.mark.slow
def test_procgens_levels_follow_the_seed():
    envs = emulators.ArcadeEnvs("Procgen/MinerEasy-v0", {}, 2)
    first, other, again = (envs.reset(seed=seed)[0].tobytes() for seed in (5, 50, 5))
    assert first == again != other


def test_env_threads_count_in_the_trials_cpus():
    plan = prepare(PONG, ["num_env_threads=4", "seeds=5"]).plan([Node("node", 9, 0)])[1]
    assert (len(plan.placements), plan.limited_by, len(plan.trials)) == (2, "CPU", 5)


def test_the_planner_counts_ppgs_buffer_and_refuses_what_does_not_fit():
    prepared = prepare(EXAMPLES / "procgen" / "miner.yaml", ["num_gpus=0.5", "seeds=2"])
    images = 16 * 112 * 256 * 64 * 64 * 3
    assert (
        images
        < prepared.runs[0].params.host_buffer(prepared.runs[0].env.facts).size
        < 1.02 * images
    )

    def planned(memory):
        return prepared.plan([Node("node", 8, 1, memory=memory, gpu_memory=80 * GIB)])[1]

    assert (len(planned(20 * GIB).placements), planned(20 * GIB).limited_by) == (1, "memory")
    assert planned(20 * GIB).trials[0].bundles[0].memory > 11e9
    with pytest.raises(BadInput, match=r"n_pi.*buffer of n_pi batches takes 5.3 GiB"):
        planned(10 * GIB)
    assert "leaves 3.3 GiB for a checkpoint" in prepared.warnings[0]
    assert not prepare(EXAMPLES / "procgen" / "miner.yaml").warnings


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": "ALE/Pnog-v5"}, "did you mean 'ALE/Pong-v5'"),
        ({"env": "procgen/MinerEasy-v0"}, "did you mean 'Procgen/MinerEasy-v0'"),
        ({"env": "MinerEasy-v0"}, "games are named as in"),
        (
            {"env": "ALE/Pong-v5", "rllib": {"model_config": {"conv_activation": "relu"}}},
            "no effect",
        ),
        ({"env": "Procgen/Miner-v0"}, "Procgen/Miner"),
        ({"env": "ALE/Pong-v5", "env_config": {"episodic_life": True}}, "terminal_on_life_loss"),
        ({"env": "ALE/Pong-v5", "env_config": {"frame_skip": 4}}, "frame_skip"),
    ],
)
def test_bad_settings_name_their_cause(keys, message):
    with pytest.raises(BadInput, match=message):
        prepare(tiny(**keys))


@pytest.mark.parametrize(
    ("example", "library", "extra"), [(PONG, "ale_py", "atari"), (MINER, "envpool", "envpool")]
)
def test_a_missing_extra_is_named(monkeypatch, example, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(BadInput, match=rf"install packtune\[{extra}\]"):
        prepare(example)


def test_a_missing_qt_is_named(monkeypatch):
    """This is the state in which envpool's module is left without Qt."""
    monkeypatch.delattr(envpool.procgen, "ProcgenEnvSpec")
    monkeypatch.setattr(envpool.procgen, "_PROCGEN_IMPORT_ERROR", ImportError("libQt5Gui.so.5"))
    with pytest.raises(BadInput, match="install libqt5gui5"):
        prepare(MINER)
