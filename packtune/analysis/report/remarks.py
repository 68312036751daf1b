"""The notes beneath a ranking, on how to read it and where it may mislead.

To add one, write a function that yields its sentences, and list it in `REMARKS`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from packtune.analysis.checks.code_versions import version_remarks
from packtune.analysis.display import plural, printable, ranks_in_words
from packtune.analysis.objectives.registry import (
    fitness_sign,
    incomparable_returns,
    is_log_scaled,
    objective_of,
)
from packtune.analysis.ranking.counted_runs import ignores_seeds
from packtune.analysis.report.front import front_remarks
from packtune.analysis.report.games import game_remarks
from packtune.analysis.report.parameters import parameter_remarks
from packtune.analysis.report.side_effects import side_effects
from packtune.analysis.report.summary import RANKED
from packtune.analysis.results.comparisons import samples_to_compare
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import MIN_SEEDS_FOR_INTERVAL, probability_of_improvement
from packtune.store.runs.scores import SCORED_EPISODES

_MUCH_OF_TRAINING, _MOST_TWINS = 0.4, 3


def remarks(results: Results) -> list[str]:
    return [printable(line) for remark in REMARKS for line in remark(results)]


def _ranked_column_remarks(results: Results) -> Iterator[str]:
    spec = results.spec
    yield from filter(None, [incomparable_returns(spec)])
    if results.configs["objective"].notna().any():
        is_reversed = fitness_sign(spec) < 0 and not objective_of(spec).ranked_columns()
        order = "; lower is better" if is_reversed else ""
        yield f"{RANKED} marks the columns that the ranking follows{order}."


def _scale_remarks(results: Results) -> Iterator[str]:
    spec = results.spec
    if not spec.envs[1:]:
        return
    if not objective_of(spec).pools_envs:
        yield f"Configs rank by the mean of their {spec.objective} over {len(spec.envs)} envs."
        return
    if is_log_scaled(spec, objective_of(spec)):
        yield (
            f"Configs rank by the mean over {len(spec.envs)} envs of sign(x) ln(1 + |x|), so the "
            "same ratio counts alike on each. To weigh the envs by their ranges, give score_ranges."
        )
        return
    scale = "the low and high of score_ranges"
    if not spec.score_ranges:
        scale = "the worst and the best of the search's runs on that env"
        scale += "; score_ranges fixes the ends"
    yield (
        f"Configs rank by the interquartile mean over seeds and {len(spec.envs)} envs. Each run is "
        f"normalised from 0 to 1 between {scale}."
    )
    if not results.configs["objective"].dropna().between(-1, 2).all():
        yield f"Some values lie far outside score_ranges, which must be those of {spec.objective}."


def _budget_remarks(results: Results) -> Iterator[str]:
    """Explain how runs are compared where they trained for different numbers of steps."""
    stop, runs = results.spec.stop, results.originals
    for steps, count in results.configs["extended_to"].value_counts().sort_index().items():
        yield (
            f"Extended to {steps:,.0f} steps: {plural(count, 'config')}. Only equal budgets are "
            "ranked against each other, and the longest come first."
        )
    if broke := int((results.frames.ranked["status"] != results.runs["status"]).sum()):
        count = plural(broke, "run")
        yield f"{count} broke when extended, so their configs rank at the spec's budget."
    is_cut = (runs["compared_steps"] < runs["steps"]) & runs["paused_at"].isna()
    if stop.steps and results.spec.searches_batch_size and is_cut.any():
        pruned = ", and pruned runs where they stopped" if runs["pruned_at"].notna().any() else ""
        yield f"Batch sizes may differ, so scores are read at {stop.steps:,} steps{pruned}."
    elif results.spec.is_timed and is_cut.any():
        yield (
            "The machine's load gave configs of the same speed unequal steps, so their scores are "
            "read at the last step that all of them reached."
        )


def _time_remarks(results: Results) -> Iterator[str]:
    configs, spec = results.configs, results.spec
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


def _objective_remarks(results: Results) -> Iterator[str]:
    spec = results.spec
    if spec.ranks_by_evaluation and not spec.search.objective:
        yield (
            f"Exploration differs with {' and '.join(spec.varied_exploration)}, so configs rank by "
            "the return of their final greedy policies. score is the return while exploring."
        )
    if spec.search.pools_results:
        yield (
            f"Most configs have one seed, so they rank by predicted: a cautious estimate of "
            f"{spec.objective} from all runs near them."
        )
    else:
        yield from filter(None, [objective_of(spec).remark(spec)])


def _held_out_remarks(results: Results) -> Iterator[str]:
    if results.configs["confirmed_score"].notna().any():
        seeds = plural(len(results.spec.held_out_seeds), "seed")
        yield f"The finalists are ranked on {seeds} that the search never saw (confirmed)."
        yield from _baseline_remarks(results)
    if 0 < results.spec.checks.confirm_seeds < MIN_SEEDS_FOR_INTERVAL:
        yield f"Too few held-out seeds for an interval, which needs {MIN_SEEDS_FOR_INTERVAL}."


def _baseline_remarks(results: Results) -> Iterator[str]:
    """Explain a baseline that its held-out seeds alone have lifted above the search's others."""
    configs, guess = results.configs, results.spec.first_guess
    is_lifted = configs["confirmed_score"].notna() & (configs["search_rank"] > configs.index + 1)
    is_lifted &= configs["search_rank"] > results.spec.checks.finalists + 1
    for row in configs.index[is_lifted & (configs["config_id"] == (guess and guess.baseline))]:
        yield (
            f"Rank {row + 1} is the baseline, which is confirmed to measure the gain. In the "
            f"search it came in place {configs['search_rank'][row]:,}."
        )


