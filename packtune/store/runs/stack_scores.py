"""The scoreboards of a whole stack as arrays, so that an iteration costs no work for each run.

Scores are those of `Scoreboard`. The hashes are others: sums of scrambled 64-bit words, which
numpy takes for all runs at once. They tell runs apart, and are not meant to resist forgery.
"""

from collections.abc import Sequence

import numpy as np

from packtune.store.runs.scores import SCORED_EPISODES, Scoreboard, final_window, last_tenth_begins

HASHES = ("fingerprint", "returns_hash", "lengths_hash", "weights_hash")
SPLIT_MIX_STEP = 0x9E3779B97F4A7C15
SPLIT_MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
"""The shifts and multipliers of SplitMix64 (Steele et al. 2014). A last shift is by 31."""


def _scrambled(words: np.ndarray, positions: np.ndarray) -> np.ndarray:
    bits = (positions.astype(np.uint64) + 1) * np.uint64(SPLIT_MIX_STEP) + words
    for shift, multiplier in SPLIT_MIX_ROUNDS:
        bits ^= bits >> shift
        bits *= np.uint64(multiplier)
    return bits ^ (bits >> 31)


def _row_hashes(words: np.ndarray) -> np.ndarray:
    return _scrambled(words, np.arange(words.shape[1])).sum(axis=1)


def hexadecimal(hashes: np.ndarray) -> list[str]:
    return hashes.astype(">u8").tobytes().hex(" ", 8).split()


class StackScoreboard:
    """Takes over from a `Scoreboard` for each row, and gives their states back on request.

    A row of a window ends with the run's latest episode, and has zeros before its first.
    """

    def __init__(self, boards: Sequence[Scoreboard]) -> None:
        self._capacity = np.array([board.capacity for board in boards])
        self._has_default_window = not boards[0].window
        self._episodes = np.array([board.episodes for board in boards])
        self._held = np.array([len(board.returns) for board in boards])
        width = max(int(self._held.max()), 1)
        self._windows, self._hashes = {}, {}
        for name, dtype in (("return", np.float64), ("length", np.int64)):
            latest = [getattr(board, f"{name}s") for board in boards]
            self._windows[name] = np.array([[0] * (width - len(r)) + r for r in latest], dtype)
            hashes = [int(getattr(board, f"{name}s_hash") or "0", 16) for board in boards]
            self._hashes[name] = np.array(hashes, np.uint64)
        self._ends = np.array([[0] * (width - len(b.ends)) + b.ends for b in boards], np.int64)

    def add(
        self, episodes: np.ndarray, bounds: np.ndarray, weights: np.ndarray, steps: np.ndarray
    ) -> dict[str, np.ndarray]:
        """As `Scoreboard.add`, from the fields of an `IterationTable`. NaN stands for None."""
        counts, means = np.diff(bounds), {}
        numbers = np.arange(len(episodes)) + np.repeat(self._episodes - bounds[:-1], counts)
        self._episodes = self._episodes + counts
        self._held = np.minimum(self._held + counts, self._capacity)
        sources, counted = self._window_sources(counts, bounds), self._held
        if self._has_default_window:
            ends = np.concatenate([[0], self._ends.ravel(), np.repeat(steps, counts)])
            self._ends = ends[sources]
            late = (self._ends > last_tenth_begins(steps)[:, None]).sum(axis=1)
            counted = final_window(late, self._held)
        is_counted = np.arange(sources.shape[1])[::-1] < counted[:, None]
        for name, window in self._windows.items():
            values = np.ascontiguousarray(episodes[name])
            totals = np.zeros(len(values) + 1, np.uint64)
            np.cumsum(_scrambled(values.view(np.uint64), numbers), out=totals[1:])
            self._hashes[name] = self._hashes[name] + np.diff(totals[bounds])
            self._windows[name] = np.concatenate([[0], window.ravel(), values])[sources]
            with np.errstate(all="ignore"):
                # In order, since numpy's own sum would round by the width of the window.
                means[name] = (
                    np.where(is_counted, self._windows[name], 0).cumsum(1)[:, -1] / counted
                )
        weights_hash = _row_hashes(weights.astype(np.float32).view(np.uint32).astype(np.uint64))
        return {
            "score": np.where(np.isfinite(means["return"]), means["return"], np.nan),
            "episodes": self._episodes,
            **({SCORED_EPISODES: counted} if self._has_default_window else {}),
            "episode_length": means["length"],
            "fingerprint": _row_hashes(np.stack([weights_hash, self._hashes["return"]], axis=1)),
            "returns_hash": self._hashes["return"],
            "lengths_hash": self._hashes["length"],
            "weights_hash": weights_hash,
        }

    def _window_sources(self, counts: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Where the new windows' entries lie among: a zero, the old windows, the new episodes."""
        old, ages = self._windows["return"], np.arange(max(self._held.max(), 1))[::-1]
        old_ends = old.shape[1] * np.arange(1, len(old) + 1) + counts
        ends = np.where(ages < counts[:, None], (old.size + bounds[1:])[:, None], old_ends[:, None])
        return (ends - ages) * (ages < self._held[:, None])

    def give_back(self, row: int, board: Scoreboard) -> None:
        board.episodes, held = int(self._episodes[row]), int(self._held[row])
        if self._has_default_window:
            board.ends = self._ends[row, self._ends.shape[1] - held :].tolist()
        for name, window in self._windows.items():
            setattr(board, f"{name}s", window[row, window.shape[1] - held :].tolist())
            setattr(board, f"{name}s_hash", f"{int(self._hashes[name][row]):016x}")
