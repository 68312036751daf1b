"""The reasons for which the first config of a ranking is no winner."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from packtune.analysis.objectives.registry import objective_of
from packtune.search_spaces.schema.spec import RATING, Spec

UNEQUAL_STEPS = 1.2
"""Budgets that differ by more than this factor are unequal. Resets make a smaller difference."""
# Runs whose shares of a time budget differ by more than this factor were not treated alike.
_UNEQUAL_TIME = 1.05
# With fewer scores, a noisy curve cannot show that it is flat.
_POINTS_OF_A_CURVE = 10
# Untrained policies of one seed each may be rated this far apart.
_RATING_BY_CHANCE = 200
NO_RESULT = "no config has a result"
NOTHING_IMPROVED = "nothing improved in training"


def why_no_winner(
    spec: Spec, configs: pd.DataFrame, runs: pd.DataFrame, history: pd.DataFrame
) -> str | None:
    """Why rank 1 is no winner, or None if it is one. `runs` are `Results.searched_runs`."""
    if not len(configs):
        return NO_RESULT
    first = configs.iloc[0]
    if first["status"] == "finished" and pd.isna(first["objective"]):
        is_of_episodes = spec.training_column == "score" and pd.isna(first["score"])
        lack = "finished an episode" if is_of_episodes else f"gave a value of {spec.objective}"
        return f"no config {lack}" + (" on every env" if spec.envs[1:] else "")
    if pd.isna(first["score"]) and pd.isna(first["objective"]):
        return NO_RESULT
    if first["too_broken"]:
        return f"{_breakage(spec, first)}, and no other config that came as far is sound"
    if configs["status"].ne("skipped").sum() < 2:
        return None
    if steps := unequal_steps(finished := runs_at_their_budget(spec, runs)):
        if first["ended_early"]:
            return f"every config ended far short of its budget, after {steps}"
        if reason := _unfair_stop(spec, finished, steps):
            return reason
    if first["status"] != "finished" or not nothing_improved(spec, first, runs, history):
        return None
    if configs["objective"].nunique() == 1:
        return f"all configs have the same {spec.objective}, and {NOTHING_IMPROVED}"
    return f"{NOTHING_IMPROVED} by more than its noise"


def broken_runs(spec: Spec, config: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a config's runs broke, and how many it has. Held-out runs are among them."""
    broken, seeds = (np.nansum([config[n], config[f"confirmed_{n}"]]) for n in ("broken", "seeds"))
    return int(broken), int(seeds) * len(spec.envs)


def _breakage(spec: Spec, config: Mapping[str, Any]) -> str:
    """The reason given for a config whose runs broke too often."""
    broken, runs = broken_runs(spec, config)
    return (
        f"{broken} of the {runs} runs of config {config['config_id']} broke "
        f"(checks.allow_broken is {spec.checks.allow_broken:g})"
    )


def why_no_target_is_met(spec: Spec, config: Mapping[str, Any]) -> str | None:
    """Why a config fails every target whatever its value, or None if it may be judged."""
    if config["too_broken"]:
        return _breakage(spec, config)
    if config["ended_early"]:
        return f"a run of config {config['config_id']} ended far short of its budget"
    return None


def unequal_steps(runs: pd.DataFrame) -> str | None:
    """The text 'A to B steps' if some configs trained for much longer than others, else None."""
    by_env = runs.groupby(["env", "config_id"])["compared_steps"].mean().groupby("env")
    if not len(runs) or not (by_env.max() > UNEQUAL_STEPS * by_env.min()).any():
        return None
    return f"{runs['compared_steps'].min():,.0f} to {runs['compared_steps'].max():,.0f} steps"


def runs_at_their_budget(spec: Spec, runs: pd.DataFrame) -> pd.DataFrame:
    """The finished runs, without those that `stop.reward` ended early."""
    runs = runs[runs["status"] == "finished"]
    return runs if spec.stop.reward is None else runs[runs["steps_to_target"].isna()]


def _unfair_stop(spec: Spec, runs: pd.DataFrame, steps: str) -> str | None:
    """The reason for no winner, if a stop by iterations or seconds caused the unequal `steps`."""
    stop = spec.stop
    if spec.searches_batch_size and (runs["iterations"] == stop.iterations).any():
        return f"stop.iterations gave the configs {steps}; give stop.steps in its place"
    # The mean size of the stacks in which a run trained.
    sharing = runs["seconds"] / runs["trial_seconds"]
    is_timed = stop.seconds and (runs["seconds"] >= stop.seconds).any()
    if is_timed and sharing.max() > _UNEQUAL_TIME * sharing.min():
        return (
            f"stop.seconds ended stacks of different sizes, after {steps}; raise it, or in a new "
            "sweep make it the only budget"
        )
    return None


def nothing_improved(
    spec: Spec, first: Mapping[str, Any], runs: pd.DataFrame, history: pd.DataFrame
) -> bool:
    """Whether the learning curves clearly show that no config learnt. In doubt it is False.

    `first` is the leading row of `configs`.
    """
    objective, column = objective_of(spec), spec.training_column
    if column not in history or first["reached"] > 0:
        return False
    # Scores stay flat against an opponent that is too strong or too weak, but ratings do not.
    if spec.objective == RATING:
        low = first["rating_low"]
        surely = first["rating"] - _RATING_BY_CHANCE if pd.isna(low) else low
        if surely > max(runs.groupby("config_id")["rating"].mean().min(), 0):
            return False
    sign = objective.sign if objective.is_reversible else 1
    curves = (sign * history[column][history["rerun"] == 0]).groupby(history["run_id"])
    runs = runs[runs["status"].isin(["finished", "pruned"])]
    facts = curves.agg(["first", "last", "max", "count"]).reindex(runs["run_id"])
    facts = facts.set_axis(runs.index).join(runs[["env", "config_id"]])
    if spec.ranks_by_evaluation:
        facts["last"] = np.fmax(facts["last"], sign * runs[spec.objective])
    facts = facts.dropna()
    return bool(len(facts)) and all(_is_flat(own) for _, own in facts.groupby("env"))


def _is_flat(runs: pd.DataFrame) -> bool:
    """Whether no run on one env learnt, by the `first`, `last`, `max` and `count` of each curve."""
    starts, ends = (runs.groupby("config_id")[name] for name in ("first", "last"))
    if runs["count"].max() > 1 and runs[["first", "last", "max"]].stack().nunique() == 1:
        return True
    if runs["count"].max() < _POINTS_OF_A_CURVE:
        return False
    # Untrained runs show how far apart seeds lie by chance.
    beyond_chance = starts.max().min() + (starts.max() - starts.min()).max()
    gains = runs["last"] - runs["first"]
    return bool(ends.mean().max() <= beyond_chance and not gains.mean() > 2 * gains.sem())
