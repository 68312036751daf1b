import errno
import io
import json
import shutil
from unittest import mock

import pytest

import analysis
from packtune.errors import BadInput
from packtune.store.files.storage import Storage
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scores import has_stopped
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import scripted, tiny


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
    assert storage.read("record.json") == b'{"steps": 1000}'
    assert not cut_short


def test_a_file_that_is_replaced_on_nfs_while_it_is_read_is_read_again(tmp_path):
    storage = Storage(tmp_path)
    storage._fs = mock.Mock()
    storage._fs.open_input_file.side_effect = [OSError(errno.ESTALE, ""), io.BytesIO(b"lease")]
    assert storage.read("driver.lock.holder") == b"lease"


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


@pytest.mark.parametrize(
    ("stop", "progress", "stopped"),
    [
        ({"seconds": 5}, {"seconds": 4.9}, False),
        ({"seconds": 5}, {"seconds": 5}, True),
        ({"steps": 99, "reward": 7, "window": 10}, {"score": 7, "episodes": 9}, False),
        ({"steps": 99, "reward": 7, "window": 10}, {"score": 7, "episodes": 10}, True),
        ({"steps": 99, "reward": 7, "window": 10}, {"score": 6.9, "episodes": 10}, False),
    ],
)
def test_a_run_stops_at_its_time_limit_or_at_its_reward_over_a_full_window(stop, progress, stopped):
    prepared = prepare(tiny(stop=stop))
    assert has_stopped(prepared.spec.stop, RunRecord.of(prepared.runs[0], **progress)) == stopped
