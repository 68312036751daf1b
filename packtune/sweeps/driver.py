"""Runs one launch of a sweep: locks its folder, and trains the runs that the folder lacks."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import os
import sys
import time
from collections.abc import Iterator, Set
from typing import Any

from packtune.cluster.connection import Cluster, RayOptions
from packtune.cluster.embedded.groundwork import early_fork_server
from packtune.cluster.embedded.watchdog import watching_ray
from packtune.cluster.preflight import check_nodes
from packtune.engines.routing import ROUTING_RULES
from packtune.envs.kinds.registry import owner_of_name
from packtune.errors import BadInput, SweepError, describe_error
from packtune.output import output_to, owns_process
from packtune.process_state import interruptible
from packtune.provenance.code_hashes import UserCode
from packtune.provenance.versions import versions
from packtune.resources.machines.cards import visible_cards
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.reading.validation import SpecReader
from packtune.search_spaces.schema.spec import LATEST_DEFAULTS, Spec
from packtune.secret_values import Mask
from packtune.store.decisions import read_decisions
from packtune.store.files.layout import discard_drafts
from packtune.store.files.locking import locked
from packtune.store.files.storage import Location
from packtune.store.folder import Folder
from packtune.store.inventory import Inventory
from packtune.store.log import open_log
from packtune.store.manifest import Manifest
from packtune.store.runs.checkpoints import sign_checkpoint
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scores import SCORED_EPISODES
from packtune.sweeps.launch import Frontend, Launch
from packtune.sweeps.policy_keeping import PolicyKeeper
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.preparation.preparing import prepare_spec
from packtune.sweeps.preparation.spec_warnings import packing_warnings, preset_hint
from packtune.sweeps.preparation.starting_policy import keep_starting_policy, read_starting_policy
from packtune.sweeps.resume.compatibility import accepted_code, driver_code, refuse_contradictions
from packtune.sweeps.resume.consent import refuse_foreign_work
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.resume.repair import StoredManifest, find_manifest, repair
from packtune.sweeps.scheduling.autoscaling import scale_up
from packtune.sweeps.scheduling.device_choices import DeviceChoices
from packtune.sweeps.scheduling.dispatch import Deadline, Dispatcher
from packtune.sweeps.search_clock import SearchClock, has_run_out, seconds_of_command
from packtune.sweeps.searches.registry import SEARCH_METHODS, search_for
from packtune.sweeps.stages import Stages
from packtune.sweeps.timetable import Timetable
from packtune.sweeps.tournament.dispatch import MatchDispatcher, cores_for_matches
from packtune.sweeps.tournament.organiser import Organiser
from packtune.sweeps.tournament.timing import seconds_of_a_match
from packtune.user_code import load_attribute, load_module
from packtune.worker.jobs import Job, JobSource, once


class Driver:
    """Trains jobs into a locked folder. It starts Ray only once there is something to train."""

    def __init__(
        self, launch: Launch, stored: StoredManifest, lifetime: contextlib.ExitStack
    ) -> None:
        self.launch, self.stored, self._lifetime = launch, stored, lifetime
        self._started = self._has_trained = False

    def train(self, source: JobSource, deadline: Deadline | None = None) -> None:
        """Train `source`'s jobs until it has no more, as a Tune experiment with its own actors."""
        launch = self.launch
        launch.interruption.raise_if_requested()
        if jobs := source(set()):
            if not all(job.run.config.refusals for job in jobs):
                self.start()
            if self._has_trained and any(job.run.rerun for job in jobs):
                launch.cluster.start_workers_anew()
            dispatcher = Dispatcher(launch, jobs, source, deadline)
            if not dispatcher.finished:
                self.start()
                from packtune.cluster.tune_experiment import run_trials

                self._has_trained = True
                run_trials(dispatcher)
            if dispatcher.error:
                raise dispatcher.error
            if deadline and deadline.is_out_of_time():
                dispatcher.read_stopped_trials()
        launch.interruption.raise_if_requested()

    def play(self, organiser: Organiser) -> bool:
        """Play the matches that a tournament lacks. Returns whether it came to its end."""
        launch = self.launch
        launch.interruption.raise_if_requested()
        dispatcher = MatchDispatcher(launch, organiser)
        if not dispatcher.finished:
            self.start()
            from packtune.cluster.tune_experiment import run_trials

            run_trials(dispatcher)
        if dispatcher.error:
            raise dispatcher.error
        failure = dispatcher.failure and f"the tournament failed: {dispatcher.failure}"
        organiser.store(failure)
        launch.interruption.raise_if_requested()
        if failure:
            launch.progress.say(f"warning: {failure}")
        return not failure

    def start(self) -> None:
        """Start Ray if it is ours, and call the spec's `setup`."""
        if self._started:
            return
        self._started, spec = True, self.launch.prepared.spec
        self.launch.interruption.raise_if_requested()
        if self.launch.cluster.embedded:
            self._start_embedded_ray()
        else:
            self.launch.cluster.prepare_running_ray(self._lifetime)
        self.launch.interruption.raise_if_requested()
        if spec.setup:
            import ray.cloudpickle

            try:
                # Other processes cannot import the file by name, so Ray must send its code.
                ray.cloudpickle.register_pickle_by_value(load_module(spec.setup, spec.folder))
                # An actor lives as long as a handle to it: to the end, and not into a next sweep.
                self._lifetime.callback([load_attribute(spec.setup, spec.folder)()].clear)
            except Exception as error:
                raise SweepError(f"setup {spec.setup} raised {describe_error(error)}") from error

    def _start_embedded_ray(self) -> None:
        launch = self.launch
        launch.ray_watch = watch = self._lifetime.enter_context(watching_ray(self._give_up))
        configs = [each for one in launch.prepared.configs for each in one.on_each_env]
        parts = {part for each in configs for part in (each.engine, each.env.facts.kind) if part}
        modules = {module for part in parts for module in part.trial_imports}
        try:
            launch.cluster.start(self._lifetime, sorted(modules), watch)
        finally:
            watch.find_processes()
            self._lifetime.callback(watch.shutting_down)
        check_nodes(launch.cluster, launch.ledger.folder, _envs_of(launch.prepared))

    def _give_up(self, cause: str) -> None:
        """End the command, from the watchdog's thread, when the driver hangs on a dead Ray."""
        self.launch.progress.close()
        self.launch.progress.say(cause)
        if owns_process():
            self.launch.lease.release()
            os._exit(130 if self.launch.interruption.requested else 1)


