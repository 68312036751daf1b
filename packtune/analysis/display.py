"""Formats values for terminals and reports. Text from users is shown, never interpreted."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.table import Table

Grid = tuple[list[str], list[list[str]]]
"""A table of text: its header, and its rows."""
NO_SPREAD = "no spread"

_JOINERS_AND_SPACES = "\u200c\u200d\u00a0\u202f\u3000"


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, except those in `keep`, so that none reaches a terminal.

    The joiners within an emoji or a Persian word stay, and so do the spaces of other scripts.
    """
    if text.isprintable():
        return text
    keep += _JOINERS_AND_SPACES
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def first_few(items: Sequence[str], most: int = 5) -> str:
    """List the first items, and count the rest."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def ranks_in_words(rows: Iterable[int]) -> str:
    """Name rows of `configs` by their ranks, as in 'ranks 2, 3 and 5'."""
    *first, last = ranks = [str(row + 1) for row in rows]
    if not first:
        return f"rank {last}"
    return f"ranks {first_few(ranks) if ranks[5:] else ', '.join(first) + ' and ' + last}"


def cell(value: Any) -> str:
    """Format a value for a table cell. A missing one is '-'."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and 1e4 <= abs(value) < 1e15):
        return f"{value:,.0f}"
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(cell, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{cell(key)}: {cell(each)}' for key, each in value.items())}}}"
    return printable(str(value))


def _number(value: float, digits: int) -> str:
    if not abs(value) < 10**digits:
        return cell(float(value))
    rounded = float(f"{value:.{digits}g}") + 0.0
    return format(rounded, ",.15g" if abs(rounded) >= 1e4 else ".15g")


def numbers(values: Iterable[float]) -> list[str]:
    """Format numbers to four significant digits, and large ones in full."""
    return [_number(value, 4) for value in values]


def ranges(lows: Iterable[float], highs: Iterable[float]) -> list[str]:
    """Format intervals, with as many digits as it takes to tell their ends apart."""

    def one(low: float, high: float) -> str:
        ends = ((_number(low, digits), _number(high, digits)) for digits in range(4, 11))
        apart = (f"{first} to {last}" for first, last in ends if first != last)
        return "-" if math.isnan(low) else next(apart, NO_SPREAD)

    return list(map(one, lows, highs))


def grid(columns: dict[str, list[str]]) -> Grid:
    """Turn titled columns into a header and rows. Columns with nothing in them are left out."""
    shown = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    return list(shown), [list(row) for row in zip(*shown.values(), strict=True)]


def table_of(header: Sequence[str], rows: Iterable[Sequence[str]]) -> "Table":
    """A right-aligned Rich table whose text is never read as markup."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in header:
        table.add_column(Text(printable(title)), justify="right")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def strict_json(value: Any) -> Any:
    """Convert `value` to JSON's own types, which have no numpy array, NaN, infinity or date."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: strict_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(each) for each in value]
    if value != value or value in (math.inf, -math.inf):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else value
