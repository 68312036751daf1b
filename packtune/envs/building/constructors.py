"""Hands `env_config` to an env's constructor, in Gymnasium's style or in RLlib's."""

import copy
import fcntl
import itertools
import os
import tempfile
from collections.abc import Callable, Mapping
from inspect import Parameter
from pathlib import Path
from typing import IO, Any

from packtune.envs.building.keywords import NAMED, Misfit, parameters_of
from packtune.secret_values import resolved

_DICT_NAMES = ("config", "env_config")


class WorkerIndex:
    """RLlib's `worker_index`: a number from 1 that no other run's envs on this machine hold.

    Envs derive ports and folders from it, and trials know nothing of each other. So it is a lock on
    a numbered file, taken when the number is first read. The system frees it if the process dies.
    """

    def __init__(self) -> None:
        self._lock: IO[bytes] | None = None
        self._number = 0

    @property
    def is_taken(self) -> bool:
        return self._lock is not None

    def take(self) -> int:
        folder = Path(tempfile.gettempdir(), f"packtune-worker-indices-{os.getuid()}")
        numbers = itertools.count(1)
        while self._lock is None:
            folder.mkdir(mode=0o700, exist_ok=True)
            self._number = next(numbers)
            lock = (folder / str(self._number)).open("ab")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._lock = lock
            except BlockingIOError:
                lock.close()
        return self._number

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def __deepcopy__(self, memo: Any) -> "WorkerIndex":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerIndex, ()


class EnvContext(dict[str, Any]):
    """The `env_config` that a constructor gets: a dict with the attributes of RLlib's EnvContext.

    In it each `{from_env: NAME}` of the `written` settings is resolved. An env may keep it, so
    checkpoints name this class.
    """

    remote, recreated_worker, num_workers = False, False, 0

    def __init__(
        self, written: Mapping[str, Any], worker: WorkerIndex | None = None, vector_index: int = 0
    ) -> None:
        # A copy, because an id hashes the settings and a constructor may change them.
        super().__init__(resolved(copy.deepcopy(dict(written))))
        self.written, self.vector_index = written, vector_index
        self._worker = worker or WorkerIndex()

    @property
    def worker_index(self) -> int:
        return self._worker.take()


def construct(
    maker: Callable[..., Any],
    context: EnvContext,
    call: Callable[..., Any] | None = None,
    preset: Mapping[str, Any] | None = None,
) -> Any:
    """Call an env's constructor `maker` with its `env_config`, in the form that it expects.

    For a registered id, `call` is `gymnasium.make`, which adds the keywords in `preset`.

    A setting that the constructor names is a keyword. If its first argument is called `config` or
    `env_config`, the others go into that, and also into its `**kwargs`. Any other constructor is
    left to `with_keywords`.
    """
    parameters, make = parameters_of(maker), call or maker
    first = next(iter(parameters.values()), None)
    if not first or first.name not in _DICT_NAMES or first.name in {**context, **(preset or {})}:
        return with_keywords(maker, context, call, preset)
    names = {name for name, each in parameters.items() if each.kind in NAMED}
    keywords = {name: context.pop(name) for name in names & context.keys()}
    is_lone = len(parameters) == 1 and not call
    takes_dict = first.default is None or isinstance(first.default, Mapping)
    if not (is_lone or first.default is Parameter.empty or (context and takes_dict)):
        context.update(keywords)
        return with_keywords(maker, context, call, preset)

    def with_dict(**more: Any) -> Any:
        return make(**{first.name: context}, **more) if call else maker(context, **more)

    if context and any(each.kind == Parameter.VAR_KEYWORD for each in parameters.values()):
        try:
            return with_dict(**keywords, **context)
        except TypeError:
            pass  # It passes its keywords on to a base class that takes none of these.
    return with_dict(**keywords)


def with_keywords(
    maker: Callable[..., Any],
    context: EnvContext,
    call: Callable[..., Any] | None = None,
    preset: Mapping[str, Any] | None = None,
) -> Any:
    """Pass each setting as a keyword or, where the constructor cannot take that, in RLlib's form.

    Raises BadInput where neither fits.
    """
    make = call or maker
    try:
        return make(**context)
    except TypeError:
        if not (misfit := Misfit(maker, context, preset or {})):
            raise
    argument = misfit.dict_argument(context.written)
    keywords = {name: context.pop(name) for name in context.keys() - misfit.unnamed}
    return make(**{argument: context}, **keywords)
