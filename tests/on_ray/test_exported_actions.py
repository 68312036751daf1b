"""An exported policy takes the actions that its trainer's evaluation gave the env."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch

import packtune
from packtune.store.runs.policies import EXPORTED_POLICY, StoredPolicy
from tests.helpers import MODELS, tiny, tiny_ppg, tiny_replay, train, trainer_for
from tests.recording_envs import ACTIONS, Recording, numbers

EPISODES, LENGTH = 4, 7
SMALL = f"{MODELS}:Small"
NATURE = {"model": "nature_cnn", "cnn_channels": [4, 4, 4], "cnn_hidden": 16, "lr": 3e-3}
RESIDUAL = {"model": "impala_cnn", "cnn_channels": [4], "cnn_hidden": 16, "lr": 3e-3}
SHARED, FREE = {"vf_share_layers": True}, {"free_log_std": True}
NORMALISED = {"normalize_observations": True}
BF16, FP16 = ({"inference_precision": name} for name in ("bf16", "fp16"))
UNSCALED = {"normalize_actions": False}
CLIPPED = UNSCALED | {"clip_actions": True}


def spec_for(trainer, sees="vector", does="discrete", params=None, rllib=None, iterations=3):
    """A tiny spec that evaluates after its last iteration. `trainer` is 'ENGINE ALGORITHM'."""
    engine, algorithm = trainer.split()
    params, rllib = dict(params or {}), dict(rllib or {})
    params = {"evaluation_interval": iterations, "evaluation_duration": EPISODES} | params
    if engine == "fused":
        params |= {"evaluation_num_envs": 1}
    if algorithm in ("PPO", "PPG"):
        small = {"lr": 0.01, "train_batch_size": 64, "minibatch_size": 32}
        spec = (tiny if algorithm == "PPO" else tiny_ppg)(small | params)
    elif algorithm in ("APPO", "IMPALA"):
        small = {"fcnet_hiddens": [16], "train_batch_size": 20, "rollout_fragment_length": 20}
        spec = tiny() | {"params": small | params}
        # With its circular buffer, APPO goes on learning between evaluation and export.
        rllib |= {"use_circular_buffer": False} if algorithm == "APPO" else {}
    elif engine == "fused":
        spec = tiny_replay(algorithm, params)
    else:
        small = {"fcnet_hiddens": [16], "train_batch_size": 8, "replay_capacity": 200}
        spec = tiny() | {"params": small | {"num_steps_sampled_before_learning_starts": 8} | params}
        rllib |= {"min_sample_timesteps_per_iteration": 4}
    return spec | {
        "engine": engine,
        "algorithm": algorithm,
        "env": "tests.recording_envs:Recording",
        "env_config": {"sees": sees, "does": does, "length": LENGTH},
        "rllib": rllib,
        "stop": {"iterations": iterations},
    }


def evaluated_steps(spec, out):
    """Train. Returns the observations and actions of the last evaluation, and the sweep."""
    Recording.steps.clear()
    sweep = train(spec, out)
    assert sweep.runs["status"].item() == "finished", sweep.runs["error"].item()
    return Recording.steps[-EPISODES * LENGTH :], sweep


def exported(spec, out):
    packtune.export(out, out / "best", onnx=False)
    model = spec["params"].get("model", "")
    env = Recording(**spec["env_config"])
    return packtune.load_policy(out / "best", env, model=model if ":" in model else None)


def assert_takes(act, steps):
    taken, given = [act(seen) for seen, _ in steps], [action for _, action in steps]
    assert len({tuple(numbers(each)) for each in given}) > 1
    np.testing.assert_allclose(*([*map(numbers, each)] for each in (taken, given)), 0, 2e-5)
    if isinstance(given[0], tuple | dict):
        assert type(taken[0]) is type(given[0])
    else:
        assert np.shape(taken[0]) == np.shape(given[0])
        assert np.asarray(taken[0]).dtype.kind == np.asarray(given[0]).dtype.kind


def case(trainer, sees, does, params=None, rllib=None, *, quick=False):
    params = params or {}
    changes = [f"{name}={value}" for name, value in (params | (rllib or {})).items()]
    name = "-".join([*trainer.split(), sees, does, *changes]).replace(str(MODELS), "")
    spec = spec_for(trainer, sees, does, params, rllib)
    return pytest.param(spec, id=name, marks=[] if quick else [pytest.mark.long])


def fused_cases(trainer):
    quick = trainer == "fused PPO"
    yield case(trainer, "dict", "discrete", quick=quick)
    yield case(trainer, "far", "box", NORMALISED | FREE | SHARED, quick=True)
    yield case(trainer, "vector", "box", BF16, quick=quick)
    yield case(trainer, "far", "box", NORMALISED | FP16)
    yield case(trainer, "far", "discrete", NORMALISED | SHARED)
    yield case(trainer, "vector", "half_open", FREE | {"fcnet_activation": "relu"})
    yield case(trainer, "vector", "scalar", {"fcnet_hiddens": [7, 5], "fcnet_activation": "silu"})
    yield case(trainer, "vector", "box", {"compile": "eager"})
    yield case(trainer, "vector", "buttons")
    yield case(trainer, "vector", "tuple", BF16)
    yield case(trainer, "dict", "dict", FREE, quick=quick)
    yield case(trainer, "planes", "box")
    yield case(trainer, "image", "box", NATURE)
    yield case(trainer, "image", "box", NATURE | SHARED | FREE | BF16 | {"lr": 1e-4})
    yield case(trainer, "planes", "box", RESIDUAL | SHARED)
    yield case(trainer, "planes", "box", RESIDUAL | FP16)
    yield case(trainer, "dict", "discrete", {"model": SMALL})
    yield case(trainer, "vector", "box", {"model": SMALL} | SHARED | FREE | BF16, quick=quick)


def off_policy_cases():
    yield case("fused DQN", "dict", "discrete", quick=True)
    yield case("fused DQN", "vector", "discrete", BF16 | {"dueling": False, "n_step": 2})
    yield case("fused DQN", "dict", "discrete", {"model": SMALL})
    for trainer in ("fused SAC", "fused TD3"):
        yield case(trainer, "vector", "box", quick=True)
        yield case(trainer, "dict", "scalar", FP16)
        yield case(trainer, "vector", "narrow", {"compile": "eager", "n_step": 2})
    yield case("fused PPO", "vector", "narrow", {"scale_actions": False})


def rllib_cases():
    for trainer in ("rllib PPO", "rllib APPO", "rllib IMPALA", "rllib SAC"):
        yield case(trainer, "dict", "discrete")
        yield case(trainer, "vector", "box", quick=trainer == "rllib SAC")
        yield case(trainer, "vector", "box", BF16, quick=trainer == "rllib PPO")
        yield case(trainer, "vector", "narrow", rllib=UNSCALED)
        yield case(trainer, "vector", "narrow", rllib=CLIPPED, quick=trainer == "rllib PPO")
    for trainer in ("rllib PPO", "rllib APPO", "rllib IMPALA"):
        yield case(trainer, "vector", "buttons")
        yield case(trainer, "vector", "dict", quick=trainer == "rllib PPO")
    for does in ("tuple", "half_open", "scalar"):
        yield case("rllib PPO", "vector", does)
    yield case("rllib PPO", "vector", "box", FREE | SHARED | FP16)
    yield case("rllib PPO", "vector", "narrow", rllib={"evaluation_config": CLIPPED})
    yield case("rllib PPO", "vector", "box", rllib={"model_config": {"head_fcnet_hiddens": [5]}})
    yield case("rllib PPO", "planes", "box")
    yield case("rllib PPO", "image", "box", NATURE)
    yield case("rllib PPO", "planes", "box", RESIDUAL | SHARED | BF16)
    yield case("rllib PPO", "dict", "discrete", {"model": SMALL})
    yield case("rllib PPO", "vector", "box", {"model": SMALL} | FREE | FP16)
    yield case("rllib SAC", "vector", "box", rllib={"twin_q": False})
    yield case("rllib DQN", "dict", "discrete")
    yield case("rllib DQN", "vector", "discrete", BF16, {"dueling": False})
    yield case("rllib DQN", "vector", "discrete", rllib={"num_atoms": 5})


@pytest.mark.parametrize(
    "spec",
    [*fused_cases("fused PPO"), *fused_cases("fused PPG"), *off_policy_cases(), *rllib_cases()],
)
def test_it_takes_the_actions_of_the_last_evaluation(tmp_path, spec):
    steps, _ = evaluated_steps(spec, tmp_path)
    assert_takes(exported(spec, tmp_path), steps)


@pytest.mark.parametrize(
    "trainer", ["fused PPO", pytest.param("fused PPG", marks=pytest.mark.long)]
)
def test_under_restore_best_it_takes_the_actions_of_the_best_iteration(tmp_path, trainer):
    params = NORMALISED | {"restore_best": True, "train_batch_size": 256}
    spec = spec_for(trainer, "far", "box", params, iterations=14)
    last, sweep = evaluated_steps(spec, tmp_path / "whole")
    # The policy that sampled in an iteration is the one that the iteration before it left.
    best = int(sweep.history["iteration"][sweep.history["best_score"].idxmax()]) - 1
    spec_to_best = spec_for(trainer, "far", "box", params, iterations=best)
    act = exported(spec, tmp_path / "whole")
    assert_takes(act, evaluated_steps(spec_to_best, tmp_path / "to the best")[0])
    with pytest.raises(AssertionError, match="Not equal"):
        assert_takes(act, last)


def test_sacs_greedy_action_is_the_median_of_those_that_it_samples(tmp_path):
    wide = {"fcnet_kernel_initializer": "normal_", "head_fcnet_hiddens": []}
    spec = spec_for("rllib SAC", "vector", "box", rllib={"model_config": wide})
    steps, _ = evaluated_steps(spec, tmp_path)
    with contextlib.closing(trainer_for(spec)) as trainer:
        for _ in range(spec["stop"]["iterations"]):
            trainer.iterate()
        module = trainer.algorithm.get_module()
    seen = torch.tensor(np.array([each for each, _ in steps]))
    with torch.no_grad():
        outputs = module.forward_exploration({"obs": seen})["action_dist_inputs"]
    sampled = module.get_exploration_action_dist_cls().from_logits(outputs)
    median = sampled.sample(sample_shape=(20_000,)).median(dim=0).values
    box, act = ACTIONS["box"], exported(spec, tmp_path)
    for actions in ([action for _, action in steps], [act(each) for each, _ in steps]):
        unit = 2 * (np.array(actions) - box.low) / (box.high - box.low) - 1
        np.testing.assert_allclose(unit.reshape(median.shape), median, atol=0.1)


@pytest.mark.long
def test_sacs_tanh_changes_its_evaluation_and_not_its_training(tmp_path, monkeypatch):
    spec = spec_for("rllib SAC", does="box", params={"evaluation_interval": 1})
    spec["rllib"]["explore"] = False
    ours = train(spec, tmp_path / "ours").history
    monkeypatch.setattr("packtune.engines.rllib.runner.squash_greedy_actions", lambda module: None)
    stock = train(spec, tmp_path / "stock").history
    assert list(ours["fingerprint"]) == list(stock["fingerprint"])
    assert (ours["evaluation_score"] != stock["evaluation_score"]).all()
    remarks = packtune.export(tmp_path / "ours", tmp_path / "best")
    assert any("without their tanh" in each for each in remarks)


@pytest.mark.parametrize(
    "algorithm", ["PPO", *(pytest.param(n, marks=pytest.mark.long) for n in ("IMPALA", "DQN"))]
)
def test_a_recurrent_policy_of_rllib_is_refused(tmp_path, algorithm):
    lstm = {"model_config": {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}}
    if algorithm == "DQN":
        lstm["replay_buffer_config"] = {"type": "EpisodeReplayBuffer"}
    spec = spec_for(f"rllib {algorithm}", rllib=lstm)
    evaluated_steps(spec, tmp_path)
    with pytest.raises(packtune.BadInput, match="RLlib's use_lstm cannot be loaded"):
        exported(spec, tmp_path)


class Projecting(torch.nn.Linear):
    """Holds a random tensor that is in no state dict."""

    def __init__(self, shape):
        super().__init__(*shape, 8)
        self.register_buffer("projection", torch.randn(8, 8), persistent=False)

    def forward(self, observations):
        return super().forward(observations) @ self.projection


def test_a_model_with_unsaved_random_constants_plays_on_fused_and_is_refused_on_rllib(tmp_path):
    params = {"model": f"{__file__}:Projecting"}
    spec = spec_for("fused PPO", does="box", params=params)
    steps, _ = evaluated_steps(spec, tmp_path / "fused")
    assert_takes(exported(spec, tmp_path / "fused"), steps)
    spec = spec_for("rllib PPO", does="box", params=params, iterations=1)
    evaluated_steps(spec, tmp_path / "rllib")
    with pytest.raises(packtune.BadInput, match="not in its state dict"):
        exported(spec, tmp_path / "rllib")


@pytest.mark.parametrize("does", ["box", pytest.param("dict", marks=pytest.mark.long)])
def test_a_fused_policy_carries_its_memory_until_it_is_reset(tmp_path, does):
    spec = spec_for("fused PPO", "far", does, NORMALISED | {"use_lstm": True, "lstm_cell_size": 8})
    steps, _ = evaluated_steps(spec, tmp_path)
    act = exported(spec, tmp_path)
    for first in range(0, len(steps), LENGTH):
        act.reset()
        assert_takes(act, steps[first : first + LENGTH])
    with pytest.raises(AssertionError, match="Not equal"):
        assert_takes(act, steps)


def test_observation_moments_must_be_there_exactly_where_the_parameters_say(tmp_path):
    spec = spec_for("fused PPO", "far", params=NORMALISED, iterations=1)
    evaluated_steps(spec, tmp_path)
    exported(spec, tmp_path)
    file, name = tmp_path / "best" / EXPORTED_POLICY, "observation_moments"
    policy = StoredPolicy.decoded(file.read_bytes())
    others = {key: each for key, each in policy.weights.items() if key != name}
    narrow = others | {name: policy.weights[name][:, :1].copy()}
    for changed, error in [
        (replace(policy, weights=others), "the file has no such weight"),
        (replace(policy, weights=narrow), r"the file has the shape \(3, 1\)"),
        (
            replace(policy, params=policy.params | {"normalize_observations": False}),
            ".*the net has no such weight",
        ),
    ]:
        file.write_bytes(changed.encoded())
        with pytest.raises(packtune.BadInput, match=f"for '{name}' {error}"):
            packtune.load_policy(tmp_path / "best", Recording("far"))


@pytest.mark.parametrize(
    ("trainer", "trained", "given"),
    [("fused PPO", "discrete", "buttons"), ("rllib DQN", "discrete", "box")],
)
def test_an_env_with_actions_that_it_could_not_have_trained_on_is_refused(
    tmp_path, trainer, trained, given
):
    spec = spec_for(trainer, does=trained)
    evaluated_steps(spec, tmp_path)
    exported(spec, tmp_path)
    with pytest.raises(packtune.BadInput, match="does not fit this env"):
        packtune.load_policy(tmp_path / "best", Recording(does=given))
