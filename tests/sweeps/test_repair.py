"""A damaged folder is named by `check`, and `run` brings it back. The damage drill does more."""

import json
import shutil
from dataclasses import replace
from itertools import product
from unittest import mock

import pytest

import packtune
from packtune.cli.frontend import TERMINAL
from packtune.cluster.connection import RayOptions
from packtune.envs.failures import EnvFailure
from packtune.store.decisions import read_batches
from packtune.store.folder import Folder
from packtune.store.migrations import FORMAT_VERSION
from packtune.sweeps.resume.verification import verify_sweep
from tests.helpers import fingerprints, learnt, render, tiny
from tests.release.samples import copy_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_ray")]

SPEC = tiny(seeds=2, stop={"iterations": 2, "window": 5})
SEARCH = tiny(
    {"lr": {"loguniform": [1e-4, 1e-1]}},
    stop={"steps": 400, "window": 5},
    search={"method": "optuna", "samples": 7, "batch": 3, "halving": {"factor": 2}},
)


def answer(out):
    """What `packtune check` prints."""
    try:
        return "\n".join(map(str, packtune.check(packtune.load(out))))
    except packtune.BadInput as error:
        return str(error)


def damage(path, how):
    content = path.read_bytes()
    path.unlink()
    if how != "deleted":
        middle = len(content) // 2
        flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        path.write_bytes({"emptied": b"", "cut": content[:middle], "flipped": flipped}[how])


def first(out, pattern):
    path = min(out.glob(pattern))
    return path, str(path.relative_to(out))


@pytest.mark.parametrize(
    ("pattern", "how"),
    [
        *(("sweep.json", how) for how in ("emptied", "cut", "deleted")),
        *product(["runs/*", "checkpoints/*", "policies/*"], ["flipped", "deleted"]),
    ],
)
@pytest.mark.long_except(
    "checkpoints/*-flipped", "policies/*-deleted", "runs/*-flipped", "sweep.json-cut"
)
def test_a_damaged_file_is_named_and_run_repairs_it(tmp_path, pattern, how):
    whole = packtune.run(SPEC, tmp_path)
    path, name = first(tmp_path, pattern)
    damage(path, how)
    is_optional = how == "deleted" and pattern in ("checkpoints/*", "policies/*")
    assert answer(tmp_path) == "PASS  runs: 2 finished" if is_optional else name in answer(tmp_path)
    repaired = packtune.run(SPEC, tmp_path)
    assert learnt(repaired).equals(learnt(whole))
    assert repaired.runs.drop(columns="trial_id").equals(whole.runs.drop(columns="trial_id"))
    assert answer(tmp_path) == "PASS  runs: 2 finished"
    assert path.exists() == (pattern != "checkpoints/*")
    assert (tmp_path / "set-aside" / name).exists() == (how != "deleted")
    assert (name in render(repaired, "table").decode()) != (
        (pattern, how) == ("checkpoints/*", "deleted")
    )


def test_a_run_that_lost_record_and_checkpoint_starts_over_and_that_is_said(tmp_path, capsys):
    whole = packtune.run(SPEC, tmp_path)
    for pattern in ("runs/*", "checkpoints/*"):
        first(tmp_path, pattern)[0].unlink()
    assert not packtune.load(tmp_path).complete
    with pytest.raises(packtune.BadInput, match="missing: runs/"):
        verify_sweep(tmp_path, RayOptions(), TERMINAL)
    assert fingerprints(packtune.run(SPEC, tmp_path)) == fingerprints(whole)
    assert ".json is missing; its run starts over" in capsys.readouterr().err


def test_a_damaged_policy_is_not_exported_and_one_without_a_checkpoint_is_lost(tmp_path):
    packtune.run(SPEC | {"seeds": 1}, out := tmp_path / "out")
    policy, name = first(out, "policies/*")
    stale = policy.read_bytes()
    packtune.run(SPEC | {"seeds": 1}, out, overrides=["stop.iterations=3"])
    policy.write_bytes(stale)
    with pytest.raises(packtune.BadInput, match=f"{name} is damaged"):
        packtune.export(out, tmp_path / "best")
    shutil.rmtree(out / "checkpoints")
    sweep = packtune.run(SPEC | {"seeds": 1}, out, overrides=["stop.iterations=3"])
    assert b"that policy is lost" in render(sweep, "table")


