"""Grid search and random search, whose configs do not depend on any result."""

from collections.abc import Iterator, Set
from itertools import islice

from packtune.search_spaces.configs import Config
from packtune.search_spaces.expansion import first_samples, most_samples, new_configs
from packtune.search_spaces.reading.document import KeyPath
from packtune.search_spaces.schema.spec import Spec
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.base import SearchMethod
from packtune.worker.jobs import Job


class RandomSearch(SearchMethod):
    """Asks at once for every run of the configs that the spec was expanded into.

    Under `search.seconds` it asks for a batch of configs at a time, and at most two are under way.
    So whole configs finish in turn, and it can draw further ones for as long as there is time.
    """

    @classmethod
    def runs_at_once(cls, spec: Spec) -> int | None:
        return spec.search.batch * spec.runs_of_a_config if spec.search.seconds else None

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        super().__init__(prepared, ledger)
        spec, self._configs, self._asked = prepared.spec, list(prepared.configs), 0
        first, most = first_samples(spec), most_samples(spec)
        self._draws = islice(new_configs(prepared.space), first, most) if most > first else iter(())
        stored = {record.config_id for record in ledger.records.values()}
        unknown = stored - {config.config_id for config in self._configs}
        # A stored config that the spec asks for follows at most two batches that never began.
        for added in islice(self._draws, len(stored) + 2 * spec.search.batch) if unknown else ():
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
        """Envs train one after another, so small batches come first and give an early result."""
        spec = self.spec
        if not spec.search.seconds:
            return len(self._configs)
        return min(spec.search.batch, self._asked + 1) if spec.envs[1:] else spec.search.batch

    def _next_configs(self) -> list[Config]:
        count = self._batch
        while len(self._configs) < self._asked + count and (added := next(self._draws, None)):
            self._configs += added
        configs = self._configs[self._asked : self._asked + count]
        self._asked += len(configs)
        return configs


class GridSearch(RandomSearch):
    """Asks for all its runs at once, as `RandomSearch` does, but allows no sampled parameter."""

    @classmethod
    def spec_faults(cls, spec: Spec, faulty: Set[str]) -> Iterator[tuple[KeyPath, str]]:
        for name, axis in spec.params.items():
            if axis.sampled:
                advice = "add 'search: {method: random, samples: N}' or use grid"
                yield (
                    ("params", name),
                    f"{axis.form} is sampled, and a grid search samples nothing; {advice}",
                )
        if spec.search.samples:
            yield ("search", "samples"), "a grid search takes no samples"
