"""Reads what earlier releases wrote as today's format.

A folder is never converted in place. Each file is upgraded as it is read, and is written in today's
format when a launch next changes it.
"""

from typing import Any

FORMAT_VERSION = 2


def _add_routing_rule(manifest: dict[str, Any]) -> dict[str, Any]:
    return manifest | {"routing": 1}


# By the format that each one reads. It gives the next.
_MANIFEST_STEPS = {1: _add_routing_rule}

# Envs are pickled, so a checkpoint names the modules of any classes of ours that they hold.
MOVED_MODULES = {
    f"packtune.sweeps.envs.{name}": f"packtune.envs.{name}"
    for name in ("arcade", "classic_control", "torch_batch", "torch_env")
}


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """`manifest` has a known format."""
    for version in range(manifest["format"], FORMAT_VERSION):
        manifest = _MANIFEST_STEPS[version](manifest)
    return manifest | {"format": FORMAT_VERSION}
