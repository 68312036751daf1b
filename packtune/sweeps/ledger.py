"""The driver's summary of the folder: every run's record, without its history."""

from dataclasses import replace

from packtune.analysis.folder import Folder
from packtune.analysis.records import RunRecord
from packtune.search_spaces.configs import Run


class Ledger:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.records: dict[str, RunRecord] = {}
        for record in folder.records():
            self._keep(record)

    def _keep(self, record: RunRecord) -> None:
        self.records[record.key] = replace(record, history={}, actors=[])

    def refresh(self, run: Run) -> RunRecord | None:
        """Read again what a trial has written."""
        if record := self.folder.record(run.key):
            self._keep(record)
        return record

    def settle(self, run: Run, notes: tuple[str, ...] = (), **facts: object) -> None:
        """Record an end that no trial will write. What the run has done so far is kept."""
        record = self.folder.record(run.key) or RunRecord.of(run)
        record = replace(record, notes=list(dict.fromkeys([*record.notes, *notes])), **facts)  # type: ignore[arg-type]
        self.folder.write_record(record)
        self._keep(record)
