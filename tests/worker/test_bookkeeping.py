"""A run's record is the same in a stack and alone, and on a GPU but for the hashes."""

import copy
import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.engines.table import IterationTable
from packtune.engines.trainer import RunFailure
from packtune.search_spaces.schema.sections import Stop
from packtune.store.runs.fingerprints import HASHES, Sha256, SplitMix
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scoreboard import SavedScores, Scoreboard
from packtune.store.runs.scores import EPISODE
from packtune.sweeps.preparation.preparing import prepare
from packtune.worker.bookkeeping import ActiveRun, Bookkeeper
from packtune.worker.jobs import Job
from tests.envs.test_metrics import TOLLS
from tests.helpers import tiny

RUNS = prepare(tiny(seeds=4, env=TOLLS, metrics=["won", "cost"])).runs
LAST = {"won": 1, "cost": 2.5}
STOPS = st.builds(
    Stop,
    steps=st.sampled_from([None, 25]),
    iterations=st.sampled_from([4, 9, 30]),
    seconds=st.sampled_from([None, 3.0]),
    reward=st.sampled_from([None, 1.0]),
)


def made_up_table(random, rows):
    """Of six rows. Returns are quarters, so their sums are exact in any order."""
    bounds = np.cumsum([0, *random.choice([0, 0, 1, 2, 7], 6)])
    episodes = np.empty(bounds[-1], EPISODE)
    episodes["return"] = random.integers(-8, 12, bounds[-1]) / 4
    episodes["length"] = random.integers(1, 12, bounds[-1])

    def sometimes(value, rate):
        return {row: value for row in range(6) if random.random() < rate}

    def floats(*shape):
        return np.where(random.random(shape) < 0.01, np.nan, 0.5).astype(np.float32)

    occasional = sometimes({"evaluation_score": 2.0}, 0.2) | sometimes({"aux_loss": np.inf}, 0.02)
    return IterationTable(
        *(dict(rows), random.integers(3, 6, 6), episodes, bounds),
        *({"vf_loss": floats(6), "kl": np.arange(6.0)}, floats(6, 4), occasional),
        *(sometimes(["a frame"], 0.2), sometimes(RunFailure("failed", "the env raised"), 0.02)),
        {name: random.choice([0, 1, 1, last, np.nan], bounds[-1]) for name, last in LAST.items()},
    )


def without_hashes(active):
    history = {name: each for name, each in active.record.history.items() if name not in HASHES}
    record = vars(active.record) | {"history": history, "fingerprint": None}
    return record, repr(vars(active.scores) | dict.fromkeys(HASHES))


@given(
    st.integers(0, 10_000),
    st.lists(STOPS, min_size=4, max_size=4),
    st.sampled_from([None, 12]),
    st.sampled_from([None, None, 1, 3, 100]),
)
def test_both_end_the_same_runs_with_the_same_records(seed, stops, pause_at, window):
    stops = [stop.model_copy(update={"window": window}) for stop in stops]
    random, rows = np.random.default_rng(seed), {r.key: n + 1 for n, r in enumerate(RUNS)}
    ours = {
        run.key: ActiveRun(Job(run, stop, pause_at), RunRecord.of(run), SavedScores(stop.window))
        for run, stop in zip(RUNS, stops, strict=True)
    }
    theirs, videos = copy.deepcopy(ours), ([], [])
    savers = [SimpleNamespace(video=lambda r, _, to=each: to.append(r.key)) for each in videos]
    in_arrays = Bookkeeper(ours, savers[0], 0.5, on_gpu=True)
    by_run = Bookkeeper(theirs, savers[1], 0.5)
    while rows:
        table, seconds = made_up_table(random, rows), 0.1875 * len(rows)
        ended = by_run.add(dict(table), seconds)
        by_run.catch_up()
        assert in_arrays.add(table, seconds) == ended
        rows = {key: row for key, row in rows.items() if key not in ended}
        current = [key for key, failure in ended.items() if not failure]
        for key in ended:
            assert without_hashes(ours[key])[0] == without_hashes(theirs[key])[0]
        if random.random() < 0.3:
            in_arrays.catch_up()
            current += rows
            if random.random() < 0.5:  # As after a checkpoint.
                in_arrays = Bookkeeper(ours, savers[0], 0.5, on_gpu=True)
        assert all(without_hashes(ours[key]) == without_hashes(theirs[key]) for key in current)
    assert videos[0] == videos[1]


def hashes(*iterations, weights=(1, 2), hashing=SplitMix):
    board = Scoreboard([SavedScores(1)], hashing())
    for episodes in iterations:
        bounds = np.array([0, len(episodes)])
        columns = board.add(
            np.array(episodes, EPISODE), bounds, np.array([weights]), np.ones(1, int)
        )
    return {name: columns[name].item() for name in HASHES}


@pytest.mark.parametrize(
    ("other", "changed"),
    [
        (hashes([(1 + 2e-16, 5)], [(2, 5)]), {"returns_hash", "fingerprint"}),
        (hashes([(2, 5)], [(1, 5)]), {"returns_hash", "fingerprint"}),
        (hashes([(1, 5)], [(2, 5), (0, 0)]), {"returns_hash", "lengths_hash", "fingerprint"}),
        (hashes([(1, 6)], [(2, 5)]), {"lengths_hash"}),
        (hashes([(1, 5)], [(2, 5)], weights=(2, 1)), {"weights_hash", "fingerprint"}),
    ],
)
def test_a_hash_shows_any_change_in_what_it_covers(other, changed):
    original = hashes([(1, 5)], [(2, 5)])
    assert {name for name in HASHES if other[name] != original[name]} == changed


def test_a_cpus_hashes_are_those_of_stored_sweeps():
    def sha(*parts):
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16].encode()

    returns = sha(sha(np.float64(1).tobytes()), np.float64(2).tobytes())
    lengths = sha(sha(np.int64(5).tobytes()), np.int64(6).tobytes())
    weights = sha(np.float32([1, 2]).tobytes())
    expected = (int(each, 16) for each in (sha(weights, returns), returns, lengths, weights))
    assert list(hashes([(1, 5)], [(2, 6)], hashing=Sha256).values()) == list(expected)
