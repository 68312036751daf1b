"""Asks a cluster's autoscaler for nodes, and waits for its answer.

An autoscaler does not tell which nodes it could add. It only answers demand, so the question is
put as placement groups. Ray removes those with the driver, should that die.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

from packtune.ray_compat import autoscaler_report

Demand = Sequence[list[dict[str, float]]]
"""The bundles of each placement group."""

_POLL_SECONDS = 0.5
# Demand takes a round to reach the autoscaler, and a launch another to show in its report.
_QUIET_ROUNDS = 4
# A round takes 5 s by default. KubeRay starts its autoscaler beside the head, and a little later.
_SILENT_SECONDS = 60.0
# Once the sweep could start, the other nodes get this long: a full cloud may never deliver them.
_STRAGGLER_SECONDS = 120.0


def ask_for_nodes(
    demand: Demand, can_start: Callable[[], bool], say: Callable[[str], None]
) -> None:
    """Make a cluster grow: request `demand` until it is met, or no more nodes are coming.

    `can_start` says whether the nodes so far could train the sweep.
    """
    import ray
    from ray.util import placement_group, placement_group_table, remove_placement_group

    groups: list[Any] = []

    def is_met() -> bool:
        return all(placement_group_table(group)["state"] == "CREATED" for group in groups)

    def alive() -> int:
        return sum(node["Alive"] for node in ray.nodes())

    try:
        for bundles in demand:
            groups.append(placement_group(bundles))
        wait_for_answer(is_met, can_start, alive, say)
    finally:
        for group in groups:
            remove_placement_group(group)


def wait_for_answer(
    is_met: Callable[[], bool],
    can_start: Callable[[], bool],
    alive: Callable[[], int],
    say: Callable[[str], None],
) -> None:
    """Wait until the demand is met, or the autoscaler adds no more. `alive` counts the nodes."""
    stamp, heard, quiet = autoscaler_report().stamp, time.monotonic(), 0
    nodes, launching, usable_since, warned = alive(), 0, None, False
    while quiet < _QUIET_ROUNDS and not is_met():
        time.sleep(_POLL_SECONDS)
        report, now = autoscaler_report(), time.monotonic()
        if report.launching > launching:
            launching = report.launching
            say(f"waiting for the autoscaler; nodes on their way: {launching}")
        if report.failing and not warned:
            warned = True
            say("warning: the autoscaler has failed to start a node; `ray status` says why")
        if report.stamp != stamp:
            stamp, heard, quiet = report.stamp, now, quiet + 1
        before, nodes = nodes, alive()
        if report.launching or nodes != before:
            quiet = 0
        if now - heard > _SILENT_SECONDS:
            say(f"warning: no autoscaler has answered for {_SILENT_SECONDS:g} s")
            return
        usable_since = (usable_since or now) if can_start() else None
        if usable_since and now - usable_since > _STRAGGLER_SECONDS:
            return
