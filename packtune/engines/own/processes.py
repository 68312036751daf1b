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

from packtune.child_processes import end_child
from packtune.engines.own import guard
from packtune.engines.own.reports import without_colour
from packtune.hyperparameters.values import KIB, MIB
from packtune.secret_values import Mask

MAX_LOG = 2 * MIB
_KEPT_FIRST, _KEPT_LAST, _TAIL = 256 * KIB, 768 * KIB, 8 * KIB
_GRACE_SECONDS = 5.0
REPORT_PIPE = "PACKTUNE_REPORT_PIPE"


class Launch(NamedTuple):
    """How to start a trainer's process.

    With `has_report_pipe` it reports through the pipe that REPORT_PIPE names, and else by printing.
    """

    command: Sequence[str]
    variables: Mapping[str, str]
    folder: Path
    has_report_pipe: bool = False


class Chunk(NamedTuple):
    """The next bytes of a stream that may have reports. No bytes mean the stream's end."""

    data: bytes
    is_errors: bool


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
        lines = map(str.strip, without_colour(self._tail.decode(errors="replace")).splitlines())
        return [line[:300] for line in lines if line.strip("^~ ")][-count:]

    def close(self) -> None:
        self._file.close()


class ProcessGroup:
    """A running command, with all processes that it starts. Raises OSError at its start.

    `scratch` is a folder of this run alone, which is removed if the trial dies.
    """

    def __init__(self, launch: Launch, scratch: Path, log: OutputLog, mask: Mask) -> None:
        self._log, self._streams = log, selectors.DefaultSelector()
        self.last_output = time.monotonic()
        self._guard = subprocess.Popen(
            [sys.executable, "-IS", guard.__file__, scratch, Path(psutil.__file__).parents[1]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=0,
        )
        pipes = [os.pipe() for _ in range(3 if launch.has_report_pipe else 2)]
        (_, errors), (_, output), *own = pipes
        for index, (ours, _) in enumerate(pipes):
            roles = mask.stream() if index < 2 else None, index == 2 or not own, index == 0
            self._streams.register(ours, selectors.EVENT_READ, roles)
        own_pipe = {REPORT_PIPE: str(own[0][1])} if own else {}
        try:
            self._process = subprocess.Popen(
                launch.command,
                cwd=launch.folder,
                env={**launch.variables, **own_pipe, guard.SCRATCH: str(scratch)},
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

    def read(self, seconds: float) -> Iterator[Chunk]:
        """Wait at most this long for output, and log it. Yields chunks that may hold reports."""
        if not self._streams.get_map():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            return
        for stream, _ in self._streams.select(seconds):
            data, (logged, has_reports, is_errors) = os.read(stream.fd, MIB), stream.data
            self.last_output = time.monotonic()
            if logged:
                self._log.write(logged.feed(data))
            if not data:
                self._streams.unregister(stream.fd)
                os.close(stream.fd)
            if has_reports:
                yield Chunk(data, is_errors)

    def end(self) -> Iterator[Chunk]:
        """Send SIGTERM, wait a while for the command, kill its group, and yield its last output."""
        deadline = time.monotonic() + _GRACE_SECONDS
        if self.status is None:
            os.killpg(self._guard.pid, signal.SIGTERM)
        while self.status is None and time.monotonic() < deadline:
            yield from self.read(0.05)
        self._kill()
        self._process.kill()  # It may have left the group.
        self._process.wait()
        deadline = time.monotonic() + 0.5
        while self._streams.get_map() and time.monotonic() < deadline:
            yield from self.read(0.05)

    def _kill(self) -> None:
        """Have the guard kill all of the command's processes, also those that left the group."""
        assert self._guard.stdin
        assert self._guard.stdout
        if self._guard.returncode is None:
            with self._guard.stdout as output:
                with contextlib.suppress(BrokenPipeError), self._guard.stdin as request:
                    request.write(b".")
                output.read()
            # In case the command has killed the guard.
            end_child(self._guard)

    def host_memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return int(psutil.Process(self._process.pid).memory_info().rss)
        return 0

    def close(self) -> None:
        self._kill()
        for descriptor in list(self._streams.get_map()):
            os.close(int(descriptor))  # type: ignore[arg-type]
        self._streams.close()
