"""One launch of a sweep, from a checked spec to a filled folder."""

import contextlib
import dataclasses
import datetime
import tempfile
from collections.abc import Iterator, Set
from pathlib import Path

from packtune.analysis.batches import read_batches
from packtune.analysis.folder import SUBFOLDERS, Folder, Manifest
from packtune.analysis.storage import Location, Storage
from packtune.errors import BadInput, SweepError, cause
from packtune.resources import advice
from packtune.sweeps.agenda import Agenda
from packtune.sweeps.cluster import Cluster, Where
from packtune.sweeps.compatibility import refuse_contradictions
from packtune.sweeps.dispatch import Dispatcher, Launch
from packtune.sweeps.environment import Interruption, output_to
from packtune.sweeps.jobs import JobSource, once
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.locking import locked
from packtune.sweeps.preflight import check_nodes
from packtune.sweeps.preparation import Prepared, prepare_spec
from packtune.sweeps.progress import Progress
from packtune.sweeps.provenance import versions
from packtune.sweeps.trackers import publish
from packtune.sweeps.user_code import load_attribute, load_module

LOG = "ray.log"


class Driver:
    """A locked folder and a cluster. Ray is started only once there is something to train."""

    def __init__(self, launch: Launch, lifetime: contextlib.ExitStack) -> None:
        self.launch, self._lifetime, self._started = launch, lifetime, False

    def train(self, source: JobSource) -> None:
        """One round: `source`'s jobs until it has no more, in actors that no other round uses."""
        launch = self.launch
        if jobs := source(set()):
            if not all(job.run.config.refusals for job in jobs):
                self.start()
            dispatcher = Dispatcher(launch, jobs, source)
            if not dispatcher.finished:
                self.start()
                from packtune.sweeps.tuning import run_trials

                run_trials(dispatcher)
            if dispatcher.error:
                raise dispatcher.error
        if launch.interruption.requested:
            raise KeyboardInterrupt

    def start(self) -> None:
        if self._started:
            return
        self._started, spec = True, self.launch.prepared.spec
        self.launch.cluster.start(self._lifetime)
        self.launch.interruption.listen()
        if spec.setup:
            import ray.cloudpickle

            try:
                # Other processes cannot import the file by name, so Ray must send its code.
                ray.cloudpickle.register_pickle_by_value(load_module(spec.setup, spec.folder))
                # Held until the end, since an actor lives only as long as a handle to it.
                self._set_up = load_attribute(spec.setup, spec.folder)()
            except Exception as error:
                raise SweepError(f"setup {spec.setup} raised {cause(error)}") from error


@contextlib.contextmanager
def open_driver(
    prepared: Prepared, folder: Folder, where: Where, retry_failed: bool
) -> Iterator[Driver]:
    spec = prepared.spec
    with contextlib.ExitStack() as lifetime:
        cluster = Cluster(where, spec, lifetime)
        planner, plan = prepared.plan(cluster.nodes())
        ours = set(SUBFOLDERS) & folder.storage.sizes().keys()
        if ours and not folder.manifest():
            raise BadInput(
                f"{folder.location} holds '{min(ours)}' and is not a sweep folder; choose another"
            )
        lifetime.enter_context(locked(folder))
        interruption = lifetime.enter_context(Interruption())
        screen = lifetime.enter_context(
            output_to(lifetime.enter_context(_log_file(folder.storage)))
        )
        progress = lifetime.enter_context(contextlib.closing(Progress(screen, spec.searched)))
        check_nodes(cluster, folder, prepared.env)
        for warning in prepared.warnings + advice.warnings(planner, plan):
            progress.say(f"warning: {warning}")
        ledger = Ledger(folder, spec, retry_failed)
        driver = Driver(Launch(prepared, ledger, cluster, progress, interruption), lifetime)
        if prepared.provisional:
            driver.start()
            driver.launch.prepared = prepare_spec(spec, prepared.document, is_set_up=True)
        yield driver


@contextlib.contextmanager
def _log_file(storage: Storage) -> Iterator[Path]:
    """An object cannot be appended to, so it gets the launch's log at the end."""
    if storage.local:
        yield Path(storage.root, LOG)
        return
    with tempfile.NamedTemporaryFile() as file:
        try:
            yield Path(file.name)
        finally:
            with contextlib.suppress(SweepError):
                storage.write(LOG, file.read())


def run_sweep(prepared: Prepared, out: Location, where: Where, retry_failed: bool = False) -> None:
    """Raises KeyboardInterrupt after a clean stop."""
    folder, spec = Folder(out), prepared.spec
    with open_driver(prepared, folder, where, retry_failed) as driver:
        ledger, previous = driver.launch.ledger, folder.manifest()
        if not any(record.iterations for record in ledger.records.values()):
            for batch in read_batches(folder.storage):
                folder.storage.delete(batch.name)
        elif previous:
            refuse_contradictions(previous, ledger, driver.launch.prepared)
        agenda = Agenda(driver.launch.prepared, ledger)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        launch = {"started": now, "versions": versions(), "simulated_gpus": where.simulate_gpus}
        manifest = Manifest(spec.written(), str(where.origin or spec.folder), len(prepared.runs))
        manifest.launches = [*(previous.launches if previous else []), launch]
        folder.write_manifest(manifest)
        _tidy(ledger, {run.run_id for run in agenda.runs})
        driver.launch.progress.recall(agenda.runs, ledger.records)
        try:
            driver.train(agenda.next_jobs)
            numbers = range(1, spec.checks.reruns + 1)
            driver.train(once(agenda.reruns(agenda.stored_runs, numbers)))
        finally:
            for warning in publish(spec, folder, ledger.touched):
                driver.launch.progress.say(f"warning: {warning}")
        costs = driver.launch.costs
        launch["measured"] = {shape: dataclasses.asdict(cost) for shape, cost in costs.items()}
        manifest.complete, manifest.planned_runs = True, len(agenda.runs)
        folder.write_manifest(manifest)


def _tidy(ledger: Ledger, runs: Set[str]) -> None:
    """Drop half-written files, and the empty records of runs that a corrected spec has dropped."""
    ledger.folder.discard_drafts()
    for key, record in list(ledger.records.items()):
        if not record.iterations and record.run_id not in runs:
            ledger.forget(key)
