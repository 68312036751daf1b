"""In an exported spec, the environment gives what was a typed secret, so that the spec runs."""

import itertools
import re
from typing import Any

from packtune.secret_values import FROM_ENV, MARK, DataPath, with_leaves


def with_variables(spec: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the spec, and for each of its new variables the masked value that it stands for."""
    variables: dict[str, str] = {}
    for_command: dict[str, Any] = {}

    def variable_for(masked: str, hint: str) -> str:
        name = re.sub(r"[\W_]+", "_", hint, flags=re.ASCII).strip("_0123456789").upper() or "SECRET"
        names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        return next(each for each in names if variables.setdefault(each, masked) == masked)

    def placeholder(found: re.Match[str]) -> str:
        name = variable_for(found[0], "SCRIPT_SECRET")
        for_command[name.lower()] = {FROM_ENV: name}
        return f"{{{name.lower()}}}"

    def changed(path: DataPath, value: Any) -> Any:
        if not (isinstance(value, str) and MARK.search(value)):
            return value
        if path[0] == "script":
            return MARK.sub(placeholder, value)
        keys = [key for key in path[1:] if isinstance(key, str) and key != "value"]
        if not keys:
            # No variable can stand in an env's name, so there the mark stays, and is refused.
            return MARK.sub("secret", value) if path == ("name",) else value
        return {FROM_ENV: variable_for(value, keys[-1].rpartition(".")[2])}

    spec = with_leaves(spec, changed)
    return spec | {"params": spec["params"] | for_command}, variables
