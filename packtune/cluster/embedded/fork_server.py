"""Imports a trial's libraries once, and forks each of the embedded Ray's workers from that.

It starts before Ray does. It imports what every trial needs, reads lines with further modules
from its standard input, imports those, and then serves `fork_client.py`. It ends when that input
closes, and its forks end with it. It never connects to Ray.
"""

import contextlib
import gc
import importlib
import marshal
import os
import resource
import runpy
import select
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping

from packtune import ray_compat
from packtune.child_processes import end_with_parent
from packtune.jax_process import started_jax
from packtune.process_state import STOP_SIGNALS

# These keep it busy until the driver has read the spec.
_FIRST = ("packtune.worker.training", "packtune.worker.measuring", "pandas")
_MORE_FOLLOWS = "+ "
# After torch, whose import looks at every module that is loaded.
_LAST = ("packtune.cluster.trainable", *ray_compat.IMPORTED_BY_TRIALS)


def _import(modules: Iterable[str]) -> None:
    for module in modules:
        with contextlib.suppress(ModuleNotFoundError):  # A worker that needs it will say so.
            importlib.import_module(module)


def _next_client(listener: socket.socket) -> socket.socket:
    """Fork for each client. It returns only in the forks."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        client, _ = listener.accept()
        # Python counts the thread of Arrow's allocator, which is made to survive a fork.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return client
        client.close()
    os._exit(0)


def _take_the_place_of(client: socket.socket, set_by_imports: Mapping[str, str]) -> None:
    """Give this fork all that a new process would have inherited from the client."""
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    with client.makefile("rb") as file:
        inheritance = marshal.loads(file.read())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(inheritance["variables"] | set_by_imports)
    os.chdir(inheritance["folder"])
    os.setpgid(0, 0)  # Ray ends what a worker has started by its process group.
    resource.setrlimit(resource.RLIMIT_NOFILE, inheritance["open_files"])
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write(inheritance["oom_score"])
    signal.pthread_sigmask(signal.SIG_SETMASK, inheritance["blocked_signals"])
    sys.argv = inheritance["arguments"]


def _seed_anew() -> None:
    """Code that forgets to seed must differ between workers, or a rerun would not show that."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def main(listener: socket.socket, import_path: list[str]) -> None:
    # A scheduler signals every process of a job, and the trials must outlive that to save.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    variables = dict(os.environ)
    gc.disable()
    _import(["ray"])
    sys.path[:0] = import_path  # As in any worker, once Ray has been imported.
    _import(_FIRST)
    while (line := sys.stdin.readline()).startswith(_MORE_FOLLOWS):
        _import(line.split()[1:])
    if not line:
        os._exit(0)
    _import([*line.split(), *_LAST])
    if threading.active_count() > 1 or started_jax():
        os._exit(1)  # A fork would lack that thread, so each worker starts on its own.
    gc.freeze()
    gc.enable()
    set_by_imports = dict(os.environ.items() - variables.items())

    client = _next_client(listener)
    end_with_parent()
    _take_the_place_of(client, set_by_imports)
    _seed_anew()
    ray_compat.read_settings_again()
    client.sendall(b".")
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    # The second argument is the scratch folder, by which cleanup.py knows this process.
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[3:])
