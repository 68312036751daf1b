"""Starts packtune's helper programs as child processes, and ends them with all that they started.

No child may outlive a `kill -9` of its parent, and a killed parent cannot clean up. So each child
either exits when a pipe from its parent closes, or calls `end_with_parent`.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

HASH_SEED = "PYTHONHASHSEED"
HASH_SEED_IS_OURS = "PACKTUNE_SET_HASH_SEED"
"""Tells a process that the hash seed which it has inherited is not the user's."""
IMPORT_ROOT = Path(__file__).absolute().parent.parent
"""The folder that this packtune was imported from. On a cluster it may be an upload."""
IS_INSTALLED = IMPORT_ROOT.name in ("site-packages", "dist-packages")
_PR_SET_PDEATHSIG = 1
_PARENT_SECONDS = 0.25


def module_command(module: str, *arguments: object) -> list[str]:
    """The command that runs a module of ours, with the working folder off its import path."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def import_variables() -> dict[str, str]:
    """The variables under which a new Python imports this same packtune."""
    folders = [None if IS_INSTALLED else str(IMPORT_ROOT), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def start_module(
    module: str, *arguments: object, variables: Mapping[str, str] | None = None, **options: Any
) -> "subprocess.Popen[Any]":
    """Run a module of this packtune in a session of its own, where Ctrl-C does not reach it.

    `variables` are added to this process's, and `options` go to `subprocess.Popen`. With
    `process_group=0` it gets only a group of its own, and stays in this session.
    """
    env = {**os.environ, **(variables or {}), **import_variables()}
    command = module_command(module, *arguments)
    return subprocess.Popen(
        command, env=env, start_new_session="process_group" not in options, **options
    )


def kill_group(leader: int) -> None:
    """Kill what is left of the process group that this process id began."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def end_child(child: "subprocess.Popen[Any]") -> None:
    """Kill a child that leads a process group, with that group, and wait for it."""
    if child.returncode is None:  # Once it has been reaped, its id may be another process's.
        kill_group(child.pid)
    child.wait()


def end_with_parent() -> None:
    """Have this process killed when its parent dies.

    Linux does so even while it hangs in native code. Elsewhere a thread does, which needs the GIL.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_die_after, args=(os.getppid(),), daemon=True).start()


def _die_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def users_hash_seed(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """PYTHONHASHSEED with its value if the user has set it, and else nothing."""
    is_users = variables.get(HASH_SEED) and not variables.get(HASH_SEED_IS_OURS)
    return {HASH_SEED: variables[HASH_SEED]} if is_users else {}


def hash_seed_variables(seed: int = 0) -> dict[str, str]:
    """The variables that fix a new process's hash seed: to the user's, or else to `seed`.

    The hash seed decides the order of a set of strings, on which an env's results may depend.
    Python reads it only as it starts.
    """
    return users_hash_seed() or {HASH_SEED: str(seed % 2**32), HASH_SEED_IS_OURS: "1"}
