"""Which of RLlib's settings take effect in a run, as plain data. Imports no RLlib.

RLlib accepts many settings that a single-agent, online run of its new API stack never reads. A key
within a setting is named as 'model_config.use_lstm'. tests/on_ray/test_rllib_settings.py trains
with and without every entry of both tables.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packtune.hyperparameters.parameter import Condition
from packtune.ray_compat import given_module_spec
from packtune.search_spaces.configs import UNEXAMINED, Config

ALL = ("PPO", "APPO", "IMPALA", "DQN", "SAC")
_ON_POLICY, _ASYNCHRONOUS, _REPLAYING = ALL[:3], ("APPO", "IMPALA"), ("DQN", "SAC")
_BUT_DQN, _BUT_SAC = (*_ON_POLICY, "SAC"), (*_ON_POLICY, "DQN")
NESTED = ("model_config", "replay_buffer_config", "evaluation_config")
OLD_STACK = re.compile(
    r"model|optimizer|exploration_config|observation_(filter|fn)|preprocessor_pref|.*tf.*_args"
    r"|eager_.*|remote_(worker_envs|env_batch_wait_ms)|sample_collector|sampler_.*|.*filter_stats"
    r"|compress_observations|fake_sampler|render_env|use_gae|(q|policy)_model_config|optimization"
    r"|hiddens|noisy|adam_epsilon|opt_type|decay|momentum|replay_proportion"
    r"|replay_buffer_num_slots|num_multi_gpu_tower_stacks|minibatch_buffer_size"
)
"""The settings that the new API stack accepts and never reads."""
_SEE = "see docs/reference/spec.md"
_READ_PARAMETERS = (
    "grad_clip",
    "num_epochs",
    "evaluation_interval",
    "num_env_runners",
    "evaluation_num_env_runners",
)


class Effect(NamedTuple):
    """The algorithms on which a setting takes effect, and any condition that it needs for that."""

    algorithms: tuple[str, ...]
    only_if: Condition | None = None


def flattened(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A spec's RLlib settings, with each key of a nested one as an entry of its own."""
    for name, value in settings.items():
        if name in NESTED and isinstance(value, Mapping):
            yield from ((f"{name}.{key}", each) for key, each in value.items())
        else:
            yield name, value


class Settings(NamedTuple):
    """The input of an `Effect`'s condition: a run's flattened settings, and its kind of actions."""

    values: Mapping[str, Any]
    may_have_box: bool = True

    @staticmethod
    def of(config: Config) -> "Settings":
        params, facts = config.params, config.env.facts
        values = {name: getattr(params, name, None) for name in _READ_PARAMETERS}
        may_have_box = facts.actions != "discrete" or facts == UNEXAMINED
        return Settings(values | dict(flattened(params.rllib)), may_have_box)


def _is_set(name: str) -> Condition:
    return Condition(f"{name} is set", lambda run: bool(run.values.get(name)))


def _both(first: Condition, second: Condition) -> Condition:
    text = f"{first.text} and {second.text}"
    return Condition(text, lambda run: first.holds(run) and second.holds(run))


def _leaves_actions_unscaled(run: Settings) -> bool:
    names = "normalize_actions", "evaluation_config.normalize_actions"
    return not all(run.values.get(name, True) for name in names) and run.may_have_box


def _initializers(
    prefix: str, algorithms: tuple[str, ...], only_if: Condition | None
) -> Iterator[tuple[str, Effect]]:
    """The four keys of `model_config` that say how one part of the net is initialised."""
    for part in ("kernel", "bias"):
        name = f"model_config.{prefix}_{part}_initializer"
        yield name, Effect(algorithms, only_if)
        chosen = _both(only_if, _is_set(name)) if only_if else _is_set(name)
        yield f"{name}_kwargs", Effect(algorithms, chosen)


