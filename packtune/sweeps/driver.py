"""One launch of a sweep, from a checked spec to a filled folder."""

import contextlib
import dataclasses
import datetime
from collections.abc import Callable, Iterator
from pathlib import Path

from packtune.analysis.folder import Folder, Manifest
from packtune.analysis.storage import Location
from packtune.errors import BadInput, SweepError, cause
from packtune.resources import advice
from packtune.sweeps.agenda import Agenda
from packtune.sweeps.checkpoints import checkpoint_name
from packtune.sweeps.cluster import Cluster, Where
from packtune.sweeps.compatibility import refuse_contradictions
from packtune.sweeps.dispatch import Dispatcher, Launch
from packtune.sweeps.environment import Interruption, output_to
from packtune.sweeps.jobs import Job
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.locking import locked
from packtune.sweeps.preparation import Prepared, prepare_spec
from packtune.sweeps.progress import Progress
from packtune.sweeps.provenance import versions
from packtune.sweeps.user_code import load_attribute, load_module

LOG = "ray.log"


class Session:
    """A locked folder and a cluster. Ray is started only once there is something to train."""

    def __init__(self, launch: Launch, lifetime: contextlib.ExitStack) -> None:
        self.launch, self._lifetime, self._started = launch, lifetime, False

    def train(self, source: Callable[[], list[Job]]) -> None:
        """One round: `source`'s jobs until it has no more, in actors that no other round uses."""
        launch = self.launch
        if jobs := source():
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
def open_session(prepared: Prepared, folder: Folder, where: Where) -> Iterator[Session]:
    with contextlib.ExitStack() as lifetime:
        cluster = Cluster(where, lifetime)
        planner, plan = prepared.plan(cluster.nodes())
        ours = {"runs", "checkpoints", "policies"} & folder.storage.sizes().keys()
        if ours and not folder.manifest():
            raise BadInput(
                f"{folder.location} holds '{min(ours)}' and is not a sweep folder; choose another"
            )
        lifetime.enter_context(locked(folder))
        interruption = lifetime.enter_context(Interruption())
        screen = lifetime.enter_context(output_to(Path(folder.storage.root, LOG)))
        progress = lifetime.enter_context(
            contextlib.closing(Progress(screen, prepared.spec.searched))
        )
        for warning in prepared.warnings + advice.warnings(planner, plan):
            progress.say(f"warning: {warning}")
        session = Session(
            Launch(prepared, Ledger(folder), cluster, progress, interruption), lifetime
        )
        if prepared.provisional:
            session.start()
            session.launch.prepared = prepare_spec(prepared.spec, prepared.document, is_set_up=True)
        yield session


def run_sweep(prepared: Prepared, out: Location, where: Where, retry_failed: bool = False) -> None:
    """Raises KeyboardInterrupt after a clean stop."""
    folder, spec = Folder(out), prepared.spec
    with open_session(prepared, folder, where) as session:
        ledger = session.launch.ledger
        agenda = Agenda(spec, session.launch.prepared.runs, ledger, retry_failed)
        previous = folder.manifest()
        if previous:
            refuse_contradictions(previous, ledger, spec, agenda.runs)
        manifest = Manifest(spec.written(), str(spec.folder), len(agenda.runs))
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        launch = {"started": now, "versions": versions(), "simulated_gpus": where.simulate_gpus}
        manifest.launches = [*(previous.launches if previous else []), launch]
        folder.write_manifest(manifest)
        _tidy(ledger, {run.run_id for run in agenda.runs})
        session.train(agenda.originals)
        session.train(lambda: agenda.reruns(range(1, spec.checks.reruns + 1)))
        costs = session.launch.costs
        launch["measured"] = {shape: dataclasses.asdict(cost) for shape, cost in costs.items()}
        manifest.complete = True
        folder.write_manifest(manifest)


def _tidy(ledger: Ledger, asked: set[str]) -> None:
    """Drop half-written files, and the empty records of runs that a corrected spec has dropped."""
    ledger.folder.discard_drafts()
    for key in [key for key, record in ledger.records.items() if record.run_id not in asked]:
        del ledger.records[key]
        ledger.folder.storage.delete(f"runs/{key}.json")
        ledger.folder.storage.delete(checkpoint_name(key))
