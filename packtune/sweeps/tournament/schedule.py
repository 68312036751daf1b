"""Decides who meets whom in one game, and rates the players once they have met.

Each run of the search meets random play and at most `OPPONENTS` others. The best then meet each
other. A held-out run meets a fixed panel of the search's runs, whose ratings it does not change:
those chose the finalists, and a resumed sweep must choose the same.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from packtune.analysis.ratings import fit_ratings
from packtune.search_spaces.configs import digest
from packtune.store.tournament import RANDOM, Match, Pairing, run_of

OPPONENTS = 12
FINAL_PLAYERS = 10


class League(NamedTuple):
    """The players of one game, from the search's seeds and from held-out ones."""

    game: str
    entrants: Sequence[str]
    held_out: Sequence[str] = ()


class Standings(NamedTuple):
    """The ratings that a league has so far, the matches behind them, and what to play next."""

    ratings: dict[str, float]
    matches: list[Match]
    due: list[Pairing]


def first_round(game: str, players: Sequence[str]) -> set[Pairing]:
    """All pairs if the players are few, and else the neighbours in several shuffled rings.

    A ring connects all of them. A player's place in it follows from its run's id alone, so most
    pairs stay the same when runs are added or train further.
    """
    pairs: Iterable[tuple[str, str]] = itertools.combinations(players, 2)
    if len(players) > OPPONENTS + 1:
        rings = (_shuffled(players, ring) for ring in range(OPPONENTS // 2))
        pairs = (pair for ring in rings for pair in itertools.pairwise([*ring, ring[0]]))
    return _pairings(game, pairs) | {Pairing(game, each, RANDOM) for each in players}


def _shuffled(players: Iterable[str], seed: int) -> list[str]:
    return sorted(players, key=lambda player: digest([seed, run_of(player)]))


def _pairings(game: str, pairs: Iterable[tuple[str, str]]) -> set[Pairing]:
    return {Pairing(game, *sorted(pair)) for pair in pairs}


def _best_first(ratings: Mapping[str, float]) -> list[str]:
    return sorted(ratings, key=lambda player: (-ratings[player], player))


def _panel(ratings: Mapping[str, float]) -> list[str]:
    """The opponents of every held-out run: half are the best, and half are spread over the rest."""
    ranked, half = _best_first(ratings), OPPONENTS // 2
    rest = ranked[half:]
    spread = {rest[len(rest) * place // half] for place in range(half if rest else 0)}
    return [*ranked[:half], *sorted(spread), RANDOM]


def standings(league: League, played: Mapping[Pairing, Match]) -> Standings:
    """Rate a league from the matches that have been played, and say which it still needs.

    The entrants get their ratings together, and then each held-out player by itself.
    """
    game, origin = league.game, {RANDOM: 0.0}
    wanted = first_round(game, league.entrants)
    if wanted <= played.keys():
        leaders = _best_first(fit_ratings(map(played.__getitem__, wanted), origin))
        wanted |= _pairings(game, itertools.combinations(leaders[:FINAL_PLAYERS], 2))
    if due := wanted - played.keys():
        return Standings({}, [], sorted(due))
    matches = [played[each] for each in sorted(wanted)]
    ratings = fit_ratings(matches, origin)
    panel = {each: (ratings | origin)[each] for each in _panel(ratings)}
    for player in sorted(league.held_out):
        own = [Pairing(game, player, opponent) for opponent in panel]
        if lacking := set(own) - played.keys():
            due |= lacking
        else:
            matches += (played[each] for each in own)
            ratings |= fit_ratings(matches[-len(own) :], panel)
    return Standings(ratings, matches, sorted(due))
