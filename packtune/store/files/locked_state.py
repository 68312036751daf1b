"""Encrypts the parts of an engine's state that hold a secret, as a saved env with a token does."""

import hashlib
import os
import pickle
from typing import Any

from packtune.secret_values import Mask
from packtune.store.files.ownership import FolderKey
from packtune.store.files.unpickling import unpickled

LOCKED = "locked"
"""The entry of a state that has its encrypted entries, by their names."""


def holds_secret(content: bytes, mask: Mask) -> bool:
    return any(os.fsencode(secret) in content for secret in mask.values)


def locked_state(state: dict[str, Any], mask: Mask, key: FolderKey) -> dict[str, Any]:
    pickles = {name: pickle.dumps(each, protocol=5) for name, each in state.items()}
    locked = {
        name: key.locked(_variables_hash(mask) + content)
        for name, content in pickles.items()
        if holds_secret(content, mask)
    }
    return {name: each for name, each in state.items() if name not in locked} | {LOCKED: locked}


def unlock_state(state: dict[str, Any], mask: Mask, key: FolderKey) -> list[str]:
    """Put the encrypted entries back. Returns the names of those that cannot be used.

    Saved envs cannot once a variable has changed, since they would go on with its old value.
    """
    lost, now = [], _variables_hash(mask)
    for name, token in state.pop(LOCKED, {}).items():
        content = key.unlocked(token)
        if content is None or (name == "envs" and not content.startswith(now)):
            lost.append(name)
        else:
            state[name] = unpickled(content[len(now) :])
    return lost


def _variables_hash(mask: Mask) -> bytes:
    values = [os.environ.get(name) for name in sorted(mask.variables)]
    return hashlib.sha256(ascii(values).encode()).digest()
