"""What the host learns of an iteration: each run's statistics, episodes and weights."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.transfers import Download, to_host
from packtune.engines.fused.draws import split_mix
from packtune.engines.fused.reductions import Reductions
from packtune.engines.fused.sampling.steps import Outcomes
from packtune.engines.fused.state import EPISODE_LENGTHS, EPISODE_RETURNS, Tensors
from packtune.envs.stepping.episodes import EpisodeTally
from packtune.store.runs.scores import EPISODE, as_array

# The episodes for each run that are copied back before anything is known of their number.
_FIRST_GUESS = 256


class Summary(NamedTuple):
    """As in `IterationTable`. `statistics` is [runs, columns]."""

    statistics: np.ndarray
    weights: np.ndarray
    steps: np.ndarray
    has_finite_rewards: np.ndarray
    episodes: np.ndarray
    bounds: np.ndarray


class Summariser:
    """Copies an iteration's steps to the host, and counts its episodes there.

    `begin` follows the update, and brings the state's episodes up to date. `finish` waits for the
    device.
    """

    def begin(self, state: Tensors, played: Outcomes, statistics: Tensor) -> None:
        table, weights, scores, done, real, is_finite = to_host(
            statistics,
            state["weights"],
            played.scores,
            played.done,
            played.real,
            _is_finite(played),
        )
        tally = EpisodeTally(*to_host(state[EPISODE_RETURNS], state[EPISODE_LENGTHS]))
        episodes = tally.add(*(each.swapaxes(0, 1) for each in (scores, done, real)))
        state[EPISODE_RETURNS].copy_(torch.from_numpy(tally.returns))
        state[EPISODE_LENGTHS].copy_(torch.from_numpy(tally.lengths))
        steps = real.sum(axis=(1, 2))
        ended = np.concatenate([as_array(each) for each in episodes])
        bounds = np.cumsum([0, *map(len, episodes)])
        self._summary = Summary(table, weights, steps, is_finite, ended, bounds)

    def finish(self) -> Summary:
        return self._summary


class DeviceSummariser(Summariser):
    """Counts episodes and hashes weights on the device, and copies back only the results."""

    def __init__(self, reductions: Reductions) -> None:
        self._reductions, self._room = reductions, 0

    def begin(self, state: Tensors, played: Outcomes, statistics: Tensor) -> None:
        done = played.done
        self._returns, self._lengths = (
            self._running_totals(state[name], amounts, done)
            for name, amounts in [
                (EPISODE_RETURNS, played.scores),
                (EPISODE_LENGTHS, played.real),
            ]
        )
        self._ends_so_far = done.flatten().cumsum(0)
        self._room = min(self._room or _FIRST_GUESS * len(done), done.numel())
        self._download = Download(
            statistics,
            weights_digest(state["weights"]),
            played.real.sum(dim=(1, 2)),
            _is_finite(played),
            self._ends_so_far.view(len(done), -1)[:, -1].contiguous(),
            *self._first_episodes(self._room),
        )

    def _running_totals(self, carried: Tensor, amounts: Tensor, done: Tensor) -> Tensor:
        """Each episode's total so far, at each step. Updates what is `carried` to the next."""
        amounts = amounts.to(torch.float64, copy=True)
        amounts[:, 0] += carried
        totals = self._reductions.accumulate(amounts, (~done).roll(1, dims=1).double())
        carried.copy_(totals[:, -1] * ~done[:, -1])
        return totals

    def _first_episodes(self, count: int) -> tuple[Tensor, Tensor]:
        """Their returns and lengths, by run, time and env. Picking by a mask would wait."""
        numbers = torch.arange(1, count + 1, device=self._returns.device)
        ends = torch.searchsorted(self._ends_so_far, numbers).clamp_(max=self._returns.numel() - 1)
        return self._returns.take(ends), self._lengths.take(ends)

    def finish(self) -> Summary:
        table, weights, steps, is_finite, ends, returns, lengths = self._download.wait()
        total = int(ends[-1])
        if total > self._room:
            returns, lengths = to_host(*self._first_episodes(total))
        self._room = 2 * total + len(ends)
        ended = np.empty(total, EPISODE)
        ended["return"], ended["length"] = returns[:total], lengths[:total]
        # Copied, since the trial keeps them for a while, and pinned memory is scarce.
        return Summary(table.copy(), weights, steps, is_finite, ended, np.concatenate([[0], ends]))


def _is_finite(played: Outcomes) -> Tensor:
    both = played.rewards if played.scores is played.rewards else played.rewards + played.scores
    return both.isfinite().flatten(1).all(dim=1)


def weights_digest(weights: Tensor) -> Tensor:
    """A 64-bit hash of each run's weights, as four floats. They are NaN unless all are finite.

    It is a sum of integers, so it comes out the same in any order.
    """
    positions = torch.arange(weights.shape[1], device=weights.device)
    multipliers = split_mix(torch.zeros_like(positions), positions) | 1
    digest = (weights.view(torch.int32) * multipliers).sum(dim=1, keepdim=True)
    is_finite = weights.isfinite().all(dim=1, keepdim=True)
    return torch.where(is_finite, digest.view(torch.int16).float(), torch.nan)
