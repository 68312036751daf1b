"""The RLlib engine, with this process as the trial's main one."""

import contextlib
import pickle

import numpy as np
import pytest
import ray
import torch

from packtune.analysis.checks.reruns import first_difference
from packtune.engines.rllib.precision import nets_of
from packtune.engines.rllib.settings import blank_config
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.store.folder import Folder
from packtune.store.runs.checkpoints import read_checkpoint
from tests.helpers import MODELS, probe, tiny, train, trainer_for

REPLAYING = {
    "params": {
        "fcnet_hiddens": [16],
        "train_batch_size": 8,
        "num_steps_sampled_before_learning_starts": 20,
        "replay_capacity": 500,
    },
    "rllib": {"min_sample_timesteps_per_iteration": 12},
}
ASYNCHRONOUS = {
    "params": {"fcnet_hiddens": [16], "train_batch_size": 100},
    "stop": {"iterations": 8},
}
SPECS = {
    "PPO": tiny({"evaluation_interval": 2, "evaluation_duration": 2}, engine="rllib"),
    "APPO": tiny(algorithm="APPO") | ASYNCHRONOUS,
    "IMPALA": tiny(algorithm="IMPALA") | ASYNCHRONOUS,
    "DQN": tiny(algorithm="DQN") | REPLAYING,
    "SAC": tiny(algorithm="SAC", env="Pendulum-v1") | REPLAYING,
}


@pytest.mark.parametrize("algorithm", SPECS)
def test_the_defaults_are_rllibs(algorithm):
    config = blank_config(algorithm)
    theirs = vars(config) | config.model_config
    ours = {"num_gpus", "num_env_runners", "num_learners", "lr_schedule", "rollout_fragment_length"}
    ours |= {"model", "clip_rewards", "target_entropy"}
    compared = {
        n: v for n, v in ALGORITHMS[algorithm].defaults().items() if n in theirs and n not in ours
    }
    assert len(compared) > 10
    assert compared == {name: theirs[name] for name in compared}


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(each, marks=() if each in ("PPO", "IMPALA") else pytest.mark.long)
        for each in SPECS
    ],
)
def test_each_algorithm_trains_and_the_synchronous_ones_repeat(tmp_path, algorithm):
    first = train(SPECS[algorithm], tmp_path / "first")
    assert first.runs["status"].item() == "finished"
    assert first.history["weights_hash"].nunique() > 1
    assert first.history["total_loss"].notna().any()
    if algorithm not in ("APPO", "IMPALA"):
        assert (
            first_difference(first.history, train(SPECS[algorithm], tmp_path / "a").history) is None
        )
        other = train(SPECS[algorithm], tmp_path / "b", ["seeds=[2]"])
        assert first_difference(first.history, other.history)


@pytest.mark.parametrize("engine", ["fused", "rllib"])
def test_both_engines_score_the_same_episodes_alike(tmp_path, engine):
    spec = tiny({"evaluation_interval": 3}, env=probe("Corridor"), env_config={"length": 5})
    last = train(spec | {"engine": engine}, tmp_path).history.iloc[-1]
    assert last[["score", "episode_length", "evaluation_score"]].tolist() == [1, 5, 1]
    assert 0 <= last["steps"] - 5 * last["episodes"] < 4 * 5


def test_a_passed_setting_reaches_rllib():
    passed = {"batch_mode": "complete_episodes", "model_config": {"head_fcnet_hiddens": [5]}}
    trainer = trainer_for(tiny(rllib=passed))
    assert trainer.algorithm.config.batch_mode == "complete_episodes"
    assert nets_of(trainer.algorithm.get_module().pi)[0].mlp[0].out_features == 5
    trainer.close()


