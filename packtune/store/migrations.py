"""Upgrades what earlier releases wrote in a sweep folder to the current format.

A folder is never converted in place. Each file is upgraded as it is read, and is written in the
current format when a launch next changes it.
"""

import copy
from typing import Any

from packtune.store.runs.records import RunRecord
from packtune.user_code import file_part

FORMAT_VERSION = 5
FIRST_WITH_CHECKSUMS = 3

# What a manifest of each format implies, and the next format began to store. With no `sweep_id`
# and no list of `runs`, each record that names no sweep counts as this sweep's.
_IMPLIED: dict[int, dict[str, Any]] = {
    1: {"routing": 1},
    2: {"sweep_id": None, "runs": None},
    3: {"extensions": []},
    4: {"defaults": 1},
}

# Checkpoints hold pickled envs, which name the modules of any classes of ours that are in them.
# By its name in a flat folder of envs, where each such module is now.
_ENV_MODULES = {
    "arcade": "kinds.emulators",
    "classic_control": "builtin.classic_control",
    "constructors": "building.constructors",
    "raw_rewards": "wrappers",
    "torch_batch": "stepping.torch_batch",
    "torch_env": "torch_env",
}
MOVED_MODULES = {
    f"{package}.{old}": f"packtune.envs.{new}"
    for package in ("packtune.sweeps.envs", "packtune.envs")
    for old, new in _ENV_MODULES.items()
}


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest up to the current format. Its own format must be a known one."""
    for version in range(manifest["format"], FORMAT_VERSION):
        manifest = manifest | copy.deepcopy(_IMPLIED[version])
    return manifest | {"format": FORMAT_VERSION}


def upgrade_record(record: RunRecord, env: str) -> None:
    """Add what an earlier format implies but does not store. `env` is the spec's."""
    is_before_format_4 = not record.algorithm
    if record.conditions:
        record.conditions.setdefault("arithmetic", 1 if is_before_format_4 else 2)
    if is_before_format_4:
        _add_code_hashes(record, env)


def _add_code_hashes(record: RunRecord, env: str) -> None:
    """Fill in `code` for format 1 or 2, which hashed only the env's file and the model's."""
    references = {"env_code": env, "model_code": record.params.get("model", "")}
    record.code = record.code or {
        file: [record.conditions[entry]]
        for entry, reference in references.items()
        if record.conditions.get(entry) and (file := file_part(reference))
    }
