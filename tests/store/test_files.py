"""How files are written: flushed, with checksums, and in bytes that grow linearly with a run."""

import json
import os
import pickle
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from packtune.analysis.sweep import load
from packtune.secret_values import Mask
from packtune.store import log
from packtune.store.files import storage
from packtune.store.files.checksums import Damaged, sealed_json, unsealed_json
from packtune.store.files.layout import discard_drafts
from packtune.store.files.pickle_seal import check_pickle, sealed_pickle
from packtune.store.files.storage import Storage
from packtune.store.folder import Folder
from packtune.store.runs.journal import Journal
from packtune.store.runs.policies import StoredPolicy
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import learnt, scripted_record, tiny, train, training_for, write_manifest

POLICY = StoredPolicy("fused", "PPO", {"lr": 0.1}, {"0.bias": np.float32([1, 2])}, "abc")


def flips(content):
    for position in range(len(content)):
        for bit in range(8):
            yield (
                content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :]
            )


def cuts(content):
    return (content[:length] for length in range(len(content)))


def test_no_flipped_bit_or_cut_changes_what_a_json_file_says():
    data = {"score": 12.5, "error": "a b!", "history": {"steps": [1, 20]}}
    content = sealed_json(data, readable=True)
    for changed in (*flips(content), *cuts(content)):
        try:
            found, is_sealed = unsealed_json("name", changed)
        except Damaged:
            continue
        # A flip in the word `checksum` leaves an unknown key, which no stored dataclass takes.
        assert found == data if is_sealed else found.keys() > data.keys()


@given(st.dictionaries(st.text().map("k".__add__), st.text() | st.floats(0, 1), min_size=1))
def test_a_json_file_may_change_its_line_endings(data):
    content = sealed_json(data, readable=True).replace(b"\n", b"\r\n") + b"\r\n"
    assert unsealed_json("name", content) == (data, True)


def test_no_flipped_bit_or_cut_passes_for_a_checkpoint_and_it_stays_a_pickle():
    content = sealed_pickle(pickle.dumps({"weights": [1.0, 2.0]}, protocol=5), "sweep", "run-0")
    assert pickle.loads(content) == {"weights": [1.0, 2.0]}
    check_pickle("name", content, "sweep", "run-0")
    for changed in (*flips(content), *cuts(content)):
        with pytest.raises(Damaged):
            check_pickle("name", changed, "sweep", "run-0")
    for owner in (("other", "run-0"), ("sweep", "run-1")):
        with pytest.raises(Damaged, match="another run"):
            check_pickle("name", content, *owner)


def test_no_flipped_bit_or_cut_changes_a_policy():
    content = POLICY.encoded()
    for changed in (*flips(content), *cuts(content)):
        try:
            found = StoredPolicy.decoded(changed)
        except Damaged:
            continue
        assert (found.params, list(found.weights["0.bias"])) == (POLICY.params, [1, 2])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"x": np.zeros(1)}, "'0.bias' is missing"),
        (POLICY.weights | {"x": np.zeros(1)}, "'x' is unexpected"),
    ],
)
def test_a_policy_names_a_weight_that_went_or_came(weights, message):
    content = POLICY.encoded()
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
    with pytest.raises(Damaged, match=message):
        StoredPolicy.decoded(safetensors.numpy.save(weights, metadata))


def test_every_result_is_flushed_before_it_is_renamed(tmp_path, monkeypatch):
    flushed, renamed, replace = {}, {}, os.replace

    def rename(draft, path):
        facts = os.stat(draft)
        renamed[path.relative_to(tmp_path).parts[0]] = flushed.pop(facts.st_ino, 0) == facts.st_size
        replace(draft, path)

    monkeypatch.setattr(
        os, "fsync", lambda f: flushed.update({os.fstat(f).st_ino: os.fstat(f).st_size})
    )
    monkeypatch.setattr(os, "replace", rename)
    train(tiny({"compile": "eager"}), tmp_path)
    assert all(renamed[name] for name in ("sweep.json", "runs", "checkpoints", "policies"))


