"""The line of a report that people act on: which config won, how it did, and how sure that is."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from packtune.analysis.display import NO_SPREAD, numbers, plural, printable, ranges, ranks_in_words
from packtune.analysis.objectives.registry import fitness_sign, objective_of, objective_title
from packtune.analysis.ranking.counted_runs import ignores_seeds
from packtune.analysis.ranking.no_winner import NO_RESULT, broken_runs, nothing_improved
from packtune.analysis.report.labels import settings_in_words
from packtune.analysis.report.summary import OBJECTIVE, in_own_unit
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import MIN_SEEDS_FOR_INTERVAL
from packtune.analysis.uncertainty import MOST_SEEDS
from packtune.hyperparameters.parameter import with_prefix
from packtune.search_spaces.schema.spec import Spec


def answer(results: Results) -> str:
    """Write a line such as 'Best: lr 0.2, a clear win. Its score is 8.', or why none won."""
    if (reason := results.why_no_winner) == NO_RESULT and not results.complete:
        return "No config has a result yet."
    if reason:
        return printable(f"No winner{'' if results.complete else ' so far'}: {reason}.")
    spec, (best,) = results.spec, results.configs[:1].to_dict("records")
    is_open = not results.complete or best["status"] == "paused"
    settings = settings_in_words(spec, best)
    settings = f"a schedule that ends at {settings}" if results.has_schedules else settings
    standing, doubt = ("", "") if is_open else _certainty(results)
    sentences = [f"Best{' so far' if is_open else ''}: {settings}{standing}", _result(spec, best)]
    sentences.append("" if is_open else _gain(results))
    broken, runs = broken_runs(spec, best)
    if broken:
        sentences.append(f"{broken} of its {runs} runs broke, which checks.allow_broken allows")
    is_alone = len(results.configs) == 1 and not is_open
    if is_alone and nothing_improved(spec, best, results.searched_runs, results.history):
        sentences.append("That is no better than when it began")
    return printable(". ".join(filter(None, [*sentences, doubt])) + ".")


def _result(spec: Spec, config: Mapping[str, Any]) -> str:
    """The sentence on the winner's result, on held-out seeds if it has any."""
    seeds = ""
    if not pd.isna(config["confirmed_objective"]):
        config = {**config, **with_prefix(config, "confirmed_")}
        seeds = f" on {plural(int(config['seeds']), 'held-out seed')}"
    title, ends = objective_title(spec), pd.DataFrame([config], columns=OBJECTIVE)
    value, low, high = in_own_unit(spec, ends).iloc[0]
    if pd.isna(value):
        title = spec.training_column
        value, low, high = config[title], np.nan, np.nan
    result = f"Its {title} is {numbers([value])[0]}"
    if not spec.envs[1:] and (words := objective_of(spec).in_words(spec, config)):
        result = words
        low, high = np.round([max(low, 0), high]) if config["reached"] == 1 else [np.nan] * 2
    (interval,) = ranges([low], [high])
    spread = {"-": "", NO_SPREAD: " on every seed"}.get(interval, f" (95% interval {interval})")
    return result + (seeds if seeds and interval == NO_SPREAD else seeds + spread)


def _gain(results: Results) -> str:
    """The sentence on what the winner gains over the search's baseline, on held-out seeds."""
    spec, configs, guess = results.spec, results.configs, results.spec.first_guess
    if not guess or not (gain := results.ranking.gain):
        return ""
    baseline = "the untuned preset" if spec.preset else "the defaults"
    baseline = baseline if guess.is_preset else "the first guess"
    if configs["config_id"][0] == guess.baseline:
        if configs["confirmed_objective"].count() < 2:
            return f"That is {baseline}, since no other config has finished; give it more time"
        return f"That is {baseline}: the best of the other configs did no better on those seeds"
    (row,) = configs[configs["config_id"] == guess.baseline].to_dict("records")
    row |= with_prefix(row, "confirmed_")
    # Such a value may hold a penalty for misses, and a difference of it would measure nothing.
    if not spec.envs[1:] and (words := objective_of(spec).in_words(spec, row)):
        return f"For {baseline}: {words[0].lower()}{words[1:]}"
    theirs = row["objective"]
    (value,), (before,) = numbers([gain.value]), numbers([fitness_sign(spec) * theirs + 0.0])
    (interval,) = ranges([gain.low], [gain.high])
    spread = "" if interval in ("-", NO_SPREAD) else f" (95% interval {interval})"
    return f"The gain over {baseline}, which has {before}, is {value}{spread}"


def _certainty(results: Results) -> tuple[str, str]:
    """How sure the win is: a clause such as ', a clear win', and a sentence on the rivals."""
    spec, configs, compared = results.spec, results.configs, results.ranking.compared
    rivals = configs[configs["tied_with_best"]]
    if len(compared.values) < 2:
        return "", ""
    if ignores_seeds(spec, results.frames.ranked):
        doubt = "so if the trainer ignores its seed this may be luck"
        return "", f"Every seed gave the same curve, {doubt}"
    if not len(rivals):
        return ", a clear win", ""
    is_confirmed = not pd.isna(configs["confirmed_objective"][0])
    if spec.search.pools_results:
        # It tries many configs near its best, so more seeds would never leave just one.
        if is_confirmed:
            return "", f"{plural(len(rivals), 'other config')} may be as good"
        return ", but perhaps by luck", "To test it on fresh seeds, set checks.confirm_seeds: 5"
    values = configs["confirmed_objective" if is_confirmed else "objective"]
    if len(equals := rivals.index[values[rivals.index] == values[0]]):
        others = rivals.index.difference(equals)
        doubt = f"{ranks_in_words(others).capitalize()} may be as good" if len(others) else ""
        return f", in a tie with {ranks_in_words(equals)}", doubt
    key = "checks.confirm_seeds" if is_confirmed or results.has_schedules else "seeds"
    if not compared.has_noise:
        seeds = plural(int(compared.seeds[0]), "seed")
        return ", but perhaps by luck", (
            f"With {seeds} a lead cannot be told from noise; set {key} to "
            f"{MIN_SEEDS_FOR_INTERVAL} or more"
        )
    doubt = f"{ranks_in_words(rivals.index).capitalize()} may be as good"
    if not (seeds_needed := compared.seeds_to_settle()):
        outlook = f"even {MOST_SEEDS} seeds would probably not settle it"
        return ", but not clearly", f"{doubt}; {outlook}"
    setting = f"{key}: {seeds_needed}"
    if key != "seeds" and (furthest := rivals["search_rank"].max()) > spec.checks.finalists:
        setting += f", checks.finalists: {furthest}"
    more = plural(seeds_needed - int(compared.seeds[0]), "more seed")
    return ", but not clearly", f"{doubt}; about {more} would probably settle it ({setting})"
