"""Steps a trial's envs in processes of their own, for `num_env_processes`.

Each env has its own seed and its own place in the arrays, so the number of processes changes no
result.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from packtune.envs.agents.layout import AgentLayout
from packtune.envs.failures import EnvFailure, EnvsLost
from packtune.envs.processes.handles import Ended, EnvProcess, ForkServer
from packtune.envs.processes.shared_arrays import mapped, shared_file, step_arrays
from packtune.envs.stepping.hosts import Playing
from packtune.envs.stepping.run_envs import EnvsWanted, SavedEnvs, StepArrays
from packtune.search_spaces.configs import RunEnv


class _Call(NamedTuple):
    process: EnvProcess
    part: int
    method: str
    arguments: tuple[Any, ...]


class RemoteEnvs:
    """Stands in, in the trial, for a run's envs that lie in env processes."""

    def __init__(self, host: "EnvProcesses", arrays: list[np.ndarray], wanted: EnvsWanted) -> None:
        self._host, self.actions, self._latest = host, arrays[0], step_arrays(arrays[1:], wanted)
        self.parts: list[tuple[EnvProcess, int]] = []
        self._is_blank = True

    def calls(self, method: str, *arguments: Any) -> list[_Call]:
        return [_Call(process, part, method, arguments) for process, part in self.parts]

    def go_on_from(self, out: StepArrays) -> None:
        """Restored envs have written nothing yet, and an env need not write its whole row."""
        if self._is_blank:
            for target, source in zip(self._latest.arrays, out.arrays, strict=True):
                target[...] = source

    def copy_to(self, out: StepArrays) -> None:
        self._is_blank = False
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

    A vector env stays whole, in one of them. If one run's env kills a process that also held other
    runs' envs, the call raises `EnvsLost`.
    """

    def __init__(self, env: RunEnv, count: int, stall_seconds: float) -> None:
        self._env, self._stall_seconds = env, stall_seconds
        self._servers: list[ForkServer] = []
        self._processes: list[EnvProcess] = []
        self._part_numbers = itertools.count()
        self._endings: dict[EnvProcess, Ended] = {}
        self._start(count)

    def _start(self, count: int) -> None:
        try:
            server = ForkServer(cloudpickle.dumps(self._env), count, self._stall_seconds)
        except Ended as ended:
            raise EnvFailure(f"{ended.reason} as it started; ray.log has the cause") from None
        self._servers.append(server)
        self._processes += server.processes

    def open(
        self, owner: str, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None = None
    ) -> RemoteEnvs:
        if all(process.has_ended for process in self._processes):
            self._start(1)
        facts, free = self._env.facts, [each for each in self._processes if not each.has_ended]
        entries = AgentLayout(facts).entries if facts.agents else len(facts.choices) + facts.axes
        actions = (wanted.count, entries), np.dtype(np.float32)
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
        for row, envs, out in playing:
            envs.go_on_from(out)
            envs.actions[...] = actions[row].reshape(envs.actions.shape)
            calls += envs.calls("step")
            rows += [row] * len(envs.parts)
        answers = self.call(calls)
        for _, envs, out in playing:
            envs.copy_to(out)
        # Reversed, so that a run's first failing env gives the reason, as in a single process.
        return {row: each for row, each in zip(rows[::-1], answers[::-1], strict=True) if each}

    def call(self, calls: Sequence[_Call]) -> list[Any]:
        """Make these calls, all processes at once. Returns a result or a failure for each."""
        batches: dict[EnvProcess, list[int]] = defaultdict(list)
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

    def _answers(self, process: EnvProcess) -> Any:
        if not process.has_ended:
            try:
                return process.receive()
            except Ended as ended:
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
        while self._servers:
            self._servers.pop().close()
