"""Estimates how long a tournament takes, for the plan, its trials and a search's time budget."""

import math

from packtune.resources.run_time import TimeModel
from packtune.search_spaces.configs import Config
from packtune.search_spaces.schema.sections import FinalEvaluation
from packtune.sweeps.tournament.schedule import FINAL_PLAYERS, OPPONENTS
from packtune.worker.games import pairs_of_games


def seconds_of_a_match(config: Config) -> float:
    """On one core, as if it were an evaluation of as many episodes. This times the env, once."""
    model = TimeModel.measured(config)
    games = FinalEvaluation(episodes=2 * pairs_of_games(model.timing.episode_steps))
    return sum(each.of_stack(1) for each in model.final_evaluation(games))


def expected_matches(entrants: float, held_out: float, envs: int = 1) -> float:
    """How many matches so many runs play, of the search's seeds and of held-out ones."""
    on_each = entrants / envs
    all_pairs = on_each * max(on_each - 1, 0) / 2
    among = min(all_pairs, on_each * OPPONENTS / 2 + math.comb(FINAL_PLAYERS, 2) / 2)
    return envs * among + entrants + held_out * (min(on_each, OPPONENTS) + 1)
