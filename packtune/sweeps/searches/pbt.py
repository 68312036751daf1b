"""The search of `method: pbt`. sweeps/searches/population.py has its rules."""

import contextlib
from collections.abc import Sequence, Set
from typing import Annotated

from pydantic import Field

from packtune.hyperparameters.parameter import Role
from packtune.hyperparameters.values import Count
from packtune.search_spaces.configs import Config
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.sections import Search
from packtune.search_spaces.schema.spec import SEARCHABLE_KEYS, Spec
from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import checkpoint_name
from packtune.store.runs.checkpoints import read_checkpoint, write_copy
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.base import ExpectedRuns, Faults, SearchMethod, why_unsaved
from packtune.sweeps.searches.population import Population, parent_keys
from packtune.worker.jobs import Job


class PopulationKeys(Search):
    """`population` counts the members, and `interval` the steps between two exchanges."""

    population: Annotated[Count, Field(ge=2, le=10_000)] = 8
    interval: Count | None = None

    @property
    def is_open_ended(self) -> bool:
        return False

    @property
    def first_samples(self) -> int:
        return self.population


def _first_population(spec: Spec, members: Sequence[Config]) -> Population:
    return Population.at_start(spec, PopulationKeys.of(spec).interval or 1, members)


class PopulationBasedTraining(SearchMethod):
    """Trains all members up to the next exchange, where the worst take copies of the best.

    The driver copies their checkpoints. A trial that holds the whole population takes the same
    decisions itself, through the jobs' `on_pause`, and copies in memory without stopping.
    """

    keys, is_adaptive, fixed_keys = PopulationKeys, True, ("seeds", "stop")

    @classmethod
    def spec_faults(cls, spec: Spec, faulty: Set[str]) -> Faults:
        if spec.search.samples:
            yield ("search", "samples"), "pbt takes search.population in its place"
        if not PopulationKeys.of(spec).interval:
            yield ("search", "interval"), "is required by method pbt: the steps between exchanges"
        if spec.second_objective:
            yield ("search", "objective"), "pbt follows one; for two, use method auto or random"
        stop = spec.stop
        if "stop" not in faulty and (stop.iterations or stop.seconds or stop.reward is not None):
            yield ("stop",), "a population trains together, so pbt takes only stop.steps"
        if spec.exclude:
            yield ("exclude",), "pbt varies each value by itself, so it takes no exclusions"
        if not faulty and not spec.searched:
            yield ("search", "method"), "pbt needs a sampled parameter"
        for name, axis in spec.params.items():
            if fault := _axis_fault(spec, name, axis):
                yield (name,) if name in SEARCHABLE_KEYS else ("params", name), fault

    @classmethod
    def config_faults(cls, spec: Spec, configs: Sequence[Config]) -> Faults:
        first = configs[0]
        inexact = (c.engine.name for c in first.on_each_env if not c.engine.resumes_exactly)
        if engine := next(inexact, None):
            yield ("search", "method"), f"pbt copies runs exactly, and the {engine} engine cannot"
        if len(configs) < PopulationKeys.of(spec).population:
            yield ("search", "population"), f"the space has only {len(configs)} distinct configs"
        if _first_population(spec, [first]).is_in_last_generation:
            yield (
                ("search", "interval"),
                "in whole iterations it leaves no exchange before stop.steps",
            )
        if "gamma" in spec.searched and getattr(first.params, "adaptive_gamma", False):
            yield ("params", "gamma"), "adaptive_gamma moves it, so pbt cannot"
        for config in configs:
            for ours, theirs in zip(config.on_each_env, first.on_each_env, strict=True):
                values, others = ours.params.as_dict(), theirs.params.as_dict()
                for name, value in values.items():
                    if value != others[name] and name not in spec.searched:
                        message = f"{name} follows a value that pbt varies; set it under params"
                        yield ("preset",), message

    @classmethod
    def warnings(cls, spec: Spec, configs: Sequence[Config]) -> Faults:
        if unsaved := why_unsaved(configs):
            message = f"an exchange begins new episodes and is not exact, since {unsaved}"
            yield ("search", "interval"), message

    @classmethod
    def expected_runs(cls, spec: Spec, runs: int) -> list[ExpectedRuns]:
        generations = max((spec.stop.steps or 1) / (PopulationKeys.of(spec).interval or 1), 1)
        return [ExpectedRuns(runs, 1 / generations, generations)]

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        super().__init__(prepared, ledger)
        self._members, self._runs = prepared.configs, prepared.runs
        self._first = _first_population(prepared.spec, prepared.configs)

    @property
    def configs(self) -> list[Config]:
        return list(map(self._first.latest(self.ledger.folder).scheduled, self._members))

    def jobs(self, busy: Set[str]) -> list[Job]:
        if busy:
            return []
        folder = self.ledger.folder
        population = self._first.latest(folder)
        while True:
            wanted = [population.job(self.ledger.job(run)) for run in self._runs]
            if jobs := self.ledger.missing(wanted):
                self._copy_parents(jobs, parent_keys(wanted))
                return jobs
            if population.is_in_last_generation:
                return []
            records = [record for run in self._runs if (record := folder.record(run.key))]
            population = population.following(records)
            population.generation.write(folder)

    def _copy_parents(self, jobs: Sequence[Job], parents: dict[str, str]) -> None:
        """Give each replaced run its parent's checkpoint. Without that it trains from the start."""
        folder = self.ledger.folder
        for job in (each for each in jobs if each.run.key in parents):
            run, record = job.run, self.ledger.records.get(job.run.key)
            is_copied = record and record.has_schedule_of(run)
            if is_copied and folder.storage.exists(checkpoint_name(run.key)):
                continue
            with contextlib.suppress(Damaged):
                saved = read_checkpoint(folder, parents[run.key])
                if saved and job.is_on_course(saved.record):
                    saved.record.assign_to(run)
                    write_copy(folder, saved)
                    folder.write_record(saved.record)
                    self.ledger.refresh(run)


def _axis_fault(spec: Spec, name: str, axis: Axis) -> str | None:
    if not axis.searched:
        follows = axis.when.keys() & spec.searched
        return "pbt takes no condition on a value that it varies" if follows else None
    parameter = spec.params_class.declared.get(name)
    if not parameter or parameter.role != Role.NUMBER or not parameter.is_float:
        return f"pbt varies only rates and coefficients, which can change within a run; fix {name}"
    if name in spec.params_class.starting_parameters:
        return "it only sets how a run begins, so pbt cannot vary it"
    if not axis.sampled:
        return "pbt draws its values: write choice in place of grid"
    if axis.when or None in axis.values:
        return "under pbt it must always be a number, so it takes no null and no condition"
    return None
