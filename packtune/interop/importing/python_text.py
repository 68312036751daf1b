"""Reads the Python expressions in an RL Zoo file as data. Nothing is ever evaluated."""

import ast
from typing import Any

from packtune.errors import BadInput, short_repr

_LONGEST = 4000


class Code(str):
    """The source of an expression that is no literal, such as `nn.ReLU`."""


def has_code(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, Code) or any(map(has_code, parts))


def parsed(key: str, value: Any) -> Any:
    """Parse text such as "dict(net_arch=[64, 64])" into data. Other values stay unchanged."""
    if not isinstance(value, str):
        return value
    if len(value) > _LONGEST:
        raise BadInput(f"{key}: it may be at most {_LONGEST:,} characters")
    try:
        return _value(ast.parse(value.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise BadInput(f"{key}: {short_repr(value)} is not a Python expression") from None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
            return {each.arg: _value(each.value) for each in keywords}
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            return {str(_value(k)): _value(v) for k, v in zip(keys, values, strict=True) if k}
        case ast.List(items) | ast.Tuple(items):
            return list(map(_value, items))
        case ast.Constant(bool() | int() | float() | str() | None):
            return node.value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as size)):
            return -size
    return Code(ast.unparse(node))
