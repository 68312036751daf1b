"""Follows the TensorBoard event files that a script writes under its run's folder."""

import contextlib
import heapq
import os
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packtune.engines.own.reports import BadReport
from packtune.store.runs.events import read_scalars

_SEARCH_SECONDS = 1.0


class Scalars(NamedTuple):
    """The scalars of one TensorBoard event. `writer` is its folder, relative to the run's."""

    time: float
    steps: int
    values: dict[str, float]
    writer: Path


@dataclass
class _File:
    """An event file, and how far it has been read.

    `add_hparams` writes hyperparameters and then one summary value of each tag. So after
    hyperparameters, a tag's first value is `held` until a second shows that it is a curve.
    """

    path: Path
    read_to: int = 0
    has_hparams: bool = False
    tags: set[str] = field(default_factory=set)
    held: dict[str, Scalars] = field(default_factory=dict)


class EventFiles:
    """Reads new scalars from all event files under a folder, in the order of their times.

    A file is read once, however many links lead to it. What it holds at the start is from an
    earlier launch, and is skipped.
    """

    def __init__(self, folder: Path, wanted: Collection[str]) -> None:
        self._folder, self._wanted, self._search_due = folder, wanted, 0.0
        self._files: dict[Path, _File] = {}
        self._writers: dict[str, dict[Path, float]] = {}
        """For each wanted name, when each of its writers began."""
        self._furthest = 0
        self._search()
        for file in self._files.values():
            file.read_to = file.path.stat().st_size

    def __bool__(self) -> bool:
        return bool(self._files)

    def _search(self) -> None:
        found = [
            Path(folder, name)
            for folder, _, names in os.walk(self._folder)
            for name in names
            if "tfevents" in name
        ]
        for path in sorted(filter(Path.is_file, found), key=lambda at: (at.is_symlink(), at)):
            real, home = path.resolve(), self._folder.resolve()
            if real.is_relative_to(home):
                path = self._folder / real.relative_to(home)
            with contextlib.suppress(FileNotFoundError):
                if real not in self._files and not self._is_hard_link(path):
                    self._files[real] = _File(path)

    def _is_hard_link(self, path: Path) -> bool:
        known = filter(Path.exists, self._files)
        return path.stat().st_nlink > 1 and any(map(path.samefile, known))

    def read(self, is_last: bool) -> Iterator[Scalars]:
        """Yield the scalars since the last call. Raises BadReport if two writers share a tag."""
        if is_last or time.monotonic() >= self._search_due:
            self._search()
            self._search_due = time.monotonic() + _SEARCH_SECONDS
        for scalars in heapq.merge(*map(self._new_in, self._files.values()), key=lambda s: s.time):
            self._furthest = max(self._furthest, scalars.steps)
            self._check_writer(scalars)
            yield scalars
        for file in self._files.values() if is_last else ():
            held, file.held = file.held, {}
            for tag, scalars in held.items():
                if tag not in self._writers:
                    yield scalars._replace(steps=scalars.steps or self._furthest or 1)

    def _new_in(self, file: _File) -> Iterator[Scalars]:
        try:
            with file.path.open("rb") as stream:
                stream.seek(file.read_to)
                content = stream.read()
        except FileNotFoundError:
            return
        writer = file.path.parent.relative_to(self._folder)
        for event in read_scalars(content):
            file.read_to += event.size
            file.has_hparams |= event.has_hparams
            values = self._named(event.scalars, writer)
            for tag in [tag for tag in self._wanted if tag in values]:
                if tag in file.held:
                    yield file.held.pop(tag)
                elif file.has_hparams and tag not in file.tags:
                    file.held[tag] = Scalars(event.time, event.step, {tag: values.pop(tag)}, writer)
                file.tags.add(tag)
            yield Scalars(event.time, event.step, values, writer)

    def _named(self, values: dict[str, float], writer: Path) -> dict[str, float]:
        """Also offer each tag under a name that has its folder before it, such as `eval/return`."""
        named = {
            name: value
            for tag, value in values.items()
            for name in self._wanted
            if name.endswith(f"/{tag}") and f"/{writer.as_posix()}/{tag}".endswith(f"/{name}")
        }
        return named | values

    def _check_writer(self, scalars: Scalars) -> None:
        """Raise BadReport if a wanted tag comes from two folders, which would mix two curves.

        Folders that differ only in numbers, as PPO_1 and PPO_2 do, may follow one another.
        """
        for name in (name for name in self._wanted if name in scalars.values):
            began, ours = self._writers.setdefault(name, {}), scalars.writer
            began.setdefault(ours, scalars.time)
            if (latest := next(reversed(began))) == ours and len(began) == 1:
                continue
            other = next(iter(began)) if latest == ours else latest
            is_alike = len({re.sub(r"\d+", "", str(each)) for each in (ours, other)}) == 1
            if is_alike and latest == ours and began[ours] >= max(began.values()):
                continue
            first, second = sorted([ours, other], key=began.__getitem__)
            raise BadReport(
                f"both {first} and {second} have '{name}'; pick one, as in "
                f"{_distinct_end(second, first) or _distinct_end(first, second)}/{name}"
                + ("; if they are one curve, close each writer before the next" if is_alike else "")
            )


def _distinct_end(folder: Path, other: Path) -> str:
    """The shortest trailing part of `folder` that tells it from `other`."""
    for count in range(1, len(folder.parts) + 1):
        if folder.parts[-count:] != other.parts[-count:]:
            return "/".join(folder.parts[-count:])
    return ""
