"""A wrapper whose statistics would start anew in an evaluation is refused."""

import pytest

from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import prepare_as_stored, tiny, tiny_replay

NORMALISE = "gymnasium.wrappers:NormalizeObservation"


def own(name):
    return f"tests.input_envs:{name}"


def batch(where):
    return {"env": own("normalised_batch"), "env_config": {"where": where}}


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"wrappers": [NORMALISE]}, "NormalizeObservation"),
        ({"wrappers": {"grid": [[], [NORMALISE]]}}, "NormalizeObservation"),
        ({"wrappers": [own("Whitened")]}, "Whitened"),
        ({"wrappers": [own("Centred"), own("Smoothed")]}, "Centred"),
        ({"env": own("normalised")}, "NormalizeObservation"),
        (
            {"env": own("normalised"), "params": {"env_config.moves": {"grid": [False, True]}}},
            "NormalizeObservation",
        ),
        (batch("outside"), "NormalizeObservation"),
        (batch("inside"), "NormalizeObservation"),
        (batch("by hand"), "Centred"),
        pytest.param(batch("in processes"), "NormalizeObservation", marks=pytest.mark.slow),
    ],
)
def test_it_is_refused_wherever_it_lies(keys, name):
    with pytest.raises(BadInput, match=f"wrapper {name} .*set normalize_observations: true"):
        prepare(tiny() | keys)


def test_an_algorithm_that_cannot_normalise_is_told_what_else_to_do():
    with pytest.raises(BadInput, match="scale by fixed numbers"):
        prepare(tiny_replay("SAC", wrappers=[NORMALISE]))


@pytest.mark.parametrize(
    "keys",
    [
        {"env": own("normalised"), "env_config": {"moves": False}},
        {"wrappers": ["gymnasium.wrappers:NormalizeReward", own("Smoothed")]},
        {"wrappers": [own("Noisy")]},
        {"wrappers": [{"use": own("Noisy"), "seed": 3}]},
    ],
)
def test_frozen_statistics_noise_and_a_short_memory_are_taken(keys):
    assert prepare(tiny() | keys).configs[0].refusals == ()


def test_a_stored_sweep_is_not_locked_out():
    assert prepare_as_stored(tiny(wrappers=[NORMALISE])).configs[0].refusals == ()
