"""The two sources of a stack's random numbers. In both, a run's depend on its own seed alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.members import Member
from packtune.engines.seeding import Stream
from packtune.store.runs.fingerprints import SPLIT_MIX_ROUNDS, SPLIT_MIX_STEP

# Room in a counter for the numbers of `Stream`, and for a run's iterations.
_STREAMS, ROUND_TURNS = 64, 2**32


@dataclass(frozen=True)
class Draws:
    """A CPU's random numbers, from each run's numpy generators. Results are [runs, *shape]."""

    device: torch.device

    def uniform(self, members: Sequence[Member], stream: Stream, *shape: int) -> Tensor:
        """Floats within [0, 1)."""
        drawn = np.empty((len(members), *shape), np.float32)
        for member, out in zip(members, drawn, strict=True):
            member.streams[stream].random(dtype=np.float32, out=out)
        return to_device(drawn, self.device)

    def normal(self, members: Sequence[Member], stream: Stream, *shape: int) -> Tensor:
        drawn = np.empty((len(members), *shape), np.float32)
        for member, out in zip(members, drawn, strict=True):
            member.streams[stream].standard_normal(dtype=np.float32, out=out)
        return to_device(drawn, self.device)

    def whole(self, members: Sequence[Member], stream: Stream, *shape: int) -> Tensor:
        """Integers below 2^63. Modulo a buffer's size, they are as good as uniform indices."""
        drawn = np.array([each.streams[stream].bit_generator.random_raw(shape) for each in members])
        return to_device((drawn >> 1).view(np.int64), self.device)

    def shuffled(self, members: Sequence[Member], stream: Stream, count: int, rows: int) -> Tensor:
        """`count` permutations of `rows` rows, as int32."""
        drawn = np.empty((len(members), count, rows), np.int32)
        for member, out in zip(members, drawn, strict=True):
            out[:] = [member.streams[stream].permutation(rows) for _ in range(count)]
        return to_device(drawn, self.device)


class CountedDraws(Draws):
    """A GPU's random numbers, drawn for all runs at once from counter-based streams.

    A number depends only on the run's seed, the stream, the run's iterations and rounds so far,
    and its own position. So nothing needs saving, and a stream gives one draw a round.
    """

    def _bits(self, members: Sequence[Member], stream: Stream, *shape: int) -> Tensor:
        turns = [each.iterations + each.round * ROUND_TURNS for each in members]
        places = [each.stream_key for each in members], turns
        keys, counters = to_device(np.array(places, np.int64), self.device)
        return _bits_at(keys, counters, stream, shape)

    def uniform(self, members: Sequence[Member], stream: Stream, *shape: int) -> Tensor:
        return _uniform(self._bits(members, stream, *shape))

    def normal(self, members: Sequence[Member], stream: Stream, *shape: int) -> Tensor:
        return _box_muller(*self.uniform(members, stream, 2, *shape).unbind(1))

    def whole(self, members: Sequence[Member], stream: Stream, *shape: int) -> Tensor:
        return _shifted(self._bits(members, stream, *shape), 1)

    def shuffled(self, members: Sequence[Member], stream: Stream, count: int, rows: int) -> Tensor:
        keys = (self._bits(members, stream, count, rows) >> 32).int()
        return keys.argsort(dim=2, stable=True).int()


@dataclass(frozen=True, eq=False)
class PlacedDraws(CountedDraws):
    """The same numbers, from `keys` [runs, 1] and `turns` [runs, rounds] that lie on the device.

    It ignores the members, so a CUDA graph can draw. The rounds' draws are joined along the first
    axis of `shape`.
    """

    keys: Tensor
    turns: Tensor

    def _bits(self, members: Sequence[Member], stream: Stream, *shape: int) -> Tensor:
        return _bits_at(self.keys, self.turns, stream, shape).flatten(1, 2)

    def normal(self, members: Sequence[Member], stream: Stream, *shape: int) -> Tensor:
        if not math.prod(shape):
            return torch.empty(*self.turns.shape, *shape, device=self.device).flatten(1, 2)
        pairs = _uniform(_bits_at(self.keys, self.turns, stream, (2, *shape)))
        return _box_muller(*pairs.unbind(2)).flatten(1, 2)


def _bits_at(keys: Tensor, turns: Tensor, stream: Stream, shape: Sequence[int]) -> Tensor:
    starts = split_mix(keys, turns * _STREAMS + int(stream))
    positions = torch.arange(math.prod(shape), device=keys.device)
    return split_mix(starts[..., None], positions).view(*starts.shape, *shape)


def _uniform(bits: Tensor) -> Tensor:
    return _shifted(bits, 40).float().mul_(2.0**-24)


def _box_muller(first: Tensor, second: Tensor) -> Tensor:
    """Standard normal numbers, from twice as many uniform ones."""
    return (1 - first).log_().mul_(-2).sqrt_() * (second * math.tau).cos_()


def split_mix(seeds: Tensor, positions: Tensor) -> Tensor:
    """SplitMix64's outputs at these positions, counted from 0. All are int64, and so signed."""
    bits = seeds + (positions + 1) * (SPLIT_MIX_STEP - 2**64)
    for shift, multiplier in SPLIT_MIX_ROUNDS:
        bits.bitwise_xor_(_shifted(bits, shift)).mul_(multiplier - 2**64)
    return bits.bitwise_xor_(_shifted(bits, 31))


def _shifted(bits: Tensor, places: int) -> Tensor:
    """Shift int64 values right as if they were unsigned."""
    return (bits >> places).bitwise_and_(2 ** (64 - places) - 1)
