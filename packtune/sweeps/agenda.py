"""What is left to do: the runs that the spec asks for, less those that the folder holds.

Starting, resuming, retrying and extending a sweep are all this one subtraction.
"""

from collections.abc import Iterable, Iterator, Sequence

from packtune.analysis.reruns import not_comparable
from packtune.analysis.scores import has_stopped
from packtune.search_spaces.configs import Run
from packtune.search_spaces.spec import Spec, Stop
from packtune.sweeps.jobs import Job
from packtune.sweeps.ledger import Ledger


class Agenda:
    """Hands out each job once. A skipped run is tried again: the cluster may have changed."""

    def __init__(self, spec: Spec, runs: list[Run], ledger: Ledger, retry_failed: bool) -> None:
        self._spec, self.runs, self._ledger = spec, runs, ledger
        self._settled = ("diverged",) if retry_failed else ("diverged", "failed")
        self._issued: set[tuple[str, Stop]] = set()

    def originals(self) -> list[Job]:
        return self._unissued(Job(run, self._spec.stop) for run in self.runs)

    def reruns(self, numbers: Sequence[int]) -> list[Job]:
        return self._unissued(self._repeats(numbers))

    def _repeats(self, numbers: Sequence[int]) -> Iterator[Job]:
        """A rerun takes as many iterations as its original took, whatever stopped that."""
        for run in self.runs if numbers else ():
            original = self._ledger.records.get(run.key)
            if not original or original.status != "finished":
                continue
            if not not_comparable(self._spec.algorithm, original.resumed):
                stop = Stop(iterations=original.iterations, window=self._spec.stop.window)
                lanes = original.replay.get("stack_size") or 0
                for number in numbers:
                    yield Job(Run(run.config, run.seed, number), stop, lanes=lanes)

    def _unissued(self, jobs: Iterable[Job]) -> list[Job]:
        missing = []
        for job in jobs:
            if (job.run.key, job.stop) in self._issued:
                continue
            self._issued.add((job.run.key, job.stop))
            record = self._ledger.records.get(job.run.key)
            if record and record.status in self._settled:
                continue
            if record and record.status == "finished" and has_stopped(job.stop, record):
                continue
            lanes = job.lanes or (record and record.replay.get("stack_size")) or 0
            missing.append(Job(job.run, job.stop, job.status_at_stop, lanes))
        return missing
