"""Sweeps over the user's own `AlgorithmConfig`."""

import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec

import packtune
from packtune.engines.own.rllib_configs.engine import overlaid
from tests.helpers import EXAMPLES
from tests.own_trainers.scripts import function, sweep, write_spec

OWN_PARTS = """
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.rl_module import RLModuleSpec


class Marked(DefaultPPOTorchRLModule):
    mark = 7


class Counting(ConnectorV2):
    def __call__(self, *, batch, metrics=None, **more):
        if metrics:
            metrics.log_value("connected", 1.0)
        return batch


class Logging(RLlibCallback):
    def on_episode_end(self, *, metrics_logger, rl_module, env_runner, **more):
        metrics_logger.log_value("mark", float(rl_module.mark))
        metrics_logger.log_value("width", float(rl_module.model_config["fcnet_hiddens"][0]))
        metrics_logger.log_value("gamma", env_runner.config.gamma)


def config():
    return (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=1, env_to_module_connector=lambda *given: Counting())
        .callbacks(Logging)
        .rl_module(rl_module_spec=RLModuleSpec(Marked), model_config={"fcnet_hiddens": [4]})
        .training(train_batch_size_per_learner=128, num_epochs=1)
    )
"""
PETTINGZOO = """
import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune import register_env


class Wages(ParallelEnv):
    possible_agents, metadata = ["rich", "poor"], {}

    def __init__(self, wage):
        self.wages = {"rich": 10.0 - wage, "poor": float(wage)}
        self.observation_spaces = dict.fromkeys(self.wages, gym.spaces.Box(0, 1, (1,)))
        self.action_spaces = dict.fromkeys(self.wages, gym.spaces.Discrete(2))

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.agents = list(self.wages)
        return {a: np.zeros(1, np.float32) for a in self.wages}, {a: {} for a in self.wages}

    def step(self, actions):
        seen, info = self.reset()
        return seen, dict(self.wages), dict.fromkeys(seen, True), dict.fromkeys(seen, False), info


def config():
    register_env("wages", lambda settings: ParallelPettingZooEnv(Wages(**settings)))
    return (
        PPOConfig()
        .environment("wages")
        .multi_agent(policies={"rich", "poor"}, policy_mapping_fn=lambda agent, *_, **__: agent)
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=16, minibatch_size=16, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [4]})
    )
"""
LEAGUE = """
import threading

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

wages = config


class League(RLlibCallback):
    past = []

    def __init__(self):
        self.rounds = self.episodes = 0
        self.lock = threading.Lock()

    def on_episode_end(self, *, metrics_logger, **_):
        self.episodes += 1
        metrics_logger.log_value("played", self.episodes, reduce="max")

    def on_train_result(self, *, algorithm, result, **_):
        self.rounds, self.algorithm = self.rounds + 1, algorithm
        self.past.append(name := f"past_{self.rounds}")
        algorithm.add_module(name, RLModuleSpec.from_module(algorithm.get_module("rich")))
        result |= {"rounds": self.rounds, "modules": len(algorithm.env_runner.module)}


def config():
    League.past = []
    return wages().environment(env_config={"wage": 1}).callbacks(League)
"""
RISING = """
import gymnasium as gym
from ray.rllib.algorithms.ppo import PPOConfig


class Rising(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, settings):
        self.steps = 0

    def reset(self, **_):
        return self.observation_space.low, {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.low, float(self.steps > 30), self.steps % 3 == 0, False, {}


def log_wins(*, metrics_logger, **_):
    metrics_logger.log_value("win_rate", 0.5)


def config():
    return (
        PPOConfig()
        .environment(Rising)
        .callbacks(on_episode_end=log_wins)
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=20, minibatch_size=20, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [4]})
    )
"""


def small():
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.training(train_batch_size_per_learner=128, num_epochs=1)
    return config.rl_module(model_config={"fcnet_hiddens": [4]})


def spec_for(folder, source, **keys):
    (folder / "mine.py").write_text(source)
    return write_spec(folder, {"rllib_config": "mine.py:config", "stop": {"iterations": 1}} | keys)


