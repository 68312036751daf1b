"""Reads what `search.learn_from` teaches: the results and the winners of earlier sweeps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from packtune.analysis.model.beliefs import Result, coordinates_of, positions_by_config, results_of
from packtune.analysis.model.coordinates import Coordinates, as_in_a_spec
from packtune.analysis.results.loading import Results, load_results
from packtune.errors import BadInput
from packtune.search_spaces.schema.spec import Spec

Lessons = dict[str, list[Any]]
"""The `results` of other sweeps and the positions of their `winners`, as a `Round` stores them."""
_MOST_RESULTS = 1000


def read_lessons(spec: Spec, folders: Sequence[str]) -> Lessons:
    """Place what earlier sweeps found on this spec's axes. Raises BadInput if one has nothing.

    A run outside this spec's ranges is left out, and a winner there is moved to their edge.
    """
    coordinates, found = coordinates_of(spec), Lessons(results=[], winners=[])
    for source, name in enumerate(folders, 1):
        earlier = load_results(spec.location_of(name))
        runs, ranked = earlier.searched_runs, earlier.configs_at_budget
        ranked = ranked[ranked["algorithm"].isin(spec.algorithms) & ranked["objective"].notna()]
        shared = Coordinates({n: axis for n, axis in coordinates.axes.items() if n in runs})
        if fault := _fault(spec, earlier, shared, len(ranked)):
            raise BadInput(f"{name} {fault}")
        (winner,) = ranked[:1].to_dict("records")
        nearest = {n: axis.nearest(as_in_a_spec(winner[n])) for n, axis in shared.axes.items()}
        position = shared.positions([nearest])[0].clip(max=1 - 1e-9).tolist()
        found["winners"].append(dict(zip(shared.axes, position, strict=True)))
        is_within = np.array(list(map(shared.holds, runs[list(shared.axes)].to_dict("records"))))
        runs = runs[runs["algorithm"].isin(spec.algorithms) & is_within]
        positions = positions_by_config(coordinates, runs)
        results = results_of(earlier.spec, runs, positions) if len(runs) else []
        for each in results[:: len(results) // _MOST_RESULTS + 1]:
            fitness = float(each.fitness) if math.isfinite(each.fitness) else None
            facts = fitness, float(each.speed), bool(each.is_pruned), source
            found["results"].append([list(map(float, each.position)), *facts])
    return found if folders else {}


def lesson_results(lessons: Lessons) -> list[Result]:
    rows = lessons.get("results", [])
    return [Result(at, math.nan if value is None else value, *rest) for at, value, *rest in rows]


def _fault(spec: Spec, earlier: Results, shared: Coordinates, scored: int) -> str | None:
    if not set(earlier.spec.algorithms) & set(spec.algorithms):
        return f"trained with {' and '.join(earlier.spec.algorithms)}, and this sweep does not"
    if earlier.has_schedules:
        return "is a population, whose values changed as its runs trained"
    if not scored:
        return "has no result yet"
    return None if shared.axes else "has none of the parameters that this sweep searches"
