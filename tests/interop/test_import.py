"""`packtune import`, on files in the style of each tool."""

import json
import math
import re
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packtune
from packtune.interop.importing.draft import Draft
from packtune.interop.importing.python_text import Code, parsed
from packtune.interop.importing.translation import import_file
from packtune.interop.importing.wandb_distributions import axis_for
from packtune.search_spaces.reading.validation import load_spec
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import EXAMPLES, train
from tests.helpers import packtune as command
from tests.own_trainers.scripts import PRELUDE, sweep


def imported(folder, text, name="theirs.yaml", env=None, algorithm=None):
    """The path of the spec, and its gaps by key. Each gap must be in the spec too."""
    (folder / name).write_text(textwrap.dedent(text))
    spec, gaps = import_file(str(folder / name), env, algorithm)
    (folder / "spec.yaml").write_text(spec)
    assert all(f"# - {gap.partition(' ')[0]}" in spec for gap in gaps)
    return folder / "spec.yaml", dict(gap.split(": ", 1) for gap in gaps)


def wandb(parameters, method="random", more=""):
    return f"program: train.py\nmethod: {method}\nparameters: {parameters}\n{more}"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("{values: [1, a]}", {"choice": [1, "a"]}),
        ("{value: {a: 1}}", {"value": {"a": 1}}),
        ("{min: 1, max: 4}", {"int": [1, 4]}),
        ("{min: 1, max: 4.0}", {"uniform": [1, 4]}),
        ("{distribution: uniform, min: '1e-5', max: 1}", {"uniform": [1e-5, 1]}),
        ("{distribution: log_uniform_values, min: 1e-5, max: 1}", {"loguniform": [1e-5, 1]}),
        (
            f"{{distribution: log_uniform, min: {math.log(1e-3)}, max: 0}}",
            {"loguniform": [1e-3, 1]},
        ),
        (
            f"{{distribution: inv_log_uniform, min: 0, max: {math.log(4)}}}",
            {"loguniform": [0.25, 1]},
        ),
        ("{distribution: inv_log_uniform_values, min: 0.1, max: 2}", {"loguniform": [0.1, 2]}),
        ("{distribution: q_uniform, min: 0.1, max: 0.3, q: 0.1}", {"choice": [0.1, 0.2, 0.3]}),
        ("{distribution: q_uniform, min: 16, max: 80, q: 32}", {"choice": [32, 64]}),
        ("{distribution: q_log_uniform_values, min: 8, max: 99}", {"logint": [8, 99]}),
    ],
)
def test_a_wandb_distribution_with_a_counterpart(tmp_path, theirs, ours):
    spec, gaps = imported(tmp_path, wandb(f"{{x: {theirs}}}"))
    assert load_spec(spec).params["x"].written() == ours
    assert "parameters.x" not in gaps


@pytest.mark.parametrize(
    ("theirs", "median"),
    [
        ("normal, mu: 3, sigma: 2", 3),
        ("log_normal, mu: 0", 1),
        ("q_normal, mu: 40, sigma: 20, q: 2", 40),
        ("beta, a: 2, b: 2", 0.5),
        ("q_log_uniform_values, min: 1000, max: 100000, q: 8", 10_000),
    ],
)
def test_any_other_becomes_its_quantiles_and_says_so(tmp_path, theirs, median):
    spec, gaps = imported(tmp_path, wandb(f"{{x: {{distribution: {theirs}}}}}"))
    assert load_spec(spec).params["x"].values[10] == median
    assert "quantiles" in gaps["parameters.x"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("distribution: q_uniform, min: 16, max: 80, q: 32", [16, 48]),
        ("distribution: q_uniform, min: 0.1, max: 0.5, q: 0.2", [0.1, 0.3]),
        ("distribution: q_uniform, min: 0.5, max: 3", [0.5, 1.5, 2.5]),
        ("distribution: q_uniform, min: -0.3, max: 0.05, q: 0.1", [-0.3, -0.2, -0.1, 0]),
        ("min: 2, max: 4", [2, 3, 4]),
        ("min: 1, max: 20001", list(range(1, 20002, 1000))),
        ("values: [yes, No, 'on', n, 1e6]", [True, False, "on", "n", 1_000_000]),
    ],
)
def test_a_wandb_grid_has_the_values_that_wandb_would_run(tmp_path, theirs, ours):
    spec, gaps = imported(tmp_path, wandb(f"{{x: {{{theirs}}}}}", "grid"))
    assert repr(load_spec(spec).params["x"].values) == repr(ours)
    assert ("parameters.x" in gaps) == (len(ours) > 20)


