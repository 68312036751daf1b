import io
import json
import shutil
from unittest import mock

import gymnasium
import numpy as np
import pytest

import analysis
import sweeps
from packtune.analysis.scores import Scoreboard
from packtune.analysis.storage import Storage
from packtune.errors import BadInput
from tests.helpers import ROOT, fingerprints, scripted, tiny, train

FORMAT_1 = ROOT / "tests" / "data" / "format-1"


def test_a_folder_of_format_1_opens_whole():
    sweep = analysis.load(FORMAT_1)
    assert dict(sweep.runs["status"].value_counts()) == {"finished": 4, "skipped": 2}
    assert len(sweep.history) == 4 * 3
    assert sweep.configs["seeds"].tolist() == [2, 0]
    assert [verdict.outcome for verdict in analysis.check(sweep)] == ["pass"] * 3


def test_a_folder_of_format_1_is_extended_from_its_checkpoints(tmp_path):
    out = shutil.copytree(FORMAT_1, tmp_path / "out")
    before = analysis.load(out)
    after = train(before.spec, out, ["minibatch_size=64", "stop.iterations=4"])
    assert fingerprints(after).keys() == fingerprints(before).keys()
    assert after.runs["resumed"].notna().sum() == 2
    assert set(before.history["fingerprint"]) < set(after.history["fingerprint"])


def test_a_ppg_run_of_format_1_goes_on_from_the_middle_of_its_buffer(tmp_path):
    out = shutil.copytree(FORMAT_1.with_name("format-1-ppg"), tmp_path / "out")
    before = analysis.load(out)
    after = train(before.spec, out, ["stop.iterations=4"])
    assert list(after.history["fingerprint"][:3]) == list(before.history["fingerprint"])
    assert list(after.history["aux_loss"].notna()) == [False, True] * 2


def test_a_policy_of_format_1_acts(tmp_path):
    sweeps.export(FORMAT_1, tmp_path)
    env = gymnasium.make("CartPole-v1")
    assert sweeps.load_policy(tmp_path, env)(env.reset(seed=0)[0]) in (0, 1)


def test_frames_have_the_promised_columns_even_when_empty(tmp_path):
    scripted(tmp_path, tiny({"lr": {"grid": [1]}}), lambda run: [1], complete=False)
    shutil.rmtree(tmp_path / "runs")
    sweep = analysis.load(tmp_path)
    runs = "run_id config_id seed rerun status engine score steps fingerprint device simulated node"
    assert {*runs.split(), "gpu_ids", "trial_id", "started", "ended", "error", "lr"} <= {
        *sweep.runs
    }
    assert {"run_id", "rerun", "iteration", "steps", "score", "fingerprint"} <= {*sweep.history}
    assert {"config_id", "score", "ci_low", "ci_high", "seeds", "lr"} <= {*sweep.configs}
    assert "1 not started" in analysis.check(sweep)[0].detail


def test_an_object_that_grows_while_it_is_read_comes_back_whole(tmp_path):
    storage = Storage(tmp_path)
    storage.write("record.json", b'{"steps": 1000}')
    disk, cut_short = storage._fs, [io.BytesIO(b'{"steps": 10')]
    storage.local, storage._fs = False, mock.Mock(wraps=disk)
    storage._fs.open_input_file = lambda p: (
        cut_short.pop() if cut_short else disk.open_input_file(p)
    )
    assert storage.read_json("record.json") == {"steps": 1000}
    assert not cut_short


def test_what_cannot_be_opened_says_why(tmp_path):
    with pytest.raises(BadInput, match="not a sweep folder"):
        analysis.load(tmp_path / "nothing")
    scripted(tmp_path, tiny(), lambda run: [1])
    next((tmp_path / "runs").iterdir()).write_text("{")
    with pytest.raises(BadInput, match=r"runs/.*json is damaged"):
        analysis.load(tmp_path)
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(BadInput, match="upgrade packtune"):
        analysis.load(tmp_path)


def test_a_score_is_the_mean_of_the_last_window():
    board, weights = Scoreboard(window=3), np.zeros(2)
    assert board.add([], weights)["score"] is None
    assert board.add([(10.0, 1), (20.0, 1)], weights)["score"] == 15
    assert board.add([(100.0, 1), (3.0, 1)], weights)["score"] == 41
    assert board.add([], weights)["score"] == 41


def test_a_fingerprint_covers_weights_and_every_return():
    def fingerprint(first, weight):
        board = Scoreboard(window=1)
        board.add([(first, 1)], np.zeros(1))
        return board.add([(5.0, 1)], np.array([weight]))["fingerprint"]

    assert len({fingerprint(1, 0), fingerprint(2, 0), fingerprint(1, 1e-30)}) == 3
