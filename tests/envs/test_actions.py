"""An env never gets an action outside its space."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from hypothesis import given
from hypothesis import strategies as st

from packtune.envs.spaces.actions import ActionDecoder, axes_of, choices_of
from packtune.envs.spaces.observations import observation_writer
from packtune.errors import BadInput

SHAPES = st.sampled_from([(), (1,), (3,), (2, 2)])


@st.composite
def boxes(draw):
    dtype = draw(st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int64]))
    low = draw(st.integers(0, 100)) + (0.1 if np.issubdtype(dtype, np.floating) else 0)
    high = low + draw(st.sampled_from([0, 1, 7] if dtype == np.uint8 else [0, 1, 7, np.inf]))
    return Box(low, high, draw(SHAPES), dtype)


@st.composite
def multi_discretes(draw):
    shape = draw(SHAPES.filter(bool))
    numbers = st.lists(st.integers(1, 4), min_size=math.prod(shape), max_size=math.prod(shape))
    sizes, starts = (np.reshape(draw(numbers), shape) for _ in range(2))
    return MultiDiscrete(sizes, start=starts - 2)


SPACES = st.recursive(
    st.builds(Discrete, st.integers(1, 5), start=st.integers(-9, 9))
    | multi_discretes()
    | st.builds(MultiBinary, SHAPES.filter(bool))
    | boxes(),
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from("zab"), parts, min_size=1).map(Dict)
    ),
    max_leaves=5,
)


@given(SPACES, st.sampled_from([0.3, 1, 1e6, 1e30]))
def test_any_flat_action_becomes_one_of_the_space(space, spread):
    random, (low, high, centre, radius) = np.random.default_rng(0), axes_of(space)
    choices = np.array([random.integers(n, size=9) for n in choices_of(space)]).reshape(-1, 9).T
    axes = centre + radius * spread * random.normal(size=(9, len(low)))
    flat = np.hstack([choices, axes.clip(low, high)]).astype(np.float32)
    decoder = ActionDecoder(space)
    assert all(action in space for action in decoder.each(flat))
    assert len(decoder.each(flat)) == 9
    batched = gym.vector.utils.batch_space(space, 9)
    assert decoder.batch(flat) in batched


@given(SPACES)
def test_an_observation_is_laid_out_as_gymnasium_flattens_it(space):
    space.seed(0)
    observation, row = space.sample(), np.full(gym.spaces.flatdim(space), np.nan)
    observation_writer(space)(observation, row)
    np.testing.assert_array_equal(row, gym.spaces.flatten(space, observation))


def test_choices_come_before_axes_whatever_their_order_in_the_space():
    space = Tuple([Box(0, 9, (2,)), Discrete(3, start=10), Dict(b=Box(0, 9, ()), a=MultiBinary(2))])
    ((first, second, third),) = ActionDecoder(space).each(np.float32([[2, 1, 0, 4, 5, 6]]))
    assert (first.tolist(), second, third["a"].tolist(), third["b"]) == ([4, 5], 12, [1, 0], 6)


def test_each_whole_number_of_a_box_gets_an_equal_part_of_the_policys_range():
    space = Box(-1, 2, (1,), np.int64)
    _, _, centre, radius = axes_of(space)
    flat = centre + radius * np.linspace(-0.999, 0.999, 400)[:, None]
    assert np.bincount(ActionDecoder(space).batch(flat).ravel() + 1).tolist() == [100] * 4


@pytest.mark.parametrize("space", [Text(3), Dict(a=Sequence(Discrete(2)))])
def test_a_space_with_no_flat_form_is_refused_by_name(space):
    with pytest.raises(BadInput, match=r"holds (Text|Sequence).*may be Discrete"):
        choices_of(space)
