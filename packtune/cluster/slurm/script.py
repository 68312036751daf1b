"""Writes a sweep's batch script. Neither sbatch nor the shell interprets any of the user's text."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from packtune.child_processes import IMPORT_ROOT, IS_INSTALLED, module_command
from packtune.cluster.slurm.options import WARNING_SIGNAL

NAME_PREFIX = "packtune-"
# The time for saving before the limit. A short job gives a quarter of its time.
_SAVING_SECONDS = 120


def batch_script(name: str, folder: Path, options: Sequence[str], seconds: int | None) -> str:
    """The script of a job whose request lies in `folder`. `options` outrank the usual ones."""
    saving = min(_SAVING_SECONDS, (seconds or 4 * _SAVING_SECONDS) // 4)
    words = re.sub(r"[^\w.-]+", "-", name)[:64]
    usual = [
        f"--job-name={NAME_PREFIX}{words}",
        f"--output={str(folder).replace('%', '%%')}/%j.log",
        "--open-mode=append",
        "--requeue",
        f"--signal={WARNING_SIGNAL}@{saving}",
    ]
    directives = "".join(
        f"\n#SBATCH {_quoted(each)}" if each.startswith("-") else f" {_quoted(each)}"
        for each in [*usual, *options]
    )
    path = f"export PYTHONPATH={shlex.quote(str(IMPORT_ROOT))}${{PYTHONPATH:+:$PYTHONPATH}}\n"
    return (
        f"#!/bin/bash{directives}\n"
        "trap '' USR1  # Slurm's warning would end the shell.\n\n"
        "# Your site's own lines go here, such as `module load`.\n\n"
        f"{'' if IS_INSTALLED else path}"
        f"exec {shlex.join(module_command(f'{__package__}.supervisor', folder))}\n"
    )


def _quoted(word: str) -> str:
    """One word of a directive. sbatch reads quotes and backslashes there, and expands nothing."""
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    escaped = re.sub(r'["\\]', r"\\\g<0>", word)
    return f'"{escaped}"'
