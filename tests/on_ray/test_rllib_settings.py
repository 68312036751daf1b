"""Each RLlib setting that is listed as taking effect does, and each listed as idle does nothing."""

import contextlib
import functools
import json
import queue
from typing import Any, NamedTuple

import pytest

import packtune
from packtune.engines.rllib.effects import ALL, EFFECTS, NESTED, WITHOUT_EFFECT, Settings
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import trainer_for
from tests.recording_envs import Recording, numbers

# A run is described by one flat dict: parameters, the env's settings, and RLlib's after 'rllib.'.
ON_POLICY = {"lr": 0.01, "train_batch_size": 16, "rollout_fragment_length": 8, "num_epochs": 1}
REPLAYING = {
    "train_batch_size": 8,
    "replay_capacity": 64,
    "rollout_fragment_length": 8,
    "num_steps_sampled_before_learning_starts": 8,
    "rllib.min_sample_timesteps_per_iteration": 16,
}
PLAIN = {
    "PPO": ON_POLICY | {"minibatch_size": None},
    # With a queue and no remote runner, these two sample and learn in turn, and so repeat.
    "APPO": ON_POLICY | {"rllib.use_circular_buffer": False},
    "IMPALA": ON_POLICY,
    "DQN": REPLAYING | {"lr": 0.05},
    "SAC": REPLAYING,
}


class Change(NamedTuple):
    """A value for a setting, and what both runs need so that it can show."""

    value: Any
    given: dict[str, Any] = {}  # noqa: RUF012


BOX = {"env_config.does": "narrow"}
EVALUATED = {"evaluation_interval": 1, "evaluation_duration": 2}
HEAD = {"rllib.model_config.head_fcnet_hiddens": [4]}
LSTM = {
    "rllib.model_config.use_lstm": True,
    "rllib.model_config.lstm_cell_size": 4,
    "rllib.model_config.max_seq_len": 4,
}
ATOMS = {"rllib.num_atoms": 5}
UNPRIORITISED = {"rllib.replay_buffer_config.type": "EpisodeReplayBuffer"}
CIRCULAR = {"rllib.use_circular_buffer": True}


def initializers(prefix, given):
    names = [f"model_config.{prefix}_{part}_initializer" for part in ("kernel", "bias")]
    chosen = given | {f"rllib.{name}": "normal_" for name in names}
    for name in names:
        yield name, Change("normal_", given)
        yield f"{name}_kwargs", Change({"std": 0.1}, chosen)


CHANGES = {
    "batch_mode": Change("complete_episodes"),
    "explore": Change(False),
    "min_sample_timesteps_per_iteration": Change(40),
    "min_train_timesteps_per_iteration": Change(60),
    "normalize_actions": Change(False, BOX),
    "clip_actions": Change(True, BOX | {"rllib.normalize_actions": False}),
    "grad_clip_by": Change("value", {"grad_clip": 0.01}),
    "restart_failed_env_runners": Change(True, {"num_env_runners": 1}),
    "shuffle_batch_per_epoch": Change(
        False, {"num_epochs": 3, "minibatch_size": 8, "rllib.shuffle_batch_per_epoch": True}
    ),
    "use_critic": Change(False),
    "broadcast_interval": Change(3, {"rllib.min_sample_timesteps_per_iteration": 48}),
    "vtrace_clip_rho_threshold": Change(0.3),
    "vtrace_clip_pg_rho_threshold": Change(0.3),
    "learner_queue_size": Change(7),
    "use_circular_buffer": Change(True),
    "circular_buffer_num_batches": Change(3, CIRCULAR),
    "circular_buffer_iterations_per_batch": Change(3, CIRCULAR),
    "simple_queue_size": Change(7),
    "double_q": Change(False),
    "dueling": Change(False),
    "epsilon": Change([[0, 0.1], [100, 0.0]]),
    "num_atoms": Change(5),
    "v_min": Change(-2.0, ATOMS),
    "v_max": Change(1.0, ATOMS),
    "td_error_loss_fn": Change("mse"),
    "burn_in_len": Change(2, LSTM),
    "twin_q": Change(False, BOX),
    "initial_alpha": Change(0.1),
    "target_entropy": Change(5.0),
    "training_intensity": Change(3),
    "replay_buffer_config.type": Change("EpisodeReplayBuffer"),
    "replay_buffer_config.alpha": Change(2.0),
    "replay_buffer_config.beta": Change(1.0),
    "evaluation_duration_unit": Change("timesteps", EVALUATED),
    "evaluation_config.explore": Change(True, EVALUATED),
    "evaluation_config.num_envs_per_env_runner": Change(2, EVALUATED),
    "model_config.fcnet_use_layernorm": Change(True),
    **dict(initializers("fcnet", {})),
    "model_config.head_fcnet_hiddens": Change([4]),
    "model_config.head_fcnet_activation": Change("tanh", HEAD),
    "model_config.head_fcnet_use_layernorm": Change(True, HEAD),
    **dict(initializers("head_fcnet", {})),
    "model_config.log_std_clip_param": Change(0.01, BOX),
    "model_config.use_lstm": Change(True, LSTM | {"rllib.model_config.use_lstm": False}),
    "model_config.max_seq_len": Change(3, LSTM),
    "model_config.lstm_cell_size": Change(3, LSTM),
    **dict(initializers("lstm", LSTM)),
    "model_config.fusionnet_hiddens": Change([4], BOX),
    "model_config.fusionnet_activation": Change("relu", BOX),
    **dict(initializers("fusionnet", BOX)),
}
IDLE_VALUES = {name: change.value for name, change in CHANGES.items()} | {
    "action_mask_key": "mask",
    "actions_in_input_normalized": True,
    "checkpoint_trainable_policies_only": True,
    "disable_env_checking": True,
    "export_native_model_files": True,
    "extra_python_environs_for_driver": {"PROBE": "1"},
    "extra_python_environs_for_worker": {"PROBE": "1"},
    "ignore_final_observation": True,
    "keep_per_episode_custom_metrics": True,
    "postprocess_inputs": True,
    "replay_sequence_length": 3,
    "shuffle_buffer_size": 5,
    "model_config.lstm_use_prev_action": True,
    "model_config.lstm_use_prev_reward": True,
    "clip_rewards": True,
    "minibatch_size": 2,
    "num_epochs": 3,
    "shuffle_batch_per_epoch": True,
    "store_buffer_in_checkpoints": True,
    "learner_queue_timeout": 0,
    "target_worker_clipping": 0.1,
    "categorical_distribution_temperature": 9.0,
    "sigma0": 9.0,
    "replay_buffer_config.prioritized_replay_alpha": 2.0,
    "replay_buffer_config.prioritized_replay_beta": 1.0,
    "replay_buffer_config.prioritized_replay_eps": 1.0,
    "evaluation_config.env_config": {"length": 2},
    "evaluation_config.batch_mode": "truncate_episodes",
    "evaluation_config.rollout_fragment_length": 2,
}


