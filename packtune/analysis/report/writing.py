"""Writes tables as terminal text, Markdown and CSV, in which a user's text stays text."""

import io
import json
import re
from collections.abc import Iterable
from typing import Any

import pandas as pd
from rich.console import Console

from packtune.analysis.display import Grid, printable, table_of

# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def joined(sections: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def as_text(grid: Grid) -> list[str]:
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None).print(table_of(*grid))
    return [line.rstrip() for line in text.getvalue().splitlines()]


def escaped(text: str) -> str:
    """Escape text for Markdown."""
    return re.sub(r"([\\`*_\[\]<>|#&~$!])", r"\\\1", printable(text))


def as_markdown(grid: Grid) -> list[str]:
    header, *rows = ([escaped(value) for value in row] for row in (grid[0], *grid[1]))
    return [f"| {' | '.join(row)} |" for row in (header, ["---:"] * len(header), *rows)]


def _csv_safe(value: Any) -> Any:
    """Make a value safe for a CSV cell: no control characters, and no spreadsheet formula."""
    if isinstance(value, tuple | list | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.startswith(_FORMULA_STARTS) else printable(value)


def as_csv(frame: pd.DataFrame) -> str:
    texts = [name for name in frame.columns if frame[name].dtype.kind == "O"]
    safe = frame.assign(**{name: frame[name].map(_csv_safe) for name in texts})
    return str(safe.to_csv(index=False))