@pytest.mark.parametrize("is_complete", [True, False])
def test_copies_and_other_sweeps_records_are_not_counted_and_not_deleted(tmp_path, is_complete):
    whole = packtune.run(SPEC, out := tmp_path / "out")
    packtune.run(SPEC | {"seeds": [3]}, tmp_path / "other")
    record, _ = first(out, "runs/*")
    copy = shutil.copy(record, record.with_name(f"{record.stem} 2.json"))
    shutil.copy(record, record.with_name(f"{'a' * 12}-0.json"))
    foreign, name = first(tmp_path / "other", "runs/*")
    shutil.copy(foreign, out / name)
    (out / "notes.partial").write_text("mine")
    Folder(out).write_manifest(replace(Folder(out).require_manifest(), complete=is_complete))
    sweep = packtune.load(out)
    assert sweep.runs.equals(whole.runs)
    assert render(sweep, "table").count(b"is not counted") == 3
    assert len(packtune.run(SPEC | {"seeds": 3}, out).runs) == 3
    assert (out / "set-aside" / name).read_bytes() == foreign.read_bytes()
    assert (copy.exists(), (out / "notes.partial").exists()) == (True, True)


def test_an_older_record_of_the_same_run_does_not_pass(tmp_path):
    packtune.run(SPEC, tmp_path)
    record, name = first(tmp_path, "runs/*")
    older = record.read_bytes()
    longer = packtune.run(SPEC, tmp_path, overrides=["stop.iterations=3"])
    record.write_bytes(older)
    assert answer(tmp_path).startswith(f"FAIL  runs: 1 finished; missing: {name} (it is not the")
    again = packtune.run(SPEC, tmp_path, overrides=["stop.iterations=3"])
    assert fingerprints(again) == fingerprints(longer)


def test_an_older_manifest_does_not_pass_on_the_runs_that_it_knows(tmp_path):
    packtune.run(SPEC, tmp_path)
    older = (tmp_path / "sweep.json").read_bytes()
    wider = packtune.run(SPEC | {"seeds": 3}, tmp_path)
    (tmp_path / "sweep.json").write_bytes(older)
    assert "sweep.json is damaged (it is an older version)" in answer(tmp_path)
    assert packtune.run(SPEC | {"seeds": 3}, tmp_path).runs.equals(wider.runs)
    for name in ("sweep.json", "sweep.backup.json"):
        (tmp_path / name).write_bytes(older)
    assert answer(tmp_path).startswith("FAIL  runs: 2 finished; sweep.json does not list runs/")
    assert learnt(packtune.run(SPEC | {"seeds": 3}, tmp_path)).equals(learnt(wider))


def test_a_policy_that_cannot_be_restored_leaves_its_run_finished(tmp_path):
    whole = packtune.run(SPEC, tmp_path)
    first(tmp_path, "policies/*")[0].unlink()
    with mock.patch("packtune.worker.training.start_trainer", side_effect=EnvFailure("it broke")):
        assert fingerprints(packtune.run(SPEC, tmp_path)) == fingerprints(whole)
    assert answer(tmp_path) == "PASS  runs: 2 finished"
    shutil.rmtree(tmp_path / "policies")
    packtune.run(SPEC, tmp_path)
    assert not (tmp_path / "policies").exists()


def test_a_whole_checkpoint_that_this_process_cannot_load_is_kept(tmp_path):
    packtune.run(SPEC, tmp_path)
    with (
        mock.patch("packtune.store.runs.checkpoints.unpickled", side_effect=ImportError),
        pytest.raises(ImportError),
    ):
        packtune.run(SPEC, tmp_path, overrides=["stop.iterations=3"])
    assert len(list(tmp_path.glob("checkpoints/*"))) == 2


def test_another_sweeps_manifest_does_not_displace_the_runs(tmp_path):
    whole = packtune.run(SPEC, out := tmp_path / "out")
    packtune.run(SPEC, tmp_path / "other")
    shutil.copy(tmp_path / "other" / "sweep.json", out)
    assert "sweep.json is damaged (it is another sweep's)" in answer(out)
    assert packtune.run(SPEC, out).runs.equals(whole.runs)


