"""Tournaments that are really played: their games, and the sweeps that end in one."""

import json
import shutil
import subprocess
import time
from contextlib import closing
from unittest import mock

import numpy as np
import psutil
import pytest

import packtune
from packtune.envs.kinds.registry import kind_of
from packtune.envs.stepping.hosts import InProcess
from packtune.envs.stepping.stalls import StallWatch
from packtune.store.folder import Folder
from packtune.store.runs.policies import read_exported_policy, read_policy
from packtune.store.tournament import read_tournament
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.search_clock import SearchClock
from packtune.sweeps.tournament.dispatch import MatchDispatcher
from packtune.worker.games import Arena, RandomPlayer
from packtune.worker.jobs import GameRules, TrialFault
from packtune.worker.matches import Matches, PolicyPlayer
from tests.agents.made_up_games import Race, race, rated_sweep
from tests.helpers import MODELS, PACKTUNE, fingerprints, wait_for
from tests.helpers import packtune as command

pytestmark = pytest.mark.slow
SPEC = race({"lr": {"grid": [1e-7, 0.01]}}, seeds=2, stop={"steps": 256})


class Scripted:
    """Takes the action that `choose` gives for each observation, and notes what it sees."""

    def __init__(self, choose):
        self.choose, self.games = choose, []

    def begin(self, envs, seed):
        self.games.append([[] for _ in range(envs)])

    def act(self, agent, envs, seen, masks):
        left = seen[:, :16].argmax(axis=1)
        for env, each in zip(envs, left, strict=True):
            self.games[-1][env].append((agent, each))
        return np.array(list(map(self.choose, left)))[:, None]

    def forget(self, lives):
        pass


def perfect():
    return Scripted(lambda left: max(left % 4, 1) - 1)


