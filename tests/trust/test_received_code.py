"""Code that a folder or a policy file names or holds runs only at the user's word.

Each payload only leaves an empty file. Where consent lets it run, a test shows that it then does.
"""

import base64
import contextlib
import io
import json
import pickle
import zlib
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from typer.testing import CliRunner

import packtune
from packtune.cli.main import app
from packtune.errors import BadInput
from packtune.ray_compat import spaces_without_pickles
from packtune.store.decisions import Generation, read_batches
from packtune.store.files.checksums import Damaged, checksum, sealed_json
from packtune.store.files.ownership import FolderKey, key_file
from packtune.store.files.pickle_seal import sealed_pickle
from packtune.store.files.unpickling import NamesCode
from packtune.store.folder import Folder
from packtune.store.runs.buffers import BufferFiles
from packtune.store.runs.policies import EXPORTED_POLICY, StoredPolicy, read_exported_policy
from tests.helpers import MODELS, probe, tiny, tiny_replay
from tests.probe_models import Small

pytestmark = pytest.mark.usefixtures("without_ray")
LEAVES_MARK = """\
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv as Env
from packtune import PPO
from tests.probe_models import Small as Net

Path(__file__).with_name("ran").touch()
"""
SHORT, LONGER = {"iterations": 1}, ["stop.iterations=2"]


class Payload:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


@pytest.fixture
def mark(tmp_path):
    (tmp_path / "theirs.py").write_text(LEAVES_MARK)
    return tmp_path / "ran"


@pytest.fixture
def change_user(tmp_path, monkeypatch):
    """From then on, another key signs, and the code that was loaded is new to this process."""

    def change():
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other-user"))
        monkeypatch.setattr("packtune.user_code._loaded", {})
        (tmp_path / "ran").unlink(missing_ok=True)

    return change


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def rewrite_checkpoints(out, change):
    """As anyone can, with a right checksum and no signature."""
    for path in out.glob("checkpoints/*.pickle"):
        content = pickle.dumps(change(pickle.loads(path.read_bytes())))
        path.write_bytes(sealed_pickle(content, Folder(out).sweep_id, path.stem))


@pytest.fixture
def received(tmp_path, mark, change_user):
    """Someone else's folder. Its spec, its records and its policy name code."""
    spec = tiny({"model": f"{tmp_path}/theirs.py:Net"}, env=f"{tmp_path}/theirs.py:Env", stop=SHORT)
    packtune.run(spec, tmp_path / "out")
    change_user()
    return tmp_path / "out"


def test_no_reading_command_runs_what_a_folder_names_or_holds(received, mark, tmp_path):
    rewrite_checkpoints(received, lambda _: Payload(mark))
    for arguments in (
        ["check"],
        ["watch", "--once"],
        *(["report", "--format", each] for each in ("table", "json", "csv", "html", "svg")),
    ):
        assert command(arguments[0], received, *arguments[1:]).exit_code == 0
    assert len(packtune.load(received).runs) == len(packtune.load_many([received])) == 1
    assert not mark.exists()
    assert not key_file().exists()


@pytest.mark.parametrize("arguments", [["verify"], ["extend", "--top", 1, "--steps", 300]])
def test_someone_elses_spec_is_trained_only_with_consent(received, mark, arguments):
    with pytest.raises(BadInput, match=r"names code to run .*theirs.py:Env.*--trust"):
        command(arguments[0], received, *arguments[1:])
    with pytest.raises(BadInput, match="names code to run"):
        command(arguments[0], received, *arguments[1:], "--code", received)
    assert not mark.exists()
    assert command(arguments[0], received, *arguments[1:], "--trust").exit_code == 0
    assert mark.exists()


@pytest.mark.parametrize("key", ["algorithm", "critic"])
@pytest.mark.long_except("algorithm")
def test_an_algorithm_or_a_critic_runs_only_to_train_with_consent(tmp_path, mark, change_user, key):
    named = f"{key}={tmp_path}/theirs.py:{'Net' if key == 'critic' else 'PPO'}"
    packtune.run(tiny(stop=SHORT), out := tmp_path / "out", overrides=[named])
    change_user()
    assert command("report", out).exit_code == 0
    packtune.export(out, tmp_path / "best", onnx=False)
    packtune.load_policy(tmp_path / "best", gym.make("CartPole-v1"))
    with pytest.raises(BadInput, match=r"names code to run .*theirs.py"):
        command("verify", out)
    assert not mark.exists()
    assert command("verify", out, "--trust").exit_code == 0
    assert mark.exists()


def test_a_folder_that_names_no_code_needs_no_consent(tmp_path, change_user):
    packtune.run(tiny(stop={"steps": 100}), tmp_path / "out")
    change_user()
    assert packtune.extend(tmp_path / "out", top=1, steps=300).runs["resumed"].item() == "exactly"