@pytest.mark.parametrize("sample", [None, "format-1-own-env"])
def test_without_any_manifest_only_the_sweeps_own_spec_rebuilds_it(tmp_path, sample):
    out = copy_of(sample, tmp_path) if sample else tmp_path
    spec = out / "spec.json" if sample else SPEC
    whole = packtune.load(out) if sample else packtune.run(spec, out)
    for path in out.glob("sweep*.json"):
        damage(path, "cut")
    for change in ("gamma=0.5", "stop.iterations=1"):
        with pytest.raises(packtune.BadInput, match="contradicts"):
            packtune.run(spec, out, overrides=[change])
    assert not (out / "set-aside").exists()
    assert packtune.run(spec, out).runs.equals(whole.runs)
    assert answer(out) == "PASS  runs: 2 finished"


@pytest.mark.parametrize("text", ['{"env": "CartPole-v1"}', "my notes"])
def test_a_users_own_sweep_json_is_left_alone(tmp_path, text):
    (tmp_path / "sweep.json").write_text(text)
    with pytest.raises(packtune.BadInput, match="not a sweep folder"):
        packtune.run(SPEC, tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("sweep.json", text)]


def test_lost_batches_are_worked_out_again_and_nothing_is_trained(tmp_path):
    whole = packtune.run(SEARCH, tmp_path)
    batches = read_batches(Folder(tmp_path))
    assert all(batch.pruned for batch in list(batches.values())[:2])
    for indices, how in [([1], "deleted"), ([0, 1, 2], "cut")]:
        for index in indices:
            damage(tmp_path / batches[index].name, how)
        assert packtune.run(SEARCH, tmp_path).runs.equals(whole.runs)
        assert read_batches(Folder(tmp_path)) == batches
    longer = packtune.run(SEARCH, tmp_path, overrides=["stop.steps=600"])
    (tmp_path / "search" / "batch-00000.json").unlink()
    again = packtune.run(SEARCH, tmp_path, overrides=["stop.steps=600"])
    assert again.runs.equals(longer.runs)
    assert b"search/batch-00000.json was worked out again" in render(again, "table")


def test_a_folder_of_the_first_release_fails_without_a_record_or_with_one_too_many(tmp_path):
    out = copy_of("format-1-own-env", tmp_path)
    record, name = first(out, "runs/*")
    record.rename(record.with_name("moved.json"))
    assert f"missing: {name}" in answer(out)
    with pytest.raises(packtune.BadInput, match=name):
        verify_sweep(out, RayOptions(), TERMINAL, code=out)
    record.with_name("moved.json").rename(record)
    shutil.copy(first(copy_of("format-1-ppg", tmp_path / "ppg"), "runs/*")[0], out / "runs")
    assert answer(out).startswith("FAIL  runs: 3 finished; runs/ holds 1 record more")
    with pytest.raises(packtune.BadInput, match=r"runs/\w+-0.json\n.*copied from another sweep"):
        packtune.run(out / "spec.json", out)


@pytest.mark.parametrize("change", [{"steps": "many"}, {"iterations": 3}, {"seed": 9}, {"x": 1}])
def test_a_record_without_a_checksum_is_checked_as_far_as_it_can_be(tmp_path, change):
    out = copy_of("format-1-own-env", tmp_path)
    record, name = first(out, "runs/*")
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    assert f"{name} is damaged" in answer(out)


def test_verify_upgrades_the_manifest_of_a_folder_that_it_writes_to(tmp_path):
    out = copy_of("format-1-own-env", tmp_path)
    verify_sweep(out, RayOptions(), TERMINAL, code=out)
    assert json.loads((out / "sweep.json").read_text())["format"] == FORMAT_VERSION
    assert len(packtune.load(out).runs) == 4


def test_a_held_out_run_of_a_former_finalist_is_not_left_running(tmp_path):
    spec = SPEC | {"checks": {"confirm_seeds": 1, "finalists": 2}, "seeds": 1}
    grid = "lr={grid: [1e-3, 1e-2]}"
    sweep = packtune.run(spec, tmp_path, overrides=[grid])
    runs = sweep.runs.merge(sweep.configs[["config_id", "search_rank"]])
    key = runs.query("held_out and search_rank == 2")["run_id"].item() + "-0"
    folder = Folder(tmp_path)
    folder.write_record(replace(folder.record(key), status="running"))
    packtune.run(spec, tmp_path, overrides=[grid, "checks.finalists=1"])
    assert answer(tmp_path) == "PASS  runs: 3 finished, 1 pruned"