@contextlib.contextmanager
def open_driver(
    prepared: PreparedSweep,
    folder: Folder,
    ray_options: RayOptions,
    frontend: Frontend,
    retry_failed: bool = False,
    trust: bool = False,
) -> Iterator[Driver]:
    """Set up a launch, and yield its `Driver`.

    This checks that the cluster can train the sweep, locks the folder, and sends the launch's
    output to the folder's log. With `trust`, it loads what someone else has left in the folder.
    """
    spec = prepared.spec
    folder.mask, folder.is_trusted = Mask.of(spec.written()), trust
    with contextlib.ExitStack() as lifetime:
        interruption = lifetime.enter_context(interruptible())
        interruption.raise_if_requested()
        cluster = Cluster(ray_options, spec, lifetime)
        with interruption.immediately():
            say = functools.partial(print, file=sys.stderr, flush=True)
            scale_up(cluster, prepared, _stored_records(folder, spec), say)
            planner, plan = prepared.plan(cluster.nodes())
        lease = lifetime.enter_context(locked(folder, interruption))
        log = lifetime.enter_context(open_log(folder.storage, folder.mask))
        # What the workers of the program's own Ray print is the program's output.
        screen = lifetime.enter_context(output_to(log, cluster.embedded or cluster.attached))
        progress = frontend.open_progress(screen, spec)
        lifetime.callback(progress.close)
        check_nodes(cluster, folder, _envs_of(prepared))
        for warning in prepared.warnings + packing_warnings(prepared, planner, plan):
            progress.say(f"warning: {warning}")
        if hint := preset_hint(prepared):
            progress.say(f"hint: {hint}")
        stored = find_manifest(folder, spec)
        refuse_foreign_work(folder, stored.manifest)
        manifest = stored.manifest or Manifest(
            spec.written(), "", 0, prepared.routing, runs={}, algorithms=spec.declarations
        )
        folder.sweep_id = manifest.sweep_id
        ledger = Ledger(folder, spec, retry_failed, manifest)
        code, devices = driver_code(prepared), DeviceChoices(ledger, manifest)
        launch = Launch(
            prepared, ledger, cluster, progress, interruption, lease, code, devices, log
        )
        driver = Driver(launch, stored, lifetime)
        if prepared.needs_setup:
            driver.start()
            driver.launch.prepared = prepare_spec(
                spec,
                prepared.document,
                routing=prepared.routing,
                is_set_up=True,
                start=prepared.start,
            )
        yield driver


