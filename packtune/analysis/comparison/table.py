"""Builds the frame of a comparison: each winner's value, its lead, and what finding it cost."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from packtune.analysis.comparison.entries import Entry
from packtune.analysis.comparison.terms import Terms
from packtune.analysis.objectives.fitness import config_estimates, fitness_bounds, run_fitness
from packtune.analysis.objectives.registry import fitness_sign, objective_of, objective_title
from packtune.analysis.statistics import Strata, improvement_interval, probability_of_improvement
from packtune.analysis.uncertainty import Estimates, difference
from packtune.search_spaces.schema.spec import Spec

ALL_ENVS = "all envs"
"""The `env` of the rows that aggregate a list of envs."""
DIFFERENCE = ["difference", "difference_low", "difference_high"]
PROBABILITY = ["probability", "probability_low", "probability_high"]


class _Measured(NamedTuple):
    """A folder on one env or on all. The winner leads its `estimates`, and has this `fitness`."""

    entry: Entry
    spec: Spec
    estimates: Estimates
    fitness: Strata
    steps: float


def _measured(entry: Entry, spec: Spec, runs: pd.DataFrame) -> _Measured:
    runs, best = runs[runs["env"].isin(spec.envs)], entry.winner["config_id"]
    fitness, envs = run_fitness(spec, runs), runs["env"].to_numpy(object)
    rows = runs.groupby("config_id").indices
    samples = [
        [fitness[at[envs[at] == env]] for env in spec.envs]
        for at in (rows[name] for name in dict.fromkeys([best, *rows]))
    ]
    estimates = config_estimates(spec, objective_of(spec), samples)
    steps = runs["compared_steps"].iloc[rows[best]].mean()
    return _Measured(entry, spec, estimates, samples[0], steps)


def _in_own_unit(spec: Spec, value: float, low: float, high: float) -> list[float]:
    return [value, low, high] if fitness_sign(spec) > 0 else [0.0 - x for x in (value, high, low)]


def _result(own: _Measured, baseline: _Measured) -> dict[str, Any]:
    spec, counts = own.spec, (own.entry.chosen_from, baseline.entry.chosen_from)
    value = _in_own_unit(spec, own.estimates.values[0], *own.estimates.intervals(counts[0])[0])
    row = {"objective": objective_title(spec), "higher_is_better": fitness_sign(spec) > 0}
    row |= dict(zip(("value", "low", "high"), value, strict=True))
    row |= {"seeds": int(own.estimates.seeds[0]), "held_out": own.entry.is_held_out}
    row |= {"chosen_from": counts[0], "steps": own.steps}
    against = [np.nan] * 6
    if own is not baseline:
        floor, ceiling = fitness_bounds(spec, objective_of(spec))
        ends = *own.estimates.bounds, *baseline.estimates.bounds
        span = ceiling - floor if floor <= min(ends) and max(ends) <= ceiling else np.inf
        lead = np.clip(difference(own.estimates, baseline.estimates, counts), -span, span)
        pair = own.fitness, baseline.fitness
        against = [*_in_own_unit(spec, *lead), probability_of_improvement(*pair)]
        against += list(improvement_interval(*pair, chosen_from=counts))
    return row | dict(zip([*DIFFERENCE, *PROBABILITY], against, strict=True))


def _cores(entry: Entry, runs: pd.DataFrame) -> pd.Series:
    """The CPUs of each run's trial: those of its main process, and one for each other actor."""

    def given(name: str) -> pd.Series:
        return pd.to_numeric(runs.reindex(columns=[name])[name], errors="coerce")

    main = given("num_cpus")
    if entry.spec.trainer_kind.builds_envs:
        processes = given("num_env_processes") * given("num_cpus_per_env_process")
        threads = given("num_env_threads").where(lambda count: count > 1)
        main = np.fmax(given("num_cpus_for_main_process"), np.fmax(threads, processes))
    return main.fillna(1) + runs["actors"].map(len).astype(int).clip(lower=1) - 1


def _spent(entry: Entry) -> Iterator[tuple[str, float]]:
    """The tuning budget: all that the search and the confirmation trained, without reruns."""
    runs = entry.results.originals
    runs = runs[(runs["steps"] > 0) | runs["error"].notna() & (runs["status"] != "skipped")]
    for phase, own in (("search", runs[~runs["held_out"]]), ("confirm", runs[runs["held_out"]])):
        yield f"{phase}_configs", own["config_id"].nunique()
        yield f"{phase}_runs", len(own)
        yield f"{phase}_steps", int(own["steps"].sum())
        yield f"{phase}_core_seconds", float((own["trial_seconds"] * _cores(entry, own)).sum())
        yield f"{phase}_gpu_seconds", float(own["gpu_seconds"].sum())


def comparison_frame(terms: Terms) -> pd.DataFrame:
    """The frame of `packtune.compare_sweeps`: a row for each folder, and then one for each env."""
    entries, rows = terms.entries, []
    inputs = [(each, terms.spec_for(each), terms.runs_of(each)) for each in entries]
    scopes = [(ALL_ENVS, terms.envs)] if terms.envs[1:] else []
    budgets = [dict(_spent(each)) for each in entries]
    for name, envs in [*scopes, *((env, [env]) for env in terms.envs)]:
        found = [_measured(each, replace(spec, env=envs), runs) for each, spec, runs in inputs]
        for entry, own, budget in zip(entries, found, budgets, strict=True):
            row = {"label": entry.label, "baseline": entries[-1].label, "env": name}
            winner = {"config_id": entry.winner["config_id"], "settings": entry.settings}
            place = {"location": entry.results.location}
            rows.append(row | _result(own, found[-1]) | winner | budget | place)
    return pd.DataFrame(rows)
