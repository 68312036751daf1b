"""Runs a user's trainer in a process of its own, and turns its reports into iterations."""

import math
import shlex
import signal
import tempfile
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from packtune.engines.own.base import OpaqueTrainer
from packtune.engines.own.processes import Chunk, Launch, OutputLog, ProcessGroup
from packtune.engines.own.reports import WITHDRAWN, BadReport, Origin, Report, ReportLog, Rows
from packtune.engines.process_facts import process_facts
from packtune.engines.trainer import Allocation, Outcome, Restart, RunEnd, RunFailure
from packtune.envs.stepping.stalls import AwakeTimer
from packtune.errors import BadInput, ProcessKilled, says_out_of_memory
from packtune.hyperparameters.own_trainers import OwnParams
from packtune.search_spaces.configs import Run
from packtune.secret_values import Mask
from packtune.store.runs.checkpoints import EngineState
from packtune.store.runs.work_folders import WorkFolder

_WAIT_SECONDS, _SHOWN_LINES = 0.25, 6
# Past its budget, a trainer may go on reporting for this long, or this part of its time.
_OVERRUN_SECONDS, _OVERRUN_PART = 10.0, 0.1


def _is_rescaled(before: int, old_budget: int | None, now: float, budget: int | None) -> bool:
    """Whether a restarted trainer's first report is later only because its budget has grown.

    One that reports at every tenth of its budget would otherwise seem to have resumed.
    """
    if not (old_budget and budget) or old_budget == budget:
        return False
    return math.isclose(before / old_budget, now / budget, rel_tol=0.05)


