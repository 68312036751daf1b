"""The exceptions that reach users, and helpers for wording their messages."""

import contextlib
import difflib
import errno
import inspect
import io
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

MAX_PROBLEMS_SHOWN = 50
# How Ray's memory monitor says that it has ended a worker.
EVICTED = "killed due to the node running low on memory"
# Most libraries raise a plain RuntimeError, and a chain that has crossed processes is only text.
_OUT_OF_MEMORY = re.compile(
    "|".join(
        [
            # The classes of Python, numpy, Arrow, torch and Ray, as a traceback names them.
            r"MemoryError(: |$)",
            # The system, C++ and torch on the host.
            r"\[Errno 12\]|Cannot allocate memory|std::bad_alloc|unable to mmap memory",
            r"DefaultCPUAllocator: |C10 Out of Memory|Could not allocate memory",
            # CUDA's runtime and driver, through torch, Triton or NCCL. Also for pinned memory.
            r"(?i:cuda).{0,20}out of memory|_ERROR_OUT_OF_MEMORY|failed to allocate pinned",
            # cuBLAS, cuDNN and their kin.
            r"_ALLOC(ATION)?_FAILED|Not enough memory for workspace",
            # XLA, for JAX: on a card or the host, and while it compiles.
            r"Out of memory (while trying to allocate|allocating)",
            r"RESOURCE_EXHAUSTED: .{0,80}(Out of memory|[Ff]ailed to allocate)",
            # NCCL.
            r"Failed to (CUDA (calloc|malloc|host alloc)|malloc)",
            # Ray's memory monitor and its object store.
            f"{EVICTED}|local object store is full",
        ]
    ),
    re.MULTILINE,
)
# An error in these libraries is blamed on the calling line. Gymnasium's own envs are excepted.
_TOOLS = {"packtune", "gymnasium", "numpy", "scipy", "torch", "ray", *sys.stdlib_module_names}
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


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


class ProcessKilled(RuntimeError):
    """Something outside the sweep has ended a process that trained, so its run may be retried."""


def suggestion(name: object, valid: Iterable[str]) -> str:
    """A hint for a misspelt name: the closest valid one, or a list of them if none is close."""
    names = sorted(valid)
    listed = "valid names: " + ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return close_name(name, names, cutoff=0.6) or listed


def close_name(name: object, valid: Iterable[str], cutoff: float = 0.8) -> str | None:
    """A 'did you mean' hint if some valid name is as similar as `cutoff`, and else None."""
    close = closest(name, valid, cutoff)
    return close and f"did you mean '{close}'?"


def closest(name: object, valid: Iterable[str], cutoff: float) -> str | None:
    folded = {option.lower(): option for option in valid}
    close = difflib.get_close_matches(str(name).lower()[:100], folded, n=1, cutoff=cutoff)
    return folded[close[0]] if close else None


def not_one_of(value: object, options: Collection[str]) -> str:
    """The message for a value that is none of the few valid ones."""
    message = f"{short_repr(value)} is not one of {', '.join(options)}"
    hint = suggestion(value, options)
    return f"{message}; {hint}" if hint.endswith("?") else message


def short_repr(value: object, width: int = 60) -> str:
    """`repr(value)`, cut to fit a message."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def flow_yaml(value: Any) -> str:
    """A value as a user would type it on one line of a spec, quoted where YAML needs that."""
    from ruamel.yaml import YAML

    text, yaml = io.StringIO(), YAML()
    yaml.width, yaml.default_flow_style = 10**6, True
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump({"key": value}, text)
    return text.getvalue().strip().removeprefix("{key: ").removesuffix("}")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error, or one that led to it, means that host or GPU memory ran out."""
    return out_of_memory_cause(error) is not None


def out_of_memory_cause(error: BaseException) -> BaseException | None:
    """The innermost error behind this one that says that memory ran out, if there is any."""
    for each in reversed(_with_causes(error)):
        if isinstance(each, MemoryError) or (
            isinstance(each, OSError) and each.errno == errno.ENOMEM
        ):
            return each
        if says_out_of_memory("".join(traceback.format_exception_only(each))):
            return each
    return None


def says_out_of_memory(text: str) -> bool:
    """Whether an error's message or traceback says that memory ran out."""
    return bool(_OUT_OF_MEMORY.search(text))


def _with_causes(error: BaseException) -> list[BaseException]:
    """An error, and then all that its traceback would show or that Ray has wrapped in it."""
    chain = [error]
    for each in chain:
        links = [each.__cause__ if each.__suppress_context__ else each.__context__]
        links.append(vars(each).get("cause"))
        links += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        chain += [link for link in links if isinstance(link, BaseException) and link not in chain]
    return chain


def describe_error(error: BaseException) -> str:
    """An exception as one line: its type and message."""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")[:1000]


class _Place(NamedTuple):
    module: str
    file: Path
    line: int

    @property
    def is_installed(self) -> bool:
        return bool(_PACKAGE_FOLDERS & set(self.file.parts))

    @property
    def is_in_tool(self) -> bool:
        is_env = self.module.startswith("gymnasium.envs.") and self.module.count(".") > 2
        return self.module.partition(".")[0] in _TOOLS and not is_env

    def __str__(self) -> str:
        """As `file:line`, with no folder of this machine, since the text may be passed on."""
        folders = self.module.count(".") if self.is_installed else 0
        folders += self.file.stem == "__init__"
        return f"{'/'.join(self.file.parts[-1 - folders :])}:{self.line}"


def error_and_place(error: BaseException) -> str:
    """An error and where it arose, as one line. One with no message shows its line of code."""
    places = _places_of(error)
    code = places and not str(error) and linecache.getline(str(places[-1].file), places[-1].line)
    return describe_error(error) + (f" at `{code.strip()}`" if code else "") + _listed(places)


def place_of(error: BaseException) -> str:
    """Where in the user's code an error arose, as in ` (maze.py:12)`. Empty if in none."""
    return _listed(_places_of(error))


def place_of_definition(code: Callable[..., Any]) -> str:
    """Where a function or a class's constructor is defined, as in ` (maze.py:12)`."""
    with contextlib.suppress(AttributeError):
        function = inspect.unwrap(code.__init__ if isinstance(code, type) else code)  # type: ignore[misc]
        body = function.__code__
        return _listed([_Place(function.__module__, Path(body.co_filename), body.co_firstlineno)])
    return ""


def _listed(places: list[_Place]) -> str:
    return f" ({', then '.join(map(str, places))})" if places else ""


def _places_of(error: BaseException) -> list[_Place]:
    """The lines to blame: the user's last in the traceback, and then an installed env's last."""
    places = _frames_of(error)
    # `gymnasium.make` raises a new error in place of the constructor's.
    while all(each.is_in_tool for each in places) and error.__context__:
        error = error.__context__
        places += _frames_of(error)
    if not (outside := [each for each in places if not each.is_in_tool]):
        theirs = [each for each in places if each.is_installed]
        return [each for each in theirs if not each.module.startswith("packtune.")][-1:]
    own = [each for each in outside if not each.is_installed]
    return list(dict.fromkeys([*own[-1:], outside[-1]]))


def _frames_of(error: BaseException) -> list[_Place]:
    return [
        _Place(str(frame.f_globals.get("__name__")), Path(frame.f_code.co_filename), line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
