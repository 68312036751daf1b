"""The schedules of hyperparameters that population-based training (PBT) gave its members."""

from typing import NamedTuple

import pandas as pd

from packtune.analysis.display import printable
from packtune.analysis.results.loading import Results


class Stretch(NamedTuple):
    """A part of a run's training under one set of values, and the member that trained it."""

    generation: int
    from_step: float
    member: str
    values: dict[str, float]


def schedules(results: Results) -> dict[str, list[Stretch]]:
    """Each member's schedule by config id; empty without PBT. Steps are those on the first env."""
    if not results.has_schedules:
        return {}
    runs, history = results.searched_runs, results.history
    runs = runs[runs["env"] == results.spec.envs[0]]
    furthest = runs.sort_values("schedule", key=lambda each: each.map(len), kind="stable")
    changes = dict(zip(furthest["config_id"], furthest["schedule"], strict=True))
    owners = history["run_id"].map(dict(zip(runs["run_id"], runs["config_id"], strict=True)))
    steps = history.groupby([owners, "iteration"])["steps"].mean().round().to_dict()
    return {
        name: [
            Stretch(c["generation"], steps.get((name, c["iteration"]), 0.0), member, c["values"])
            for c, member in zip(own, [*(each["parent"] for each in own[1:]), name], strict=True)
        ]
        for name, own in changes.items()
    }


def winners_schedule(results: Results) -> list[Stretch]:
    return schedules(results).get(results.configs["config_id"][0], [])


def schedule_comments(results: Results) -> list[str]:
    """For each row of `configs`, its schedule as YAML comments to put above the sweep's spec.

    No key of a spec states a schedule, so only the whole population repeats a member.
    """
    spec, found, comments = results.spec, schedules(results), []
    where = f" on {printable(spec.envs[0])}" if spec.envs[1:] else ""
    for config_id, extended_to in results.configs[["config_id", "extended_to"]].to_numpy():
        lines = [f"The whole population. Its member {config_id} has this schedule{where}:"]
        for stretch in found.get(config_id, ()):
            values = ", ".join(f"{name} {each!r}" for name, each in stretch.values.items())
            lines.append(f"  from step {stretch.from_step:,.0f}: {values}")
        if not pd.isna(extended_to):
            lines.append(f"packtune extend then trained it on to {extended_to:,.0f} steps.")
        if spec.has_first_defaults:
            lines.append("It ran under the defaults of packtune 0.1; a new sweep may differ.")
        comments.append("".join(f"# {line}\n" for line in lines))
    return comments
