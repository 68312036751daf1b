"""Validates a parsed document and builds the `Spec`.

An invalid part is reported and left out, so that one pass finds every problem.
"""

import contextlib
import os
import re
import shlex
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from packtune.errors import BadInput, not_one_of, suggestion
from packtune.hyperparameters.parameter import MODEL_PREFIX, PASSED_PREFIXES, SCHEDULE_PREFIX
from packtune.hyperparameters.presets import PRESETS
from packtune.hyperparameters.registry import ALGORITHMS, all_parameters, own_trainer_keys
from packtune.hyperparameters.values import folded, from_number_text, respelt, respelt_as
from packtune.search_spaces.reading.agents import searched_settings
from packtune.search_spaces.reading.algorithms import AlgorithmReader
from packtune.search_spaces.reading.axis_reader import AxisReader
from packtune.search_spaces.reading.document import (
    InvalidEntry,
    KeyPath,
    Remark,
    SpecSource,
    apply_overrides,
    explain,
    read_document,
)
from packtune.search_spaces.reading.other_tools import ALIASES, kind_of_file, our_name
from packtune.search_spaces.reading.own_trainers import (
    OwnParamsReader,
    column_for,
    name_by_columns,
    own_trainer_faults,
    without_idle_keys,
)
from packtune.search_spaces.reading.params_reader import ParamsReader
from packtune.search_spaces.reading.schedules import read_schedules
from packtune.search_spaces.schema import axes
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.sections import AUTO, Section
from packtune.search_spaces.schema.spec import KEYS, SEARCHABLE_KEYS, Spec
from packtune.search_spaces.schema.wrappers import Wrappers

_SEEDS_OF_A_LEADER = 5


def load_spec(
    source: SpecSource, overrides: Iterable[str] = (), declarations: Mapping[str, Any] | None = None
) -> Spec:
    """Read and validate a spec, with any `--set` overrides. Raises BadInput with all problems."""
    reader = SpecReader(source, overrides, declarations=declarations)
    reader.document.raise_problems()
    return reader.spec


