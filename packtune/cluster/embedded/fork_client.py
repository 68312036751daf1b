"""Stands in front of one of Ray's Python scripts, and has the fork server run that in its place.

    python fork_client.py SOCKET SCRIPT ARGUMENT ...

It lives as long as the fork does. Where no server answers, it becomes the script itself. It starts
for each worker, so it imports next to nothing.
"""

import marshal
import os
import resource
import signal
import socket
import sys


def _has_runtime_env(arguments: list[str]) -> bool:
    """Such a worker may have other packages or variables than those the server has imported by."""
    option = "--runtime-env-hash="
    return any(each.startswith(option) and each != f"{option}0" for each in arguments)


def _run_in_a_fork(address: str, arguments: list[str]) -> bool:
    """Wait while a fork runs the script. Returns False if the server did not take it."""
    with open("/proc/self/oom_score_adj") as file:
        inheritance = {
            "arguments": arguments,
            "variables": dict(os.environ),
            "folder": os.getcwd(),
            "blocked_signals": list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, ()))),
            "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
            "oom_score": file.read(),
        }
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(marshal.dumps(inheritance))
        server.shutdown(socket.SHUT_WR)
        is_taken = bool(server.recv(1))
        server.recv(1)
    return is_taken


def main(address: str, *arguments: str) -> None:
    try:
        if not _has_runtime_env([*arguments]) and _run_in_a_fork(address, [*arguments]):
            return
    except OSError:
        pass
    python_options = sys.orig_argv[1 : -len(sys.argv)]
    os.execv(sys.executable, [sys.executable, *python_options, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
