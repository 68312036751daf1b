"""A search over a setting that can change nothing is refused by name."""

import pytest

from packtune.errors import BadInput
from packtune.search_spaces.reading.validation import SpecReader
from packtune.sweeps.preparation.preparing import prepare, prepare_spec
from tests.helpers import tiny, tiny_replay
from tests.own_trainers.scripts import function

pytestmark = pytest.mark.slow


def grid(*values, **more):
    return {"grid": list(values), **more}


def stored(spec):
    """As a folder of the first release is prepared."""
    reader = SpecReader(spec)
    return prepare_spec(reader.spec.under_defaults(1), reader.document)


def refusal(spec):
    with pytest.raises(BadInput) as raised:
        prepare(spec)
    (problem,) = raised.value.problems
    return problem


@pytest.mark.parametrize(
    ("spec", "name", "reason"),
    [
        (tiny({"final_lr": grid(0, 1e-4)}), "final_lr", "only where lr_schedule is"),
        (tiny_replay("DQN", {"PPO.lr": grid(0.1, 0.2)}), "PPO.lr", "an algorithm of the sweep"),
        (tiny({"gamma": grid(0.5, 0.9, when={"lr": 0.5})}), "gamma", "its 'when' holds"),
        (tiny({"rllib.shuffle_buffer_size": grid(0, 9)}), "rllib.shuffle_buffer_size", "on PPO"),
        (tiny({"rllib.grad_clip_by": grid("value", "norm")}), "rllib.grad_clip_by", "grad_clip is"),
        (tiny({"rllib.log_level": grid("INFO", "WARN")}), "rllib.log_level", "not shown"),
        (
            tiny({"rllib.model_config": grid({}, {"lstm_cell_size": 8})}),
            "rllib.model_config.lstm_cell_size",
            "use_lstm is set",
        ),
    ],
)
def test_it_is_refused_but_a_stored_sweep_goes_on_with_a_warning(spec, name, reason):
    problem = refusal(spec)
    assert f"params.{name}: " in problem
    assert reason in problem
    assert "remove it" in problem
    assert any(f"params.{name}: " in each for each in stored(spec).warnings)


@pytest.mark.parametrize(
    "spec",
    [
        tiny({"final_lr": grid(1e-4)}),
        tiny(
            {
                "rllib.model_config": grid(
                    *({"lstm_cell_size": 8, "head_fcnet_hiddens": [n]} for n in (4, 8))
                )
            }
        ),
        # Only the one sample that is drawn at first has no schedule.
        tiny(
            {"final_lr": grid(0, 1e-4), "lr_schedule": {"choice": ["none", "linear"]}},
            search={"method": "optuna", "samples": 1, "seed": 1},
            stop={"steps": 100},
        ),
        {
            "env": "CartPole-v1",
            "algorithm": grid("PPO", "DQN"),
            "params": {"rllib.shuffle_batch_per_epoch": grid(True, False)},
            "stop": {"steps": 20_000},
        },
    ],
    ids=["one value", "the same in each option", "unlucky samples", "one of two algorithms"],
)
def test_what_is_fixed_or_may_count_somewhere_only_draws_a_warning(spec):
    (warning,) = prepare(spec).warnings
    assert "has no effect" in warning


def test_a_trainers_parameter_whose_condition_never_holds_is_refused(tmp_path):
    params = {"kind": grid("a", "b"), "size": grid(1, 2, when={"kind": "c"})}
    assert "params.size: " in refusal(function(tmp_path, "pass", params=params))


@pytest.mark.parametrize("value", [-1, grid(-1.0, -5), {"int": [-3, 0]}])
def test_the_value_that_rllib_reads_as_unset_is_refused(value):
    search = {"method": "random", "samples": 2} if "int" in str(value) else {}
    spec = {"env": "CartPole-v1", "algorithm": "DQN", "search": search, "stop": {"steps": 100}}
    spec["params"] = {"rllib.num_atoms": 5, "rllib.v_min": value}
    assert "write -1.0001" in refusal(spec)
    assert stored(spec).configs