@given(st.integers(-50, 50), st.integers(1, 50), st.integers(1, 30), st.sampled_from([1, 10, 1000]))
def test_a_grid_with_a_step_is_numpys_range(first, width, step, scale):
    low, high, step = first / scale, (first + width) / scale, step / scale
    entry = {"distribution": "q_uniform", "min": low, "max": high, "q": step}
    grid = axis_for("x", entry, True, Draft())["grid"]
    assert grid == pytest.approx(np.arange(low, high, step).tolist())


NESTED = """
  net: {parameters: {width: {value: 8}, head: {parameters: {kind: {value: a}}}}}
  a.b: {value: [x, yes]}
  on: {value: yes}
  off: {value: false}
  num_gpus: {value: 2}
  seed: {value: 7}"""
CONFIG = {"net": {"width": 8, "head": {"kind": "a"}}, "a.b": ["x", True], "on": True, "off": False}
CONFIG |= {"num_gpus": 2, "seed": 7}


def arguments_seen(folder, macro):
    body = "open(sys.argv[1], 'w').write(json.dumps(sys.argv[2:])); say(1, score=1)"
    (folder / "train.py").write_text(PRELUDE + body)
    command = ["${env}", "${interpreter}", "${program}", f"{folder}/seen", "{on}", f"${{{macro}}}"]
    assert sweep(imported(folder, wandb(NESTED, "grid", f"command: {command}"))[0]).complete
    literal, *arguments = json.loads((folder / "seen").read_text())
    assert literal == "{on}"
    return arguments


@pytest.mark.parametrize("macro", ["args", "args_no_boolean_flags", "args_no_equals", "args_json"])
@pytest.mark.usefixtures("without_ray")
@pytest.mark.slow
@pytest.mark.long
def test_an_imported_wandb_sweep_gives_its_script_the_agents_own_arguments(tmp_path, macro):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    agents = create_sweep_command_args({"args": {k: {"value": v} for k, v in CONFIG.items()}})
    assert arguments_seen(tmp_path, macro) == agents[macro]


@pytest.mark.usefixtures("without_ray")
def test_hydra_gets_nested_parameters_by_dotted_names(tmp_path):
    arguments = arguments_seen(tmp_path, "args_override_hydra")
    assert arguments[:4] == ["++net.width=8", "++net.head.kind=a", '++a.b=["x", true]', "++on=True"]


@pytest.mark.usefixtures("without_ray")
def test_a_variable_in_the_command_is_read_where_the_run_starts(tmp_path, monkeypatch):
    body = "say(1, score=sys.argv[1:] == ['--data=/sets/a', '{\"x\": 1}'] and 5)"
    (tmp_path / "train.py").write_text(PRELUDE + body)
    more = "command: [python, '${program}', '--data=${envvar:DATA_ROOT}/a', '${args_json}']"
    path, _ = imported(tmp_path, wandb("{x: {value: 1}}", more=more))
    monkeypatch.setenv("DATA_ROOT", "/sets")
    assert sweep(path).runs["score"].tolist() == [5]


READS_ITS_CONFIG = """
import json, sys, wandb
wandb.init(project="mine", config={"net": {"width": 1}})
json.dump([sys.argv[2:], dict(wandb.config)], open(sys.argv[1], "w"))
wandb.log({"loss": float(open("data/loss.txt").read())})
"""


@pytest.mark.usefixtures("without_ray")
@pytest.mark.long
def test_an_imported_sweep_runs_a_script_that_knows_only_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (tmp_path / "train.py").write_text(READS_ITS_CONFIG)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "loss.txt").write_text("0.25")
    more = f"metric: {{name: loss}}\ncommand: [python, '${{program}}', {tmp_path}/seen]"
    path, gaps = imported(tmp_path, wandb(NESTED, "grid", more))
    assert (sweep(path).runs["score"].tolist(), gaps) == ([0.25], {})
    assert json.loads((tmp_path / "seen").read_text()) == [[], CONFIG]


