"""Runs with hindsight replay stack, resume and learn, or are refused with the reason."""

import numpy as np
import pytest

import packtune
from packtune.cli.first_spec import first_spec
from packtune.engines.base import start_trainer
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.resources.run_time import modelled_time
from packtune.sweeps.preparation.preparing import prepare
from tests.goals.envs import Line
from tests.helpers import EXAMPLES, learnt, tiny_replay, train, trainer_for

BITS = f"{EXAMPLES}/goals/bit_flipping.py:BitFlipping"


def bits(params=None, algorithm="DQN", **keys):
    """Episodes differ in length, and iterations end in the middle of them."""
    spec = tiny_replay("DQN", {"her": True} | (params or {}), env=BITS, env_config={"bits": 4})
    return spec | {"algorithm": algorithm} | keys


def line(name="Line", params=None, algorithm="SAC", **keys):
    env = {"env": f"tests.goals.envs:{name}", "env_config": {"box": True, "length": 7}}
    return tiny_replay(algorithm, {"her": True} | (params or {}), **env | keys)


def weights_after(runs, iterations=4, saved=None):
    trainer = start_trainer(runs, Allocation(), saved or {}, StallWatch(60))
    for _ in range(iterations):
        results = trainer.iterate()
    trainer.close()
    return [results[run.key].weights.tobytes() for run in runs]


@pytest.mark.parametrize("compile_", ["auto", "eager"])
def test_a_run_has_the_same_bits_alone_and_beside_other_strategies(compile_):
    strategies = {"goal_selection_strategy": {"grid": ["future", "final", "episode"]}}
    runs = prepare(bits(strategies | {"compile": compile_}, seeds=2)).runs
    together = weights_after(runs)
    assert len(set(together)) == 6
    assert weights_after([runs[5], runs[2]]) == [together[5], together[2]]
    assert weights_after([runs[1]]) == [together[1]]


def extends_exactly(spec, tmp_path):
    for stop in (1, 3, 5):
        extended = train(spec, tmp_path / "extended", [f"stop.iterations={stop}"])
    whole = train(spec, tmp_path / "whole", ["stop.iterations=5"])
    assert set(extended.runs["resumed"]) == {"exactly"}
    assert learnt(extended).equals(learnt(whole))
    assert whole.history["critic_loss"].notna().any()


@pytest.mark.parametrize(
    "spec",
    [
        bits(seeds=2),
        line("ReadsInfo", algorithm="TD3"),
        bits(algorithm="tests.extending.own_algorithms:ConservativeDQN"),
    ],
    ids=["DQN", "info", "subclass"],
)
def test_a_run_resumes_exactly_in_the_middle_of_an_episode(tmp_path, spec):
    extends_exactly(spec, tmp_path)


def test_a_gpus_code_resumes_exactly(tmp_path, gpu_path):
    extends_exactly(line("ReadsInfo", seeds=2), tmp_path)


def test_a_resumed_run_remembers_that_its_env_goes_on_at_the_goal():
    (run,) = prepare(line(env_config={"box": True, "length": 20, "distance": 1})).runs
    trainer = start_trainer([run], Allocation(), {}, StallWatch(60))
    trainer.iterate(), trainer.iterate()
    assert trainer.save(run.key)["replay_parts"].unsettled["progress"]["ends_at_goal"] == -2
    assert weights_after([run], 3, {run.key: trainer.save(run.key)}) == weights_after([run], 5)


def test_a_resume_with_new_envs_takes_no_goal_from_their_episodes():
    params = {"goal_selection_strategy": "final", "replay_capacity": 999}
    (run,) = prepare(line(params=params)).runs
    trainer = start_trainer([run], Allocation(), {}, StallWatch(60))
    trainer.iterate()
    saved = {run.key: trainer.save(run.key) | {"envs": None}}
    resumed = start_trainer([run], Allocation(), saved, StallWatch(60))
    resumed.iterate()
    # Each env had played 7 steps, a reset, and then those that achieved 11 to 14.
    assert resumed.algorithm.replay.other_goals[0, 14:24, 0, 0].tolist() == [14] * 8 + [7] * 2


def test_the_saved_parts_never_hold_a_row_twice(tmp_path):
    spec = line(params={"replay_capacity": 999}, recovery={"checkpoint_seconds": 0})
    train(spec, tmp_path)
    parts = tmp_path.glob("checkpoints/*.replay/*")
    ranges = sorted(tuple(map(int, part.name.split("-")[:2])) for part in parts)
    assert ranges == [(0, 14), (14, 42), (42, 56), (56, 84)]


