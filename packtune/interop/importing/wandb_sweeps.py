"""Translates a W&B sweep file: into a `script` spec, or with `--env` into one of our algorithms."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from packtune.algorithms.own_trainers import ScriptParams
from packtune.algorithms.registry import ALGORITHMS
from packtune.errors import BadInput, not_one_of
from packtune.interop.importing.draft import Draft, Request, algorithm_named, mapping
from packtune.interop.importing.wandb_distributions import axis_for
from packtune.search_spaces.axes import LISTS
from packtune.search_spaces.commands import as_argument, literally
from packtune.search_spaces.other_names import OUR_PARAMETERS, our_name

_METHODS = {"grid": "grid", "random": "random", "bayes": "optuna"}
_USUAL_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_USUAL_SAMPLES, _USUAL_SEEDS, _USUAL_STEPS = 32, 3, 100_000
# The arguments that each macro makes of a parameter.
_ARGUMENT_MACROS = {
    "${args}": ["--{name}={value}"],
    "${args_no_boolean_flags}": ["--{name}={value}"],
    "${args_no_hyphens}": ["{name}={value}"],
    "${args_no_equals}": ["--{name}", "{value}"],
    "${args_append_hydra}": ["+{name}={value}"],
    "${args_override_hydra}": ["++{name}={value}"],
}
_JSON_MACROS = {"${args_json}": "{params}", "${args_json_file}": "{params_file}"}
_REASONS = dict.fromkeys(
    ("project", "entity"), "to log there, set WANDB_PROJECT, WANDB_ENTITY and loggers: [wandb]"
) | {
    "early_terminate": "search.halving prunes by steps, so give stop.steps and method: optuna, "
    "and set halving: true"
}


def translate(data: dict[str, Any], request: Request) -> Draft:
    draft, method = Draft({"name": data.pop("name", None)}), data.pop("method", "grid")
    if not isinstance(method, str) or method not in _METHODS:
        raise BadInput(f"method: {not_one_of(method, _METHODS)}")
    entries = dict(_flattened("", mapping("parameters", data.pop("parameters"))))
    axes = {n: axis_for(f"parameters.{n}", e, method == "grid", draft) for n, e in entries.items()}
    if "seed" in axes:
        draft.spec["seeds"] = _seeds(axes["seed"], draft)
    metric = mapping("metric", data.pop("metric", None))
    metric = {key: value for key, value in metric.items() if value is not None}
    if request.env:
        _for_our_algorithm(axes, request, draft)
        data |= {"metric": metric} if metric else {}
        direction = {}
    elif request.algorithm:
        raise BadInput("--algorithm needs --env; with neither, the sweep runs its own program")
    else:
        direction = _for_own_trainer(data, axes, metric, draft)
    draft.spec["search"] = _search(method, data, draft) | direction
    for key, value in data.items():
        draft.left_out(key, value, *filter(None, [_REASONS.get(key)]))
    return draft


def _flattened(prefix: str, parameters: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, written in parameters.items():
        entry = mapping(f"parameters.{prefix}{name}", written)
        if list(entry) == ["parameters"]:
            key = f"parameters.{prefix}{name}.parameters"
            yield from _flattened(f"{prefix}{name}.", mapping(key, entry["parameters"]))
        else:
            yield prefix + name, entry


def _options(axis: Any) -> list[Any] | None:
    """All values of an entry, unless it is a range."""
    if not isinstance(axis, dict):
        return [axis]
    ((form, body),) = axis.items()
    return body if form in LISTS and isinstance(body, list) else [body] if form == "value" else None


def _seeds(axis: Any, draft: Draft) -> Any:
    if (options := _options(axis)) is None:
        draft.gap("parameters.seed", f"a seed is not searched; each config gets {_USUAL_SEEDS}")
    return options or _USUAL_SEEDS


def _search(method: str, data: dict[str, Any], draft: Draft) -> dict[str, Any]:
    is_sampled = (
        isinstance(e, dict) and not e.keys() & {"grid", "value"} for e in draft.params.values()
    )
    if method == "grid" or not any(is_sampled):
        return {}
    if "run_cap" not in data:
        draft.gap("run_cap", f"W&B would search for ever; here search.samples is {_USUAL_SAMPLES}")
    if method == "bayes":
        draft.gap("method", "bayes becomes Optuna's TPE; search.sampler: gp is a Gaussian process")
    return {"method": _METHODS[method], "samples": data.pop("run_cap", _USUAL_SAMPLES)}


def _for_our_algorithm(axes: dict[str, Any], request: Request, draft: Draft) -> None:
    algorithm = algorithm_named(request.algorithm or "PPO")
    draft.set_env(str(request.env))
    draft.spec |= {"algorithm": algorithm, "stop": {"steps": _USUAL_STEPS}}
    draft.spec["preset"] = "sb3" if algorithm in ("PPO", "DQN", "SAC", "TD3") else None
    draft.gap("stop", f"the file has no budget, so stop.steps is {_USUAL_STEPS:,}")
    declared = ALGORITHMS[algorithm].declared
    for name, axis in axes.items():
        ours = name if name in declared else OUR_PARAMETERS.get(name.replace("-", "_"))
        if ours in declared and ours not in (*draft.params, "num_gpus", "model"):
            draft.params[str(ours)] = axis
        elif name != "seed":
            advice = our_name(name, declared, "params")
            draft.left_out(f"parameters.{name}", axis, *filter(None, [advice]))


def _for_own_trainer(
    data: dict[str, Any], axes: dict[str, Any], metric: dict[str, Any], draft: Draft
) -> dict[str, str]:
    """Returns the search's direction."""
    names = {name: re.sub(r"[^\w./-]|^(?=[\d./-])", "_", name, flags=re.ASCII) for name in axes}
    for name in axes.keys() & ScriptParams.declared.keys():
        names[name] = f"script_{name}"  # packtune would read it as what to reserve.
    draft.params |= {names[name]: axis for name, axis in axes.items() if name != "seed"}
    if "name" not in metric:
        draft.gap("metric", "the file names none, so the score is what is reported as 'score'")
    goal = metric.pop("goal", "minimize" if "name" in metric else "maximize")
    if goal not in ("minimize", "maximize"):
        raise BadInput(f"metric.goal: {not_one_of(goal, ('minimize', 'maximize'))}")
    score = str(metric.pop("name", "score"))
    if data.keys() & {"program", "command"}:
        command = _command(
            data.pop("command", _USUAL_COMMAND), data.pop("program", None), axes, names, draft
        )
        draft.spec["script"] = {"command": command, "score": score}
        draft.gap(
            "wandb.log",
            f"packtune does not read it. The script must write '{score}' to TensorBoard, or print "
            f'a line such as {{"steps": 2048, "{score}": 21.5}}; and wandb.config gets no values',
        )
    else:
        draft.spec["trainer"] = "train.py:train"
        draft.gap("program", f"the file names none; write train(params, run) to report '{score}'")
    for key, value in metric.items():
        draft.left_out(f"metric.{key}", value)
    return {"direction": "min"} if goal == "minimize" else {}


