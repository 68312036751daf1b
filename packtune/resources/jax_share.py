"""Gives JAX its part of a trial's GPU share. torch gets the rest.

Each library has an allocator of its own, and JAX's limit cannot change once it has computed. So
the part is a fixed one, and is set before any of the user's code is loaded.
"""

import os
from collections.abc import Sequence

from packtune.jax_process import (
    ON_CPU,
    ONE_CORE,
    PLATFORMS,
    dispatch_in_line,
    set_platforms,
    started_jax,
)
from packtune.resources.bundles import memory_cap
from packtune.resources.machines.cards import Card, visible_cards, weakest
from packtune.resources.machines.nodes import NOMINAL_CARD
from packtune.search_spaces.configs import Run

JAX_PART = 0.5
"""The part of a share's memory that JAX may allocate."""
FRACTION, PREALLOCATE, FLAGS = (
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_FLAGS",
)
# JAX refuses FRACTION together with its newer name, and its other allocators keep to no limit.
OVERRULED = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_ALLOCATOR")
# No kernel that sums in any order, and none chosen by a stopwatch.
_REPEATABLE = {"--xla_gpu_exclude_nondeterministic_ops": "true", "--xla_gpu_autotune_level": "0"}

# What the variables were before `limit_jax` first set them. Empty until then.
_users: dict[str, str | None] = {}


def shares_with_jax(run: Run) -> bool:
    """Whether JAX would compute on this run's card. In env processes it computes on the CPU."""
    return run.env.facts.uses_jax and not run.params.num_env_processes


def card_fraction(share: int, cards: Sequence[Card]) -> float:
    """The part of any of these cards that a share may allocate."""
    memory = weakest(cards).memory or NOMINAL_CARD
    return max(memory_cap(share, memory), 0) / memory


def limit_jax(share: int) -> None:
    """Hold this process's JAX to its part of a share of a real card; with 0, to the CPU."""
    for name in (PLATFORMS, FRACTION, PREALLOCATE, FLAGS, *OVERRULED, *ONE_CORE):
        _users.setdefault(name, os.environ.get(name))
    variables = _users | ON_CPU
    if share:
        # Of two values for a flag XLA takes the later, so the user's win.
        flags = [*map("=".join, _REPEATABLE.items()), _users[FLAGS] or ""]
        variables = _users | dict.fromkeys(OVERRULED)
        variables |= {PREALLOCATE: "false", FLAGS: " ".join(flags).strip()}
        variables[FRACTION] = f"{card_fraction(share, visible_cards()) * JAX_PART:.6f}"
    for name, value in (variables | ONE_CORE).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if not started_jax():
        set_platforms(variables[PLATFORMS])
        dispatch_in_line()


def jax_is_limited() -> bool:
    return bool(_users)


def users_variables() -> dict[str, str]:
    """This process's environment as it was before `limit_jax`, for a trainer of the user's."""
    return {name: value for name, value in {**os.environ, **_users}.items() if value is not None}


def jax_memory() -> dict[str, int] | None:
    """The figures of JAX's allocator, or None unless JAX has started on a card."""
    if not (jax := started_jax()) or jax.default_backend() == "cpu":
        return None
    return jax.local_devices()[0].memory_stats() or {}


def jax_repeats() -> bool:
    """Whether the flags for repeatable kernels stand. The user's code may have replaced them."""
    flags = {}
    for flag in os.environ.get(FLAGS, "").lower().split():
        name, _, value = flag.partition("=")
        flags[name] = value or "true"
    return _REPEATABLE.items() <= flags.items()
