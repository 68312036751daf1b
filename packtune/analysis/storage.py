"""Files under a local path or an object-store URI, each written whole or not at all."""

import contextlib
import os
import posixpath
import uuid
from pathlib import Path, PurePath

import pyarrow
from pyarrow import fs

from packtune.errors import BadInput, SweepError

Location = str | PurePath
PARTIAL = ".partial"


class Storage:
    def __init__(self, location: Location) -> None:
        self.local = "://" not in str(location) or str(location).startswith("file://")
        try:
            if "://" in str(location):
                self._fs, self.root = fs.FileSystem.from_uri(str(location))
            else:
                self._fs = fs.LocalFileSystem()
                self.root = str(Path(location).expanduser().absolute())
        except (OSError, pyarrow.ArrowException) as error:
            raise BadInput(f"cannot open {location}: {error}") from None
        self.location = self.root if self.local else str(location)

    def _path(self, name: str) -> str:
        return posixpath.join(self.root, name)

    def read(self, name: str) -> bytes | None:
        """None where there is no such file."""
        try:
            with self._fs.open_input_file(self._path(name)) as file:
                return bytes(file.read())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise SweepError(f"cannot read {name} in {self.location}: {_why(error)}") from None

    def write(self, name: str, content: bytes) -> None:
        """An object store shows an object only once it is whole; a file system needs a rename."""
        path = self._path(name)
        draft = f"{path}.{uuid.uuid4().hex[:8]}{PARTIAL}" if self.local else path
        try:
            if self.local:
                self._fs.create_dir(posixpath.dirname(path))
            with self._fs.open_output_stream(draft, compression=None) as file:
                file.write(content)
            if self.local:
                self._fs.move(draft, path)
        except OSError as error:
            if self.local:
                with contextlib.suppress(OSError):
                    self._fs.delete_file(draft)
            raise SweepError(f"cannot write {name} in {self.location}: {_why(error)}") from None

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.delete_file(self._path(name))

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The entries of a folder, by name, with their sizes."""
        selector = fs.FileSelector(self._path(folder).rstrip("/"), allow_not_found=True)
        try:
            entries = self._fs.get_file_info(selector)
        except OSError as error:
            raise BadInput(f"cannot list {self.location}: {_why(error)}") from None
        return {entry.base_name: entry.size or 0 for entry in entries}


def _why(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)