class SpecReader:
    """Reads a spec and collects its problems, so that a caller can add more before raising them.

    `spec` holds the valid parts, `document` the problems, and `faulty` the names that were left
    out.

    Reading runs the file of an algorithm of the user's, unless a folder's `declarations` are given.
    `folder` and `objects` are for a stored spec, and say where its code is.
    """

    def __init__(
        self,
        source: SpecSource,
        overrides: Iterable[str] = (),
        *,
        folder: Path | None = None,
        objects: Mapping[str, Any] | None = None,
        declarations: Mapping[str, Any] | None = None,
    ) -> None:
        self.document = read_document(source)
        self.document.folder = folder or self.document.folder
        self.document.objects |= objects or {}
        self._algorithms = AlgorithmReader(self.document, declarations)
        if isinstance(source, str | os.PathLike) and (kind := kind_of_file(self.document.data)):
            command = shlex.join(["packtune", "import", str(source)])
            raise BadInput(f"{source} is {kind}, not a spec. To turn it into one: {command}")
        self.faulty: set[str] = set()
        if own_trainer_keys(self.document.data):
            overrides = [re.sub(r"^\s*(?=env_config\.)", "params.", each) for each in overrides]
        else:
            self._rename_aliases()
            self._spread_model_config()
            overrides = [self._with_params_prefix(_with_canonical_name(o)) for o in overrides]
        apply_overrides(self.document, overrides, KEYS, (*axes.FORMS, "when"))
        own_keys = own_trainer_keys(self.document.data)
        self.spec = self._read_own_trainer(own_keys[0]) if own_keys else self._read_algorithms()
        self._check_score_ranges(self.spec)
        self.spec = self._with_search_defaults(self.spec)

    def _rename_aliases(self) -> None:
        params, origins = self.document.data.get("params"), self.document.origins
        if not isinstance(params, dict):
            return
        for alias in [alias for alias in params if _canonical_name(alias) != alias]:
            name = _canonical_name(alias)
            if name in params:
                self.document.add_problem(
                    ("params", alias), f"is another name for {name}; give only one of them"
                )
            params[name] = params.pop(alias)
            for path in [path for path in origins if path[:2] == ("params", alias)]:
                origins["params", name, *path[2:]] = origins[path]

    def _spread_model_config(self) -> None:
        """Turn `model_config: {width: 64}` under `params` into `model_config.width: 64`."""
        params, origins = self.document.data.get("params"), self.document.origins
        section = MODEL_PREFIX.removesuffix(".")
        if not isinstance(params, dict) or not isinstance(params.get(section), dict):
            return
        if params[section].keys() & set(axes.LISTS):
            return
        for keyword, entry in params.pop(section).items():
            if (name := MODEL_PREFIX + keyword) in params:
                self.document.add_problem(("params", name), "is given twice")
            params[name] = entry
            for path in [path for path in origins if path[:3] == ("params", section, keyword)]:
                origins["params", name, *path[3:]] = origins[path]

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

    def _read_algorithms(self) -> Spec:
        data, problems = self._entries(), self.document.problems
        searched = {key: self._searched_key(key, data) for key in SEARCHABLE_KEYS}
        for key in searched_settings(data.get("self_play")):
            data["self_play"] = {k: each for k, each in data["self_play"].items() if k != key}
            advice = f"to search it, put self_play.{key} under params"
            self.document.add_problem(("self_play", key), advice)
        values = self._typed(data)
        if "env" not in data and not any(": env: " in each for each in problems):
            self.document.add_problem(("env",), "is required, as in 'env: CartPole-v1'")
        try:
            self._algorithms.read(("algorithm",), values.get("algorithm", Spec.algorithm))
        except InvalidEntry:
            self.faulty.add("algorithm")
            del values["algorithm"]
        entries, values["own_algorithms"] = values.pop("params", {}), self._algorithms.own
        spec = Spec(**values, params={key: axis for key, axis in searched.items() if axis})
        is_known = "algorithm" not in self.faulty
        spec = replace(spec, schedules=read_schedules(self.document, spec) if is_known else {})
        bases = map(spec.base_of, spec.algorithms)
        if faults := list(filter(None, (_preset_fault(spec.preset, each) for each in bases))):
            self.document.add_problem(("preset",), faults[0])
            spec = replace(spec, preset=None)
        spec = ParamsReader(self.document, self.faulty).read(entries, spec)
        if "stop" not in self.faulty and not spec.stop.has_budget:
            self.faulty.add("stop")
            self.document.add_problem(
                ("stop",),
                "needs a hard budget: steps, iterations or seconds (a reward may never be reached)",
            )
        return spec

    def _read_own_trainer(self, key: str) -> Spec:
        name_by_columns(self.document)
        values = self._typed(without_idle_keys(self._entries(), self.document))
        entries = values.pop("params", {})
        reader = OwnParamsReader(self.document, self.faulty)
        spec = reader.read(entries, Spec(**values, algorithm=key))
        self.document.add_problems(own_trainer_faults(spec))
        return spec

    def _entries(self) -> dict[str, Any]:
        """The top-level keys that are set, with their spelling corrected. Reports unknown ones."""
        data = self.document.data
        for key in [key for key in data if key not in KEYS]:
            is_parameter = key in all_parameters() or f"{key}.".startswith(MODEL_PREFIX)
            hint = "it belongs under params" if is_parameter else None
            hint = hint or our_name(key, all_parameters(), "") or suggestion(key, KEYS)
            self.document.add_problem((key,), f"unknown key; {hint}")
        return {key: _respelt_entry(key, each) for key, each in data.items() if each is not None}

    def _typed(self, data: dict[str, Any]) -> dict[str, Any]:
        """Validate each key against its type. Returns keywords for `Spec`, with `params` unread."""
        values: dict[str, Any] = {"folder": self.document.folder, "objects": self.document.objects}
        if self.document.name != "spec":
            values["name"] = Path(self.document.name).stem
        for key in [key for key in KEYS if key in data]:
            kind: Any = dict[str, Any] if key == "params" else KEYS[key]
            # The keys of `search` depend on its method, which checks them later.
            if key != "search":
                self.document.add_problems(unknown_keys((key,), kind, data[key]))
            try:
                values[key] = TypeAdapter(kind).validate_python(data[key])
            except ValidationError as error:
                self.faulty.add(key)
                self.document.add_problems(explain(error, (key,)))
        return values

    def _searched_key(self, key: str, data: dict[str, Any]) -> Axis | None:
        """Read a searched `algorithm` or `wrappers` as an axis. `data` gets its first option."""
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
            return self._algorithms.read(path, option)
        listed = option if isinstance(option, list) else [option] if option else []
        try:
            return [each.written() for each in TypeAdapter(Wrappers).validate_python(listed)]
        except ValidationError as error:
            self.document.add_problems(explain(error, path))
            raise InvalidEntry from None

    def _with_search_defaults(self, spec: Spec) -> Spec:
        """Fill in the method of a spec that samples, and what follows from its `search`."""
        search, named = spec.search, column_for if own_trainer_keys(self.document.data) else None
        guesses = [
            {(named or _canonical_name)(name): value for name, value in each.items()}
            for each in search.try_first
        ]
        changes: dict[str, Any] = {"try_first": guesses}
        is_sampled = search.space or any(axis.sampled for axis in spec.params.values())
        if "method" not in search.model_fields_set and "search" not in self.faulty:
            # An entry that did not validate may be the sampled one.
            changes["method"] = AUTO if is_sampled or (self.faulty and search.samples) else "grid"
        spec = replace(spec, search=search.model_copy(update=changes))
        if spec.search.pools_results and self.document.data.get("seeds") is None:
            spec = replace(spec, seeds=list(range(1, _SEEDS_OF_A_LEADER + 1)))
        bases = set(map(spec.base_of, spec.algorithms))
        if search.space and not spec.preset and bases <= PRESETS["fast"].keys():
            spec = replace(spec, preset="fast")
        return spec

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


def unknown_keys(path: KeyPath, kind: Any, value: Any) -> Iterator[Remark]:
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
    """Correct the letter case of the fixed names in a top-level entry, as `ppo` to `PPO`."""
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
            if "objective" in value:
                value = value | {"objective": _respelt_objective(value["objective"])}
    return respelt_as(KEYS.get(key, Any), value)


def _respelt_objective(objective: Any) -> Any:
    if isinstance(objective, list):
        return list(map(_respelt_objective, objective))
    if not isinstance(objective, str):
        return objective
    # A metric's name is the user's own, and keeps its case.
    kind, dot, metric = objective.partition(".")
    return folded(kind) + dot + metric


def _canonical_name(name: str) -> str:
    """The name under which a parameter is kept: `ppo.lambda` gives `PPO.lambda_`."""
    owner, dot, rest = name.partition(".")
    if dot and (algorithm := respelt(owner, ALGORITHMS)) in ALGORITHMS:
        return f"{algorithm}.{_canonical_name(rest)}"
    if owner + dot == SCHEDULE_PREFIX:
        return SCHEDULE_PREFIX + ALIASES.get(rest, rest)
    return ALIASES.get(owner, owner) + dot + rest


def _with_canonical_name(override: str) -> str:
    key, equals, value = override.partition("=")
    name = key.strip().removeprefix("params.")
    return override if _canonical_name(name) == name else f"{_canonical_name(name)}{equals}{value}"
