"""Finds the mappings in a line that a script has printed: JSON objects and Python dicts."""

import ast
import contextlib
import json
import math
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

_LONGEST_DICT, _MOST_BRACES = 2**15, 16
# An integer of any length becomes a float, if only an infinite one.
_JSON = json.JSONDecoder(parse_int=float)
# What NumPy, torch and JAX print around one number.
_WRAPPER = re.compile(r"(?i)tensor|\w*array|b?float\d*|u?int\d*")


class Printed(NamedTuple):
    """A mapping that a script printed, with nested keys joined by dots and numbers as floats."""

    entries: dict[str, Any]
    is_json: bool


def mappings_in(line: str) -> Iterator[Printed]:
    """Yield the JSON objects and Python dicts in a line of text. Nothing in it is evaluated."""
    start = 0
    for _ in range(_MOST_BRACES):
        if (start := line.find("{", start)) < 0:
            return
        found, start = _json_at(line, start) or _dict_at(line, start) or (None, start + 1)
        if found:
            yield found


def _json_at(line: str, start: int) -> tuple[Printed, int] | None:
    with contextlib.suppress(ValueError, RecursionError):
        entries, end = _JSON.raw_decode(line, start)
        return Printed(dict(_flattened(entries)), is_json=True), end
    return None


def _dict_at(line: str, start: int) -> tuple[Printed, int] | None:
    end = min(len(line), start + _LONGEST_DICT)
    for _ in range(_MOST_BRACES):
        if (end := line.rfind("}", start, end)) < 0:
            break
        unreadable = SyntaxError, ValueError, RecursionError, MemoryError
        with contextlib.suppress(*unreadable), warnings.catch_warnings(action="ignore"):
            # An object such as `<AddBackward0>` is no expression.
            text = re.sub(r"<[\w .:]+>", "None", line[start : end + 1])
            if isinstance(tree := ast.parse(text, mode="eval").body, ast.Dict):
                return Printed(dict(_flattened(_value(tree))), is_json=False), end + 1
    return None


def _value(node: ast.expr) -> Any:
    """Convert a parsed expression to a dict, a float or None. Anything else becomes its text."""
    match node:
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {str(k.value): _value(v) for k, v in pairs if isinstance(k, ast.Constant)}
        case ast.Constant(None):
            return None
        case ast.Constant(int() | float() as number):
            return float(number) if abs(number) <= sys.float_info.max else math.inf
        case ast.Name("nan" | "inf" as name):
            return float(name)
        case ast.Attribute(attr="True_" | "False_" as name):
            return float(name == "True_")
        case ast.UnaryOp(ast.USub(), operand) if isinstance(inner := _value(operand), float):
            return -inner
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [first, *_]):
            while isinstance(first, ast.List) and len(first.elts) == 1:
                first = first.elts[0]
            if _WRAPPER.fullmatch(name):
                return _value(first)
    return ast.unparse(node)


def _flattened(entries: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in entries.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, float(value) if isinstance(value, bool) else value
