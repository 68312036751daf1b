"""CNNs, users' modules, and the options that PPO has for Atari."""

import pytest
import torch

from packtune.engines.fused.members import Member
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.fused.each_number import numbers_of
from tests.helpers import MODELS, fingerprints, probe, tiny, tiny_ppg, train, trainer_for

SMALL = {"cnn_channels": [8, 8, 8], "cnn_hidden": 32, "num_envs_per_env_runner": 16}
LARGE_BEACON = {"env": probe("Beacon"), "env_config": {"side": 36, "channels_first": True}}
SOLVED = {"steps": 12_000, "reward": 1.9}


@pytest.mark.parametrize(
    "spec",
    [
        tiny(SMALL | {"lr": 3e-3, "vf_share_layers": True, "gamma": 0.5}, **LARGE_BEACON),
        tiny_ppg(
            SMALL | {"lr": 1e-3, "model": "impala_cnn", "cnn_channels": [8], "gamma": 0.5},
            env=probe("Beacon"),
        ),
        tiny({"model": f"{MODELS}:Small", "lr": 3e-3, "gamma": 0.5}, env=probe("Beacon")),
    ],
    ids=["PPO, Nature", "PPG, IMPALA", "a user's module"],
)
@pytest.mark.very_long
def test_a_pixel_task_is_solved(tmp_path, spec):
    sweep = train(spec | {"stop": SOLVED}, tmp_path)
    assert sweep.history["score"].iloc[0] < 1
    assert sweep.runs["score"].item() >= 1.9


def test_images_get_the_nature_cnn_unasked_and_stay_bytes():
    spec = tiny(SMALL, **LARGE_BEACON)
    (run,), trainer = prepare(spec).runs, trainer_for(spec)
    assert (run.params.model, run.config.stacks) == ("nature_cnn", False)
    assert trainer.sampler.collect([Member(run)], trainer.state).observations.dtype == torch.uint8


def test_the_nature_cnn_has_the_published_size():
    """8,224 + 32,832 + 36,928 in the convolutions, 1,606,144 dense, and 2,565 in the heads."""
    spec = tiny({"vf_share_layers": True}, env=probe("Beacon"), env_config={"side": 84})
    trainer = trainer_for(spec)
    named = trainer.policy(prepare(spec).runs[0].key)
    one_channel, value_head = 32 * 8 * 8, 513
    assert sum(each.size for each in named.values()) + one_channel + value_head == 1_686_693


@pytest.mark.slow
def test_both_layouts_of_an_image_train_alike(tmp_path):
    def weights(first):
        spec = tiny(
            SMALL | {"model": "impala_cnn"},
            env=probe("Beacon"),
            env_config={"channels_first": first},
        )
        return list(train(spec, tmp_path / str(first)).history["weights_hash"])

    assert weights(True) == weights(False)


@pytest.mark.parametrize("model", ["impala_cnn", f"{MODELS}:Small"])
@pytest.mark.parametrize(
    ("precision", "inference"), [("bf16-mixed", "fp16"), ("fp16-mixed", "bf16")]
)
@pytest.mark.slow
def test_half_precision_repeats_alone_and_beside_another_run(tmp_path, model, precision, inference):
    params = {"model": model, "cnn_channels": [4], "cnn_hidden": 8, "train_batch_size": 64}
    params |= {"precision": precision, "inference_precision": inference}
    spec = tiny(params, env=probe("Beacon"), stop={"iterations": 2})
    pair, alone = (
        train(spec, tmp_path / "a", ["seeds=2"]),
        train(spec, tmp_path / "b", ["seeds=[2]"]),
    )
    assert fingerprints(alone).items() < fingerprints(pair).items()
    assert {*pair.runs["learner_dtype"], *pair.runs["inference_dtype"]} == {"float16", "bfloat16"}


@pytest.mark.parametrize("model", ["mlp", "impala_cnn"])
def test_accumulated_gradients_equal_whole_batch_ones(model):
    """The pieces are unequal in size and in their number of reset steps."""
    spec = tiny(
        SMALL | {"model": model, "entropy_coeff": 0.1, "compile": "eager"}, env=probe("Beacon")
    )
    trainer, members = trainer_for(spec), [Member(prepare(spec).runs[0])]
    ppo, state, numbers = trainer.algorithm, trainer.state, numbers_of(members, torch.device("cpu"))
    rollout = trainer.sampler.collect(members, state)
    rollout = rollout._replace(rewards=rollout.rewards.float())
    table = torch.cat(ppo.targets(state, rollout, torch.empty(1, 0), numbers), dim=1)
    seen = rollout.observations[:, :-1].flatten(1, 2)
    whole, pieces = (ppo.descent.gradient(state, seen, table, numbers, size) for size in (128, 50))
    assert whole[0].abs().max() > 0.01
    torch.testing.assert_close(pieces, whole, atol=1e-6, rtol=1e-4)


def test_a_minibatch_above_its_limit_is_cut_into_equal_pieces():
    trainer, sizes = trainer_for(tiny({"max_minibatch_size": 30, "compile": "eager"})), []
    forward = trainer.algorithm.net.forward
    trainer.algorithm.net.forward = lambda w, seen: sizes.append(seen.shape[1]) or forward(w, seen)
    trainer.iterate()
    assert sizes == [22, 22, 20] * 4


