"""The notes beneath a ranking, on how to read it and where it may mislead."""

import math
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from packtune.analysis.code_versions import version_remarks
from packtune.analysis.comparisons import probability_better
from packtune.analysis.display import first_few, plural, printable
from packtune.analysis.objectives.registry import incomparable_returns, objective_of
from packtune.analysis.statistics import MIN_SEEDS_FOR_INTERVAL
from packtune.analysis.summary import RANKED, has_unequal_iterations
from packtune.analysis.sweep import Sweep

# Runs whose shares of a time budget differ by more than this factor were not treated alike.
_UNEQUAL = 1.05


def remarks(sweep: Sweep) -> list[str]:
    """Notes on how to read the ranking, such as ties or too few seeds."""
    spec, configs = sweep._spec, sweep.configs
    lines = [*version_remarks(sweep), *filter(None, [incomparable_returns(spec)])]
    if configs["objective"].notna().any():
        objective = objective_of(spec)
        is_reversed = objective.sign < 0 and not spec.envs[1:] and not objective.ranked_columns()
        order = "; lower is better" if is_reversed else ""
        lines.append(f"{RANKED} marks the columns that the ranking follows{order}.")
    lines += [*_scale_remarks(sweep), *_budget_remarks(sweep), *_time_remarks(sweep)]
    if remark := objective_of(spec).remark(spec):
        lines.append(remark)
    if configs["confirmed_score"].notna().any():
        seeds = plural(len(spec.held_out_seeds), "seed")
        lines.append(f"The finalists are ranked on {seeds} that the search never saw (confirmed).")
    if len(spec.seeds) < MIN_SEEDS_FOR_INTERVAL:
        lines.append(f"Too few seeds for an interval, which needs {MIN_SEEDS_FOR_INTERVAL}.")
    if 0 < spec.checks.confirm_seeds < MIN_SEEDS_FOR_INTERVAL:
        lines.append(
            f"Too few held-out seeds for an interval, which needs {MIN_SEEDS_FOR_INTERVAL}."
        )
    if tied := [str(index + 1) for index in configs.index[configs["tied_with_best"]]]:
        ranks = first_few(tied, 10)
        overlap = f"their intervals of {spec.objective.replace('_', ' ')} overlap"
        lines.append(f"Rank 1 cannot be told apart from rank {ranks}: {overlap}.")
    is_pair = len(configs) > 1 and configs["extended_to"][:2].nunique(dropna=False) == 1
    if is_pair and (configs["status"][:2] == "finished").all() and len(spec.seeds) > 1:
        chance = probability_better(sweep, *configs["config_id"][:2])
        if not pd.isna(chance):
            lines.append(f"A seed of rank 1 beats a seed of rank 2 in {chance:.0%} of pairs.")
    return list(map(printable, lines))


def _scale_remarks(sweep: Sweep) -> Iterator[str]:
    spec = sweep._spec
    if not spec.envs[1:]:
        return
    scale = "between the low and high of score_ranges"
    if not spec.score_ranges:
        scale = (
            "between the worst and the best of the search's runs on that env, which makes small "
            "differences look large; score_ranges fixes the ends"
        )
    yield (
        f"Configs rank by the interquartile mean over seeds and {len(spec.envs)} envs, with seeds "
        f"resampled within each env for the interval. Each run is normalised from 0 to 1 {scale}."
    )
    if not sweep.configs["objective"].dropna().between(-1, 2).all():
        yield f"Some values lie far outside score_ranges, which must be those of {spec.objective}."


def _time_remarks(sweep: Sweep) -> Iterator[str]:
    configs, spec = sweep.configs, sweep._spec
    if not (paused := configs["status"] == "paused").any():
        return
    outlook = "Raise search.seconds to go on."
    if (configs["status"] == "finished").any():
        count = plural(int(paused.sum()), "config")
        yield f"The search's time ran out on {count}, which rank after the finished. {outlook}"
        return
    if configs["score"].isna().all():
        return
    by = ""
    if configs["objective"].isna().all():
        by = f" by {spec.training_column}, as none has {spec.objective} yet"
        instead = spec.search.model_copy(update={"objective": spec.training_column})
        yield from filter(None, [incomparable_returns(replace(spec, search=instead))])
    yield (
        f"The search's time ran out before any config finished. The furthest are compared at "
        f"{configs['paused_at'].max():,.0f} steps{by}. {outlook}"
    )


def _budget_remarks(sweep: Sweep) -> Iterator[str]:
    """Sentences on budgets that did not give every run the same."""
    stop, runs = sweep._spec.stop, sweep._holdings.originals
    for steps, count in sweep.configs["extended_to"].value_counts().sort_index().items():
        yield (
            f"Extended to {steps:,.0f} steps: {plural(count, 'config')}. Only equal budgets are "
            "ranked against each other, and the longest come first."
        )
    if broke := int((sweep._frames.ranked["status"] != sweep.runs["status"]).sum()):
        yield (
            f"{plural(broke, 'run')} broke when extended, so their configs rank at the spec's "
            "budget."
        )
    if has_unequal_iterations(sweep):
        yield (
            "The budgets were unequal: the configs' iterations differ in size, and so did their "
            "steps. For a fair ranking, use stop.steps."
        )
    is_cut = (runs["compared_steps"] < runs["steps"]) & runs["paused_at"].isna()
    if stop.steps and sweep._spec.searches_batch_size and is_cut.any():
        pruned = ", and pruned runs at their rung" if runs["pruned_at"].notna().any() else ""
        yield f"Batch sizes may differ, so scores are read at {stop.steps:,} steps{pruned}."
    timed = runs[(runs["seconds"] >= (stop.seconds or math.inf)) & runs["extended_to"].isna()]
    # The mean size of the stacks in which a run trained.
    sharing = timed["seconds"] / timed["trial_seconds"]
    if sharing.max() > _UNEQUAL * sharing.min():
        yield (
            f"The budgets were unequal: stop.seconds counts a whole stack's time, which "
            f"{sharing.min():.3g} to {sharing.max():.3g} runs shared. They took "
            f"{timed['steps'].min():,} to {timed['steps'].max():,} steps. For a fair ranking, use "
            "stop.steps, or set packing.max_stack to 1."
        )
