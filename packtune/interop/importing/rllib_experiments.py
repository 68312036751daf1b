"""Translates an RLlib experiment file, of the old API stack or the new one."""

from collections.abc import Iterator
from typing import Any

from packtune.engines.rllib.translation import SCHEDULED, honoured_parameters
from packtune.errors import BadInput, short_repr
from packtune.hyperparameters.parameter import ENV_PREFIX, RLLIB_PREFIX
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.hyperparameters.values import folded, respelt
from packtune.interop.importing.atari import translate_rllib_wrappers
from packtune.interop.importing.draft import Draft, Request, algorithm_named, mapping, with_numbers
from packtune.search_spaces.reading.other_tools import (
    RLLIB_PARAMETERS,
    RLLIB_STOPS,
    is_rllib_experiment,
)

_MODELS = ("model", "model_config", "_model_config_dict", "policy_model", "policy_model_config")
_MODEL_KEYS = (
    *("fcnet_hiddens", "fcnet_activation", "vf_share_layers", "free_log_std"),
    *("use_lstm", "lstm_cell_size", "max_seq_len"),
)
_RENAMED = RLLIB_PARAMETERS | {f"{model}.{key}": key for model in _MODELS for key in _MODEL_KEYS}
_NESTED = (*_MODELS, "replay_buffer_config", "optimization", "env_config")
_WINDOWS = ("metrics_smoothing_episodes", "metrics_num_episodes_for_smoothing")
# Settings whose value is packtune's behaviour anyway, so that nothing is lost by dropping them.
_IDLE = {
    "framework": "torch",
    "observation_filter": "NoFilter",
    "rollout_fragment_length": "auto",
    "target_entropy": "auto",
    "use_gae": True,
    "enable_rl_module_and_learner": True,
    "enable_env_runner_and_connector_v2": True,
}
# Settings that only say how RLlib spreads its work over actors.
_ACTORS = ("rollout_fragment_length", "num_cpus_per_env_runner", "num_gpus_per_env_runner")
_USUAL_STEPS = 1_000_000


def translate(data: dict[str, Any], request: Request) -> Draft:
    name, experiment = _experiment(data, request)
    experiment = with_numbers(experiment, but=("env", "env_config"))
    if experiment["run"] is None:
        raise BadInput("run: it is empty; name the algorithm, as in 'run: PPO'")
    algorithm = algorithm_named(str(experiment.pop("run")))
    draft = Draft({"name": name, "algorithm": algorithm})
    config = mapping("config", experiment.pop("config", None))
    if config.keys() & {"multiagent", "policies"}:
        raise BadInput("it has several policies: give its AlgorithmConfig as a spec's rllib_config")
    _env(experiment.pop("env", config.pop("env", None)), request, draft)
    if draft.is_atari:
        translate_rllib_wrappers(config, draft)
    _stop(mapping("stop", experiment.pop("stop", None)), draft)
    draft.spec["seeds"] = experiment.pop("num_samples", None)
    if (seed := _axis(config.pop("seed", None))) is not None:
        if draft.spec["seeds"] not in (None, 1):
            draft.left_out("num_samples", draft.spec["seeds"], "each would have the same seed")
        draft.spec["seeds"] = seed["grid"] if isinstance(seed, dict) and "grid" in seed else [seed]
    for key in config.keys() & set(_WINDOWS):
        draft.spec["stop"]["window"] = config.pop(key)
    _schedules(config, draft)
    for key, value in _flattened(config):
        _setting(key, value, draft)
    _batch_of_all_learners(config, draft)
    _choose_engine(draft)
    for key, value in experiment.items():
        draft.left_out(key, value)
    return draft


def _experiment(data: dict[str, Any], request: Request) -> tuple[str | None, dict[str, Any]]:
    if is_rllib_experiment(data):
        return None, data
    found = {name: each for name, each in data.items() if is_rllib_experiment(each)}
    wanted = folded(request.algorithm or "")
    chosen = {n: each for n, each in found.items() if wanted in ("", folded(str(each["run"])))}
    if len(chosen) > 1 and request.env:
        chosen = {n: each for n, each in chosen.items() if request.env in (n, each.get("env"))}
    if len(chosen) != 1:
        listed = ", ".join(f"{n} ({each['run']} on {each.get('env')})" for n, each in found.items())
        raise BadInput(f"pick one experiment by --algorithm, or its env or name as --env: {listed}")
    ((name, experiment),) = chosen.items()
    return name, experiment


def _axis(value: Any) -> Any:
    is_grid = isinstance(value, dict) and list(value) == ["grid_search"]
    return {"grid": value["grid_search"]} if is_grid else value


def _is_searched(value: Any) -> bool:
    return _axis(value) is not value


def _env(written: Any, request: Request, draft: Draft) -> None:
    written = request.env if request.env and request.env != draft.spec["name"] else written
    if _is_searched(written) and isinstance(names := _axis(written)["grid"], list):
        draft.spec["env"] = [draft.env_named(str(each)) for each in names]
        draft.gap("env", "each config trains on all of these, and is ranked across them")
    elif isinstance(written, str):
        draft.set_env(written)
    else:
        raise BadInput(f"env: expected a name; found {short_repr(written)}. Pass --env")


def _stop(written: dict[str, Any], draft: Draft) -> None:
    stop = draft.spec["stop"] = {}
    for key, value in written.items():
        if (ours := RLLIB_STOPS.get(key.rpartition("/")[2])) and not key.startswith("evaluation"):
            stop[ours.removeprefix("stop.")] = value
        else:
            draft.left_out(f"stop.{key}", value)
    if not stop.keys() - {"reward"}:
        stop["steps"] = _USUAL_STEPS
        draft.gap("stop", f"a run needs a hard budget, so stop.steps is {_USUAL_STEPS:,}")


