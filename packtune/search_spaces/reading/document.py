"""Parses a spec into plain data, and tracks where each key was written for error messages."""

import datetime
import functools
import itertools
import numbers
import os
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, Protocol

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean
from ruamel.yaml.scalarint import ScalarInt

from packtune.errors import BadInput, not_one_of, short_repr
from packtune.hyperparameters.parameter import PASSED_PREFIXES, Refusal
from packtune.hyperparameters.registry import ALGORITHMS, OWN_TRAINERS, trainer_kind_in
from packtune.search_spaces.configs import MODULE_PARAMETERS
from packtune.search_spaces.own_algorithms import prefixes
from packtune.search_spaces.reading.nested_spaces import (
    spaces_in,
    with_spaces_of_rllib_config,
    written_out,
)
from packtune.search_spaces.reading.python_spaces import python_space
from packtune.secret_values import texts_in

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_VALUES = 50_000
_PASSED_SECTIONS = [prefix.removesuffix(".") for prefix in PASSED_PREFIXES]
_OPPONENT = "self_play", "opponent"

KeyPath = tuple[str | int, ...]
"""The place of a value in a spec, such as ("params", "lr", "grid", 0)."""
Remark = tuple[KeyPath, str]
"""An error or a warning, with the place in the spec that it is about."""


class RLlibConfig(Protocol):
    """RLlib's `AlgorithmConfig`, which this package may not import."""

    def build_algo(self) -> Any: ...


SpecSource = str | PurePath | Mapping[str, Any] | RLlibConfig


class InvalidEntry(Exception):
    """Abandons an invalid spec entry, whose problem has already been added to the document."""


@dataclass
class Document:
    """A parsed spec before validation, and the problems found in it so far.

    `origins` maps a key's path to 'file:line'. `folder` is where the spec's code lies. `objects` is
    as in `Spec`.
    """

    name: str
    folder: Path
    data: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)

    @property
    def algorithm_prefixes(self) -> dict[str, str]:
        """The prefix for its entries of `params`, of each algorithm that is a user's class."""
        return prefixes(texts_in(self.data.get("algorithm")))

    def add_problem(self, path: KeyPath, message: str) -> None:
        self.problems.append(self.locate(path, message))

    def add_problems(self, problems: Iterable[Remark]) -> None:
        for path, message in problems:
            self.add_problem(path, message)

    def invalid(self, path: KeyPath, message: str) -> InvalidEntry:
        """Add a problem, and return the exception with which to abandon its entry."""
        self.add_problem(path, message)
        return InvalidEntry()

    def locate(self, path: KeyPath, message: str) -> str:
        """Prefix a message with the file, line and key that it is about.

        Where the spec leaves `path` out, the line is that of its closest parent.
        """
        parents = (path[:length] for length in range(len(path), 0, -1))
        origin = next((self.origins[p] for p in parents if p in self.origins), self.name)
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
        return ": ".join(filter(None, [origin, key.lstrip("."), message]))

    def locate_refusal(self, refusal: Refusal) -> str:
        """Prefix a refusal's reason with the place of the first of its keys that the spec sets."""
        params = self.data.get("params")
        for key in refusal.keys:
            if isinstance(params, dict) and key in params:
                return self.locate(("params", key), refusal.reason)
            if key.split(".")[0] in self.data:
                return self.locate(tuple(key.split(".", 1)), refusal.reason)
        if self.data.get("preset"):
            return self.locate(("preset",), refusal.reason)
        return self.locate(("params", refusal.keys[0]), refusal.reason)

    def raise_problems(self) -> None:
        if self.problems:
            raise BadInput(*self.problems)


