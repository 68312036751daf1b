"""Reads and atomically writes files under a local path or an object-store URI."""

import contextlib
import errno
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

import pyarrow
from pyarrow import fs

from packtune.errors import BadInput, SweepError

Location = str | PurePath
PARTIAL = ".partial"
# Threads that read from an object store, which is slow but serves many requests at once.
READERS = 16


class Storage:
    """The files under one location. Each `name` is a path relative to it.

    `guard` is called at the last moment before any change, and raises to forbid it.
    """

    def __init__(self, location: Location) -> None:
        text = str(location)
        self.guard: Callable[[], None] = lambda: None
        self.local = "://" not in text or text.startswith("file://")
        try:
            if "://" in text:
                self.check_uri(text)
                self._fs, self.root = fs.FileSystem.from_uri(text)
            else:
                self._fs, self.root = fs.LocalFileSystem(), str(Path(text).expanduser().absolute())
            self.root.encode()  # Arrow takes only paths in UTF-8.
        except UnicodeError:
            raise BadInput(f"cannot open {location}: its path is not text in this locale") from None
        except (OSError, pyarrow.ArrowException) as error:
            raise BadInput(f"cannot open {location}: {error}") from None
        self.location = self.root if self.local else text

    @staticmethod
    def check_uri(uri: str) -> None:
        """Refuse a URI that holds credentials, since a location is printed, logged and stored."""
        if re.search(r"://[^?@]*:[^?]*@|[?&](\w*_key|\w*token|sig)=", uri):
            raise BadInput(
                "a sweep folder's URI may hold no credentials; put them in the environment, as "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )

    def _path(self, name: str) -> str:
        return posixpath.join(self.root, name)

    @contextlib.contextmanager
    def _doing(self, verb: str, name: str, kind: type[Exception] = SweepError) -> Iterator[None]:
        """Turn an OSError in this block into a message for the user."""
        try:
            yield
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else str(error)
            raise kind(f"cannot {verb} {name} in {self.location}: {reason}") from None

    def exists(self, name: str) -> bool:
        with self._doing("read", name):
            return bool(self._fs.get_file_info(self._path(name)).type != fs.FileType.NotFound)

    def read(self, name: str) -> bytes | None:
        """A file's content, or None where there is no such file.

        An object store is asked for the size and then for that many bytes. An object that was
        replaced in between comes back cut short, and is read again.
        """
        path = self._path(name)
        with self._doing("read", name), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            while True:
                content = self._read_once(path)
                if self.local or self._fs.get_file_info(path).size == len(content):
                    return content
        return None

    def _read_once(self, path: str, tries: int = 5) -> bytes:
        """Read a file. It tries again after ESTALE, which NFS gives if the file was replaced."""
        try:
            with self._fs.open_input_file(path) as file:
                return bytes(file.read())
        except OSError as error:
            if error.errno != errno.ESTALE or tries == 1:
                raise
        return self._read_once(path, tries - 1)

    def write(self, name: str, content: bytes, flush: bool = True) -> None:
        """Write a file so that readers see all of it or none, with `flush` also after a power cut.

        An object store shows an object only once it is whole; a file system needs a rename.
        """
        with self._doing("write", name):
            if self.local:
                self._write_to_disk(Path(self._path(name)), content, flush)
            else:
                self.guard()
                with self._fs.open_output_stream(self._path(name), compression=None) as file:
                    file.write(content)

    def _write_to_disk(self, path: Path, content: bytes, flush: bool) -> None:
        draft = Path(f"{path}.{uuid.uuid4().hex[:8]}{PARTIAL}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _put(draft, "wb", content, flush)
            self.guard()
            os.replace(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise

    def append(self, name: str, content: bytes, flush: bool) -> None:
        """Add to the end of a file. Call this only where the storage is `local`."""
        self.guard()
        with self._doing("write", name):
            _put(Path(self._path(name)), "ab", content, flush)

    def move(self, name: str, new_name: str) -> None:
        self.guard()
        with self._doing("move", name):
            self._fs.create_dir(posixpath.dirname(self._path(new_name)))
            self._fs.move(self._path(name), self._path(new_name))

    def delete(self, name: str) -> None:
        self.guard()
        with self._doing("delete", name), contextlib.suppress(FileNotFoundError):
            self._fs.delete_file(self._path(name))

    def delete_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            if not self.sizes(folder):
                self._fs.delete_dir(self._path(folder))

    def delete_folder(self, folder: str) -> None:
        """Delete a folder with all that it holds, if it exists."""
        if self.exists(folder):
            self.guard()
            with self._doing("delete", folder):
                self._fs.delete_dir(self._path(folder))

    def files_under(self, folder: str) -> list[str]:
        """The files at any depth of a folder, by their paths within it."""
        root = self._path(folder)
        with self._doing("list", folder):
            found = self._fs.get_file_info(fs.FileSelector(root, True, recursive=True))
        return [posixpath.relpath(each.path, root) for each in found if each.is_file]

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The entries of a folder, by name, with their sizes."""
        selector = fs.FileSelector(self._path(folder).rstrip("/") or "/", allow_not_found=True)
        with self._doing("list", folder or "the files", BadInput):
            entries = self._fs.get_file_info(selector)
        return {entry.base_name: entry.size or 0 for entry in entries}


def _put(path: Path, mode: str, content: bytes, flush: bool) -> None:
    with path.open(mode) as file:
        file.write(content)
        if flush:
            file.flush()
            os.fsync(file.fileno())
