"""Kills every process of a trainer once its standard input closes, as when the trial has died.

It leads the trainer's process group. Its argument is the run's scratch folder, which the trainer's
processes also have in a variable, so that those which have left the group can be found. It starts
once for each run, and so imports nothing of packtune.
"""

import contextlib
import os
import shutil
import signal
import sys
import time

SCRATCH = "PACKTUNE_SCRATCH"
_LONGEST_SECONDS = 5.0


def _read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def _trainers_processes(scratch: str) -> set[int]:
    """Those in this group or with the variable, and their descendants. Only Linux lists them."""
    entry, group = os.fsencode(f"{SCRATCH}={scratch}"), os.getpgrp()
    found, parents = set(), {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ())):
        facts = _read(pid, "stat").rpartition(b")")[2].split()
        if facts and facts[0] != b"Z" and pid != os.getpid():
            parents[pid] = int(facts[1])
            if int(facts[2]) == group or entry in _read(pid, "environ").split(b"\0"):
                found.add(pid)
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found


def main(scratch: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # A worker of Ray kills its own children as it exits, so the guard must not stay one of them.
    if os.fork():
        os._exit(0)
    is_trial_alive = os.read(0, 1)
    deadline = time.monotonic() + _LONGEST_SECONDS
    while (found := _trainers_processes(scratch)) and time.monotonic() < deadline:
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    if not is_trial_alive:
        shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
