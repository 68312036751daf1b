"""Gives a self-play sweep's runs their ratings, and builds the frame of its matches."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from packtune.analysis.ratings import expected_result
from packtune.store.tournament import RANDOM, Tournament, player_name, run_of

_SIDES = ["run_id", "config_id", "seed", "held_out", "rating"]


class Rated(NamedTuple):
    """By run id, the ratings of the runs as they are, and as they were at the spec's budget."""

    latest: dict[str, float]
    at_budget: dict[str, float]


def _finished_players(runs: pd.DataFrame) -> list[str]:
    runs = runs[(runs["rerun"] == 0) & (runs["status"] == "finished")]
    return list(map(player_name, runs["run_id"], runs["fingerprint"]))


def current_ratings(tournament: Tournament, runs: pd.DataFrame) -> Rated | None:
    """The tournament's ratings, if it was between the very policies with which the search ended."""
    searched = runs[(runs["rerun"] == 0) & ~runs["held_out"]]
    entrants = set(_finished_players(searched))
    if not entrants or entrants != set(tournament.entrants) or "running" in set(searched["status"]):
        return None
    rated = tournament.ratings.keys() & _finished_players(runs)
    latest = {run_of(player): tournament.ratings[player] for player in rated}
    return Rated(latest, tournament.at_budget)


def with_ratings(runs: pd.DataFrame, ratings: dict[str, float]) -> pd.DataFrame:
    """Add the column `rating`. A rerun has none, since it does not play."""
    has_played = (runs["rerun"] == 0) & (runs["status"] == "finished")
    return runs.assign(rating=runs["run_id"].map(ratings).astype(float).where(has_played))


def unrated(runs: pd.DataFrame) -> int:
    """How many finished runs have no rating."""
    return len(_finished_players(runs[runs["rating"].isna()]))


def match_frame(tournament: Tournament, runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each match between players that `runs` has a rating for."""
    rated = runs[runs["rating"].notna()]
    players = rated.set_axis(_finished_players(rated))
    known = {*players.index, RANDOM}
    columns = ["game", "first", "second", "wins", "draws", "losses"]
    found = pd.DataFrame(
        [each for each in tournament.matches if known.issuperset(each.players)], columns=columns
    )
    own = players.loc[found["first"], ["env", *_SIDES]].reset_index(drop=True)
    others = players[_SIDES].astype({"seed": "Int64", "held_out": "boolean"})
    others = others.reindex(found["second"]).reset_index(drop=True).fillna({"rating": 0.0})
    others = others.fillna({"run_id": RANDOM, "config_id": RANDOM, "held_out": False})
    counts = found[columns[3:]].astype(int)
    return pd.concat([own, others.add_prefix("opponent_"), counts], axis=1).assign(
        games=(games := counts.sum(axis=1)),
        result=(counts["wins"] - counts["losses"]) / games,
        expected=expected_result(np.asarray(own["rating"] - others["rating"], float)),
    )
