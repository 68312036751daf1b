"""Validates a spec's `params` and `exclude` against the parameters that its algorithms declare."""

import contextlib
import graphlib
from dataclasses import dataclass, replace
from typing import Any

from packtune.errors import close_name, not_one_of, short_repr
from packtune.hyperparameters.groups.agents import AGENTS
from packtune.hyperparameters.parameter import (
    MODEL_PREFIX,
    PASSED_PREFIXES,
    SCHEDULE_PREFIX,
    SELF_PLAY_PREFIX,
)
from packtune.hyperparameters.registry import ALGORITHMS, algorithms_with, all_parameters
from packtune.hyperparameters.values import respelt
from packtune.search_spaces.own_algorithms import OwnAlgorithm
from packtune.search_spaces.reading.agents import self_play_reader
from packtune.search_spaces.reading.axis_reader import AxisReader
from packtune.search_spaces.reading.document import Document, InvalidEntry, KeyPath
from packtune.search_spaces.reading.other_tools import ALIASES, our_name
from packtune.search_spaces.reading.schedules import (
    as_entry,
    check_scheduled_name,
    schedule_reader,
)
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.spec import KEYS, Spec

_ALL_PARAMETERS = "docs/reference/parameters.md lists them all"


@dataclass(frozen=True)
class ParamsReader:
    """Reads `params` and `exclude` for algorithms that declare their parameters.

    An invalid entry is reported to `document`, added to `faulty` and left out.
    """

    document: Document
    faulty: set[str]

    def read(self, entries: dict[str, Any], spec: Spec) -> Spec:
        """Return `spec` with an axis for each of `entries`, and with its `exclude` validated."""
        spec = replace(spec, params=spec.params | self._params(entries, spec))
        return replace(spec, exclude=self._exclusions(spec))

    def _params(self, entries: dict[str, Any], spec: Spec) -> dict[str, Axis]:
        params = {}
        for name, entry in entries.items():
            path, entry = ("params", name), self._as_entry(name, entry)
            try:
                axis = self._axis_reader(path, name, self._narrowed_spec(entry, spec)).axis(
                    path, entry
                )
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

    def _as_entry(self, name: str, written: Any) -> Any:
        is_grouping = name.rpartition(".")[2] == AGENTS and not name.startswith(PASSED_PREFIXES)
        return as_entry(written) if is_grouping or name.startswith(SCHEDULE_PREFIX) else written

    def _narrowed_spec(self, entry: Any, spec: Spec) -> Spec:
        """The spec to check an entry against: narrowed to the algorithms that its `when` names."""
        when = entry.get("when") if isinstance(entry, dict) else None
        wanted = when.get("algorithm") if isinstance(when, dict) else None
        names = [name for name in _algorithm_names(wanted, spec) if name in _owners(spec).values()]
        return _with_algorithms(spec, names) if names else spec

    def _axis_reader(self, path: KeyPath, name: str, spec: Spec) -> AxisReader:
        """The reader for one parameter. Raises InvalidEntry where the algorithm lacks it."""
        owner, _, own_name = name.partition(".")
        if owner in _owners(spec) and own_name and "algorithm" not in self.faulty:
            if "." not in own_name:
                narrowed = _with_algorithms(spec, [_owners(spec)[owner]])
                return self._axis_reader(path, own_name, narrowed)
            raise self.document.invalid(
                path, f"write {own_name}, with when: {{algorithm: {owner}}}"
            )
        if name.startswith(SCHEDULE_PREFIX):
            if "algorithm" not in self.faulty:
                check_scheduled_name(self.document, path, own_name, spec)
            return schedule_reader(self.document, name, spec.stop.steps)
        if name.startswith(SELF_PLAY_PREFIX):
            return self_play_reader(self.document, path, name)
        kinds = [spec.class_of(each) for each in reversed(spec.algorithms)]
        known = {name: each for kind in kinds for name, each in kind.declared.items()}
        known = all_parameters() if "algorithm" in self.faulty else known
        if name in known or name.startswith(PASSED_PREFIXES):
            return AxisReader(self.document, name, known.get(name))
        if "algorithm" in self.faulty and self.document.algorithm_prefixes:
            raise InvalidEntry  # It may well be a parameter of the class that did not load.
        if plain := next((k for k in spec.own_algorithms.values() if _is_plain(k, name)), None):
            message = f"{plain.algorithm} does not declare it: write {name} = packtune.number(...)"
        elif name in spec.params_class.missing_parameter_hints:
            message = spec.params_class.missing_parameter_hints[name]
        elif f"{name}." == MODEL_PREFIX:
            message = f"give each keyword an entry of its own, as in {MODEL_PREFIX}width: 64"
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
        raise self.document.invalid(path, message)

    def _conditions(self, path: KeyPath, entries: Any, spec: Spec) -> dict[str, Any]:
        """Validate a `when` or `exclude` entry. Returns {name: [values]} or {name: {min, max}}."""
        if not isinstance(entries, dict) or not entries:
            raise self.document.invalid(
                path, f"expected {{parameter: value}}; found {short_repr(entries)}"
            )
        conditions: dict[str, Any] = {}
        for written, wanted in entries.items():
            at = (*path, written)
            name = self._name_in_condition(at, written, spec)
            if name == "algorithm":
                conditions[name] = self._algorithms(at, wanted, spec)
                continue
            reader = self._axis_reader(at, name, spec)
            if not reader.parameter and name not in (self.document.data.get("params") or ()):
                raise self.document.invalid(at, "is not under params")
            if isinstance(wanted, dict):
                numeric = all(type(end) in (int, float) for end in wanted.values())
                if not wanted or wanted.keys() - {"min", "max"} or not numeric:
                    raise self.document.invalid(at, "expected bounds as {min: number, max: number}")
                conditions[name] = wanted
                continue
            several = isinstance(wanted, list)
            if several and reader.takes_lists:
                several = all(isinstance(option, list) for option in wanted)
            options = wanted if several else [wanted]
            conditions[name] = reader.values(at, options)
        return conditions

    def _name_in_condition(self, path: KeyPath, written: str, spec: Spec) -> str:
        owner, _, rest = written.partition(".")
        if owner in _owners(spec):
            raise self.document.invalid(path, f"write {{algorithm: {owner}, {rest}: ...}}")
        return ALIASES.get(written, written)

    def _algorithms(self, path: KeyPath, wanted: Any, spec: Spec) -> list[str]:
        """Validate a condition on `algorithm`, which may name one that the sweep lacks."""
        names, known = _algorithm_names(wanted, spec), _owners(spec).values()
        if unknown := [name for name in names if name not in known]:
            raise self.document.invalid(path, not_one_of(unknown[0], known))
        return names

    def _exclusions(self, spec: Spec) -> list[dict[str, Any]]:
        exclusions = []
        for index, entry in enumerate(spec.exclude):
            with contextlib.suppress(InvalidEntry):
                exclusions.append(self._conditions(("exclude", index), entry, spec))
        return exclusions


def _owners(spec: Spec) -> dict[str, str]:
    """Each algorithm that a spec's entries may name, by its short name, such as DQN or MyPPO."""
    return {spec.prefix_of(each)[:-1]: each for each in (*ALGORITHMS, *spec.own_algorithms)}


def _algorithm_names(wanted: Any, spec: Spec) -> list[str]:
    listed, owners = wanted if isinstance(wanted, list) else [wanted], _owners(spec)
    return [owners.get(name, name) for name in (respelt(str(each), owners) for each in listed)]


def _with_algorithms(spec: Spec, names: list[str]) -> Spec:
    return replace(spec, algorithm=names[0], params={"algorithm": Axis("grid", names)})


def _is_plain(kind: type[OwnAlgorithm], name: str) -> bool:
    """Whether a user's class holds a number of this name as an ordinary attribute."""
    is_inherited = hasattr(ALGORITHMS[kind.declaration.base], name)
    return not is_inherited and isinstance(getattr(kind, name, None), int | float)
