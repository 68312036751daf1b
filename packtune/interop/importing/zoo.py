"""Translates an entry of an RL Zoo file into a spec with `preset: sb3`."""

import math
import re
from typing import Any

from packtune.analysis.display import first_few
from packtune.errors import BadInput, not_one_of, short_repr, suggestion
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.hyperparameters.values import folded, respelt
from packtune.interop.importing.atari import translate_sb3_wrapper
from packtune.interop.importing.draft import (
    Draft,
    Request,
    mapping,
    number,
    reference_to,
    with_numbers,
)
from packtune.interop.importing.python_text import Code, has_code, parsed
from packtune.search_spaces.reading.other_tools import ZOO_PARAMETERS, is_zoo_entry

_ALGORITHMS = {"ppo": "PPO", "ppo_lstm": "PPO", "dqn": "DQN", "sac": "SAC", "td3": "TD3"}
_ACTIVATIONS = {"ReLU": "relu", "Tanh": "tanh", "SiLU": "silu"}
_POLICIES = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy", "MlpLstmPolicy")
_OTHER_POLICIES = ("CnnLstmPolicy", "MultiInputLstmPolicy")
# Settings whose value is packtune's behaviour anyway, so that nothing is lost by dropping them.
_IDLE = {"use_sde": False, "target_entropy": "auto", "target_kl": None}
_ATARI_WRAPPER, _USUAL_STEPS = "AtariWrapper", 1_000_000
# The Zoo's Monitor lies beneath `env_wrapper`, so a wrapper's bonus is learnt from and not scored.
# A score is read beneath this wrapper too. Its usual key would collide with a second one's.
_MONITOR = {"use": "gymnasium.wrappers:RecordEpisodeStatistics", "stats_key": "monitor"}


def translate(data: dict[str, Any], request: Request) -> Draft:
    name = folded(request.algorithm or request.stem)
    if name not in _ALGORITHMS:
        known = "PPO, DQN, SAC or TD3"
        if request.algorithm or name in ("a2c", "ars", "ddpg", "tqc", "trpo", "qrdqn", "crossq"):
            raise BadInput(f"packtune has no {name.upper()}; it imports the Zoo's {known}")
        raise BadInput(f"the file's name does not say its algorithm: pass --algorithm {known}")
    draft = Draft({"algorithm": _ALGORITHMS[name], "preset": "sb3"})
    entry = with_numbers(_entry(data, request.env, draft), but=("env_kwargs", "env_wrapper"))
    if "n_timesteps" not in entry:
        draft.gap("n_timesteps", f"the entry has none, so stop.steps is {_USUAL_STEPS:,}")
    steps = int(number("n_timesteps", entry.pop("n_timesteps", _USUAL_STEPS)))
    draft.spec |= {"seeds": 3, "stop": {"steps": steps}, "final_evaluation": {"episodes": 100}}
    envs = int(number("n_envs", entry.get("n_envs", 1)))
    _env_settings(entry, draft)
    _policy(entry, draft)
    _normalisation(entry, draft)
    if draft.spec["algorithm"] == "PPO":
        _ppo(entry, envs, draft)
    else:
        _off_policy(entry, envs, steps, draft)
    declared = ALGORITHMS[draft.spec["algorithm"]].declared
    for key, value in entry.items():
        if ZOO_PARAMETERS.get(key) in declared:
            draft.params[ZOO_PARAMETERS[key]] = value
        elif (key, value) not in _IDLE.items():
            draft.left_out(key, value)
    return draft


def _entry(data: dict[str, Any], env: str | None, draft: Draft) -> dict[str, Any]:
    entries = {"default": data} if is_zoo_entry(data) else data
    named = [name for name in entries if name not in ("atari", "default")]
    if env is None and len(entries) == len(named) == 1:
        env = named[0]
    if env is None:
        choice = f"; it has {first_few(list(entries), 30)}" if named else ""
        raise BadInput(f"pass --env to say which env to train{choice}")
    draft.set_env(env)
    if env in entries:
        return mapping(env, entries[env])
    stem = re.sub(r"-v\d+$", "", env)
    others = [name for name in entries if re.sub(r"-v\d+$", "", name) == stem]
    others += ["atari"] if draft.is_atari else []
    name = next((name for name in (*others, "default") if name in entries), None)
    if name is None:
        raise BadInput(f"--env: the file has no entry for {env}; {suggestion(env, entries)}")
    if name in named:
        draft.gap("env", f"the file has no {env}, so these are the settings of {name}")
    return mapping(name, entries[name])