@pytest.mark.long
def test_the_users_module_connector_and_callback_are_kept_also_on_a_remote_runner(tmp_path):
    params = {"gamma": 0.5, "model_config.fcnet_hiddens": [6], "num_gpus": 0.25}
    names = ["mark", "width", "gamma", "connected"]
    spec = spec_for(tmp_path, OWN_PARTS, params=params, metrics=names)
    assert len(packtune.plan(spec, gpus=1, cpus=4).trial_kinds[0]["bundles"]) == 2
    (run,) = sweep(spec, simulate_gpus=1).runs.to_dict("records")
    assert [run[f"metrics.{name}"] for name in names] == pytest.approx([7, 6, 0.5, 1])
    assert (run["status"], run["gpu_share"], run["gpu_ids"]) == ("finished", 0.25, (0,))


@pytest.mark.long
def test_each_policy_of_a_pettingzoo_env_has_a_score_and_may_be_the_objective(tmp_path):
    spec = spec_for(tmp_path, PETTINGZOO, params={"env_config.wage": {"grid": [1, 3]}})
    columns = ["env_config.wage", "score", "metrics.poor", "metrics.rich"]
    for policy, best in {"poor": [3, 10, 3, 7], "rich": [1, 10, 1, 9]}.items():
        done = sweep(spec, f"search.objective=metrics.{policy}", "packing.max_trials=1")
        assert done.configs[columns].iloc[0].tolist() == best


@pytest.mark.long
def test_a_config_object_repeats_resumes_and_leaves_rllibs_checkpoint(tmp_path):
    settings = ["lr=1e-3", "loggers=[]", "stop.iterations=2"]
    first = packtune.run(small(), tmp_path, overrides=[*settings, "checks.reruns=1"])
    assert all(each.passed for each in packtune.check(first))
    more = packtune.run(small(), tmp_path, overrides=[*settings, "stop.iterations=3"])
    assert more.history["steps"][more.history["rerun"] == 0].tolist() == [128, 256, 384]
    assert more.runs["resumed"][0] == "inexactly"
    (module,) = tmp_path.glob("work/*/files/checkpoint/learner_group/learner/rl_module/default_*")
    assert RLModule.from_checkpoint(module).model_config["fcnet_hiddens"] == [4]
    with pytest.raises(packtune.BadInput, match="has changed"):
        packtune.run(
            small().training(gamma=0.5), tmp_path, overrides=[*settings, "stop.iterations=4"]
        )


def test_a_game_is_not_ranked_by_the_sum_over_its_agents_unasked(tmp_path):
    spec = spec_for(tmp_path, PETTINGZOO, params={"lr": {"grid": [0.1, 0.2]}})
    with pytest.raises(packtune.BadInput, match=r"metrics\.poor or metrics\.rich"):
        packtune.plan(spec)
    assert packtune.plan(spec, overrides=["search.objective=score"]).configs == 2


@pytest.mark.usefixtures("trials_in_this_process")
def test_the_score_is_of_the_last_iteration_and_not_of_all_training(tmp_path):
    spec = spec_for(tmp_path, RISING, stop={"iterations": 3}, metrics="win_rate")
    assert sweep(spec).best[["score", "metrics.win_rate"]].tolist() == [3, 0.5]


@pytest.mark.usefixtures("trials_in_this_process")
@pytest.mark.parametrize(("name", "iterations"), [("winrate", 0), ("elo", 2)])
def test_a_metric_that_never_comes_fails_the_run_and_a_misspelt_one_at_once(
    tmp_path, name, iterations
):
    done = sweep(
        spec_for(tmp_path, RISING), f"search.objective=metrics.{name}", "stop.iterations=2"
    )
    (run,) = done.runs.to_dict("records")
    assert (done.best, run["status"], run["iterations"]) == (None, "failed", iterations)
    assert run["error"].split("; ")[1] == "they gave win_rate"


