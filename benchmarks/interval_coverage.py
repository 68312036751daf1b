"""How often each claim of a report holds, in simulated sweeps whose truth is known.

Scores are normal, or drawn from the real runs in seed_scores.json. A config's true value is the
interquartile mean of all that it is drawn from.

Usage: interval_coverage.py [TRIALS]
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import ndtri

from packtune.analysis.statistics import iqm
from packtune.analysis.uncertainty import Estimates, difference

NORMAL = ndtri((np.arange(2000) + 0.5) / 2000)


def populations() -> dict[str, np.ndarray]:
    """Each has a row for each of 8 configs, with all the scores that a seed of it may get."""
    real = json.loads(Path(__file__).with_name("seed_scores.json").read_text())
    levels, spreads = np.linspace(0, 3, 8)[:, None], np.array([1] * 7 + [8])[:, None]
    made_up = {"normal": levels + NORMAL, "the best far noisier": levels + spreads * NORMAL}
    return made_up | {name: np.array(rows) for name, rows in real.items()}


@dataclass
class Simulation:
    """Each method plays one sweep on a population, and says how far its claim held."""

    population: np.ndarray
    random: np.random.Generator

    def _sweep(self, configs: np.ndarray, seeds: int) -> tuple[Estimates, np.ndarray]:
        scores = [[self.random.choice(each, seeds)] for each in configs]
        return Estimates.of(scores), iqm(configs)

    def _copies(self, count: int) -> np.ndarray:
        return np.tile(self.random.choice(self.population), (count, 1))

    def each_interval(self, seeds: int, alone: bool = False) -> float:
        found, truth = self._sweep(self._copies(1) if alone else self.population, seeds)
        return float(_holds(found.intervals(), truth).mean())

    def noisiest_interval(self, seeds: int) -> float:
        """That config has least to learn about its noise from the others."""
        found, truth = self._sweep(self.population, seeds)
        return float(_holds(found.intervals(), truth)[self.population.std(axis=1).argmax()])

    def winners_interval(self, equals: int | None, seeds: int = 3) -> float:
        """Of that many equal configs, or of the population's own."""
        found, truth = self._sweep(self._copies(equals) if equals else self.population, seeds)
        return float(
            _holds(found.intervals(found.contenders().sum()), truth)[found.values.argmax()]
        )

    def contenders_hold_the_best(self, equals: int | None, seeds: int = 3) -> float:
        """Equal configs are the hardest case: any of them is the best by a hair."""
        found, truth = self._sweep(self._copies(equals) if equals else self.population, seeds)
        return float(found.contenders()[truth == truth.max()].mean())

    def clear_win(self, lead: float, seeds: int = 5, wildness: float = 1) -> float:
        """The first of 8 configs leads by this many standard deviations. The last is `wildness`
        times as noisy as the others, and the further behind."""
        configs = self._copies(8)
        level, deviation = configs[0].mean(), configs[0].std()
        configs[-1] = level + wildness * (configs[-1] - level) - 10 * (wildness - 1) * deviation
        configs[0] += lead * deviation
        contenders = self._sweep(configs, seeds)[0].contenders()
        return float(contenders.sum() == 1 and (contenders[0] or not lead))

    def equal_methods(self, configs: tuple[int, int], seeds: int = 3, widen: bool = True) -> float:
        """Whether 0 lies within the interval of the difference between the winners of two searches
        of that many configs, all of which are equal."""
        scores = self._copies(1)
        searches = [self._sweep(np.tile(scores, (count, 1)), seeds)[0] for count in configs]
        first, second = (each[each.values.argmax(keepdims=True)] for each in searches)
        ours, theirs = (int(each.contenders().sum()) if widen else 1 for each in searches)
        found = difference(first, second, (ours, theirs))
        return float(found.low - 1e-9 <= 0 <= found.high + 1e-9)

    def advice_settles_it(self) -> float:
        """Whether the seeds that an unclear sweep of 3 asks for give a clear win, or NaN if it asks
        for none. The first of 4 configs leads by 1.5 standard deviations."""
        configs = self._copies(4)
        configs[0] += 1.5 * configs[0].std()
        first = [self.random.choice(each, 3) for each in configs]
        found = Estimates.of([[each] for each in first])
        if found.contenders().sum() == 1 or not (seeds := found.seeds_to_settle()):
            return np.nan
        more = (self.random.choice(each, seeds - 3) for each in configs)
        found = Estimates.of([[np.append(*pair)] for pair in zip(first, more, strict=True)])
        return float(found.contenders().sum() == 1)


def _holds(intervals: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return (intervals[:, 0] - 1e-9 <= truth) & (truth <= intervals[:, 1] + 1e-9)


Claim = Callable[[Simulation], float]
CLAIMS: dict[str, tuple[Claim, float | None]] = {
    **{
        f"a config's interval has its true value, {n} seeds": (
            lambda each, n=n: each.each_interval(n),
            0.93,
        )
        for n in (3, 4, 5, 10)
    },
    "the same with 3 seeds, for the noisiest config": (lambda s: s.noisiest_interval(3), 0.93),
    "the same with 3 seeds, in a sweep of one config": (lambda s: s.each_interval(3, True), 0.93),
    "the winner's interval, best of the 8 configs": (lambda s: s.winners_interval(None), 0.9),
    "the same, best of 8 equal configs": (lambda s: s.winners_interval(8), 0.9),
    "the same, best of 24 equal configs": (lambda s: s.winners_interval(24), 0.9),
    "those that may be as good include the true best": (
        lambda s: s.contenders_hold_the_best(None),
        0.93,
    ),
    "the same, of 2 equal configs": (lambda s: s.contenders_hold_the_best(2), 0.93),
    "the same, of 24 equal configs": (lambda s: s.contenders_hold_the_best(24), 0.93),
    "no clear win among 8 equal configs, 5 seeds": (lambda s: 1 - s.clear_win(0), 0.95),
    "a clear win for a lead of 4 deviations over 7 others, 5 seeds": (
        lambda s: s.clear_win(4),
        0.85,
    ),
    "the same for 8 deviations, beside a poor config with 100 times the noise": (
        lambda s: s.clear_win(8, wildness=100),
        None,
    ),
    "the seeds that it asks for settle a lead of 1.5 deviations": (
        Simulation.advice_settles_it,
        None,
    ),
    "two equal methods are not told apart, with one config each": (
        lambda s: s.equal_methods((1, 1)),
        0.95,
    ),
    "the same, with searches of 50 configs and of 2": (lambda s: s.equal_methods((50, 2)), 0.95),
    "the same, of 50 and of 1, with 10 seeds": (lambda s: s.equal_methods((50, 1), 10), 0.95),
    "the same without widening for the choice": (
        lambda s: s.equal_methods((50, 1), 10, widen=False),
        None,
    ),
}
"""By title, each claim and the share of sweeps in which it must hold."""


def share(claim: Claim, population: np.ndarray, trials: int) -> float:
    simulation = Simulation(population, np.random.default_rng(0))
    return float(np.nanmean([claim(simulation) for _ in range(trials)]))


def main() -> None:
    from timing import print_table

    trials, found = int(sys.argv[1]) if sys.argv[1:] else 2000, populations()
    print_table(
        ["claim", "goal", *found],
        [
            [
                title,
                f"{goal:.0%}" if goal else "",
                *(f"{share(claim, each, trials):.1%}" for each in found.values()),
            ]
            for title, (claim, goal) in CLAIMS.items()
        ],
    )


if __name__ == "__main__":
    main()