def _env_settings(entry: dict[str, Any], draft: Draft) -> None:
    settings = mapping("env_kwargs", parsed("env_kwargs", entry.pop("env_kwargs", None)))
    for name in [name for name, value in settings.items() if has_code(value)]:
        draft.left_out(f"env_kwargs.{name}", settings.pop(name), "it is Python code")
    written, wrappers = entry.pop("env_wrapper", None) or [], []
    for each in written if isinstance(written, list) else [written]:
        pairs = list(each.items()) if isinstance(each, dict) else [(each, None)]
        if len(pairs) != 1 or not re.fullmatch(r"\w+(\.\w+)+", str(pairs[0][0])):
            raise BadInput(f"env_wrapper: expected package.module.Class; found {short_repr(each)}")
        path, keywords = str(pairs[0][0]), mapping("env_wrapper", pairs[0][1])
        if draft.is_atari and path.endswith(_ATARI_WRAPPER):
            translate_sb3_wrapper(keywords, settings, draft)
        elif path.startswith("gymnasium.") and path.endswith(".NormalizeObservation"):
            _normalising_wrapper(each, draft)
        else:
            wrappers.append(
                {"use": reference_to(path), **keywords} if keywords else reference_to(path)
            )
    if wrappers and not draft.is_atari:
        wrappers.insert(0, _MONITOR)
    frames = entry.pop("frame_stack", 1)
    if draft.is_atari:
        settings |= {} if frames == 4 else {"stack_num": frames}
    elif frames != 1 and _policy_of(entry) == "CnnPolicy":
        draft.left_out("frame_stack", frames, "a CNN needs a wrapper that joins their channels")
    elif frames != 1:
        use = "gymnasium.wrappers:FrameStackObservation"
        wrappers.append({"use": use, "stack_size": frames, "padding_type": "zero"})
    draft.spec["wrappers"] = wrappers
    draft.spec["env_config"] = draft.spec.get("env_config", {}) | settings


def _normalising_wrapper(written: Any, draft: Draft) -> None:
    """Replace the NormalizeObservation wrapper, which packtune refuses, by its parameter."""
    if draft.spec["algorithm"] != "PPO":
        draft.left_out("env_wrapper", written, "only PPO normalises")
        return
    draft.params["normalize_observations"] = True
    draft.gap("env_wrapper", f"normalize_observations stands in for {short_repr(written, 99)}")


def _normalisation(entry: dict[str, Any], draft: Draft) -> None:
    written = parsed("normalize", entry.pop("normalize", False))
    if not written:
        return
    if draft.spec["algorithm"] != "PPO":
        draft.left_out("normalize", written, "only PPO normalises")
        return
    settings = {} if written is True else mapping("normalize", written)
    if settings.pop("norm_obs", True):
        draft.params["normalize_observations"] = True
    if settings.pop("norm_reward", True):
        draft.params["normalize_rewards"] = True
        if "clip_reward" in settings:
            draft.params["normalized_reward_limit"] = settings.pop("clip_reward")
    for name, value in settings.items():
        draft.left_out(f"normalize.{name}", value)


def _scheduled(key: str, written: Any) -> tuple[float, bool]:
    """Read a Zoo value such as `lin_0.001`: its start, and whether it falls linearly to 0."""
    is_linear = isinstance(written, str) and folded(written).startswith("lin_")
    return number(key, folded(written).removeprefix("lin_") if is_linear else written), is_linear


def _set_scheduled(entry: dict[str, Any], key: str, name: str, schedule: str, draft: Draft) -> None:
    if key in entry:
        draft.params[name], is_linear = _scheduled(key, entry.pop(key))
        draft.params |= {schedule: "linear"} if is_linear else {}


def _ppo(entry: dict[str, Any], envs: int, draft: Draft) -> None:
    _set_scheduled(entry, "learning_rate", "lr", "lr_schedule", draft)
    _set_scheduled(entry, "clip_range", "clip_param", "clip_schedule", draft)
    _set_scheduled(entry, "ent_coef", "entropy_coeff", "entropy_schedule", draft)
    if folded(str(entry.get("clip_range_vf"))).startswith("lin_"):
        entry["clip_range_vf"] = _scheduled("clip_range_vf", entry["clip_range_vf"])[0]
        draft.gap("clip_range_vf", "it has no schedule here, and keeps its first value")
    steps, minibatch = (128, 128) if draft.params.get("use_lstm") else (2048, 64)
    batch = envs * int(number("n_steps", entry.pop("n_steps", steps)))
    minibatch = min(int(number("batch_size", entry.pop("batch_size", minibatch))), batch)
    draft.params |= {"train_batch_size": batch, "minibatch_size": minibatch}


def _off_policy(entry: dict[str, Any], envs: int, steps: int, draft: Draft) -> None:
    algorithm, params = draft.spec["algorithm"], draft.params
    for theirs, ours in {"batch_size": "train_batch_size", "n_steps": "n_step"}.items():
        params |= {ours: entry.pop(theirs)} if theirs in entry else {}
    _rounds(entry, envs, draft)
    if algorithm == "DQN":
        _set_scheduled(entry, "learning_rate", "lr", "lr_schedule", draft)
        part = number("exploration_fraction", entry.pop("exploration_fraction", 0.1))
        params["epsilon_steps"] = max(math.ceil(round(part * steps, 6)), 1)
        if "target_update_interval" in entry:
            params["target_network_update_freq"] = entry.pop("target_update_interval")
        return
    if entry.get("target_update_interval") == 1:
        del entry["target_update_interval"]
    if algorithm == "SAC":
        _temperature(entry, draft)
    elif kind := entry.pop("noise_type", None):
        params["exploration_noise"] = entry.pop("noise_std", 0.1)
        if folded(str(kind)) != "normal":
            draft.gap("noise_type", f"the noise is normal, and not {kind}")
    if "learning_rate" in entry:
        rate, is_linear = _scheduled("learning_rate", entry.pop("learning_rate"))
        tunes_alpha = algorithm == "SAC" and params.get("tune_alpha", True)
        params |= dict.fromkeys(["actor_lr", "critic_lr", *["alpha_lr"] * tunes_alpha], rate)
        if is_linear:
            draft.gap("learning_rate", f"{algorithm} has no schedule, and keeps its first value")