def _schedules(config: dict[str, Any], draft: Draft) -> None:
    """Translate RLlib's lists of [step, value] for `lr` and `entropy_coeff` to linear schedules."""
    schedules = ALGORITHMS[draft.spec["algorithm"]].schedules()
    for name, (kind, final) in schedules.items():
        key = name if isinstance(config.get(name), list) else f"{name}_schedule"
        if name not in SCHEDULED or key not in config:
            continue
        match config.pop(key):
            case [[0, first], [steps, last]] if draft.params.get("schedule_steps", steps) == steps:
                if (overridden := config.pop(name, first)) != first:
                    draft.left_out(name, overridden, f"{key} takes its place, as in RLlib")
                draft.params |= {name: first, kind: "linear", final: last, "schedule_steps": steps}
            case None:
                pass
            case other:
                draft.left_out(key, other, "schedules here are one line each, of one length")


def _flattened(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _NESTED and isinstance(value, dict) and not _is_searched(value):
            yield from ((f"{key}.{name}", each) for name, each in value.items())
        else:
            yield key, value


def _setting(key: str, value: Any, draft: Draft) -> None:
    algorithm, name = draft.spec["algorithm"], _RENAMED.get(key, key)
    if (key, respelt(value, _IDLE.values())) in _IDLE.items():
        return
    if key.startswith(ENV_PREFIX):
        if _is_searched(value):
            draft.params[key] = _axis(value)
        else:
            draft.spec.setdefault("env_config", {})[key.removeprefix(ENV_PREFIX)] = value
    elif (algorithm, key, folded(str(value))) == ("PPO", "observation_filter", "meanstdfilter"):
        draft.params["normalize_observations"] = True
    elif name in ALGORITHMS[algorithm].declared and name != "model":
        draft.params[name] = _axis(value)
    elif key == "framework":
        draft.left_out(key, value, "it trains with torch")
    elif key == "replay_buffer_config.type" and "Episode" not in str(value):
        draft.left_out(key, value, "it is a buffer of RLlib's old API")
    else:
        _pass_to_rllib(key, value, draft)


def _pass_to_rllib(key: str, value: Any, draft: Draft) -> None:
    """Keep a setting that is no parameter of ours under `rllib`, if it would take effect there."""
    from packtune.engines.rllib.effects import ALL, EFFECTS
    from packtune.engines.rllib.settings import blank_config, setting_fault

    algorithm = draft.spec["algorithm"]
    outer, _, inner = key.partition(".")
    outer = "model_config" if outer in _MODELS else outer
    effect = EFFECTS.get(f"{outer}.{inner}" if inner else outer)
    if algorithm in ALL and value == vars(blank_config(algorithm)).get(key, ...):
        return
    first = _axis(value)["grid"][0] if _is_searched(value) and value["grid_search"] else value
    is_honoured = effect and algorithm in effect.algorithms and not (inner and _is_searched(value))
    if not is_honoured or setting_fault(algorithm, outer, {inner: first} if inner else first):
        draft.left_out(key, value)
    elif inner:
        draft.spec.setdefault("rllib", {}).setdefault(outer, {})[inner] = value
    elif _is_searched(value):
        draft.params[RLLIB_PREFIX + key] = _axis(value)
    else:
        draft.spec.setdefault("rllib", {})[key] = value


def _batch_of_all_learners(config: dict[str, Any], draft: Draft) -> None:
    key, learners = "train_batch_size_per_learner", draft.params.get("num_learners", 0)
    if key not in config or learners in (0, 1):
        return
    if type(config[key]) is type(learners) is int:
        draft.params["train_batch_size"] = config[key] * learners
    else:
        draft.gap(key, "train_batch_size counts the steps of all learners; multiply it yourself")


def _choose_engine(draft: Draft) -> None:
    """Choose the imported spec's engine, and drop or convert what that engine does not take.

    PPO goes to the fused engine, where it is the same and much faster. DQN and SAC stay on RLlib,
    whose replay differs.
    """
    params, algorithm = draft.params, draft.spec["algorithm"]
    runners, envs = params.get("num_env_runners", 1), params.get("num_envs_per_env_runner", 1)
    needs_rllib = draft.spec.get("rllib") or any(n.startswith(RLLIB_PREFIX) for n in params)
    needs_rllib = (
        needs_rllib or params.get("num_learners") or not type(runners) is type(envs) is int
    )
    if algorithm in ("PPG", "TD3") or (algorithm == "PPO" and not needs_rllib):
        if params.pop("num_env_runners", 0) and type(runners) is type(envs) is int:
            params["num_envs_per_env_runner"] = runners * envs
            draft.gap("num_workers", "the fused engine steps all their envs in the trial itself")
        for name in [name for name in (*_ACTORS, "evaluation_num_env_runners") if name in params]:
            draft.left_out(name, params.pop(name), "the fused engine has no remote runners")
        return
    draft.spec["engine"] = "rllib"
    match params.get("rollout_fragment_length"), params.get("n_step"):
        case int(fragment), int(n_step) if fragment < n_step:
            params["rollout_fragment_length"] = n_step
            draft.gap(
                "rollout_fragment_length", f"it is raised to n_step, {n_step}, as RLlib needs"
            )
    kind = ALGORITHMS[algorithm]
    for name in [name for name in params if name in kind.declared]:
        if name not in honoured_parameters(kind):
            value = params.pop(name)
            if isinstance(value, dict):
                _pass_to_rllib(name, {"grid_search": value.get("grid")}, draft)
            elif value != kind.defaults()[name]:
                _pass_to_rllib(
                    f"model_config.{name}" if name in _MODEL_KEYS else name, value, draft
                )