def _pruning_remarks(results: Results) -> Iterator[str]:
    spec, configs = results.spec, results.configs
    if spec.search.pools_results and (count := int((configs["status"] == "pruned").sum())):
        lack = f"no {spec.objective}" if objective_of(spec).is_of_last_policy else "no prediction"
        yield (
            f"{plural(count, 'config')} fell behind in training and stopped early (pruned). Such "
            f"a config has {lack}, and its score is from where it stopped."
        )


def _breakage_remarks(results: Results) -> Iterator[str]:
    configs = results.configs
    demoted = configs["too_broken"] & configs["objective"].notna()
    if demoted.any() and not demoted[0]:
        yield (
            f"A config whose runs broke ranks after the sound ones, whatever its value: "
            f"{ranks_in_words(configs.index[demoted])}. checks.allow_broken would let it win."
        )


def _window_remarks(results: Results) -> Iterator[str]:
    """Warn if rank 1's score averages over so much of its training that it hides the end."""
    spec, runs, shares = results.spec, results.searched_runs, []
    if spec.script and not spec.stop.window:
        return  # Its window is stated in any case.
    if spec.stop.window == 1 or objective_of(spec).is_of_last_policy or not len(results.configs):
        return
    runs = runs[runs["config_id"] == results.configs["config_id"][0]]
    for _, own in results.history_of(runs).groupby("run_id"):
        last = own.iloc[-1]
        counted = spec.stop.window or last.get(SCORED_EPISODES, 0)
        ends = own.drop_duplicates("episodes")
        before = np.interp(last["episodes"] - counted, [0, *ends["episodes"]], [0, *ends["steps"]])
        shares += [1 - before / last["steps"]] if last["episodes"] else []
    if shares and (share := sum(shares) / len(shares)) > _MUCH_OF_TRAINING:
        advice = "Leave out stop.window" if spec.stop.window else "Train for longer"
        advice = "Name evaluation.score as objective" if spec.has_first_defaults else advice
        yield (
            f"The score's window spans the last {share:.0%} of rank 1's training, so it lags "
            f"behind the final policy. {advice} to score the end."
        )