def spec_for(algorithm, values):
    params, settings = {"fcnet_hiddens": [8], "num_gpus": 0, "grad_clip": None}, {}
    if algorithm == "DQN" and "rllib.model_config.use_lstm" in values:
        values = values | UNPRIORITISED  # RLlib's prioritised buffer fails on sequences.
    for name, value in (PLAIN[algorithm] | values).items():
        section, _, setting = name.partition(".")
        outer, _, key = setting.partition(".")
        if section != "rllib":
            params[name] = value
        elif outer in NESTED:
            settings.setdefault(outer, {})[key] = value
        else:
            settings[setting] = value
    return {
        "env": "tests.recording_envs:Recording",
        "algorithm": algorithm,
        "engine": "rllib",
        "params": params,
        "rllib": settings,
        "stop": {"iterations": 1},
    }


def observe(algorithm, values):
    """What a run shows: an iteration's steps, weights and actions, and its learner's queue.

    Where timing decides what a run learns, only what does not depend on that.
    """
    Recording.steps.clear()
    with contextlib.closing(trainer_for(spec_for(algorithm, values))) as trainer:
        if values.get("num_env_runners"):
            return restarts_allowed(trainer)
        learner = trainer.algorithm.learner_group._learner
        waiting = learner.learning_thread and learner.learning_thread_queues[1]
        if waiting is not None and not isinstance(waiting, queue.Queue):
            return waiting.num_batches, waiting.iterations_per_batch
        first = trainable_weights(learner)
        (result,) = trainer.iterate().values()
        assert trainable_weights(learner) != first
        actions = [numbers(action).tolist() for _, action in Recording.steps]
        return result.steps, trainable_weights(learner), actions, waiting and waiting.maxsize


def trainable_weights(learner):
    """Their hash. The fingerprint also covers constants, which a net may hold and never use."""
    weights = learner.trainable_weights.values()
    return hash(tuple(each.detach().numpy().tobytes() for each in weights))


def restarts_allowed(trainer):
    """How often Ray would start the run's remote env runner again."""
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import ActorTableData

    (runner,) = trainer.algorithm.env_runner_group._worker_manager.actors().values()
    entry = state._connect_and_get_accessor().get_actor_info(runner._actor_id)
    return ActorTableData.FromString(entry).max_restarts


@functools.cache
def _control(algorithm, given):
    first, second = (observe(algorithm, json.loads(given)) for _ in range(2))
    assert first == second, "this run does not repeat, so a difference from it shows nothing"
    return first


def control(algorithm, given):
    """What the run without the change shows, both times that it is made."""
    return _control(algorithm, json.dumps(given, sort_keys=True))


def cases(pairs, quick):
    return [pytest.param(*pair, marks=[] if pair in quick else pytest.mark.long) for pair in pairs]


