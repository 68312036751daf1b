"""The program of a sweep's batch script. It runs the driver, and requeues an unfinished sweep.

    python -m packtune.cluster.slurm.supervisor SUBMISSION_FOLDER

| signal | comes | and the sweep |
|---|---|---|
| SIGUSR1 | shortly before the time limit | saves, and is then requeued |
| SIGINT | from `packtune stop` | saves and ends |
| SIGTERM | to each of the job's processes, before SIGKILL | saves, and Slurm is asked why |
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from packtune.child_processes import module_command
from packtune.cluster.launchers.base import JOB_MODULE, REQUEST, REQUEUED
from packtune.cluster.slurm.commands import ONE_TASK, queued_job, slurm, step_variables
from packtune.cluster.slurm.records import JobRecord, read_record
from packtune.errors import BadInput
from packtune.store.files.layout import TOURNAMENT
from packtune.store.folder import Folder
from packtune.store.inventory import Inventory

Process = subprocess.Popen[bytes]
MOST_IDLE_STARTS = 3
TIME_LIMIT, PREEMPTED, FAILED = "it met its time limit", "it was pre-empted", "its driver failed"
BY_SLURM, _STOPPED = "Slurm was asked for that", 130
_AGAIN = "To go on, submit the same sweep again."


def say(message: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}", flush=True)


def is_complete(out: str) -> bool:
    with contextlib.suppress(BadInput):
        return Folder(out).require_manifest().complete
    return False


def work_in(out: str) -> int:
    """A number that grows with any work that a sweep folder gains."""
    try:
        manifest = (folder := Folder(out)).require_manifest()
        records = Inventory(folder, manifest).records()
        work = sum(each.steps + (each.status != "running") for each in records)
        return work + folder.storage.sizes("").get(TOURNAMENT, 0)
    except BadInput:
        return 0


@contextlib.contextmanager
def _lookout() -> Iterator[Process]:
    """An idle step. As a pre-emption's grace time begins, Slurm signals only a job's steps."""
    step = subprocess.Popen(
        [*ONE_TASK, "--gres=none", "--job-name=packtune-lookout", "cat"],
        env=step_variables(),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        yield step
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.communicate(timeout=2)
        step.kill()


class Supervisor:
    """One start of a job."""

    def __init__(self, folder: Path) -> None:
        self._signals: set[int] = set()
        for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._signals.add(number))
        self._folder, request = folder, json.loads((folder / REQUEST).read_text())
        record = read_record(folder.parent, job := os.environ["SLURM_JOB_ID"])
        if not record or record.request != str(folder):  # The user has called sbatch.
            record = JobRecord(
                job, str(folder), request["spec"].get("name", "sweep"), request["out"]
            )
        self._record, self._restarts = record, int(os.environ.get("SLURM_RESTART_COUNT", 0))

    def run(self) -> int:
        """Returns the batch script's exit status."""
        record = self._record
        record.log, record.exit_status = os.path.realpath("/dev/stdout"), None
        if not record.starts:
            record.progress = work_in(record.out)
        record.starts += 1
        record.write()
        say(f"{record.job} starts on {os.environ['SLURM_JOB_NODELIST']}; start {record.starts}")
        command = module_command(JOB_MODULE, self._folder, *[REQUEUED] * record.has_trained)
        with _lookout() as lookout, subprocess.Popen(command, stderr=subprocess.STDOUT) as driver:
            self._wait(driver, lookout)
            # After SIGTERM this does not wait for the driver, since SIGKILL may come first.
            record.exit_status = self._conclude(driver.poll())
            record.write()
        return _STOPPED if record.exit_status is None else record.exit_status

    def _wait(self, driver: Process, lookout: Process) -> None:
        """Wait for the driver's end, or for SIGTERM. The first signal has the driver save."""
        has_asked = False
        while driver.poll() is None and not self._signals:
            if not has_asked and lookout.poll() is not None:
                has_asked = True
                if self._cause(None) == PREEMPTED:
                    break
            time.sleep(0.1)
        driver.terminate()
        while driver.poll() is None and signal.SIGTERM not in self._signals:
            time.sleep(0.1)

    def _conclude(self, status: int | None) -> int | None:
        """Given the driver's exit status, return the job's, or requeue the job and return None."""
        record = self._record
        if status in (0, 2) or (status == 1 and is_complete(record.out)):
            return status
        if (cause := self._cause(status)) in (PREEMPTED, BY_SLURM):
            # First of all, since reading a large folder may take longer than Slurm leaves.
            is_requeued = self._requeue(cause)
            self._note_progress()
            return None if is_requeued else _STOPPED
        has_progressed = self._note_progress()
        cause = cause and self._cause(status)  # The user may have cancelled it meanwhile.
        record.idle_starts += cause == TIME_LIMIT and not has_progressed
        if not cause:
            say(f"Stopped. {_AGAIN}")
            return _STOPPED
        if cause == FAILED and not has_progressed:
            say(f"Not requeued: {cause}, and it has trained nothing. {_AGAIN}")
            return 1
        if record.idle_starts >= MOST_IDLE_STARTS:
            advice = (
                "Give it more --time; a trainer of your own must also resume from a checkpoint."
            )
            say(f"Not requeued: {record.idle_starts} starts in a row have added nothing. {advice}")
            return 1
        return None if self._requeue(cause) else _STOPPED

    def _note_progress(self) -> bool:
        """Returns whether the folder holds more work than it ever has."""
        record, progress = self._record, work_in(self._record.out)
        if has_progressed := progress > record.progress:
            record.progress, record.idle_starts, record.has_trained = progress, 0, True
        return has_progressed

    def _cause(self, status: int | None) -> str | None:
        """Why an unfinished sweep has stopped. None if someone has asked for that."""
        if signal.SIGINT in self._signals:
            return None
        with contextlib.suppress(BadInput):
            if (job := queued_job(self._record.number)) and job.is_preempted:
                return PREEMPTED
            if job and job.reason == "TimeLimit":
                return TIME_LIMIT
            if job and job.restarts > self._restarts:
                return BY_SLURM
            if job and job.state != "RUNNING":
                return None
        if signal.SIGUSR1 in self._signals and signal.SIGTERM not in self._signals:
            return TIME_LIMIT
        return None if self._signals or status == _STOPPED else FAILED

    def _requeue(self, cause: str) -> bool:
        self._record.write()
        try:
            if not ((job := queued_job(self._record.number)) and job.restarts > self._restarts):
                slurm("scontrol", "requeue", self._record.number)
        except BadInput as refusal:
            say(f"Stopped, as {cause}, and Slurm does not requeue it: {refusal}. {_AGAIN}")
            return False
        say(f"Requeued, as {cause}.")
        return True


if __name__ == "__main__":
    sys.exit(Supervisor(Path(sys.argv[1])).run())
