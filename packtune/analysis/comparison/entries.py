"""The folders of a comparison: each one's label, its winner, and the runs that judge it."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from packtune.analysis.display import plural
from packtune.analysis.measures import BROKEN
from packtune.analysis.ranking.counted_runs import counted_runs
from packtune.analysis.ranking.no_winner import NOTHING_IMPROVED
from packtune.analysis.report.labels import settings_in_words
from packtune.analysis.results.loading import Results
from packtune.errors import BadInput
from packtune.search_spaces.schema.spec import Spec


@dataclass(frozen=True)
class Entry:
    """One folder. Without `with_extension`, its runs count only up to the spec's own budget."""

    label: str
    results: Results
    with_extension: bool = True

    @property
    def spec(self) -> Spec:
        return self.results.spec

    @cached_property
    def winner(self) -> dict[str, Any]:
        """Rank 1's row of `configs`."""
        return dict(self.results.configs.iloc[0])

    @property
    def is_held_out(self) -> bool:
        """Whether the winner is judged on seeds that the search never saw."""
        return not pd.isna(self.winner["confirmed_objective"])

    @cached_property
    def runs(self) -> pd.DataFrame:
        """All configs' trained runs on the seeds that judge the winner. They show the noise."""
        frames = self.results.frames
        runs = frames.ranked if self.with_extension else frames.at_budget
        runs = counted_runs(self.spec, runs[runs["rerun"] == 0])
        has_trained = (runs["compared_steps"] > 0) | runs["status"].isin(BROKEN)
        return runs[has_trained & (runs["held_out"] == self.is_held_out)]

    def winners_runs(self, env: str) -> pd.DataFrame:
        """The winner's runs on one env, without those that broke."""
        runs = self.runs[self.runs["config_id"] == self.winner["config_id"]]
        return runs[(runs["env"] == env) & ~runs["status"].isin(BROKEN)]

    @property
    def budget(self) -> int | None:
        """The steps that each of the winner's runs was given, if its budget is one of steps."""
        given = [self.winner["paused_at"], self.with_extension and self.winner["extended_to"]]
        return next((int(steps) for steps in given if steps > 0), self.spec.stop.steps)

    @property
    def chosen_from(self) -> int:
        """How many configs luck on these seeds could have made the winner.

        Those are all that were tried on them, less those that it clearly beats.
        """
        configs = self.results.configs
        if self.is_held_out:
            return 1 + int(configs["tied_with_best"][configs["confirmed_objective"].notna()].sum())
        tried = (configs[["score", "objective"]].notna().any(axis=1) & ~configs["too_broken"]).sum()
        untested = tried - max(len(self.results.ranking.compared.values), 1)
        # A population is chosen from anew at each exchange.
        changes = (change for each in self.runs["schedule"] for change in each)
        if rounds := max((change["generation"] for change in changes), default=0):
            return int(tried * (rounds + 1))
        return 1 + int(configs["tied_with_best"].sum() + untested)

    @property
    def trainer(self) -> str:
        """The winner's algorithm, or the user's own trainer."""
        spec = self.spec
        own = spec.script.title if spec.script else spec.trainer or spec.rllib_config
        return own or self.winner["algorithm"]

    @property
    def settings(self) -> str:
        """The winner in words, such as 'PPO, preset fast, lr 0.001'."""
        searched = settings_in_words(self.spec, self.winner).split(", ")
        searched = searched[searched[0] == self.winner["algorithm"] :]
        if searched and self.results.has_schedules:
            searched[0] = f"a schedule that ends at {searched[0]}"
        preset = [f"preset {self.spec.preset}"] if self.spec.preset else []
        return ", ".join([self.trainer, *preset, *searched])


def entries_of(folders: Sequence[Results], labels: Sequence[str] = ()) -> list[Entry]:
    """Label the folders. Raises `BadInput` unless there are several, each with a final result."""
    if len(folders) < 2:
        raise BadInput("a comparison needs two folders or more; the last is the baseline")
    if labels and len(labels) != len(folders):
        raise BadInput(f"{plural(len(labels), 'label')} for {len(folders)} folders: give one each")
    if len({each.strip() for each in labels} - {""}) < len(labels):
        raise BadInput("each label must have some text, and differ from the others")
    if faults := list(_folder_faults(folders)):
        raise BadInput(*faults)
    entries = list(map(Entry, labels or _labels(folders), folders))
    shortest = min(filter(None, (each.budget for each in entries)), default=0)
    # At its spec's own budget, an extended winner still has its evaluation.
    return [replace(e, with_extension=(e.spec.stop.steps or -1) < shortest) for e in entries]


def _folder_faults(folders: Sequence[Results]) -> Iterator[str]:
    places = [e.location if "://" in e.location else os.path.realpath(e.location) for e in folders]
    for place, each in zip(places, folders, strict=True):
        if places.count(place) > 1:
            yield f"{place} is given twice"
        elif each.is_running:
            yield f"{each.location} is still running, so its winner may change"
        elif not each.complete:
            yield f"{each.location} is unfinished, so its winner may change; run it to its end"
        # That a method learns nothing is a result, and its best config stands for it.
        elif (reason := each.why_no_winner) and NOTHING_IMPROVED not in reason:
            yield f"{each.location} has no winner: {reason}"


def _labels(folders: Sequence[Results]) -> list[str]:
    """Each spec's name; where names clash, as many last parts of the path as tell them apart."""
    labels = [each.spec.name for each in folders]
    paths = [each.location.rstrip("/").split("/") for each in folders]
    for depth in range(1, max(map(len, paths)) + 1):
        counts = Counter(labels)
        labels = [
            label if counts[label] == 1 else "/".join(path[-depth:])
            for label, path in zip(labels, paths, strict=True)
        ]
    return labels