def test_an_exported_policy_needs_no_info(tmp_path):
    sweep = train(line("ReadsInfo"), tmp_path / "sweep")
    best = sweep.configs["config_id"][0]
    packtune.export(tmp_path / "sweep", tmp_path / "best", config_id=best, onnx=False)
    env = Line(box=True)
    assert packtune.load_policy(tmp_path / "best", env)(env.reset()[0]) in env.action_space


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (line(params={"n_step": 3}), "her needs n_step 1"),
        (line(engine="rllib"), "her=True needs the fused engine"),
        (tiny_replay("SAC", {"her": True}), "Dict with achieved_goal and desired_goal"),
        (line(wrappers=["gymnasium.wrappers:FlattenObservation"]), "outside all wrappers"),
        (line(wrappers=["tests.goals.envs:ShiftsGoals"]), "ShiftsGoals changes goals"),
        (line(wrappers=["tests.goals.envs:AddsBonus"]), "AddsBonus changes rewards"),
        (
            line(wrappers=[{"use": "gymnasium.wrappers:ClipReward", "max_reward": 99}]),
            "ClipReward changes rewards",
        ),
        (line("CannotJudge"), "no method compute_reward"),
        (line("ReadsItsOwnGoal"), "from its three arguments alone"),
        (line("IgnoresTheGoal"), "the same for every goal"),
        (line("ReadsText"), r"info\['x'\], which is 'b'"),
        (tiny_replay("DQN", {"her": True}, env="tests.goals.envs:lines"), "a vector env"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(spec, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec)


def test_a_wrapper_may_change_the_rest_of_an_observation():
    assert prepare(line(wrappers=["tests.goals.envs:ShiftsObservations"])).runs


def test_the_estimates_count_the_other_goals():
    plain, ours = (prepare(bits({"her": her})).configs[0] for her in (False, True))
    trainer = trainer_for(bits())
    trainer.iterate()
    tensors, facts = trainer.algorithm.replay.tensors, ours.env.facts
    sizes = [each.params.saved_buffer(facts, None)[0] for each in (plain, ours)]
    assert sizes[1] - sizes[0] == tensors["other_goals"].nbytes
    assert ours.params.replay_bytes(facts) > plain.params.replay_bytes(facts)
    assert modelled_time(ours, 1000).each > modelled_time(plain, 1000).each


def test_the_builtin_space_searches_no_n_step():
    search = {"space": "builtin", "method": "random", "samples": 8}
    spec = {"env": BITS, "algorithm": "DQN", "preset": "fast", "params": {"her": True}}
    configs = prepare(spec | {"search": search, "stop": {"steps": 9999}}).configs
    assert [(each.params.n_step, each.refusals) for each in configs] == [(1, ())] * 8


@pytest.mark.parametrize(
    ("env", "algorithm", "chosen", "objective"),
    [
        (BITS, None, "DQN", "is_success"),
        ("PointMaze_UMaze-v3", None, "SAC", "success"),
        (BITS, "PPO", "PPO", "is_success"),
    ],
    ids=["bits", "maze", "PPO"],
)
def test_init_turns_it_on_and_ranks_by_success(tmp_path, env, algorithm, chosen, objective):
    (path := tmp_path / "spec.yaml").write_text(first_spec(env, algorithm))
    prepared = prepare(path)
    params = prepared.configs[0].params
    assert (params.algorithm, getattr(params, "her", False)) == (chosen, chosen != "PPO")
    assert prepared.spec.search.objective == f"evaluation.{objective}"


def test_init_says_why_it_cannot(capsys):
    written = first_spec("tests.goals.envs:IgnoresTheGoal", None)
    assert ("algorithm: PPO" in written, "her:" in written) == (True, False)
    assert "no hindsight replay, as its compute_reward gives" in capsys.readouterr().err


@pytest.mark.very_long
def test_it_solves_15_bits_and_plain_dqn_does_not(tmp_path):
    spec, successes = EXAMPLES / "goals" / "bit_flipping.yaml", {}
    for her in ("true", "false"):
        runs = train(spec, tmp_path / her, [f"her={her}", "seeds=2"]).runs
        successes[her] = runs["evaluation.is_success"].to_numpy()
    assert np.min(successes["true"]) >= 0.95
    assert np.max(successes["false"]) <= 0.05
