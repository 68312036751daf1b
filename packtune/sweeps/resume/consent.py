"""Decides whether code that a sweep folder names may run: it is the user's own, or they agree."""

import os
import re
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from packtune.analysis.display import first_few, printable
from packtune.errors import BadInput
from packtune.search_spaces.reading.validation import SpecReader
from packtune.secret_values import texts_in
from packtune.store.files.layout import RUN_KEY, WORK
from packtune.store.files.ownership import key_file
from packtune.store.folder import Folder
from packtune.store.manifest import Manifest
from packtune.store.stored_secrets import with_secrets
from packtune.user_code import file_part

# Envs and RLlib import or open some of their settings, such as 'package.module.Class'.
_MAY_BE_CODE = re.compile(r"[:/]|[^\W\d]\w*\.\w")
_NEVER_CODE = {"name", "exclude", "start_from", "metrics", "score_ranges", "search", "recovery"}


def code_in_settings(settings: Any) -> list[str]:
    """The texts within plain data that may name a module or a file."""
    return [text for text in texts_in(settings) if _MAY_BE_CODE.search(text)]


def code_in_spec(spec: dict[str, Any]) -> list[str]:
    """All that a written spec names and that could be run."""
    named = [env for env in texts_in(spec.get("env")) if ":" in env]
    named += [shlex.join(spec["script"]["command"])] if spec.get("script") else []
    others = [each for key, each in spec.items() if key not in {"env", "script", *_NEVER_CODE}]
    return list(dict.fromkeys(named + code_in_settings(others)))


def is_own(folder: Folder, manifest: Manifest | None) -> bool:
    """Whether the user's own launch wrote this manifest. If it has a bare secret, none did."""
    if not (manifest and manifest.signature) or manifest.originals:
        return False
    return manifest.is_signed_by(folder.key)


def not_yours(folder: Folder, what: str) -> str:
    """The message that refuses an unsigned folder. `what` says why it is a risk."""
    return (
        f"{folder.location} {what}, and is not signed with your key ({key_file()}): someone else, "
        "another machine or packtune 0.1 wrote it, or its manifest was lost. If you trust it, "
        "pass --trust, or trust=True"
    )


def runs_code(folder: Folder, names: Iterable[str]) -> str:
    return f"names code to run ({printable(folder.mask.text(first_few(list(names), 10)))})"


def refuse_foreign_work(folder: Folder, manifest: Manifest | None) -> None:
    """Raise BadInput for someone else's folder whose trainer's files may be pickles."""
    if folder.is_trusted or is_own(folder, manifest):
        return
    has_work = any(map(RUN_KEY.fullmatch, folder.storage.sizes(WORK)))
    has_pickles = manifest and manifest.spec.get("rllib_config")
    if has_work or (has_pickles and folder.storage.sizes("checkpoints")):
        raise BadInput(not_yours(folder, "holds a trainer's own files, which may be code"))


def stored_spec(
    folder: Folder, trust: bool, code: Path | None = None, objects: dict[str, Any] | None = None
) -> SpecReader:
    """Read the folder's own spec in order to train it. Raises BadInput without the user's consent.

    The user names some code in the call itself: the files within `code`, and the `objects`.
    """
    manifest = folder.require_manifest()
    is_agreed, originals = trust or is_own(folder, manifest), folder.originals(manifest)
    typed = with_secrets(manifest.spec, originals)
    # A command can do anything, whichever files it names.
    files = None if typed.get("script") else code
    unasked = [name for name in code_in_spec(typed) if not _is_given(name, files, objects or ())]
    if unasked and not is_agreed:
        raise BadInput(not_yours(folder, runs_code(folder, unasked)))
    if manifest.secrets and not originals:
        raise BadInput(
            f"the spec of {folder.location} has a secret, which is locked with another key than "
            f"yours ({key_file()}). Run the spec on this folder once, and that locks it with yours"
        )
    home = code or (Path(manifest.spec_folder) if is_agreed else Path.cwd())
    return SpecReader(typed, folder=home, objects=objects)


def _is_given(name: str, code: Path | None, objects: Collection[str]) -> bool:
    if name in objects:
        return True
    file = file_part(name)
    if not (code and file) or file.startswith("~"):
        return False
    return Path(os.path.normpath(code / file)).is_relative_to(os.path.normpath(code))
