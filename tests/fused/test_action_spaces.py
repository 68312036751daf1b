"""Actions of any space, and masks over them."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions

import packtune
from packtune.engines.fused.nets.distributions import distribution_for
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.envs.test_actions import SPACES
from tests.fused.test_backends import BUSY, assert_like_eager
from tests.helpers import fingerprints, tiny, tiny_ppg, train, trainer_for, written
from tests.written_envs import ACTION_SPACES, LENGTH, Menu, Referee

MASKED = {"action_mask": True}
LEARNS = {"lr": 0.01, "num_envs_per_env_runner": 16, "train_batch_size": 256, "gamma": 0.1}
LEARNS |= {"use_kl_loss": False, "num_epochs": 4}
EACH_MODE = pytest.mark.parametrize("mode", ["auto", "eager"])


def menu(params=None, make=tiny, **settings):
    return make(MASKED | (params or {}), env=written("Menu"), env_config=settings)


@pytest.mark.parametrize("space", ACTION_SPACES)
@EACH_MODE
def test_every_action_lies_in_the_space_in_training_and_evaluation(tmp_path, space, mode):
    params = {"evaluation_interval": 1, "compile": mode, "lr": 0.1}
    spec = tiny(params, env=written("Referee"), env_config={"space": space}, stop={"iterations": 1})
    sweep = train(spec, tmp_path)
    assert sweep.runs["engine"].item() == "fused"
    assert sweep.history[["score", "evaluation_score"]].iloc[0].tolist() == [LENGTH] * 2


def test_a_joint_distribution_is_the_product_of_torchs():
    space = Dict(a=Box(-1, 1, (2,)), b=MultiDiscrete([3, 3, 2]))
    joint, generator = (
        distribution_for(space, torch.device("cpu")),
        torch.Generator().manual_seed(0),
    )
    outputs, old = torch.randn(2, 1, 12, 20_000, generator=generator)

    def parts(of):
        *logits, mean, log_std = of[0].T.split([3, 3, 2, 2, 2], dim=1)
        normal = distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)
        return [*(distributions.Categorical(logits=each) for each in logits), normal]

    noise = joint.shape_noise(torch.rand(1, joint.noise_size, 20_000, generator=generator))
    actions = joint.sample(outputs, noise)
    taken, ours = [*actions[0, :3], actions[0, 3:].T], parts(outputs)
    log_prob = sum(part.log_prob(each) for part, each in zip(ours, taken, strict=True))
    entropy = sum(part.entropy() for part in ours)
    found = joint.assess(joint.canonical(outputs), joint.canonical(old), joint.encode(actions))
    kl = sum(map(distributions.kl_divergence, parts(old), ours))
    for name, expected in {"log_prob": log_prob, "entropy": entropy, "kl": kl}.items():
        torch.testing.assert_close(getattr(found, name)[0], expected, atol=1e-4, rtol=1e-4)
    assert abs((log_prob + entropy).mean()) < 0.04, "so the samples follow the distribution"


@settings(max_examples=20)
@given(SPACES, st.sampled_from([1, 3, 20]), st.booleans(), st.booleans())
@pytest.mark.slow
def test_the_kernel_follows_the_eager_path_in_any_space(space, envs, shared, normalised):
    params = {"num_envs_per_env_runner": envs, "train_batch_size": 60, "minibatch_size": 30}
    params |= {"vf_share_layers": shared, "normalize_observations": normalised}
    assert_like_eager(tiny(BUSY | params, env=lambda: Referee(space), seeds=2), "kernel")


@pytest.mark.parametrize("courses", [1, 3])
def test_so_it_does_under_masks(courses):
    assert_like_eager(menu(BUSY, courses=courses), "kernel")


@pytest.mark.parametrize(
    "spec",
    [
        tiny(env=written("Combination")),
        pytest.param(menu(courses=2), marks=pytest.mark.long),
        pytest.param(tiny({"num_envs_per_env_runner": 1}, env="Hopper-v5"), marks=pytest.mark.long),
    ],
    ids=["mixed", "masked", "one env"],
)
@EACH_MODE
@pytest.mark.slow
def test_a_run_has_the_same_bits_in_any_stack(tmp_path, spec, mode):
    def stack(seeds):
        out = tmp_path / str(len(seeds))
        return fingerprints(train(spec | {"seeds": seeds}, out, [f"compile={mode}"]))

    five = stack([1, 2, 3, 4, 5])
    assert len(set(five.values())) == 5
    assert (stack([4]) | stack([5, 2])).items() <= five.items()


@pytest.mark.slow
def test_the_policy_finds_the_best_of_each_part(tmp_path):
    spec = tiny(LEARNS, env=written("Combination"), stop={"steps": 20_000, "reward": 18.5})
    history = train(spec, tmp_path).history
    assert history["score"].iloc[0] < 11 < 18.5 <= history["score"].iloc[-1]


def test_a_mask_that_is_turned_off_lets_an_illegal_action_through(tmp_path):
    spec = tiny(env=written("Menu"))
    spec["params"]["action_mask"] = False
    assert "not on offer" in train(spec, tmp_path).runs["error"].item()


def test_masks_are_refused_where_the_env_has_none():
    with pytest.raises(BadInput, match="action_mask"):
        prepare(tiny(MASKED))


@pytest.mark.parametrize(
    "spec",
    [
        *(menu(source=source) for source in ("observation", "info", "method")),
        menu({"compile": "eager"}, courses=2),
        menu({"inference_precision": "fp16", "precision": "fp16-mixed"}),
        menu({"use_lstm": True, "lstm_cell_size": 8}),
        menu(make=tiny_ppg),
    ],
    ids=["observation", "info", "method", "eager", "fp16", "lstm", "PPG"],
)
def test_no_illegal_action_is_taken_in_training_evaluation_or_after_export(tmp_path, spec):
    sweep = train(spec, tmp_path, ["evaluation_interval=3"])
    assert sweep.runs["status"].item() == "finished", sweep.runs["error"].item()
    courses = spec["env_config"].get("courses", 1)
    assert sweep.history["entropy"].max() <= courses * np.log(2) + 1e-3, "the loss sees the mask"
    packtune.export(tmp_path, tmp_path / "best", onnx=False)
    env = Menu(**spec["env_config"])
    policy, (seen, _) = packtune.load_policy(tmp_path / "best", env), env.reset(seed=0)
    for _ in range(30):
        mask = None if env.source == "observation" else env.flags()
        seen, *_ = env.step(policy(seen, action_mask=mask))
    if env.source != "observation":
        with pytest.raises(BadInput, match="call it with action_mask="):
            policy(seen)


@pytest.mark.slow
def test_a_masked_policy_learns_the_dearer_of_the_two_dishes(tmp_path):
    """Chance earns 1/2 a step, and the best choice 2/3."""
    spec = menu(LEARNS | {"fcnet_hiddens": [32]}) | {"stop": {"steps": 15_000, "window": 300}}
    assert train(spec, tmp_path).runs["score"].item() > 0.63 * LENGTH


@pytest.mark.parametrize("params", [{}, {"free_log_std": True}, {"use_lstm": True}])
def test_log_std_init_sets_the_spread_of_the_first_actions(params):
    params = params | {"log_std_init": {"grid": [-1.5, 0]}, "lr": 1e-9}
    trainer = trainer_for(tiny(params, env="Pendulum-v1"))
    narrow, wide = (each.statistics["entropy"] for each in trainer.iterate().values())
    assert wide - narrow == pytest.approx(1.5, abs=0.1)


@pytest.mark.parametrize("normalised", [False, True])
def test_an_image_among_vectors_gets_a_cnn(normalised):
    spec = tiny({"normalize_observations": normalised, "num_epochs": 1}, env=written("Dashboard"))
    del spec["params"]["fcnet_hiddens"]
    trainer = trainer_for(spec)
    (result,) = trainer.iterate().values()
    assert trainer.algorithm.params.model == "nature_cnn"
    assert np.isfinite(result.weights).all()


@pytest.mark.parametrize("engine", ["fused", pytest.param("rllib", marks=pytest.mark.ray)])
@pytest.mark.long
def test_the_policy_reads_both_the_image_and_the_vector(tmp_path, engine):
    net = {"model": "nature_cnn", "cnn_channels": [8, 8, 8], "cnn_hidden": 32, "lr": 3e-3}
    spec = tiny(LEARNS | net, env=written("Dashboard"), engine=engine)
    sweep = train(spec | {"stop": {"steps": 20_000, "reward": 0.9 * LENGTH}}, tmp_path)
    assert sweep.runs["score"].item() >= 0.9 * LENGTH
