"""The hashes in a run's history, by which a rerun is compared with its original.

After each iteration a run has a hash of its weights, of all its returns so far and of all its
episode lengths. Its `fingerprint` combines the first two. Each hash is 16 hex digits.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

HASHES = ("fingerprint", "returns_hash", "lengths_hash", "weights_hash")
SPLIT_MIX_STEP = 0x9E3779B97F4A7C15
SPLIT_MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
"""The shifts and multipliers of SplitMix64 (Steele et al. 2014). A last shift is by 31."""

Words = np.ndarray
"""An array of uint64. A hash has one for each run of a stack."""


def hexadecimal(hashes: Words) -> list[str]:
    return hashes.astype(">u8").tobytes().hex(" ", 8).split()


def from_hexadecimal(hashes: Sequence[str]) -> Words:
    return np.array([int(each or "0", 16) for each in hashes], np.uint64)


class Sha256:
    """The hashes of a run on a CPU, or outside a fused stack. They are taken a run at a time."""

    def extended(
        self, hashes: Words, values: np.ndarray, bounds: np.ndarray, _: np.ndarray
    ) -> Words:
        """The runs' hashes after new values, of which run i has `bounds[i]` to `bounds[i + 1]`."""
        before = (text if int(text, 16) else "" for text in hexadecimal(hashes))
        runs = zip(before, bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)
        return _sha256([text.encode() + values[a:b].tobytes() for text, a, b in runs])

    def of_weights(self, weights: np.ndarray) -> Words:
        return _sha256([row.data for row in np.ascontiguousarray(weights, "<f4")])

    def combined(self, first: Words, second: Words) -> Words:
        pairs = zip(hexadecimal(first), hexadecimal(second), strict=True)
        return _sha256([(a + b).encode() for a, b in pairs])


class SplitMix:
    """The hashes of a stack on a GPU: sums of scrambled words, taken for all runs at once.

    They tell runs apart, and are not meant to resist forgery.
    """

    def extended(
        self, hashes: Words, values: np.ndarray, bounds: np.ndarray, seen: np.ndarray
    ) -> Words:
        """As in `Sha256`. `seen` counts each run's earlier values."""
        positions = np.arange(len(values)) + np.repeat(seen - bounds[:-1], np.diff(bounds))
        totals = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(_scrambled(values.view(np.uint64), positions), out=totals[1:])
        return hashes + np.diff(totals[bounds])

    def of_weights(self, weights: np.ndarray) -> Words:
        return _row_sums(weights.astype(np.float32).view(np.uint32).astype(np.uint64))

    def combined(self, first: Words, second: Words) -> Words:
        return _row_sums(np.stack([first, second], axis=1))


def _sha256(contents: Sequence[bytes | memoryview]) -> Words:
    starts = b"".join(hashlib.sha256(each).digest()[:8] for each in contents)
    return np.frombuffer(starts, ">u8").astype(np.uint64)


def _scrambled(words: Words, positions: np.ndarray) -> Words:
    bits = (positions.astype(np.uint64) + 1) * np.uint64(SPLIT_MIX_STEP) + words
    for shift, multiplier in SPLIT_MIX_ROUNDS:
        bits ^= bits >> shift
        bits *= np.uint64(multiplier)
    return bits ^ (bits >> 31)


def _row_sums(words: Words) -> Words:
    return _scrambled(words, np.arange(words.shape[1])).sum(axis=1)
