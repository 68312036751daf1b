"""The search of `method: optuna`. Optuna itself is imported only once a batch is suggested."""

import math
from collections.abc import Iterator, Sequence, Set
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from packtune.analysis.objectives.fitness import config_fitness, undecided_configs
from packtune.errors import BadInput, short_repr
from packtune.hyperparameters.values import Count, Flag, Number
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.expansion import cross_with_grid, grid_size, most_samples
from packtune.search_spaces.schema.sections import OR_FLAG, Section
from packtune.search_spaces.schema.spec import Spec
from packtune.secret_values import Mask
from packtune.store.decisions import Batch, read_batches
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.base import ExpectedRuns, Faults, SearchMethod, why_unsaved
from packtune.sweeps.searches.listed import BatchKeys
from packtune.worker.jobs import Job

if TYPE_CHECKING:
    from packtune.sweeps.searches.studies import ConfigResult


class Halving(Section):
    """Successive halving: prunes `rungs` times, each time keeping one config in `factor`."""

    factor: Annotated[Number, Field(gt=1, le=100)] = 4.0
    rungs: Annotated[Count, Field(le=10)] = 1

    def steps_of_rungs(self, budget: int) -> list[int]:
        return [max(round(budget / self.factor**level), 1) for level in range(self.rungs, 0, -1)]


class OptunaKeys(BatchKeys):
    """With `overlap`, a batch is suggested while the one before it still trains."""

    sampler: Literal["tpe", "random", "gp"] = "tpe"
    overlap: Flag = False
    halving: Annotated[Halving | None, OR_FLAG] = None


