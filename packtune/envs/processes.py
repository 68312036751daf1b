"""Steps a trial's envs in processes of their own, for `num_env_processes`.

Each env has its own seed and its own place in the arrays, so the number of processes changes no
result. process_main.py is the other side.
"""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from packtune.envs import process_main
from packtune.envs.failures import EnvFailure, EnvsLost
from packtune.envs.hosts import Playing
from packtune.envs.process_main import IDLE, STATUS, step_arrays
from packtune.envs.run_envs import EnvsWanted, SavedEnvs, StepArrays
from packtune.envs.shared_arrays import mapped, shared_file
from packtune.envs.stalls import stall_reason, tick_seconds
from packtune.search_spaces.configs import RunEnv

_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "RAY_ENABLE_AUTO_CONNECT": "0", "PYTHONUNBUFFERED": "1"}
_CHECK_MILLISECONDS, _EXIT_SECONDS = 250, 5.0


class _Ended(Exception):
    """A process has died or been killed. `part` is the one that it was calling, or IDLE."""

    def __init__(self, part: int, reason: str) -> None:
        self.part, self.reason = part, reason


class _Process:
    """One env process. `parts` gives the owner and the number of envs of each that it holds."""

    def __init__(self, env: bytes, stall_seconds: float, status_path: str) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._stall_seconds, (self._status,) = stall_seconds, mapped(status_path, STATUS)
        self._status[0] = IDLE
        self.parts: dict[int, tuple[str, int]] = {}
        self.has_ended = False
        # The connection's own `poll` sets up a selector at each call.
        self._answered = select.poll()
        self._answered.register(self._connection, select.POLLIN)
        with theirs:
            # In a session of its own, so that Ctrl-C spares it, and what it starts ends with it.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", process_main.__name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": _python_path()},
                start_new_session=True,
            )
        self.send((sys.path, env, stall_seconds, status_path))

    @property
    def load(self) -> int:
        return sum(count for _, count in self.parts.values())

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` finds out why.
            self._connection.send_bytes(pickle.dumps(message))

    def receive(self) -> list[Any]:
        """Wait for the answers. An env that its own process cannot interrupt is killed with it."""
        patience = self._stall_seconds + 2 * tick_seconds(self._stall_seconds) + 1
        with contextlib.suppress(EOFError, OSError):
            while not self._answered.poll(_CHECK_MILLISECONDS):
                if self._child.poll() is not None or self._call_seconds() > patience:
                    break
            else:
                return self._connection.recv()
        part, hung = int(self._status[0]), self._call_seconds() > self._stall_seconds
        code = self.end(0 if hung else _EXIT_SECONDS)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        raise _Ended(part, stall_reason(self._stall_seconds) if hung else f"its env process {how}")

    def _call_seconds(self) -> float:
        part, since = self._status
        return 0 if part == IDLE else time.monotonic() - since

    def hang_up(self) -> None:
        self._connection.close()

    def end(self, seconds: float) -> int:
        """Give the process this long to exit, and then kill its group. Returns its exit code."""
        self.hang_up()
        if not self.has_ended:
            self.has_ended = True
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(seconds)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
        return self._child.wait()


def _python_path() -> str:
    """On a cluster, packtune itself may be an upload."""
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    inherited = os.environ.get("PYTHONPATH")
    is_installed = os.path.basename(ours) in ("site-packages", "dist-packages")
    return os.pathsep.join(filter(None, [None if is_installed else ours, inherited]))


class _Call(NamedTuple):
    process: _Process
    part: int
    method: str
    arguments: tuple[Any, ...]


class RemoteEnvs:
    """The `RunEnvs` of one run, whose `parts` lie in env processes."""

    def __init__(self, host: "EnvProcesses", arrays: list[np.ndarray], wanted: EnvsWanted) -> None:
        self._host, self.actions, self._latest = host, arrays[0], step_arrays(arrays[1:], wanted)
        self.parts: list[tuple[_Process, int]] = []

    def calls(self, method: str, *arguments: Any) -> list[_Call]:
        return [_Call(process, part, method, arguments) for process, part in self.parts]

    def copy_to(self, out: StepArrays) -> None:
        for target, source in zip(out.arrays, self._latest.arrays, strict=True):
            target[...] = source

    def reset(self, seed: int | None, out: StepArrays) -> None:
        _results(self._host.call(self.calls("reset", seed)))
        self.copy_to(out)

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        _results(list(self._host.step([Playing(0, self, out)], actions[None]).values()))

    def save(self) -> list[SavedEnvs] | None:
        with contextlib.suppress(EnvFailure, EnvsLost):
            parts = _results(self._host.call(self.calls("save")))
            return None if None in parts else list(itertools.chain(*parts))
        return None

    def close(self) -> None:
        try:
            with contextlib.suppress(EnvsLost):  # The next step finds that out again.
                _results(
                    self._host.call([c for c in self.calls("close") if not c.process.has_ended])
                )
        finally:
            for process, part in self.parts:
                process.parts.pop(part, None)
            self.parts = []


def _results(answers: list[Any]) -> list[Any]:
    for answer in answers:
        if isinstance(answer, EnvFailure):
            raise answer
    return answers


class EnvProcesses:
    """The `EnvHost` that spreads each run's envs over `count` processes.

    A vector env stays whole, in one of them. A call raises `EnvsLost` where a process has ended
    that held the envs of a run that was not at fault.
    """

    def __init__(self, env: RunEnv, count: int, stall_seconds: float) -> None:
        self._env, self._stall_seconds = env, stall_seconds
        self._processes: list[_Process] = []
        self._part_numbers = itertools.count()
        self._endings: dict[_Process, _Ended] = {}
        self._start(count)

    def _start(self, count: int) -> None:
        env = cloudpickle.dumps(self._env)
        with contextlib.ExitStack() as files:
            paths = [files.enter_context(shared_file(STATUS)) for _ in range(count)]
            try:
                started = [_Process(env, self._stall_seconds, path) for path in paths]
                self._processes += started
                for process in started:
                    process.receive()
            except _Ended as ended:
                self.close()
                raise EnvFailure(f"{ended.reason} as it started; ray.log has the cause") from None

    def open(
        self, owner: str, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None = None
    ) -> RemoteEnvs:
        if all(process.has_ended for process in self._processes):
            self._start(1)
        facts, free = self._env.facts, [each for each in self._processes if not each.has_ended]
        actions = (wanted.count, len(facts.choices) + facts.axes), np.dtype(np.float32)
        layout = [actions, *((each.shape, each.dtype) for each in wanted.blank().arrays)]
        pieces = 1 if facts.is_vector else min(wanted.count, len(free))
        calls, free = [], sorted(free, key=lambda process: process.load)
        with shared_file(layout) as path:
            envs = RemoteEnvs(self, mapped(path, layout), wanted)
            for process, own in zip(
                free, np.array_split(range(wanted.count), pieces), strict=False
            ):
                part, positions = next(self._part_numbers), range(own[0], own[-1] + 1)
                process.parts[part] = owner, len(positions)
                envs.parts.append((process, part))
                needed = saved and [s for s in saved if s.first <= own[-1] and s.last > own[0]]
                calls.append(
                    _Call(process, part, "open", (wanted, needed, positions, path, layout))
                )
            try:
                _results(self.call(calls))
            except EnvFailure:
                with contextlib.suppress(EnvFailure):
                    envs.close()
                raise
        return envs

    def step(self, playing: Sequence[Playing], actions: np.ndarray) -> dict[int, EnvFailure]:
        calls, rows = [], []
        for row, envs, _ in playing:
            envs.actions[...] = actions[row].reshape(envs.actions.shape)
            calls += envs.calls("step")
            rows += [row] * len(envs.parts)
        answers = self.call(calls)
        for _, envs, out in playing:
            envs.copy_to(out)
        # Reversed, so that a run's first env to fail gives the reason, as it would in turn.
        return {row: each for row, each in zip(rows[::-1], answers[::-1], strict=True) if each}

    def call(self, calls: Sequence[_Call]) -> list[Any]:
        """Make these calls, all processes at once. Returns a result or a failure for each."""
        batches: dict[_Process, list[int]] = defaultdict(list)
        for index, call in enumerate(calls):
            batches[call.process].append(index)
        for process, indices in batches.items():
            process.send([tuple(calls[index][1:]) for index in indices])
        answers: list[Any] = [None] * len(calls)
        for process, indices in batches.items():
            for index, answer in zip(indices, self._answers(process), strict=False):
                answers[index] = answer
        self._raise_if_lost()
        return answers

    def _answers(self, process: _Process) -> Any:
        if not process.has_ended:
            try:
                return process.receive()
            except _Ended as ended:
                self._endings[process] = ended
        return itertools.repeat(EnvFailure(self._endings[process].reason))

    def _raise_if_lost(self) -> None:
        at_fault: dict[str, str] = {}
        lost: dict[str, str] = {}
        for process, ended in self._endings.items():
            lost |= {owner: ended.reason for owner, _ in process.parts.values()}
            if ended.part in process.parts:
                at_fault[process.parts[ended.part][0]] = ended.reason
        if others := [reason for owner, reason in lost.items() if owner not in at_fault]:
            raise EnvsLost(others[0], at_fault)

    def close(self) -> None:
        for process in self._processes:
            process.hang_up()
        for process in self._processes:
            process.end(_EXIT_SECONDS)
