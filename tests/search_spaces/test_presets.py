"""Presets, the hint at `fast`, and the spec that `init` prints."""

import inspect
import shutil

import pytest
import stable_baselines3 as sb3

import packtune
from packtune.cli.first_spec import first_spec
from packtune.errors import BadInput
from packtune.hyperparameters.presets import PRESETS
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import (
    EXAMPLES,
    MODELS,
    ROOT,
    prepare_as_stored,
    probe,
    train,
    trainer_for,
    written,
)

ENVS = {
    "PPO": ["CartPole-v1", "Pendulum-v1", "ALE/Pong-v5", probe("ManyButtons")],
    "DQN": ["CartPole-v1", "ALE/Pong-v5"],
    "SAC": ["Pendulum-v1"],
    "TD3": ["Pendulum-v1"],
}


def config_of(preset, algorithm="PPO", env=None, **params):
    spec = {"env": env or ENVS[algorithm][0], "algorithm": algorithm, "preset": preset}
    return prepare(spec | {"params": params, "stop": {"steps": 50_000}}).configs[0]


@pytest.mark.parametrize(
    ("preset", "algorithm", "env"),
    [(p, a, env) for p, algorithms in PRESETS.items() for a in algorithms for env in ENVS[a]],
)
def test_a_preset_is_the_same_config_as_its_values_typed_out(preset, algorithm, env):
    config = config_of(preset, algorithm, env)
    assert config.params.as_dict().keys() == config.params.declared.keys()
    typed = config_of(None, algorithm, env, **config.params.changed())
    assert (typed.config_id, typed.engine.name) == (config.config_id, "fused")
    assert config.config_id != config_of(None, algorithm, env).config_id


IDS = {
    "fast": "5f3e23 c18d1d ef05bf a7e84e a23bae 824d12 335c87",
    "sb3": "f38d24 e4e355 aedf74 de4b4f 871623 a79ef1 d880f9",
    "cleanrl": "73e5e8 d41b2f 372e6b 510909 a23bae 2b5d26 97d393",
}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_values_never_change(preset):
    configs = (config_of(preset, a, env) for a in PRESETS[preset] for env in ENVS[a][:3])
    assert " ".join(config.config_id[:6] for config in configs) == IDS[preset]


OWN_MODEL = f"{MODELS}:Small"
OF_THE_MLP = {"fcnet_hiddens", "fcnet_activation", "weight_init"}


def screen(pixels):
    return {"env": written("Screen"), "env_config": {"pixels": pixels}}


def with_each_model(env, preset="fast", algorithm="PPO"):
    spec = {"algorithm": algorithm, "preset": preset, "stop": {"steps": 50_000}}
    return env | spec | {"params": {"model": {"grid": ["mlp", OWN_MODEL]}}}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("PPO", {"env": "Pendulum-v1"}),
        ("PPO", screen(8)),
        ("PPO", screen(36)),
        ("DQN", {"env": "CartPole-v1"}),
        ("DQN", screen(36)),
    ],
)
def test_configs_that_search_the_model_differ_in_nothing_else(preset, algorithm, env):
    mlp, own = prepare(with_each_model(env, preset, algorithm)).configs
    theirs = mlp.params.as_dict()
    assert {n for n, each in own.params.as_dict().items() if each != theirs[n]} - OF_THE_MLP == {
        "model"
    }
    assert (mlp.refusals, own.refusals, own.params.clip_rewards) == ((), (), False)


def test_only_atari_is_learnt_from_the_signs_of_its_rewards():
    frames = prepare(screen(36) | {"preset": "fast", "stop": {"steps": 1}}).configs[0].params
    assert (frames.model, frames.lr, frames.normalize_rewards) == ("nature_cnn", 2.5e-4, True)
    assert not frames.clip_rewards
    assert config_of("fast", env="ALE/Pong-v5", model="mlp").params.clip_rewards


def test_a_stored_sweep_keeps_the_values_that_followed_its_model():
    spec = with_each_model({"env": "Pendulum-v1"})
    mlp, own = prepare_as_stored(spec).configs
    assert (own.params.clip_rewards, own.params.lr, own.params.clip_param) == (True, 2.5e-4, 0.1)
    assert mlp.config_id == prepare(spec).configs[0].config_id


@pytest.mark.parametrize("env", [{"env": "Pendulum-v1"}, screen(8), {"env": probe("Beacon")}])
def test_a_module_gets_the_normalised_observations_that_an_mlp_does(env):
    def first_seen(model):
        params = {"model": model, "train_batch_size": 16, "compile": "eager", "num_gpus": 0}
        params |= {"normalize_observations": True, "minibatch_size": 16}
        trainer = trainer_for(with_each_model(env) | {"params": params})
        return trainer, trainer.sampler.collect(trainer.members, trainer.state).observations[0, 0]

    (trainer, seen), reached = first_seen(OWN_MODEL), []
    assert seen.equal(first_seen("mlp")[1])
    encoder = trainer.algorithm.net._net.encoder
    encoder.net.register_forward_pre_hook(lambda _, given: reached.append(given[0]))
    encoder(seen + 1)
    assert reached[0].sum().item() == pytest.approx((seen + 1).sum().item())


