"""Translates a W&B sweep file: into a `script` spec, or with `--env` into one of our algorithms."""

import re
from collections.abc import Iterator
from typing import Any

from packtune.errors import BadInput
from packtune.hyperparameters.own_trainers import ScriptParams
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.interop.importing.draft import (
    Draft,
    Request,
    algorithm_named,
    mapping,
    one_of,
    with_numbers,
)
from packtune.interop.importing.wandb_commands import Parameter, script_for
from packtune.interop.importing.wandb_distributions import axis_for
from packtune.search_spaces.reading.other_tools import OUR_PARAMETERS, our_name
from packtune.search_spaces.schema.axes import LISTS
from packtune.search_spaces.schema.commands import SETTINGS
from packtune.secret_values import FROM_ENV

_METHODS = {"grid": "grid", "random": "random", "bayes": "optuna"}
_USUAL_SAMPLES, _USUAL_SEEDS, _USUAL_STEPS = 32, 3, 100_000
_REASONS = dict.fromkeys(
    ("project", "entity"), "to log there, set WANDB_PROJECT, WANDB_ENTITY and loggers: [wandb]"
) | {
    "early_terminate": "search.halving prunes by steps, so give stop.steps and method: optuna, "
    "and set halving: true"
}
Axes = dict[tuple[str, ...], Any]
"""The entries of a spec's `params`, by each one's keys from the top of the file's `parameters`."""


def translate(data: dict[str, Any], request: Request) -> Draft:
    draft = Draft({"name": data.pop("name", None)})
    method = one_of("method", data.pop("method", "grid"), _METHODS)
    axes = {
        keys: axis_for(_place_of(keys), entry, method == "grid", draft)
        for keys, entry in _flattened((), data.pop("parameters"))
    }
    if ("seed",) in axes:
        draft.spec["seeds"] = _seeds(axes["seed",], draft)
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


def _place_of(keys: tuple[str, ...]) -> str:
    return ".".join(("parameters", *keys))


def _flattened(
    above: tuple[str, ...], parameters: Any
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    for name, written in mapping(_place_of(above), parameters).items():
        keys = (*above, name)
        entry = mapping(_place_of(keys), written)
        if list(entry) == ["parameters"]:
            yield from _flattened(keys, entry["parameters"])
        else:
            yield keys, entry


def _options(axis: Any) -> list[Any] | None:
    """List the values of a translated parameter. Returns None for a range."""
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
        isinstance(e, dict) and not e.keys() & {"grid", "value", FROM_ENV}
        for e in draft.params.values()
    )
    if method == "grid" or not any(is_sampled):
        return {}
    if "run_cap" not in data:
        draft.gap("run_cap", f"W&B would search for ever; here search.samples is {_USUAL_SAMPLES}")
    if method == "bayes":
        draft.gap("method", "bayes becomes Optuna's TPE; search.sampler: gp is a Gaussian process")
    samples = with_numbers(data.pop("run_cap", _USUAL_SAMPLES))
    return {"method": _METHODS[method], "samples": samples}


def _for_our_algorithm(axes: Axes, request: Request, draft: Draft) -> None:
    algorithm = algorithm_named(request.algorithm or "PPO")
    draft.set_env(str(request.env))
    draft.spec |= {"algorithm": algorithm, "stop": {"steps": _USUAL_STEPS}}
    draft.spec["preset"] = "sb3" if algorithm in ("PPO", "DQN", "SAC", "TD3") else None
    draft.gap("stop", f"the file has no budget, so stop.steps is {_USUAL_STEPS:,}")
    declared = ALGORITHMS[algorithm].declared
    for keys, axis in axes.items():
        name = ".".join(keys)
        ours = name if name in declared else OUR_PARAMETERS.get(name.replace("-", "_"))
        if ours in declared and ours not in (*draft.params, "num_gpus", "model"):
            draft.params[str(ours)] = axis
        elif name != "seed":
            advice = our_name(name, declared, "params")
            draft.left_out(f"parameters.{name}", axis, *filter(None, [advice]))


def _for_own_trainer(
    data: dict[str, Any], axes: Axes, metric: dict[str, Any], draft: Draft
) -> dict[str, str]:
    """Fill in a spec that runs the sweep's own program. Returns any `search.direction` entry."""
    parameters = []
    for keys, axis in axes.items():
        name = re.sub(r"[^\w./-]|^(?=[\d./-])", "_", ".".join(keys), flags=re.ASCII)
        if name in (*ScriptParams.declared, *SETTINGS):
            name = f"script_{name}"  # packtune has a meaning of its own for it.
        while name in draft.params:
            name += "_"
        draft.params |= {} if name == "seed" else {name: axis}
        parameters.append(Parameter(keys, name, _options(axis) or []))
    if "name" not in metric:
        draft.gap("metric", "the file names none, so the score is what is reported as 'score'")
    goal = metric.pop("goal", "minimize" if "name" in metric else "maximize")
    goal = one_of("metric.goal", goal, ("minimize", "maximize"))
    score = str(metric.pop("name", "score"))
    if data.keys() & {"program", "command"}:
        draft.spec["script"] = script_for(data, parameters, draft) | {"score": score}
    else:
        draft.spec["trainer"] = "train.py:train"
        draft.gap("program", f"the file names none; write train(params, run) to report '{score}'")
    for key, value in metric.items():
        draft.left_out(f"metric.{key}", value)
    return {"direction": "min"} if goal == "minimize" else {}
