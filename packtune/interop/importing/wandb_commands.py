"""Writes the `script` that starts a W&B sweep's program as `wandb agent` would."""

import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from packtune.errors import BadInput
from packtune.interop.importing.draft import Draft
from packtune.search_spaces.schema.commands import as_argument, literally
from packtune.secret_values import FROM_ENV

_USUAL_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
# The arguments that each macro makes of a parameter.
_OPTION_MACROS = {
    "${args}": ["--{name}={value}"],
    "${args_no_boolean_flags}": ["--{name}={value}"],
    "${args_no_equals}": ["--{name}", "{value}"],
}
_OVERRIDE_MACROS = {
    "${args_no_hyphens}": "",
    "${args_append_hydra}": "+",
    "${args_override_hydra}": "++",
}
_JSON_MACROS = {"${args_json}": "{settings}", "${args_json_file}": "{settings_file}"}
_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}", re.ASCII)


class Parameter(NamedTuple):
    """A W&B parameter: its nested keys in the file, its name in the spec, and its listed values.

    A range has no `options`.
    """

    keys: tuple[str, ...]
    name: str
    options: list[Any]

    @property
    def placeholder(self) -> str:
        """Its placeholder in the command. A list or mapping is written as Python would print it."""
        kinds = set(map(type, self.options))
        is_literal = kinds & {list, dict} and str not in kinds
        return f"{{{self.name}{':python' if is_literal else ''}}}"


Tree = dict[str, "Tree | Parameter"]


def script_for(data: dict[str, Any], parameters: list[Parameter], draft: Draft) -> dict[str, Any]:
    """Build the spec's `script` from `command` and `program`, which it pops from `data`."""
    written, program = data.pop("command", None) or _USUAL_COMMAND, data.pop("program", None)
    if not isinstance(written, list | str):
        raise BadInput("command: expected a list of arguments")
    items = list(map(as_argument, shlex.split(written) if isinstance(written, str) else written))
    if program is None and any("${program}" in item for item in items):
        raise BadInput("command: it has ${program}, and the file has no program")
    command = [each for item in items for each in _expanded(item, program, parameters, draft)]
    if command and re.match(r"\w+=", command[0]):
        command.insert(0, "env")
    script: dict[str, Any] = {"command": command, "cwd": "."}
    is_passed = any(item in {*_OPTION_MACROS, *_OVERRIDE_MACROS, *_JSON_MACROS} for item in items)
    # By default a script gets all of the spec's parameters, which have no seed, nested by dots.
    is_default = is_passed and list(draft.params) == [each.name for each in parameters]
    if not is_default or any(tuple(each.name.split(".")) != each.keys for each in parameters):
        script["settings"] = _settings(_tree(parameters))
    return script


def _expanded(item: str, program: Any, parameters: list[Parameter], draft: Draft) -> Iterator[str]:
    if item in _OPTION_MACROS:
        for key, entry in _tree(parameters).items():
            yield from _options(item, key, entry, draft)
    elif item in _OVERRIDE_MACROS:
        # Hydra cannot read the mapping that W&B makes of nested parameters, and takes dotted names.
        for each in parameters:
            yield f"{_OVERRIDE_MACROS[item]}{literally('.'.join(each.keys))}={{{each.name}}}"
    elif item in _JSON_MACROS:
        yield _JSON_MACROS[item]
    elif item != "${env}":
        item = item.replace("${interpreter}", "python").replace("${program}", str(program))
        if "${" in _VARIABLE.sub("", item):
            draft.gap("command", f"the macro in {item} is not expanded; write its value there")
        parts = _VARIABLE.split(item)
        draft.params |= {f"envvar_{name}": {FROM_ENV: name} for name in parts[1::2]}
        yield "".join(
            f"{{envvar_{part}}}" if index % 2 else literally(part)
            for index, part in enumerate(parts)
        )


def _options(macro: str, key: str, entry: Tree | Parameter, draft: Draft) -> list[str]:
    if isinstance(entry, Parameter) and macro == "${args_no_boolean_flags}":
        kinds = set(map(type, entry.options))
        if kinds == {bool}:
            return [f"--{literally(key)}{{{entry.name}?}}"]
        if bool in kinds:
            draft.gap(f"parameters.{key}", "not all its values are flags, so each follows a '='")
    value = entry.placeholder if isinstance(entry, Parameter) else _as_python(entry)
    return [pattern.format(name=literally(key), value=value) for pattern in _OPTION_MACROS[macro]]


def _tree(parameters: list[Parameter]) -> Tree:
    tree: Tree = {}
    for each in parameters:
        branch: Any = tree
        for key in each.keys[:-1]:
            branch = branch.setdefault(key, {})
        branch[each.keys[-1]] = each
    return tree


def _as_python(entry: Tree | Parameter) -> str:
    if isinstance(entry, Parameter):
        return f"{{{entry.name}:python}}"
    pairs = (f"{literally(repr(key))}: {_as_python(each)}" for key, each in entry.items())
    return f"{{{', '.join(pairs)}}}"


def _settings(entry: Tree | Parameter) -> Any:
    if isinstance(entry, Parameter):
        return f"{{{entry.name}}}"
    return {key: _settings(each) for key, each in entry.items()}
