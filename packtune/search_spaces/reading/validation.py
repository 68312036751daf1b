"""Validates a parsed document and builds the `Spec`.

An invalid part is reported and left out, so that one pass finds every problem.
"""

import contextlib
import graphlib
import os
import re
import shlex
import typing
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from packtune.errors import BadInput, close_name, not_one_of, short_repr, suggestion
from packtune.hyperparameters.parameter import PASSED_PREFIXES
from packtune.hyperparameters.presets import PRESETS
from packtune.hyperparameters.registry import ALGORITHMS, algorithms_with, all_parameters
from packtune.hyperparameters.values import explain, folded, from_number_text, respelt, respelt_as
from packtune.search_spaces.reading.axis_reader import AxisReader, InvalidEntry
from packtune.search_spaces.reading.document import (
    KeyPath,
    SpecSource,
    apply_overrides,
    read_document,
)
from packtune.search_spaces.reading.other_tools import ALIASES, kind_of_file, our_name
from packtune.search_spaces.reading.own_trainers import (
    column_for,
    name_by_columns,
    own_trainer_faults,
    own_trainer_keys,
    without_idle_keys,
)
from packtune.search_spaces.schema import axes
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.spec import KEYS, SEARCHABLE_KEYS, Section, Spec
from packtune.search_spaces.schema.wrappers import Wrappers

_ALL_PARAMETERS = "docs/reference/parameters.md lists them all"


def load_spec(source: SpecSource, overrides: Iterable[str] = ()) -> Spec:
    """Read and validate a spec, with any `--set` overrides. Raises BadInput with all problems."""
    reader = SpecReader(source, overrides)
    reader.document.raise_problems()
    return reader.spec