def _command(
    written: Any, program: Any, axes: dict[str, Any], names: dict[str, str], draft: Draft
) -> list[str]:
    if not isinstance(written, list | str):
        raise BadInput("command: expected a list of arguments")
    command: list[str] = []
    has_parameters = False
    for item in map(as_argument, shlex.split(written) if isinstance(written, str) else written):
        has_parameters |= item in _ARGUMENT_MACROS or item in _JSON_MACROS
        if "${program}" in item and program is None:
            raise BadInput("command: it has ${program}, and the file has no program")
        if item in _ARGUMENT_MACROS:
            command += (a for name in axes for a in _arguments(item, name, names[name], axes[name]))
        elif item in _JSON_MACROS:
            command.append(_JSON_MACROS[item])
            if any("." in name or name == "seed" or names[name] != name for name in axes):
                draft.gap(item, "its JSON is flat, has the names under params, and has no seed")
        elif item != "${env}":
            item = item.replace("${interpreter}", "python").replace("${program}", str(program))
            if "${" in item:
                draft.gap("command", f"the macro in {item} is not expanded; write its value there")
            command.append(literally(item))
    if not has_parameters:
        draft.gap("command", "it passes no parameter, so ${args} is added; the script must take it")
        command += (
            a for name in axes for a in _arguments("${args}", name, names[name], axes[name])
        )
    return ["env", *command] if command and re.match(r"\w+=", command[0]) else command


def _arguments(macro: str, name: str, ours: str, axis: Any) -> list[str]:
    is_switch = all(isinstance(each, bool) for each in _options(axis) or [None])
    if macro == "${args_no_boolean_flags}" and is_switch:
        return [f"--{literally(name)}{{{ours}?}}"]
    fields = {"name": literally(name), "value": f"{{{ours}}}"}
    return [pattern.format(**fields) for pattern in _ARGUMENT_MACROS[macro]]