def accept_idle_settings(monkeypatch):
    """As the releases did that wrote folders with such settings."""
    monkeypatch.setattr("packtune.sweeps.preparation.idle_settings._refusals", lambda *_: ())


def warnings_of(algorithm, values):
    return [each for each in prepare(spec_for(algorithm, values)).warnings if "rllib." in each]


def test_there_is_a_value_to_try_for_every_entry_of_both_lists():
    assert CHANGES.keys() == EFFECTS.keys()
    assert IDLE_VALUES.keys() == EFFECTS.keys() | WITHOUT_EFFECT.keys()


@pytest.mark.parametrize(
    ("algorithm", "name"),
    cases(
        [(algorithm, name) for name, effect in EFFECTS.items() for algorithm in effect.algorithms],
        quick=[("IMPALA", "vtrace_clip_rho_threshold"), ("DQN", "replay_buffer_config.beta")],
    ),
)
def test_a_listed_setting_changes_the_run(algorithm, name):
    value, given = CHANGES[name]
    changed = given | {f"rllib.{name}": value}
    assert [each for each in warnings_of(algorithm, changed) if f"rllib.{name}:" in each] == []
    assert observe(algorithm, changed) != control(algorithm, given)


@pytest.mark.parametrize(
    ("algorithm", "part"),
    cases([(a, part) for a in ALL for part in ("mlp", "lstm")][:-1], quick=[("DQN", "mlp")]),
)
def test_the_settings_without_effect_change_nothing(algorithm, part, monkeypatch):
    accept_idle_settings(monkeypatch)
    given = (
        EVALUATED | HEAD | ({} if algorithm == "DQN" else BOX) | (LSTM if part == "lstm" else {})
    )
    idle = {
        f"rllib.{n}": IDLE_VALUES[n] for n, where in WITHOUT_EFFECT.items() if algorithm in where
    }
    assert observe(algorithm, given | idle) == control(algorithm, given)
    warnings = warnings_of(algorithm, given | idle)
    assert len(warnings) == len(idle)
    assert all(f"has no effect on {algorithm}" in each for each in warnings)


@pytest.mark.long
@pytest.mark.parametrize(("algorithm", "name"), [("DQN", "v_min"), ("SAC", "target_entropy")])
def test_the_value_minus_one_changes_nothing_and_one_close_to_it_does(algorithm, name, monkeypatch):
    given, key = CHANGES[name].given, f"rllib.{name}"
    with pytest.raises(packtune.BadInput, match="-1 has no effect"):
        warnings_of(algorithm, given | {key: -1.0})
    with monkeypatch.context() as patch:
        patch.setattr("packtune.search_spaces.schema.spec.Spec.has_first_defaults", True)
        assert observe(algorithm, given | {key: -1.0}) == control(algorithm, given)
    assert observe(algorithm, given | {key: -1.0001}) != control(algorithm, given)


@pytest.mark.usefixtures("trials_in_this_process")
def test_only_a_stored_folder_trains_with_a_setting_without_effect(tmp_path, capfd, monkeypatch):
    spec = spec_for("DQN", {"rllib.clip_rewards": True})
    with pytest.raises(packtune.BadInput, match=r"clip_rewards: has no effect on DQN.* Delete it"):
        packtune.run(spec, tmp_path, simulate_gpus=1)
    with monkeypatch.context() as patch:
        accept_idle_settings(patch)
        (before,) = packtune.run(spec, tmp_path, simulate_gpus=1).runs.to_dict("records")
    capfd.readouterr()
    longer = packtune.extend(tmp_path, top=1, steps=2 * before["steps"], simulate_gpus=1)
    (after,) = longer.runs.to_dict("records")
    assert (after["run_id"], after["status"]) == (before["run_id"], "finished")
    assert after["steps"] > before["steps"]
    printed = " ".join("".join(capfd.readouterr()).split())
    assert "rllib.clip_rewards: has no effect on DQN" in printed


# The runs in which the conditions fail that a plain run meets.
OTHER_RUNS = {"APPO": [CIRCULAR], "DQN": [ATOMS | UNPRIORITISED], "SAC": [UNPRIORITISED]}


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ALL)
def test_a_listed_setting_changes_nothing_where_its_condition_fails(algorithm):
    conditional = {
        n: e.only_if for n, e in EFFECTS.items() if e.only_if and algorithm in e.algorithms
    }
    untried = set(conditional)
    for given in [{}, *OTHER_RUNS.get(algorithm, [])]:
        (config,) = prepare(spec_for(algorithm, given)).configs
        names = {name for name in untried if not conditional[name].holds(Settings.of(config))}
        changed = given | {f"rllib.{name}": IDLE_VALUES[name] for name in names}
        assert observe(algorithm, changed) == control(algorithm, given)
        assert len(warnings_of(algorithm, changed)) == len(names)
        untried -= names
    assert not untried