def test_a_wandb_sweeps_search_and_what_it_leaves_out(tmp_path):
    more = """metric: {name: loss, target: 0.1}\nrun_cap: 7\nproject: "p\\nstop: 1"
early_terminate: {type: hyperband}\ncommand: ['${program}', '${unknown}', '${args}']"""
    parameters = "{x: {values: [1, 2], probabilities: [0.9, 0.1]}, seed: {values: [4, 5]}}"
    path, gaps = imported(tmp_path, wandb(parameters, "bayes", more))
    spec = load_spec(path)
    assert (spec.search.method, spec.search.samples, spec.search.direction) == ("optuna", 7, "min")
    assert (spec.seeds, spec.script.command[-1], spec.script.score) == (
        [4, 5],
        "--seed={seed}",
        "loss",
    )
    left_out = {"metric.target", "project", "early_terminate", "parameters.x.probabilities"}
    assert gaps.keys() == left_out | {"command", "method"}


def test_with_an_env_a_wandb_sweep_trains_packtunes_own_algorithm(tmp_path):
    parameters = "{learning_rate: {values: [0.1, 0.2]}, n_steps: {value: 5}}"
    spec, gaps = imported(tmp_path, wandb(parameters, "grid"), env="CartPole-v1")
    assert packtune.expand(spec)["lr"].tolist() == [0.1, 0.2]
    assert "train_batch_size" in gaps["parameters.n_steps"]


ZOO = """
atari:
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: !!float 2e6
Acrobot-v1: &usual
  n_timesteps: !!float 3e4
  policy: 'MlpPolicy'
  n_envs: 2
  n_steps: 16
  learning_rate: lin_5e-3
  clip_range: lin_0.3
Pendulum-v0:
  <<: *usual
  normalize: "{'norm_obs': False, 'clip_obs': 5}"
  use_sde: True
  frame_stack: 2
  env_wrapper:
    - gymnasium.wrappers.TimeLimit: {max_episode_steps: 9}
  policy_kwargs: "dict(activation_fn=nn.ReLU, ortho_init=False,
                       net_arch=dict(pi=[8, 4], vf=[9]),
                       optimizer_class=open('evaluated', 'w'))"
"""


def test_a_zoo_entry_with_schedules_wrappers_and_a_net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec, gaps = imported(tmp_path, ZOO, "ppo.yml", env="Pendulum-v1")
    (config,) = prepare(spec).configs
    wanted = {"lr": 5e-3, "lr_schedule": "linear", "clip_param": 0.3, "clip_schedule": "linear"}
    wanted |= {"train_batch_size": 32, "minibatch_size": 32, "schedule_steps": 30_000}
    wanted |= {"normalize_rewards": True, "normalize_observations": False}
    wanted |= {"fcnet_hiddens": [8, 4], "fcnet_activation": "relu", "weight_init": "uniform"}
    assert wanted.items() <= config.params.as_dict().items()
    assert (config.env.facts.shape, len(config.env.wrappers)) == ((2, 3), 3)
    nets = {"policy_kwargs.net_arch", "policy_kwargs.optimizer_class"}
    assert gaps.keys() == nets | {"env", "use_sde", "normalize.clip_obs"}
    assert not (tmp_path / "evaluated").exists()


def test_the_zoos_atari_entry_serves_any_game(tmp_path):
    spec = load_spec(imported(tmp_path, ZOO, "ppo.yml", env="PongNoFrameskip-v4")[0])
    assert (spec.env, spec.env_config) == ("ALE/Pong-v5", {"repeat_action_probability": 0})
    assert (spec.wrappers, spec.params["clip_rewards"].values) == ([], [True])


def test_the_zoos_atari_wrapper_brings_its_settings(tmp_path):
    text = """
    atari:
      policy: CnnPolicy
      frame_stack: 4
      env_kwargs: {frameskip: 1}
      env_wrapper:
        - stable_baselines3.common.atari_wrappers.AtariWrapper: {clip_reward: no, screen_size: 64}
    """
    spec = load_spec(imported(tmp_path, text, "ppo.yml", env="ALE/Pong-v5")[0])
    assert spec.env_config == {"img_height": 64, "img_width": 64}
    assert spec.params["clip_rewards"].values == [False]


BONUS = """
import gymnasium

class Bonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 1000, *rest
"""