def test_counters_schedule_optimiser_and_kl_coefficient_carry_on(tmp_path):
    spec = tiny({"lr_schedule": "linear", "schedule_steps": 1024}, engine="rllib")
    before = train(spec, tmp_path).history
    after = train(spec, tmp_path, ["stop.iterations=5"])
    assert after.runs["resumed"].item() == "inexactly"
    assert list(after.history["fingerprint"][:3]) == list(before["fingerprint"])
    assert list(after.history["kl_coeff"]) == pytest.approx([0.1, 0.05, 0.025, 0.0125, 0.00625])
    rates = after.history["learning_rate"]
    assert list(rates) == pytest.approx(list(1e-3 * (1 - after.history["steps"] / 1024)), rel=0.01)

    saved = read_checkpoint(Folder(tmp_path), f"{after.runs['run_id'].item()}-0").engine
    optimiser = next(iter(saved["algorithm"]["learner_group"]["learner"]["optimizer"].values()))
    assert optimiser["state"]["state"][0]["step"] >= 5 * 4


def test_a_checkpoint_names_no_module_of_ours_so_those_may_move():
    """With our runner, learner, encoder and precision, all of which RLlib's config names."""
    params = {"model": "impala_cnn", "cnn_channels": [2], "cnn_hidden": 8, "num_epochs": 1}
    params |= {"evaluation_interval": 1, "evaluation_duration": 1, "precision": "bf16-mixed"}
    spec = tiny(params, env=probe("Beacon"), env_config={"side": 8}, engine="rllib")
    del spec["params"]["fcnet_hiddens"]
    with contextlib.closing(trainer_for(spec)) as trainer:
        (key,) = trainer.iterate()
        assert b"packtune" not in pickle.dumps(trainer.save(key))


@pytest.mark.long
def test_a_module_gets_its_keywords():
    spec = tiny({"model": f"{MODELS}:Normed", "model_config.width": 7}, engine="rllib")
    del spec["params"]["fcnet_hiddens"]
    with contextlib.closing(trainer_for(spec)) as trainer:
        (key,) = trainer.iterate()
        assert (7, 7) in {each.shape for each in trainer.policy(key).values()}


