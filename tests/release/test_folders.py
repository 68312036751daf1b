"""Every folder that a release wrote opens whole, acts, and goes on as that release took it on."""

import json
from importlib import metadata

import numpy as np
import pandas as pd
import pytest

import analysis
import sweeps
from packtune.cli.frontend import TERMINAL
from packtune.cluster.connection import RayOptions
from packtune.envs.kinds.registry import kind_of
from packtune.envs.spaces.facts import spaces_of
from packtune.provenance.versions import ARITHMETIC, versions
from packtune.store.migrations import FORMAT_VERSION, MOVED_MODULES
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.verification import verify_sweep
from tests.helpers import DATA, probe, tiny, train
from tests.release.samples import SAMPLES, copy_of, pinned

SLOW_TO_LOAD = ("format-1-rllib", "format-1-dqn", "format-1-atari")
# Their checkpoints or work folders hold more than data and Gymnasium's own envs, and are unsigned.
HOLD_CODE = {name for name in SAMPLES if (DATA / name / "code").exists()}
# It ties at a rung with a config that goes on. Its release pruned it, for being the later.
KEPT_FOR_A_TIE = {
    "format-1-optuna": {
        "cfc23c0acec0": {
            "status": "finished",
            "resumed": "exactly",
            "steps": 1736,
            "returns_hash": "4c1e25e1d16fa97e",
        }
    }
}


def test_every_sample_is_pinned():
    assert {path.name for path in DATA.glob("format-*")} == SAMPLES.keys()


def test_every_format_has_a_sample():
    stored = {json.loads((DATA / name / "sweep.json").read_text())["format"] for name in SAMPLES}
    assert stored == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", SAMPLES)
def test_it_opens_whole(name):
    sweep, pin = analysis.load(DATA / name), SAMPLES[name]
    assert (len(sweep.runs), len(sweep.history)) == (pin["runs"], pin["history"])
    assert list(sweep.configs["config_id"]) == pin["ranking"]
    assert [verdict.outcome for verdict in analysis.check(sweep)] == pin["verdicts"]


def test_the_frames_keep_their_columns():
    sweep = analysis.load(DATA / "format-1")
    for frame, columns in pinned("columns").items():
        assert set(columns) <= set(getattr(sweep, frame).columns)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_TO_LOAD else [])
        for name, pin in SAMPLES.items()
        if "actions" in pin
    ],
)
def test_its_policy_takes_the_actions_that_it_took(tmp_path, monkeypatch, name):
    monkeypatch.setattr("packtune.interop.export.policy_files.MAX_FRAMES", 5)
    out = copy_of(name, tmp_path)
    sweeps.export(out, tmp_path / "best", onnx=False)
    env = kind_of(prepare(out / "spec.json").runs[0].env).sample()
    space, act = spaces_of(env)[0], sweeps.load_policy(tmp_path / "best", env)
    draws = np.random.default_rng(0).normal(size=(40, *space.shape))
    seen = (draws * 100 + 128).clip(0, 255) if space.dtype == np.uint8 else 3 * draws
    assert "".join(str(act(each)) for each in seen.astype(space.dtype)) == SAMPLES[name]["actions"]


@pytest.mark.ray
@pytest.mark.usefixtures("trials_in_this_process")
@pytest.mark.parametrize("name", SAMPLES)
def test_it_is_extended_as_the_release_extended_it(tmp_path, name):
    """`returns_hash` covers every episode, so it shows a lost weight, env or random stream."""
    if "optuna" in name and metadata.version("optuna").startswith("4."):
        pytest.skip("its later samples are pinned as Optuna 5 draws them")
    out, pin = copy_of(name, tmp_path), SAMPLES[name]
    before = analysis.load(out)
    options = {"simulate_gpus": 1, "trust": name in HOLD_CODE}
    after = sweeps.run(out / "spec.json", out, overrides=pin["overrides"], **options)
    assert set(before.history["fingerprint"]) < set(after.history["fingerprint"])
    hashes = after.history.query("rerun == 0").groupby("run_id")["returns_hash"].last()
    found = {
        run.run_id: {
            "status": run.status,
            "resumed": None if pd.isna(run.resumed) else run.resumed,
            "steps": run.steps,
            "returns_hash": hashes[run.run_id],
        }
        for run in after.runs.query("rerun == 0 and steps > 0").itertuples()
    }
    assert found == pin["extended"] | KEPT_FOR_A_TIE.get(name, {})
    manifest = json.loads((out / "sweep.json").read_text())
    assert (manifest["format"], manifest["routing"]) == (
        FORMAT_VERSION,
        1 if name < "format-4" else 3,
    )
    assert manifest["defaults"] == (1 if name < "format-5" else 2)