def test_a_zoo_wrappers_bonus_is_in_no_score(tmp_path):
    (tmp_path / "bonuses.py").write_text(BONUS)
    wrappers = "[bonuses.Bonus, gymnasium.wrappers.RecordEpisodeStatistics]"
    text = f"CartPole-v1: {{n_timesteps: 128, n_steps: 128, env_wrapper: {wrappers}}}"
    spec, _ = imported(tmp_path, text, "ppo.yml")
    runs = train(spec, tmp_path / "out", ["seeds=1", "final_evaluation.episodes=2"]).runs
    assert runs.loc[0, ["score", "evaluation.score"]].between(8, 500).all()


OFF_POLICY = {
    "dqn_mountaincar": """{n_timesteps: 1.2e5, learning_rate: 4e-3, gamma: 0.98, batch_size: 128,
        buffer_size: 10000, learning_starts: 1000, target_update_interval: 600, train_freq: 16,
        gradient_steps: 8, exploration_fraction: 0.2, exploration_final_eps: 0.07,
        policy_kwargs: 'dict(net_arch=[256, 256])'}""",
    "sac_pendulum": "{n_timesteps: 20000, learning_rate: 1e-3}",
    "td3_pendulum": """{n_timesteps: 20000, gamma: 0.98, buffer_size: 200000, noise_type: normal,
        learning_starts: 10000, noise_std: 0.1, train_freq: 1, gradient_steps: -1}""",
}


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_zoo_entry_is_the_config_that_reproduces_its_published_score(tmp_path, name):
    (ours,) = prepare(EXAMPLES / "published" / f"{name}.yaml").configs
    text = f"{ours.env.reference}: {OFF_POLICY[name]}"
    spec, gaps = imported(tmp_path, text, algorithm=name[:3])
    plain = ours.params.replace(evaluation_interval=None, evaluation_duration=10)
    assert (prepare(spec).configs[0].params, gaps) == (plain, {})


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.text("a'\\", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
)


@given(LITERALS)
def test_python_text_gives_its_literal_and_leaves_all_else_as_source(value):
    assert parsed("key", f"dict(a={value!r}, b=-f(1))") == {"a": value, "b": Code("-f(1)")}


RLLIB = """
mine:
  run: PPO
  env: CartPole-v1
  num_samples: 2
  checkpoint_freq: 5
  stop: {env_runners/episode_return_mean: 100, timesteps_total: 5000}
  config:
    framework: torch
    num_workers: 2
    num_envs_per_worker: 3
    batch_mode: truncate_episodes
    lambda: {grid_search: [0.5, 0.9]}
    num_sgd_iter: 2
    lr_schedule: [[0, 0.01], [4000, 0.001]]
    observation_filter: MeanStdFilter
    horizon: 10
    model: {fcnet_hiddens: [8], custom_model: mine}
other:
  run: DQN
  env: CartPole-v1
  config: {num_atoms: 5, replay_buffer_config: {capacity: 99}, double_q: false}
"""


@pytest.mark.slow
def test_an_rllib_experiment_of_the_old_api(tmp_path):
    path, gaps = imported(tmp_path, RLLIB, algorithm="ppo")
    spec, configs = load_spec(path), packtune.expand(path)
    assert (spec.seeds, spec.stop.steps, spec.stop.reward) == ([1, 2], 5000, 100)
    wanted = {"engine": "fused", "num_envs_per_env_runner": 6, "num_epochs": 2, "lambda_": 0.9}
    wanted |= {"lr": 0.01, "final_lr": 0.001, "normalize_observations": True, "fcnet_hiddens": (8,)}
    assert configs.iloc[1][list(wanted)].to_dict() == wanted
    assert gaps.keys() == {"num_workers", "horizon", "model.custom_model", "checkpoint_freq"}
    path, gaps = imported(tmp_path, RLLIB, algorithm="DQN")
    (config,) = prepare(path).configs
    assert (config.engine.name, config.params.replay_capacity) == ("rllib", 99)
    assert (config.params.rllib, gaps.keys()) == ({"num_atoms": 5, "double_q": False}, {"stop"})


CLIPPED = {"clip_rewards": True, "terminal_on_life_loss": True}


