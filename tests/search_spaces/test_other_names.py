"""A name from another tool gets ours, and no suggestion is better than a wrong one."""

import pytest

from packtune.errors import BadInput
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.search_spaces.reading.other_tools import OUR_KEYS, OUR_PARAMETERS, parameter_in
from packtune.search_spaces.schema.spec import KEYS
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import tiny


def refusal(spec):
    with pytest.raises(BadInput) as refused:
        prepare(spec)
    return str(refused.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("learning_rate", "lr"),
        ("n_steps", "train_batch_size"),
        ("n_envs", "num_envs_per_env_runner"),
        ("max_grad_norm", "grad_clip"),
        ("update-epochs", "num_epochs"),
        ("num_workers", "num_env_runners"),
        ("num_sgd_iter", "num_epochs"),
        ("observation_filter", "normalize_observations"),
        ("total_timesteps", "stop.steps, outside params"),
    ],
)
def test_a_parameter_gets_our_name(theirs, ours):
    message = refusal(tiny({theirs: 1}))
    assert f"packtune calls it {ours}" in message
    assert "did you mean" not in message


def test_so_do_keys_and_forms_all_in_one_message():
    params = {"gamma": {"values": [0.9]}, "lr": {"min": 0.1, "max": 1}}
    message = refusal(tiny(params, seed=3, n_epochs=2, stop={"timesteps_total": 5}))
    for advice in ("seeds", "num_epochs; that goes under params", "stop.steps"):
        assert f"packtune calls it {advice}" in message
    assert "packtune writes it as {grid: [...]}" in message
    assert "packtune writes it as {uniform: [low, high]}" in message


@pytest.mark.parametrize("name", ["buffer_size", "rendering_rate", "sde_sample_freq"])
def test_a_name_with_no_counterpart_in_this_algorithm_gets_no_suggestion(name):
    message = refusal(tiny({name: 1}))
    assert "did you mean" not in message
    assert "calls it" not in message


def test_a_slip_of_the_finger_still_gets_one():
    assert "did you mean 'num_epochs'" in refusal(tiny({"num_epocs": 1}))


def test_the_table_names_only_what_exists_and_shadows_nothing():
    declared = {name for each in ALGORITHMS.values() for name in each.declared}
    assert set(map(parameter_in, OUR_PARAMETERS.values())) <= declared
    assert {parameter_in(each).split(".")[0] for each in OUR_KEYS.values()} <= KEYS.keys()
    assert not OUR_PARAMETERS.keys() & declared
    assert not OUR_KEYS.keys() & KEYS.keys()
