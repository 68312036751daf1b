"""Locks a sweep folder, so that one driver at a time writes to it.

The driver holds a *lease*: a file with a token of its own, which it keeps rewriting. One that stays
the same for `LEASE_SECONDS` has lost its holder, and is taken over; watching for that needs no
agreement between clocks. Where the file system has `flock`, that spares the wait: it shows at once
whether a holder on this machine lives.

A holder that was only paused may wake up. So the driver and its trials check before each write
that the lease still has their token.
"""

import contextlib
import fcntl
import json
import os
import platform
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from packtune.errors import BadInput, SweepError
from packtune.process_state import Interruption
from packtune.store.files.layout import LOCK, LOCK_HOLDER
from packtune.store.files.storage import Storage
from packtune.store.folder import Folder

RENEW_SECONDS, LEASE_SECONDS = 2.0, 15.0


class LeaseLost(SweepError):
    """Another driver has taken the folder over, so this one and its trials may write no more."""


def _lease_name(storage: Storage) -> str:
    """The lease's file. On a disk it is not `LOCK`, which `flock` needs to stay in place."""
    return LOCK_HOLDER if storage.local else LOCK


def _holder_in(lease: bytes | None) -> dict[str, Any]:
    """Parse a lease file: its holder's pid, host and token. Empty if it has none to read."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(lease or b""))
    return {}


def _describe(lease: bytes | None) -> str:
    holder = _holder_in(lease)
    return f"process {holder.get('pid')} on {holder.get('host')}" if holder else "another process"


class Lease:
    """One driver's claim on a folder. A trial gets the `token`, and checks it in the same way."""

    def __init__(self, location: str, token: str) -> None:
        self._storage, self.token = Storage(location), token
        self._confirmed, self._lost = 0.0, ""

    def confirm(self, now: bool = False) -> None:
        """Raise LeaseLost unless the folder is still ours.

        An answer is trusted for less time than a new holder waits before it starts. The wall clock
        measures that, because it goes on while a machine sleeps.
        """
        began = time.time()
        if not self._lost and (now or abs(began - self._confirmed) > RENEW_SECONDS / 2):
            lease = self._storage.read(_lease_name(self._storage))
            if _holder_in(lease).get("token") == self.token:
                self._confirmed = began
            else:
                self._lost = f"{_describe(lease)} took it over" if lease else "its lock is gone"
        if self._lost:
            raise LeaseLost(
                f"this driver no longer holds {self._storage.location}: {self._lost}. "
                "It has stopped, and writes nothing more there."
            )

    def write(self, has_flock: bool) -> None:
        holder = {"pid": os.getpid(), "host": platform.node(), "flock": has_flock}
        content = json.dumps(holder | {"token": self.token, "renewed": time.time()})
        self._storage.write(_lease_name(self._storage), content.encode(), flush=False)

    def keep(self, has_flock: bool, released: threading.Event) -> None:
        """Renew the lease until it is released or lost."""
        self._storage.guard = lambda: self.confirm(now=True)
        while not released.wait(RENEW_SECONDS) and not self._lost:
            with contextlib.suppress(SweepError):
                self.write(has_flock)
                if not has_flock and time.time() - self._confirmed > LEASE_SECONDS:
                    # Paused between the check and the write, which may have hit a new holder's.
                    self._lost = "it was paused past its lease"

    def release(self) -> None:
        with contextlib.suppress(SweepError):
            self.confirm(now=True)
            self._storage.delete(_lease_name(self._storage))


@contextlib.contextmanager
def locked(folder: Folder, interruption: Interruption | None = None) -> Iterator[Lease]:
    """Hold the folder, and guard its writes. Raises BadInput if another driver has it."""
    storage, lease = folder.storage, Lease(folder.location, uuid.uuid4().hex)
    with contextlib.ExitStack() as held:
        has_flock = storage.local and held.enter_context(_flock(storage))
        with (interruption or Interruption()).immediately():
            took_over = _wait_until_free(storage, has_flock)
        try:
            lease.write(has_flock)
        except SweepError as error:
            raise BadInput(str(error)) from None
        held.callback(lease.release)
        # Of two drivers that start together, the later write wins and the other sees it here.
        # After a takeover, the old holder's trials must first stop trusting their last check.
        time.sleep(RENEW_SECONDS if took_over else 0 if has_flock else RENEW_SECONDS / 4)
        if _holder_in(found := storage.read(_lease_name(storage))).get("token") != lease.token:
            raise _in_use(storage, found)
        released = threading.Event()
        renewing = threading.Thread(target=lease.keep, args=(has_flock, released), daemon=True)
        renewing.start()
        held.callback(renewing.join)
        held.callback(released.set)
        held.callback(setattr, storage, "guard", storage.guard)
        storage.guard = lease.confirm
        yield lease


def _in_use(storage: Storage, lease: bytes | None) -> BadInput:
    return BadInput(f"{storage.location} is in use by {_describe(lease)}; one driver at a time")


@contextlib.contextmanager
def _flock(storage: Storage) -> Iterator[bool]:
    """Take the operating system's lock. Yields whether this file system has such locks."""
    try:
        Path(storage.root).mkdir(parents=True, exist_ok=True)
        file = Path(storage.root, LOCK).open("a")  # noqa: SIM115
    except OSError as error:
        raise BadInput(f"cannot write to {storage.location}: {error.strerror}") from None
    with file:
        has_flock = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            has_flock = False
            _refuse_if_held_here(storage)
        except OSError:
            has_flock = False
        yield has_flock


def _refuse_if_held_here(storage: Storage) -> None:
    """Another process has the `flock`. On this machine that proves that it lives.

    A network file system may keep the lock of a dead node for long, so there the lease decides.
    """
    if not (lease := storage.read(LOCK_HOLDER)):
        time.sleep(RENEW_SECONDS)  # Its holder may be about to write one.
        lease = storage.read(LOCK_HOLDER)
    if _is_on_this_machine(holder := _holder_in(lease)) and holder.get("flock", True):
        raise _in_use(storage, lease)


def _wait_until_free(storage: Storage, has_flock: bool) -> bool:
    """Watch the folder's lease until it is free, and raise if its holder renews it.

    Returns True if it had to expire, and False if it was released or its holder is known dead.
    Some file systems keep `flock` within one machine, so it says nothing of a holder elsewhere.
    """
    found, until = storage.read(_lease_name(storage)), time.monotonic() + LEASE_SECONDS
    holder = _holder_in(found)
    if has_flock and (not holder or (holder.get("flock") and _is_on_this_machine(holder))):
        return False
    while found and time.monotonic() < until:
        time.sleep(RENEW_SECONDS / 4)
        if (latest := storage.read(_lease_name(storage))) and latest != found:
            raise _in_use(storage, latest)
        found = latest
    return bool(found)


def _is_on_this_machine(holder: dict[str, Any]) -> bool:
    return holder.get("host") == platform.node()


def has_live_driver(storage: Storage) -> bool:
    """Whether a driver is at work in the folder. One elsewhere is judged by its lease's age."""
    holder = _holder_in(storage.read(_lease_name(storage)))
    if abs(time.time() - holder.get("renewed", 0)) > 2 * LEASE_SECONDS:
        return False
    try:
        is_here = _is_on_this_machine(holder)
        return not is_here or psutil.Process(holder.get("pid", 0)).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