@pytest.mark.usefixtures("trials_in_this_process")
@pytest.mark.long
def test_callbacks_and_the_policies_that_they_added_go_on_when_a_run_resumes(tmp_path):
    spec = spec_for(tmp_path, PETTINGZOO + LEAGUE, metrics=["rounds", "modules", "played"])
    sweep(spec, "stop.iterations=2")
    done = sweep(spec, "stop.iterations=3")
    assert list(done.history["metrics.rounds"]) == [1, 2, 3]
    assert list(done.history["metrics.modules"]) == [3, 4, 5]
    assert list(done.history["metrics.played"]) == [16, 32, 48]
    assert "it lost League.algorithm, League.lock," in done.runs["notes"][0][0]


def test_a_setting_that_rllib_never_reads_is_refused_unless_the_users_own_class_may():
    class Mine(PPOTorchLearner):
        pass

    spec = {"rllib_config": small, "stop": {"steps": 1}}
    spec["params"] = {"observation_filter": "MeanStdFilter"}
    with pytest.raises(packtune.BadInput, match=r"only RLlib's old API stack reads it\. Delete it"):
        packtune.plan(spec)
    spec["rllib_config"] = lambda: small().learners(learner_class=Mine)
    assert "old API stack" not in str(packtune.plan(spec))


def test_values_are_laid_over_a_copy():
    base = small().environment(env_config={"a": 1, "b": 2})
    config = overlaid(base, {"env_config.a": 5, "lambda": 0.5, "train_batch_size_per_learner": 64})
    assert (config.env_config, config.lambda_) == ({"a": 5, "b": 2}, 0.5)
    assert (config.total_train_batch_size, base.env_config["a"]) == (64, 1)


@pytest.mark.parametrize(
    ("config", "keys", "fault"),
    [
        (small, {"params": {"gama": 1}}, "did you mean 'gamma'"),
        (small, {"params": {"model_config.fcnet_hidden": [1]}}, "did you mean 'fcnet_hiddens'"),
        (small, {"params": {"train_batch_size": 1}}, "sets train_batch_size_per_learner"),
        (small, {"params": {"minibatch_size": 999}}, "RLlib refuses it"),
        (
            small,
            {"params": {"observation_filter": {"grid": ["NoFilter", "MeanStdFilter"]}}},
            "observation_filter: has no effect",
        ),
        (small, {"params": {"shuffle_buffer_size": {"grid": [0, 9]}}}, "has no effect on PPO"),
        (small, {"params": {"model_config.max_seq_len": {"grid": [2, 9]}}}, "use_lstm is set"),
        (small, {"stop": {}}, "needs a hard budget"),
        (PPOConfig, {}, "names no env"),
        (lambda: 3, {}, "expected an AlgorithmConfig"),
        (lambda: small().api_stack(False, False), {}, "old API stack"),
        (
            lambda: small().rl_module(rl_module_spec=RLModuleSpec(model_config={"a": 1})),
            {"params": {"model_config.a": 2}},
            "a module spec's own",
        ),
        (
            f"{EXAMPLES}/own_trainers/two_policies.py:config",
            {"search": {"objective": "metrics.lift"}},
            "did you mean 'left'",
        ),
    ],
)
def test_what_rllib_would_ignore_or_refuse_is_bad_input(config, keys, fault):
    with pytest.raises(packtune.BadInput, match=fault):
        packtune.plan({"rllib_config": config, "stop": {"steps": 1}} | keys, cpus=4)


def test_a_function_sees_its_card_and_is_retried_after_a_kill(tmp_path):
    body = """
    if not os.path.exists("killed"):
        open("killed", "w"), os.kill(os.getpid(), 9)
    run.report(1, int(os.environ["CUDA_VISIBLE_DEVICES"]), cap=os.environ["PACKTUNE_GPU_FRACTION"])
    """
    spec = function(tmp_path, body, params={"num_gpus": 0.25})
    (run,) = sweep(spec, simulate_gpus=1).runs.to_dict("records")
    assert (run["score"], run["metrics.cap"], run["gpu_ids"]) == (0, 0.2031, (0,))
    assert run["notes"] == ("retried after its worker died",)
