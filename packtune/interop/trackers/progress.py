"""The folder's note of what a tracker has been sent."""

import json
from collections.abc import Mapping
from typing import Any

from packtune.store.folder import Folder
from packtune.store.records import RunRecord

Sent = dict[str, dict[str, Any]]
"""By a run's key: the `steps` that were sent and, once it is closed there, how it had `ended`."""


def _name(tracker: str) -> str:
    return f"trackers/{tracker}.json"


def ending_of(record: RunRecord) -> list[Any]:
    return [record.status, record.iterations]


def read_sent(tracker: str, folder: Folder) -> Sent:
    """Nothing, if the note is damaged. A tracker knows its own runs, so none is sent twice."""
    try:
        return dict(json.loads(folder.storage.read(_name(tracker)) or "{}"))
    except (ValueError, TypeError):
        return {}


def write_sent(tracker: str, folder: Folder, sent: Sent) -> None:
    folder.storage.write(_name(tracker), json.dumps(sent).encode(), flush=False)


def pass_over(tracker: str, folder: Folder, records: Mapping[str, RunRecord]) -> None:
    """For a tracker that has no note yet: leave out the runs that have ended.

    An earlier release, which kept no note, has sent those.
    """
    if not folder.storage.exists(_name(tracker)):
        ended = {k: {"ended": ending_of(r)} for k, r in records.items() if r.status != "running"}
        write_sent(tracker, folder, ended)
