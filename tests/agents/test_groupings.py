"""How `agents` divides an env's agents, on made-up facts."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.hyperparameters.algorithms.ppo import PPOParams
from packtune.hyperparameters.env_facts import Agent, EnvFacts
from packtune.hyperparameters.groups.groupings import grouping_faults, members_of, usual_grouping

VECTOR = EnvFacts(4, "discrete", 3, shape=(4,))
BOX = EnvFacts(4, "continuous", 2, shape=(4,))
GRID, FRAMES = VECTOR.seeing((7, 7, 2)), VECTOR.seeing((84, 84, 1), uint8=True)
MASKED = replace(VECTOR, mask_source="info")


def env_of(**agents):
    each = tuple(Agent(name, own) for name, own in agents.items())
    return replace(each[0].facts, agents=each, state_size=9)


def reasons(env, **values):
    return [each.reason for each in PPOParams(values).refusals(env)]


NAMES = st.builds(
    str.__add__,
    st.sampled_from(["", "a", "agent", "agent_leader", "a*", "[a]", "red team"]),
    st.sampled_from(["", "0", "_0", "_1", "-2", "_10"]),
).filter(bool)
ENVS = st.dictionaries(NAMES, st.sampled_from([VECTOR, VECTOR, BOX]), min_size=1, max_size=6).map(
    lambda agents: env_of(**agents)
)


@given(ENVS)
def test_the_default_puts_each_agent_into_one_group_of_equal_spaces(env):
    grouping = usual_grouping(env)
    members = members_of(grouping, env).values()
    assert sorted(place for own in members for place in own) == list(range(len(env.agents)))
    assert all(env.agents[at].facts == env.agents[own[0]].facts for own in members for at in own)
    assert not list(grouping_faults(grouping, env))
    assert PPOParams.declared["agents"].validated(grouping) == grouping


@given(ENVS, st.data())
def test_named_groups_are_valid_just_where_they_divide_the_agents_by_their_spaces(env, data):
    names, facts = zip(*env.agents, strict=True)
    lists = st.lists(st.sampled_from(names), min_size=1, unique=True)
    grouping = data.draw(st.dictionaries(st.sampled_from("xyz"), lists, min_size=1))
    divides = sorted(name for own in grouping.values() for name in own) == sorted(names)
    fits = all(len({facts[names.index(n)] for n in own}) == 1 for own in grouping.values())
    assert (not list(grouping_faults(grouping, env))) == (divides and fits)
    if divides:
        backwards = {group: own[::-1] for group, own in reversed(grouping.items())}
        assert list(members_of(backwards, env).items()) == list(members_of(grouping, env).items())


@pytest.mark.parametrize(
    ("agents", "expected"),
    [
        ({"player_1": VECTOR, "player_2": VECTOR}, "shared"),
        ({"0": VECTOR, "1": MASKED}, "shared"),
        ({"bot_0": VECTOR, "bot_1": BOX}, "each"),
        ({"boss": BOX, "bot_0": VECTOR, "bot_1": VECTOR}, {"boss": ["boss"], "bot": ["bot_*"]}),
        ({"a_0": BOX, "a_1": BOX, "a_b_0": BOX}, {"a": ["a_0", "a_1"], "a_b": ["a_b_0"]}),
    ],
)
def test_the_default_follows_names_and_spaces(agents, expected):
    assert usual_grouping(env_of(**agents)) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"agents": {"a": ["bot_*"]}}, "no group has boss"),
        ({"agents": {"a": ["b*"], "b": ["boss"]}}, "boss is in the groups a and b"),
        ({"agents": {"a": ["bot*"], "b": ["boss", "bos"]}}, "'bos', in the group b, matches none"),
        ({"agents": "shared"}, "one has a Box of 2, and the other a choice of 3"),
        ({"central_value": True, "vf_share_layers": True}, "cannot share an encoder"),
        ({"terminal_on_life_loss": True}, "terminal_on_life_loss: true is not available"),
        ({"evaluation_video": True}, "evaluation_video: true is not available"),
        ({"adaptive_gamma": True, "self_play.pool": 4}, "say nothing under self_play"),
        ({"action_mask": True}, "the env gives no mask"),
    ],
)
def test_a_refusal_names_its_cause(values, message):
    env = env_of(boss=BOX, bot_0=VECTOR, bot_1=VECTOR)
    assert not reasons(env)
    assert message in "".join(reasons(env, **values))


def test_a_minibatch_counts_the_samples_of_all_agents_of_a_group():
    env = env_of(a_0=VECTOR, a_1=VECTOR)
    assert not reasons(env, train_batch_size=100, minibatch_size=200)
    assert "above the 200 samples" in reasons(env, train_batch_size=100, minibatch_size=201)[0]


def test_self_play_needs_two_sides():
    assert "two sides" in reasons(env_of(only=VECTOR), **{"self_play.pool": 4})[0]
    assert not reasons(env_of(a_0=VECTOR, a_1=VECTOR), **{"self_play.pool": 4})


def test_a_mask_or_a_setting_of_box_actions_needs_only_one_group():
    assert not reasons(env_of(a=BOX, b=MASKED, c=VECTOR), action_mask=True, free_log_std=True)
    assert "needs an env with Box" in reasons(env_of(a=VECTOR, b=MASKED), free_log_std=True)[0]


def test_a_model_must_suit_every_group():
    mixed = env_of(a=GRID, b=VECTOR)
    assert "model" not in PPOParams.defaults_for_env(mixed)
    assert PPOParams.defaults_for_env(env_of(a=GRID, b=GRID))["model"] == "small_cnn"
    (reason,) = reasons(mixed, model="small_cnn", cnn_channels=[16])
    assert reason.startswith("for the group b, model=small_cnn needs images")
    assert "large images" in reasons(env_of(a=VECTOR, b=FRAMES), central_value=True)[0]