def test_only_packtunes_own_drafts_are_deleted(tmp_path):
    ours = ["sweep.json.0123abcd.partial", "runs/0123456789ab-0.json.0123abcd.partial"]
    theirs = ["notes.partial", "notes.20260101.partial", "runs/a.json.0123abcd.partial"]
    for name in (*ours, f"{'a' * 32}.partial", *theirs):
        Storage(tmp_path).write(name, b"text")
    discard_drafts(Storage(tmp_path))
    assert {str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*.partial")} == set(theirs)


@pytest.mark.long
def test_a_run_ten_times_as_long_writes_at_most_twelve_times_the_bytes(tmp_path, monkeypatch):
    """Every iteration writes a record and a checkpoint, as in a run with slow iterations."""
    written, put = Counter(), storage._put

    def count(path, mode, content, flush):
        written[path.relative_to(tmp_path).parts[0]] += len(content)
        put(path, mode, content, flush=False)

    monkeypatch.setattr(storage, "_put", count)
    monkeypatch.setattr("packtune.worker.training.RECORD_SECONDS", 0)
    for iterations in (20, 200):
        stop, recovery = {"iterations": iterations, "window": 5}, {"checkpoint_seconds": 0}
        train(tiny(stop=stop, recovery=recovery), tmp_path / str(iterations))
    assert 8 < written["200"] / written["20"] <= 12
    assert [path.suffix for path in (tmp_path / "200" / "runs").iterdir()] == [".json"]


@pytest.mark.parametrize("lost", ["nothing", "record", "journal"])
def test_a_killed_run_shows_its_history_and_goes_on_to_the_same_bits(tmp_path, lost):
    spec = tiny(stop={"iterations": 6}, recovery={"checkpoint_seconds": 0})
    whole, out = train(spec, tmp_path / "whole"), tmp_path / "killed"
    training = training_for(spec, out)
    for _ in range(3):
        training.advance(1e-9)
    training.close(save=False)
    assert learnt(load(out)).equals(learnt(whole)[:3])
    if lost != "nothing":
        next(out.glob({"record": "runs/*.json", "journal": "runs/*/*.jsonl"}[lost])).unlink()
    resumed = train(spec, out)
    assert learnt(resumed).equals(learnt(whole))
    assert resumed.runs["resumed"].isna().item() == (lost == "journal")
    assert ("history that leads up to it is lost" in str(resumed.runs["notes"][0])) == (
        lost == "journal"
    )


@pytest.mark.parametrize("appends", [True, False], ids=["disk", "object store"])
def test_a_journal_gives_the_history_up_to_its_first_damaged_line(tmp_path, appends):
    write_manifest(tmp_path, prepared := prepare(tiny()))
    folder, run = Folder(tmp_path), prepared.runs[0]
    journal = Journal(folder.storage, run.key)
    (tmp_path / "runs" / f"{run.key}.history").mkdir(parents=True)
    folder.storage.local = appends
    for length in (1, 3, 4):
        record = scripted_record(run, [5, 6, 7, 8][:length])
        record.history |= {"late": [None, 1, 2, 3][:length]} if length > 1 else {}
        folder.write_progress(record, journal)
    assert folder.record(run.key) == record
    parts = sorted(tmp_path.glob("runs/*/*.jsonl"))
    assert len(parts) == (1 if appends else 3)
    parts[-1].write_bytes(parts[-1].read_bytes()[:-9])
    found = folder.record(run.key)
    assert (found.iterations, found.score, found.history["score"]) == (3, 7, [5, 6, 7])
    folder.write_progress(shorter := scripted_record(run, [1]), Journal(folder.storage, run.key))
    assert Journal(folder.storage, run.key).read() == shorter.history


def test_the_log_keeps_its_latest_lines_within_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "MAX_LOG_BYTES", 1000)
    for launch in range(2):
        with log.open_log(Storage(tmp_path), Mask()) as file:
            for number in range(500):
                print("line", launch, number, file=file)
                assert (tmp_path / "ray.log").stat().st_size <= 1000
            os.write(file.fileno(), b"from native code\n" * 100 * launch)
        lines = (tmp_path / "ray.log").read_text().splitlines()
        assert lines[0] == "[earlier lines were dropped]"
        assert lines[-1] == ("from native code" if launch else "line 0 499")
    assert (tmp_path / "ray.log").stat().st_size <= 1000