def test_a_spec_that_was_changed_after_signing_is_no_longer_the_users(tmp_path, mark):
    packtune.run(tiny(stop=SHORT), tmp_path / "out")
    folder = Folder(tmp_path / "out")
    manifest = folder.require_manifest()
    manifest.spec["setup"] = f"{tmp_path}/theirs.py:Env"
    folder.write_manifest(manifest)
    with pytest.raises(BadInput, match="names code to run"):
        command("verify", tmp_path / "out")
    assert not mark.exists()


@pytest.mark.parametrize("where", ["as a secret", "in the list of secrets"])
def test_code_cannot_hide_behind_a_mask(tmp_path, mark, where):
    packtune.run(tiny(stop=SHORT), out := tmp_path / "out")
    stored, theirs = json.loads((out / "sweep.json").read_text()), f"{tmp_path}/theirs.py:Env"
    del stored["checksum"]
    if where == "as a secret":
        stored["spec"] |= {"env": theirs, "env_config": {"token": theirs}}
    else:
        stored["originals"] = {"CartPole-v1": theirs}
    for name in ("sweep.json", "sweep.backup.json"):
        (out / name).write_bytes(sealed_json(stored))
    with contextlib.suppress(BadInput):
        command("verify", out)
    assert not mark.exists()


def test_export_builds_someone_elses_env_only_with_consent(received, mark, tmp_path):
    remarks = packtune.export(received, tmp_path / "best", onnx=False)
    assert any("names code to run" in each for each in remarks)
    assert (tmp_path / "best" / EXPORTED_POLICY).exists()
    assert not mark.exists()
    packtune.export(received, tmp_path / "trusted", onnx=False, trust=True)
    assert mark.exists()


def test_a_record_cannot_name_code_that_the_users_spec_does_not(tmp_path, mark):
    key = packtune.run(tiny(stop=SHORT), tmp_path / "out").runs["run_id"].item() + "-0"
    folder = Folder(tmp_path / "out")
    record = folder.record(key)
    record.params["model"] = f"{tmp_path}/theirs.py:Net"
    folder.write_record(record)
    assert "names code to run" in packtune.export(tmp_path / "out", tmp_path / "best")[-1]
    assert not mark.exists()


def test_a_policys_model_is_loaded_only_where_the_user_names_it(received, mark, tmp_path):
    packtune.export(received, best := tmp_path / "best", onnx=False)
    env, spec = gym.make("CartPole-v1"), tiny(start_from=str(best))
    with pytest.raises(BadInput, match=r"model is code, .*theirs.py:Net"):
        packtune.load_policy(best, env)
    with pytest.raises(BadInput, match=r"add under params: model: .*theirs.py:Net"):
        packtune.plan(spec)
    packtune.plan(spec, overrides=[f"model={MODELS}:Small"])
    seen = np.random.default_rng(0).normal(size=(20, 4))
    actions = list(map(packtune.load_policy(best, env, model=Small), seen))
    assert not mark.exists()
    theirs = packtune.load_policy(best, env, model=f"{tmp_path}/theirs.py:Net")
    assert list(map(theirs, seen)) == actions
    assert mark.exists()


