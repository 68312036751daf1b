import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from packtune.engines.base import start_trainer
from packtune.engines.trainer import Allocation
from packtune.envs import granted_gpu
from packtune.envs.granted_gpu import DeviceError
from packtune.envs.kinds.registry import kind_of
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import BY_SCORE, probe, tiny, train

GPU_ENV = "packtune/GpuCartPole-v0"


@pytest.fixture
def granted(monkeypatch):
    monkeypatch.setattr(granted_gpu, "granted_ids", lambda: [1])
    monkeypatch.setattr(granted_gpu, "_simulated", True)


@pytest.mark.usefixtures("granted")
def test_the_gpu_env_follows_cartpole_step_for_step():
    ours, theirs, endings = gym.make(GPU_ENV), gym.make("CartPole-v1"), set()
    for seed in range(6):
        ours.reset(seed=seed)
        expected, _ = theirs.reset(seed=seed)
        random, ended = np.random.default_rng(seed), False
        while not ended:
            rows = ours.unwrapped.rows
            ours.unwrapped.rows = rows._replace(state=torch.tensor(expected)[None])
            balancing = int(expected @ [0.1, 0.5, 10, 2] > 0)
            action = balancing if seed % 2 else int(random.integers(2))
            (found, *outcome, _), (expected, *wanted, _) = ours.step(action), theirs.step(action)
            np.testing.assert_allclose(found, expected, atol=1e-6)
            assert outcome == wanted
            ended = any(wanted[1:])
        endings.add(tuple(wanted[1:]))
    assert endings == {(True, False), (False, True)}


@pytest.mark.usefixtures("granted")
@pytest.mark.filterwarnings("ignore:.*infinity")
def test_the_gpu_env_passes_gymnasiums_checker_and_has_a_vector_form():
    check_env(gym.make(GPU_ENV).unwrapped, skip_render_check=True)
    envs = gym.make_vec(GPU_ENV, 3)
    envs.reset(seed=0)
    steps = [envs.step(np.ones(3, int)) for _ in range(14)]
    fall = next(index for index, step in enumerate(steps) if step[2][0])
    observations, rewards, terminated, *_ = steps[fall + 1]
    assert (rewards[0], terminated[0]) == (0, False)
    assert np.abs(observations[0]).max() <= 0.05


@pytest.mark.parametrize("name", ["Pendulum-v1", "Acrobot-v1"])
def test_the_other_torch_envs_follow_gymnasium_step_for_step(name):
    ours, theirs = gym.make(f"packtune/{name}"), gym.make(name)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    ours.reset(seed=0), theirs.reset(seed=0)
    ended = False
    while not ended:
        state = torch.tensor(theirs.unwrapped.state, dtype=torch.float32)[None]
        theirs.unwrapped.state = state[0].double().numpy()
        state[:, 0] = (state[:, 0] + np.pi) % (2 * np.pi) - np.pi
        ours.unwrapped.rows = ours.unwrapped.rows._replace(state=state)
        # Pushing along the swing pumps in energy, and so visits the whole range of states.
        along = np.sign(theirs.unwrapped.state[-1])
        action = int(1 + along) if name == "Acrobot-v1" else np.float32([1.5 * along])
        found, expected = ours.step(action), theirs.step(action)
        np.testing.assert_allclose([*found[0], found[1]], [*expected[0], expected[1]], atol=1e-4)
        assert found[2:4] == expected[2:4]
        ended = any(expected[2:4])
    assert expected[2] == (name == "Acrobot-v1")


def test_the_gpu_env_names_the_setting_that_it_lacks():
    with pytest.raises(DeviceError, match="set num_gpus_per_env_runner above 0"):
        gym.make(GPU_ENV)
    with pytest.raises(BadInput, match="set num_gpus_per_env_runner above 0"):
        prepare(tiny({"num_gpus": 0.5, "num_env_runners": 1}, env=GPU_ENV))
    with pytest.raises(BadInput, match="set num_gpus above 0"):
        prepare(tiny(env=GPU_ENV))


@pytest.mark.parametrize(
    ("env", "form"), [("CartPole-v1", "CartPoleVectorEnv"), ("Acrobot-v1", "TimeLimit")]
)
def test_a_native_vector_env_is_used_where_there_is_one(env, form):
    assert type(kind_of(prepare(tiny(env=env)).runs[0].env).sample()).__name__ == form


@pytest.mark.parametrize(
    "env", [probe("Corridor"), probe("TakesOneDict"), "tests.probe_envs:Corridor"]
)
def test_env_config_reaches_an_env_from_a_file_or_a_module(env):
    assert prepare(tiny(env=env, env_config={"length": 6})).runs[0].env.facts.observation_size == 7


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1", "MountainCarContinuous-v0"])
def test_any_flattenable_observation_trains(tmp_path, env):
    run = train(tiny(env=env), tmp_path).runs.iloc[0]
    assert (run["status"], run["iterations"]) == ("finished", 3)


def test_an_env_that_calls_ray_starts_none(tmp_path):
    (tmp_path / "eager.py").write_text("import ray\ndef make():\n    ray.get_actor('nobody')\n")
    with pytest.raises(BadInput, match="building the env raised"):
        prepare(tiny(env=f"{tmp_path}/eager.py:make"))


def test_a_searched_setting_may_change_the_spaces():
    spec = tiny({"env_config.length": {"grid": [2, 5]}}, env=probe("Corridor"), search=BY_SCORE)
    prepared = prepare(spec)
    for run in prepared.runs:
        (progress,) = start_trainer([run], Allocation(), {}, StallWatch(60)).iterate().values()
        assert set(progress.episodes.tolist()) == {(1, run.env.settings["length"])}