def finished(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def match(first, second, spec=None, seed=1, max_steps=1000):
    """A player that is None plays at random."""
    (run,) = prepare(spec or race()).runs
    spaces, facts = list(kind_of(run.env).agent_spaces().values()), run.env.facts
    rules = GameRules(run.params.sides(facts), max_steps)
    with (
        closing(StallWatch(60, ends_process=False)) as watch,
        closing(Arena(InProcess(run.env, watch), facts, spaces, rules)) as arena,
    ):
        finished(arena.prepare())
        players = (each or RandomPlayer(spaces) for each in (first, second))
        return finished(arena.match(*players, seed))


def test_equal_players_come_out_exactly_level_in_varied_games():
    first, second = perfect(), perfect()
    assert match(first, second) == (16, 0, 16)
    # Each pair is one game with the seats swapped, and the pairs differ.
    assert first.games == second.games[::-1]
    assert len({tuple(each) for each in first.games[0]}) > 4
    seats = [moves[0][0] for games in first.games for moves in games]
    assert sorted(seats) == [0] * 16 + [1] * 16


def test_the_better_player_wins_in_either_order_and_the_seed_decides_the_games():
    wins, draws, losses = match(perfect(), Scripted(lambda left: 0))
    assert (wins > 24, draws) == (True, 0)
    assert match(Scripted(lambda left: 0), perfect())[2] > 24
    assert wins + losses == 32
    again, same, other = (perfect() for _ in range(3))
    for player, seed in ((again, 1), (same, 1), (other, 2)):
        match(player, None, seed=seed)
    assert again.games == same.games != other.games


def test_a_game_is_cut_off_and_judged_by_its_returns_so_far():
    player = perfect()
    assert match(player, perfect(), max_steps=3) == (0, 32, 0)
    assert max(len(moves) for games in player.games for moves in games) == 2


def test_each_side_of_a_parallel_game_is_held_equally():
    # Whatever they do, `mortal` earns 20 to the others' mean of 152, `steady` 4 and `late` 300.
    spec = race({"agents": "each"}, env="tests.agent_envs:Lives")
    assert match(None, None, spec) == (18, 0, 18)


def test_a_policy_keeps_a_memory_for_each_agent_of_each_env():
    def count(observation, info, memory):
        return memory["moves"].add_(1).clone()

    policy = mock.Mock(info_defaults={}, act_on_tensors=count)
    policy.carried_memory.return_value = {"moves": np.zeros((1, 1), np.float32)}
    player, seen = PolicyPlayer([policy, policy]), np.zeros((2, 1), np.float32)
    player.begin(2, 0)
    player.act(0, np.array([1]), seen[:1], seen[:1])
    assert player.act(0, np.arange(2), seen, seen).tolist() == [[1], [2]]
    assert player.act(1, np.arange(2), seen, seen).tolist() == [[1], [1]]
    player.forget(np.array([[False, False], [True, False]]))
    assert player.act(0, np.arange(2), seen, seen).tolist() == [[2], [1]]


@pytest.fixture
def played(monkeypatch, without_ray):
    """Lists the matches that trials have reported."""
    matches, report = [], Matches.report

    def noting(self):
        found = report(self)
        matches.extend(found["matches"])
        return found

    monkeypatch.setattr(Matches, "report", noting)
    return matches


def stored(out):
    return read_tournament(Folder(out))


def test_a_sweep_plays_each_match_once_and_only_those_that_a_change_calls_for(played, tmp_path):
    sweep = packtune.run(SPEC, tmp_path / "a")
    assert (len(played), len(sweep.matches), sweep.runs["rating"].count()) == (10, 10, 4)
    assert set(sweep.matches["games"]) == {32}
    assert sweep.configs["rating"].is_monotonic_decreasing
    packtune.run(SPEC, tmp_path / "a")
    assert len(played) == 10

    more = SPEC | {"seeds": 3, "checks": {"reruns": 1}}
    assert packtune.run(more, tmp_path / "a").runs["rating"].count() == 6
    assert len(played) == len(set(played)) == 21
    whole = stored(tmp_path / "a")
    (tmp_path / "a" / "tournament.json").write_text("{")
    sweep = packtune.run(more, tmp_path / "a")
    assert stored(tmp_path / "a") == whole
    assert "its matches are played again" in sweep.internal.manifest.launches[-1]["repairs"][0]


def test_an_interrupted_tournament_goes_on_where_it_stopped(played, tmp_path, monkeypatch):
    reported = MatchDispatcher.reported

    def interrupting(self, *arguments):
        reported(self, *arguments)
        self._launch.interruption.requested = len(played) == 4

    patch = mock.patch.object(MatchDispatcher, "reported", interrupting)
    with patch, pytest.raises(KeyboardInterrupt):
        packtune.run(SPEC, tmp_path / "a")
    assert (len(stored(tmp_path / "a").uncounted), stored(tmp_path / "a").ratings) == (4, {})
    packtune.run(SPEC, tmp_path / "a")
    assert len(played) == 10
    # Here each match has a trial of its own.
    monkeypatch.setattr("packtune.sweeps.tournament.dispatch._LEAST_SECONDS", 1e-9)
    packtune.run(SPEC, tmp_path / "b", cpus=10)
    assert stored(tmp_path / "a") == stored(tmp_path / "b")


@pytest.mark.long
def test_the_matches_of_a_lost_trial_are_played_by_another(played, tmp_path):
    reported = MatchDispatcher.reported

    def dying(self, trial_id, report):
        reported(self, trial_id, report)
        if report["matches"] and len(played) == 3:
            self.ended(trial_id, TrialFault("death", "its worker died"))

    with mock.patch.object(MatchDispatcher, "reported", dying):
        sweep = packtune.run(SPEC, tmp_path)
    assert (len(sweep.matches), len(played)) == (10, 10 + 7)


@pytest.mark.long
def test_confirmation_extension_and_export_follow_the_ratings(played, tmp_path):
    out, checks = tmp_path / "sweep", {"confirm_seeds": 1, "finalists": 1}
    sweep = packtune.run(SPEC | {"checks": checks, "recovery": {"checkpoint_disk": "8KiB"}}, out)
    searched = sweep.runs[~sweep.runs["held_out"]].groupby("config_id")["rating"].mean()
    (held_out,) = sweep.runs[sweep.runs["held_out"]].itertuples()
    assert (held_out.config_id, held_out.rating) == (
        searched.idxmax(),
        sweep.best["confirmed_rating"],
    )
    assert len(list(out.glob("policies/*"))) == 5

    packtune.export(out, tmp_path / "best", onnx=False)
    own = sweep.runs[sweep.runs["config_id"] == held_out.config_id]
    key = own["run_id"][own["rating"].idxmax()] + "-0"
    best = read_policy(Folder(out).storage, key, None)
    assert read_exported_policy(tmp_path / "best").fingerprint == best.fingerprint

    before = len(played)
    longer = packtune.extend(out, top=1, steps=512)
    # All but the three matches among the other config's runs and random play.
    assert len(played) - before == before - 3
    assert (longer.best["extended_to"], longer.runs["rating"].count()) == (512, 5)
    at_budget = longer.internal.configs_at_budget
    assert at_budget["rating"].equals(sweep.configs["rating"])
    assert not longer.runs["rating"].equals(sweep.runs["rating"])


@pytest.mark.long
def test_a_tournament_that_fails_names_its_cause_and_no_winner(played, tmp_path):
    spec = SPEC | {"seeds": 1}
    packtune.run(spec, tmp_path)
    shutil.rmtree(tmp_path / "policies")
    assert packtune.run(spec, tmp_path).runs["rating"].count() == 2
    sweep = packtune.run(SPEC, tmp_path)
    assert (sweep.best, sweep.complete) == (None, True)
    assert "has no policy in the folder" in packtune.check(sweep)[0].detail


def test_an_env_that_raises_in_the_tournament_is_named(played, tmp_path, monkeypatch):
    def upset(self):
        monkeypatch.setattr(Race, "step", mock.Mock(side_effect=RuntimeError("it fell over")))
        return prepare_arena(self)

    prepare_arena = Arena.prepare
    monkeypatch.setattr(Arena, "prepare", upset)
    sweep = packtune.run(race(stop={"steps": 128}), tmp_path)
    assert "the tournament failed: the env raised" in packtune.check(sweep)[0].detail


def test_a_time_budget_leaves_room_for_the_tournament(tmp_path):
    spec = SPEC | {"search": {"seconds": 100}}
    rated_sweep(tmp_path, spec, lambda run: 0)
    spec = prepare(spec).spec

    def is_up(seconds):
        clock = SearchClock(spec, Ledger(Folder(tmp_path), spec), [{}], time.monotonic() - 60)
        clock.seconds_of_a_match = seconds
        clock.revise(set())
        return clock.is_up()

    # The four runs have 10 matches. Of the 40 seconds that are left, 5 are for changing trials.
    assert (is_up(3.3), is_up(3.6)) == (False, True)


@pytest.mark.parametrize(
    ("params", "keys"),
    [
        ({"use_lstm": True, "lstm_cell_size": 8, "agents": {"grid": ["shared", "each"]}}, {}),
        (
            {"central_value": True, "normalize_observations": True},
            {"env": "tests.agent_envs:Unlike"},
        ),
        pytest.param(
            {}, {"env": "vmas/simple_tag", "env_config": {"max_steps": 6}}, marks=pytest.mark.long
        ),
        pytest.param({"model": f"{MODELS}:Small"}, {}, marks=pytest.mark.long),
        pytest.param({}, {"env": "classic/rps_v2"}, marks=pytest.mark.long),
    ],
)
def test_any_kind_of_env_and_policy_can_play(played, tmp_path, params, keys):
    seeds = 1 if "agents" in params else 2
    sweep = packtune.run(race(params, seeds=seeds, stop={"steps": 128}, **keys), tmp_path)
    assert (len(sweep.matches), sweep.runs["rating"].count()) == (3, 2)
    assert sweep.matches[["wins", "losses"]].to_numpy().any()
    assert "gave no" not in str(list(sweep.runs["notes"]))


@pytest.mark.long
@pytest.mark.parametrize(
    "search",
    [
        {"method": "auto", "samples": 6},
        {"method": "optuna", "samples": 4, "batch": 4, "halving": {"factor": 2}},
        {"method": "pbt", "population": 4, "interval": 256},
    ],
    ids=lambda search: search["method"],
)
def test_a_search_goes_by_the_score_and_ends_in_a_tournament(played, tmp_path, search):
    spec = race({"lr": {"loguniform": [1e-5, 0.03]}}, search=search, stop={"steps": 1024})
    sweep = packtune.run(spec | {"checks": {"confirm_seeds": 1, "finalists": 2}}, tmp_path)
    assert sweep.runs["rating"].notna().equals(sweep.runs["status"] == "finished")
    assert sweep.best["confirmed_rating"] == sweep.configs["confirmed_rating"].max()
    count = len(played)
    assert packtune.run(sweep.spec, tmp_path).configs.equals(sweep.configs)
    assert len(played) == count


@pytest.mark.very_long
@pytest.mark.own_ray
def test_a_sweep_that_is_killed_twice_ends_as_an_undisturbed_one(tmp_path):
    checks, recovery = {"confirm_seeds": 1, "finalists": 1}, {"checkpoint_seconds": 0.1}
    spec = SPEC | {"seeds": 7, "stop": {"steps": 2048}, "checks": checks, "recovery": recovery}
    # The tournament's games are slowed, so that there is time to kill it.
    spec["final_evaluation"] = {"episodes": 1, "env_config": {"pause": 3e-4}}
    path, out = tmp_path / "race.json", tmp_path / "killed"
    path.write_text(json.dumps(spec))

    def is_playing():
        return (out / "tournament.json").exists() and stored(out).uncounted

    for moment in (lambda: any(out.glob("checkpoints/*.pickle")), is_playing):
        driver = psutil.Popen([*PACKTUNE, "run", path, "--out", out], stderr=subprocess.DEVNULL)
        try:
            wait_for(moment, 900)
            orphans = driver.children(recursive=True)
        finally:
            driver.kill()
        assert not psutil.wait_procs(orphans, timeout=60)[1]
    assert not stored(out).ratings
    assert command("run", path, "--out", out).returncode == 0
    assert command("run", path, "--out", tmp_path / "calm", "--cpus", 1).returncode == 0
    resumed, calm = packtune.load(out), packtune.load(tmp_path / "calm")
    assert "exactly" in set(resumed.runs["resumed"])
    assert fingerprints(resumed) == fingerprints(calm)
    assert stored(out) == stored(tmp_path / "calm")
    assert list(resumed.configs["lr"]) == [0.01, 1e-7]


def test_the_better_player_wins_a_game_in_which_one_seat_always_earns_more():
    spec = race({"agents": "each"}, env="tests.agent_envs:Handicapped")
    assert match(Scripted(lambda _: 1), Scripted(lambda _: 0), spec) == (32, 0, 0)


def test_no_game_is_played_for_a_side_that_never_appears():
    spec = race({"agents": "each"}, env="tests.agent_envs:WithEmptySeats")
    assert match(Scripted(lambda _: 1), Scripted(lambda _: 0), spec) == (32, 0, 0)
