"""Calls into an env's code, and turns what goes wrong there into the failure of one run."""

import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from packtune.envs.stepping.stalls import Stalled, StallWatch
from packtune.envs.wrappers import place_of_method
from packtune.errors import error_and_place, is_out_of_memory, place_of
from packtune.secret_values import Mask

Result = TypeVar("Result")
_NO_MASK = Mask()


class EnvFailure(Exception):
    """The user's env raised or hung. It ends that run, and no retry would help."""


class EnvNotFinite(EnvFailure):
    """The env gave NaN or an infinity: the run has diverged."""


class EnvMistake(Exception):
    """The env broke Gymnasium's contract. The message says what it gave and what was due."""

    place = ""
    """The file and line of the method at fault, to follow the message."""

    def by(self, env: Any, method: str) -> "EnvMistake":
        """Blame this method of an env, by its file and line, unless one is blamed already."""
        self.place = self.place or place_of_method(env, method)
        return self

    def __str__(self) -> str:
        return super().__str__() + self.place


class EnvsLost(Exception):
    """An env process has died, and has taken the envs of innocent runs with it.

    `at_fault` has the runs that caused it, by key, each with the reason. The others can be retried.
    """

    def __init__(self, reason: str, at_fault: Mapping[str, str]) -> None:
        super().__init__(reason)
        self.at_fault = at_fault


def call_env(
    watch: StallWatch, owner: str, call: Callable[..., Result], *args: Any, mask: Mask = _NO_MASK
) -> Result:
    """Call into an env's code, and turn an error or a hang into an `EnvFailure`.

    `owner` is the key of the run to blame for a hang, and `mask` hides the env's secrets. An
    out-of-memory error passes unchanged.
    """
    try:
        watch.begin(owner)
        result = call(*args)
        watch.end()
    except Stalled as error:
        watch.end()
        raise EnvFailure(f"{error}{place_of(error)}") from None
    except EnvMistake as mistake:
        watch.end()
        raise EnvFailure(mask.text(str(mistake))) from None
    except (Exception, SystemExit) as error:
        watch.end()
        if is_out_of_memory(error):
            raise
        print(mask.text(traceback.format_exc()), end="", file=sys.stderr)
        failure = EnvFailure(mask.text(f"the env raised {error_and_place(error)}"))
        raise failure from (None if mask else error)
    return result


def call_unwatched(
    watch: StallWatch, call: Callable[..., Result], *args: Any, mask: Mask = _NO_MASK
) -> Result:
    """As `call_env`, for a call that compiles, and so may take any time."""

    def unwatched() -> Result:
        watch.end()
        return call(*args)

    return call_env(watch, "", unwatched, mask=mask)
