"""One driver at a time: with `flock`, without it, and where a holder wakes up too late."""

import errno
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest

from packtune.errors import BadInput
from packtune.store.files import locking
from packtune.store.files.layout import LOCK_HOLDER
from packtune.store.files.locking import Lease, LeaseLost, has_live_driver, locked
from packtune.store.folder import Folder
from packtune.worker.training import Training
from tests.helpers import tiny, training_for


@pytest.fixture(autouse=True)
def _short_lease(monkeypatch):
    monkeypatch.setattr(locking, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(locking, "LEASE_SECONDS", 1.0)


def refuse_flock(monkeypatch, number=errno.ENOSYS):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(number, "no locks")))


def leave_lease(folder, **holder):
    Lease(str(folder), "dead").write(has_flock=True)
    path = folder / LOCK_HOLDER
    path.write_text(json.dumps(json.loads(path.read_text()) | holder))


@pytest.mark.parametrize("number", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_second_driver_is_told_who_holds_the_folder_until_that_one_leaves(
    tmp_path, monkeypatch, number
):
    if number:
        refuse_flock(monkeypatch, number)
    with locked(Folder(tmp_path)):
        for _ in range(2):
            with pytest.raises(BadInput, match=f"in use by process {os.getpid()}"):
                locked(Folder(tmp_path)).__enter__()
    with locked(Folder(tmp_path)):
        assert has_live_driver(Folder(tmp_path).storage)
    assert not (tmp_path / LOCK_HOLDER).exists()
    assert not has_live_driver(Folder(tmp_path).storage)


@pytest.mark.parametrize(
    ("holder", "waits"), [({}, False), ({"host": "other"}, True), ({"flock": False}, True)]
)
def test_flock_vouches_only_for_a_holder_that_had_it_on_this_machine(tmp_path, holder, waits):
    leave_lease(tmp_path, **holder)
    with mock.patch("time.sleep", wraps=time.sleep) as sleep, locked(Folder(tmp_path)):
        assert any(call.args[0] for call in sleep.call_args_list) == waits


@pytest.mark.parametrize("holder", [{"host": "other"}, {"flock": False}, None])
def test_a_flock_that_a_file_server_still_holds_gives_way_once_its_lease_ends(
    tmp_path, monkeypatch, holder
):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=BlockingIOError))
    if holder:
        leave_lease(tmp_path, **holder)
    with locked(Folder(tmp_path)), pytest.raises(BadInput, match="in use"):
        locked(Folder(tmp_path)).__enter__()
    leave_lease(tmp_path)  # On this machine it is proof of life, as of a driver that is paused.
    with pytest.raises(BadInput, match="in use"):
        locked(Folder(tmp_path)).__enter__()


def test_a_lease_shows_a_live_driver_only_while_it_is_fresh_and_its_process_lives(tmp_path):
    storage, ended = Folder(tmp_path).storage, subprocess.Popen([sys.executable, "-S", "-c", ""])
    ended.wait()
    for holder, is_live in [
        ({}, True),
        ({"pid": ended.pid}, False),
        ({"pid": ended.pid, "host": "other"}, True),
        ({"renewed": time.time() - 60}, False),
    ]:
        leave_lease(tmp_path, **holder)
        assert has_live_driver(storage) == is_live


def test_a_driver_that_was_paused_past_its_lease_writes_nothing_more(tmp_path, monkeypatch):
    refuse_flock(monkeypatch)
    paused, successor = Folder(tmp_path), Folder(tmp_path)
    with mock.patch.object(Lease, "keep"):
        (first := locked(paused)).__enter__()
    paused.storage.write("result", b"first")
    with locked(successor) as lease:
        successor.storage.write("result", b"second")
        for change in (lambda s: s.write("result", b"late"), lambda s: s.delete("result")):
            with pytest.raises(LeaseLost, match=f"process {os.getpid()} .* took it over"):
                change(paused.storage)
        first.__exit__(None, None, None)
        lease.confirm(now=True)
    assert {path.name for path in tmp_path.iterdir()} == {"result", "driver.lock"}
    assert (tmp_path / "result").read_bytes() == b"second"


def test_a_holder_does_not_renew_a_lease_that_is_no_longer_its_own(tmp_path):
    with locked(Folder(tmp_path)) as lease:
        while not lease._lost:
            Lease(str(tmp_path), "successor").write(has_flock=False)
            time.sleep(0.2)
    assert json.loads((tmp_path / LOCK_HOLDER).read_text())["token"] == "successor"


def test_the_trials_of_a_replaced_driver_write_nothing_more(tmp_path):
    trial_spec = training_for(tiny(), tmp_path)._trial_spec
    with locked(Folder(tmp_path)) as lease:
        training = Training(replace(trial_spec, lease=lease.token), "trial")
        training.advance(1e-9)
    with locked(Folder(tmp_path)):
        time.sleep(locking.RENEW_SECONDS)
        before = {path: path.read_bytes() for path in tmp_path.glob("*/*.*") if path.is_file()}
        with pytest.raises(LeaseLost):
            training.close(save=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*.*") if path.is_file()} == before
