"""Recognises the sweep files of other tools, which `packtune import` turns into specs."""

from collections.abc import Mapping
from typing import Any

WANDB, ZOO, RLLIB = "a W&B sweep file", "an RL Zoo file", "an RLlib experiment file"


def is_zoo_entry(entry: Any) -> bool:
    return isinstance(entry, Mapping) and bool({"n_timesteps", "policy"} & entry.keys())


def is_rllib_experiment(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "run" in entry and bool({"env", "config"} & entry.keys())


def kind_of_file(data: Mapping[str, Any]) -> str | None:
    """None for a spec, also for one in which some keys have another tool's names."""
    if data.keys() & {"params", "script", "trainer", "rllib_config", "algorithm", "search"}:
        return None
    if "parameters" in data and data.keys() & {"program", "command", "method", "metric"}:
        return None if data.keys() & {"env", "stop"} else WANDB
    if is_rllib_experiment(data) or any(map(is_rllib_experiment, data.values())):
        return RLLIB
    is_zoo = is_zoo_entry(data) or any(map(is_zoo_entry, data.values()))
    return ZOO if is_zoo and not data.keys() & {"env", "stop"} else None