class SpecReader:
    """Reads a spec and collects its problems, so that a caller can add more before raising them.

    `spec` holds the valid parts, `document` the problems, and `faulty` the names that were left
    out.
    """

    def __init__(self, source: SpecSource, overrides: Iterable[str] = ()) -> None:
        self.document = read_document(source)
        if isinstance(source, str | os.PathLike) and (kind := kind_of_file(self.document.data)):
            command = shlex.join(["packtune", "import", str(source)])
            raise BadInput(f"{source} is {kind}, not a spec. To turn it into one: {command}")
        self.faulty: set[str] = set()
        if own_trainer_keys(self.document.data):
            overrides = [re.sub(r"^\s*(?=env_config\.)", "params.", each) for each in overrides]
        else:
            self._rename_aliases()
            overrides = [self._with_params_prefix(_with_own_name(o)) for o in overrides]
        apply_overrides(self.document, overrides, KEYS, (*axes.FORMS, "when"))
        self._own_trainer = next(iter(own_trainer_keys(self.document.data)), None)
        if self._own_trainer:
            name_by_columns(self.document)
        self.spec = self._read()

    def _rename_aliases(self) -> None:
        params, origins = self.document.data.get("params"), self.document.origins
        if not isinstance(params, dict):
            return
        for alias in [alias for alias in params if _own_name(alias) != alias]:
            name = _own_name(alias)
            if name in params:
                self.document.add_problem(
                    ("params", alias), f"is another name for {name}; give only one of them"
                )
            params[name] = params.pop(alias)
            for path in [path for path in origins if path[:2] == ("params", alias)]:
                origins["params", name, *path[2:]] = origins[path]

    def _with_params_prefix(self, override: str) -> str:
        """Move an `env_config.x` or `rllib.x` override under `params`, where it belongs there.

        It does if the spec already has the key under `params`, or if the value is a form such as a
        grid.
        """
        key, _, value = (part.strip() for part in override.partition("="))
        params = self.document.data.get("params")
        is_form = re.match(rf"\{{\s*({'|'.join(axes.FORMS)})\s*:", value)
        is_parameter = is_form or (isinstance(params, dict) and key in params)
        passed = key.startswith(PASSED_PREFIXES)
        return f"params.{override.strip()}" if passed and is_parameter else override

    def _read(self) -> Spec:
        data = {key: value for key, value in self.document.data.items() if value is not None}
        values: dict[str, Any] = {"folder": self.document.folder, "objects": self.document.objects}
        if self.document.name != "spec":
            values["name"] = Path(self.document.name).stem
        for key in [key for key in self.document.data if key not in KEYS]:
            hint = "it belongs under params" if key in all_parameters() else None
            hint = hint or our_name(key, all_parameters(), "") or suggestion(key, KEYS)
            self.document.add_problem((key,), f"unknown key; {hint}")
        data = {key: _respelt_entry(key, value) for key, value in data.items()}
        if self._own_trainer:
            data = without_idle_keys(data, self.document)
        searched = {key: self._searched_key(key, data) for key in SEARCHABLE_KEYS}
        key_axes = {key: axis for key, axis in searched.items() if axis}
        for key in [key for key in KEYS if key in data]:
            kind: Any = dict[str, Any] if key == "params" else KEYS[key]
            # The keys of `search` depend on its method, which checks them later.
            for path, message in unknown_keys((key,), kind, data[key]) if key != "search" else ():
                self.document.add_problem(path, message)
            try:
                values[key] = TypeAdapter(kind).validate_python(data[key])
            except ValidationError as error:
                self.faulty.add(key)
                for where, message in explain(error):
                    self.document.add_problem((key, *where), message)
        if self._own_trainer:
            return self._with_own_trainer(values)
        if "env" not in data and not any(": env: " in each for each in self.document.problems):
            self.document.add_problem(("env",), "is required, as in 'env: CartPole-v1'")
        if values.get("algorithm", Spec.algorithm) not in ALGORITHMS:
            self.faulty.add("algorithm")
            self.document.add_problem(
                ("algorithm",), not_one_of(values.pop("algorithm"), ALGORITHMS)
            )
        spec = replace(Spec(**values), params=key_axes)
        if faults := list(filter(None, (_preset_fault(spec.preset, a) for a in spec.algorithms))):
            self.document.add_problem(("preset",), faults[0])
            spec = replace(spec, preset=None)
        spec = replace(spec, params=key_axes | self._params(values.get("params", {}), spec))
        spec = replace(spec, exclude=self._exclusions(spec))
        self._check_budget(spec)
        self._check_score_ranges(spec)
        return spec

    def _with_own_trainer(self, values: dict[str, Any]) -> Spec:
        entries = values.pop("params", {})
        spec = Spec(**values, algorithm=str(self._own_trainer))
        spec = replace(spec, params=self._params(entries, spec))
        spec = replace(spec, exclude=self._exclusions(spec))
        self._check_score_ranges(spec)
        for path, message in own_trainer_faults(spec):
            self.document.add_problem(path, message)
        return spec

    def _searched_key(self, key: str, data: dict[str, Any]) -> Axis | None:
        """The axis of a key such as `algorithm`, if searched. `data` gets its first option."""
        entry = data.get(key)
        if key == "algorithm" and isinstance(entry, list):
            self.document.add_problem((key,), "to compare algorithms, write {grid: [...]}")
        elif not isinstance(entry, dict) or not entry.keys() & set(axes.LISTS):
            return None
        elif len(entry) > 1:
            self.document.add_problem((key,), "expected only grid or choice")
        else:
            with contextlib.suppress(InvalidEntry):
                axis = AxisReader(self.document, key, None).axis((key,), entry)
                options = [
                    self._option(key, (key, axis.form, index), option)
                    for index, option in enumerate(axis.values)
                ]
                data[key] = options[0]
                return replace(axis, values=list({repr(each): each for each in options}.values()))
        self.faulty.add(key)
        del data[key]
        return None

    def _option(self, key: str, path: KeyPath, option: Any) -> Any:
        if key == "algorithm":
            option = respelt(option, ALGORITHMS)
            if isinstance(option, str) and option in ALGORITHMS:
                return option
            self.document.add_problem(path, not_one_of(str(option), ALGORITHMS))
            raise InvalidEntry
        listed = option if isinstance(option, list) else [option] if option else []
        try:
            return [each.written() for each in TypeAdapter(Wrappers).validate_python(listed)]
        except ValidationError as error:
            for where, message in explain(error):
                self.document.add_problem((*path, *where), message)
            raise InvalidEntry from None

    def _check_score_ranges(self, spec: Spec) -> None:
        if not spec.score_ranges or "env" in self.faulty:
            return
        if len(spec.envs) == 1:
            self.document.add_problem(("score_ranges",), "is for a list of envs")
            return
        for env in [env for env in spec.score_ranges if env not in spec.envs]:
            self.document.add_problem(("score_ranges", env), not_one_of(env, spec.envs))
        if missing := [env for env in spec.envs if env not in spec.score_ranges]:
            self.document.add_problem(("score_ranges",), f"has no range for {', '.join(missing)}")

    def _params(self, entries: dict[str, Any], spec: Spec) -> dict[str, Axis]:
        params = {}
        for name, entry in entries.items():
            path = ("params", name)
            try:
                axis = self._axis_reader(path, name, self._meant_for(entry, spec)).axis(path, entry)
                when = self._conditions((*path, "when"), axis.when, spec) if axis.when else {}
                params[name] = replace(axis, when=when)
            except InvalidEntry:
                self.faulty.add(name)
        try:
            graphlib.TopologicalSorter({n: axis.when for n, axis in params.items()}).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            self.document.add_problem(
                ("params", cycle[0], "when"), f"conditions form a circle: {' -> '.join(cycle)}"
            )
            self.faulty.update(params)
            return {}
        return params

    def _meant_for(self, entry: Any, spec: Spec) -> Spec:
        """A stand-in with the algorithms that an entry's condition names, if it names any."""
        when = entry.get("when") if isinstance(entry, dict) and not self._own_trainer else None
        wanted = when.get("algorithm") if isinstance(when, dict) else None
        names = [name for name in _algorithm_names(wanted) if name in ALGORITHMS]
        return (
            Spec(algorithm=names[0], params={"algorithm": Axis("grid", names)}) if names else spec
        )

    def _axis_reader(self, path: KeyPath, name: str, spec: Spec) -> AxisReader:
        """The reader for one parameter. Raises InvalidEntry where the algorithm lacks it."""
        if self._own_trainer:
            return AxisReader(self.document, name, spec.params_class.declared.get(name))
        owner, _, own_name = name.partition(".")
        if owner in ALGORITHMS and own_name and "algorithm" not in self.faulty:
            if "." not in own_name:
                return self._axis_reader(path, own_name, Spec(algorithm=owner))
            self.document.add_problem(path, f"write {own_name}, with when: {{algorithm: {owner}}}")
            raise InvalidEntry
        kinds = [ALGORITHMS[each] for each in reversed(spec.algorithms)]
        known = {name: each for kind in kinds for name, each in kind.declared.items()}
        known = all_parameters() if "algorithm" in self.faulty else known
        if name in known or name.startswith(PASSED_PREFIXES):
            return AxisReader(self.document, name, known.get(name))
        if name in spec.params_class.missing_parameter_hints:
            message = spec.params_class.missing_parameter_hints[name]
        elif owners := ", ".join(algorithms_with(name)):
            lack = f"{' and '.join(spec.algorithms)} {'have' if kinds[1:] else 'has'}"
            message = f"{lack} no such parameter; it belongs to {owners}"
        elif advice := our_name(name, known, "params"):
            message = f"unknown parameter; {advice}"
        elif name in KEYS:
            message = "is no parameter; it belongs outside params"
        else:
            message = f"unknown parameter; {close_name(name, known) or _ALL_PARAMETERS}"
            message += " (other RLlib settings go under 'rllib:')"
        self.document.add_problem(path, message)
        raise InvalidEntry

    def _conditions(self, path: KeyPath, entries: Any, spec: Spec) -> dict[str, Any]:
        """Validate a `when` or `exclude` entry. Returns {name: [values]} or {name: {min, max}}."""
        if not isinstance(entries, dict) or not entries:
            self.document.add_problem(
                path, f"expected {{parameter: value}}; found {short_repr(entries)}"
            )
            raise InvalidEntry
        conditions: dict[str, Any] = {}
        for written, wanted in entries.items():
            name, where = str(ALIASES.get(written, written)), (*path, written)
            name = column_for(written) if self._own_trainer else name
            if name == "algorithm":
                conditions[name] = self._algorithms(where, wanted)
                continue
            if (owner := name.partition(".")[0]) in ALGORITHMS and not self._own_trainer:
                advice = f"write {{algorithm: {owner}, {name.partition('.')[2]}: ...}}"
                self.document.add_problem(where, advice)
                raise InvalidEntry
            reader = self._axis_reader(where, name, spec)
            if not reader.parameter and name not in (self.document.data.get("params") or ()):
                self.document.add_problem(where, "is not under params")
                raise InvalidEntry
            if isinstance(wanted, dict):
                numeric = all(type(end) in (int, float) for end in wanted.values())
                if not wanted or wanted.keys() - {"min", "max"} or not numeric:
                    self.document.add_problem(
                        where, "expected bounds as {min: number, max: number}"
                    )
                    raise InvalidEntry
                conditions[name] = wanted
                continue
            several = isinstance(wanted, list)
            if several and reader.takes_lists:
                several = all(isinstance(option, list) for option in wanted)
            options = wanted if several else [wanted]
            conditions[name] = reader.values(where, options)
        return conditions

    def _algorithms(self, path: KeyPath, wanted: Any) -> list[str]:
        """One that the sweep lacks is no fault, so that `--set algorithm=...` can narrow it."""
        names = _algorithm_names(wanted)
        if unknown := [name for name in names if name not in ALGORITHMS]:
            self.document.add_problem(path, not_one_of(unknown[0], ALGORITHMS))
            raise InvalidEntry
        return names

    def _exclusions(self, spec: Spec) -> list[dict[str, Any]]:
        exclusions = []
        for index, entry in enumerate(spec.exclude):
            with contextlib.suppress(InvalidEntry):
                exclusions.append(self._conditions(("exclude", index), entry, spec))
        return exclusions

    def _check_budget(self, spec: Spec) -> None:
        if "stop" not in self.faulty and not spec.stop.has_budget:
            self.faulty.add("stop")
            self.document.add_problem(
                ("stop",),
                "needs a hard budget: steps, iterations or seconds (a reward may never be reached)",
            )


