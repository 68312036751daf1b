import json
import runpy
import shutil
from dataclasses import replace

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch
from PIL import Image

import sweeps
from packtune.store.runs.policies import EXPORTED_POLICY, read_exported_policy
from tests.helpers import (
    MODELS,
    fingerprints,
    packtune,
    probe,
    tiny,
    train,
    trainer_for,
    training_for,
)
from tests.probe_envs import Beacon, HitTheMark, MatchTheSign


def test_the_exported_spec_repeats_the_best_config_and_the_study_opens(tmp_path):
    params = {"lr": {"grid": [1e-3, 1e-2]}, "clip_schedule": "linear", "vf_clip_param": None}
    sweep = train(
        tiny(params, env="Blackjack-v1", seeds=2, stop={"steps": 300}), tmp_path / "sweep"
    )
    exported = packtune("export", tmp_path / "sweep", "--output", tmp_path / "best")
    assert exported.returncode == 0
    assert "RLlib has no setting for clip_schedule='linear'" in exported.stderr

    again = train(tmp_path / "best" / "spec.yaml", tmp_path / "again")
    assert list(again.configs["config_id"]) == [sweep.configs["config_id"][0]]
    assert fingerprints(again).items() <= fingerprints(sweep).items()

    config = runpy.run_path(tmp_path / "best" / "rllib_config.py")["config"]
    assert (config.lr, config.vf_clip_param) == (sweep.configs["lr"][0], float("inf"))
    algorithm = config.build_algo()
    assert algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"] >= 128
    algorithm.stop()

    study = optuna.load_study(study_name="sweep", storage=f"sqlite:///{tmp_path}/best/study.db")
    assert (len(study.trials), study.best_value) == (2, sweep.configs["score"][0])
    with pytest.raises(sweeps.BadInput, match="already holds"):
        sweeps.export(tmp_path / "sweep", tmp_path / "best", onnx=False)


@pytest.mark.parametrize(
    ("engine", "params"),
    [("fused", {"normalize_observations": True, "vf_share_layers": True}), ("rllib", {})],
)
def test_an_exported_policy_plays_what_it_learnt(tmp_path, engine, params):
    stop = {"iterations": 30, "reward": 0.8}
    train(
        tiny(params | {"lr": 0.02}, env=probe("MatchTheSign"), engine=engine, stop=stop), tmp_path
    )
    sweeps.export(tmp_path, tmp_path / "best", onnx=False)
    act = sweeps.load_policy(tmp_path / "best", MatchTheSign())
    assert [act({"sign": 0}), act({"sign": 1})] == [5, 6]


def test_an_exported_continuous_policy_gives_the_mean_action_within_the_bounds(tmp_path):
    spec = tiny({"free_log_std": True, "fcnet_hiddens": [7, 5]}, env=probe("HitTheMark"))
    train(spec, tmp_path)
    sweeps.export(tmp_path, tmp_path / "best", onnx=False)
    trainer = trainer_for(spec)
    for _ in range(3):
        trainer.iterate()
    mean = trainer.algorithm.net.policy(trainer.state["weights"])(torch.ones(1, 1, 1))[0, :2]
    action = sweeps.load_policy(tmp_path / "best", HitTheMark())(np.ones(1))
    np.testing.assert_allclose(action, 15 + 5 * mean, rtol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("DQN", "Acrobot-v1"), ("SAC", "Pendulum-v1"), ("APPO", "Acrobot-v1")],
)
def test_an_exported_rllib_policy_takes_the_trained_nets_actions(tmp_path, algorithm, env):
    params = {"fcnet_hiddens": [16], "train_batch_size": 50}
    if algorithm in ("DQN", "SAC"):
        params |= {"replay_capacity": 500, "num_steps_sampled_before_learning_starts": 5}
    spec = tiny(algorithm=algorithm, env=env, env_config={"max_episode_steps": 5})
    spec["rllib"] = {"min_sample_timesteps_per_iteration": 4}
    training = training_for(spec | {"params": params}, tmp_path)
    training.advance(0)
    module = training._trainer.algorithm.learner_group._learner.module["default_policy"]
    training.advance(float("inf"))
    training.close(save=False)
    sweeps.export(tmp_path, tmp_path / "best", onnx=False)

    env = gym.make(env)
    seen = 5 * torch.randn(
        50, *env.observation_space.shape, generator=torch.Generator().manual_seed(0)
    )
    with torch.no_grad():
        outputs = module.forward_inference({"obs": seen})
    if algorithm == "DQN":
        expected = outputs["actions"]
    elif algorithm == "APPO":
        expected = outputs["action_dist_inputs"].argmax(dim=1)
    else:
        expected = 2 * outputs["action_dist_inputs"][:, :1].tanh()
    act = sweeps.load_policy(tmp_path / "best", env)
    assert len(expected.unique()) > 1
    np.testing.assert_allclose([act(each.numpy()) for each in seen], expected, atol=1e-4)


@pytest.mark.parametrize("engine", ["fused", "rllib"])
@pytest.mark.parametrize("model", ["mlp", f"{MODELS}:Small"])
def test_a_missing_an_extra_or_a_misshapen_weight_is_an_error(tmp_path, engine, model):
    train(tiny({"model": model}, engine=engine, stop={"iterations": 1}), tmp_path)
    sweeps.export(tmp_path, best := tmp_path / "best", onnx=False)
    own = model if ":" in model else None
    with pytest.raises(sweeps.BadInput, match=r"does not fit.*the shape"):
        sweeps.load_policy(best, gym.make("Acrobot-v1"), model=own)
    policy = read_exported_policy(best)
    (first, weight), *rest = policy.weights.items()
    for weights, name in [(dict(rest), first), (policy.weights | {"spare": weight}, "spare")]:
        (best / EXPORTED_POLICY).write_bytes(replace(policy, weights=weights).encoded())
        with pytest.raises(sweeps.BadInput, match=f"for '{name}'.*no such weight"):
            sweeps.load_policy(best, gym.make("CartPole-v1"), model=own)


@pytest.mark.parametrize(
    ("engine", "model"), [("fused", "impala_cnn"), ("rllib", "models.py:Small")]
)
def test_a_pixel_policy_is_exported_with_its_video(tmp_path, engine, model):
    shutil.copy(MODELS, tmp_path / "models.py")
    params = {"model": model, "cnn_channels": [8], "cnn_hidden": 32, "lr": 3e-3, "gamma": 0.5}
    params |= {"num_envs_per_env_runner": 16}
    params |= {"evaluation_interval": 5, "evaluation_video": True} if engine == "fused" else {}
    spec = tiny(params, env=probe("Beacon"), engine=engine, stop={"steps": 8000, "reward": 1.8})
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    train(tmp_path / "spec.yaml", tmp_path / "sweep")
    sweeps.export(tmp_path / "sweep", tmp_path / "best", onnx=False)

    own = f"{tmp_path}/{model}" if ":" in model else None
    act = sweeps.load_policy(tmp_path / "best", Beacon(), model=own)
    images = Beacon().observe(torch.arange(4)[:, None])
    assert [act(image.numpy()) for image in images] == [0, 1, 2, 3]
    videos = [tmp_path / "best" / "policy.gif", *tmp_path.glob("sweep/videos/*")]
    assert len(videos) == (2 if engine == "fused" else 1)
    for path in videos:
        with Image.open(path) as video:
            assert np.array(video.convert("L")).mean() == pytest.approx(255 / 4)
