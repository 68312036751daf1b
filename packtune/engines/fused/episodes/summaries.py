"""Counts an iteration's episodes on the training device, and copies only the results back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.transfers import Download, to_host
from packtune.engines.fused.envs.steps import Outcomes
from packtune.engines.fused.reductions import Reductions
from packtune.engines.fused.state import Arrays, Tensors
from packtune.envs.stepping.metrics import METRICS, episode_values, new_totals, wanted_info
from packtune.search_spaces.schema.metrics import Metric
from packtune.store.runs.scores import EPISODE

# The entries of the state for each env's unfinished episode.
_RETURNS, _LENGTHS, _METRIC_TOTALS = "episode_returns", "episode_lengths", "metric_totals"
# The episodes for each run that are copied back before anything is known of their number.
_FIRST_GUESS = 256
# The count of steps of an episode that began before counting did. It stays negative to its end.
_NOT_KNOWN = -(2.0**52)


class Summary(NamedTuple):
    """An iteration's results, as in `IterationTable`. `statistics` is [runs, columns]."""

    statistics: np.ndarray
    weights: np.ndarray
    steps: np.ndarray
    has_finite_rewards: np.ndarray
    episodes: np.ndarray
    bounds: np.ndarray
    metrics: dict[str, np.ndarray]


class Summariser:
    """Turns each iteration's rewards and ends into finished episodes, without waiting for a GPU.

    Asking how many have ended would wait, so it copies back twice as many as last time. Only if
    that was too few does it fetch again.
    """

    def __init__(self, reductions: Reductions, metrics: Sequence[Metric], envs: int) -> None:
        self._reductions, self._metrics, self._envs, self._room = reductions, metrics, envs, 0
        self.written_metrics = [each.written() for each in metrics]
        """The sweep's metrics. A checkpoint holds them, so that a resume can see a change."""

    def initial_state(self) -> Arrays:
        """A run's entries of the state for the totals of new episodes."""
        zeros = {_RETURNS: np.zeros(self._envs), _LENGTHS: np.zeros(self._envs, np.int64)}
        return zeros | self._new_metric_totals(is_known=True)

    def _new_metric_totals(self, is_known: bool) -> Arrays:
        if not self._metrics:
            return {}
        return {_METRIC_TOTALS: new_totals(self._metrics, self._envs, is_known=is_known)}

    def restored(self, arrays: Arrays, written_metrics: list[object]) -> Arrays:
        """A run's saved state. If the metrics have changed, its unfinished episodes give none."""
        if written_metrics == self.written_metrics:
            return dict(arrays)
        kept = {n: each for n, each in arrays.items() if n not in (METRICS, _METRIC_TOTALS)}
        latest = {n: np.stack([x] * self._envs) for n, x in wanted_info(self._metrics).items()}
        return kept | latest | self._new_metric_totals(is_known=False)

    def begin(
        self, state: Tensors, played: Outcomes, statistics: Tensor, weights: Tensor
    ) -> Callable[[], Summary]:
        """Start the count and the copy, after the update. The result waits for them when called."""
        done = played.done
        returns = self._running_totals(state[_RETURNS], played.scores, done)
        lengths = self._running_totals(state[_LENGTHS], played.real, done)
        ends_so_far, of_groups = done.flatten().cumsum(0), self._group_returns(state, played)

        def first_episodes(count: int) -> list[Tensor]:
            """Their returns and lengths, by run, time and env. Picking by a mask would wait."""
            numbers = torch.arange(1, count + 1, device=done.device)
            ends = torch.searchsorted(ends_so_far, numbers).clamp_(max=done.numel() - 1)
            return [each.take(ends) for each in (returns, lengths, *of_groups.values())]

        both = played.rewards if played.scores is played.rewards else played.rewards + played.scores
        download = Download(
            statistics,
            weights,
            played.real.sum(dim=(1, 2)) if played.steps is None else played.steps,
            both.isfinite().flatten(1).all(dim=1),
            ends_so_far.view(len(done), -1)[:, -1].contiguous(),
            *first_episodes(min(self._room or _FIRST_GUESS * len(done), done.numel())),
        )
        of_info = self._metric_values(state, played)

        def finish() -> Summary:
            table, flat, steps, is_finite, ends, *found = download.wait()
            if (total := int(ends[-1])) > len(found[0]):
                found = to_host(*first_episodes(total))
            self._room, ended = 2 * total + len(ends), np.empty(total, EPISODE)
            ended["return"], ended["length"], *more = (each[:total].copy() for each in found)
            named = of_info | dict(zip(of_groups, more, strict=True))
            metrics = {each.name: named[each.name] for each in self._metrics}
            bounds = np.concatenate([[0], ends])
            # Copied, since the trial keeps it for a while, and pinned memory is scarce.
            return Summary(table.copy(), flat, steps, is_finite, ended, bounds, metrics)

        return finish

    def _metric_values(self, state: Tensors, played: Outcomes) -> dict[str, np.ndarray]:
        """Each finished episode's value of each metric from `info`. This waits for the device."""
        if not (columns := [at for at, each in enumerate(self._metrics) if not each.agents]):
            return {}
        kept = state[_METRIC_TOTALS]
        given = kept[:, :, columns], played.metrics[METRICS][..., columns], played.done, played.real
        totals, *steps = to_host(*given)
        found = episode_values([self._metrics[at] for at in columns], totals, *steps)
        kept[:, :, columns] = torch.from_numpy(totals).to(kept.device)
        return found

    def _group_returns(self, state: Tensors, played: Outcomes) -> Tensors:
        """What each group of agents has earned so far at each step, or NaN if it took no part."""
        found, done = {}, played.done & played.real
        for column, metric in enumerate(self._metrics):
            if metric.agents:
                total, count = state[_METRIC_TOTALS][:, :, column].unbind(2)
                count.masked_fill_(total.isnan(), _NOT_KNOWN)
                rewards = played.metrics[METRICS][..., column]
                is_given = rewards.isfinite() & played.real
                totals = self._running_totals(total.nan_to_num_(), rewards.where(is_given, 0), done)
                counts = self._running_totals(count, is_given, done)
                found[metric.name] = totals.where(counts > 0, torch.nan)
        return found

    def _running_totals(self, carried: Tensor, amounts: Tensor, done: Tensor) -> Tensor:
        """Each episode's total so far, at each step. Updates what is `carried` to the next."""
        amounts = amounts.to(torch.float64, copy=True)
        amounts[:, 0] += carried
        totals = self._reductions.accumulate(amounts, (~done).roll(1, dims=1).double())
        carried.copy_(totals[:, -1] * ~done[:, -1])
        return totals
