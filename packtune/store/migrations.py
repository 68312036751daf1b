"""Upgrades what earlier releases wrote in a sweep folder to the current format.

A folder is never converted in place. Each file is upgraded as it is read, and is written in the
current format when a launch next changes it.
"""

from typing import Any

FORMAT_VERSION = 2


def _add_routing_rule(manifest: dict[str, Any]) -> dict[str, Any]:
    return manifest | {"routing": 1}


# Each step upgrades a manifest from the format that is its key to the next one.
_MANIFEST_STEPS = {1: _add_routing_rule}

# Envs are pickled, so a checkpoint names the modules of any classes of ours that they hold.
MOVED_MODULES = {
    f"packtune.sweeps.envs.{name}": f"packtune.envs.{name}"
    for name in ("arcade", "classic_control", "torch_batch", "torch_env")
}


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest up to the current format. Its own format must be a known one."""
    for version in range(manifest["format"], FORMAT_VERSION):
        manifest = _MANIFEST_STEPS[version](manifest)
    return manifest | {"format": FORMAT_VERSION}
