"""The exceptions that reach users, and helpers for wording their messages."""

import difflib
from collections.abc import Collection, Iterable

MAX_PROBLEMS_SHOWN = 50


class BadInput(ValueError):
    """The request is wrong and nothing was started. `problems` holds every fault found."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(dict.fromkeys(problems))

    def __str__(self) -> str:
        hidden = len(self.problems) - MAX_PROBLEMS_SHOWN
        more = [f"... and {hidden} more"] if hidden > 0 else []
        return "\n".join(self.problems[:MAX_PROBLEMS_SHOWN] + more)


class SweepError(RuntimeError):
    """A sweep that had started cannot go on. The results in its folder are intact."""


def suggestion(name: object, valid: Iterable[str]) -> str:
    """A hint for a misspelt name: the closest valid one, or a list of them if none is close."""
    folded = {option.lower(): option for option in valid}
    close = difflib.get_close_matches(str(name).lower()[:100], folded, n=1, cutoff=0.5)
    if close:
        return f"did you mean '{folded[close[0]]}'?"
    names = sorted(folded.values())
    return "valid names: " + ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def not_one_of(value: object, options: Collection[str]) -> str:
    """The message for a value that is none of the few valid ones."""
    message = f"{short_repr(value)} is not one of {', '.join(options)}"
    hint = suggestion(value, options)
    return f"{message}; {hint}" if hint.endswith("?") else message


def short_repr(value: object, width: int = 60) -> str:
    """`repr(value)`, cut to fit a message."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that memory ran out. Goes by names, so as not to import torch."""
    outside_torch = "CUDA error: out of memory" in str(error) or "_ALLOC_FAILED" in str(error)
    return (
        outside_torch
        or isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
    )


def describe_error(error: BaseException) -> str:
    """An exception as one line: its type and message."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:1000]