def explain(error: ValidationError, path: KeyPath) -> list[Remark]:
    """Turn pydantic's error about the value at `path` into a message for each fault."""
    faults = []
    for fault in error.errors():
        found = short_repr(fault["input"])
        if fault["type"] == "missing":
            message = "is required"
        elif fault["type"] == "literal_error":
            options = re.findall(r"'([^']*)'", fault["ctx"]["expected"])
            message = not_one_of(fault["input"], options)
        elif fault["type"] in ("model_type", "dict_type"):
            message = f"expected a mapping; found {found}"
        else:
            rule = fault["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
            message = f"{rule}; found {found}"
        faults.append(((*path, *fault["loc"]), message))
    return faults


def read_document(source: SpecSource, words: Mapping[str, Any] | None = None) -> Document:
    """Parse a spec from a YAML file or a mapping. Raises BadInput where it cannot be read.

    `words` maps unquoted texts to values, as YAML 1.1 does `yes` and `no`; importers need that.
    """
    if not isinstance(source, str | os.PathLike):
        loaded = source if isinstance(source, Mapping) else {"rllib_config": source}
        document = Document("spec", Path.cwd())
    else:
        path = Path(source).expanduser()
        document = Document(str(source), path.resolve().parent)
        try:
            with path.open("rb") as file:
                loaded = _parse(file.read(MAX_BYTES + 1), document.name)
        except OSError as error:
            raise BadInput(f"{source}: cannot read the spec: {error.strerror}") from None
    if not isinstance(loaded, Mapping):
        found = "nothing" if loaded is None else short_repr(loaded)
        raise BadInput(f"{document.name}: a spec is a mapping of 'key: value' lines; found {found}")
    if type(loaded) is dict:
        loaded = with_spaces_of_rllib_config(loaded)
    takes_modules = trainer_kind_in(loaded).declares_parameters
    copier = _PlainCopier(document, words=words, takes_modules=takes_modules)
    document.data = copier.plain(loaded, ())
    if any(spaces_in(document.data)):
        # Copied again, since the limits must also hold for the spec as it is stored.
        written = written_out(document.data, document.add_problem)
        document.data = _PlainCopier(document).plain(written, ())
    return document


def apply_overrides(
    document: Document, overrides: Iterable[str], top_keys: Iterable[str], forms: Container[str]
) -> None:
    """Apply `--set KEY=VALUE` options. A key outside `top_keys` is taken to be under `params`.

    `forms` are the keys that an entry of `params` may have.
    """
    sections = set(top_keys)
    for override in overrides:
        key, equals, text = override.partition("=")
        parts = key.strip().split(".")
        owners = [*ALGORITHMS, *(each[:-1] for each in document.algorithm_prefixes.values())]
        if not equals or not all(parts):
            document.problems.append(f"--set {short_repr(override)}: expected KEY=VALUE")
            continue
        if parts[0] not in sections:
            parts.insert(0, "params")
        if parts[0] == "params" and not trainer_kind_in(document.data).declares_parameters:
            # Such a trainer's names may have dots of their own.
            end = len(parts) - (len(parts) > 2 and parts[-1] in forms)
            parts[1:end] = [".".join(parts[1:end])] if parts[1:] else []
        elif parts[0] == "params" and "".join(parts[1:2]) in (*_PASSED_SECTIONS, *owners):
            parts[1:3] = [".".join(parts[1:3])]
        path = tuple(parts)
        document.origins = {p: o for p, o in document.origins.items() if p[: len(path)] != path}
        parent = document.data
        for depth, part in enumerate(parts[:-1], start=1):
            if not isinstance(parent.get(part), dict):
                parent[part] = {}
                document.origins[path[:depth]] = "--set"
            parent = parent[part]
        document.origins[path] = "--set"
        value = _parse(text.encode(errors="surrogateescape"), f"--set {key}")
        parent[parts[-1]] = _PlainCopier(document, record_lines=False).plain(value, path)


def _parse(content: bytes, name: str) -> Any:
    if len(content) > MAX_BYTES:
        raise BadInput(f"{name}: a spec may be at most {MAX_BYTES // 1024} KiB")
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.max_depth = MAX_DEPTH + 1
    try:
        return yaml.load(content)
    except MaxDepthExceededError:
        raise BadInput(f"{name}: a spec may nest at most {MAX_DEPTH} levels") from None
    except MarkedYAMLError as error:
        problem = str(error.problem).split(" with value")[0][:200]
        if "'\\t'" in problem:
            problem = "YAML is indented with spaces, and this line has a tab"
        if "'`'" in problem:
            problem += "; if it was copied from Markdown, delete the code fence, its ``` lines"
        if "\N{NO-BREAK SPACE}".encode() in content:
            problem += "; the file holds no-break spaces, which YAML does not take for spaces"
        opened = error.context_mark
        began = f" (in the block or value that starts on line {opened.line + 1})" if opened else ""
        line = error.problem_mark.line + 1
        raise BadInput(f"{name}:{line}: not valid YAML: {problem}{began}") from None
    except (YAMLError, ValueError, TypeError, LookupError) as error:
        reason = str(error).splitlines()[0]
        raise BadInput(f"{name}: not valid YAML in UTF-8: {reason}") from None


class _PlainCopier:
    """Copies loaded YAML or a caller's dict into JSON types, expanding aliases within limits.

    A space of Tune's or Optuna's becomes a `PythonSpace`, for `written_out`. `takes_modules` says
    that `model` and `critic` under `params` are packtune's, and so may be classes.
    """

    def __init__(
        self,
        document: Document,
        record_lines: bool = True,
        words: Mapping[str, Any] | None = None,
        takes_modules: bool = False,
    ) -> None:
        self._document, self._takes_modules = document, takes_modules
        self._words = words or {}
        self._record_lines = record_lines
        self._values_left = MAX_VALUES

    def plain(self, value: Any, path: KeyPath) -> Any:
        self._values_left -= 1 + (len(value) // 100 if isinstance(value, str) else 0)
        if self._values_left < 0:
            rule = f"a spec may hold at most {MAX_VALUES:,} values, with its aliases expanded"
            raise BadInput(self._document.locate(path[:1], rule))
        if len(path) > MAX_DEPTH:
            rule = f"a spec may nest at most {MAX_DEPTH} levels"
            raise BadInput(self._document.locate(path[:1], rule))
        is_config = path == ("rllib_config",) and hasattr(value, "build_algo")
        is_module = self._takes_modules and _names_module(path) and callable(value)
        if is_module and hasattr(value, "state_dict") and not isinstance(value, type):
            self._document.add_problem(path, "give its class, since each run builds its own net")
            value = type(value)
        if is_config or is_module or (callable(value) and _names_code(path)):
            return self._reference_for(value)
        if path and (space := python_space(value)):
            return replace(space, values=[self.plain(each, path) for each in space.values])
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(key): self._child(value, key, (*path, str(key))) for key in value}
        if isinstance(value, list | tuple | range):
            return [self._child(value, index, (*path, index)) for index, _ in enumerate(value)]
        return self._scalar(value, path)

    def _reference_for(self, maker: Any) -> str:
        """Keep a class or function in `objects`, and return a `module:name` for it."""
        inner = maker
        while isinstance(inner, functools.partial):
            inner = inner.func
        named = inner if hasattr(inner, "__qualname__") else type(inner)
        name = f"{named.__module__}:{named.__qualname__}" + ("" if maker is named else "<bound>")
        names = itertools.chain([name], (f"{name}<{n}>" for n in itertools.count(2)))
        return next(n for n in names if self._document.objects.setdefault(n, maker) is maker)

    def _child(self, parent: Any, key: Any, path: KeyPath) -> Any:
        if self._record_lines and isinstance(parent, CommentedMap | CommentedSeq):
            position = (parent.lc.data or {}).get(key)
            if position:
                self._document.origins[path] = f"{self._document.name}:{position[0] + 1}"
        if isinstance(parent, Mapping) and not isinstance(key, str):
            self._document.add_problem(
                path,
                "a key must be text, so quote it (in a number, group digits as 200_000, "
                "and write decimals with a point)",
            )
        return self.plain(parent[key], path)

    def _scalar(self, value: Any, path: KeyPath) -> Any:
        if value is None:
            return None
        if isinstance(value, bool | ScalarBoolean):
            return bool(value)
        if type(value) is ScalarInt and (value._width or 0) > 1:  # type: ignore[attr-defined]
            self._document.add_problem(
                path, "a number starts with 0; write 1,000 as 1_000 and 0,01 as 0.01"
            )
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Real):
            return float(value)
        if isinstance(value, str) and value in self._words and not getattr(value, "style", None):
            return self._words[value]
        if isinstance(value, str | PurePath | datetime.date):
            return str(value)
        wanted = "a number, text, a list or a mapping"
        if _names_code(path) and path[0] not in (*OWN_TRAINERS, "algorithm", "self_play"):
            wanted = "a name, a class or a function, since each run builds envs of its own"
        self._document.add_problem(path, f"expected {wanted}; found a {type(value).__name__}")
        return None


def _names_module(path: KeyPath) -> bool:
    """Whether this key is within an entry of `params` such as `model` or `DQN.model`."""
    names = [str(part).rpartition(".")[2] for part in path[1:2] if path[0] == "params"]
    return any(map(MODULE_PARAMETERS.__contains__, names)) and "_config." not in str(path[1])


def _names_code(path: KeyPath) -> bool:
    """Whether a class or function may stand at this key: as an env, a wrapper or what plays."""
    if path in (("trainer",), ("rllib_config",), _OPPONENT) or path[:1] == ("algorithm",):
        return True
    if path[:2] in (("wrappers", "grid"), ("wrappers", "choice")):
        path = path[:1] + path[3:]
    if path[:1] == ("env",):
        return all(isinstance(part, int) for part in path[1:])
    return path[:1] == ("wrappers",) and path[2:] in ((), ("use",))
