"""Small games, and tournaments whose results are made up."""

import functools
import time

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import packtune
from packtune.analysis.ratings import expected_result
from packtune.search_spaces.configs import digest
from packtune.store.folder import Folder
from packtune.store.tournament import RANDOM, Match, player_name
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.tournament.organiser import Organiser
from packtune.sweeps.tournament.schedule import standings
from tests.agent_envs import Turns
from tests.helpers import scripted_record, tiny, write_manifest

RACE = "tests.agents.made_up_games:Race"


class Race(Turns):
    """Two players take 1 to 3 counters in turn, and whoever takes the last one wins.

    To leave a multiple of 4 is to win. `label` changes nothing. A move takes `pause` seconds.
    """

    def __init__(self, counters=13, label="", pause=0.0):
        self.possible_agents, self.counters, self.pause = ["a", "b"], counters, pause

    def observation_space(self, agent):
        return Dict(observation=Box(0, 1, (16,), np.float32), action_mask=Box(0, 1, (3,), "i1"))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset()
        self.left = self.counters

    def observe(self, agent):
        mask = (np.arange(3) < self.left).astype(np.int8)
        return {"observation": np.eye(16, dtype=np.float32)[self.left], "action_mask": mask}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        if self.pause:
            time.sleep(self.pause)
        assert action < self.left, "an illegal move"
        self.left -= action + 1
        self.agent_selection = other = "b" if agent == "a" else "a"
        self._cumulative_rewards[agent] = 0
        self.rewards = {agent: int(not self.left), other: -int(not self.left)}
        self._accumulate_rewards()
        self.terminations = dict.fromkeys("ab", not self.left)


def take_one(*seen, **more):
    return 0


def race(params=None, **keys):
    return tiny(params, **{"env": RACE, "self_play": True, "loggers": []} | keys)


def drawn_match(pairing, lead, seed=0, games=32, draws=0.5):
    """Games in which `lead` gives the expected result, and up to this share is drawn."""
    result = expected_result(lead)
    drawn = draws * (1 - abs(result))
    chances = [(1 - drawn + result) / 2, drawn, (1 - drawn - result) / 2]
    generator = np.random.default_rng(int(digest([seed, *pairing]), 16))
    return Match(*pairing, *generator.multinomial(games, np.clip(chances, 0, 1)).tolist())


def played_out(league, strengths, seed=0, played=None, **options):
    """A league's final standings. `strengths` are the players' true ratings."""
    played, strengths = {} if played is None else played, strengths | {RANDOM: 0}
    while (found := standings(league, played)).due:
        for each in found.due:
            lead = strengths[each.first] - strengths[each.second]
            played[each] = drawn_match(each, lead, seed, **options)
    return found


def rated_sweep(out, spec, strength, curve=None, held_out=(), complete=True):
    """A folder whose runs have these true ratings. Their scores say the opposite by default.

    `curve(run)` gives a run's scores or its status. The configs with the rates `held_out` also have
    held-out runs.
    """
    prepared, folder = prepare(spec), Folder(out)
    write_manifest(out, prepared, complete)
    finalists = [config for config in prepared.configs if config.params.lr in held_out]
    runs = [*prepared.runs, *(r for c in finalists for r in c.runs(prepared.spec.held_out_seeds))]
    strengths = {RANDOM: 0}
    for run in runs:
        record = scripted_record(run, (curve and curve(run)) or [-1, 0.9 - strength(run) / 1000])
        folder.write_record(record)
        strengths[player_name(run.run_id, record.fingerprint)] = strength(run)
    organiser = Organiser(prepared.spec, Ledger(folder, prepared.spec), runs, plays_held_out=True)
    play = functools.partial(drawn_match, games=200)
    while due := [each for wanted in organiser.next_matches() for each in wanted.pairings]:
        organiser.add(play(each, strengths[each.first] - strengths[each.second]) for each in due)
    return packtune.load(out)