@pytest.mark.long
def test_sacs_temperature_carries_on(tmp_path):
    before = train(SPECS["SAC"], tmp_path).history["alpha"].iloc[-1]
    assert (
        train(SPECS["SAC"], tmp_path, ["stop.iterations=4"]).history["alpha"].iloc[-1] < before < 1
    )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_error_in_the_learners_thread_is_raised_and_not_waited_for():
    def run_out(**_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    trainer = trainer_for(SPECS["APPO"])
    trainer.algorithm.learner_group._learner.compute_losses = run_out
    with pytest.raises(torch.OutOfMemoryError):
        [trainer.iterate() for _ in range(50)]
    trainer.close()


def dtypes_in_forward(module):
    """(weight, input, output) of the first layer at the module's next forward pass."""
    seen = []
    first = next(each for each in module.modules() if isinstance(each, torch.nn.Linear))
    first.register_forward_hook(
        lambda m, i, out: seen.append((m.weight.dtype, i[0].dtype, out.dtype))
    )
    return seen


def sampled_dtypes(runner):
    first = next(each for each in runner.module.modules() if isinstance(each, torch.nn.Linear))
    seen = []
    hook = first.register_forward_hook(lambda m, i, out: seen.append((m.weight.dtype, i[0].dtype)))
    episodes = runner.sample(num_timesteps=8)
    hook.remove()
    return seen[0], episodes[0].get_observations(0).dtype


@pytest.mark.long
def test_half_precision_in_learner_runner_evaluator_and_restarted_runner():
    params = {"precision": "fp16-mixed", "inference_precision": "fp16", "num_env_runners": 1}
    restarting = {"restart_failed_env_runners": True, "delay_between_env_runner_restarts_s": 0}
    trainer = trainer_for(tiny(params | {"evaluation_interval": 1}, rllib=restarting))
    algorithm, half = trainer.algorithm, ((torch.float16, torch.float16), np.float32)
    learning = dtypes_in_forward(algorithm.learner_group._learner.module["default_policy"])
    trainer.iterate()
    assert set(learning) == {(torch.float32, torch.float32, torch.float16)}
    assert sampled_dtypes(algorithm.eval_env_runner) == half

    runners, first_pid = algorithm.env_runner_group, trainer.actors()[1]["pid"]
    ray.kill(runners._worker_manager.actors()[1], no_restart=False)
    while len(trainer.actors()) < 2 or trainer.actors()[1]["pid"] == first_pid:
        trainer.iterate()
    assert runners.foreach_env_runner(sampled_dtypes, local_env_runner=False) == [half]
    assert (
        trainer.computed_in()["learner_dtype"]
        == trainer.computed_in()["inference_dtype"]
        == "float16"
    )
    trainer.close()


def gradients_and_weights(precision, scale=None):
    params = {"precision": precision, "grad_clip": 0.05, "num_epochs": 1, "minibatch_size": 128}
    trainer = trainer_for(tiny(params, engine="rllib"))
    learner = trainer.algorithm.learner_group._learner
    if learner._mixed:
        learner._mixed.scale = scale
    before = [each.detach().clone() for each in learner._params.values()]
    trainer.iterate()
    after = list(learner._params.values())
    moved = not all(map(torch.equal, before, after))
    gradient = torch.cat([each.grad.flatten() for each in after])
    trainer.close()
    return gradient, moved, learner._mixed and learner._mixed.scale


def test_gradients_are_unscaled_before_clipping_and_an_overflow_skips_the_step():
    exact, _, _ = gradients_and_weights("fp32")
    scaled, moved, scale = gradients_and_weights("fp16-mixed", scale=256.0)
    assert (moved, scale) == (True, 256)
    assert scaled.norm().item() == pytest.approx(0.05, rel=1e-3)
    torch.testing.assert_close(scaled, exact, atol=1e-3, rtol=0)
    _, moved, scale = gradients_and_weights("fp16-mixed", scale=2.0**60)
    assert not moved
    assert scale < 2.0**60


@pytest.mark.parametrize(
    ("fault", "runners", "status", "error"),
    [
        ("raises", 0, "failed", "the pole snapped"),
        ("hangs", 0, "failed", "did not answer"),
        pytest.param("hangs", 1, "failed", "did not answer", marks=pytest.mark.long),
        ("nan_reward", 0, "diverged", "not finite"),
        ("nan_observation", 0, "diverged", "not finite"),
    ],
)
def test_an_envs_fault_ends_the_run_with_its_cause(tmp_path, fault, runners, status, error):
    config = {"env_config": {"fault": fault, "victim": None}, "recovery": {"stall_seconds": 1}}
    spec = tiny(
        {"num_env_runners": runners, "evaluation_interval": 9},
        env=probe("Faulty"),
        engine="rllib",
        **config,
    )
    run = train(spec, tmp_path).runs.iloc[0]
    assert run["status"] == status
    assert error in run["error"]


@pytest.mark.long
def test_atari_ppo_runs_and_repeats(tmp_path):
    params = {"cnn_channels": [4, 4, 4], "cnn_hidden": 16, "clip_rewards": True, "num_epochs": 1}
    params |= {
        "precision": "bf16-mixed",
        "inference_precision": "bf16",
        "num_envs_per_env_runner": 2,
    }
    spec = tiny(params, env="ALE/Pong-v5", engine="rllib", stop={"iterations": 2})
    first, second = (train(spec, tmp_path / name) for name in "ab")
    assert list(first.runs.loc[0, ["status", "model", "learner_dtype"]]) == [
        "finished",
        "nature_cnn",
        "bfloat16",
    ]
    assert first.history["weights_hash"].is_unique
    assert first_difference(first.history, second.history) is None


def test_rllib_learns_from_clipped_rewards_and_scores_whole_ones(tmp_path):
    params = {"vf_clip_param": None}
    spec = tiny(params, env=probe("TwoLives"), engine="rllib", stop={"iterations": 1})
    plain, clipped = (
        train(spec, tmp_path / flag, [f"clip_rewards={flag}"]).history.iloc[0]
        for flag in ("false", "true")
    )
    assert plain["score"] == clipped["score"] == 5
    assert plain["vf_loss"] > 10 * clipped["vf_loss"]