def _rounds(entry: dict[str, Any], envs: int, draft: Draft) -> None:
    usual = 4 if draft.spec["algorithm"] == "DQN" else 1
    frequency, updates = entry.pop("train_freq", usual), entry.pop("gradient_steps", 1)
    if isinstance(frequency, list) and frequency[1:] == ["episode"]:
        draft.gap("train_freq", "rounds follow steps, not episodes: it updates at every step")
        frequency, updates = 1, -1
    elif isinstance(frequency, list) and frequency[1:] == ["step"]:
        frequency = frequency[0]
    frequency = int(number("train_freq", frequency))
    updates = frequency * envs if updates == -1 else updates
    draft.params |= {"train_frequency": frequency, "gradient_steps": updates}


def _temperature(entry: dict[str, Any], draft: Draft) -> None:
    written = folded(str(entry.pop("ent_coef", "auto")))
    if not written.startswith("auto"):
        draft.params |= {"tune_alpha": False, "initial_alpha": number("ent_coef", written)}
    elif written != "auto":
        draft.params["initial_alpha"] = number("ent_coef", written.removeprefix("auto_"))
    if entry.get("target_entropy", "auto") != "auto":
        draft.params["target_entropy"] = number("target_entropy", entry.pop("target_entropy"))


def _policy_of(entry: dict[str, Any]) -> Any:
    """The entry's policy: a name of Stable-Baselines3's, or the dotted path of a user's class."""
    names = _POLICIES + _OTHER_POLICIES
    policy = respelt(entry.get("policy") or "MlpPolicy", names)
    if policy not in names and not re.fullmatch(r"\w+(\.\w+)+", str(policy)):
        raise BadInput(f"policy: {not_one_of(policy, names)}")
    return policy


def _policy(entry: dict[str, Any], draft: Draft) -> None:
    """Set the draft's model from `policy` and `policy_kwargs`, which it pops from `entry`."""
    policy = _policy_of(entry)
    entry.pop("policy", None)
    is_ppo = draft.spec["algorithm"] == "PPO"
    settings = mapping("policy_kwargs", parsed("policy_kwargs", entry.pop("policy_kwargs", None)))
    if policy not in _POLICIES:
        draft.left_out("policy", policy, "the net follows from the env's observations")
    elif policy == "MlpLstmPolicy":
        draft.params |= {"use_lstm": True, "lstm_cell_size": settings.pop("lstm_hidden_size", 256)}
        draft.gap("policy", "packtune's LSTM comes after the MLP, and the Zoo's before it")
    elif policy != "MultiInputPolicy":
        draft.params["model"] = "nature_cnn" if policy == "CnnPolicy" else "mlp"
    is_cnn = policy == "CnnPolicy"
    for name, value in settings.items():
        key = f"policy_kwargs.{name}"
        activation = _ACTIVATIONS.get(str(value).rpartition(".")[2])
        if name == "net_arch" and not is_cnn and (widths := _widths(key, value, draft)):
            draft.params["fcnet_hiddens"] = widths
        elif name == "activation_fn" and activation and not is_cnn:
            draft.params["fcnet_activation"] = activation
        elif name == "ortho_init" and is_ppo and not is_cnn and isinstance(value, bool):
            draft.params["weight_init"] = "orthogonal" if value else "uniform"
        elif name == "log_std_init" and is_ppo and not isinstance(value, Code):
            if entry.get("use_sde"):
                draft.left_out(key, value, "it is the scale of gSDE's noise")
            else:
                draft.params["log_std_init"] = value
        elif name == "optimizer_kwargs" and isinstance(value, dict) and list(value) == ["eps"]:
            draft.params["adam_epsilon"] = value["eps"]
        elif (name, value) != ("n_critics", 2):
            draft.left_out(key, value)


def _widths(key: str, value: Any, draft: Draft) -> list[int] | None:
    """Read the policy's layer widths from `net_arch`: a list, a mapping, or both in turn."""
    listed = value if isinstance(value, list) else [value]
    shared = [each for each in listed if type(each) is int]
    rest = [each for each in listed if type(each) is not int]
    if not rest:
        return shared
    if rest[1:] or not isinstance(rest[0], dict) or not isinstance(rest[0].get("pi"), list):
        return None
    if shared or any(each != rest[0]["pi"] for each in rest[0].values()):
        draft.gap(key, "the value net is separate and has the policy's widths")
    return shared + rest[0]["pi"]
