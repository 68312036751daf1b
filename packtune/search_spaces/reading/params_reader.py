"""Validates a spec's `params` and `exclude` against the parameters that its algorithms declare."""

import contextlib
import graphlib
from dataclasses import dataclass, replace
from typing import Any

from packtune.errors import close_name, not_one_of, short_repr
from packtune.hyperparameters.parameter import MODEL_PREFIX, PASSED_PREFIXES
from packtune.hyperparameters.registry import ALGORITHMS, algorithms_with, all_parameters
from packtune.hyperparameters.values import respelt
from packtune.search_spaces.reading.axis_reader import AxisReader
from packtune.search_spaces.reading.document import Document, InvalidEntry, KeyPath
from packtune.search_spaces.reading.other_tools import ALIASES, our_name
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.spec import KEYS, Spec

_ALL_PARAMETERS = "docs/reference/parameters.md lists them all"


@dataclass(frozen=True)
class ParamsReader:
    """Reads `params` and `exclude` for the built-in algorithms.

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
            path = ("params", name)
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

    def _narrowed_spec(self, entry: Any, spec: Spec) -> Spec:
        """The spec to check an entry against: narrowed to the algorithms that its `when` names."""
        when = entry.get("when") if isinstance(entry, dict) else None
        wanted = when.get("algorithm") if isinstance(when, dict) else None
        names = [name for name in _algorithm_names(wanted) if name in ALGORITHMS]
        return (
            Spec(algorithm=names[0], params={"algorithm": Axis("grid", names)}) if names else spec
        )

    def _axis_reader(self, path: KeyPath, name: str, spec: Spec) -> AxisReader:
        """The reader for one parameter. Raises InvalidEntry where the algorithm lacks it."""
        owner, _, own_name = name.partition(".")
        if owner in ALGORITHMS and own_name and "algorithm" not in self.faulty:
            if "." not in own_name:
                return self._axis_reader(path, own_name, Spec(algorithm=owner))
            raise self.document.invalid(
                path, f"write {own_name}, with when: {{algorithm: {owner}}}"
            )
        kinds = [ALGORITHMS[each] for each in reversed(spec.algorithms)]
        known = {name: each for kind in kinds for name, each in kind.declared.items()}
        known = all_parameters() if "algorithm" in self.faulty else known
        if name in known or name.startswith(PASSED_PREFIXES):
            return AxisReader(self.document, name, known.get(name))
        if name in spec.params_class.missing_parameter_hints:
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
            name = self._name_in_condition(at, written)
            if name == "algorithm":
                conditions[name] = self._algorithms(at, wanted)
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

    def _name_in_condition(self, path: KeyPath, written: str) -> str:
        owner, _, rest = written.partition(".")
        if owner in ALGORITHMS:
            raise self.document.invalid(path, f"write {{algorithm: {owner}, {rest}: ...}}")
        return ALIASES.get(written, written)

    def _algorithms(self, path: KeyPath, wanted: Any) -> list[str]:
        """Validate a condition on `algorithm`, which may name one that the sweep lacks."""
        names = _algorithm_names(wanted)
        if unknown := [name for name in names if name not in ALGORITHMS]:
            raise self.document.invalid(path, not_one_of(unknown[0], ALGORITHMS))
        return names

    def _exclusions(self, spec: Spec) -> list[dict[str, Any]]:
        exclusions = []
        for index, entry in enumerate(spec.exclude):
            with contextlib.suppress(InvalidEntry):
                exclusions.append(self._conditions(("exclude", index), entry, spec))
        return exclusions


def _algorithm_names(wanted: Any) -> list[str]:
    listed = wanted if isinstance(wanted, list) else [wanted]
    return [respelt(str(each), ALGORITHMS) for each in listed]
