"""A script's command: its arguments, and the placeholders in them that a run fills."""

import copy
import functools
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from packtune.errors import short_repr

ALL_PARAMETERS = ("params", "params_file")
SETTINGS = ("settings", "settings_file")
RUN_VALUES = ("seed", "steps", "env", "device", "folder", "spec_folder", *ALL_PARAMETERS, *SETTINGS)
"""The placeholders that every run has, beside its parameters."""
_MAX_ARGUMENTS = 1000
_NAME, _FORM = r"[A-Za-z_][\w./-]*", r"[?!*]|:json|:python"
_PLACEHOLDER = re.compile(rf"\{{\{{({_NAME}(?:{_FORM})?)\}}\}}|\{{({_NAME})({_FORM})?\}}")
_OVERRIDE = re.compile(r"\+{0,2}\w[\w./@-]*=")
_SHELL_ONLY = re.compile(r"\|\|?|&&?|;|<|\d?>[>&]?\d?")


def _argument(written: Any) -> str:
    # YAML reads an unquoted {lr} as a mapping with one key and no value.
    if isinstance(written, dict) and list(written.values()) == [None]:
        return f"{{{next(iter(written))}}}"
    if isinstance(written, dict | list) or written is None or "\0" in str(written):
        raise ValueError(f"each argument is text, so quote {short_repr(written)}")
    return str(written).lower() if isinstance(written, bool) else as_argument(written)


def _command(written: Any) -> list[str]:
    """Validate `script.command`. One line of text is split as by a shell, with no expansion."""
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
    """List the names of the `{name}` placeholders in these arguments."""
    return [
        each[2] for argument in arguments for each in _PLACEHOLDER.finditer(argument) if each[2]
    ]


def spread_names(arguments: Iterable[str]) -> list[list[str]]:
    """For each argument, list the names of its `{name*}` placeholders, which spread a list."""
    found = map(_PLACEHOLDER.findall, arguments)
    return [[name for _, name, form in each if form == "*"] for each in found]


def file_beside(argument: str, folder: Path) -> str | None:
    """The relative file name in an argument, or after its `=`, if that file exists in `folder`."""
    for name in (argument, argument.partition("=")[2]):
        if name and not os.path.isabs(name) and os.path.isfile(os.path.join(folder, name)):
            return name
    return None


def literally(text: str) -> str:
    """Escape text so that nothing in it is read as a placeholder."""
    return re.sub(rf"\{{{_NAME}(?:{_FORM})?\}}", r"{\g<0>}", text)


def as_argument(value: Any) -> str:
    """Format a value for a command line. A whole float such as 1e6 is written as an integer."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def _as_override(value: Any, is_inner: bool = False) -> str:
    """Format a value in the grammar of Hydra's overrides, which has `null` and no quoted keys."""
    if isinstance(value, list):
        return f"[{', '.join(_as_override(each, True) for each in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{k}: {_as_override(v, True)}' for k, v in value.items())}}}"
    is_json = is_inner or value is None
    return json.dumps(value, ensure_ascii=False) if is_json else as_argument(value)


def filled(argument: str, values: Mapping[str, Any], is_override: bool = False) -> list[str]:
    """Fill in one argument's placeholders. Returns none, one or several arguments.

    It is left out where a value is missing, that of a `{name?}` is false or that of a `{name!}` is
    true. With a `{name*}` it is repeated for each entry of that list. Placeholders within a value
    stay as they are.
    """
    found = [(name, form) for _, name, form in _PLACEHOLDER.findall(argument) if name]
    for name, form in found:
        if name not in values or form == ("!" if values[name] else "?"):
            return []

    def text(match: re.Match[str], entry: Any) -> str:
        escaped, name, form = match.groups()
        if escaped:
            return f"{{{escaped}}}"
        if form in ("?", "!"):
            return ""
        if form in (":json", ":python"):
            return json.dumps(values[name]) if form == ":json" else repr(values[name])
        value = entry if form == "*" else values[name]
        is_plain = not is_override or name in (*ALL_PARAMETERS, *SETTINGS)
        return as_argument(value) if is_plain else _as_override(value)

    spread = next((values[name] for name, form in found if form == "*"), None)
    entries = spread if isinstance(spread, list | tuple) else [spread]
    return [_PLACEHOLDER.sub(functools.partial(text, entry=each), argument) for each in entries]


def overrides_in(command: Sequence[str]) -> list[bool]:
    """Mark the arguments that are Hydra or OmegaConf overrides, such as `+clip=0.2`.

    The variables of a leading `env` and the settings after Sacred's `with` only look like those.
    """
    is_like = [bool(_OVERRIDE.match(each)) for each in command]
    variables = list(itertools.takewhile(bool, is_like[1:])) if command[0] == "env" else []
    last = command.index("with") if "with" in command else len(command)
    return [each and len(variables) < index < last for index, each in enumerate(is_like)]


def nested(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Nest dotted names: `{"optimizer.lr": 1}` becomes `{"optimizer": {"lr": 1}}`.

    If `optimizer` is itself a plain value, the name `optimizer.lr` stays whole.
    """
    tree: dict[str, Any] = {}
    for name in sorted(parameters, key=lambda each: each.count(".")):
        branch, rest = tree, name
        while "." in rest and isinstance(branch.setdefault(rest.partition(".")[0], {}), dict):
            first, _, rest = rest.partition(".")
            branch = branch[first]
        branch[rest] = copy.deepcopy(parameters[name])
    return tree


def filled_settings(template: Any, values: Mapping[str, Any]) -> list[Any]:
    """Fill in the placeholders of `script.settings`. Returns [value], or [] if it is left out.

    Text that is only `{name}` gives the value with its own type.
    """
    if isinstance(template, dict):
        return [{k: v for k, each in template.items() for v in filled_settings(each, values)}]
    if isinstance(template, list):
        return [[value for each in template for value in filled_settings(each, values)]]
    if not isinstance(template, str):
        return [template]
    is_whole = re.fullmatch(rf"\{{{_NAME}\}}", template) and template[1:-1] in values
    return [values[template[1:-1]]] if is_whole else [*filled(template, values)]
