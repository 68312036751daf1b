"""Compiles the step of many envs: in tiles for a CPU, and as one batch for a GPU."""

import functools
import hashlib
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from packtune.envs.jax_envs.rows import KEY_WORDS, RowEnv, Rows
from packtune.process_state import cache_folder
from packtune.provenance.versions import processor

_LARGEST_TILE = 32
# Stacks of up to so many envs, or bytes of them, share one compiled program.
_USUAL_ENVS, _USUAL_BYTES = 2048, 32 * 2**20
_CACHE_BYTES = 2**30
# XLA's older way of writing loops compiles Brax in under half the time, and to faster code. A
# version that no longer has it would refuse the option.
_OLDER_LOOPS: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
_FOR_A_CPU = _OLDER_LOOPS if jax.__version_info__ < (0, 11) else {}


@functools.cache
def keep_compiled_code() -> None:
    """Turn JAX's cache of compiled code on, unless the user has, or this is the user's own JAX.

    That may have several threads, for which XLA compiles other code under the same key.
    """
    if jax.config.values["jax_compilation_cache_dir"] or os.environ.get("PJRT_NPROC") != "1":
        return
    instructions = hashlib.sha256(processor("flags").encode()).hexdigest()[:12]
    jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax" / instructions))
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def tile_for(count: int) -> int:
    """The size of the tiles that a run's `count` envs are cut into. The last may not be full."""
    return math.ceil(count / math.ceil(count / _LARGEST_TILE))


def in_whole_tiles(count: int, tile: int) -> int:
    return math.ceil(count / tile) * tile


def first_words(env: RowEnv, seed: int | None, count: int) -> np.ndarray:
    """`Rows.words` from which `count` envs start. An env's key depends on its position alone."""
    words = np.zeros((count, *env.like.words.shape), np.int32)
    keys = np.random.default_rng(seed).bit_generator.random_raw(count)
    words[:, :KEY_WORDS] = keys.view(np.int32).reshape(count, KEY_WORDS)
    return words


def _like(env: RowEnv, count: int) -> Rows:
    return Rows(*(jax.ShapeDtypeStruct((count, *x.shape), x.dtype) for x in env.like))


@functools.lru_cache(maxsize=8)
def _tiled_program(env: RowEnv, tile: int, room: int) -> Any:
    def advance(rows: Rows, actions: Array, orders: Array) -> Rows:
        def one_tile(index: Array, rows: Rows) -> Rows:
            start = index * tile
            given = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, start, tile), (rows, actions)
            )
            # The barriers keep XLA from merging a tile's code with that of the arrays around it.
            before, own_actions = lax.optimization_barrier(given)
            own = env.advanced(before, own_actions, orders[1] > 0, may_branch=True)
            put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(put, rows, lax.optimization_barrier(own))

        return lax.fori_loop(0, orders[0], one_tile, rows)

    keep_compiled_code()
    actions, orders = np.zeros((room, env.entries), np.float32), np.zeros(2, np.int32)
    lowered = jax.jit(advance, donate_argnums=0).lower(_like(env, room), actions, orders)
    return lowered.compile(_FOR_A_CPU)


@functools.partial(jax.jit, donate_argnums=0)
def _overwritten(room: Array, first: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(room, first, 0, axis=0)


class TiledEnvs:
    """Up to `most` envs on the CPU, which one call steps in place, a tile at a time.

    XLA rounds differently by the size of a batch. Here all tiles go through the same code, whose
    loop learns their number only as it runs. So an env's bits depend on its place in its tile, and
    not on the other tiles. Building this compiles.
    """

    def __init__(self, env: RowEnv, tile: int, most: int) -> None:
        usual = min(_USUAL_ENVS, _USUAL_BYTES // env.row_bytes)
        self.room = tile * 2 ** math.ceil(math.log2(max(most / tile, usual / tile, 2)))
        self._tile, self._program = tile, _tiled_program(env, tile, self.room)
        self._rows = Rows(
            *(
                jax.device_put(np.zeros(x.shape, x.dtype), may_alias=False)
                for x in _like(env, self.room)
            )
        )
        self._actions, self._count = np.zeros((self.room, env.entries), np.float32), 0

    def load(self, words: np.ndarray) -> np.ndarray:
        """Take these envs, which fill whole tiles. Returns the array to write their actions to."""
        self._rows = self._rows._replace(words=_overwritten(self._rows.words, words))
        if len(words) != self._count:
            self._count, tiles = len(words), len(words) // self._tile
            self._orders = [jax.device_put(np.array([tiles, first], np.int32)) for first in (0, 1)]
        return self._actions[: self._count]

    def advance(self, is_first: bool = False) -> Rows:
        """Step the envs, or reset them. The views that it returns must go before the next call."""
        self._rows = self._program(self._rows, self._actions, self._orders[int(is_first)])
        return self.latest()

    def latest(self) -> Rows:
        return Rows(*(np.asarray(each)[: self._count] for each in self._rows))


@functools.lru_cache(maxsize=8)
def batch_program(env: RowEnv, count: int, is_first: bool) -> Any:
    """Compile (words, actions) -> `Rows` for `count` envs. It never waits for the device.

    Both come flattened: an axis of one entry may have any stride, which XLA reads as a layout.
    """

    def advance(words: Array, actions: Array) -> Rows:
        words, actions = words.reshape(count, -1), actions.reshape(count, -1)
        blank = Rows(words, *(jnp.zeros(each.shape, each.dtype) for each in like[1:]))
        return env.advanced(blank, actions, is_first, may_branch=False)

    keep_compiled_code()
    like, actions = _like(env, count), jax.ShapeDtypeStruct((count * env.entries,), np.float32)
    words = jax.ShapeDtypeStruct((like.words.size,), like.words.dtype)
    return jax.jit(advance, keep_unused=True).lower(words, actions).compile()
