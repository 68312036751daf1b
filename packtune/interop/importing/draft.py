"""The spec that an importer is building, and helpers for reading another tool's values."""

import contextlib
import io
import re
import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from packtune.analysis.display import printable
from packtune.envs.kinds.emulators import ATARI
from packtune.errors import BadInput, not_one_of, short_repr
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.hyperparameters.values import from_number_text, respelt
from packtune.search_spaces.schema.spec import KEYS

_FIRST_KEYS = ("name", "env", "algorithm", "preset", "engine", "script", "trainer")


class Request(NamedTuple):
    """The arguments of `packtune import`: the file's stem, `--env` and `--algorithm`."""

    stem: str
    env: str | None
    algorithm: str | None


@dataclass
class Draft:
    """A spec under construction. `gaps` has a line on each thing that it could not carry over."""

    spec: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)

    def gap(self, key: str, reason: str) -> None:
        self.gaps.append(printable(f"{key}: {reason}"))

    def left_out(self, key: str, value: Any, reason: str = "it has no counterpart") -> None:
        self.gap(key, f"{short_repr(value, 100)} is left out; {reason}")

    def set_env(self, name: str) -> None:
        self.spec["env"] = self.env_named(name)

    def env_named(self, name: str) -> str:
        """Translate an env's name. An old Atari id becomes ale-py's, with no sticky actions."""
        if game := re.fullmatch(r"(?:ale_py:)?(\w+)(?:NoFrameskip|Deterministic)-v4", name):
            self.spec.setdefault("env_config", {})["repeat_action_probability"] = 0.0
            return f"ALE/{game[1]}-v5"
        return reference_to(name) if re.fullmatch(r"\w+(\.\w+)+", name) else name

    @property
    def is_atari(self) -> bool:
        names = self.spec["env"] if isinstance(self.spec["env"], list) else [self.spec["env"]]
        return all(each.removeprefix("ale_py:").startswith(ATARI) for each in names)

    def data(self) -> dict[str, Any]:
        entries = self.spec | {"params": self.params}
        return {key: entries[key] for key in (*_FIRST_KEYS, *KEYS) if entries.get(key)}

    def text(self, kind: str) -> str:
        lines = [f"Imported from {kind}."] + (["What differs from it:"] if self.gaps else [])
        for gap in self.gaps:
            lines += textwrap.wrap(gap, 98, initial_indent="- ", subsequent_indent="  ")
        body, yaml = io.StringIO(), YAML()
        yaml.width = 10**6
        yaml.indent(sequence=4, offset=2)
        yaml.dump(_styled(self.data(), 0), body)
        return "".join(f"# {line}\n" for line in lines) + body.getvalue()


def _styled(value: Any, depth: int) -> Any:
    """Mark data for ruamel so that each parameter is dumped on one line, as people write a spec."""
    styled: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        styled = CommentedMap({key: _styled(each, depth + 1) for key, each in value.items()})
    elif isinstance(value, list | tuple):
        styled = CommentedSeq(_styled(each, depth + 1) for each in value)
    else:
        return value
    is_short_list = isinstance(styled, CommentedSeq) and len(repr(value)) < 80
    if is_short_list or (depth > 1 and (isinstance(styled, CommentedMap) or depth > 2)):
        styled.fa.set_flow_style()
    return styled


def reference_to(path: str) -> str:
    """Convert `package.module.Class` to `package.module:Class`."""
    return ":".join(path.rsplit(".", 1))


def algorithm_named(name: str) -> str:
    return one_of("packtune has no such algorithm", name, ALGORITHMS)


def one_of(key: str, value: Any, names: Collection[str]) -> str:
    """Match `value` to one of `names`, in any letter case. Raises BadInput about `key`."""
    name = respelt(value, names)
    if not isinstance(name, str) or name not in names:
        raise BadInput(f"{key}: {not_one_of(value, names)}")
    return name


def with_numbers(value: Any, but: Collection[str] = ()) -> Any:
    """Convert the quoted numbers in nested data to numbers, except under the keys in `but`."""
    if isinstance(value, dict):
        return {k: each if k in but else with_numbers(each, but) for k, each in value.items()}
    if isinstance(value, list):
        return [with_numbers(each, but) for each in value]
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?\d{1,18}\s*", value):
        return int(value)
    with contextlib.suppress(ValueError):
        return from_number_text(value)
    return value


def number(key: str, value: Any) -> float:
    """Read the number under `key`, also from text such as YAML 1.1's '1e-5'. Raises BadInput."""
    value = with_numbers(value)
    try:
        if not isinstance(value, bool) and abs(float(value)) < 1e300:
            return value if isinstance(value, int) else float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadInput(f"{key}: expected a number; found {short_repr(value)}")


def mapping(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise BadInput(f"{key}: expected a mapping; found {short_repr(value)}")
    return dict(value or {})
