"""A run's latest checkpoint: one file with its record, its latest scores and its engine state."""

import contextlib
import hashlib
import os
import pickle
from dataclasses import dataclass, replace
from typing import Any

from packtune.errors import describe_error, is_out_of_memory
from packtune.secret_values import Mask
from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import checkpoint_name
from packtune.store.files.ownership import FolderKey
from packtune.store.files.pickle_seal import check_pickle, is_signed, sealed_pickle, without_seal
from packtune.store.files.unpickling import DATA, NamesCode, unpickled
from packtune.store.folder import Folder
from packtune.store.runs.buffers import REPLAY, BufferFiles, BufferUpdate
from packtune.store.runs.journal import History, Journal
from packtune.store.runs.records import RunRecord, as_fields
from packtune.store.runs.scoreboard import SavedScores

EngineState = dict[str, Any]
"""What an engine needs to resume a run, in built-in types and numpy arrays.

Its `exact` entry says whether resuming gives the same results as never having stopped. An engine
that saves its envs does so under `envs`, and builds new ones where that is None. One may give its
replay buffer under `replay_parts`, as a `SavedBuffer`.
"""
UNTRUSTED = "untrusted"
"""An entry of a state that someone else may have written. Its engine must then unpickle nothing
in it, other than through an allowed list of names."""
_LOCKED = "locked"
"""The entry of a stored state that has its encrypted entries, by their names."""


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to resume one run, in whichever trial trains it next."""

    record: RunRecord
    scores: SavedScores
    engine: EngineState

    def encoded(self, folder: Folder, with_history: bool = True) -> bytes:
        """Serialise the checkpoint as a signed pickle of built-in types and arrays.

        That way it survives changes to packtune's classes, and loads without a GPU. Leave out the
        history only where the run's journal has it.
        """
        record = self.record.masked(folder.mask).as_stored()
        record = record | {"history": self.record.history if with_history else {}}
        parts = {"record": record, "scoreboard": vars(self.scores), "engine": self.engine}
        content = pickle.dumps(parts, protocol=5)
        if _holds_secret(content, folder.mask):
            parts["engine"] = _locked_state(self.engine, folder.mask, folder.key)
            content = pickle.dumps(parts, protocol=5)
        return sealed_pickle(content, folder.sweep_id, self.record.key, folder.key)


def read_checkpoint(folder: Folder, key: str) -> Checkpoint | None:
    """Load a run's checkpoint, or return None where it has none. Raises Damaged.

    One that the user has neither signed nor trusted is loaded only as data.
    """
    name = checkpoint_name(key)
    content = folder.storage.read(name)
    if content is None:
        return None
    is_verified = check_pickle(name, content, folder.sweep_id, key)
    is_trusted = folder.is_trusted or is_signed(content, folder.key)
    try:
        parts = unpickled(content, None if is_trusted else DATA)
        record = RunRecord(**as_fields(parts["record"]))
        checkpoint = Checkpoint(record, SavedScores(**parts["scoreboard"]), dict(parts["engine"]))
    except NamesCode as error:
        reason = f"you did not write it, and it names the code {error}, which only --trust allows"
        raise Damaged(name, reason) from None
    except Exception as error:
        if (is_verified and is_trusted) or is_out_of_memory(error):
            raise  # The fault is this process's, and the file may well load in another.
        raise Damaged(name, f"loading it raised {describe_error(error)}") from None
    if folder.is_trusted:
        checkpoint.engine.pop(UNTRUSTED, None)
    elif not is_trusted:
        checkpoint.engine[UNTRUSTED] = True  # It stays in a copy that `write_copy` signs.
    if lost := _unlock_state(checkpoint.engine, folder.mask, folder.key):
        if lost != ["envs"]:
            raise Damaged(name, "it holds a secret, and is locked with a key that is not yours")
        checkpoint.engine.update(envs=None, exact=False)
        record.add_notes("went on with newly built envs, since the saved ones hold another secret")
    if record.key != key:
        raise Damaged(name, f"it is that of run {record.key}")
    if record.iterations and not record.history:
        record.set_history(_history_up_to(record, folder))
    if listing := checkpoint.engine.get(REPLAY):
        files = BufferFiles(folder, key, listing.pop("parts"))
        checkpoint.engine[REPLAY] = files.opened(**listing)
    return checkpoint


def sign_checkpoint(folder: Folder, key: str) -> None:
    """Sign a checkpoint under `--trust`, so that later launches load it without that option."""
    name = checkpoint_name(key)
    if (content := folder.storage.read(name)) is None or is_signed(content, folder.key):
        return
    with contextlib.suppress(Damaged):
        if not check_pickle(name, content, folder.sweep_id, key):
            read_checkpoint(folder, key)  # It has no checksum, so only this shows that it is whole.
        signed = sealed_pickle(without_seal(content), folder.sweep_id, key, folder.key)
        folder.storage.write(name, signed)


def write_copy(folder: Folder, checkpoint: Checkpoint) -> None:
    """Store a checkpoint that was read from the folder, under the key that its record now has."""
    key, state = checkpoint.record.key, checkpoint.engine
    files = BufferFiles(folder, key)
    update = files.update_for(state[REPLAY]) if REPLAY in state else BufferUpdate({"parts": []}, {})
    listed = state | ({REPLAY: update.listing} if REPLAY in state else {})
    files.write(update, replace(checkpoint, engine=listed).encoded(folder))


def delete_checkpoint(folder: Folder, key: str) -> None:
    folder.storage.delete(checkpoint_name(key))
    BufferFiles(folder, key).delete_others()


def _history_up_to(record: RunRecord, folder: Folder) -> History:
    """Find the history that a checkpoint left out, in the run's journal or else in its record."""

    def leads_to_checkpoint(history: History) -> bool:
        return history.get("fingerprint", [])[record.iterations - 1 :][:1] == [record.fingerprint]

    if leads_to_checkpoint(history := Journal(folder.storage, record.key).read()):
        return history
    if (stored := folder.record(record.key)) and leads_to_checkpoint(stored.history):
        return stored.history
    raise Damaged(checkpoint_name(record.key), "the history that leads up to it is lost")


def _holds_secret(content: bytes, mask: Mask) -> bool:
    return any(os.fsencode(secret) in content for secret in mask.values)


def _locked_state(state: dict[str, Any], mask: Mask, key: FolderKey) -> dict[str, Any]:
    """Encrypt the entries that hold a secret, as a saved env with a token does."""
    pickles = {name: pickle.dumps(each, protocol=5) for name, each in state.items()}
    locked = {
        name: key.locked(_variables_hash(mask) + content)
        for name, content in pickles.items()
        if _holds_secret(content, mask)
    }
    return {name: each for name, each in state.items() if name not in locked} | {_LOCKED: locked}


def _unlock_state(state: dict[str, Any], mask: Mask, key: FolderKey) -> list[str]:
    """Put the encrypted entries back. Returns the names of those that cannot be used.

    Saved envs cannot once a variable has changed, since they would go on with its old value.
    """
    lost, now = [], _variables_hash(mask)
    for name, token in state.pop(_LOCKED, {}).items():
        content = key.unlocked(token)
        if content is None or (name == "envs" and not content.startswith(now)):
            lost.append(name)
        else:
            state[name] = unpickled(content[len(now) :])
    return lost


def _variables_hash(mask: Mask) -> bytes:
    values = [os.environ.get(name) for name in sorted(mask.variables)]
    return hashlib.sha256(ascii(values).encode()).digest()