@pytest.mark.parametrize(
    ("config", "settings", "params"),
    [
        ("env_config: {frameskip: 1}", {"frameskip": 4}, CLIPPED),
        ("env_config: {frameskip: 3}", {"frameskip": 3}, CLIPPED),
        ("clip_rewards: no", {}, CLIPPED | {"clip_rewards": False}),
        (
            "model: {dim: 42, framestack: off}",
            {"img_height": 42, "img_width": 42, "stack_num": 1},
            CLIPPED,
        ),
        ("enable_env_runner_and_connector_v2: true", {}, {}),
    ],
)
def test_rllibs_old_stack_wraps_an_atari_game_unasked(tmp_path, config, settings, params):
    path, gaps = imported(tmp_path, f"run: PPO\nenv: ale_py:ALE/Pong-v5\nconfig: {{{config}}}")
    written = load_spec(path).written()
    assert (written["env_config"], written["params"]) == (settings, params)
    assert gaps.keys() == {"env", "stop"}


@pytest.mark.slow
def test_what_the_rllib_engine_cannot_do_to_a_game_is_listed(tmp_path):
    path, gaps = imported(tmp_path, "run: DQN\nenv: ALE/Pong-v5")
    assert gaps.keys() == {"env", "stop", *CLIPPED}
    assert not prepare(path).configs[0].refusals


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        (
            "{program: a, method: bayes, run_cap: 3, metric: {name: r, goal: maximize}, "
            "parameters: {a: {min: 1, max: 4}, b: {distribution: uniform, min: 0, max: 1}}}",
            {"bayes": "BAYES", "maximize": "Maximize", "uniform": "Uniform", r"\d": r"'\g<0>'"},
        ),
        (
            "{run: PPO, env: A, num_samples: 2, stop: {timesteps_total: 9}, config: {gamma: 1, "
            "framework: torch, use_gae: true, observation_filter: MeanStdFilter}}",
            {"PPO": "ppo", "torch": "Torch", "Std": "std", "true": "Yes", r"\d": r"'\g<0>'"},
        ),
        (
            "A: {policy: MlpPolicy, n_timesteps: 9, n_envs: 2, normalize: true, clip_range: lin_1}",
            {"MlpPolicy": "MLPPOLICY", "true": "on", "lin_": "LIN_", r" (\d)": r" '\1'"},
        ),
    ],
)
def test_names_in_another_case_and_quoted_numbers_import_alike(tmp_path, clean, typed):
    wanted = imported(tmp_path, clean, "ppo.yml")[0].read_text()
    for pattern, replacement in typed.items():
        clean = re.sub(pattern, replacement, clean)
    assert imported(tmp_path, clean, "ppo.yml")[0].read_text() == wanted


@pytest.mark.slow
def test_a_fragment_shorter_than_n_step_is_raised_to_it(tmp_path):
    text = "{run: SAC, env: Pendulum-v1, config: {n_step: 3, rollout_fragment_length: 1}}"
    path, gaps = imported(tmp_path, text)
    assert prepare(path).configs[0].params.rollout_fragment_length == 3
    assert "rollout_fragment_length" in gaps


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (ZOO, {"name": "ppo.yml"}, "pass --env .* Acrobot-v1"),
        (ZOO, {"env": "Acrobot-v1"}, "pass --algorithm"),
        (ZOO, {"name": "a2c.yml"}, "packtune has no A2C"),
        (ZOO, {"name": "ppo.yml", "env": "Acrobat-v1"}, "did you mean 'Acrobot-v1'"),
        ("E: {n_timesteps: 5, policy_kwargs: 'dict('}", {"name": "ppo.yml"}, "not a Python"),
        ("E: {n_timesteps: 5, learning_rate: lin_x}", {"name": "ppo.yml"}, "expected a number"),
        ("E: {policy: CnnPolcy}", {"name": "ppo.yml"}, "did you mean 'CnnPolicy'"),
        (RLLIB, {}, r"pick one experiment .* other \(DQN"),
        ("a: {run: A3C, env: E}", {}, "no such algorithm"),
        ("a: {run: PPO, config: {multiagent: {}}}", {}, "rllib_config"),
        (wandb("{x: {min: 1}}"), {}, "parameters.x: it needs 'max'"),
        (wandb("{x: {distribution: unifrom}}"), {}, "did you mean 'uniform'"),
        (wandb("{x: {distribution: log_uniform, min: 1, max: 1e4}}"), {}, "do not suit"),
        (wandb("{x: 3}"), {}, "expected a mapping"),
        (wandb("{x: {distribution: q_uniform, min: 1, max: 1}}", "grid"), {}, "max must be above"),
        (wandb("{x: {distribution: q_uniform, min: 1, max: 2, q: 0}}"), {}, "q must be above 0"),
        ("a: {run: null, env: E}", {}, "run: it is empty"),
        ("a: {env: CartPole-v1}", {}, "is not a W&B sweep file .*'run', with 'env'"),
    ],
)
def test_a_file_that_cannot_be_imported_is_refused_with_the_cause(tmp_path, text, options, cause):
    with pytest.raises(packtune.BadInput, match=cause):
        imported(tmp_path, text, **options)


