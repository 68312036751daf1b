"""Says in one line why a GPU's memory ran out."""

import re

from packtune.errors import describe_error
from packtune.hyperparameters.values import format_size, parse_size

_SIZE = r"([\d.]+ [KMG]iB)"
_FIGURES = (
    rf"Tried to allocate {_SIZE}",
    rf"{_SIZE} is allocated by PyTorch",
    rf"{_SIZE} is reserved by PyTorch but unallocated",
    rf"{_SIZE} allowed",
    rf"of which {_SIZE} is free",
)


def describe_shortage(error: BaseException) -> str:
    """What a process needed and what its share allows, from torch's long message, if it is one."""
    found = [re.search(pattern, str(error)) for pattern in _FIGURES]
    asked, held, stranded, allowed, free = (parse_size(each[1]) if each else 0 for each in found)
    if not asked or not allowed:
        return describe_error(error)
    line = (
        f"out of GPU memory: it needed at least {format_size(held + asked)}, and its share allows "
        f"{format_size(allowed)}"
    )
    if held + stranded + asked <= allowed:
        return f"{line}, but other processes had left only {format_size(free)} of the card"
    if held + asked <= allowed:
        return f"{line}, of which {format_size(stranded)} lay in pieces too small to use"
    return line
