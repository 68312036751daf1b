"""Calls into an env's code, and turns what goes wrong there into the failure of one run."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from packtune.envs.stalls import Stalled, StallWatch
from packtune.errors import describe_error, is_out_of_memory

Result = TypeVar("Result")


class EnvFailure(Exception):
    """The user's env raised or hung. It ends that run, and no retry would help."""


class EnvNotFinite(EnvFailure):
    """The env gave NaN or an infinity: the run has diverged."""


class EnvMistake(Exception):
    """The env broke Gymnasium's contract. The message says what it gave, and what it should."""


class EnvsLost(Exception):
    """An env process has ended, and with it the envs of runs that were not at fault.

    `at_fault` gives the reason for each run that was, by its key.
    """

    def __init__(self, reason: str, at_fault: Mapping[str, str]) -> None:
        super().__init__(reason)
        self.at_fault = at_fault


def call_env(watch: StallWatch, owner: str, call: Callable[..., Result], *args: Any) -> Result:
    """Call into an env's code, and turn an error or a hang into an `EnvFailure`.

    `owner` is the key of the run to blame for a hang. An out-of-memory error passes unchanged.
    """
    try:
        watch.begin(owner)
        result = call(*args)
        watch.end()
    except (Stalled, EnvMistake) as error:
        watch.end()
        raise EnvFailure(str(error)) from None
    except (Exception, SystemExit) as error:
        watch.end()
        if is_out_of_memory(error):
            raise
        traceback.print_exc()
        raise EnvFailure(f"the env raised {error_and_place(error)}") from error
    return result


def error_and_place(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{describe_error(error)} ({frame.filename.rpartition('/')[2]}:{frame.lineno})"