def _twin_remarks(results: Results) -> Iterator[str]:
    """Point out configs that trained identically, so that what differs in them had no effect."""
    runs, configs = results.searched_runs, results.configs
    ranks = pd.Series(configs.index, configs["config_id"])
    runs = runs[(runs["status"] == "finished") & ~runs["schedule"].map(bool).astype(bool)]
    twins = defaultdict(list)
    for config_id, fingerprints in runs.groupby("config_id")["fingerprint"].agg(tuple).items():
        twins[fingerprints].append(ranks[config_id])
    has_weights = results.spec.trainer_kind.hashes_weights
    how = "trained bit for bit alike" if has_weights else "gave the same scores"
    for rows in sorted(sorted(each) for each in twins.values() if each[1:])[:_MOST_TWINS]:
        values = configs.loc[rows, results.spec.searched].map(repr)
        names = " and ".join(values.columns[values.nunique() > 1]) or "what differs"
        yield f"{ranks_in_words(rows).capitalize()} {how}, so {names} made no difference there."


def _script_window_remarks(results: Results) -> Iterator[str]:
    history, window = results.history, results.spec.stop.window
    if not results.spec.script or not (window or SCORED_EPISODES in history):
        return
    if not len(history := history[history["rerun"] == 0]):
        return
    counts = [window] if window else history.groupby("run_id")[SCORED_EPISODES].last().dropna()
    fewest, most = int(min(counts)), int(max(counts))
    span = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    what = "its latest report" if most == 1 else f"the mean of its latest {span} reports"
    why = "" if window else " That window follows from the reports, unless stop.window sets one."
    yield f"A run's score is {what}.{why}"


def _users_trainer_remarks(results: Results) -> Iterator[str]:
    spec, configs = results.spec, results.configs
    if configs["ended_early"].any():
        ranks = ranks_in_words(configs.index[configs["ended_early"]])
        yield (
            f"A config with a run that ended far short of its budget ranks after those that used "
            f"theirs, and meets no target: {ranks}."
        )
    if ignores_seeds(spec, results.frames.ranked):
        how = "{seed} in its command" if spec.script else "the run's seed"
        yield (
            "Every seed gave the same curve, so each config's runs count as one and have no "
            f"interval. Seed your trainer with {how}."
        )


def _side_effect_remarks(results: Results) -> list[str]:
    runs, settings = results.searched_runs, results.frames.settings
    trained = runs[runs["status"] != "skipped"].drop_duplicates(["config_id", "env"])
    configs = trained[["config_id", "env", "algorithm", "engine"]].to_dict("records")
    values = (settings[each.pop("config_id")][each["env"]] | each for each in configs)
    return side_effects(results.spec, values)


def _head_to_head_remarks(results: Results) -> Iterator[str]:
    top = results.configs[:2]
    is_sound = (top["status"] == "finished") & ~top["ended_early"] & (top["seeds"] > 1)
    if is_sound.sum() < 2 or top["extended_to"].nunique(dropna=False) > 1 or results.why_no_winner:
        return
    chance = probability_of_improvement(*samples_to_compare(results, list(top["config_id"])))
    if not pd.isna(chance):
        beats = "ranks above" if results.spec.self_play else "beats"
        yield f"A seed of rank 1 {beats} a seed of rank 2 in {chance:.0%} of pairs."


REMARKS: list[Callable[[Results], Iterable[str]]] = [
    version_remarks,
    _ranked_column_remarks,
    _scale_remarks,
    _budget_remarks,
    _time_remarks,
    _objective_remarks,
    game_remarks,
    _pruning_remarks,
    _held_out_remarks,
    front_remarks,
    _breakage_remarks,
    _window_remarks,
    _twin_remarks,
    _script_window_remarks,
    _users_trainer_remarks,
    _side_effect_remarks,
    _head_to_head_remarks,
    parameter_remarks,
]
