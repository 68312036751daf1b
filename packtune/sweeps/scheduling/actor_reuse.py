"""Lets trials take over the actors of finished ones, since a new actor costs seconds.

Tune hands an actor on only to a trial that already waits for one, with equal bundles.
"""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

from packtune.cluster.requests import TrialRequest
from packtune.resources.bundles import MEMORY_STEP, ONE, Bundle, Bundles
from packtune.resources.machines.nodes import Node

# A trial takes an actor over within a tenth of this. If none has, it still needs another.
_HANDOVER_SECONDS = 1.0


class EqualBundles:
    """Makes trials that differ only a little in memory, as stacks of 1 and 2 do, reserve the same.

    For that a process reserves at most twice what it needs, and at most its cores' share of a
    node's memory. So it is never the rounding that keeps a core from such a trial.
    """

    def __init__(self) -> None:
        self._sizes: dict[Bundle, list[int]] = {}

    def for_all(self, requests: list[TrialRequest], nodes: Sequence[Node]) -> list[TrialRequest]:
        per_core = min(((node.memory or 0) / node.cpus for node in nodes if node.cpus), default=0)
        needed = {bundle for request in requests for bundle in request.bundles}
        widened = {
            bundle: self._widened(bundle, min(2 * bundle.memory, per_core * bundle.cpus / ONE))
            for bundle in sorted(needed, key=lambda each: -each.memory)
        }
        return [replace(r, bundles=tuple(widened[each] for each in r.bundles)) for r in requests]

    def _widened(self, bundle: Bundle, most: float) -> Bundle:
        """A size that is in use, or else a new one with room for a somewhat larger trial."""
        sizes = self._sizes.setdefault(replace(bundle, memory=0), [])
        if fitting := [each for each in sizes if bundle.memory <= each <= max(most, bundle.memory)]:
            return replace(bundle, memory=fitting[-1])
        sizes.append(bundle.memory + MEMORY_STEP * (bundle.memory + MEMORY_STEP <= most))
        return replace(bundle, memory=sizes[-1])


def needs_own_actor(request: TrialRequest) -> bool:
    """Whether it builds a simulator, which may be possible only once in a process."""
    return any(job.run.env.facts.simulation for job in request.trial_spec.jobs[:1])


class OwnActors:
    """Gives each trial that `needs_own_actor` bundles that no other has, by a few bytes less."""

    def __init__(self) -> None:
        # In steps of more than a share, by which a JAX trial's bundles differ too.
        self._bytes = itertools.count(2 * ONE, 2 * ONE)

    def for_trial(self, request: TrialRequest) -> TrialRequest:
        if not needs_own_actor(request):
            return request
        main, *others = request.bundles
        less = next(self._bytes) % (MEMORY_STEP // 2)
        return replace(request, bundles=(replace(main, memory=main.memory - less), *others))


class IdleActors:
    """Ends just as many finished trials as there are trials that wait. Tune would drop the rest."""

    def __init__(self) -> None:
        self._bundles: dict[str, Bundles] = {}
        self._released_at: list[float] = []

    def add(self, trial_id: str, bundles: Bundles) -> None:
        self._bundles[trial_id] = bundles

    def note_a_start(self) -> None:
        del self._released_at[:1]

    def release(self, trial_id: str, waiting: Sequence[Bundles]) -> bool:
        """Whether a finished trial should end now, given the bundles of the trials that wait."""
        if trial_id not in self._bundles:
            return True
        now = time.monotonic()
        self._released_at = [at for at in self._released_at if now - at < _HANDOVER_SECONDS]
        # A trial with other bundles cannot use this actor, and may need what it holds.
        is_in_the_way = any(each != self._bundles[trial_id] for each in waiting)
        if not is_in_the_way and len(waiting) <= len(self._released_at):
            return False
        del self._bundles[trial_id]
        self._released_at.append(now)
        return True
