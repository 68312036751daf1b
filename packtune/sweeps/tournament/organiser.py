"""Works out which matches a folder's tournament lacks, and stores the results and the ratings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from packtune.hyperparameters.groups.agents import AgentParams
from packtune.search_spaces.configs import Run, RunEnv, digest
from packtune.search_spaces.schema.sections import FinalEvaluation
from packtune.search_spaces.schema.spec import Spec
from packtune.store.tournament import (
    RANDOM,
    Match,
    Tournament,
    player_name,
    read_tournament,
    run_of,
)
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.tournament.schedule import League, standings
from packtune.worker.jobs import GameRules, MatchesWanted
from packtune.worker.saving import WriteTimer

_WRITE_SECONDS = 2.0


class Organiser:
    """The tournament between the finished ones of some runs, as far as it has been played.

    It is a function of their policies, so a stored match counts for as long as both of its players
    stay the same. Unless it `plays_held_out`, it asks for no match of a held-out run.
    """

    def __init__(
        self, spec: Spec, ledger: Ledger, runs: Iterable[Run], plays_held_out: bool
    ) -> None:
        self._spec, self._ledger, self._plays_held_out = spec, ledger, plays_held_out
        records = ((run, ledger.records.get(run.key)) for run in runs)
        self._runs = {
            player_name(run.run_id, record.fingerprint): run
            for run, record in records
            if record and record.status == "finished"
        }
        self._games: dict[str, tuple[RunEnv, GameRules]] = {}
        self._leagues = list(self._sort_into_leagues())
        self._stored = read_tournament(ledger.folder)
        self._tournament, self._timer = self._stored, WriteTimer(_WRITE_SECONDS)
        present = {*self._runs, RANDOM}
        self._played = {
            each.pairing: each
            for each in (*self._stored.matches, *self._stored.uncounted)
            if each.game in self._games and present.issuperset(each.players)
        }

    def _sort_into_leagues(self) -> Iterator[League]:
        """Runs meet if their envs are the same under `final_evaluation.env_config`.

        A policy can play any agent, so their groups may differ. The largest teams are the sides.
        """
        settings, by_env = self._spec.evaluation or FinalEvaluation(), defaultdict(list)
        for name, run in sorted(self._runs.items()):
            env = run.env.with_settings(settings.env_config)
            wrappers = [each.written() for each in env.wrappers]
            by_env[digest([env.reference, dict(env.settings), wrappers])].append(name)
        for env_id, names in sorted(by_env.items()):
            entrants = [name for name in names if self._runs[name].seed in self._spec.seeds]
            if entrants:
                runs = [self._runs[name] for name in entrants]
                sides = min(map(_sides, runs), key=lambda each: (len(each), each))
                rules = GameRules(sides, settings.max_steps)
                game = digest([env_id, rules])
                self._games[game] = runs[0].env.with_settings(settings.env_config), rules
                yield League(game, entrants, sorted(set(names) - set(entrants)))

    def next_matches(self) -> list[MatchesWanted]:
        """Rate what can be rated, store that, and return the matches that are due in each game."""
        found = {league.game: standings(league, self._played) for league in self._leagues}
        self._tournament = Tournament(self._stored.at_budget, self._stored.budget)
        if all(each.ratings for each in found.values()):
            ratings = {name: r for each in found.values() for name, r in each.ratings.items()}
            self._tournament = Tournament(
                *self._at_budget(ratings),
                sorted(name for league in self._leagues for name in league.entrants),
                ratings,
                [match for each in found.values() for match in each.matches],
            )
        self.store()
        return [
            MatchesWanted(*self._games[game], self._runs, tuple(each.due))
            for game, each in found.items()
            if each.due and (self._plays_held_out or not each.ratings)
        ]

    def _at_budget(self, ratings: Mapping[str, float]) -> tuple[dict[str, float], str]:
        """The ratings at the spec's budget by run id, and a hash of that budget.

        An extension replaces some policies, so from then on the earlier ratings are kept.
        """
        budget, extensions = digest(self._spec.stop.model_dump()), self._ledger.extensions
        own = (name for name in ratings if self._runs[name].config.config_id not in extensions)
        found = {run_of(name): ratings[name] for name in own}
        is_kept = bool(extensions) and self._stored.budget == budget
        return found | (self._stored.at_budget if is_kept else {}), budget

    def add(self, matches: Iterable[Match]) -> None:
        """Take in some results. They are stored every few seconds."""
        self._played |= {each.pairing: each for each in matches}
        if self._timer.due():
            self._timer.begin()
            self.store()
            self._timer.done()

    def unplayed(self, wanted: MatchesWanted) -> MatchesWanted:
        return wanted.only([each for each in wanted.pairings if each not in self._played])

    def store(self, failure: str | None = None) -> None:
        uncounted = sorted(set(self._played.values()).difference(self._tournament.matches))
        tournament = replace(self._tournament, uncounted=uncounted, failure=failure)
        if tournament != self._stored:
            tournament.write(self._ledger.folder)
            self._stored = tournament


def _sides(run: Run) -> list[tuple[int, ...]]:
    assert isinstance(run.params, AgentParams)
    return run.params.sides(run.env.facts)
