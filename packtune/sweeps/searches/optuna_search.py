"""The search of `method: optuna`. Optuna itself is imported only once a batch is suggested."""

import math
from collections.abc import Iterator, Set
from typing import TYPE_CHECKING

from packtune.analysis.measures import BROKEN
from packtune.analysis.objectives.registry import objective_of
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.document import KeyPath
from packtune.search_spaces.expansion import cross_with_grid, grid_size
from packtune.search_spaces.spec import Spec
from packtune.store.batches import Batch, read_batches
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.prepared import PreparedSweep
from packtune.sweeps.searches.base import SearchMethod
from packtune.worker.jobs import Job

if TYPE_CHECKING:
    from packtune.search_spaces.studies import ConfigResult


class OptunaSearch(SearchMethod):
    """Asks Optuna for a batch of configs at a time, with successive halving within each batch.

    Each decision waits for a fixed set of results, and uses no others. So the order in which trials
    end, and with it the number of cores, changes nothing.
    """

    is_adaptive = True
    options = ("sampler", "batch", "overlap", "halving")

    @classmethod
    def spec_faults(cls, spec: Spec, faulty: Set[str]) -> Iterator[tuple[KeyPath, str]]:
        yield from super().spec_faults(spec, faulty)
        if not faulty and not any(axis.sampled for axis in spec.params.values()):
            yield ("search", "method"), "optuna needs a sampled parameter"
        if spec.search.halving and spec.search.sampler == "gp":
            yield ("search", "sampler"), "gp cannot learn from pruned configs; use tpe with halving"
        if spec.search.halving and not spec.stop.steps and "stop" not in faulty:
            yield ("search", "halving"), "needs stop.steps to place its rungs"

    @classmethod
    def runs_at_once(cls, spec: Spec) -> int:
        return spec.search.batch * grid_size(spec) * len(spec.seeds)

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        super().__init__(prepared, ledger)
        self._space = prepared.space
        self._batches: list[Batch] = []
        self._members: list[list[tuple[Config, dict[str, object]]]] = []
        self._taken: set[str] = set()
        self._active: list[Batch] = []
        self._used_up = False
        for batch in read_batches(ledger.folder.storage):
            self._adopt(batch)

    def _adopt(self, batch: Batch) -> None:
        members = []
        for sample in batch.samples:
            for config in cross_with_grid(self._space, sample):
                if config.config_id not in self._taken:
                    self._taken.add(config.config_id)
                    members.append((config, sample))
        self._batches.append(batch)
        self._members.append(members)
        self._active.append(batch)

    @property
    def configs(self) -> list[Config]:
        return [config for members in self._members for config, _ in members]

    def _runs(self, config: Config) -> list[Run]:
        return config.runs(self.spec.seeds)

    def jobs(self, busy: Set[str]) -> list[Job]:
        jobs: list[Job] = []
        for batch in list(self._active):
            runs = (run for config, _ in self._members[batch.index] for run in self._runs(config))
            if not any(run.key in busy for run in runs):
                jobs += self._advance(batch)
        while new := self._next_batch():
            jobs += self._advance(new)
        return jobs

    def _advance(self, batch: Batch) -> list[Job]:
        """Returns a batch's missing jobs, after taking each decision whose results are all in."""
        configs = [config for config, _ in self._members[batch.index]]
        while True:
            rung = batch.rungs[0] if batch.rungs else None
            wanted = [
                Job(run, self.spec.stop, pause_at=batch.pruned.get(config.config_id, rung))
                for config in configs
                for run in self._runs(config)
            ]
            if jobs := self.ledger.missing(wanted):
                return jobs
            if not batch.over:
                self._decide(batch, configs)
            for job in wanted:
                record = self.ledger.records[job.run.key]
                if job.run.config.config_id in batch.pruned and record.status == "running":
                    self.ledger.settle(job.run, status="pruned", pruned_at=job.pause_at)
            if batch.over:
                self._active.remove(batch)
                return []

    def _decide(self, batch: Batch, configs: list[Config]) -> None:
        """Score a batch's surviving configs. Prune the worst at a rung, or else end the batch."""
        alive = [config for config in configs if config.config_id not in batch.pruned]
        batch.values |= self._values(alive)
        if batch.rungs:
            assert self.spec.search.halving is not None
            rung = batch.rungs.pop(0)
            possible = [
                c.config_id for c in alive if not c.refusals and not self._too_early_to_judge(c)
            ]
            possible.sort(key=lambda name: (batch.values[name] is None, -(batch.values[name] or 0)))
            kept = math.ceil(len(possible) / self.spec.search.halving.factor)
            batch.pruned |= dict.fromkeys(possible[kept:], rung)
        else:
            batch.over = True
        batch.write(self.ledger.folder.storage)

    def _too_early_to_judge(self, config: Config) -> bool:
        """Whether no seed of a config has finished an episode or broken yet.

        Such a config is not pruned, since it may be the best of all.
        """
        records = [self.ledger.records[run.key] for run in self._runs(config)]
        return all(record.score is None and record.status not in BROKEN for record in records)

    def _values(self, configs: list[Config]) -> dict[str, float | None]:
        """Each config's objective over its seeds, in which a broken run counts against it."""
        columns = self.ledger.columns([run for config in configs for run in self._runs(config)])
        seeds = len(self.spec.seeds)
        objective = objective_of(self.spec)
        utilities, found = objective.utilities(self.spec, columns).reshape(-1, seeds), {}
        for index, config in enumerate(configs):
            statuses = set(columns["status"][index * seeds : (index + 1) * seeds])
            value = float(objective.aggregate(utilities[index]))
            has_result = statuses - {*BROKEN, "skipped"} and math.isfinite(value)
            found[config.config_id] = value if has_result else None
        return found

    def _next_batch(self) -> Batch | None:
        search, index = self.spec.search, len(self._batches)
        left = (search.samples or 0) - sum(len(batch.samples) for batch in self._batches)
        seen = self._batches[: max(index - search.overlap, 0)]
        if left <= 0 or self._used_up or not all(batch.over for batch in seen):
            return None
        from packtune.search_spaces.studies import suggest

        count = min(search.batch, left)
        samples = suggest(self._space, index, count, self.results(seen), self._taken)
        self._used_up = len(samples) < count
        if not samples:
            return None
        batch = Batch(index, samples, self.spec.rungs)
        batch.write(self.ledger.folder.storage)
        self._adopt(batch)
        return batch

    def results(self, batches: list[Batch]) -> "list[ConfigResult]":
        """The scored configs of these batches, in the form in which Optuna is told of them."""
        from packtune.search_spaces.studies import ConfigResult

        return [
            ConfigResult(
                config.config_id,
                config.params.as_dict(),
                sample,
                batch.values[config.config_id],
                batch.pruned.get(config.config_id),
            )
            for batch in batches
            for config, sample in self._members[batch.index]
            if config.config_id in batch.values
        ]
