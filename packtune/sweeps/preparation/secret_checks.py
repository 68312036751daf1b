"""Checks a spec's secrets and its `from_env` references, before anything starts."""

import os
import re
from collections.abc import Iterator

from packtune.hyperparameters.parameter import ENV_PREFIX
from packtune.search_spaces.reading.document import KeyPath, Remark
from packtune.search_spaces.schema.spec import Spec
from packtune.secret_values import MARK, leaves, typed_secrets, variables_in

_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def secret_faults(spec: Spec) -> Iterator[Remark]:
    written = spec.written()
    for path, name in variables_in(written):
        if not _VARIABLE.fullmatch(name):
            yield path, "from_env takes a variable's bare name, as in {from_env: API_TOKEN}"
        elif not _supports_from_env(path, spec):
            yield path, "from_env works only in the settings of an env, a wrapper or your trainer"
    for path, value in leaves(written):
        if isinstance(value, str) and MARK.search(value):
            yield path, "a secret was masked here; put it back, or better: {from_env: NAME}"


def _supports_from_env(path: KeyPath, spec: Spec) -> bool:
    if path[0] == "params":
        return str(path[1]).startswith(ENV_PREFIX) or not spec.trainer_kind.declares_parameters
    if path[0] == "script":
        return path[1] == "settings"
    return path[0] in ("env_config", "wrappers", "final_evaluation") and len(path) > 1


def secret_warnings(spec: Spec) -> Iterator[Remark]:
    written = spec.written()
    for path, _ in typed_secrets(written):
        advice = "write {from_env: NAME} in its place"
        if path[0] == "script":
            advice = "write {secret} in its place, and under params 'secret: {from_env: NAME}'"
        kept = "It is masked in the folder, reports and exports, but this file has it"
        yield path, f"this looks like a secret. {kept}: {advice}"
    for path, name in variables_in(written):
        if name not in os.environ:
            yield path, f"{name} is not set here; it must be set wherever the runs start"
