"""Runs one launch of a sweep: locks its folder, and trains the runs that the folder lacks."""

import contextlib
import dataclasses
import datetime
import tempfile
from collections.abc import Iterator, Set
from pathlib import Path

from packtune.cluster.connection import Cluster, RayOptions
from packtune.cluster.preflight import check_nodes
from packtune.errors import BadInput, SweepError, describe_error
from packtune.process import Interruption, output_to
from packtune.provenance import versions
from packtune.resources import advice
from packtune.search_spaces.reading import SpecReader
from packtune.store.batches import read_batches
from packtune.store.folder import SUBFOLDERS, Folder, Manifest
from packtune.store.locking import locked
from packtune.store.storage import Location, Storage
from packtune.sweeps.compatibility import refuse_contradictions
from packtune.sweeps.launch import Frontend, Launch
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.preparation import prepare_spec
from packtune.sweeps.prepared import PreparedSweep
from packtune.sweeps.scheduling.dispatch import Dispatcher
from packtune.sweeps.stages import Stages
from packtune.user_code import load_attribute, load_module
from packtune.worker.jobs import JobSource, once

LOG = "ray.log"


class Driver:
    """Trains jobs into a locked folder. It starts Ray only once there is something to train."""

    def __init__(self, launch: Launch, lifetime: contextlib.ExitStack) -> None:
        self.launch, self._lifetime, self._started = launch, lifetime, False

    def train(self, source: JobSource) -> None:
        """Train `source`'s jobs until it has no more, in actors that no other call uses."""
        launch = self.launch
        if jobs := source(set()):
            if not all(job.run.config.refusals for job in jobs):
                self.start()
            dispatcher = Dispatcher(launch, jobs, source)
            if not dispatcher.finished:
                self.start()
                from packtune.cluster.tune_experiment import run_trials

                run_trials(dispatcher)
            if dispatcher.error:
                raise dispatcher.error
        if launch.interruption.requested:
            raise KeyboardInterrupt

    def start(self) -> None:
        """Start Ray if it is ours, and call the spec's `setup`."""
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
                raise SweepError(f"setup {spec.setup} raised {describe_error(error)}") from error


@contextlib.contextmanager
def open_driver(
    prepared: PreparedSweep,
    folder: Folder,
    ray_options: RayOptions,
    frontend: Frontend,
    retry_failed: bool = False,
) -> Iterator[Driver]:
    """Set up a launch, and yield its `Driver`.

    This checks that the cluster can train the sweep, locks the folder, and sends the process's
    output to the folder's log.
    """
    spec = prepared.spec
    with contextlib.ExitStack() as lifetime:
        cluster = Cluster(ray_options, spec, lifetime)
        planner, plan = prepared.plan(cluster.nodes())
        taken = set(SUBFOLDERS) & folder.storage.sizes().keys()
        if taken and not folder.manifest():
            raise BadInput(
                f"{folder.location} holds '{min(taken)}' and is not a sweep folder; choose another"
            )
        lifetime.enter_context(locked(folder))
        interruption = lifetime.enter_context(Interruption())
        screen = lifetime.enter_context(
            output_to(lifetime.enter_context(_log_file(folder.storage)))
        )
        progress = frontend.open_progress(screen, spec.searched)
        lifetime.callback(progress.close)
        check_nodes(cluster, folder, prepared.configs[0].env)
        for warning in prepared.warnings + advice.warnings(planner, plan):
            progress.say(f"warning: {warning}")
        ledger = Ledger(folder, spec, retry_failed)
        driver = Driver(Launch(prepared, ledger, cluster, progress, interruption), lifetime)
        if prepared.needs_setup:
            driver.start()
            driver.launch.prepared = prepare_spec(
                spec, prepared.document, routing=prepared.routing, is_set_up=True
            )
        yield driver


@contextlib.contextmanager
def _log_file(storage: Storage) -> Iterator[Path]:
    """Yields a local file for the launch's output, uploaded at the end to an object store."""
    if storage.local:
        yield Path(storage.root, LOG)
        return
    with tempfile.NamedTemporaryFile() as file:
        try:
            yield Path(file.name)
        finally:
            with contextlib.suppress(SweepError):
                storage.write(LOG, file.read())


def run_sweep(
    reader: SpecReader,
    out: Location,
    ray_options: RayOptions,
    frontend: Frontend,
    retry_failed: bool = False,
) -> None:
    """Train what the spec asks for and `out` lacks. Raises KeyboardInterrupt after a clean stop."""
    folder, spec = Folder(out), reader.spec
    stored = folder.manifest()
    prepared = prepare_spec(
        spec, reader.document, reader.faulty, stored.routing if stored else None
    )
    with open_driver(prepared, folder, ray_options, frontend, retry_failed) as driver:
        ledger, previous = driver.launch.ledger, folder.manifest()
        if not any(record.iterations for record in ledger.records.values()):
            # Nothing has been trained, so an earlier spec's suggestions need not be kept.
            for batch in read_batches(folder.storage):
                folder.storage.delete(batch.name)
        elif previous:
            refuse_contradictions(previous, ledger, driver.launch.prepared)
        stages = Stages(driver.launch.prepared, ledger)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        launch = {
            "started": now,
            "versions": versions(),
            "simulated_gpus": ray_options.simulate_gpus,
        }
        spec_folder = str(ray_options.origin or spec.folder)
        manifest = Manifest(spec.written(), spec_folder, len(prepared.runs), prepared.routing)
        manifest.launches = [*(previous.launches if previous else []), launch]
        folder.write_manifest(manifest)
        _tidy(ledger, {run.run_id for run in stages.runs})
        driver.launch.progress.recall(stages.runs, ledger.records)
        try:
            driver.train(stages.next_jobs)
            numbers = range(1, spec.checks.reruns + 1)
            driver.train(once(stages.reruns(stages.stored_runs, numbers)))
        finally:
            for warning in frontend.publish(spec, folder, ledger.touched):
                driver.launch.progress.say(f"warning: {warning}")
        costs = driver.launch.costs
        launch["measured"] = {shape: dataclasses.asdict(cost) for shape, cost in costs.items()}
        manifest.complete, manifest.planned_runs = True, len(stages.runs)
        folder.write_manifest(manifest)


def _tidy(ledger: Ledger, runs: Set[str]) -> None:
    """Drop half-written files, and the empty records of runs that a corrected spec has dropped."""
    ledger.folder.discard_drafts()
    for key, record in list(ledger.records.items()):
        if not record.iterations and record.run_id not in runs:
            ledger.forget(key)