def test_the_values_that_a_shared_cnn_finds_in_play_are_the_learners():
    spec = tiny(SMALL | {"model": "impala_cnn", "vf_share_layers": True}, env=probe("Beacon"))
    trainer = trainer_for(spec)
    rollout = trainer.sampler.collect([Member(prepare(spec).runs[0])], trainer.state)
    seen = rollout.observations[:, :-1].flatten(1, 2)
    torch.testing.assert_close(
        rollout.outputs[:, -1].flatten(1),
        trainer.algorithm.net.values(trainer.state["weights"], seen),
    )


@pytest.mark.parametrize("model", ["mlp", f"{MODELS}:Small"])
def test_advantages_are_recomputed_with_each_epochs_values(model):
    params = {"model": model, "vf_share_layers": True, "num_epochs": 3, "lambda_": 0, "gamma": 0}

    def targets_seen(recompute):
        trainer, seen = trainer_for(tiny(params | {"recompute_advantages": recompute})), []
        targets = trainer.algorithm.targets
        trainer.algorithm.targets = lambda *given: seen.append(targets(*given)) or seen[-1]
        trainer.iterate()
        return seen

    assert len(targets_seen(False)) == 1
    first, _, third = targets_seen(True)
    assert torch.equal(first.old_log_prob, third.old_log_prob)
    assert not torch.equal(first.advantage, third.advantage)


@pytest.mark.parametrize(
    ("params", "values"),
    [
        ({}, [0.625, 1.25, 2.5, 5]),
        ({"terminal_on_life_loss": True}, [0, 0, 2.5, 5]),
        ({"clip_rewards": True}, [0.125, 0.25, 0.5, 1]),
        ({"clip_rewards": True, "reward_scale": 2}, [0.25, 0.5, 1, 2]),
    ],
)
def test_lives_and_clipping_change_the_values_and_not_the_scores(params, values):
    quick = {"lr": 0.02, "lr_schedule": "linear", "schedule_steps": 4000, "vf_clip_param": None}
    trainer = trainer_for(
        tiny(quick | {"gamma": 0.5, "num_epochs": 4} | params, env=probe("TwoLives"))
    )
    for _ in range(40):
        (progress,) = trainer.iterate().values()
    assert set(progress.episodes.tolist()) == {(5, 4)}
    found = trainer.algorithm.net.values(trainer.state["weights"], torch.eye(5)[None])[0, :4]
    assert found.tolist() == pytest.approx(values, abs=0.05)


@pytest.mark.parametrize(("limit", "score"), [(100, 4), (2, (5 * 1 + 7 + 2) / 7)])
def test_each_env_plays_its_quota_so_short_episodes_are_not_favoured(tmp_path, limit, score):
    """Five episodes each. Within 10 steps, resets included, the slow env plays 7 and then 2."""
    params = {"evaluation_interval": 1, "evaluation_duration": 10, "evaluation_num_envs": 2}
    spec = tiny(
        params | {"evaluation_max_steps": limit}, env=probe("Uneven"), stop={"iterations": 1}
    )
    assert train(spec, tmp_path).history["evaluation_score"].item() == pytest.approx(score)


def test_the_time_of_each_phase_is_recorded(tmp_path):
    last = train(tiny_ppg({"evaluation_interval": 3}), tmp_path).history.iloc[-1]
    phases = [last[f"{name}_seconds"] for name in ("sample", "learn", "auxiliary", "evaluation")]
    assert min(phases) > 0
    assert sum(phases) <= last["iteration_seconds"]
    assert 0 < last["env_seconds"] < last["sample_seconds"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (tiny({"model": "nature_cnn"}), r"needs images.*shape \(4,\)"),
        (tiny({"model": "nature_cnn"}, env=probe("Beacon")), "at least 36 x 36"),
        (tiny({"cnn_channels": [8]}, **LARGE_BEACON), "three channels"),
        (
            tiny({"model": "resnet"}),
            "expected mlp, small_cnn, nature_cnn, impala_cnn or file.py:Class",
        ),
        (tiny({"model": f"{MODELS}:Smal"}), "did you mean 'Small'"),
        (tiny({"model": f"{MODELS}:with_batch_norm"}), "BatchNorm1d acts differently"),
        (tiny({"model": f"{MODELS}:misfit"}), r"given the shape \(4,\), raised RuntimeError"),
        (tiny({"model": f"{MODELS}:unflattened"}, env=probe("Beacon")), r"\(2, 4, 6, 6\)"),
        (tiny({"terminal_on_life_loss": True}), "'lives' in its info"),
        (tiny(rllib={"model_config": {"use_lstm": True}}, **LARGE_BEACON), "nature_cnn replaces"),
        (tiny({"num_env_threads": 2}), "only Atari and envpool"),
        (tiny({"lr_schedule": "exponential"}, engine="rllib"), "needs the fused engine"),
        (tiny_ppg(engine="rllib"), "PPG needs the fused engine"),
        (tiny_ppg({"num_env_runners": 1}), "no engine that trains PPG supports num_env_runners=1"),
        (tiny_ppg(rllib={"explore": True}), "no engine that trains PPG supports rllib.explore"),
        (tiny_ppg({"augment": True}), "needs images"),
        (tiny_ppg({"aux_sampling": "rollouts", "aux_minibatch_size": 50}), "which have 32 steps"),
    ],
)
def test_what_cannot_work_is_refused_at_once(spec, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec)
