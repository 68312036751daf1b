"""Parameters that turn something on or off do so."""

import pytest
import torch

from packtune.engines.fused.normalisers import initial_moments, normalised_observations
from tests.helpers import probe, tiny, tiny_ppg, train, trainer_for

CNN = {"model": "impala_cnn", "cnn_channels": [4], "cnn_hidden": 16}
FIRST_PHASE = {"skips": 0, "n_pi": 1, "retune_epochs": 1}


def first_iteration(spec):
    (result,) = trainer_for(spec).iterate().values()
    return result


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("normalize_advantages", tiny()),
        ("use_kl_loss", tiny()),
        pytest.param(
            "augment", tiny_ppg(CNN | FIRST_PHASE, env=probe("Beacon")), marks=pytest.mark.slow
        ),
    ],
)
def test_a_switch_changes_what_is_learnt(name, spec):
    on, off = (
        first_iteration(spec | {"params": spec["params"] | {name: v}}) for v in (True, False)
    )
    assert on.weights.tobytes() != off.weights.tobytes()


def test_normalised_observations_are_clipped():
    moments = torch.tensor(initial_moments(3))[None]
    seen = normalised_observations(moments, torch.tensor([[[-50.0, 2.0, 50.0]]]))
    assert seen.flatten().tolist() == pytest.approx([-10, 2, 10])


def test_the_observation_that_ends_a_batch_is_normalised_like_the_others():
    trainer = trainer_for(tiny({"normalize_observations": True}, env=probe("FarFromZero")))
    rollout = trainer.sampler.collect(trainer.members, trainer.state)
    assert rollout.observations.abs().max() < 3


def test_evaluation_normalises_observations_as_training_does(tmp_path):
    params = {"normalize_observations": True, "lr": 0.01, "evaluation_interval": 30}
    spec = tiny(params, env=probe("FarFromZero"), stop={"iterations": 30})
    assert train(spec, tmp_path).history["evaluation_score"].iloc[-1] == 1
