"""Rewrites a dict spec that holds Tune's or Optuna's spaces into what a spec file would say.

Tune finds a space anywhere in a nested config, while a spec searches the entries of `params`. So a
space within `env_config` or an RLlib config moves there under a dotted name, and a value with
spaces inside it, such as a list of layer widths, becomes the list of all its combinations.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from packtune.hyperparameters.registry import trainer_kind_in
from packtune.ray_compat import CONFIG_ATTRIBUTES
from packtune.search_spaces.reading.python_spaces import MAX_OPTIONS, PythonSpace, python_space

_PASSED_SECTIONS = ("env_config", "rllib")
_RLLIB_DEPTH = 6


class _NoForm(Exception):
    """Raised for a space that a spec file cannot express. The message says what to write."""


def spaces_in(value: Any) -> Iterator[PythonSpace]:
    if isinstance(value, PythonSpace):
        yield value
        yield from spaces_in(value.values)
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from spaces_in(each)


def with_spaces_of_rllib_config(spec: dict[str, Any]) -> dict[str, Any]:
    """Copy the Tune spaces inside a spec's `AlgorithmConfig` to `params`, unless set there."""
    config, params = spec.get("rllib_config"), spec.get("params") or {}
    if not hasattr(config, "build_algo") or not isinstance(params, dict):
        return spec
    public = {private: name for name, private in CONFIG_ATTRIBUTES.items()}
    settings = {public.get(name, name): value for name, value in vars(config).items()}
    found = dict(_searched_settings(settings, ()))
    seeds = {"seeds": found.pop("seed")} if "seed" in found else {}
    return seeds | spec | ({"params": found | params} if found else {})


def _searched_settings(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if _holds_space(value, _RLLIB_DEPTH):
        yield ".".join(path), value
    elif len(path) < _RLLIB_DEPTH:
        is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
        entries = getattr(value, "__dict__", None) if is_dataclass else value
        for name, each in entries.items() if isinstance(entries, dict) else ():
            yield from _searched_settings(each, (*path, str(name)))


def _holds_space(value: Any, depth: int) -> bool:
    """Whether a value is a Tune or Optuna space, or a list with one in it."""
    if isinstance(value, list | tuple):
        return depth > 0 and any(_holds_space(each, depth - 1) for each in value)
    return python_space(value) is not None


def written_out(
    spec: dict[str, Any], add_problem: Callable[[tuple[str, ...], str], None]
) -> dict[str, Any]:
    """Replace each `PythonSpace` in a spec by its file form, such as {uniform: [0, 1]}.

    A space that has no such form is reported, and left out.
    """
    spec, params = dict(spec), {}
    for path, name, value in _parameters(spec):
        try:
            if name in params:
                raise _NoForm(f"{name} is given twice")
            params[name] = _entry(value, name)
        except _NoForm as error:
            add_problem(path, str(error))
    spec |= {"params": params} if params else {}
    for key in [key for key in spec if any(spaces_in(spec[key]))]:
        try:
            spec[key] = _key_value(key, spec[key])
        except _NoForm as error:
            add_problem((key,), str(error))
            spec[key] = _at_first_values(spec[key])
    return spec


def _parameters(spec: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """Pop from `spec` all that belongs under `params`. Yields each one's path, name and value."""
    kind = trainer_kind_in(spec)
    sections = _PASSED_SECTIONS if kind.declares_parameters else ()
    nested = (*sections, "model_config") if sections else ()

    def flattened(path: tuple[str, ...], name: str, value: Any) -> Iterator[Any]:
        if (kind.nests_parameters or name in nested) and _is_mapping_with_spaces(value):
            for key, each in value.items():
                is_fixed = isinstance(each, dict) and not any(spaces_in(each))
                entry = {"value": each} if is_fixed else each
                yield from flattened((*path, key), f"{name}.{key}", entry)
        else:
            yield path, name, value

    if isinstance(spec.get("params"), dict):
        for name, value in spec.pop("params").items():
            yield from flattened(("params", name), name, value)
    for section in sections:
        if isinstance(settings := spec.get(section), dict):
            spec[section] = {n: each for n, each in settings.items() if not any(spaces_in(each))}
            for name in (name for name in settings if name not in spec[section]):
                yield (section, name), f"{section}.{name}", settings[name]


def _is_form(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() - {"when"} in ({"value"}, {"grid"}, {"choice"})


def _is_mapping_with_spaces(value: Any) -> bool:
    return isinstance(value, dict) and not _is_form(value) and any(spaces_in(value))


def _entry(value: Any, name: str) -> Any:
    """Convert a value that may hold spaces to the entry that a spec file would have for `name`."""
    spaces = list(spaces_in(value))
    if not spaces:
        return value
    if fault := next((space.fault for space in spaces if space.fault), None):
        raise _NoForm(fault)
    if name in _PASSED_SECTIONS and isinstance(value, PythonSpace):
        raise _NoForm(f"give each setting its own space, as in {name}: {{NAME: tune.choice(...)}}")
    if _is_form(value) and "value" in value:
        condition = {"when": value["when"]} if "when" in value else {}
        return _entry(value["value"], name) | condition
    if _is_form(value) or any(any(spaces_in(space.values)) for space in spaces):
        raise _NoForm(
            "an option holds a space. Give that a parameter of its own, with a condition: "
            "{'value': SPACE, 'when': {NAME: OPTION}}"
        )
    if isinstance(value, PythonSpace):
        return value.written()
    forms = {"choice" if space.form == "int" else space.form for space in spaces}
    if forms not in ({"grid"}, {"choice"}) or math.prod(map(_size, spaces)) > MAX_OPTIONS:
        raise _NoForm(
            "a value is searched whole, so the spaces within it must all be grids or all be "
            f"choices, with at most {MAX_OPTIONS:,} combinations. Write it so, or give each space "
            "a parameter of its own"
        )
    return {forms.pop(): _combinations(value)}


def _size(space: PythonSpace) -> int:
    return space.values[1] - space.values[0] + 1 if space.form == "int" else len(space.values)


def _combinations(value: Any) -> list[Any]:
    if isinstance(value, PythonSpace):
        if value.form == "int":
            return list(range(int(value.values[0]), int(value.values[1]) + 1))
        return value.values
    if isinstance(value, dict):
        return [dict(zip(value, each, strict=True)) for each in _combinations([*value.values()])]
    if isinstance(value, list):
        return [list(each) for each in itertools.product(*map(_combinations, value))]
    return [value]


def _key_value(key: str, value: Any) -> Any:
    """Convert a top-level key other than `params` whose value holds spaces. Raises _NoForm."""
    if key == "seeds" and isinstance(value, PythonSpace) and value.form == "grid":
        return _entry(value, key)["grid"]
    if key in ("seeds", "env"):
        raise _NoForm("write a plain list here; every config then trains on each one")
    if key in ("algorithm", "wrappers") or (
        key in _PASSED_SECTIONS and isinstance(value, PythonSpace)
    ):
        return _entry(value, key)
    raise _NoForm("a space cannot stand here; move it under params, or give a fixed value")


def _at_first_values(value: Any) -> Any:
    """Replace each space by its first value, so that a refused key causes no second error."""
    if isinstance(value, PythonSpace):
        return _at_first_values(value.values[0]) if value.values else None
    if isinstance(value, dict):
        return {key: _at_first_values(each) for key, each in value.items()}
    return list(map(_at_first_values, value)) if isinstance(value, list) else value
