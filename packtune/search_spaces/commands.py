"""A script's command: its arguments, and the placeholders in them that a run fills."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from packtune.errors import short_repr

RUN_VALUES = ("seed", "steps", "env", "device", "folder", "spec_folder", "params", "params_file")
"""The placeholders that every run has, beside its parameters."""
ALL_PARAMETERS = ("params", "params_file")
_MAX_ARGUMENTS = 1000
_NAME = r"[A-Za-z_][\w./-]*"
_PLACEHOLDER = re.compile(rf"\{{\{{({_NAME}\??)\}}\}}|\{{({_NAME})(\??)\}}")
_SHELL_ONLY = re.compile(r"\|\|?|&&?|;|<|\d?>[>&]?\d?")


def _argument(written: Any) -> str:
    # YAML reads an unquoted {lr} as a mapping with one key and no value.
    if isinstance(written, dict) and list(written.values()) == [None]:
        return f"{{{next(iter(written))}}}"
    if isinstance(written, dict | list) or written is None or "\0" in str(written):
        raise ValueError(f"each argument is text, so quote {short_repr(written)}")
    return str(written).lower() if isinstance(written, bool) else as_argument(written)


def _command(written: Any) -> list[str]:
    """One line of text is split as a shell would split it, and nothing in it is expanded."""
    listed = shlex.split(written.replace("\\\n", "")) if isinstance(written, str) else written
    if not isinstance(listed, list) or not 0 < len(listed) <= _MAX_ARGUMENTS:
        raise ValueError(f"expected a list of 1 to {_MAX_ARGUMENTS} arguments")
    arguments = list(map(_argument, listed))
    if operator := next(filter(_SHELL_ONLY.fullmatch, arguments), None):
        raise ValueError(f"it runs without a shell, so '{operator}' belongs in a shell script")
    if re.match(r"\w+=", arguments[0]):
        raise ValueError("it runs without a shell; to set a variable, begin with 'env'")
    return arguments


Command = Annotated[list[str], PlainValidator(_command)]


def placeholders(arguments: Iterable[str]) -> list[str]:
    return [
        each[2] for argument in arguments for each in _PLACEHOLDER.finditer(argument) if each[2]
    ]


def file_beside(argument: str, folder: Path) -> str | None:
    """The relative file that an argument is, or that follows its `=`, if `folder` has it."""
    for name in (argument, argument.partition("=")[2]):
        if name and not os.path.isabs(name) and os.path.isfile(os.path.join(folder, name)):
            return name
    return None


def literally(text: str) -> str:
    """An argument that comes out as this text."""
    return re.sub(rf"\{{{_NAME}\??\}}", r"{\g<0>}", text)


def as_argument(value: Any) -> str:
    """A whole float has no point, since YAML reads 1e6 as one and scripts take it as an integer."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def filled(argument: str, values: Mapping[str, Any]) -> str | None:
    """The argument with its placeholders filled. A value is never read for placeholders itself.

    None leaves the argument out: a value is missing, or that of a `{name?}` is false.
    """
    for _, name, is_switch in _PLACEHOLDER.findall(argument):
        if name and (name not in values or (is_switch and not values[name])):
            return None

    def text(found: re.Match[str]) -> str:
        escaped, name, is_switch = found.groups()
        if escaped:
            return f"{{{escaped}}}"
        return "" if is_switch else as_argument(values[name])

    return _PLACEHOLDER.sub(text, argument)