class OptunaSearch(SearchMethod):
    """Asks Optuna for a batch of configs at a time, with successive halving within each batch.

    Each decision waits for a fixed set of results, and uses no others. So the order in which trials
    end, and with it the number of cores, changes nothing.
    """

    keys, is_adaptive = OptunaKeys, True

    @classmethod
    def spec_faults(cls, spec: Spec, faulty: Set[str]) -> Faults:
        yield from super().spec_faults(spec, faulty)
        search = OptunaKeys.of(spec)
        if not faulty and not any(axis.sampled for axis in spec.params.values()):
            yield ("search", "method"), "optuna needs a sampled parameter"
        if spec.second_objective:
            yield ("search", "objective"), "optuna follows one; for two, use method auto or random"
        if search.halving and search.sampler == "gp":
            yield ("search", "sampler"), "gp cannot learn from pruned configs; use tpe with halving"
        if search.halving and not spec.stop.steps and "stop" not in faulty:
            yield ("search", "halving"), "needs stop.steps to place its rungs"

    @classmethod
    def warnings(cls, spec: Spec, configs: Sequence[Config]) -> Faults:
        if not OptunaKeys.of(spec).halving:
            return
        if engine := next((c.engine.name for c in configs if not c.engine.resumes_exactly), None):
            reason = f"the {engine} engine resumes inexactly at each rung"
            yield ("search", "halving"), f"{reason}, so reruns cannot check it"
        if unsaved := why_unsaved(configs):
            yield ("search", "halving"), f"runs resume inexactly at each rung, since {unsaved}"

    @classmethod
    def runs_at_once(cls, spec: Spec) -> int:
        return OptunaKeys.of(spec).batch * grid_size(spec) * spec.runs_of_a_config

    @classmethod
    def expected_runs(cls, spec: Spec, runs: int) -> Iterator[ExpectedRuns]:
        (batch,), search, done = super().expected_runs(spec, runs), OptunaKeys.of(spec), 0.0
        # Batches that overlap keep the cores as busy as one of twice the size.
        together = min(1 + search.overlap, batch.times)
        configs, halving = batch.runs / spec.runs_of_a_config, search.halving
        for level in range(halving.rungs if halving else 0, -1, -1):
            factor = halving.factor if halving else 1
            count = math.ceil(together * configs * spec.runs_of_a_config)
            yield ExpectedRuns(count, factor**-level - done, batch.times / together)
            configs, done = math.ceil(configs / factor), factor**-level

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        super().__init__(prepared, ledger)
        self._space, self._search = prepared.space, OptunaKeys.of(prepared.spec)
        self._batches: list[Batch] = []
        self._members: list[list[tuple[Config, dict[str, object]]]] = []
        self._taken: set[str] = set()
        self._active: list[Batch] = []
        self._used_up = False
        self._unsaved: list[Batch] = []
        stored = read_batches(ledger.folder)
        trained = {record.config_id for record in ledger.records.values() if record.has_result}
        while stored or trained - self._taken:
            if batch := stored.pop(len(self._batches), None):
                batch.samples = [self._in_the_space(each, batch.name) for each in batch.samples]
                self._adopt(batch)
            elif not self._make_again(list(stored.values()), trained):
                break

    def _in_the_space(self, sample: dict[str, Any], file: str) -> dict[str, Any]:
        """A stored sample with the spec's own values, which any masked secret stands for.

        Raises BadInput for text that the spec does not have, since it may name code.
        """
        mask, values = Mask(self.ledger.folder.mask.typed), {}
        for name, value in sample.items():
            options = self.spec.params[name].values if name in self.spec.params else []
            same = [each for each in options if value in (each, mask.data({name: each})[name])]
            if not same and not isinstance(value, int | float):
                raise BadInput(
                    f"the spec contradicts the sweep in {self.ledger.folder.location}: {file} has "
                    f"{short_repr(value)} for {name}, which is none of the spec's choices"
                )
            values[name] = value if isinstance(value, int | float) else same[0]
        return values

    def _make_again(self, later: list[Batch], trained: Set[str]) -> bool:
        """Rebuild a batch whose file is lost. Returns False if the folder shows no sign of one.

        Its suggestions follow from the batches before it, and its decisions from the records.
        """
        batch = self._suggested(reserved=sum(len(each.samples) for each in later))
        if not batch or not (later or trained & self._new_members(batch).keys()):
            return False
        self._adopt(batch)
        records = (self.ledger.records.get(job.run.key) for job in self._wanted(batch))
        # The budget may have been raised since, which moves the rungs of later batches.
        rungs = {record.pruned_at for record in records if record and record.pruned_at}
        batch.rungs = batch.rungs if rungs <= set(batch.rungs) else sorted(rungs)
        self.repairs.append(f"{batch.name} was worked out again from the records")
        while not batch.over and all(map(self.ledger.is_done, self._wanted(batch))):
            self._decide(batch)
        self._unsaved.append(batch)
        return True

    def _new_members(self, batch: Batch) -> dict[str, tuple[Config, dict[str, object]]]:
        """The configs that a batch adds, by id, each with the sample that gave it."""
        members: dict[str, tuple[Config, dict[str, object]]] = {}
        for sample in batch.samples:
            for config in cross_with_grid(self._space, sample):
                if config.config_id not in self._taken:
                    members.setdefault(config.config_id, (config, sample))
        return members

    def _adopt(self, batch: Batch) -> None:
        members = self._new_members(batch)
        self._taken |= members.keys()
        self._batches.append(batch)
        self._members.append(list(members.values()))
        self._active.append(batch)

    @property
    def configs(self) -> list[Config]:
        return [config for members in self._members for config, _ in members]

    def _runs(self, config: Config) -> list[Run]:
        return config.runs(self.spec.seeds)

    def jobs(self, busy: Set[str]) -> list[Job]:
        jobs: list[Job] = []
        while self._unsaved:
            self._unsaved.pop().write(self.ledger.folder)
        for batch in list(self._active):
            runs = (run for config, _ in self._members[batch.index] for run in self._runs(config))
            if not any(run.key in busy for run in runs):
                jobs += self._advance(batch)
        while not self._used_up and (new := self._suggested()):
            new.write(self.ledger.folder)
            self._adopt(new)
            jobs += self._advance(new)
        return jobs

    def _wanted(self, batch: Batch) -> list[Job]:
        """The jobs whose results the batch's next decision needs."""
        rung = batch.rungs[0] if batch.rungs else None
        return [
            self.ledger.job(
                run,
                pause_at=batch.pruned.get(config.config_id, rung),
                notes=_tie_notes(batch.tied.get(config.config_id)),
            )
            for config, _ in self._members[batch.index]
            for run in self._runs(config)
        ]

    def _advance(self, batch: Batch) -> list[Job]:
        """Returns a batch's missing jobs, after taking each decision whose results are all in."""
        while True:
            wanted = self._wanted(batch)
            if jobs := self.ledger.missing(wanted):
                return jobs
            if not batch.over:
                self._decide(batch)
                batch.write(self.ledger.folder)
            for job in wanted:
                record = self.ledger.records[job.run.key]
                is_pruned = job.run.config.config_id in batch.pruned
                if is_pruned and record.status in ("running", "paused"):
                    self.ledger.settle(job.run, status="pruned", pruned_at=job.pause_at)
            if batch.over:
                self._active.remove(batch)
                return []

    def _decide(self, batch: Batch) -> None:
        """Score a batch's surviving configs. Prune the worst at a rung, or else end the batch."""
        alive = [c for c, _ in self._members[batch.index] if c.config_id not in batch.pruned]
        rung = batch.rungs.pop(0) if batch.rungs else None
        columns = self.ledger.columns([run for c in alive for run in self._runs(c)], rung)
        batch.values |= config_fitness(self.spec, columns)
        batch.over = rung is None
        if rung is not None:
            undecided = undecided_configs(self.spec, columns)
            judged = [c.config_id for c in alive if not c.refusals and c.config_id not in undecided]
            self._prune(batch, judged, rung)

    def _prune(self, batch: Batch, judged: list[str], rung: int) -> None:
        """Prune all but the best configs at a rung. One that ties with the last kept stays too."""
        assert self._search.halving is not None
        judged.sort(key=lambda name: (batch.values[name] is None, -(batch.values[name] or 0)))
        kept = math.ceil(len(judged) / self._search.halving.factor)
        for name in judged[kept:]:
            value, bar = batch.values[name], batch.values[judged[kept - 1]]
            is_tied = value is not None and bar is not None and math.isclose(value, bar)
            (batch.tied if is_tied else batch.pruned)[name] = rung

    def _suggested(self, reserved: int = 0) -> Batch | None:
        """Ask Optuna for the next batch, if the results that it rests on are all in.

        `reserved` counts the samples that later, stored batches have taken.
        """
        search, index = self._search, len(self._batches)
        left = most_samples(self.spec) - reserved - sum(len(b.samples) for b in self._batches)
        seen = self._batches[: max(index - search.overlap, 0)]
        if left <= 0 or not all(batch.over for batch in seen):
            return None
        from packtune.sweeps.searches.studies import Sampling, suggest

        count = min(search.batch, left)
        sampling = Sampling(search.sampler, search.batch, prunes=bool(search.halving))
        samples = suggest(self._space, index, count, self.results(seen), self._taken, sampling)
        self._used_up = len(samples) < count
        rungs = search.halving.steps_of_rungs(self.spec.stop.steps or 0) if search.halving else []
        return Batch(index, samples, rungs) if samples else None

    def results(self, batches: list[Batch]) -> "list[ConfigResult]":
        """The scored configs of these batches, in the form in which Optuna is told of them."""
        from packtune.sweeps.searches.studies import ConfigResult

        scored = [
            (batch, config, sample)
            for batch in batches
            for config, sample in self._members[batch.index]
            if config.config_id in batch.values
        ]
        values = {config.config_id: batch.values[config.config_id] for batch, config, _ in scored}
        spec = self.spec
        if scored and spec.has_first_defaults and spec.envs[1:] and not spec.score_ranges:
            # Each batch was normalised by its own runs, so those values do not compare.
            runs = [r for _, c, _ in scored for r in self._runs(c) if r.key in self.ledger.records]
            values |= config_fitness(self.spec, self.ledger.columns(runs)) if runs else {}
        return [
            ConfigResult(
                c.config_id, c.as_dict(), sample, values[c.config_id], b.pruned.get(c.config_id)
            )
            for b, c, sample in scored
        ]


def _tie_notes(rung: int | None) -> tuple[str, ...]:
    return (
        (f"not pruned at {rung:,} steps, since it tied with a config that went on",) if rung else ()
    )
