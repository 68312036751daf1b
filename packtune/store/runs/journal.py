"""The history of a run that is training, kept apart from its record so that it is written once.

A journal is a folder of parts, each with a line of JSON for each stretch of iterations. On a disk
the lines are appended to one part. An object store cannot append, so there each line is a part.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from packtune.store.files.checksums import Damaged, sealed_json, unsealed_json
from packtune.store.files.layout import JOURNAL_PART, draft_of
from packtune.store.files.storage import READERS, Storage
from packtune.store.runs.records import RunRecord

History = dict[str, list[Any]]
_PART_OR_DRAFT = re.compile(f"{JOURNAL_PART.pattern}|{draft_of(JOURNAL_PART.pattern)}")


class Journal:
    """Reads one run's journal, or writes it for one trial."""

    def __init__(self, storage: Storage, key: str) -> None:
        self._storage, self._folder, self._written = storage, f"runs/{key}.history", 0

    def _part(self, first: int) -> str:
        return f"{self._folder}/{first:010}.jsonl"

    def add(self, record: RunRecord, flush: bool = False) -> None:
        """Write the iterations that are new. The first call replaces an earlier trial's journal."""
        first = self._written
        if record.iterations == first and not (first and flush and self._storage.local):
            return
        rows = {name: values[first:] for name, values in record.history.items()}
        line = sealed_json({"first": first, "history": rows}) + b"\n"
        if first and self._storage.local:
            self._storage.append(self._part(0), line, flush)
        else:
            self._storage.write(self._part(first), line, flush)
        if not first:
            self._delete_parts(keep=self._part(0))
        self._written = record.iterations

    def read(self) -> History:
        """The history up to the first line that is missing or damaged, as after a power cut."""
        names = sorted(filter(JOURNAL_PART.fullmatch, self._storage.sizes(self._folder)))
        with ThreadPoolExecutor(READERS) as pool:
            parts = pool.map(self._storage.read, [f"{self._folder}/{name}" for name in names])
        history: History = {}
        for line in (line for part in parts for line in (part or b"").splitlines()):
            length = length_of(history)
            try:
                stretch, is_sealed = unsealed_json(self._folder, line)
            except Damaged:
                break
            if not is_sealed or stretch.get("first") != length:
                break
            for name, values in stretch["history"].items():
                if name not in history:
                    history[name] = [None] * length
                history[name] += values
        return history

    def delete(self) -> None:
        if self._delete_parts():
            self._storage.delete_if_empty(self._folder)
        self._written = 0

    def _delete_parts(self, keep: str = "") -> bool:
        names = filter(_PART_OR_DRAFT.fullmatch, self._storage.sizes(self._folder))
        parts = {f"{self._folder}/{name}" for name in names} - {keep}
        with ThreadPoolExecutor(READERS) as pool:
            list(pool.map(self._storage.delete, parts))
        return bool(parts)


def length_of(history: History) -> int:
    return len(history.get("steps", ()))
