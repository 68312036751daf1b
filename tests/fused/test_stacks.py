"""A run's bits do not depend on its stack."""

import pytest
import torch

from packtune.engines.base import start_trainer
from packtune.engines.fused.nets.mlp import affine
from packtune.engines.trainer import Allocation, IterationResult
from packtune.envs.stepping.stalls import StallWatch
from tests.fused.each_number import EVERY_NUMBER_ACTIVE, runs_that_each_change_a_number
from tests.helpers import fingerprints, probe, tiny, tiny_ppg, train, trainer_for

AWKWARD = {"fcnet_hiddens": [7, 1, 5], "train_batch_size": 99, "minibatch_size": 10}
AWKWARD |= {"num_envs_per_env_runner": 3, "num_epochs": 1, "grad_clip": 0.3, "entropy_coeff": 0.01}
NORMALISED = {"normalize_observations": True, "normalize_rewards": True}


@pytest.mark.parametrize(
    ("env", "params"),
    [
        ("CartPole-v1", {"fcnet_hiddens": [64, 64], "minibatch_size": 128}),
        ("Acrobot-v1", AWKWARD | {"vf_share_layers": True, "fcnet_activation": "silu"}),
        ("packtune/Acrobot-v1", AWKWARD),
        ("packtune/Pendulum-v1", AWKWARD),
        ("Pendulum-v1", AWKWARD | NORMALISED),
        (probe("Drift"), {"vf_share_layers": True, "free_log_std": True, "evaluation_interval": 2}),
        ("CartPole-v1", {"precision": "bf16-mixed", "inference_precision": "bf16"}),
        ("CartPole-v1", AWKWARD | {"precision": "fp16-mixed", "inference_precision": "fp16"}),
    ],
)
@pytest.mark.parametrize("mode", ["auto", "eager"])
@pytest.mark.slow
@pytest.mark.long_except(
    "auto-CartPole-v1-params0",
    "auto-packtune/Pendulum-v1-params3",
    "auto-Pendulum-v1-params4",
    "auto-CartPole-v1-params6",
    "eager-Acrobot-v1-params1",
    "eager-CartPole-v1-params7",
)
def test_equal_alone_and_anywhere_in_stacks_of_2_5_and_16(tmp_path, env, params, mode):
    def stack(seeds):
        spec = tiny(params | {"compile": mode}, env=env, seeds=seeds)
        return fingerprints(train(spec, tmp_path / str(len(seeds))))

    sixteen = stack(list(range(1, 17)))
    assert len(set(sixteen.values())) == 16
    for seeds in ([7], [3, 7], [16, 7, 1, 9, 2]):
        assert stack(seeds).items() <= sixteen.items()


def weights_after_training(runs):
    trainer = start_trainer(runs, Allocation(), {}, StallWatch(60))
    for _ in range(3):
        results = trainer.iterate()
    return [results[run.key].weights.tobytes() for run in runs]


@pytest.mark.parametrize(
    "spec",
    [
        tiny(EVERY_NUMBER_ACTIVE),
        pytest.param(tiny(EVERY_NUMBER_ACTIVE | {"compile": "eager"}), marks=pytest.mark.slow),
        pytest.param(tiny_ppg(EVERY_NUMBER_ACTIVE), marks=pytest.mark.slow),
    ],
    ids=["kernel", "eager", "PPG"],
)
@pytest.mark.long_except("kernel", "eager")
def test_every_declared_number_changes_its_own_run_and_no_other(spec):
    runs = runs_that_each_change_a_number(spec)
    assert len({run.shape for run in runs.values()}) == 1
    together = dict(zip(runs, weights_after_training(list(runs.values())), strict=True))
    alone = {name: weights_after_training([run])[0] for name, run in runs.items()}
    assert [name for name in runs if together[name] != alone[name]] == []
    numbers = [name for name in runs if name.isidentifier()]
    assert len(numbers) >= 24
    assert [n for n in numbers if alone[n] == alone.get(f"+{n}", alone[""])] == []


@pytest.mark.slow
def test_a_run_that_reaches_its_target_or_diverges_leaves_and_the_others_go_on(tmp_path):
    def sweep(rates, name):
        stop = {"iterations": 25, "reward": 0.9}
        return train(
            tiny({"lr": {"grid": rates}}, env=probe("MatchTheSign"), stop=stop), tmp_path / name
        )

    together = sweep([1e30, 0.02, 1e-6], "together")
    runs = together.runs.set_index("lr")
    assert runs.loc[1e30, "status"] == "diverged"
    assert runs.loc[0.02, "iterations"] < runs.loc[1e-6, "iterations"] == 25
    assert list(together.configs["lr"]) == [0.02, 1e-6, 1e30]
    assert fingerprints(sweep([1e-6], "alone")).items() <= fingerprints(together).items()


def test_a_forced_overflow_skips_one_runs_steps_and_leaves_the_others_bit_identical():
    calm, forced = (trainer_for(tiny({"precision": "fp16-mixed"}, seeds=3)) for _ in range(2))
    forced.state["scale"][1] = 2.0**60
    before = forced.state["weights"].clone()
    calm.iterate()
    assert all(isinstance(outcome, IterationResult) for outcome in forced.iterate().values())
    assert torch.equal(forced.state["weights"][[0, 2]], calm.state["weights"][[0, 2]])
    assert torch.equal(forced.state["weights"][1], before[1])
    assert not torch.equal(calm.state["weights"][1], before[1])
    assert forced.state["scale"][1].item() == 2.0**56


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_products_of_half_precision_do_not_depend_on_the_batch(dtype):
    torch.manual_seed(0)
    left, bias, right = (torch.randn(2001, *each).to(dtype) for each in [(3, 33), (1, 9), (33, 9)])
    alone = [affine(*(each[[row]] for each in (left, bias, right))) for row in range(len(left))]
    assert torch.equal(affine(left, bias, right), torch.cat(alone))
