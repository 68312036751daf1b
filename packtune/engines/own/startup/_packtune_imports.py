"""Tells the trial which Python files a script runs, each with its hash at that moment."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

_PYTHONS_OWN = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


def report_imports(send: Callable[..., None]) -> None:
    get_code = SourceFileLoader.get_code

    def report(name: str, path: str) -> None:
        path = os.path.abspath(path)
        is_installed = "site-packages" in path or "dist-packages" in path
        if not is_installed and not path.startswith(_PYTHONS_OWN) and os.path.isfile(path):
            with open(path, "rb") as file:
                send("import", name, path, hashlib.sha256(file.read()).hexdigest()[:12])

    def report_and_get_code(loader: Any, fullname: str) -> Any:
        report(loader.name or "", loader.path)
        return get_code(loader, fullname)

    SourceFileLoader.get_code = report_and_get_code  # type: ignore[method-assign,assignment]
    for program in getattr(sys, "argv", [])[:1]:
        if program.endswith(".py"):
            report("", program)
