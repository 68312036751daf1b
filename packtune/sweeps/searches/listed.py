"""Grid search and random search, whose configs do not depend on any result."""

from collections.abc import Set
from itertools import islice
from typing import Annotated

from pydantic import Field

from packtune.hyperparameters.values import Count
from packtune.search_spaces.configs import Config
from packtune.search_spaces.expansion import most_samples, new_configs
from packtune.search_spaces.schema.sections import Search
from packtune.search_spaces.schema.spec import Spec
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.base import Faults, SearchMethod
from packtune.worker.jobs import Job


class BatchKeys(Search):
    """`batch` is the number of samples that are asked for together."""

    batch: Annotated[Count, Field(le=10_000)] = 8

    @property
    def first_samples(self) -> int:
        return self.batch if self.is_open_ended else super().first_samples


class GridKeys(BatchKeys):
    """A grid has an end, however many seconds it is given."""

    @property
    def is_open_ended(self) -> bool:
        return False


class RandomSearch(SearchMethod):
    """Asks at once for every run of the configs that the spec was expanded into.

    Under `search.seconds` it asks for a batch of configs at a time, and at most two are under way.
    So whole configs finish in turn, and it can draw further ones for as long as there is time.
    """

    keys = BatchKeys

    @classmethod
    def spec_faults(cls, spec: Spec, faulty: Set[str]) -> Faults:
        yield from _batch_faults(spec)
        yield from super().spec_faults(spec, faulty)

    @classmethod
    def runs_at_once(cls, spec: Spec) -> int | None:
        return BatchKeys.of(spec).batch * spec.runs_of_a_config if spec.search.seconds else None

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        super().__init__(prepared, ledger)
        spec, self._configs, self._asked = prepared.spec, list(prepared.configs), 0
        self._full_batch = BatchKeys.of(spec).batch
        first, most = spec.search.first_samples, most_samples(spec)
        self._draws = islice(new_configs(prepared.space), first, most) if most > first else iter(())
        stored = {record.config_id for record in ledger.records.values()}
        unknown = stored - {config.config_id for config in self._configs}
        # A stored config that the spec asks for follows at most two batches that never began.
        for added in islice(self._draws, len(stored) + 2 * self._full_batch) if unknown else ():
            self._configs += added
            if not (unknown := unknown - {config.config_id for config in added}):
                break

    @property
    def configs(self) -> list[Config]:
        return self._configs

    def jobs(self, busy: Set[str]) -> list[Job]:
        spec = self.spec
        while len(busy) <= self._batch * spec.runs_of_a_config and (
            configs := self._next_configs()
        ):
            runs = (run for config in configs for run in config.runs(spec.seeds))
            if jobs := self.ledger.missing(map(self.ledger.job, runs)):
                return jobs
        return []

    @property
    def _batch(self) -> int:
        """How many configs to ask for next.

        Several envs train one after another, so there the first batches are small and end early.
        """
        spec = self.spec
        if not spec.search.seconds:
            return len(self._configs)
        return min(self._full_batch, self._asked + 1) if spec.envs[1:] else self._full_batch

    def _next_configs(self) -> list[Config]:
        count = self._batch
        while len(self._configs) < self._asked + count and (added := next(self._draws, None)):
            self._configs += added
        configs = self._configs[self._asked : self._asked + count]
        self._asked += len(configs)
        return configs


class GridSearch(RandomSearch):
    """Trains every combination of the `grid` values: a random search with nothing to sample."""

    keys = GridKeys

    @classmethod
    def spec_faults(cls, spec: Spec, faulty: Set[str]) -> Faults:
        yield from _batch_faults(spec)
        for name in (
            n for n, axis in spec.params.items() if axis.sampled and n not in spec.builtin
        ):
            advice = "name another search.method, or use grid"
            reason = f"{spec.params[name].form} is sampled, and a grid search samples nothing"
            yield ("params", name), f"{reason}; {advice}"
        if spec.builtin:
            yield ("search", "space"), "it has ranges, and a grid search samples nothing"
        if spec.search.samples:
            yield ("search", "samples"), "a grid search takes no samples"


def _batch_faults(spec: Spec) -> Faults:
    if BatchKeys.of(spec).batch != BatchKeys().batch and not spec.search.seconds:
        yield ("search", "batch"), "needs 'method: optuna', or search.seconds"
