"""Brings a damaged sweep folder back to where a launch can go on. It deletes nothing.

What cannot be used is moved to set-aside/. The launch then finds those runs missing, and restores
each from its checkpoint or trains it again.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from packtune.errors import BadInput
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import (
    LOCK,
    MANIFEST,
    MANIFEST_COPY,
    RECORD,
    SUBFOLDERS,
    TOURNAMENT,
    checkpoint_name,
    policy_name,
    set_aside,
)
from packtune.store.folder import Folder
from packtune.store.manifest import Manifest, NotAManifest, read_manifest
from packtune.store.runs.checkpoints import read_checkpoint
from packtune.store.runs.records import RunRecord
from packtune.sweeps.resume.ledger import Ledger

# For a folder that has lost both manifests, until a rule is found that fits its runs.
_FIRST_ROUTING_RULE = 1


@dataclass
class StoredManifest:
    """A folder's manifest, or the best stand-in for it. None where the folder holds no sweep."""

    manifest: Manifest | None
    damaged: list[Damaged] = field(default_factory=list)
    remark: str | None = None
    is_rebuilt: bool = False


def find_manifest(folder: Folder, spec: Spec) -> StoredManifest:
    """Read the manifest, or its copy, or else rebuild one from `spec`. Changes nothing.

    Raises BadInput for a folder that is not a sweep's and has files of the same names.
    """
    found, damaged = {}, {}
    for name in (MANIFEST, MANIFEST_COPY):
        try:
            found[name] = read_manifest(folder.storage, name)
        except Damaged as damage:
            damaged[name] = damage
        except BadInput:
            if not found.get(MANIFEST):
                raise  # A later format, which the copy cannot have if the manifest has not.
            damaged[name] = Damaged(name, "its format is not the manifest's")
    first, copy = found.get(MANIFEST), found.get(MANIFEST_COPY)
    try:
        folder.check_against_copy(first, copy)
    except Damaged as damage:
        first, damaged[MANIFEST] = None, damage
    if first:
        return StoredManifest(first, list(damaged.values()))
    lost = str(damaged.get(MANIFEST, f"{MANIFEST} is missing"))
    if copy:
        return StoredManifest(copy, list(damaged.values()), f"{lost}; restored from its copy")
    if owners := folder.owners():
        manifest = Manifest(
            spec.written(), str(spec.folder), 0, _FIRST_ROUTING_RULE, algorithms=spec.declarations
        )
        manifest.sweep_id = next((owner for owner, _ in owners.most_common() if owner), None)
        remark = f"{lost}; rebuilt from the spec, without its list of launches"
        return StoredManifest(manifest, list(damaged.values()), remark, is_rebuilt=True)
    entries = folder.storage.sizes()
    is_foreign = any(isinstance(damage, NotAManifest) for damage in damaged.values())
    if damaged and not is_foreign and (LOCK in entries or not entries.get(MANIFEST)):
        return StoredManifest(None, list(damaged.values()), f"{lost}; no run had been stored")
    own_files = [TOURNAMENT] if spec.self_play else []
    if taken := [name for name in (*damaged, *SUBFOLDERS, *own_files) if name in entries]:
        raise BadInput(
            f"{folder.location} holds '{taken[0]}' and is not a sweep folder; choose another"
        )
    return StoredManifest(None)


def repair(stored: StoredManifest, ledger: Ledger) -> list[str]:
    """Move what is damaged or foreign out of the way. Returns a line on what follows from each."""
    for damage in stored.damaged:
        set_aside(ledger.folder.storage, damage.name)
    remarks = [stored.remark] if stored.remark else []
    return [*remarks, *_repair_records(ledger), *_repair_other_files(ledger)]


def _repair_records(ledger: Ledger) -> Iterator[str]:
    storage, inventory = ledger.folder.storage, ledger.inventory
    faults = {name: f"{name} is missing" for name in inventory.missing()}
    lost = {*faults, *(damage.name for damage in inventory.damaged)}
    unusable = {damage.name: str(damage) for damage in inventory.damaged}
    unusable |= {name: f"{name} is not counted ({why})" for name, why in inventory.strays.items()}
    for name, fault in (faults | unusable).items():
        if not (named := RECORD.fullmatch(name.removeprefix("runs/"))):
            continue  # A copy under a name of the user's is in nobody's way.
        if name in unusable:
            fault += f"; moved to {set_aside(storage, name)}"
        if name in lost:
            has_checkpoint = storage.exists(checkpoint_name(named[1]))
            fault += "; its run " + (
                "resumes from its checkpoint" if has_checkpoint else "starts over"
            )
        yield fault


def _repair_other_files(ledger: Ledger) -> Iterator[str]:
    storage = ledger.folder.storage
    damaged = ledger.inventory.damaged_files()
    moved = {
        damage.name: f"{damage}; moved to {set_aside(storage, damage.name)}" for damage in damaged
    }
    for name in moved:
        if name.startswith("checkpoints/"):
            moved[name] += "; to train further, its run must start over"
        elif name == TOURNAMENT:
            moved[name] += "; its matches are played again"
    kept = {f"policies/{name}" for name in storage.sizes("policies")}
    has_policies = storage.exists("policies")
    for key, record in ledger.records.items():
        policy = policy_name(key)
        was_too_large = any(note.startswith("its policy was not kept") for note in record.notes)
        if record.status != "finished" or record.rerun or policy in kept or was_too_large:
            continue
        # Whoever deletes the whole folder means it.
        if has_policies and _has_final_checkpoint(ledger.folder, record):
            ledger.to_retry.add(key)
            moved[policy] = (
                moved.get(policy, f"{policy} is missing") + "; restored from its checkpoint"
            )
        elif policy in moved:
            moved[policy] += "; that policy is lost"
    yield from moved.values()


def _has_final_checkpoint(folder: Folder, record: RunRecord) -> bool:
    with contextlib.suppress(Damaged):
        checkpoint = read_checkpoint(folder, record.key)
        return checkpoint is not None and checkpoint.record.fingerprint == record.fingerprint
    return False
