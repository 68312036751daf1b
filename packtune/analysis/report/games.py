"""What a report says of a self-play sweep's tournament: who beats whom, and how to read it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from packtune.analysis.display import Grid, grid, plural
from packtune.analysis.objectives.rating import varied_games
from packtune.analysis.ratings import expected_result
from packtune.analysis.report.labels import short_labels
from packtune.analysis.results.loading import Results
from packtune.store.tournament import RANDOM

_IN_A_TABLE = 6


class Crosstable(NamedTuple):
    """The results of some configs against each other, and in a last column against random play.

    `rows` are theirs in `configs`. Where `games` is 0, the result is the one that their ratings
    expect. It is NaN for a config against itself, and between configs of different games.
    """

    rows: pd.Index
    results: np.ndarray
    games: np.ndarray

    def cell(self, row: int, column: int) -> str:
        if np.isnan(result := self.results[row, column]):
            return "-"
        text = f"{round(result, 2) + 0.0:+.2f}".replace("+0.00", "0.00")
        return text if self.games[row, column] else f"({text})"


def crosstable(results: Results, most: int) -> Crosstable:
    """The `Crosstable` of the best configs that have a rating."""
    configs = results.configs
    configs = configs[configs["rating"].notna()][:most]
    ids, matches = pd.Index([*configs["config_id"], RANDOM]), results.matches
    own, other = (ids.get_indexer(matches[name]) for name in ("config_id", "opponent_config_id"))
    is_shown, (leads, games) = (own >= 0) & (other >= 0), np.zeros((2, len(ids), len(ids)))
    for total, values in ((leads, matches["wins"] - matches["losses"]), (games, matches["games"])):
        np.add.at(total, (own[is_shown], other[is_shown]), values.to_numpy(float)[is_shown])
    leads, games, ratings = leads - leads.T, games + games.T, np.append(configs["rating"], 0)
    expected = expected_result(ratings[:, None] - ratings)
    if varied_games(results.spec):
        expected[:] = np.nan
    found = np.where(games > 0, leads / games.clip(min=1), expected)
    np.fill_diagonal(found, np.nan)
    return Crosstable(configs.index, found[:-1], games[:-1].astype(int))


def games_table(results: Results) -> Iterator[tuple[str, Grid]]:
    if not results.spec.is_rated:
        return
    table = crosstable(results, _IN_A_TABLE)
    ranks = [str(row + 1) for row in table.rows]
    columns = {"rank": ranks}
    columns["settings"] = short_labels(results.spec, results.configs.loc[table.rows])
    for column, title in enumerate([*ranks, RANDOM]):
        columns[f"against {title}"] = [table.cell(row, column) for row in range(len(ranks))]
    guesses = (table.games == 0) & np.isfinite(table.results)
    note = "; in brackets, as the ratings expect of two that did not meet" if guesses.any() else ""
    yield f"Who beats whom: the mean result, from -1 to 1{note}", grid(columns)


def game_remarks(results: Results) -> Iterator[str]:
    spec = results.spec
    if not spec.self_play:
        return
    score = f"score, a run's mean result against the fixed opponent ({spec.self_play.opponent})"
    if not spec.is_rated:
        if fault := results.tournament_fault:
            yield f"There are no ratings, since {fault}."
        if spec.ranks_by_tournament:
            yield f"Until a tournament has rated the finished runs, configs rank by {score}."
        return
    games = plural(int(results.matches["games"].sum()), "game")
    yield (
        f"rating is on the Elo scale, from a tournament of {games} between the runs' greedy "
        "policies. Random play has 0, and a lead of 100 is a mean result of 0.28."
    )
    if not spec.ranks_by_tournament:
        yield f"The ranking follows {spec.objective}, and not the tournament."
    elif spec.searched and spec.search.method not in ("grid", "random"):
        yield f"The search itself went by {score}."
    if names := varied_games(spec):
        yield f"Only runs with the same {' and '.join(names)} have met, so only theirs compare."
