"""The notes beneath a ranking that only a user's own trainer needs."""

from collections.abc import Iterator

from packtune.analysis.ranking.copies import ignores_seeds
from packtune.analysis.report.display import ranks_in_words
from packtune.analysis.results.base import Results
from packtune.store.runs.scores import SCORED_EPISODES


def own_trainer_remarks(sweep: Results) -> Iterator[str]:
    spec, configs = sweep._spec, sweep.configs
    if spec.script:
        yield from _window_remarks(sweep)
    if configs["ended_early"].any():
        ranks = ranks_in_words(configs.index[configs["ended_early"]])
        yield (
            f"A config with a run that ended far short of its budget ranks after those that used "
            f"theirs, and meets no target: {ranks}."
        )
    if ignores_seeds(spec, sweep._frames.ranked):
        how = "{seed} in its command" if spec.script else "the run's seed"
        yield (
            "Every seed gave the same curve, so each config's runs count as one and have no "
            f"interval. Seed your trainer with {how}."
        )


def _window_remarks(sweep: Results) -> Iterator[str]:
    history, window = sweep.history[sweep.history["rerun"] == 0], sweep._spec.stop.window
    if not len(history) or not (window or SCORED_EPISODES in history):
        return
    counts = [window] if window else history.groupby("run_id")[SCORED_EPISODES].last().dropna()
    fewest, most = int(min(counts)), int(max(counts))
    span = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    what = "its latest report" if most == 1 else f"the mean of its latest {span} reports"
    why = "" if window else " That window follows from the reports, unless stop.window sets one."
    yield f"A run's score is {what}.{why}"
