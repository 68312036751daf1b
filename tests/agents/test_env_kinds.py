"""The envs of PettingZoo and VMAS give the step of envs/agents/layout.py, and resume exactly."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from packtune.envs.agents.layout import AGENTS, FINAL_STATE, STATE, AgentLayout
from packtune.envs.agents.playing import wanted_for_play
from packtune.envs.failures import EnvMistake
from packtune.envs.inspection.catalog import examine
from packtune.envs.inspection.reward_checks import rewards_differ
from packtune.envs.kinds.registry import kind_of
from packtune.envs.processes.host import EnvProcesses
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.metrics import METRICS, wanted_info
from packtune.envs.stepping.run_envs import FINAL, EnvsWanted
from packtune.errors import BadInput
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.schema.metrics import Metric
from packtune.search_spaces.schema.wrappers import Wrapper
from packtune.store.files.unpickling import DATA, unpickled
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import ROOT, tiny

long = pytest.mark.long


def examined(name, settings=None, **keys):
    reference = f"tests.agent_envs:{name}" if name.isidentifier() else name
    env = RunEnv(reference, ROOT, settings or {}, **keys)
    return replace(env, facts=examine(env, 60))


def steps_of(env, count):
    """The arrays of one env after its reset, and after each of these steps with the action 0."""
    layout = AgentLayout(env.facts)
    wanted = EnvsWanted(1, layout.features, info=layout.info(True, True) | wanted_info(env.metrics))
    out, actions = wanted.blank(), np.eye(1, layout.entries, dtype=np.float32)
    with closing(kind_of(env).open(wanted, None, range(1))) as envs:
        for step in range(count + 1):
            envs.step(actions, out) if step else envs.reset(0, out)
            yield {"seen": out.observations[0].copy(), "outcome": out.outcomes[0].item()} | {
                name: each[0].copy() for name, each in out.info.items()
            }


def column(steps, name):
    return [step[AGENTS][name].astype(int).tolist() for step in steps]


@pytest.mark.parametrize("name", ["Turns", "AbruptTurns"])
@pytest.mark.parametrize("truncates", [False, True])
def test_in_turns_an_agent_gets_all_that_it_earned_since_it_last_acted(name, truncates):
    steps = list(steps_of(examined(name, {"truncates": truncates}), 4))
    assert column(steps, "due") == [[1, 0], [0, 1], [0, 1], [1, 0], [1, 0]]
    assert column(steps, "reward") == [[0, 0], [0, -2], [0, -20], [111, 0], [1000, -2200]]
    assert column(steps, "truncated" if truncates else "terminated") == [[0, 0]] * 4 + [[1, 1]]
    assert column(steps, "terminated" if truncates else "truncated") == [[0, 0]] * 5
    assert steps[4]["outcome"] == (-1200, -1200, not truncates, truncates)
    assert steps[4]["seen"][:8].argmax() == 0
    assert np.flatnonzero(steps[4][FINAL]).tolist() == [4, 12] * truncates


@pytest.mark.parametrize("vanishes", [False, True])
def test_agents_die_and_join(vanishes):
    metrics = Metric("pay"), Metric("young", "sum", agents=(1, 2))
    steps = list(steps_of(examined("Lives", {"vanishes": vanishes}, metrics=metrics), 4))
    assert column(steps, "due") == [[1, 1, 0], [1, 1, 1], [1, 0, 1], [1, 0, 1], [1, 1, 0]]
    assert column(steps[1:], "reward") == [[1, 10, 0], [1, 10, 100], [1, 0, 100], [1, 0, 100]]
    assert column(steps[1:], "terminated") == [[0, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]]
    assert column(steps[3:], "truncated") == [[0, 0, 0], [1, 0, 1]]
    assert [step[METRICS].tolist() for step in steps[1::2]] == [[37, 10], [50.5, 100]]
    assert np.flatnonzero(steps[3][STATE]).tolist() == [3, 19]
    assert np.flatnonzero(steps[4][FINAL_STATE]).tolist() == [4, 20]
    assert np.flatnonzero(steps[4][STATE]).tolist() == [0, 8]


def test_an_envs_own_state_is_used():
    *_, before, last = steps_of(examined("Timed"), 3)
    states = before[STATE], last[FINAL_STATE], last[STATE]
    assert [each.tolist() for each in states] == [[2, 1, 2], [3, 1, 2], [0, 1, 2]]


def test_each_agent_has_its_own_spaces_and_mask():
    env = examined("Unlike")
    own = [(a.name, a.facts.choices, a.facts.axes, a.facts.mask_source) for a in env.facts.agents]
    assert own == [
        ("chooser", (3,), 0, "info"),
        ("pusher", (), 2, None),
        ("dialler", (2, 2), 0, None),
    ]
    assert next(steps_of(env, 0))[MASK].tolist() == [1, 1, 0, 1, 1, 1, 1]
    assert (env.facts.mask_source, env.facts.state_size, env.facts.mistake) == ("info", 6, None)


def test_a_wrapper_may_change_how_the_agents_act():
    wrappers = (Wrapper("pettingzoo.utils:parallel_to_aec"),)
    steps = list(steps_of(examined("Timed", wrappers=wrappers), 4))
    assert column(steps, "due") == [[1, 0], [0, 1]] * 2 + [[1, 0]]
    assert column(steps, "reward") == [[0, 0], [0, 0], [1, 0], [0, 2], [1, 0]]


@pytest.mark.parametrize(
    ("name", "takes_turns", "is_contest", "is_zero_sum", "saving"),
    [
        ("pettingzoo.classic.tictactoe_v3:env", True, True, True, "pickle"),
        ("classic/connect_four_v3", True, True, True, "replay"),
        ("classic/rps_v2", False, True, True, "replay"),
        ("mpe2.simple_spread_v4:parallel_env", False, False, False, "replay"),
        ("Unsavable", False, False, False, None),
        ("mpe/simple_tag_v4", False, True, False, "replay"),
        pytest.param("mpe2.simple_tag_v4:env", True, True, False, "replay", marks=long),
        pytest.param("mpe/simple_adversary_v3", False, True, False, "replay", marks=long),
        pytest.param("classic/go_v6", True, True, True, "replay", marks=long),
        pytest.param("sisl/multiwalker_v10", False, False, False, "replay", marks=long),
        # Its clock for new zombies runs on through a reset.
        pytest.param(
            "butterfly/knights_archers_zombies_v11", False, False, False, None, marks=long
        ),
        pytest.param("vmas/navigation", False, False, False, "state", marks=long),
        pytest.param("vmas/simple_tag", False, True, False, "state", marks=long),
    ],
)
def test_the_facts_of_the_usual_envs(name, takes_turns, is_contest, is_zero_sum, saving):
    if not name.startswith(("mpe2.", "vmas", "Unsavable")):
        pytest.importorskip("pettingzoo", "1.27", "earlier ones have no registry, and other envs")
    facts = examined(name).facts
    assert (facts.mistake, facts.trouble) == (None, None)
    found = facts.takes_turns, facts.is_contest, facts.is_zero_sum, facts.saving
    assert found == (takes_turns, is_contest, is_zero_sum, saving)
    assert bool(facts.why_unsaved) == (saving is None)


def played(envs, out, actions, steps):
    seen = []
    for _ in range(steps):
        envs.step(actions, out)
        seen.append(b"".join(each.tobytes() for each in out.arrays))
    return seen


def copy_of(out, wanted):
    copy = wanted.blank()
    for target, source in zip(copy.arrays, out.arrays, strict=True):
        target[...] = source
    return copy


@pytest.mark.parametrize("name", [pytest.param("Unlike", marks=long), "Unpicklable"])
def test_envs_go_on_from_a_save_also_in_other_processes_and_a_held_one_stays(name):
    env = examined(name)
    wanted = wanted_for_play(env.facts, 3, state=True)
    out, actions = wanted.blank(), np.ones((3, AgentLayout(env.facts).entries), np.float32)
    with closing(kind_of(env).open(wanted, None, range(3))) as envs:
        envs.reset(7, out)
        played(envs, out, actions, 7)
        saved, then = envs.save(), copy_of(out, wanted)
        actions[1, 0] = 0
        expected = played(envs, out, actions, 12)
    assert out.observations[1].tobytes() == then.observations[1].tobytes()
    assert len(set(expected[2::5])) > 1, "each episode has cues of its own"
    with closing(EnvProcesses(env, 2, 60)) as host, closing(host.open("", wanted, saved)) as envs:
        assert played(envs, then, actions, 12) == expected


def test_a_log_is_plain_data_and_a_replay_that_goes_otherwise_is_refused():
    env = examined("Unpicklable")
    with kind_of(env).player(4) as player:
        player.reset()
        player.step()
        saved = player.envs.save()
    assert len(unpickled(saved[0].content, DATA)) == 4
    other = replace(env, reference="tests.agent_envs:Unsavable")
    with pytest.raises(EnvMistake, match="went otherwise"):
        kind_of(other).open(wanted_for_play(env.facts, 4), saved, range(4))


@pytest.mark.slow
def test_a_vmas_env_has_generators_of_its_own_and_resets_each_env_by_itself():
    metrics = Metric("pos_rew"), Metric("first", "sum", agents=(0,))
    env = examined("vmas_balance", {"max_steps": 3}, metrics=metrics)
    kind, layout = kind_of(env), AgentLayout(env.facts)
    wanted = EnvsWanted(2, layout.features, info=layout.info(False, True) | wanted_info(metrics))
    actions = np.ones((2, layout.entries), np.float32)
    (alone, out), (beside, own), (other, others) = (
        (kind.open(wanted, None, range(2)), wanted.blank()) for _ in range(3)
    )
    alone.reset(1, out)
    expected = played(alone, out, actions, 7)
    beside.reset(1, own)
    other.reset(2, others)
    found = played(beside, own, actions, 2)
    played(other, others, actions, 4)
    assert found + played(kind.open(wanted, beside.save(), range(2)), own, actions, 5) == expected

    alone.inner.steps[0] = 2
    alone.step(actions, out)
    assert out.info[AGENTS]["truncated"].tolist() == [[True] * 3, [False] * 3]
    assert alone.inner.steps.tolist() == [0, 2]
    assert (out.info[FINAL][0] != out.observations[0]).any()
    assert (out.info[STATE] == out.observations).all()
    assert (out.info[METRICS][:, 1] == out.info[AGENTS]["reward"][:, 0]).all()
    assert np.isfinite(out.info[METRICS]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("vmas_balance", {}, "needs a time limit"),
        ("vmas/balanse", {}, "did you mean 'balance'"),
        ("vmas/balance", {"n_agent": 2}, "no use for the settings {'n_agent': 2}"),
        ("vmas/balance", {"num_envs": 2}, "num_envs_per_env_runner"),
        ("classic/tictaktoe_v3", {}, "did you mean 'classic/tictactoe_v3'"),
        ("mpe2.simple_spread_v1:parallel_env", {}, "did you mean 'mpe2.simple_spread_v"),
        ("Faulty", {"fault": "nobody"}, "possible_agents should list"),
    ],
)
def test_an_env_that_cannot_be_built_says_why(name, settings, message):
    with pytest.raises(BadInput, match=message):
        examined(name, settings)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("old", "step returned 4 values; it should return 5 dicts"),
        ("flag", "False as its terminations"),
        ("shape", "for two, the env gave an observation of the shape (3,)"),
        ("unseen", "no observation for two"),
        ("stranger", "'three' is one of the env's agents; it should be in possible_agents"),
        ("text", "for two, step returned '1' as its reward"),
        ("nan", "nan in the reward of two"),
        (None, "a has ended, and step(None) left it"),
    ],
)
def test_a_breach_of_the_api_is_a_mistake(fault, message):
    env = examined("Faulty", {"fault": fault}) if fault else examined("Undead")
    assert message in env.facts.mistake
    assert fault == "nan" or "agent_envs.py:" in env.facts.mistake


def test_the_checks_of_metrics_and_rewards_play_several_agents():
    assert prepare(tiny(env="tests.agent_envs:Lives", metrics=["pay"])).configs
    with pytest.raises(BadInput, match="did you mean 'pay'"):
        prepare(tiny(env="tests.agent_envs:Lives", metrics=["pays"]))
    usual, generous = examined("Timed"), examined("Timed", {"pay": 2})
    assert rewards_differ([usual, generous], 60)
    assert not rewards_differ([usual, usual], 60)
    assert kind_of(usual).timing().episode_steps == 3


def test_neither_library_is_imported_for_another_env():
    code = (
        "import sys, packtune.envs.kinds.registry; print({'vmas', 'pettingzoo'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
