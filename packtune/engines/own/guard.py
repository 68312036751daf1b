"""Kills every process of a trainer once its standard input closes, as when the trial has died.

    python -IS guard.py SCRATCH FOLDER_WITH_PSUTIL

It leads the trainer's process group. SCRATCH is the run's scratch folder, which the trainer's
processes also have in a variable, so that those which have left the group can be found. It starts
once for each run, and so imports nothing of packtune.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator

SCRATCH = "PACKTUNE_SCRATCH"
_LONGEST_SECONDS = 5.0


def _read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def _in_proc(scratch: str) -> Iterator[tuple[int, int, bool]]:
    """Each living process, its parent, and whether it is in this group or has the variable."""
    entry, group = os.fsencode(f"{SCRATCH}={scratch}"), os.getpgrp()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        facts = _read(pid, "stat").rpartition(b")")[2].split()
        if facts and facts[0] != b"Z":
            is_ours = int(facts[2]) == group or entry in _read(pid, "environ").split(b"\0")
            yield pid, int(facts[1]), is_ours


def _by_psutil(scratch: str) -> Iterator[tuple[int, int, bool]]:
    """The same off Linux. Importing psutil takes longer than all else that a guard does."""
    import psutil

    for process in psutil.process_iter(["ppid", "status", "environ"]):
        has_variable = (process.info["environ"] or {}).get(SCRATCH) == scratch
        # macOS lists its kernel as 0, which to `getpgid` and `kill` means the caller.
        if process.pid and process.info["status"] != psutil.STATUS_ZOMBIE:
            with contextlib.suppress(OSError):
                is_ours = has_variable or os.getpgid(process.pid) == os.getpgrp()
                yield process.pid, process.info["ppid"], is_ours


def _trainers_processes(scratch: str) -> set[int]:
    """Those in this group or with the variable, and their descendants."""
    listed = _in_proc(scratch) if sys.platform == "linux" else _by_psutil(scratch)
    others = [each for each in listed if each[0] != os.getpid()]
    parents = {pid: parent for pid, parent, _ in others}
    found = {pid for pid, _, is_ours in others if is_ours}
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
    sys.path.append(sys.argv[2])
    main(sys.argv[1])
