"""A self-play sweep's tournament as its folder holds it: the matches, and the ratings they give."""

from dataclasses import dataclass, field
from typing import NamedTuple

from packtune.store.files.checksums import Damaged, build, sealed_json, unsealed_json
from packtune.store.files.layout import TOURNAMENT
from packtune.store.folder import Folder

RANDOM = "random"
"""The player that takes random legal moves. Its rating is 0."""


def player_name(run_id: str, fingerprint: str | None) -> str:
    """Names a run's policy. A run that trains further becomes another player."""
    return f"{run_id}:{fingerprint}"


def run_of(player: str) -> str:
    return player.partition(":")[0]


def fingerprint_of(player: str) -> str:
    return player.partition(":")[2]


class Pairing(NamedTuple):
    """Two players that meet. `game` is a hash of the env and the rules under which they do."""

    game: str
    first: str
    second: str


class Match(NamedTuple):
    """The games of a `Pairing`, counted for its first player."""

    game: str
    first: str
    second: str
    wins: int
    draws: int
    losses: int

    @property
    def pairing(self) -> Pairing:
        return Pairing(self.game, self.first, self.second)

    @property
    def players(self) -> tuple[str, str]:
        return self.first, self.second

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses


@dataclass
class Tournament:
    """The content of tournament.json.

    `entrants` are the players of the search's seeds, once all their matches have been played.
    `ratings` has theirs and those of held-out runs, and `matches` are those behind the ratings.
    `uncounted` matches have been played for ratings that are still to come. `at_budget` has the
    ratings by run id from before any `packtune extend`, under the stop with the hash `budget`.
    `failure` says why the latest launch could not finish it.
    """

    at_budget: dict[str, float] = field(default_factory=dict)
    budget: str | None = None
    entrants: list[str] = field(default_factory=list)
    ratings: dict[str, float] = field(default_factory=dict)
    matches: list[Match] = field(default_factory=list)
    uncounted: list[Match] = field(default_factory=list)
    failure: str | None = None

    def write(self, folder: Folder) -> None:
        folder.storage.write(TOURNAMENT, sealed_json({"sweep_id": folder.sweep_id} | vars(self)))


def read_tournament(folder: Folder) -> Tournament:
    """The folder's tournament, which is empty if none has begun. Raises Damaged."""
    if (content := folder.storage.read(TOURNAMENT)) is None:
        return Tournament()
    data, is_sealed = unsealed_json(TOURNAMENT, content)
    if not is_sealed:
        raise Damaged(TOURNAMENT, "it has no checksum")
    if data.pop("sweep_id", None) != folder.sweep_id:
        raise Damaged(TOURNAMENT, "it is another sweep's")
    found = build(Tournament, TOURNAMENT, data, is_verified=False)
    found.matches = list(map(Match._make, found.matches))
    found.uncounted = list(map(Match._make, found.uncounted))
    return found
