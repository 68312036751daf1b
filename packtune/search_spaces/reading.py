"""Document -> spec. A faulty part is reported and left out, so one pass finds every fault."""

import contextlib
import graphlib
import re
import typing
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from packtune.errors import brief, nearest
from packtune.search_spaces import axes
from packtune.search_spaces.axes import Axis, Refused
from packtune.search_spaces.document import (
    KeyPath,
    SpecSource,
    apply_overrides,
    read_document,
)
from packtune.search_spaces.parameters import (
    ALIASES,
    ENV_PREFIX,
    PARAMETERS,
    RLLIB_PREFIX,
    defaults,
)
from packtune.search_spaces.spec import KEYS, Search, Section, Spec
from packtune.search_spaces.values import explain


def load_spec(source: SpecSource, overrides: Iterable[str] = ()) -> Spec:
    reader = SpecReader(source, overrides)
    reader.document.raise_problems()
    return reader.spec


class SpecReader:
    """`spec` holds the sound parts, `document` the complaints, `faulty` the names left out."""

    def __init__(self, source: SpecSource, overrides: Iterable[str] = ()) -> None:
        self.document = read_document(source)
        self.faulty: set[str] = set()
        self._rename_aliases()
        apply_overrides(self.document, [self._routed(_unaliased(o)) for o in overrides], KEYS)
        self.spec = self._read()

    def _rename_aliases(self) -> None:
        params, origins = self.document.data.get("params"), self.document.origins
        if not isinstance(params, dict):
            return
        for alias in [alias for alias in ALIASES if alias in params]:
            name = ALIASES[alias]
            if name in params:
                self.document.complain(("params", alias), f"is another name for {name}; give one")
            params[name] = params.pop(alias)
            for path in [path for path in origins if path[:2] == ("params", alias)]:
                origins["params", name, *path[2:]] = origins[path]

    def _routed(self, override: str) -> str:
        """`env_config.x` and `rllib.x` go under params where they stand there, or are searched."""
        key, _, value = (part.strip() for part in override.partition("="))
        params = self.document.data.get("params")
        is_form = re.match(rf"\{{\s*({'|'.join(axes.FORMS)})\s*:", value)
        is_parameter = is_form or (isinstance(params, dict) and key in params)
        passed = key.startswith((ENV_PREFIX, RLLIB_PREFIX))
        return f"params.{override.strip()}" if passed and is_parameter else override

    def _read(self) -> Spec:
        data = {key: value for key, value in self.document.data.items() if value is not None}
        values: dict[str, Any] = {"folder": self.document.folder}
        if self.document.name != "spec":
            values["name"] = Path(self.document.name).stem
        for key in self.document.data.keys() - KEYS.keys():
            hint = "it belongs under params" if key in PARAMETERS else nearest(key, KEYS)
            self.document.complain((key,), f"unknown key; {hint}")
        for key in [key for key in KEYS if key in data]:
            kind: Any = dict[str, Any] if key == "params" else KEYS[key]
            self._refuse_unknown_keys((key,), kind, data[key])
            try:
                values[key] = TypeAdapter(kind).validate_python(data[key])
            except ValidationError as error:
                self.faulty.add(key)
                for where, message in explain(error):
                    self.document.complain((key, *where), message)
        if "env" not in data:
            self.document.complain(("env",), "is required, as in 'env: CartPole-v1'")
        spec = Spec(**values)
        spec = replace(spec, params=self._params(values.get("params", {}), spec))
        spec = replace(spec, exclude=self._exclusions(spec))
        self._check_budget(spec)
        self._check_search(spec)
        return spec

    def _refuse_unknown_keys(self, path: KeyPath, kind: Any, value: Any) -> None:
        for option in (kind, *typing.get_args(kind)):
            if isinstance(option, type) and issubclass(option, Section) and isinstance(value, dict):
                known = option.model_fields
                for key in value:
                    if key in known:
                        self._refuse_unknown_keys((*path, key), known[key].annotation, value[key])
                    else:
                        self.document.complain((*path, key), f"unknown key; {nearest(key, known)}")

    def _params(self, entries: dict[str, Any], spec: Spec) -> dict[str, Axis]:
        params = {}
        for name, entry in entries.items():
            path = ("params", name)
            try:
                self._check_name(path, name, spec)
                axis = axes.read_axis(self.document, path, name, entry)
                when = self._conditions((*path, "when"), axis.when, spec) if axis.when else {}
                params[name] = replace(axis, when=when)
            except Refused:
                self.faulty.add(name)
        try:
            graphlib.TopologicalSorter({n: axis.when for n, axis in params.items()}).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            self.document.complain(
                ("params", cycle[0], "when"), f"conditions form a circle: {' -> '.join(cycle)}"
            )
            self.faulty.update(params)
            return {}
        return params

    def _check_name(self, path: KeyPath, name: str, spec: Spec) -> None:
        known = PARAMETERS if "algorithm" in self.faulty else defaults(spec.algorithm)
        if name in known or name.startswith((ENV_PREFIX, RLLIB_PREFIX)):
            return
        if name not in PARAMETERS:
            message = f"unknown parameter; {nearest(name, known)}"
            message += " (other RLlib settings go under 'rllib:')"
        elif (name, spec.algorithm) == ("lr", "SAC"):
            message = "SAC has no single rate; set actor_lr, critic_lr and alpha_lr"
        else:
            owners = ", ".join(PARAMETERS[name].defaults)
            message = f"{spec.algorithm} has no such parameter; it belongs to {owners}"
        self.document.complain(path, message)
        raise Refused

    def _conditions(self, path: KeyPath, entries: Any, spec: Spec) -> dict[str, Any]:
        """Conditions as {name: [values]} or {name: {min, max}}."""
        if not isinstance(entries, dict) or not entries:
            self.document.complain(path, f"expected {{parameter: value}}; found {brief(entries)}")
            raise Refused
        conditions: dict[str, Any] = {}
        for written, wanted in entries.items():
            name, where = str(ALIASES.get(written, written)), (*path, written)
            self._check_name(where, name, spec)
            if name not in PARAMETERS and name not in self.document.data.get("params", ()):
                self.document.complain(where, "is not under params")
                raise Refused
            if isinstance(wanted, dict):
                numeric = all(type(end) in (int, float) for end in wanted.values())
                if not wanted or wanted.keys() - {"min", "max"} or not numeric:
                    self.document.complain(where, "a bound is {min: number, max: number}")
                    raise Refused
                conditions[name] = wanted
                continue
            several = isinstance(wanted, list)
            if several and axes.takes_lists(name):
                several = all(isinstance(option, list) for option in wanted)
            options = wanted if several else [wanted]
            conditions[name] = axes.checked_each(self.document, where, name, options)
        return conditions

    def _exclusions(self, spec: Spec) -> list[dict[str, Any]]:
        exclusions = []
        for index, entry in enumerate(spec.exclude):
            with contextlib.suppress(Refused):
                exclusions.append(self._conditions(("exclude", index), entry, spec))
        return exclusions

    def _check_budget(self, spec: Spec) -> None:
        stop = spec.stop
        if "stop" not in self.faulty and not (stop.steps or stop.iterations or stop.seconds):
            self.faulty.add("stop")
            self.document.complain(
                ("stop",), "needs a hard budget: steps, iterations or seconds (a reward is not one)"
            )

    def _check_search(self, spec: Spec) -> None:
        if "search" in self.faulty:
            return
        method, sampled = spec.search.method, [n for n, a in spec.params.items() if a.sampled]
        for key in ("sampler", "batch", "overlap", "halving"):
            if method != "optuna" and getattr(spec.search, key) != getattr(Search(), key):
                self.document.complain(("search", key), "needs 'method: optuna'")
        if spec.search.halving and spec.search.sampler == "gp":
            self.document.complain(("search", "sampler"), "gp learns nothing from pruned configs")
        if method == "optuna" and not sampled and not self.faulty:
            self.document.complain(("search", "method"), "optuna needs a sampled parameter")
        if not self.faulty & {"stop", "checks"}:
            if spec.search.halving and not spec.stop.steps:
                self.document.complain(("search", "halving"), "needs stop.steps to place its rungs")
            if spec.objective == "auc" and spec.stop.reward is not None and not spec.stop.steps:
                self.document.complain(
                    ("search", "objective"), "needs stop.steps, to which a stopped run is held"
                )
            if spec.objective == "steps_to_target" and spec.target is None:
                self.document.complain(
                    ("search", "objective"), "needs stop.reward or checks.reward"
                )
        if method == "grid":
            for name in sampled:
                self.document.complain(
                    ("params", name),
                    f"{spec.params[name].form} is sampled, and a grid search samples nothing; "
                    "add 'search: {method: random, samples: N}' or use grid",
                )
            if spec.search.samples:
                self.document.complain(("search", "samples"), "a grid search takes no samples")
        elif not spec.search.samples:
            self.document.complain(("search", "samples"), f"is required by method {method}")


def _unaliased(override: str) -> str:
    key, equals, value = override.partition("=")
    name, dot, rest = key.strip().removeprefix("params.").partition(".")
    return f"{ALIASES[name]}{dot}{rest}{equals}{value}" if name in ALIASES else override
