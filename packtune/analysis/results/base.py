"""A loaded sweep's frames, ranking and winner."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from packtune.analysis.ranking.configs import Ranking, rank
from packtune.analysis.ranking.no_winner import why_no_winner
from packtune.analysis.results.contents import Holdings
from packtune.analysis.results.frames import Frames
from packtune.search_spaces.schema.spec import Spec
from packtune.store.manifest import Manifest


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """What checks, reports and figures read of a sweep.

    `Sweep` adds the ways to show it, which are built on those.
    """

    location: str
    runs: pd.DataFrame
    history: pd.DataFrame
    _manifest: Manifest
    _spec: Spec
    _holdings: Holdings
    _frames: Frames

    @cached_property
    def _ranking(self) -> Ranking:
        return rank(self._spec, self._frames.ranked, self._searched_runs)

    @property
    def configs(self) -> pd.DataFrame:
        """A row for each config, best first."""
        return self._ranking.configs

    @property
    def best(self) -> pd.Series | None:
        """The winner's row of `configs`, or None where there is no winner."""
        return None if self._why_no_winner else self.configs.iloc[0]

    @cached_property
    def _why_no_winner(self) -> str | None:
        return why_no_winner(self._spec, self.configs, self._searched_runs, self.history)

    @cached_property
    def _configs_at_budget(self) -> pd.DataFrame:
        """`configs`, as if none had been extended."""
        if (runs := self._frames.at_budget) is self.runs:
            return self.configs
        return rank(self._spec, runs, self._searched_runs).configs

    @cached_property
    def _searched_runs(self) -> pd.DataFrame:
        """The search's own runs at the spec's budget. They set the scale of several envs."""
        runs = self._frames.at_budget
        return runs[(runs["rerun"] == 0) & ~runs["held_out"]]

    @property
    def spec(self) -> dict[str, Any]:
        """The resolved spec of the latest launch."""
        return self._manifest.spec

    @property
    def complete(self) -> bool:
        """Whether all that the spec asks for has been done, and the folder still holds it."""
        return self._holdings.is_complete
