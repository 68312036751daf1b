"""Ends what is left of an embedded Ray once its driver is gone, and removes its scratch folder.

After a SIGKILL of the driver, Ray's agents would spend a minute trying to report it. This runs as
a program of its own, and knows that the driver has gone when its standard input closes.
"""

import contextlib
import os
import select
import shutil
import signal
import sys
import time

import psutil

# A trainer's guard is spared: it must first kill the trainer's processes, which it knows better.
_GUARD = os.path.join("engines", "own", "guard.py")


def _ray_processes(driver: psutil.Process, scratch: str) -> set[psutil.Process]:
    """The driver's children that were started for this Ray, and all of theirs."""
    found: dict[int, psutil.Process] = {}
    with contextlib.suppress(psutil.Error):
        # One call, since each reads every process of the machine. Parents come before children.
        for process in driver.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                parent = process.ppid()
                is_rays_own = parent == driver.pid and scratch in " ".join(process.cmdline())
                if parent in found or (is_rays_own and process.pid != os.getpid()):
                    found[process.pid] = process
    return set(found.values())


def main(scratch: str) -> None:
    """Track Ray's processes until the driver has gone; then kill them and remove `scratch`."""
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN
    )  # A scheduler sends it to all of a job's processes.
    driver, began = psutil.Process().parent(), time.monotonic()
    known: set[psutil.Process] = set()
    while driver:
        # Look often at first, while Ray is starting its processes.
        wait_seconds = 0.2 if time.monotonic() < began + 10 else 2
        stdin_closed, _, _ = select.select([sys.stdin], [], [], wait_seconds)
        if stdin_closed:
            break
        known = {each for each in known if each.is_running()} | _ray_processes(driver, scratch)
    for process in known:
        with contextlib.suppress(psutil.Error):
            if not any(argument.endswith(_GUARD) for argument in process.cmdline()):
                process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
