"""Grid search and random search, which know all their configs at the start."""

from collections.abc import Iterator, Set

from packtune.search_spaces.configs import Config
from packtune.search_spaces.document import KeyPath
from packtune.search_spaces.spec import Spec
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.prepared import PreparedSweep
from packtune.sweeps.searches.base import SearchMethod
from packtune.worker.jobs import Job


class RandomSearch(SearchMethod):
    """Asks at once for every run of the configs that the spec was expanded into."""

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        super().__init__(prepared, ledger)
        self._configs = prepared.configs
        self._left = [Job(run, prepared.spec.stop) for run in prepared.runs]

    @property
    def configs(self) -> list[Config]:
        return self._configs

    def jobs(self, busy: Set[str]) -> list[Job]:
        jobs, self._left = self._left, []
        return self.ledger.missing(jobs)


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
