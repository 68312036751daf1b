"""The interface of an experiment tracker. Each reads its own library's environment variables."""

from typing import Any, Protocol

from packtune.store.runs.events import scalar_rows
from packtune.store.runs.records import RunRecord


class Tracker(Protocol):
    """Mirrors a sweep's runs in a service such as W&B. List a new one in `sending.TRACKERS`."""

    def __init__(self, name: str, sweep_id: str) -> None: ...

    @staticmethod
    def destination(name: str) -> list[str | None]:
        """The settings that say where a sweep's runs go. When one changes, all are sent there."""

    def has_room_for(self, record: RunRecord) -> bool:
        """Whether it can stream this run now. If not, the run is sent whole once it ends."""

    def send(self, record: RunRecord, sent_steps: int) -> None:
        """Log the run's new iterations: those after `sent_steps`, unless the service knows."""

    def end(self, record: RunRecord) -> None:
        """Log a sent run's evaluations, and close it. A later `send` opens it again."""


def labels(record: RunRecord) -> dict[str, str]:
    names = "run_id", "config_id", "env", "algorithm", "status", "simulated"
    return {name: str(getattr(record, name)) for name in names}


def title(record: RunRecord) -> str:
    return f"{record.config_id}-{record.label}"


def settings(record: RunRecord) -> dict[str, Any]:
    return record.params | {"seed": record.seed}


def rows_after(record: RunRecord, steps: float) -> list[tuple[int, dict[str, float]]]:
    counts = record.history.get("steps", [])
    first = next((index for index, each in enumerate(counts) if each > steps), len(counts))
    return scalar_rows(record, first)