@pytest.mark.parametrize(("name", "revision"), [("format-1", 1), ("format-4", 2)])
def test_a_released_record_has_its_releases_revision_of_the_arithmetic(name, revision):
    trained = analysis.load(DATA / name).runs.query("steps > 0")
    assert {each["arithmetic"] for each in trained["replay"]} == {revision}


@pytest.mark.usefixtures("without_ray")
@pytest.mark.parametrize(
    ("env", "revision", "outcome"),
    [
        (probe("Unseeded"), 99, "not compared"),
        (probe("Unseeded"), ARITHMETIC, "fail"),
        ("CartPole-v1", 99, "pass"),
    ],
    ids=["other bits and revision", "other bits", "other revision"],
)
def test_verify_blames_the_env_only_within_one_revision_of_the_arithmetic(
    tmp_path, monkeypatch, env, revision, outcome
):
    sweeps.run(tiny(env=env), tmp_path)
    monkeypatch.setattr("packtune.worker.conditions.ARITHMETIC", revision)
    verdict = verify_sweep(tmp_path, RayOptions(), TERMINAL)
    assert (verdict.outcome, "in the env" in verdict.detail) == (outcome, outcome == "fail")


@pytest.mark.parametrize(("revision", "resumed"), [(ARITHMETIC, "exactly"), (99, "inexactly")])
def test_a_resume_is_inexact_across_revisions_and_not_across_versions(
    tmp_path, monkeypatch, revision, resumed
):
    train(tiny(), tmp_path, ["stop.iterations=1"])
    later = versions() | {"packtune": "99"}
    monkeypatch.setattr("packtune.worker.conditions.versions", lambda: later)
    monkeypatch.setattr("packtune.worker.conditions.ARITHMETIC", revision)
    assert train(tiny(), tmp_path).runs["resumed"].item() == resumed


@pytest.mark.usefixtures("without_ray")
@pytest.mark.parametrize("name", ["format-1-own-env", "format-5"])
def test_a_released_run_goes_on_inexactly_under_todays_arithmetic(tmp_path, name):
    out = copy_of(name, tmp_path, keeps_revision=True)
    options = {"overrides": SAMPLES[name]["overrides"], "simulate_gpus": 1, "trust": True}
    runs = sweeps.run(out / "spec.json", out, **options).runs.query("rerun == 0")
    assert set(runs["resumed"].dropna()) == {"inexactly"}


@pytest.mark.usefixtures("without_ray")
def test_verify_does_not_compare_a_released_run_whose_bits_have_changed(tmp_path, monkeypatch):
    """No sample has the one env whose bits revision 3 changed, so a patch stands in for that."""
    monkeypatch.setattr("packtune.engines.fused.algorithms.ppo.standardised", lambda x, *_: x)
    out = copy_of("format-1-own-env", tmp_path, keeps_revision=True)
    verdict = verify_sweep(out, RayOptions(simulate_gpus=1), TERMINAL, code=out, trust=True)
    assert verdict.outcome == "not compared"
    assert f"was revision 1, and is {ARITHMETIC}" in verdict.detail


@pytest.mark.usefixtures("without_ray")
def test_a_module_that_moves_without_a_migration_is_noticed(tmp_path, monkeypatch):
    monkeypatch.delitem(MOVED_MODULES, "packtune.sweeps.envs.torch_batch")
    out = copy_of("format-1-wrapped-torch-env", tmp_path)
    run = sweeps.run(out / "spec.json", out, overrides=["stop.iterations=3"], trust=True).runs.iloc[
        0
    ]
    assert run["resumed"] == "inexactly"
    assert "No module named 'packtune.sweeps.envs" in run["notes"][0]


def test_a_ppg_run_goes_on_from_the_middle_of_its_buffer(tmp_path):
    out = copy_of("format-1-ppg", tmp_path)
    after = train(out / "spec.json", out, ["stop.iterations=4"])
    assert list(after.history["aux_loss"].notna()) == [False, True] * 2
    assert after.runs["resumed"].item() == "exactly"
