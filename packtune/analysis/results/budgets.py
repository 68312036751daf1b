"""Decides how far each run counts in the ranking, so that only equal budgets are compared."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from packtune.analysis.measures import BROKEN
from packtune.hyperparameters.parameter import Role
from packtune.search_spaces.schema.spec import Spec

Row = dict[str, Any]
"""A row of the `runs` frame."""


def _by_config(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Group runs by config, held-out seeds apart. Reruns and broken runs are left out."""
    groups = defaultdict(list)
    for row in rows:
        if not row["rerun"] and row["status"] not in (*BROKEN, "skipped"):
            groups[row["config_id"], row["held_out"]].append(row)
    yield from groups.values()


def extensions(spec: Spec, rows: Sequence[Row]) -> dict[tuple[str, bool], int]:
    """The steps of each completed `packtune extend`, by config id and whether held out."""
    found = {}
    for group in _by_config(rows):
        budgets = {row["extended_to"] if row["status"] == "finished" else None for row in group}
        if len(budgets) == 1 and (steps := budgets.pop() or 0) > (spec.stop.steps or 0):
            found[group[0]["config_id"], group[0]["held_out"]] = steps
    return found


def pauses(spec: Spec, rows: Sequence[Row]) -> dict[str, int]:
    """By config id, the step at which to score each config that `search.seconds` paused.

    Those that came at least half as far as the furthest are read at one step, the last that all of
    their runs that began reached. A config that has not begun on every env is at 0.
    """
    reached = {}
    for group in _by_config(rows):
        paused = [row for row in group if row["status"] == "paused"]
        whole_seeds = {row["seed"] for row in group} - {row["seed"] for row in paused}
        if paused and not (spec.search.pools_results and whole_seeds):
            begun = [row for row in group if row["steps"]]
            is_on_each_env = {row["env"] for row in begun} == {row["env"] for row in group}
            counted = [row["steps"] for row in [r for r in paused if r["steps"]] or begun]
            reached[group[0]["config_id"]] = min(counted) if is_on_each_env else 0
    far = max(reached.values(), default=0) / 2
    common = min((steps for steps in reached.values() if steps >= far), default=0)
    return {config_id: min(steps, common) for config_id, steps in reached.items()}


def steps_in_the_time(spec: Spec, rows: Sequence[Row], ends: Sequence[int]) -> dict[int, int]:
    """By row, the step at which to score each finished run where `stop.seconds` is the budget.

    Configs that differ only in numbers such as `lr` do the same work in a step, so only the load on
    the machine gave some more steps. They are read at the least of their `ends`. `Config.shape`
    cannot group them: it also covers reservations, which may change between launches.
    """
    if not spec.is_timed or not spec.trainer_kind.knows_workload or spec.has_first_defaults:
        return {}
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        if row["status"] == "finished" and not row["rerun"]:
            kind = spec.class_of(row["algorithm"])
            names = (name.removeprefix(spec.prefix_of(row["algorithm"])) for name in spec.varied)
            work = [row.get(name) for name in names if kind.role(name) != Role.NUMBER]
            groups[repr([row["algorithm"], row["env"], row["held_out"], work])].append(index)
    found: dict[int, int] = {}
    for group in groups.values():
        timed_out = [i for i in group if rows[i]["seconds"] >= spec.stop.seconds]
        if timed_out and len({rows[i]["config_id"] for i in group}) > 1:
            paused = [at for i in timed_out if (at := rows[i]["paused_at"]) is not None]
            found |= dict.fromkeys(group, min([*paused, *(ends[i] for i in timed_out)]))
    return found