def unknown_keys(path: KeyPath, kind: Any, value: Any) -> Iterator[tuple[KeyPath, str]]:
    """Each key within `value` that no section of the type `kind` has, with advice."""
    inner = typing.get_args(kind)
    for option in (kind, *inner, *(each for part in inner for each in typing.get_args(part))):
        if isinstance(option, type) and issubclass(option, Section) and isinstance(value, dict):
            known = option.model_fields
            for key in value:
                if key in known:
                    yield from unknown_keys((*path, key), known[key].annotation, value[key])
                else:
                    hint = our_name(key, (), str(path[0])) or suggestion(key, known)
                    yield (*path, key), f"unknown key; {hint}"


def _preset_fault(preset: str | None, algorithm: str) -> str | None:
    if preset is None or algorithm in PRESETS.get(preset, ()):
        return None
    if preset not in PRESETS:
        return not_one_of(preset, PRESETS)
    return f"{preset} has no settings for {algorithm}, only for {', '.join(PRESETS[preset])}"


def _respelt_entry(key: str, value: Any) -> Any:
    """A spec's entry, with each choice among fixed names spelt as its registry or type has it."""
    match key, value:
        case "algorithm" | "preset", _:
            return respelt(value, ALGORITHMS if key == "algorithm" else PRESETS)
        case "seeds", _:
            with contextlib.suppress(ValueError):
                return from_number_text(value)
        # The registries of engines, search methods and objectives have names in lower case.
        case "engine", str():
            return folded(value)
        case "search", dict():
            if isinstance(method := value.get("method"), str):
                value = value | {"method": folded(method)}
            if isinstance(objective := value.get("objective"), str):
                # A metric's name is the user's own, and keeps its case.
                kind, dot, metric = objective.partition(".")
                value = value | {"objective": folded(kind) + dot + metric}
    return respelt_as(KEYS.get(key, Any), value)


def _algorithm_names(wanted: Any) -> list[str]:
    listed = wanted if isinstance(wanted, list) else [wanted]
    return [respelt(str(each), ALGORITHMS) for each in listed]


def _own_name(name: str) -> str:
    """The name under which a parameter is kept: `ppo.lambda` gives `PPO.lambda_`."""
    owner, dot, rest = name.partition(".")
    if dot and (algorithm := respelt(owner, ALGORITHMS)) in ALGORITHMS:
        return f"{algorithm}.{_own_name(rest)}"
    return ALIASES.get(owner, owner) + dot + rest


def _with_own_name(override: str) -> str:
    key, equals, value = override.partition("=")
    name = key.strip().removeprefix("params.")
    return override if _own_name(name) == name else f"{_own_name(name)}{equals}{value}"
