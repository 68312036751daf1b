"""The names of a sweep folder's files. packtune changes no file whose name is not among them."""

import re

from packtune.store.files.storage import PARTIAL, Storage

MANIFEST, MANIFEST_COPY = "sweep.json", "sweep.backup.json"
LOCK, LOCK_HOLDER, LOG = "driver.lock", "driver.lock.holder", "ray.log"
SUBFOLDERS = ("runs", "checkpoints", "policies", "search", "videos")
SET_ASIDE, WORK, TOURNAMENT = "set-aside", "work", "tournament.json"

_KEY = r"[0-9a-f]{12}-(?:0|[1-9]\d*)"
RUN_KEY = re.compile(_KEY)
RECORD = re.compile(rf"({_KEY})\.json")
JOURNAL_PART = re.compile(r"\d{10}\.jsonl")
BUFFER_PART = re.compile(r"\d+-\d+-[0-9a-f]{8}\.pickle")
DECISION = re.compile(r"(batch|generation|round)-\d{5}\.json")
START = "start"
"""The folder with a copy of the policy that `start_from` names."""

_OWN_NAMES = {
    "": "|".join(map(re.escape, (MANIFEST, MANIFEST_COPY, LOCK_HOLDER, TOURNAMENT))),
    "runs/": RECORD.pattern,
    "checkpoints/": rf"{_KEY}\.pickle",
    "policies/": rf"{_KEY}\.safetensors",
    "videos/": rf"{_KEY}\.gif",
    "search/": DECISION.pattern,
    f"{START}/": r"policy\.safetensors",
}
# What a node writes to show that it shares the folder: a random id, or the node's own.
_PROBE = rf"([0-9a-f]{{32}}|[0-9a-f]{{56}}){re.escape(PARTIAL)}"


def record_name(key: str) -> str:
    return f"runs/{key}.json"


def checkpoint_name(key: str) -> str:
    return f"checkpoints/{key}.pickle"


def buffer_folder(key: str) -> str:
    return f"checkpoints/{key}.replay"


def policy_name(key: str) -> str:
    return f"policies/{key}.safetensors"


def work_folder(key: str) -> str:
    return f"{WORK}/{key}"


def events_folder(config_id: str, label: str) -> str:
    return f"tensorboard/{config_id}/{label}"


def draft_of(pattern: str) -> str:
    """The pattern of the temporary names under which files with this pattern are written."""
    return rf"(?:{pattern})\.[0-9a-f]{{8}}{re.escape(PARTIAL)}"


def discard_drafts(storage: Storage) -> None:
    """Delete the temporary files that a killed writer left behind."""
    for folder, names in _OWN_NAMES.items():
        pattern = re.compile(draft_of(names) + ("" if folder else f"|{_PROBE}"))
        for name in filter(pattern.fullmatch, storage.sizes(folder)):
            storage.delete(folder + name)


def set_aside(storage: Storage, name: str) -> str:
    """Move a file that cannot be used out of the way, and return its new name."""
    new_name, copies = f"{SET_ASIDE}/{name}", 1
    while storage.exists(new_name):
        copies += 1
        new_name = f"{SET_ASIDE}/{name}.{copies}"
    storage.move(name, new_name)
    return new_name
