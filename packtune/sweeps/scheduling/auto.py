"""Holds jobs back until `num_gpus: auto` has measured what it needs, and then places them."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from time import monotonic
from typing import Any

from pydantic import TypeAdapter, ValidationError

from packtune.analysis.display import plural
from packtune.cluster.requests import TrialRequest
from packtune.errors import SweepError
from packtune.process_state import cache_folder
from packtune.provenance.versions import code_hash, processor, versions
from packtune.resources.costs import TrialCost
from packtune.resources.device_split import DeviceSplitter, on_cpu
from packtune.resources.machines.nodes import Node
from packtune.resources.planner import is_auto
from packtune.search_spaces.configs import Run, digest
from packtune.store.files.storage import Storage
from packtune.sweeps.launch import Launch
from packtune.sweeps.scheduling.requests import RequestBuilder
from packtune.worker.jobs import Job

# A trial that says that it compiles for longer than this is taken to hang.
_LONGEST_COMPILE_SECONDS = 600.0
# Raised when the way of measuring changes, so that no cost from before is recalled.
_METHOD = 2


class CostCache:
    """Keeps measured costs for later sweeps with the same shape, code, libraries and nodes."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._storage = Storage(cache_folder() / "costs")
        kinds = {
            (node.accelerator or "", node.gpu_memory, node.simulated) for node in nodes if node.gpus
        }
        self._machine = [sorted(kinds), processor(), versions(), _METHOD]

    def _name(self, run: Run) -> str:
        code = [code_hash(each, run.env.folder) for each in run.code_references]
        return f"{digest([run.shape, code, self._machine])}.json"

    def recall(self, run: Run) -> TrialCost | None:
        try:
            return TypeAdapter(TrialCost).validate_json(self._storage.read(self._name(run)) or b"")
        except (SweepError, ValidationError):
            return None

    def remember(self, run: Run, cost: TrialCost) -> None:
        with contextlib.suppress(SweepError):
            self._storage.write(self._name(run), json.dumps(asdict(cost)).encode())


class _MeasuringClock:
    """Counts the time that measuring takes. It stands still while any trial compiles.

    The trials that train would have to compile too, and mostly find the result in a cache.
    """

    def __init__(self) -> None:
        self._counted, self._until = 0.0, monotonic()
        self._compiling_until: dict[str, float] = {}

    @property
    def _goes_on_at(self) -> float:
        return max([self._until, *self._compiling_until.values()])

    @property
    def is_stopped(self) -> bool:
        return monotonic() < self._goes_on_at

    @property
    def seconds(self) -> float:
        return self._counted + max(monotonic() - self._goes_on_at, 0)

    def note(self, shape: str, is_compiling: bool) -> None:
        self._counted, self._until = self.seconds, monotonic()
        self._compiling_until[shape] = self._until + is_compiling * _LONGEST_COMPILE_SECONDS


class AutoPlacement:
    """Puts runs with `num_gpus: auto` on the CPUs or the cards, after timing each new shape.

    The dispatcher passes all jobs through `hold` and `release`. Those with a fixed share only wait.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.held: list[Job] = []
        self._measuring: set[str] = set()
        self._recalled: set[str] = set()
        self._tried: set[str] = set()
        self._clock = _MeasuringClock()
        self._allowed: float | None = None

    def hold(self, jobs: list[Job], builder: RequestBuilder) -> list[TrialRequest]:
        """Take new jobs. Returns the measuring trials that should run before they do."""
        self.held += jobs
        self._builder, nodes = builder, builder.planner.nodes
        shapes = {job.run.shape: job.run for job in jobs if is_auto(job.run, nodes)}
        if not shapes:
            return []
        self._cache = CostCache(nodes)
        for shape in shapes.keys() - self._recalled:
            self._recalled.add(shape)
            for run in (shapes[shape], on_cpu(shapes[shape])):
                if cost := self._cache.recall(run):
                    self._launch.costs.setdefault(run.shape, cost)
        stacks = [
            each for each in self._open().worth_measuring() if each[0].shape not in self._tried
        ]
        requests = [each for stack in stacks for each in builder.for_measuring(stack)]
        if requests and not self._measuring:
            self._clock, self._allowed = _MeasuringClock(), None
        self._measuring |= {request.trial_spec.jobs[0].run.shape for request in requests}
        self._tried |= self._measuring
        return requests

    def reported(self, run: Run, report: dict[str, Any]) -> None:
        """Take a report of `Measuring`."""
        self._clock.note(run.shape, report.get("compiling", False))
        if "cost" in report:
            self.measured(run, report["cost"])

    def measured(self, run: Run, cost: TrialCost) -> None:
        """Take a shape's measured cost. It also tells how long further measuring is worth."""
        self._launch.costs[run.shape] = cost
        self._cache.remember(run, cost)
        if run.shape in self._measuring:
            self._allowed = self._open().measuring_seconds

    def ended(self, run: Run) -> None:
        """Note that a measuring trial has ended. If it gave no cost, the estimate stands."""
        self._measuring.discard(run.shape)
        self._clock.note(run.shape, is_compiling=False)

    @property
    def is_overdue(self) -> bool:
        if not self.held or self._allowed is None:
            return False
        return not self._clock.is_stopped and self._clock.seconds > self._allowed

    def release(self) -> list[Job]:
        """The jobs that were held, each on its kind of device. Empty while measuring goes on."""
        if self._measuring and not self.is_overdue:
            return []
        self._measuring.clear()
        splitter, devices = self._open(), self._launch.devices
        chosen = [run for run in splitter.runs if run.shape in splitter.chosen]
        devices.add((run, splitter.placed(run).on_cpu) for run in chosen)
        jobs, self.held = [replace(job, run=self._placed(job.run)) for job in self.held], []
        self._say_once(sum(job.run.on_cpu for job in jobs), was_open=bool(chosen))
        return jobs

    def _say_once(self, on_cpus: int, was_open: bool) -> None:
        if on_cpus and not self._launch.has_explained_auto:
            self._launch.has_explained_auto = True
            why = "to end the sweep sooner" if was_open else "as before"
            self._launch.progress.say(
                f"num_gpus is auto, and puts {plural(on_cpus, 'run')} on the CPUs {why}; "
                "give a share to use only cards"
            )

    def _placed(self, run: Run) -> Run:
        is_ours = is_auto(run, self._builder.planner.nodes)
        return on_cpu(run) if is_ours and self._launch.devices.is_on_cpu(run) else run

    def _open(self) -> DeviceSplitter:
        """The splitter for the held runs that have no device yet."""
        runs = [job.run for job in self.held if self._launch.devices.is_on_cpu(job.run) is None]
        return self._launch.prepared.splitter(self._builder.planner, runs)