def _envs_of(prepared: PreparedSweep) -> list[RunEnv]:
    return [each.env for each in prepared.configs[0].on_each_env]


def as_last_launched(ray_options: RayOptions, manifest: Manifest) -> RayOptions:
    """The options for `extend` or `verify`: they simulate the GPUs that the last launch did."""
    if ray_options.simulate_gpus or not manifest.launches:
        return ray_options
    return dataclasses.replace(ray_options, simulate_gpus=manifest.launches[-1]["simulated_gpus"])


def _stored_records(folder: Folder, spec: Spec) -> Iterator[RunRecord]:
    if manifest := find_manifest(folder, spec).manifest:
        yield from Inventory(folder, manifest).records()


def _import_for_trials_meanwhile(reader: SpecReader) -> None:
    """Examining an env with slow imports takes seconds, in which the fork server would idle."""
    kind = isinstance(env := reader.document.data.get("env"), str) and owner_of_name(env)
    if kind and kind.trial_imports and (forks := early_fork_server()) and not visible_cards():
        forks.import_meanwhile(["torch", *kind.trial_imports])


def run_sweep(
    reader: SpecReader,
    out: Location | Folder,
    ray_options: RayOptions,
    frontend: Frontend,
    retry_failed: bool = False,
    accept_code_change: bool = False,
    extension: dict[str, Any] | None = None,
    trust: bool = False,
    began: float | None = None,
) -> None:
    """Train what the spec asks for and `out` lacks. Raises KeyboardInterrupt after a clean stop.

    `extension` is a new entry for the manifest's list of them. `search.seconds` count from `began`,
    a monotonic time, or else from the start of the command or of this call.
    """
    folder = out if isinstance(out, Folder) else Folder(out)
    began = began or time.monotonic() - seconds_of_command()
    _import_for_trials_meanwhile(reader)
    prepared = _prepared_for(folder, reader, prefers_copy=extension is not None)
    spec = prepared.spec
    with open_driver(prepared, folder, ray_options, frontend, retry_failed, trust) as driver:
        launch, ledger = driver.launch, driver.launch.ledger
        manifest = _begin(driver, ray_options, accept_code_change)
        if extension and extension not in manifest.extensions:
            manifest.extensions.append(extension)
            ledger.extend(extension["configs"], extension["steps"])
        keep_starting_policy(prepared.start, folder)
        if not extension and has_run_out(spec, manifest.launches):
            launch.progress.say("warning: search.seconds are spent; to search or retry, raise them")
        kind = Timetable if SEARCH_METHODS[spec.search.method].ends_between_runs else SearchClock
        clock = kind(spec, ledger, manifest.launches, began)
        if spec.self_play and spec.search.seconds:
            a_match = seconds_of_a_match(launch.prepared.configs[0])
            clock.seconds_of_a_match = a_match / cores_for_matches(launch)
        stages = Stages(launch.prepared, ledger, clock)
        manifest.first_guess = stages.first_guess._asdict() if stages.first_guess else None
        manifest.launches[-1]["repairs"] += stages.repairs
        for line in manifest.launches[-1]["repairs"]:
            launch.progress.say(f"warning: {line}")
        _tidy(ledger, {run.run_id for run in stages.runs})
        manifest.runs = ledger.fingerprints()
        folder.write_manifest(manifest)
        for key in ledger.records if trust else ():
            sign_checkpoint(folder, key)
        launch.devices.store_in(manifest)
        launch.progress.recall(stages.runs, ledger.records, manifest.planned_runs)
        try:
            with frontend.trackers(spec, folder, ledger.records, launch.log, launch.progress.say):
                _train(driver, stages)
        except KeyboardInterrupt:
            if spec.search.seconds:
                clock.stop()
                with contextlib.suppress(SweepError):
                    folder.write_manifest(manifest)
            raise
        costs = {shape: dataclasses.asdict(cost) for shape, cost in launch.costs.items()}
        manifest.launches[-1]["measured"], manifest.runs = costs, ledger.fingerprints()
        manifest.complete, manifest.planned_runs = True, len(stages.runs)
        folder.write_manifest(manifest)