_HAS_BOX = Condition("the env has Box actions", lambda run: run.may_have_box)
_UNSCALED = Condition(
    "the env has Box actions and normalize_actions is false", _leaves_actions_unscaled
)
_EVALUATES = _is_set("evaluation_interval")
_CLIPS = Condition("grad_clip is set", lambda run: run.values["grad_clip"] is not None)
_REPEATS = Condition("num_epochs is above 1", lambda run: run.values["num_epochs"] > 1)
_HAS_RUNNERS = Condition(
    "there are remote env runners",
    lambda run: bool(run.values["num_env_runners"] or run.values["evaluation_num_env_runners"]),
)
_HAS_ATOMS = Condition("num_atoms is above 1", lambda run: run.values.get("num_atoms", 1) != 1)
_NO_ATOMS = Condition("num_atoms is 1", lambda run: not _HAS_ATOMS.holds(run))
_CIRCULAR = Condition(
    "use_circular_buffer is true", lambda run: run.values.get("use_circular_buffer", True)
)
_QUEUED = Condition("use_circular_buffer is false", lambda run: not _CIRCULAR.holds(run))
_PRIORITISED = Condition(
    "the replay buffer is prioritised",
    lambda run: "Prioritized" in str(run.values.get("replay_buffer_config.type", "Prioritized")),
)
_HAS_HEAD, _RECURRENT = _is_set("model_config.head_fcnet_hiddens"), _is_set("model_config.use_lstm")

EFFECTS: dict[str, Effect] = {
    "batch_mode": Effect(ALL),
    "explore": Effect(ALL),
    "min_sample_timesteps_per_iteration": Effect(ALL),
    "min_train_timesteps_per_iteration": Effect(ALL),
    "normalize_actions": Effect(_BUT_DQN, _HAS_BOX),
    "clip_actions": Effect(_BUT_DQN, _UNSCALED),
    "grad_clip_by": Effect(ALL, _CLIPS),
    "restart_failed_env_runners": Effect(("PPO",), _HAS_RUNNERS),
    "shuffle_batch_per_epoch": Effect(_ON_POLICY, _REPEATS),
    "use_critic": Effect(("PPO",)),
    "broadcast_interval": Effect(_ASYNCHRONOUS),
    "vtrace_clip_rho_threshold": Effect(_ASYNCHRONOUS),
    "vtrace_clip_pg_rho_threshold": Effect(_ASYNCHRONOUS),
    "learner_queue_size": Effect(("IMPALA",)),
    "use_circular_buffer": Effect(("APPO",)),
    "circular_buffer_num_batches": Effect(("APPO",), _CIRCULAR),
    "circular_buffer_iterations_per_batch": Effect(("APPO",), _CIRCULAR),
    "simple_queue_size": Effect(("APPO",), _QUEUED),
    "double_q": Effect(("DQN",)),
    "dueling": Effect(("DQN",)),
    "epsilon": Effect(("DQN",)),
    "num_atoms": Effect(("DQN",)),
    "v_min": Effect(("DQN",), _HAS_ATOMS),
    "v_max": Effect(("DQN",), _HAS_ATOMS),
    "td_error_loss_fn": Effect(("DQN",), _NO_ATOMS),
    "burn_in_len": Effect(("DQN",), _RECURRENT),
    "twin_q": Effect(("SAC",)),
    "initial_alpha": Effect(("SAC",)),
    "target_entropy": Effect(("SAC",)),
    "training_intensity": Effect(_REPLAYING),
    "replay_buffer_config.type": Effect(_REPLAYING),
    "replay_buffer_config.alpha": Effect(_REPLAYING, _PRIORITISED),
    "replay_buffer_config.beta": Effect(_REPLAYING, _PRIORITISED),
    "evaluation_duration_unit": Effect(ALL, _EVALUATES),
    "evaluation_config.explore": Effect(ALL, _EVALUATES),
    "evaluation_config.num_envs_per_env_runner": Effect(ALL, _EVALUATES),
    "model_config.fcnet_use_layernorm": Effect(ALL),
    **dict(_initializers("fcnet", ALL, None)),
    "model_config.head_fcnet_hiddens": Effect(ALL),
    "model_config.head_fcnet_activation": Effect(ALL, _HAS_HEAD),
    "model_config.head_fcnet_use_layernorm": Effect(_ON_POLICY, _HAS_HEAD),
    **dict(_initializers("head_fcnet", ("DQN",), None)),
    "model_config.log_std_clip_param": Effect(_ON_POLICY, _HAS_BOX),
    "model_config.use_lstm": Effect(_BUT_SAC),
    "model_config.max_seq_len": Effect(_BUT_SAC, _RECURRENT),
    "model_config.lstm_cell_size": Effect(_BUT_SAC, _RECURRENT),
    **dict(_initializers("lstm", _BUT_SAC, _RECURRENT)),
    "model_config.fusionnet_hiddens": Effect(("SAC",), _HAS_BOX),
    "model_config.fusionnet_activation": Effect(("SAC",), _HAS_BOX),
    **dict(_initializers("fusionnet", ("SAC",), _HAS_BOX)),
}
"""The settings that are shown to take effect."""

