"""Sets up W&B for a script, and checks that it reads its parameters from `wandb.config`.

This runs in the trial. `startup/_packtune_wandb.py` is the part that runs in the script.
"""

import os
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from packtune.errors import suggestion
from packtune.search_spaces.schema.commands import placeholders
from packtune.secret_values import Mask, texts_in

# These would join the script to a run, a sweep or a service of another program.
_OF_ANOTHER_RUN = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")
_OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    # The system monitor asks the metadata services of some clouds.
    "WANDB_X_DISABLE_STATS": "true",
}


def may_go_online() -> bool:
    return os.environ.get("PACKTUNE_WANDB") == "online"


def with_wandb_variables(variables: Mapping[str, str], folder: Path) -> dict[str, str]:
    kept = {name: value for name, value in variables.items() if name not in _OF_ANOTHER_RUN}
    return kept | {"WANDB_DIR": str(folder)} | ({} if may_go_online() else _OFFLINE)


def keep_files_without_secrets(scratch: Path, folder: Path, mask: Mask) -> None:
    """Move the files that a script saved in W&B's `run.dir` to its folder, if free of secrets."""
    for run in (each for each in scratch.glob("wandb/*") if not each.is_symlink()):
        for path in run.glob("files/**/*"):
            if path.is_file() and not path.is_symlink():
                text = os.fsdecode(path.read_bytes())
                if mask.text(text) == text:
                    target = folder / path.relative_to(scratch)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(path, target)


class ConfigReads:
    """Tracks which parameters a script reads from `wandb.config`, to catch those it ignores.

    `template` is `script.settings`.
    """

    def __init__(self, parameters: Collection[str], template: Mapping[str, Any] | None) -> None:
        self._keys = {name: _keys_of(name, template) for name in parameters}
        self._defaults: set[str] | None = None
        self._read: set[str] = set()

    def on_init(self, defaults: Collection[str]) -> None:
        self._defaults = {*(self._defaults or ()), *defaults}

    def on_read(self, keys: Collection[str]) -> None:
        self._read.update(keys)

    @property
    def unread(self) -> list[str]:
        return [name for name, keys in self._keys.items() if not keys & self._read]

    def fault(self, is_in_code: Callable[[str], bool]) -> str | None:
        """An error message if the script reads no parameter, or does not know an unread one's name.

        Merely skipping one is no error: a script may well ignore `momentum` under Adam.
        """
        known = self._defaults or set()
        for name in self.unread:
            add = f'add "--{name}={{{name}}}" to the command'
            if self._defaults is None:
                return f"the script never gets {name}, as it has not called wandb.init; {add}"
            is_known = self._keys[name] & known or any(map(is_in_code, self._keys[name]))
            hint = f"; {suggestion(name, sorted(known))}" if known and not is_known else ""
            if not is_known or not self._read:
                return f"the script has not read {name} from wandb.config{hint}; or {add}"
        return None


def _keys_of(name: str, template: Mapping[str, Any] | None) -> set[str]:
    """The keys of `wandb.config` under which a parameter lies."""
    if template is None:
        return {name, name.partition(".")[0]}
    return {key for key, entry in template.items() if name in placeholders(texts_in(entry))}
