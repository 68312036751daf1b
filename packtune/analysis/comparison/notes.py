"""The notes beneath a comparison: how its terms were made equal, and what remains unequal."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from packtune.analysis.comparison.terms import Terms
from packtune.analysis.display import first_few, plural, printable
from packtune.analysis.objectives.registry import objective_of
from packtune.analysis.ranking.counted_runs import ignores_seeds
from packtune.analysis.ranking.no_winner import UNEQUAL_STEPS, broken_runs
from packtune.analysis.statistics import MIN_SEEDS_FOR_INTERVAL


def notes(terms: Terms, frame: pd.DataFrame) -> list[str]:
    folders = frame[: len(terms.entries)]
    found = *_on_terms(terms), *_on_budgets(folders), *_on_each_folder(terms, folders)
    return [printable(each) for each in found]


def _on_terms(terms: Terms) -> Iterator[str]:
    entries, spec = terms.entries, terms.spec_for(terms.entries[-1])
    if others := [each for each in entries if each.spec.objective != terms.name]:
        ranked = " and ".join(f"{each.label} ranks by {each.spec.objective}" for each in others)
        yield f"All are compared by {terms.name}, though {ranked}."
    cuts = defaultdict(list)
    for env, steps in () if terms.is_evaluated else terms.cuts.items():
        cuts[steps, terms.steps_in_words(env)].append(env)
    for (steps, trained), alike in cuts.items():
        where = "" if alike == terms.envs else f" on {first_few(alike)}"
        yield f"All are read at {steps:,} steps{where}, since they trained unequally: {trained}."
    if terms.name == "steps_to_target":
        yield f"The target is a score of {terms.target:g}. A miss counts as one to two budgets."
    envs = dict.fromkeys(env for each in entries if each.spec.envs[1:] for env in each.spec.envs)
    if unshared := [env for env in envs if env not in terms.envs]:
        yield f"Not every folder has {first_few(unshared)}, so that is left out."
    if source := terms.ranges_from:
        if any(each.spec.score_ranges != source.spec.score_ranges for each in entries):
            yield f"All are normalised by the score_ranges of {source.label}."
    elif terms.envs[1:]:
        sign = "" if objective_of(spec).sign > 0 else ", negated so that higher is better"
        yield f"Without score_ranges, the envs are joined as the mean of sign(x) ln(1 + |x|){sign}."
    yield from (f"The task is taken as the same, though {e}." for e in terms.task_differences())
    own = [each for each in entries if not each.spec.trainer_kind.builds_envs]
    sources = {(each.trainer, each.spec.script and each.spec.script.score) for each in entries}
    if own and len(sources) > 1:
        labels = first_few([each.label for each in own])
        yield f"The results and steps of {labels} are as your own trainer reports them."
    elif len(sources) > 1 and not terms.is_evaluated:
        yield "Results in training include each algorithm's exploration; an evaluation's do not."


def _on_budgets(folders: pd.DataFrame) -> Iterator[str]:
    *others, baseline = folders.to_dict("records")
    for own in others:
        less, more = sorted([own, baseline], key=lambda each: each["search_steps"])
        if (ratio := more["search_steps"] / max(less["search_steps"], 1)) > UNEQUAL_STEPS:
            yield (
                f"The tuning budgets are unequal: the search of {more['label']} took "
                f"{ratio:,.1f} times as many env steps as that of {less['label']}."
            )


def _on_each_folder(terms: Terms, folders: pd.DataFrame) -> Iterator[str]:
    for entry, row in zip(terms.entries, folders.to_dict("records"), strict=True):
        label, spec, results = entry.label, entry.spec, entry.results
        if results.why_no_winner:
            yield f"{label} has no winner, so its rank 1 stands in: {results.why_no_winner}."
        if ignores_seeds(spec, results.frames.ranked):
            yield f"Every seed of {label} gave the same curve. For intervals, seed your trainer."
        elif row["seeds"] < MIN_SEEDS_FOR_INTERVAL:
            is_alone = len(results.configs) == 1 and not entry.is_held_out
            key = "seeds" if is_alone else "checks.confirm_seeds"
            yield (
                f"{label} has {plural(row['seeds'], 'seed')}, and an interval needs "
                f"{MIN_SEEDS_FOR_INTERVAL}: run it again with --set {key}=5."
            )
        if row["chosen_from"] > 1 and not entry.is_held_out:
            widened = ", and the intervals allow for that" if pd.notna(row["low"]) else ""
            yield (
                f"The winner of {label} is scored on the seeds that chose it from "
                f"{row['chosen_from']:,} candidates. That flatters it{widened}; "
                "checks.confirm_seeds adds held-out seeds."
            )
        if (broken := broken_runs(spec, entry.winner))[0]:
            yield f"In {label}, {broken[0]} of the winner's {broken[1]} runs broke."
        sources = {"start_from": spec.start_from} | (spec.search.model_extra or {})
        for key in filter(sources.get, ("start_from", "learn_from")):
            yield f"The budget of {label} leaves out the training behind its {key}."
