"""The key by which packtune knows the user's own sweep folders, and locks secrets in them.

The user has one key, outside every folder. Each folder gets a key that is derived from it, so a
cluster that is handed the key of one folder learns nothing about the others.
"""

import base64
import contextlib
import hmac
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from packtune.errors import BadInput
from packtune.search_spaces.configs import digest


@dataclass(frozen=True)
class FolderKey:
    """Signs and encrypts one folder's files. `secret` follows from the user's key and `salt`."""

    salt: str
    secret: str = field(repr=False)

    @staticmethod
    def with_salt(salt: str) -> "FolderKey":
        return FolderKey(salt, hmac.new(_users_key(), salt.encode(), "sha256").hexdigest())

    @staticmethod
    def for_new_folder(location: str) -> "FolderKey":
        return FolderKey.with_salt(digest(location))

    def signature(self, content: bytes | memoryview) -> str:
        return hmac.new(self.secret.encode(), content, "sha256").hexdigest()

    def has_signed(self, content: bytes | memoryview, signature: str | None) -> bool:
        return hmac.compare_digest(self.signature(content).encode(), str(signature).encode())

    def locked(self, content: bytes) -> str:
        """Encrypt `content`."""
        from cryptography.fernet import Fernet

        return Fernet(self._lock_key).encrypt(content).decode()

    def unlocked(self, token: str) -> bytes | None:
        """Decrypt what `locked` gave. None where another key has locked it."""
        from cryptography.fernet import Fernet, InvalidToken

        with contextlib.suppress(InvalidToken, TypeError, ValueError):
            return Fernet(self._lock_key).decrypt(token)
        return None

    @property
    def _lock_key(self) -> bytes:
        return base64.urlsafe_b64encode(hmac.digest(b"lock", self.secret.encode(), "sha256"))


def key_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "packtune", "key")


def _users_key() -> bytes:
    """Read the user's key, or make it on first use. If two processes race, the first wins."""
    path = key_file()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(os.urandom(32).hex().encode())
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
        key = path.read_bytes().strip()
    except OSError as error:
        raise BadInput(
            f"cannot keep the key that signs your sweep folders in {path}: {error.strerror}; "
            "set XDG_CONFIG_HOME to a folder of your own"
        ) from None
    if len(key) < 32:
        raise BadInput(f"{path} is too short to be a key; restore it, or delete it for a new one")
    return key
