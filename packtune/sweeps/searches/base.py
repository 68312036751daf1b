"""The contract of a search method: the keys of `search` that it takes, and which runs come next."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Set
from typing import ClassVar, NamedTuple

from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.reading.document import Remark
from packtune.search_spaces.schema.sections import Search
from packtune.search_spaces.schema.spec import FirstGuess, Spec
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.worker.jobs import Job

Faults = Iterable[Remark]
"""Messages for the user, each with the key of the spec that it is about."""


class ExpectedRuns(NamedTuple):
    """Some of a search's training: so many `runs` at once, each for this `part` of its budget.

    The search does that `times` over, one after another.
    """

    runs: int
    part: float = 1.0
    times: float = 1.0


class SearchMethod(ABC):
    """Decides which runs a sweep trains, given the results that its folder holds.

    The driver makes one for each launch, and calls `jobs` at the start and whenever a trial has
    ended. A resumed sweep must take the same decisions, so a method either stores them in the
    folder or derives them from the stored runs alone. The class methods check a spec beforehand.
    """

    keys: ClassVar[type[Search]] = Search
    """The schema of its `search` section. To add keys, subclass `Search`, with defaults."""
    is_adaptive: ClassVar[bool] = False
    """Whether later configs depend on earlier results. If so, a stored sweep may change neither
    its space nor any key of `search` other than its budgets."""
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """Further keys of the spec that a stored sweep may not change, since decisions rest on them."""

    ends_between_runs: ClassVar[bool] = False
    """Whether `search.seconds` should begin no run that cannot finish, rather than pause it."""
    first_guess: FirstGuess | None = None
    """Where it began, if the ranking should know."""

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        self.spec, self.ledger = prepared.spec, ledger
        self.repairs: list[str] = []
        """A line for the user on each stored decision that was lost, and has been taken again."""

    @classmethod
    def spec_faults(cls, spec: Spec, faulty: Set[str]) -> Faults:
        """Why this method refuses a spec. `faulty` names the entries that did not validate."""
        if not (spec.search.samples or spec.search.seconds):
            method = spec.search.method
            yield ("search", "samples"), f"is required by method {method}, unless it has seconds"

    @classmethod
    def config_faults(cls, spec: Spec, configs: Sequence[Config]) -> Faults:
        """Why it refuses a valid spec, where that shows only in the first samples' configs."""
        return ()

    @classmethod
    def warnings(cls, spec: Spec, configs: Sequence[Config]) -> Faults:
        """What the user should know before these configs are trained under this method."""
        return ()

    @classmethod
    def runs_at_once(cls, spec: Spec) -> int | None:
        """The most runs that it asks for at a time, for the plan. None if it asks for all."""
        return None

    @classmethod
    def expected_runs(cls, spec: Spec, runs: int) -> Iterable[ExpectedRuns]:
        """The training that it expects, for the estimate of the sweep's time.

        `runs` counts those of the prepared configs. The estimate itself applies `search.seconds`.
        """
        count = min(cls.runs_at_once(spec) or runs, runs)
        return [ExpectedRuns(count, times=math.inf if spec.search.is_open_ended else runs / count)]

    @property
    @abstractmethod
    def configs(self) -> list[Config]:
        """The configs that it has asked for so far, those of earlier launches included."""

    @property
    def run_groups(self) -> list[list[Run]]:
        """The runs that it has asked for so far, in the groups that give one result."""
        return [config.runs(self.spec.seeds) for config in self.configs]

    @abstractmethod
    def jobs(self, busy: Set[str]) -> list[Job]:
        """The jobs to start now. `busy` holds the keys of the queued and training runs.

        The search is over when there are neither. `ledger.job` makes a run's job, and
        `ledger.missing` drops those whose results the folder holds.
        """


def why_unsaved(configs: Sequence[Config]) -> str | None:
    """Why the envs of one of these configs cannot be saved, which makes each pause inexact."""
    return next(filter(None, (config.env.facts.why_unsaved for config in configs)), None)
