"""The launcher behind `submit --slurm`: a sweep is one batch job, which requeues itself."""

import codecs
import contextlib
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from packtune.cluster.launchers.base import QUEUE_SECONDS, Launcher, Submission, latest_progress
from packtune.cluster.slurm.commands import (
    NoAnswer,
    QueuedJob,
    on_cluster,
    partition_nodes,
    queued_job,
    slurm,
)
from packtune.cluster.slurm.options import JobOptions, read_options
from packtune.cluster.slurm.records import (
    JOB_PREFIX,
    JobRecord,
    latest_record,
    read_record,
    state_folder,
)
from packtune.cluster.slurm.script import NAME_PREFIX, batch_script
from packtune.cluster.slurm.sizing import describe, size_job
from packtune.errors import BadInput, short_repr
from packtune.resources.machines.nodes import Node
from packtune.store.files.storage import Storage

_LOOK_SECONDS = 1.0
_OUTCOMES = {0: "succeeded", 130: "stopped"}


def _refuse_unsuited(submission: Submission, asked: JobOptions) -> None:
    if submission.pip:
        raise BadInput("--pip: a Slurm job runs in this Python, so install the package there")
    if submission.variables and ("--print" in submission.flags or not asked.passes_variables):
        raise BadInput(
            "--env is never written into a script, and needs sbatch's --export=ALL. A job gets "
            "the variables of the shell that submits it, so export them there"
        )


def _new_folder() -> Path:
    """Only the user can read it, since the request has the spec as it was typed."""
    try:
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-"), dir=state_folder()))
    except OSError as error:
        raise BadInput(
            f"cannot keep the job's files in {state_folder()}: {error.strerror}; set "
            "XDG_STATE_HOME to a folder that the compute nodes share"
        ) from None


class Slurm(Launcher):
    """A job runs this Python on the user's files where they lie, so the nodes must share both."""

    usage = (
        "Submit one Slurm job, which requeues itself until the sweep is done. What follows `--` "
        "goes to sbatch. With --print, only write the batch script."
    )
    flags = ("--print",)

    def submit(self, submission: Submission, say: Callable[[str], None]) -> str | None:
        asked, out = read_options(submission.arguments), submission.out
        _refuse_unsuited(submission, asked)
        if "://" in out and not out.startswith("file://"):
            Storage.check_uri(out)
        else:
            out = Storage(out).location
        is_printing = "--print" in submission.flags
        if not is_printing and (job := self.job_on(out)):
            raise BadInput(f"{job} already has the sweep in {out}; `packtune stop {job}` ends it")
        simulated = submission.run_options["simulate_gpus"]
        accelerator = submission.spec.packing.accelerator
        like = Node("", 0, simulated, simulated=simulated > 0, accelerator=accelerator)
        sizes = partition_nodes(asked.partition)
        size = size_job(lambda nodes: submission.plan(nodes)[1], asked, sizes, like)
        folder, name = _new_folder(), submission.spec.name
        replace(submission, out=out).write_request(folder, submission.spec.folder, None)
        script = batch_script(name, folder, [*size.options, *submission.arguments], asked.seconds)
        for line in describe(size, asked.nodes):
            say(line)
        if is_printing:
            sys.stdout.write(script)
            return None
        try:
            # On the command line too, since sbatch's variables outrank a script's options.
            command = "sbatch", "--parsable", *submission.arguments
            said = slurm(*command, given=script, variables=submission.variables)
            if not (found := re.search(r"(?m)^(\d+)(?:;(\S+))?$", said)):
                raise BadInput(f"sbatch has started no job{said and f': {said.strip()}'}")
        except NoAnswer as silence:
            raise BadInput(f"{silence}\nSee whether `squeue --me` lists the job anyway.") from None
        except BadInput:
            shutil.rmtree(folder)
            raise
        record = JobRecord(found[1], str(folder), name, out, cluster=found[2])
        if not (started := self._record(record.job)) or started.request != record.request:
            record.write()
        say(f"the sweep folder is {out}")
        return record.job

    @classmethod
    def job_on(cls, out: str) -> str | None:
        with contextlib.suppress(BadInput):  # This machine may have no Slurm, or no answer.
            record = latest_record(out)
            queued = record and queued_job(record.number, record.cluster)
            return record.job if record and queued and not queued.has_ended else None
        return None

    def _record(self, job: str) -> JobRecord | None:
        if not re.fullmatch(rf"{JOB_PREFIX}\d+", job):
            raise BadInput(f"{short_repr(job)} is not a job id")
        return read_record(state_folder(), job.removeprefix(JOB_PREFIX))

    def _queued(self, job: str) -> QueuedJob | None:
        """The job while it waits or runs. A printed script's has no record until it starts."""
        record = self._record(job)
        queued = queued_job(job.removeprefix(JOB_PREFIX), record.cluster if record else None)
        if not (record or (queued and queued.name.startswith(NAME_PREFIX))):
            raise BadInput(f"you have no sweep's job {job}")
        return queued

    def status(self, job: str) -> str:
        queued, record = self._queued(job), self._record(job)
        if queued and not queued.has_ended:
            state = queued.state.lower() + (
                "" if queued.reason == "None" else f" ({queued.reason})"
            )
        elif record and record.exit_status is not None:
            state = _OUTCOMES.get(record.exit_status, "failed")
        else:
            state = queued.state.lower() if queued else "ended by Slurm"
        if not record:
            return f"{job}: {state}"
        starts = f"; started {record.starts} times" if record.starts > 1 else ""
        log = self.logs(job)
        latest = latest_progress(log) or "".join(log.splitlines(keepends=True)[-10:])
        if not record.starts and queued and queued.state == "FAILED":
            latest = latest or f"Can the nodes run {sys.executable}, and write in {record.request}?"
        return f"{job}: {state}{starts}; {record.name} -> {record.out}\n{latest}".rstrip()

    def _output_from(self, job: str, start: int) -> bytes:
        if record := self._record(job):
            path = record.log or Path(record.request, f"{record.number}.log")
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as log:
                log.seek(start)
                return log.read()
        return b""

    def logs(self, job: str) -> str:
        if not self._record(job):
            self._queued(job)
        return self._output_from(job, 0).decode(errors="replace")

    def follow(self, job: str, show: Callable[[str], None]) -> None:
        decoder, shown, due = codecs.getincrementaldecoder("utf-8")("replace"), 0, 0.0
        self._queued(job)
        has_ended = False
        while not has_ended:
            record = self._record(job)
            if time.monotonic() >= due or (record and record.exit_status is not None):
                due = time.monotonic() + QUEUE_SECONDS
                with contextlib.suppress(NoAnswer):
                    has_ended = not (queued := self._queued(job)) or queued.has_ended
            output = self._output_from(job, shown)
            shown += len(output)
            show(decoder.decode(output))
            time.sleep(0 if has_ended else _LOOK_SECONDS)

    def exit_status(self, job: str) -> int:
        if (record := self._record(job)) and record.exit_status is not None:
            return record.exit_status
        return 130 if (queued := self._queued(job)) and queued.state == "CANCELLED" else 1

    def stop(self, job: str) -> None:
        """A running job is only signalled, since scancel itself leaves it little time to save."""
        record, number = self._record(job), job.removeprefix(JOB_PREFIX)
        variables = on_cluster(record.cluster if record else None)
        while (queued := self._queued(job)) and not queued.has_ended:
            options = ["--batch", "--signal=INT"] if queued.state == "RUNNING" else []
            with contextlib.suppress(BadInput):  # It may just have ended.
                slurm("scancel", *options, number, variables=variables)
            time.sleep(2 * _LOOK_SECONDS)
