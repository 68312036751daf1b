"""The search of `method: pbt`. worker/population.py has its rules."""

import contextlib
from collections.abc import Iterator, Sequence, Set

from packtune.hyperparameters.parameter import Role
from packtune.search_spaces.configs import Config
from packtune.search_spaces.reading.document import KeyPath
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.spec import SEARCHABLE_KEYS, Spec
from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import checkpoint_name
from packtune.store.runs.checkpoints import read_checkpoint, write_copy
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.base import SearchMethod
from packtune.worker.jobs import Job
from packtune.worker.population import Population, exchanges


class PopulationBasedTraining(SearchMethod):
    """Trains all members to their next pause, and then exchanges through their checkpoints.

    A trial that holds the whole population does not pause, and takes the same exchanges itself.
    """

    is_adaptive = True
    options = ("population", "interval")
    fixed_keys = ("seeds", "stop")

    @classmethod
    def spec_faults(cls, spec: Spec, faulty: Set[str]) -> Iterator[tuple[KeyPath, str]]:
        if spec.search.samples:
            yield ("search", "samples"), "pbt takes search.population in its place"
        if not spec.search.interval:
            yield ("search", "interval"), "is required by method pbt: the steps between exchanges"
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
    def config_faults(cls, spec: Spec, configs: Sequence[Config]) -> Iterator[tuple[KeyPath, str]]:
        first = configs[0]
        if inexact := [
            each.engine.name for each in first.on_each_env if not each.engine.resumes_exactly
        ]:
            yield (
                ("search", "method"),
                f"pbt copies runs exactly, and the {inexact[0]} engine cannot",
            )
        if len(configs) < spec.search.population:
            yield ("search", "population"), f"the space has only {len(configs)} distinct configs"
        if not exchanges(spec, first):
            yield (
                ("search", "interval"),
                "in whole iterations it leaves no exchange before stop.steps",
            )
        if "gamma" in spec.searched and getattr(first.params, "adaptive_gamma", False):
            yield ("params", "gamma"), "adaptive_gamma moves it, so pbt cannot"
        for config in configs:
            for ours, theirs in zip(config.on_each_env, first.on_each_env, strict=True):
                values, others = ours.params.as_dict(), theirs.params.as_dict()
                for name in (
                    n for n in values if values[n] != others[n] and n not in spec.searched
                ):
                    yield (
                        ("preset",),
                        f"{name} follows a value that pbt varies; set it under params",
                    )

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        super().__init__(prepared, ledger)
        self._members = prepared.configs
        self._population = Population.of(prepared.spec, prepared.configs)

    @property
    def configs(self) -> list[Config]:
        generation = self._population.latest(self.ledger.folder)
        return [self._population.scheduled(config, generation) for config in self._members]

    def jobs(self, busy: Set[str]) -> list[Job]:
        if busy:
            return []
        folder, population = self.ledger.folder, self._population
        runs = [run for config in self._members for run in config.runs(self.spec.seeds)]
        generation = population.latest(folder)
        while True:
            wanted = [
                self.ledger.job(run, population=population).in_generation(generation)
                for run in runs
            ]
            if jobs := self.ledger.missing(wanted):
                self._copy_parents(jobs, wanted)
                return jobs
            if generation.index >= population.last:
                return []
            records = [record for run in runs if (record := folder.record(run.key))]
            generation = population.following(generation, records)
            generation.write(folder)

    def _copy_parents(self, jobs: Sequence[Job], everyone: Sequence[Job]) -> None:
        """Give each replaced run its parent's checkpoint. Without that it trains from the start."""
        folder = self.ledger.folder
        keys = {
            (j.run.config.config_id, j.run.env.reference, j.run.seed): j.run.key for j in everyone
        }
        for job in jobs:
            run, record = job.run, self.ledger.records.get(job.run.key)
            schedule = [change._asdict() for change in run.config.schedule]
            is_ready = (
                record
                and record.schedule == schedule
                and folder.storage.exists(checkpoint_name(run.key))
            )
            if is_ready or not (parent := run.config.schedule[-1].parent):
                continue
            with contextlib.suppress(Damaged):
                saved = read_checkpoint(folder, keys[parent, run.env.reference, run.seed])
                if saved and job.is_on_course(saved.record):
                    saved.record.assign_to(run)
                    write_copy(folder, saved)
                    folder.write_record(saved.record)
                    self.ledger.refresh(run)


def _axis_fault(spec: Spec, name: str, axis: Axis) -> str | None:
    if not axis.searched:
        return (
            "pbt takes no condition on a value that it varies"
            if set(axis.when) & set(spec.searched)
            else None
        )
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
