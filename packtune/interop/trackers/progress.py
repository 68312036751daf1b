"""The folder's note of what a tracker has been sent."""

import json
from typing import Any

from packtune.search_spaces.configs import digest
from packtune.store.folder import Folder
from packtune.store.runs.records import RunRecord

Sent = dict[str, dict[str, Any]]
"""By a run's key: the `steps` that were sent, a hash of the destination that they went `to` and,
once the run is closed there, how it had `ended`."""


def _name(tracker: str) -> str:
    return f"trackers/{tracker}.json"


def ending_of(record: RunRecord) -> list[Any]:
    evaluations = [digest(record.evaluations)] if record.evaluations else []
    return [record.status, record.iterations, *evaluations]


def read_sent(tracker: str, folder: Folder, destination: str) -> Sent:
    """What has gone to this destination. Nothing, if the note is damaged.

    A tracker knows its own runs, so none is sent twice.
    """
    try:
        note = json.loads(folder.storage.read(_name(tracker)) or "{}")
        # Earlier releases noted no destination, and no steps for a run that they did not send.
        sent = {key: {"to": destination} | each for key, each in note.items() if "steps" in each}
    except (ValueError, TypeError, AttributeError):
        return {}
    return {key: each for key, each in sent.items() if each["to"] == destination}


def write_sent(tracker: str, folder: Folder, sent: Sent) -> None:
    folder.storage.write(_name(tracker), json.dumps(sent).encode(), flush=False)
