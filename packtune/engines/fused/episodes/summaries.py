"""Counts an iteration's episodes on the training device, and copies only the results back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.transfers import Download, to_host
from packtune.engines.fused.reductions import Reductions
from packtune.engines.fused.sampling.steps import Outcomes
from packtune.engines.fused.state import Arrays, Tensors
from packtune.store.runs.scores import EPISODE

# The entries of the state for each env's unfinished episode.
_RETURNS, _LENGTHS = "episode_returns", "episode_lengths"
# The episodes for each run that are copied back before anything is known of their number.
_FIRST_GUESS = 256


class Summary(NamedTuple):
    """An iteration's results, as in `IterationTable`. `statistics` is [runs, columns]."""

    statistics: np.ndarray
    weights: np.ndarray
    steps: np.ndarray
    has_finite_rewards: np.ndarray
    episodes: np.ndarray
    bounds: np.ndarray


class Summariser:
    """Turns each iteration's rewards and ends into finished episodes, without waiting for a GPU.

    Asking how many have ended would wait, so it copies back twice as many as last time. Only if
    that was too few does it fetch again.
    """

    def __init__(self, reductions: Reductions) -> None:
        self._reductions, self._room = reductions, 0

    def initial_state(self, envs: int) -> Arrays:
        return {_RETURNS: np.zeros(envs), _LENGTHS: np.zeros(envs, np.int64)}

    def begin(
        self, state: Tensors, played: Outcomes, statistics: Tensor, weights: Tensor
    ) -> Callable[[], Summary]:
        """Start the count and the copy, after the update. The result waits for them when called."""
        done = played.done
        returns = self._running_totals(state[_RETURNS], played.scores, done)
        lengths = self._running_totals(state[_LENGTHS], played.real, done)
        ends_so_far = done.flatten().cumsum(0)

        def first_episodes(count: int) -> tuple[Tensor, Tensor]:
            """Their returns and lengths, by run, time and env. Picking by a mask would wait."""
            numbers = torch.arange(1, count + 1, device=done.device)
            ends = torch.searchsorted(ends_so_far, numbers).clamp_(max=done.numel() - 1)
            return returns.take(ends), lengths.take(ends)

        both = played.rewards if played.scores is played.rewards else played.rewards + played.scores
        download = Download(
            statistics,
            weights,
            played.real.sum(dim=(1, 2)),
            both.isfinite().flatten(1).all(dim=1),
            ends_so_far.view(len(done), -1)[:, -1].contiguous(),
            *first_episodes(min(self._room or _FIRST_GUESS * len(done), done.numel())),
        )

        def finish() -> Summary:
            table, flat, steps, is_finite, ends, *found = download.wait()
            if (total := int(ends[-1])) > len(found[0]):
                found = to_host(*first_episodes(total))
            self._room, ended = 2 * total + len(ends), np.empty(total, EPISODE)
            ended["return"], ended["length"] = (each[:total] for each in found)
            # Copied, since the trial keeps it for a while, and pinned memory is scarce.
            return Summary(table.copy(), flat, steps, is_finite, ended, np.concatenate([[0], ends]))

        return finish

    def _running_totals(self, carried: Tensor, amounts: Tensor, done: Tensor) -> Tensor:
        """Each episode's total so far, at each step. Updates what is `carried` to the next."""
        amounts = amounts.to(torch.float64, copy=True)
        amounts[:, 0] += carried
        totals = self._reductions.accumulate(amounts, (~done).roll(1, dims=1).double())
        carried.copy_(totals[:, -1] * ~done[:, -1])
        return totals