@pytest.mark.slow
def test_an_rllib_policy_imports_no_class_that_its_settings_name(tmp_path, mark, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    policy = StoredPolicy("rllib", "PPO", {"rllib.callbacks": "theirs.Env"}, {})
    (tmp_path / EXPORTED_POLICY).write_bytes(policy.encoded())
    with pytest.raises(BadInput, match="weight"):
        packtune.load_policy(tmp_path, gym.make("CartPole-v1"))
    assert not mark.exists()


def test_a_policy_of_an_unknown_algorithm_is_refused(tmp_path):
    policy = StoredPolicy("fused", "Nope", {}, {"weights": np.zeros(1)})
    (tmp_path / EXPORTED_POLICY).write_bytes(policy.encoded())
    with pytest.raises(BadInput, match="not the policy of an algorithm"):
        read_exported_policy(tmp_path)


def with_envs(content):
    return lambda parts: parts | {"engine": parts["engine"] | {"envs": content}}


@pytest.mark.parametrize("place", ["whole", "envs", "list of envs", "halves", "state"])
def test_a_planted_checkpoint_is_not_unpickled(tmp_path, mark, place):
    out, payload = tmp_path / "out", pickle.dumps(Payload(mark))
    state = pickle.dumps(([payload], [False]))
    change = {
        "whole": lambda _: Payload(mark),
        "envs": with_envs(payload),
        "list of envs": with_envs(b"parts:" + payload),
        "halves": with_envs(b"halves:" + payload),
        "state": with_envs(b"parts:" + pickle.dumps([("state", 0, 1, state)])),
    }[place]
    packtune.run(tiny(stop=SHORT), out)
    rewrite_checkpoints(out, change)
    run = packtune.run(tiny(stop=SHORT), out, overrides=LONGER).runs.iloc[0]
    assert (run["status"], run["iterations"]) == ("finished", 2)
    assert "you did not write" in run["notes"][0]
    assert not mark.exists()


def test_consent_covers_the_checkpoints_that_are_there_and_no_later_one(tmp_path, mark):
    packtune.run(tiny(stop=SHORT), tmp_path / "out")
    rewrite_checkpoints(tmp_path / "out", with_envs(pickle.dumps(Payload(mark))))
    packtune.run(tiny(stop=SHORT), tmp_path / "out", overrides=LONGER, trust=True)
    mark.unlink()
    rewrite_checkpoints(tmp_path / "out", with_envs(pickle.dumps(Payload(mark))))
    packtune.run(tiny(stop={"iterations": 3}), tmp_path / "out")
    assert not mark.exists()


def test_naming_a_folder_of_code_is_no_consent_to_a_command(tmp_path, change_user):
    command_line = ["sh", "-c", """echo '{"steps": 1, "score": 1}'""", "a.py:b"]
    packtune.run({"script": {"command": command_line, "score": "score"}}, tmp_path / "out")
    change_user()
    with pytest.raises(BadInput, match="names code to run"):
        command("verify", tmp_path / "out", "--code", tmp_path)


@pytest.mark.parametrize(
    ("is_moved", "trust", "resumed"),
    [(False, False, "exactly"), (True, False, "inexactly"), (True, True, "exactly")],
)
def test_a_users_own_env_resumes_exactly_with_their_key_or_their_earlier_consent(
    tmp_path, change_user, is_moved, trust, resumed
):
    spec = tiny(env=probe("MatchTheSign"), stop=SHORT)
    packtune.run(spec, tmp_path / "first")
    out = (tmp_path / "first").rename(tmp_path / "out")
    if is_moved:
        change_user()
    packtune.run(spec, out, trust=trust)
    assert packtune.run(spec, out, overrides=LONGER).runs["resumed"].item() == resumed


def test_a_replay_buffer_is_only_ever_data(tmp_path, mark):
    key = packtune.run(tiny_replay("DQN"), tmp_path / "out").runs["run_id"].item() + "-0"
    folder, payload = Folder(tmp_path / "out"), pickle.dumps(Payload(mark))
    part = f"0-1-{checksum(payload)}.pickle"
    content = sealed_pickle(payload, folder.sweep_id, key)
    folder.storage.write(f"checkpoints/{key}.replay/{part}", content)
    with pytest.raises(NamesCode):
        next(BufferFiles(folder, key, [part]).opened(0, 1, 1).read(0))
    assert not mark.exists()


@pytest.mark.slow
def test_rllib_unpickles_no_space_of_a_saved_episode(mark):
    from ray.rllib.utils.serialization import gym_space_from_dict, gym_space_to_dict

    np.save(file := io.BytesIO(), np.array([Payload(mark)]))
    saved = gym_space_to_dict(box := gym.spaces.Box(0, 1, (1,)))
    planted = saved | {"low": base64.b64encode(zlib.compress(file.getvalue())).decode()}
    with spaces_without_pickles():
        assert gym_space_from_dict(saved) == box
        with pytest.raises(ValueError, match="allow_pickle"):
            gym_space_from_dict(planted)
    assert not mark.exists()


def test_a_search_takes_no_code_from_its_stored_decisions(tmp_path, mark):
    search, out = {"method": "optuna", "samples": 1}, tmp_path / "out"
    spec = tiny({"model": {"choice": ["mlp"]}, "lr": {"uniform": [1e-4, 1e-3]}}, search=search)
    packtune.run(spec, out)
    folder, theirs = Folder(out), {"model": f"{tmp_path}/theirs.py:Net"}
    batch = read_batches(folder)[0]
    replace(batch, samples=[batch.samples[0] | theirs]).write(folder)
    with pytest.raises(BadInput, match="none of the spec's choices"):
        packtune.run(spec, out)
    Generation(1, {"member": [{"generation": 1, "parent": None, "values": theirs}]}).write(folder)
    assert isinstance(next(Generation.read_all(folder)), Damaged)
    assert not mark.exists()


def test_a_script_resumes_from_someone_elses_files_only_with_consent(tmp_path, change_user):
    spec = {"script": {"command": ["echo", '{"steps": 1, "score": 1}'], "score": "score"}}
    packtune.run(spec, tmp_path / "out")
    assert packtune.run(spec, tmp_path / "out").complete
    change_user()
    with pytest.raises(BadInput, match=r"holds a trainer's own files.*--trust"):
        packtune.run(spec, tmp_path / "out")
    packtune.run(spec, tmp_path / "out", trust=True)
    assert packtune.run(spec, tmp_path / "out").complete


def test_the_key_is_private_and_each_folder_has_its_own(change_user):
    change_user()
    first, second = (FolderKey.for_new_folder(name) for name in "ab")
    assert key_file().stat().st_mode & 0o777 == 0o600
    assert first == FolderKey.with_salt(first.salt)
    assert not second.has_signed(b"x", first.signature(b"x"))
    assert (first.unlocked(first.locked(b"x")), second.unlocked(first.locked(b"x"))) == (b"x", None)
    key_file().write_text("")
    with pytest.raises(BadInput, match="too short to be a key"):
        FolderKey.for_new_folder("a")
