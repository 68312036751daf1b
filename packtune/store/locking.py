"""Locks a sweep folder, so that one driver at a time writes to it.

A driver that dies leaves no lock to clear by hand.
"""

import contextlib
import itertools
import os
import platform
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from packtune.errors import BadInput, SweepError
from packtune.store.folder import LOCK, Folder
from packtune.store.storage import Storage

# The lock file on a disk belongs to filelock, so the holder's name goes in a file beside it.
LOCK_HOLDER = f"{LOCK}.holder"
RENEW_SECONDS, LEASE_SECONDS = 2.0, 15.0


def locked(folder: Folder) -> contextlib.AbstractContextManager[None]:
    """A context that holds the folder's lock. Entering raises BadInput if another driver has it."""
    holder = f"process {os.getpid()} on {platform.node()}"
    return (_file_lock if folder.storage.local else _lease)(folder.storage, holder)


def _in_use(storage: Storage, note: bytes) -> BadInput:
    holder = note.decode().partition("\n")[0] or "another process"
    return BadInput(f"{storage.location} is in use by {holder}; one driver at a time")


@contextlib.contextmanager
def _file_lock(storage: Storage, holder: str) -> Iterator[None]:
    """Lock a folder on a disk. The operating system releases it when the process ends."""
    lock = filelock.FileLock(Path(storage.root, LOCK), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _in_use(storage, storage.read(LOCK_HOLDER) or b"") from None
    except OSError as error:
        raise BadInput(f"cannot write to {storage.location}: {error.strerror}") from None
    try:
        with contextlib.suppress(SweepError):
            storage.write(LOCK_HOLDER, holder.encode())
        yield
    finally:
        with contextlib.suppress(SweepError):
            storage.delete(LOCK_HOLDER)
        lock.release()


@contextlib.contextmanager
def _lease(storage: Storage, holder: str) -> Iterator[None]:
    """Lock a folder in an object store, with an object that the holder keeps rewriting.

    One that stays the same for `LEASE_SECONDS` has lost its holder, and is taken over. Watching for
    that needs no agreement between clocks.
    """
    found, until = storage.read(LOCK), time.monotonic() + LEASE_SECONDS
    while found and time.monotonic() < until:
        time.sleep(RENEW_SECONDS / 4)
        if (latest := storage.read(LOCK)) and latest != found:
            raise _in_use(storage, latest)
        found = latest
    ours, released = f"{holder}\n{uuid.uuid4().hex}".encode(), threading.Event()
    try:
        storage.write(LOCK, ours)
    except SweepError as error:
        raise BadInput(str(error)) from None
    # Of two drivers that start together, the later write wins and the other sees it here.
    time.sleep(RENEW_SECONDS / 4)
    if (latest := storage.read(LOCK)) != ours:
        raise _in_use(storage, latest or b"")

    def renew() -> None:
        for count in itertools.takewhile(
            lambda _: not released.wait(RENEW_SECONDS), itertools.count()
        ):
            with contextlib.suppress(SweepError):
                storage.write(LOCK, ours + b" %d" % count)

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        released.set()
        renewing.join()
        with contextlib.suppress(SweepError):
            storage.delete(LOCK)