# Read by the old API stack, by multi-agent or offline runs, or by nothing.
_NEVER_READ = """
    action_mask_key actions_in_input_normalized checkpoint_trainable_policies_only
    disable_env_checking export_native_model_files extra_python_environs_for_driver
    extra_python_environs_for_worker ignore_final_observation keep_per_episode_custom_metrics
    postprocess_inputs replay_sequence_length shuffle_buffer_size model_config.lstm_use_prev_action
    model_config.lstm_use_prev_reward
""".split()  # noqa: SIM905

WITHOUT_EFFECT: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_NEVER_READ, ALL),
    "clip_rewards": (*_ASYNCHRONOUS, *_REPLAYING),
    "normalize_actions": ("DQN",),
    "clip_actions": ("DQN",),
    "minibatch_size": _REPLAYING,
    "num_epochs": _REPLAYING,
    "shuffle_batch_per_epoch": _REPLAYING,
    "store_buffer_in_checkpoints": _REPLAYING,
    "learner_queue_timeout": _ASYNCHRONOUS,
    "target_worker_clipping": ("APPO",),
    "categorical_distribution_temperature": ("DQN",),
    "sigma0": ("DQN",),
    "replay_buffer_config.prioritized_replay_alpha": _REPLAYING,
    "replay_buffer_config.prioritized_replay_beta": _REPLAYING,
    "replay_buffer_config.prioritized_replay_eps": _REPLAYING,
    # packtune builds the evaluation's envs, and RLlib overwrites the other two.
    "evaluation_config.env_config": ALL,
    "evaluation_config.batch_mode": ALL,
    "evaluation_config.rollout_fragment_length": ALL,
    "model_config.head_fcnet_use_layernorm": _REPLAYING,
    "model_config.log_std_clip_param": _REPLAYING,
    **{name: _BUT_DQN for name in EFFECTS if ".head_" in name and "initializer" in name},
    **{name: _BUT_SAC for name in EFFECTS if ".fusionnet_" in name},
}
"""The settings that are known to do nothing, with the algorithms of which that holds."""


class Idle(NamedTuple):
    """Why a setting may change nothing. It `is_never_read` if that holds in any config."""

    reason: str
    is_never_read: bool = False


def why_idle(algorithm: str, name: str, configs: Sequence[Config]) -> Idle | None:
    """Why a spec's RLlib setting may change nothing in these configs. None if it takes effect."""
    is_shown = name in EFFECTS and algorithm in EFFECTS[name].algorithms
    if not is_shown and algorithm not in WITHOUT_EFFECT.get(name, ()):
        return Idle(f"is passed to RLlib, but not shown to take effect on {algorithm}; {_SEE}")
    having = [run for run in map(Settings.of, configs) if name in run.values]
    return _by_the_tables(algorithm, name, having)


def why_unread(config: Any, name: str) -> Idle | None:
    """Why a setting changes nothing in a user's `AlgorithmConfig`, where that is certain.

    The user's own algorithm, learner or runner may read any, and their module its `model_config`.
    """
    classes = config.algo_class, config.learner_class, config.env_runner_cls
    if not all(each.__module__.startswith("ray.rllib.") for each in classes if each):
        return None
    if OLD_STACK.fullmatch(name.partition(".")[0]):
        return Idle("has no effect: only RLlib's old API stack reads it", is_never_read=True)
    if name.startswith("model_config.") and given_module_spec(config):
        return None
    run = Settings(dict(flattened(vars(config) | {"model_config": config.model_config})))
    return _by_the_tables(config.algo_class.__name__, name, [run])


def _by_the_tables(algorithm: str, name: str, runs: Sequence[Settings]) -> Idle | None:
    if algorithm in WITHOUT_EFFECT.get(name, ()):
        return Idle(f"has no effect on {algorithm}; {_SEE}", is_never_read=True)
    algorithms, condition = EFFECTS.get(name, Effect(()))
    if algorithm in algorithms and condition and runs and not any(map(condition.holds, runs)):
        return Idle(f"has no effect: it applies only where {condition.text}")
    return None
