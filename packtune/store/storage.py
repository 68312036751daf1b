"""Reads and atomically writes files under a local path or an object-store URI."""

import contextlib
import os
import posixpath
import re
import uuid
from pathlib import Path, PurePath
from typing import Any

import pyarrow
import pydantic_core
from pyarrow import fs

from packtune.errors import BadInput, SweepError

Location = str | PurePath
PARTIAL = ".partial"


class Storage:
    """The files under one location. Each `name` is a path relative to it."""

    def __init__(self, location: Location) -> None:
        text = str(location)
        self.local = "://" not in text or text.startswith("file://")
        try:
            if "://" in text:
                self.check_uri(text)
                self._fs, self.root = fs.FileSystem.from_uri(text)
            else:
                self._fs, self.root = fs.LocalFileSystem(), str(Path(text).expanduser().absolute())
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

    def _failure(self, verb: str, name: str, error: OSError) -> SweepError:
        reason = os.strerror(error.errno) if error.errno else str(error)
        return SweepError(f"cannot {verb} {name} in {self.location}: {reason}")

    def exists(self, name: str) -> bool:
        try:
            return bool(self._fs.get_file_info(self._path(name)).type != fs.FileType.NotFound)
        except OSError as error:
            raise self._failure("read", name, error) from None

    def read(self, name: str) -> bytes | None:
        """A file's content, or None where there is no such file.

        An object store is asked for the size and then for that many bytes. An object that was
        replaced in between comes back cut short, and is read again.
        """
        path = self._path(name)
        try:
            while True:
                with self._fs.open_input_file(path) as file:
                    content = bytes(file.read())
                if self.local or self._fs.get_file_info(path).size == len(content):
                    return content
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise self._failure("read", name, error) from None

    def read_json(self, name: str) -> dict[str, Any] | None:
        """A file's JSON object, or None where there is no such file. Raises BadInput if damaged."""
        content = self.read(name)
        try:
            data = (
                None if content is None else pydantic_core.from_json(content, cache_strings="keys")
            )
            if content is not None and not isinstance(data, dict):
                raise ValueError("not a JSON object")
        except ValueError as error:
            raise BadInput(f"{self.location}: {name} is damaged ({error})") from None
        return data

    def write(self, name: str, content: bytes) -> None:
        """Write a file so that readers see all of it or none.

        An object store shows an object only once it is whole; a file system needs a rename.
        """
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
            raise self._failure("write", name, error) from None

    def delete(self, name: str) -> None:
        try:
            self._fs.delete_file(self._path(name))
        except FileNotFoundError:
            return
        except OSError as error:
            raise self._failure("delete", name, error) from None

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The entries of a folder, by name, with their sizes."""
        selector = fs.FileSelector(self._path(folder).rstrip("/") or "/", allow_not_found=True)
        try:
            entries = self._fs.get_file_info(selector)
        except OSError as error:
            raise BadInput(str(self._failure("list", folder or "the files", error))) from None
        return {entry.base_name: entry.size or 0 for entry in entries}