class ProcessTrainer(OpaqueTrainer):
    """Base class of the script and function trainers. A subclass launches and parses reports.

    The first report shows whether the trainer has resumed: earlier reports before its step are
    kept. At its budget the trainer is left to end by itself, since it may still save or evaluate.
    If it trains on instead it is ended, and its later reports do not count.

    `scratch` is a private, temporary folder for files that may hold a secret. `given` is any input
    beside the parameters, such as the command, whose secrets `mask` must hide too.
    """

    works_ahead = True
    subject: str
    """The name that messages give the trainer, such as 'the command'."""
    knows_budget = True

    def __init__(
        self, run: Run, allocation: Allocation, stall_seconds: float, given: Any = None
    ) -> None:
        super().__init__(run, allocation)
        assert isinstance(run.params, OwnParams)
        self.params = run.params
        self.work, self._stall_seconds = WorkFolder(allocation.location, run.key), stall_seconds
        self.code: dict[str, str] = {}
        """The hashes of the user's files that it runs."""
        self._log, self._reports = OutputLog(self.work.log), ReportLog(self.work.reports)
        self.mask = Mask.of([self.params.for_trainer, run.env.reference, given])
        self._scratch = tempfile.TemporaryDirectory(prefix="packtune-", ignore_cleanup_errors=True)
        self.scratch = Path(self._scratch.name)
        self._outcomes: deque[Outcome] = deque()
        self._group: ProcessGroup | None = None
        self._earlier, self._origin = self._reports.read(), self._reports.origin()
        self._early: list[Report] = []
        self._began = self._launched = self._last_report = time.monotonic()
        self._silence, self._age = AwakeTimer(), AwakeTimer()
        self._memory = self._kept = 0
        self._unscored_until: int | None = None
        """The steps of the latest score that was not finite, with no finite one before it."""
        self._forget_scores()

    def _forget_scores(self) -> None:
        marks = self.allocation.steps, self.allocation.pause_at
        self._rows = Rows((each.name for each in self.run.env.metrics), marks)
        self._has_scored = self._has_trained = False
        self._late: list[Report] = []
        self._spent_at: float | None = None

    @property
    def has_steps(self) -> bool:
        """Whether its reports carry real steps, and not a count of calls in their place."""
        return True

    @abstractmethod
    def launch(self) -> Launch: ...

    @abstractmethod
    def reports_in(self, chunk: Chunk) -> Iterable[Report]: ...

    def reports_elsewhere(self, is_last: bool) -> Iterable[Report]:
        return ()

    @abstractmethod
    def never_reported(self, name: str | None) -> str:
        """The error message for a metric that was never reported, or with None for the score."""

    def is_reporting_other_names(self) -> bool:
        return False

    def check_first_score(self) -> None:
        """Hook for the first score after step 0. It may raise BadReport to fail the run."""

    def last_notes(self) -> Iterable[str]:
        return ()

    def advice_on_exit(self) -> str | None:
        return None

    def clean_up(self) -> None:
        """Hook that is called once the processes have ended, before the run's folder is stored."""

    def iterate(self) -> dict[str, Outcome]:
        """Start or poll the process, and return the next outcome, if one is ready soon."""
        if not self._outcomes:
            try:
                self._follow(self._group) if self._group else self._start()
            except BadReport as error:
                self._fail(str(error))
        return {self.run.key: self._outcomes.popleft()} if self._outcomes else {}

    def _start(self) -> None:
        try:
            launch = self.launch()
            shown = shlex.join(map(self.mask.text, launch.command))
            self._log.write(f"$ {shown}\n".encode(errors="replace"))
            self._log.forget_tail()
            self._group = ProcessGroup(launch, self.scratch, self._log, self.mask)
        except (OSError, ValueError, BadInput) as error:
            self._fail(f"{self.subject} cannot start: {error}")
        self._began = self._launched = self._last_report = time.monotonic()

    def _follow(self, group: ProcessGroup) -> None:
        status = group.status
        self._take(group.read(_WAIT_SECONDS) if status is None else group.end(), status is not None)
        silence = self._silence.since(max(self._last_report, group.last_output))
        age = self._age.since(self._began)
        if status is not None:
            self._conclude(status)
        elif silence > self._stall_seconds:
            self._give_up(f"was silent for {self._stall_seconds:g} s (recovery.stall_seconds)")
        elif self._spent_at:
            allowed = max(_OVERRUN_SECONDS, _OVERRUN_PART * (self._spent_at - self._began))
            if self._last_report > self._spent_at + allowed:
                self.notes.append(f"{self.subject} trained on past stop.steps, and was ended")
                self._late.clear()
                self._conclude(0)
            elif self._late and not self.knows_budget:
                self._conclude(0)
        elif not self._has_scored and self._unscored_until is not None:
            if self._unscored_until > (self.allocation.steps or math.inf):
                self._conclude(0)
        elif not self._has_scored and age > self._stall_seconds:  # noqa: SIM102
            if self.is_reporting_other_names():
                waited = f"within {self._stall_seconds:g} s (recovery.stall_seconds)"
                self._fail(f"{waited}, {self.never_reported(None)}")

    def _take(self, chunks: Iterator[Chunk], is_last: bool) -> None:
        reports = [report for chunk in chunks for report in self.reports_in(chunk)]
        reports += self.reports_elsewhere(is_last)
        while WITHDRAWN in reports:
            place = reports.index(WITHDRAWN)
            self._withdraw(reports[:place])
            reports = reports[place + 1 :]
        if not reports:
            return
        self._last_report = time.monotonic()
        if not self._has_scored:
            self._early = reports = self._without_leading_nan(self._early + reports)
            first = next((each for each in reports if each.score is not None), None)
            if first is None:
                return
            self._go_back_to(first.steps)
        if not self._has_trained and any(r.steps and r.score is not None for r in reports):
            self._has_trained = True
            self.check_first_score()
        timed = [each._replace(seconds=self._last_report - self._began) for each in reports]
        self._reports.append(timed)
        for report in timed:
            self._enter(report)

    def _without_leading_nan(self, reports: list[Report]) -> list[Report]:
        """Drop the NaN or infinite scores that precede the first finite one.

        They are no divergence, but the mean of no episodes, or a best so far of -inf.
        """
        for place, report in enumerate(reports):
            if report.score is not None and math.isfinite(report.score):
                break
            if report.score is not None:
                self._unscored_until, reports[place] = report.steps, report._replace(score=None)
        return [each for each in reports if each.score is not None or each.metrics]

    def _withdraw(self, pending: list[Report]) -> None:
        """Discard the scores since the latest launch, and keep the metrics. See WITHDRAWN."""
        own = self._reports.read()[self._kept :] if self._has_scored else self._early
        self._early = [each._replace(score=None) for each in (*own, *pending) if each.metrics]
        self._began = self._launched
        self._forget_scores()

    def _go_back_to(self, steps: float) -> None:
        """Rebuild the history from the reports that earlier launches made before this step."""
        earlier, origin, budget = self._earlier, self._origin, self.allocation.steps
        scored = [i for i, each in enumerate(earlier) if each.score is not None]
        kept = [index for index in scored if earlier[index].steps < steps]
        if kept and _is_rescaled(earlier[scored[0]].steps, origin.budget, steps, budget):
            kept = []
        reports = earlier[: None if kept == scored else kept[-1] + 1] if kept else []
        origin = origin if reports else Origin(budget, self.code)
        self._reports.write(reports, origin)
        self._has_scored, self._kept = True, len(reports)
        note = "started again from its first step, since it did not resume from a checkpoint"
        self._outcomes.append(
            Restart(bool(reports), note if scored and not reports else None, origin.code)
        )
        self._began -= reports[-1].seconds if reports else 0
        for report in reports:
            self._enter(report)

    def _enter(self, report: Report) -> None:
        is_further = report.score is not None and report.steps > self._rows.steps
        if self._spent_at and (self._late or is_further):
            self._late.append(report)
            return
        self._add(report)
        if self.allocation.steps and self._rows.steps >= self.allocation.steps:
            self._spent_at = self._spent_at or time.monotonic()
        elif self._rows.is_due:
            self._outcomes.append(self._rows.take())

    def _add(self, report: Report) -> None:
        if report.score is None or math.isfinite(report.score):
            self._rows.add(report)
        else:
            self._outcomes.append(RunFailure("diverged", "its score is not finite"))

    def _give_up(self, what: str) -> None:
        """Fail the run with the log's last lines. If its budget is spent, only add a note."""
        lines = " | ".join(self._log.last_lines(_SHOWN_LINES))
        message = f"{self.subject} {what}" + (f"; its last lines: {lines}" if lines else "")
        if self._spent_at:
            self.notes.append(self.mask.text(f"after its last step, {message}"))
            self._conclude(0)
        else:
            self._fail("; ".join(filter(None, [message, self.advice_on_exit()])))

    def _fail(self, message: str) -> None:
        self._outcomes.append(RunFailure("failed", self.mask.text(message)))

    def _conclude(self, status: int) -> None:
        if status and not self._spent_at:
            self._raise_if_worth_retrying(status)
        if status:
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            self._give_up(how)
            return
        if not self._has_scored and self._unscored_until is not None:
            self._outcomes.append(RunFailure("diverged", "its score was never finite"))
            return
        if not self._has_scored and self._earlier:
            self._go_back_to(math.inf)  # Its checkpoint says that all is done.
        for report in self._late if self.knows_budget else ():
            self._add(report)
        missing = [each.name for each in self.run.env.metrics if each.name not in self._rows.given]
        if not self._has_scored or missing:
            self._fail(self.never_reported(missing[0] if self._has_scored else None))
        elif not self._rows.steps:
            self._fail(f"{self.subject} reported every score at step 0")
        else:
            self._finish()

    def _raise_if_worth_retrying(self, status: int) -> None:
        if -status in (signal.SIGKILL, signal.SIGTERM):
            name = signal.Signals(-status).name
            raise ProcessKilled(f"{self.subject} got {name}, as when a node runs out of memory")
        if line := next(filter(says_out_of_memory, self._log.last_lines(_SHOWN_LINES)), None):
            raise MemoryError(line)

    def _finish(self) -> None:
        budget = self.allocation.steps or 0
        is_early = self.has_steps and self._rows.is_far_short_of(budget)
        if is_early:
            self.notes.append(f"{self.subject} ended by itself, well short of stop.steps")
        self.notes += self.last_notes()
        if self._rows.has_scores:
            self._outcomes.append(self._rows.take())
        self._outcomes.append(RunEnd(self._rows.take_metrics(), is_early))

    def save(self, key: str) -> EngineState:
        self.work.store()
        return {"exact": False}

    def actors(self) -> list[dict[str, Any]]:
        self._memory = max(self._memory, self._group.host_memory() if self._group else 0)
        facts = {"device": self.allocation.device, "host_memory": self._memory}
        return [process_facts("main") | facts]

    def computed_in(self) -> dict[str, Any]:
        return super().computed_in() | {"code": self.code}

    def close(self) -> None:
        """End the process. Its last reports are still logged, as its checkpoint may be that far."""
        group, self._group = self._group, None
        try:
            if group:
                self._take(group.end(), is_last=True)
        except BadReport:
            pass
        finally:
            if group:
                group.close()
            self._log.close()
            if self.scratch.exists():
                self.clean_up()
            self._scratch.cleanup()
            self.work.close()
