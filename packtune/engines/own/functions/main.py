"""The program that calls a spec's `trainer` function. Its argument is a pickle of that call."""

import json
import math
import os
import pickle
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from packtune.engines.own.functions.run import Run
from packtune.provenance.code_hashes import UserCode
from packtune.user_code import file_part, keep_own_name, load_attribute, load_module

_CALL = "PACKTUNE_CALL"


class _Sender:
    """Sends each report to the trial, with the hashes of any code that has been imported since.

    A report is where the function is taken to be safe to end, so SIGTERM waits for the next.
    """

    def __init__(self, pipe: int, pause_at: int | None, code: UserCode) -> None:
        os.set_inheritable(pipe, False)
        self._pipe, self._pause_at, self._code = os.fdopen(pipe, "w", 1), pause_at, code
        self._modules, self._is_asked_to_end, self._lock = 0, False, threading.Lock()
        signal.signal(signal.SIGTERM, self._ask_to_end)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def _ask_to_end(self, *_: Any) -> None:
        self._is_asked_to_end = True

    def __call__(self, steps: int, score: float | None, metrics: dict[str, float]) -> None:
        with self._lock:
            code = self._code.imported() if len(sys.modules) != self._modules else {}
            self._modules = len(sys.modules)
            self._pipe.write(json.dumps([steps, score, metrics, code]) + "\n")
        if self._is_asked_to_end:
            raise SystemExit(128 + signal.SIGTERM)
        if (
            score is not None
            and math.isfinite(score)
            and self._pause_at
            and steps >= self._pause_at
        ):
            raise SystemExit(0)


def main(path: str) -> None:
    call = pickle.loads(Path(path).read_bytes())
    sys.path[:] = call["import_path"]
    reference, folder = call["reference"], call["spec_folder"]
    pipe = int(os.environ.pop(call["pipe"]))
    send = _Sender(pipe, call["pause_at"], UserCode([reference], folder, {}))
    sys.argv[:] = [reference.rpartition(":")[0]]  # The user's module may parse arguments.
    os.environ[_CALL] = path
    keep_own_name(reference)
    train = pickle.loads(call["function"]) or load_attribute(reference, folder)
    train(call["params"], Run(**call["run"], _send=send))


def _prepare_spawned_child() -> None:
    """Import the user's file in a `multiprocessing` child, so that its objects unpickle there."""
    call = pickle.loads(Path(os.environ[_CALL]).read_bytes())
    if file_part(call["reference"]):
        keep_own_name(call["reference"])
        load_module(call["reference"], call["spec_folder"])


if __name__ == "__main__":
    main(sys.argv[1])
elif __name__ == "__mp_main__":
    _prepare_spawned_child()
