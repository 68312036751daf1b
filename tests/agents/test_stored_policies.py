"""The policy of several agents is exported, loaded, started from, and played against."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import packtune
from packtune.engines.fused.agents.opponents import FunctionOpponent, fixed_opponent
from packtune.envs.failures import EnvFailure
from packtune.envs.kinds.registry import kind_of
from packtune.envs.spaces.actions import ActionDecoder, flat_action
from packtune.errors import BadInput
from packtune.store.runs.policies import read_exported_policy
from packtune.sweeps.preparation.preparing import prepare
from tests.agent_envs import Duel, Timed, Unlike
from tests.helpers import tiny, train

UNLIKE, DUEL = "tests.agent_envs:Unlike", "tests.agent_envs:Duel"


def exported(spec, folder, **job_options):
    train(spec, folder / "sweep", **job_options)
    return folder / "export", packtune.export(folder / "sweep", folder / "export", onnx=False)


@pytest.fixture(scope="module")
def echoing(tmp_path_factory):
    params = {"lr": 0.02, "gamma": 0.0, "central_value": True, "normalize_observations": True}
    spec = tiny(params, env=UNLIKE, stop={"iterations": 10})
    return exported(spec, tmp_path_factory.mktemp("echoing"))


@pytest.fixture(scope="module")
def duellist(tmp_path_factory):
    spec = tiny({"use_lstm": True, "lstm_cell_size": 8}, env=DUEL, self_play=True)
    return exported(spec | {"search": {"objective": "score"}}, tmp_path_factory.mktemp("duel"))[0]


def test_each_agent_acts_with_its_groups_policy(echoing):
    env = Unlike()
    policy, (seen, infos), earned = packtune.load_policy(echoing[0], env), env.reset(seed=0), []
    while env.agents:
        actions = {a: policy(seen[a], infos[a].get("action_mask"), agent=a) for a in env.agents}
        seen, rewards, _, _, infos = env.step(actions)
        earned += rewards.values()
    assert min(earned) > 0.75
    assert policy(0, [0, 1, 0], agent="chooser") == 1


def test_an_export_has_a_video_and_a_spec_but_no_rllib_script(echoing):
    folder, remarks = echoing
    assert {each.name for each in folder.iterdir()} == {
        "spec.yaml",
        "policy.safetensors",
        "policy.gif",
    }
    assert Image.open(folder / "policy.gif").n_frames == 6
    assert "there is no RLlib script for an env of several agents" in remarks
    assert prepare(folder / "spec.yaml").configs[0].params.central_value


@pytest.mark.long
def test_each_groups_onnx_file_acts_as_the_policy_does(echoing, tmp_path):
    import onnxruntime

    packtune.export(echoing[0].parent / "sweep", tmp_path)
    policy, seen = packtune.load_policy(tmp_path, Unlike()), np.ones((1, 1), np.float32)
    assert len(list(tmp_path.glob("policy.*.onnx"))) == 3
    session = onnxruntime.InferenceSession(tmp_path / "policy.pusher.onnx")
    (action,) = session.run(None, {"observation": seen})
    np.testing.assert_allclose(action[0], policy(seen[0], agent="pusher"), atol=1e-5)


@pytest.mark.long
def test_groups_that_differ_only_in_case_get_files_that_a_mac_keeps_apart(tmp_path):
    first, *others = Unlike().possible_agents
    groups = {"Red": [first], "red": others[:1], "blue": others[1:]}
    train(tiny({"agents": groups}, env=UNLIKE), tmp_path / "sweep")
    packtune.export(tmp_path / "sweep", tmp_path)
    assert len({each.name.lower() for each in tmp_path.glob("policy.*.onnx")}) == 3


def test_a_policy_that_does_not_suit_the_call_or_the_env_is_refused(echoing, duellist, tmp_path):
    policy = packtune.load_policy(duellist, Duel())
    for agent, message in [(None, "call it with agent="), ("c", "agent: ")]:
        with pytest.raises(BadInput, match=message):
            policy({}, agent=agent)
    with pytest.raises(BadInput, match="trained with masks"):
        policy(np.zeros(11), agent="a")
    with pytest.raises(BadInput, match="trained for several agents"):
        packtune.load_policy(duellist, gym.make("CartPole-v1"))
    with pytest.raises(BadInput, match="groups do not fit this env"):
        packtune.load_policy(echoing[0], Timed())
    single, _ = exported(tiny(), tmp_path)
    with pytest.raises(BadInput, match="trained for a single agent"):
        packtune.load_policy(single, Timed())
    with pytest.raises(BadInput, match="trained for a single agent"):
        prepare(tiny(env=UNLIKE, start_from=str(single)))


def test_a_run_starts_from_the_weights_of_all_groups(echoing, tmp_path):
    spec = tiny({"lr": 1e-9}, env=UNLIKE, start_from=str(echoing[0]), stop={"iterations": 1})
    heir, _ = exported(spec, tmp_path, start_from=echoing[0])
    before, after = (read_exported_policy(each).weights for each in (echoing[0], heir))
    assert before.keys() == after.keys()
    for name in (each for each in before if "moments" not in each):
        np.testing.assert_allclose(after[name], before[name], atol=1e-5)


def opponent_of(opponent):
    run = prepare(tiny(env=DUEL, self_play={"opponent": opponent})).runs[0]
    return fixed_opponent(run, list(kind_of(run.env).agent_spaces().values()))


def test_an_exported_opponent_acts_as_the_loaded_policy_and_each_agent_has_a_memory(duellist):
    opponent, env = opponent_of(str(duellist)), Duel()
    policy, memory = packtune.load_policy(duellist, env), np.zeros((2, opponent.memory_size), "f4")
    generator, actions = np.random.default_rng(0), set()
    for place in generator.integers(2, size=40):
        seen = {
            "observation": generator.normal(0, 30, 8).astype("f4"),
            "action_mask": np.ones(3, "i1"),
        }
        flat = gym.spaces.flatten(env.observation_space("a"), seen).astype("f4")
        (action,) = opponent.act(place, flat, np.ones(3, bool), memory[place], 0)
        assert action == policy(seen, agent="ab"[place])
        actions.add(action)
    assert len(actions) > 1
    assert memory.any(axis=1).all()


def highest(observation, agent, action_mask):
    assert (observation["action_mask"] == action_mask).all()
    assert action_mask[2] == (agent == "a")
    return np.flatnonzero(action_mask)[-1]


@pytest.mark.long
def test_a_run_loses_more_often_to_a_better_function(tmp_path):
    def score(opponent, out):
        spec = tiny({"lr": 1e-9}, env=DUEL, self_play={"opponent": opponent}, seeds=1)
        return train(spec, tmp_path / out).runs["score"].item()

    assert score(highest, "strong") < score(lambda observation: 0, "weak")


def test_a_functions_chance_comes_from_the_seed_and_leaves_the_generators_as_they_were():
    def drawing(observation):
        return [random.random(), np.random.rand(), torch.rand(()).item()]

    spaces = [(gym.spaces.Discrete(1), gym.spaces.Box(0, 1, (3,)))]
    opponent, nothing = FunctionOpponent(drawing, ["a"], spaces), np.ones(0, bool)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, again, other = (opponent.act(0, np.ones(1), nothing, nothing, s) for s in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).all()
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize(
    ("opponent", "message"),
    [
        (lambda observation: 2, "for b, the opponent returned 2, which the mask forbids"),
        (lambda observation: 0.5, r"returned 0.5; it should return an action in Discrete\(3\)"),
        (lambda observation: None, "returned None"),
        (lambda observation: 1 / 0, "the opponent raised ZeroDivisionError"),
        ("nowhere", "nowhere"),
    ],
)
def test_a_faulty_opponent_is_refused_before_anything_starts(opponent, message):
    with pytest.raises(BadInput, match=message):
        opponent_of(opponent)


def test_an_opponent_of_another_env_is_refused(echoing):
    with pytest.raises(BadInput, match="do not fit this env"):
        opponent_of(str(echoing[0]))


def test_a_fault_in_play_fails_the_run():
    spaces = [(gym.spaces.Discrete(1), gym.spaces.Discrete(2))]
    with pytest.raises(EnvFailure, match="returned 2"):
        FunctionOpponent(lambda seen: 2, ["a"], spaces).act(
            0, np.ones(1), np.ones(2), np.ones(0), 0
        )


@given(st.integers(0, 2**32 - 1))
def test_a_flat_action_decodes_to_the_action(seed):
    spaces = gym.spaces
    parts = spaces.Box(-1, 2, (2, 1)), spaces.MultiBinary(2), spaces.Box(0, 5, (1,), int)
    space = spaces.Dict(a=spaces.Tuple(parts), b=spaces.Discrete(3, start=-1), seed=seed)
    action = space.sample()
    (decoded,) = ActionDecoder(space).each(flat_action(space, action)[None])
    assert spaces.flatten(space, decoded).tolist() == spaces.flatten(space, action).tolist()
    assert flat_action(space, action | {"b": 2}) is None