@pytest.mark.long
def test_a_module_learns_pendulum_under_fast(tmp_path):
    params = {"model": f"{MODELS}:TwoLayers", "num_gpus": 0}
    spec = {"env": "Pendulum-v1", "preset": "fast", "params": params, "stop": {"steps": 100_000}}
    assert train(spec, tmp_path).runs["score"].item() > -700


THEIR_NAMES = {
    "gamma": "gamma",
    "n_epochs": "num_epochs",
    "n_steps": "train_batch_size",
    "gae_lambda": "lambda_",
    "clip_range": "clip_param",
    "vf_coef": "vf_loss_coeff",
    "max_grad_norm": "grad_clip",
    "buffer_size": "replay_capacity",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "tau": "tau",
    "train_freq": "train_frequency",
    "gradient_steps": "gradient_steps",
    "exploration_final_eps": "final_epsilon",
    "policy_delay": "policy_delay",
    "target_policy_noise": "target_noise",
}


@pytest.mark.parametrize("algorithm", ENVS)
def test_sb3_has_the_defaults_of_the_installed_library(algorithm):
    ours = config_of("sb3", algorithm).params.as_dict()
    theirs = {
        n: p.default for n, p in inspect.signature(getattr(sb3, algorithm)).parameters.items()
    }
    names = {n: each for n, each in THEIR_NAMES.items() if n in theirs and each in ours}
    if algorithm != "PPO":
        names.pop("n_steps", None)
    names["batch_size"] = "minibatch_size" if algorithm == "PPO" else "train_batch_size"
    assert {n: ours[each] for n, each in names.items()} == {n: theirs[n] for n in names}
    assert {ours[n] for n in ours if n == "lr" or n.endswith(("r_lr", "c_lr", "a_lr"))} == {
        theirs["learning_rate"]
    }


def test_the_spec_wins_over_its_preset_and_the_rest_follows():
    params = config_of(
        "cleanrl", num_envs_per_env_runner=16, clip_param=0.1, lr_schedule="none"
    ).params
    assert (params.train_batch_size, params.minibatch_size) == (2048, 512)
    assert (params.vf_change_limit, params.schedule_steps) == (0.1, None)
    assert config_of("sb3", use_lstm=True).params.weight_init == "uniform"
    assert config_of("sb3", "DQN").params.epsilon_steps == 5000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"preset": "sb2"}, "preset: .*did you mean 'sb3'"),
        ({"preset": "sb3", "algorithm": "APPO"}, "preset: sb3 has no settings for APPO"),
        ({"preset": "sb3", "engine": "rllib"}, "preset: .* needs the fused engine"),
        ({"preset": "cleanrl"}, "a linear schedule needs a length"),
    ],
)
def test_a_preset_that_cannot_hold_is_refused(keys, message):
    with pytest.raises(BadInput, match=message):
        prepare({"env": "CartPole-v1", "stop": {"iterations": 1}} | keys)


def test_plan_hints_at_fast_only_where_it_is_several_times_quicker():
    bare = {"env": "CartPole-v1", "params": {"lr": {"grid": [1e-3, 1e-4]}}, "stop": {"steps": 1}}
    assert "hint: RLlib's defaults are slow here: 'preset: fast'" in str(packtune.plan(bare))
    for spec in (bare | {"preset": "sb3"}, bare | {"engine": "rllib"}, EXAMPLES / "cartpole.yaml"):
        assert packtune.plan(spec).preset_hint is None


@pytest.mark.parametrize(
    ("algorithm", "env"), [(algorithm, env) for algorithm in ENVS for env in ENVS[algorithm]]
)
def test_a_first_spec_searches_and_is_valid_as_printed(tmp_path, algorithm, env):
    (path := tmp_path / "spec.yaml").write_text(first_spec(env, algorithm))
    prepared = prepare(path)
    assert (prepared.spec.env, prepared.warnings) == (env, [])
    assert len(prepared.configs) > 1
    assert len({run.shape for run in prepared.runs}) == 1


def test_a_first_spec_uses_a_mask_and_quotes_its_env(tmp_path, monkeypatch):
    assert "  action_mask: true " in first_spec("Taxi-v3", "PPO")
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests" / "replay_envs.py", "[my] #1.py")
    (path := tmp_path / "spec.yaml").write_text(first_spec("[my] #1.py:Counts", "DQN"))
    assert prepare(path).spec.env == "[my] #1.py:Counts"


@pytest.mark.parametrize(
    ("env", "algorithm", "message"),
    [
        ("Acrobat-v1", "PPO", "did you mean 'Acrobot-v1'"),
        ("Pendulum-v1", "DQN", "DQN needs an env with Discrete actions"),
        ("CartPole-v1", "ppo2", "--algorithm"),
    ],
)
def test_init_refuses_what_would_not_run(env, algorithm, message):
    with pytest.raises(BadInput, match=message):
        first_spec(env, algorithm)
