"""Finds the machine's compilers. Imports no torch."""

import os
import shlex
import shutil
import subprocess
import sys
from typing import NamedTuple

_APPLES_STUBS = "/usr/bin"


class NoCompiler(Exception):
    """Nothing can be compiled here: no compiler works, or its output cannot be stored."""


class Compiler(NamedTuple):
    """`version` tells two that may compute differently apart, so it ends in the user's options."""

    command: list[str]
    version: str


def c_compiler(variable: str = "CC", default: str = "cc") -> Compiler:
    """Find the compiler that an environment variable names. Raises NoCompiler if it fails."""
    command = shlex.split(os.environ.get(variable, "")) or [default]
    if _offers_to_install(command[0]):
        raise NoCompiler(f"there is no compiler '{command[0]}' (run xcode-select --install)")
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoCompiler(
            f"there is no compiler '{command[0]}' (install gcc or clang, or set {variable})"
        ) from error
    options = [word for word in command[1:] if word.startswith("-")]
    return Compiler(command, " ".join([answer.stdout.partition("\n")[0], *options]))


def _offers_to_install(program: str) -> bool:
    """On a Mac without Apple's developer tools, each call of a compiler would open a dialog."""
    if sys.platform != "darwin" or os.path.dirname(shutil.which(program) or "") != _APPLES_STUBS:
        return False
    asking = [os.path.join(_APPLES_STUBS, "xcode-select"), "--print-path"]
    return subprocess.run(asking, capture_output=True).returncode != 0
