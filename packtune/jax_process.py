"""Decides where this process's JAX computes, and tells whether some code uses it.

JAX reads its settings once, when it first computes, and by default then takes three quarters of a
card for good. It is optional and slow to import, so nothing here imports it.
"""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from packtune.output import owns_process
from packtune.process_state import environment

PLATFORMS = "JAX_PLATFORMS"
ON_CPU = {PLATFORMS: "cpu"}
"""The variables that keep a new process's JAX off the cards."""
ONE_CORE = {"PJRT_NPROC": "1", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false"}
"""Those that hold it to one core. With more, XLA would divide its sums by the machine's cores."""

_events = 0
_users_of_jax: set[str] = set()


def started_jax() -> Any:
    """The module `jax` if it has settled on its devices, and else None."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return sys.modules["jax"] if bridge and bridge.backends_are_initialized() else None


def set_platforms(platforms: str | None) -> None:
    """Name the kinds of device for a JAX that is imported, and so has read its variable."""
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", platforms)


def dispatch_in_line() -> None:
    """What `ONE_CORE` asks of a JAX that is imported."""
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextlib.contextmanager
def jax_on_cpu() -> Iterator[None]:
    """Have JAX compute on the CPU in this block, and take nothing of a card.

    In a process of packtune's own it then stays there. A user's program gets its JAX back as it
    was. Either way no variable is left for a worker to inherit.
    """
    with contextlib.ExitStack() as undo:
        if not (jax := started_jax()):
            if owns_process():
                undo.enter_context(environment(ONE_CORE))
                dispatch_in_line()
            else:
                jax = sys.modules.get("jax")
                users = jax.config.jax_platforms if jax else os.environ.get(PLATFORMS)
                undo.callback(_give_back, users)
            set_platforms("cpu")
        elif jax.default_backend() != "cpu":
            with contextlib.suppress(RuntimeError):  # The user has left the CPU out.
                undo.enter_context(jax.default_device(jax.devices("cpu")[0]))
        undo.enter_context(environment(ON_CPU))
        yield


def _give_back(platforms: str | None) -> None:
    """Let JAX choose its devices anew. The CPU's client stays, since arrays may live on in it."""
    set_platforms(platforms)
    if platforms != "cpu" and (jax := started_jax()):
        cpu, backend = jax.devices("cpu")[0].client, importlib.import_module("jax.extend.backend")
        backend.clear_backends()
        backend.register_backend_factory("cpu", lambda: cpu, priority=0, fail_quietly=False)


def watch_jax(name: str = "") -> Callable[[], bool]:
    """Returns a function that says whether the code that has run since this call uses JAX.

    That JAX is imported says nothing, since a user's program may have done that for itself. The
    sign is that JAX starts, traces or compiles. It does so only once, so the code's `name` is kept.
    """
    if jax := started_jax():
        _count_events_of(jax)
    before = bool(jax), _events

    def has_been_used() -> bool:
        is_used = (bool(started_jax()), _events) != before or name in _users_of_jax
        _users_of_jax.update([name] if is_used and name else [])
        return is_used

    return has_been_used


@functools.cache
def _count_events_of(jax: Any) -> None:
    def count(event: str, seconds: float, **details: Any) -> None:
        global _events
        _events += 1

    jax.monitoring.register_event_duration_secs_listener(count)
