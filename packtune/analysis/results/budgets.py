"""Decides how far each run counts in the ranking, so that only equal budgets are compared."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from packtune.analysis.measures import BROKEN
from packtune.hyperparameters.parameter import Role
from packtune.hyperparameters.registry import params_class
from packtune.search_spaces.schema.spec import Spec

Row = dict[str, Any]
"""Of the `runs` frame."""


def _by_config(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """The sound originals of each config. Its held-out runs are a group of their own."""
    groups = defaultdict(list)
    for row in rows:
        if not row["rerun"] and row["status"] not in (*BROKEN, "skipped"):
            groups[row["config_id"], row["held_out"]].append(row)
    yield from groups.values()


def extensions(spec: Spec, rows: Sequence[Row]) -> dict[tuple[str, bool], int]:
    """The longer budget of each group whose runs have all finished one."""
    found = {}
    for group in _by_config(rows):
        budgets = {row["extended_to"] if row["status"] == "finished" else None for row in group}
        if len(budgets) == 1 and (steps := budgets.pop() or 0) > (spec.stop.steps or 0):
            found[group[0]["config_id"], group[0]["held_out"]] = steps
    return found


def pauses(rows: Sequence[Row]) -> dict[str, int]:
    """The step at which to read each config that the search's time left unfinished.

    Those that came at least half as far as the furthest are read at one step, the last that all of
    their runs that began reached. A config that has not begun on every env is at 0.
    """
    reached = {}
    for group in _by_config(rows):
        if paused := [row for row in group if row["status"] == "paused"]:
            begun = [row for row in paused if row["steps"]] or [
                row for row in group if row["steps"]
            ]
            is_on_each_env = all(
                any(r["steps"] and r["env"] == row["env"] for r in group) for row in group
            )
            reached[group[0]["config_id"]] = (
                min(row["steps"] for row in begun) if is_on_each_env else 0
            )
    far = max(reached.values(), default=0) / 2
    common = min((steps for steps in reached.values() if steps >= far), default=0)
    return {config_id: min(steps, common) for config_id, steps in reached.items()}


def steps_in_the_time(spec: Spec, rows: Sequence[Row]) -> dict[int, int]:
    """Where time is the budget, the step at which to read each finished run, by its row.

    Configs that differ only in numbers such as `lr` do the same work in a step, so only the load
    on the machine gave some more steps. They are read at the last step that all of them reached.
    """
    if not spec.is_timed or spec.has_own_trainer or spec.has_first_defaults:
        return {}
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        if row["status"] == "finished" and not row["rerun"]:
            kind = params_class(row["algorithm"])
            names = (name.removeprefix(f"{row['algorithm']}.") for name in spec.varied)
            work = [row.get(name) for name in names if kind.role(name) != Role.NUMBER]
            groups[repr([row["algorithm"], row["env"], row["held_out"], work])].append(index)
    found: dict[int, int] = {}
    for group in groups.values():
        timed_out = [rows[i] for i in group if rows[i]["seconds"] >= spec.stop.seconds]
        if timed_out and len({rows[i]["config_id"] for i in group}) > 1:
            found |= dict.fromkeys(group, int(min(row["compared_steps"] for row in timed_out)))
    return found
