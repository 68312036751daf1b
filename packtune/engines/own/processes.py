"""Runs a command in a process group that cannot outlive the trial, and logs its output."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from packtune.algorithms.values import KIB, MIB
from packtune.engines.own import guard

MAX_LOG = 2 * MIB
_KEPT_FIRST, _KEPT_LAST, _TAIL = 256 * KIB, 768 * KIB, 8 * KIB
_GRACE_SECONDS = 5.0
REPORT_PIPE = "PACKTUNE_REPORT_PIPE"


class Launch(NamedTuple):
    """With `has_report_pipe`, reports come through the pipe that REPORT_PIPE names, not stdout."""

    command: Sequence[str]
    variables: Mapping[str, str]
    has_report_pipe: bool = False


class OutputLog:
    """A file of at most MAX_LOG bytes, which keeps the start and the end of what it is given."""

    def __init__(self, path: Path) -> None:
        self._file, self._tail = path.open("a+b", buffering=0), b""

    def write(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL:]
        descriptor, size = self._file.fileno(), self._file.seek(0, os.SEEK_END)
        if size + len(data) > MAX_LOG:
            last = os.pread(descriptor, _KEPT_LAST, max(size - _KEPT_LAST, 0)) + data
            self._file.truncate(min(size, _KEPT_FIRST))
            data = b"\n[packtune has cut output here]\n" + last[-_KEPT_LAST:]
        self._file.write(data)

    def forget_tail(self) -> None:
        self._tail = b""

    def last_lines(self, count: int) -> list[str]:
        lines = map(str.strip, self._tail.decode(errors="replace").splitlines())
        return [line[:300] for line in lines if line.strip("^~ ")][-count:]

    def close(self) -> None:
        self._file.close()


class ProcessGroup:
    """A running command, with those that it starts in its group. Raises OSError at its start."""

    def __init__(self, launch: Launch, folder: Path, log: OutputLog) -> None:
        self._log, self._streams = log, selectors.DefaultSelector()
        self.last_output = time.monotonic()
        self._guard = subprocess.Popen(
            [sys.executable, "-IS", guard.__file__], stdin=subprocess.PIPE, process_group=0
        )
        pipes = [os.pipe() for _ in range(3 if launch.has_report_pipe else 2)]
        (_, errors), (_, output), *own = pipes
        for index, (ours, _) in enumerate(pipes):
            self._streams.register(ours, selectors.EVENT_READ, (index < 2, index == len(pipes) - 1))
        own_pipe = {REPORT_PIPE: str(own[0][1])} if own else {}
        try:
            self._process = subprocess.Popen(
                launch.command,
                cwd=folder,
                env={**launch.variables, **own_pipe},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                pass_fds=[theirs for _, theirs in own],
                process_group=self._guard.pid,
            )
        except (OSError, ValueError):
            self.close()
            raise
        finally:
            for _, theirs in pipes:
                os.close(theirs)

    @property
    def status(self) -> int | None:
        """The command's exit status, or minus the signal that ended it. None while it runs."""
        return self._process.poll()

    def read(self, seconds: float) -> Iterator[bytes]:
        """Wait this long for output, and log it. Yields that of the stream which has reports."""
        if not self._streams.get_map():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            return
        for stream, _ in self._streams.select(seconds):
            data, (is_logged, has_reports) = os.read(stream.fd, MIB), stream.data
            self.last_output = time.monotonic()
            if is_logged:
                self._log.write(data)
            if not data:
                self._streams.unregister(stream.fd)
                os.close(stream.fd)
            if has_reports:
                yield data

    def end(self) -> Iterator[bytes]:
        """Ask the group to end, kill it once the command has or is late, and yield the rest."""
        deadline = time.monotonic() + _GRACE_SECONDS
        if self.status is None:
            os.killpg(self._guard.pid, signal.SIGTERM)
        while self.status is None and time.monotonic() < deadline:
            yield from self.read(0.05)
        os.killpg(self._guard.pid, signal.SIGKILL)
        self._process.kill()  # It may have left the group.
        self._process.wait()
        deadline = time.monotonic() + 0.5
        while self._streams.get_map() and time.monotonic() < deadline:
            yield from self.read(0.05)

    def host_memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return int(psutil.Process(self._process.pid).memory_info().rss)
        return 0

    def close(self) -> None:
        os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.communicate()
        for descriptor in list(self._streams.get_map()):
            os.close(int(descriptor))  # type: ignore[arg-type]
        self._streams.close()
