"""Finds the machine's compilers. Imports no torch."""

import os
import shlex
import subprocess
from typing import NamedTuple


class NoCompiler(Exception):
    """Nothing can be compiled here: no compiler works, or its output cannot be stored."""


class Compiler(NamedTuple):
    command: list[str]
    version: str


def c_compiler(variable: str = "CC", default: str = "cc") -> Compiler:
    """Find the compiler that an environment variable names. Raises NoCompiler if it fails."""
    command = shlex.split(os.environ.get(variable) or default)
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoCompiler(
            f"there is no compiler '{command[0]}' (install gcc, or set {variable})"
        ) from error
    return Compiler(command, answer.stdout.partition("\n")[0])
