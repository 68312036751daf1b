"""Which runs a search asks for next, given what the folder holds."""

import math
from collections.abc import Set
from typing import TYPE_CHECKING, Protocol

from packtune.analysis.batches import Batch, read_batches
from packtune.analysis.measures import BROKEN, worth
from packtune.analysis.statistics import iqm
from packtune.search_spaces.configs import Config, Run, Space
from packtune.search_spaces.expansion import cross_with_grid
from packtune.search_spaces.parameters import RLLIB_PREFIX, section
from packtune.sweeps.jobs import Job
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.preparation import Prepared

if TYPE_CHECKING:
    from packtune.search_spaces.studies import Told


class Search(Protocol):
    @property
    def configs(self) -> list[Config]:
        """Those that it has asked for so far."""

    def jobs(self, busy: Set[str]) -> list[Job]:
        """New work. `busy` names the runs that wait or train."""


def search_for(prepared: Prepared, ledger: Ledger) -> Search:
    is_optuna = prepared.spec.search.method == "optuna"
    return BatchedSearch(prepared, ledger) if is_optuna else ListedSearch(prepared, ledger)


class ListedSearch:
    """Grid and random search know all their configs at the start."""

    def __init__(self, prepared: Prepared, ledger: Ledger) -> None:
        self.configs, self._ledger = prepared.configs, ledger
        self._left = [Job(run, prepared.spec.stop) for run in prepared.runs]

    def jobs(self, busy: Set[str]) -> list[Job]:
        jobs, self._left = self._left, []
        return self._ledger.missing(jobs)


class BatchedSearch:
    """Optuna, a batch at a time, with successive halving within each batch.

    Every decision waits for all the results that it may see, and sees no others. So the order in
    which trials end, and with it the number of cores, changes nothing.
    """

    def __init__(self, prepared: Prepared, ledger: Ledger) -> None:
        self._spec, self._ledger = prepared.spec, ledger
        self._space = Space(prepared.spec, prepared.facts)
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
        if any(section(config.params, RLLIB_PREFIX) for config, _ in members):
            from packtune.sweeps.engines.rllib.settings import refused_by_rllib

            checked = refused_by_rllib([config for config, _ in members])
            members = list(zip(checked, (sample for _, sample in members), strict=True))
        self._batches.append(batch)
        self._members.append(members)
        self._active.append(batch)

    @property
    def configs(self) -> list[Config]:
        return [config for members in self._members for config, _ in members]

    def _runs(self, config: Config) -> list[Run]:
        return [Run(config, seed) for seed in self._spec.seeds]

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
        """The batch's missing work, taking each decision whose results are all in."""
        configs = [config for config, _ in self._members[batch.index]]
        while True:
            rung = batch.rungs[0] if batch.rungs else None
            wanted = [
                Job(run, self._spec.stop, pause_at=batch.pruned.get(config.config_id, rung))
                for config in configs
                for run in self._runs(config)
            ]
            if jobs := self._ledger.missing(wanted):
                return jobs
            if not batch.over:
                self._decide(batch, configs)
            for job in wanted:
                record = self._ledger.records[job.run.key]
                if job.run.config.config_id in batch.pruned and record.status == "running":
                    self._ledger.settle(job.run, status="pruned", pruned_at=job.pause_at)
            if batch.over:
                self._active.remove(batch)
                return []

    def _decide(self, batch: Batch, configs: list[Config]) -> None:
        alive = [config for config in configs if config.config_id not in batch.pruned]
        batch.values |= self._values(alive)
        if batch.rungs:
            assert self._spec.search.halving is not None
            rung = batch.rungs.pop(0)
            possible = [c.config_id for c in alive if not c.refusals and not self._too_early(c)]
            possible.sort(key=lambda name: (batch.values[name] is None, -(batch.values[name] or 0)))
            kept = math.ceil(len(possible) / self._spec.search.halving.factor)
            batch.pruned |= dict.fromkeys(possible[kept:], rung)
        else:
            batch.over = True
        batch.write(self._ledger.folder.storage)

    def _too_early(self, config: Config) -> bool:
        """No seed has finished an episode or broken. That may be the best config of all."""
        records = [self._ledger.records[run.key] for run in self._runs(config)]
        return all(record.score is None and record.status not in BROKEN for record in records)

    def _values(self, configs: list[Config]) -> dict[str, float | None]:
        """Each config's objective over its seeds, in which a broken run counts against it."""
        columns = self._ledger.columns([run for config in configs for run in self._runs(config)])
        seeds = len(self._spec.seeds)
        values, found = worth(self._spec, columns).reshape(-1, seeds), {}
        for index, config in enumerate(configs):
            statuses = set(columns["status"][index * seeds : (index + 1) * seeds])
            value = float(iqm(values[index]))
            has_result = statuses - {*BROKEN, "skipped"} and math.isfinite(value)
            found[config.config_id] = value if has_result else None
        return found

    def _next_batch(self) -> Batch | None:
        search, index = self._spec.search, len(self._batches)
        left = (search.samples or 0) - sum(len(batch.samples) for batch in self._batches)
        seen = self._batches[: max(index - search.overlap, 0)]
        if left <= 0 or self._used_up or not all(batch.over for batch in seen):
            return None
        from packtune.search_spaces.studies import suggest

        count = min(search.batch, left)
        samples = suggest(self._space, index, count, self.told(seen), self._taken)
        self._used_up = len(samples) < count
        if not samples:
            return None
        batch = Batch(index, samples, self._spec.rungs)
        batch.write(self._ledger.folder.storage)
        self._adopt(batch)
        return batch

    def told(self, batches: list[Batch]) -> "list[Told]":
        from packtune.search_spaces.studies import Told

        return [
            Told(config, sample, batch.values[config.config_id], batch.pruned.get(config.config_id))
            for batch in batches
            for config, sample in self._members[batch.index]
            if config.config_id in batch.values
        ]