@pytest.mark.parametrize(
    ("text", "kind"), [(ZOO, "RL Zoo"), (RLLIB, "RLlib experiment"), (wandb("{}"), "W&B sweep")]
)
def test_given_such_a_file_plan_says_what_it_is_and_names_import(tmp_path, text, kind):
    (tmp_path / "theirs.yml").write_text(text)
    with pytest.raises(packtune.BadInput, match=f"{kind} file, not a spec.* packtune import /"):
        packtune.plan(tmp_path / "theirs.yml")


@pytest.mark.slow
def test_the_command_prints_the_spec_and_lists_the_gaps_on_standard_error(tmp_path):
    (tmp_path / "ppo.yml").write_bytes(b"\xef\xbb\xbf" + ZOO.replace("\n", "\r\n").encode())
    done = command("import", tmp_path / "ppo.yml", "--env", "Pendulum-v1")
    assert done.stdout == imported(tmp_path, ZOO, "ppo.yml", env="Pendulum-v1")[0].read_text()
    assert "note: use_sde: True is left out" in done.stderr


@pytest.mark.parametrize(
    ("text", "options", "gap"),
    [
        ("{run: PPO, env: A-v0, num_samples: 5, config: {seed: 1}}", {}, "num_samples"),
        ("{run: PPO, env: A-v0, config: {lr: 1, lr_schedule: [[0, 0.1], [9, 0]]}}", {}, "lr"),
        ("{run: PPO, env: A-v0, config: {model: {fcnet_activation: x}}}", {}, "fcnet_activation"),
        (
            "{run: SAC, env: A-v0, config: {replay_buffer_config: {type: MultiAgentReplayBuffer}}}",
            {},
            "replay_buffer_config.type",
        ),
        (
            "A-v0: {policy: MlpPolicy, n_timesteps: 9, env_kwargs: 'dict(g=[2 * 4.9])'}",
            {"name": "ppo.yml"},
            "env_kwargs.g",
        ),
        (wandb("{device: {value: 1}}"), {"env": "A-v0"}, "parameters.device"),
    ],
)
def test_what_cannot_be_kept_is_listed_and_the_rest_is_imported(tmp_path, text, options, gap):
    path, gaps = imported(tmp_path, text, **options)
    assert "is left out" in gaps[gap]
    assert load_spec(path).env == "A-v0"


def test_a_batch_for_each_learner_becomes_that_of_all(tmp_path):
    text = "{run: PPO, env: A-v0, config: {train_batch_size_per_learner: 500, num_learners: '2'}}"
    assert "train_batch_size: 1000" in imported(tmp_path, text)[0].read_text()


@pytest.mark.parametrize(
    ("text", "algorithm", "is_masked"),
    [
        pytest.param(
            "run: DQN\nenv: Taxi-v3\nconfig: {lr: 0.1}", None, False, marks=pytest.mark.slow
        ),
        (wandb("{lr: {values: [0.1]}}"), "APPO", False),
        (wandb("{tau: {values: [0.1]}}"), "DQN", True),
        ("Taxi-v3: {n_timesteps: 1000, policy: MlpPolicy}", "PPO", True),
    ],
)
def test_an_env_with_a_mask_imports_as_a_spec_that_runs(tmp_path, text, algorithm, is_masked):
    spec, _ = imported(tmp_path, text, env="Taxi-v3", algorithm=algorithm)
    (config,) = prepare(spec).configs
    assert (config.refusals, config.params.action_mask) == ((), is_masked)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_a_normalising_wrapper_imports_as_a_spec_that_runs(tmp_path, algorithm):
    entry = (
        "n_timesteps: 1000, policy: MlpPolicy, env_wrapper: gymnasium.wrappers.NormalizeObservation"
    )
    spec, gaps = imported(tmp_path, f"Pendulum-v1: {{{entry}}}", algorithm=algorithm)
    (config,) = prepare(spec).configs
    assert (config.env.wrappers, config.params.normalize_observations) == ((), algorithm == "PPO")
    assert "NormalizeObservation" in gaps["env_wrapper"]