def _train(driver: Driver, stages: Stages) -> None:
    """Train the search and its finalists, and then the reruns in new processes.

    Under self-play, a tournament follows each of the first two.
    """
    spec, ledger = driver.launch.prepared.spec, driver.launch.ledger
    keeper = PolicyKeeper(driver.launch.prepared, ledger.folder)

    def next_jobs(busy: Set[str]) -> list[Job]:
        keeper.tidy_now_and_then()
        return stages.next_jobs(busy)

    driver.train(next_jobs, stages)
    if stages.is_out_of_time():
        stages.pause_search()
        driver.train(next_jobs)
    if spec.self_play:
        is_rated = driver.play(Organiser(spec, ledger, stages.stored_runs, plays_held_out=False))
        stages.may_confirm = is_rated or not spec.ranks_by_tournament
        driver.train(next_jobs)
        if is_rated and spec.held_out_seeds:
            driver.play(Organiser(spec, ledger, stages.stored_runs, plays_held_out=True))
    keeper.tidy()
    if lack := keeper.what_the_winner_lacks():
        driver.launch.progress.say(f"warning: {lack}")
    numbers = range(1, spec.checks.reruns + 1)
    driver.train(once(stages.reruns(stages.stored_runs, numbers)))


def _prepared_for(folder: Folder, reader: SpecReader, prefers_copy: bool) -> PreparedSweep:
    """Prepare a spec with the folder's versions of the routing rule and of the defaults.

    Where the manifest is lost, the first versions that give the stored runs' ids are taken.
    """
    spec, stored = reader.spec, find_manifest(folder, reader.spec)
    start = read_starting_policy(spec, reader.document, folder, prefers_copy)

    def under(routing: int | None, defaults: int | None) -> PreparedSweep:
        document = dataclasses.replace(reader.document, problems=[*reader.document.problems])
        return prepare_spec(
            spec.under_defaults(defaults), document, reader.faulty, routing, start=start
        )

    if stored.is_rebuilt and stored.manifest:
        folder.sweep_id = stored.manifest.sweep_id
        ledger = Ledger(folder, spec, manifest=stored.manifest)
        trained = {record.config_id for record in ledger.records.values() if record.iterations}
        versions_of_defaults = [1] if _has_first_defaults(ledger, spec) else [LATEST_DEFAULTS, 1]
        for defaults, routing in itertools.product(versions_of_defaults, ROUTING_RULES):
            with contextlib.suppress(BadInput):
                prepared = under(routing, defaults)
                if trained <= {each.config_id for each in search_for(prepared, ledger).configs}:
                    return prepared
    if not stored.manifest:
        return under(None, None)
    return under(stored.manifest.routing, stored.manifest.defaults)


def _has_first_defaults(ledger: Ledger, spec: Spec) -> bool:
    """Whether a folder's records, in place of its lost manifest, show version 1 of the defaults."""
    records = (each for each in map(ledger.folder.record, ledger.records) if each)
    return any(
        each.conditions.get("packtune") == "0.1.0"
        or not (spec.stop.window or SCORED_EPISODES in each.history)
        for each in records
        if each.iterations
    )


def _begin(driver: Driver, ray_options: RayOptions, accept_code_change: bool) -> Manifest:
    """Check that this launch may add to the folder, and repair that. Returns its new manifest."""
    launch, previous = driver.launch, driver.stored.manifest
    prepared, spec, ledger = launch.prepared, launch.prepared.spec, launch.ledger
    if previous and any(record.iterations for record in ledger.records.values()):
        refuse_contradictions(previous, ledger, prepared, driver.stored.is_rebuilt)
    elif not (ledger.inventory.damaged or ledger.inventory.missing()):
        # Nothing has been trained, so an earlier spec's suggestions need not be kept.
        for decision in read_decisions(ledger.folder):
            ledger.folder.storage.delete(decision.name)
    code = UserCode(spec.code_references, spec.folder, launch.driver_code)
    before = previous.accepted_code if previous else {}
    this_launch = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": versions(),
        "simulated_gpus": ray_options.simulate_gpus,
        "accepted_code": accepted_code(code, ledger, before, accept_code_change),
        "repairs": repair(driver.stored, ledger),
    }
    manifest = Manifest(
        spec.written(),
        str(ray_options.origin or spec.folder),
        len(prepared.runs),
        prepared.routing,
        launches=[*(previous.launches if previous else []), this_launch],
        sweep_id=ledger.folder.sweep_id,
        extensions=list(previous.extensions) if previous else [],
        defaults=spec.defaults,
        algorithms=spec.declarations,
    )
    manifest.sign(ledger.folder.key)
    return manifest


def _tidy(ledger: Ledger, runs: Set[str]) -> None:
    """Drop half-written files, and the empty records of runs that a corrected spec has dropped."""
    discard_drafts(ledger.folder.storage)
    for key, record in list(ledger.records.items()):
        if not record.iterations and record.run_id not in runs:
            ledger.forget(key)
