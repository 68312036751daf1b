"""Keeps a script from writing through the links in its run's folder into the user's own.

Before a write, each link on the way is replaced: a file's by a copy, and a folder's by a folder
of links. See `mirror.py`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
from typing import Any

_WRITES = os.O_WRONLY | os.O_RDWR
# For each event, the places of its arguments that name an entry which it adds or removes.
_ENTRIES = {
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.rename": (0, 1),
    "os.symlink": (1,),
    "os.link": (1,),
}


class Links:
    def __init__(self, folder: str, source: str) -> None:
        self._folder, self._source = os.path.realpath(folder), source
        self._beginnings = {folder + os.sep, self._folder + os.sep}

    def on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITES:
            self._make_own(arguments[0], keeps_content=not arguments[2] & os.O_TRUNC)
        elif event in ("os.chdir", "sqlite3.connect", "shutil.rmtree", "os.truncate"):
            self._make_own(arguments[0])
        elif event in _ENTRIES:
            for place in _ENTRIES[event]:
                self._make_own(arguments[place], only_folders_above=True)

    def guard_torch_save(self, torch: Any) -> None:
        """Wrap `torch.save`, which opens its file in C++ and so raises no audit event."""
        save = torch.save

        @functools.wraps(save)
        def save_own(obj: Any, f: Any, *arguments: Any, **options: Any) -> Any:
            self._make_own(f, keeps_content=False)
            return save(obj, f, *arguments, **options)

        torch.save = save_own

    def _make_own(
        self, path: Any, keeps_content: bool = True, only_folders_above: bool = False
    ) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(path))
        inner = [path[len(each) :] for each in self._beginnings if path.startswith(each)]
        names = inner[0].split(os.sep) if inner and "__pycache__" not in path else []
        for depth in range(1, len(names) + (not only_folders_above)):
            link, target = (os.path.join(at, *names[:depth]) for at in (self._folder, self._source))
            # Another process of the run may replace the same link.
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                if os.path.islink(link) and os.readlink(link) == target:
                    _replace(link, target, keeps_content)


def _replace(link: str, target: str, keeps_content: bool) -> None:
    if os.path.isdir(target):
        os.remove(link)
        os.mkdir(link)
        for name in os.listdir(target):
            if "tfevents" not in name:
                os.symlink(os.path.join(target, name), os.path.join(link, name))
    elif keeps_content:
        descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(link))
        os.close(descriptor)
        os.replace(shutil.copy(target, draft), link)
    else:
        os.remove(link)
