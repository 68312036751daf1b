import contextlib
import http.server
import json
import shutil
import subprocess
import sys
import threading
import zipfile

import pytest
from pyarrow import fs

import analysis
from packtune.errors import BadInput
from packtune.store.files import locking
from packtune.store.folder import Folder
from tests.helpers import DATA, ROOT, fingerprints, packtune, tiny, train, wait_for
from tests.on_cluster.nodes import free_port, kill_tree
from tests.own_trainers.scripts import script

CREDENTIALS = ["--env", "AWS_ACCESS_KEY_ID", "--env", "AWS_SECRET_ACCESS_KEY"]


@pytest.fixture
def client(cluster):
    def call(command, *arguments, **env):
        address = ["--address", cluster.url] * ("--address" not in arguments)
        return packtune(command, *arguments, *address, env=cluster.env | cluster.credentials | env)

    return call


def project(tmp_path, spec):
    """A spec with its env in a local file beside it."""
    shutil.copy(ROOT / "tests" / "probe_envs.py", tmp_path / "my_envs.py")
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    return tmp_path / "spec.json"


def stored(out):
    with contextlib.suppress(BadInput):
        return analysis.load(out).runs


def one_line(done):
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


@pytest.mark.very_long
def test_a_job_outlives_its_client_a_stop_and_a_node(tmp_path, cluster, client, request):
    """Each env waits while the gate is missing, so that the test chooses the moments."""
    gate = tmp_path / "gate"
    request.addfinalizer(gate.touch)  # A job that went on waiting would hold the shared cluster.
    spec = tiny(
        {"num_gpus": 1},
        name="$(touch pwned); 'name'",
        env="my_envs.py:Gated",
        env_config={"gate": str(gate)},
        seeds=8,
        stop={"iterations": 8},
        recovery={"checkpoint_seconds": 0},
    )
    path, out = project(tmp_path, spec), cluster.s3("long")
    submit = ["submit", path, "--out", out, "--simulate-gpus", 4, *CREDENTIALS]
    job = client(*submit, "--env", "GATED_PAUSE=0.015").stdout.strip()
    wait_for(lambda: (runs := stored(out)) is not None and len(runs) == 8)
    places = {(run.node, run.gpu_ids) for run in stored(out).itertuples()}
    assert len(places) == 4, "all four cards"
    gate.touch()
    wait_for(lambda: stored(out)["iterations"].min() >= 1)
    assert client("stop", job).returncode == 0
    gate.unlink()
    before = stored(out)
    assert "running" in set(before["status"])
    status = client("status", job).stdout
    assert f"{job}: stopped; $(touch pwned); 'name'" in status
    assert "To resume, submit the same sweep again" in status

    submitted = client(*submit).stdout.strip()
    wait_for(
        lambda: set(stored(out)["trial_id"]).isdisjoint(before["trial_id"][before["ended"].isna()])
    )
    kill_tree(cluster.workers.pop())
    wait_for(lambda: "1 main = 1 GPUs" in client("status", submitted).stdout)
    assert "best so far" in client("status", submitted).stdout
    cluster.add_worker("H100")
    gate.touch()
    log = client("logs", submitted, "--follow").stdout
    assert "PASS  runs: 8 finished" in log

    sweep = analysis.load(out)
    assert ("retried after its worker died",) in set(sweep.runs["notes"])
    assert not sweep.history.duplicated(["run_id", "iteration"]).any()
    assert fingerprints(sweep) == fingerprints(train(path, tmp_path / "local"))
    assert packtune("check", out).returncode == 0
    assert "8 runs" in packtune("report", out).stdout

    store, root = fs.FileSystem.from_uri(out)
    files = [
        each for each in store.get_file_info(fs.FileSelector(root, recursive=True)) if each.is_file
    ]
    written = b"".join(store.open_input_file(each.path).read() for each in files) + log.encode()
    assert {"ray.log", "sweep.json"} <= {each.base_name for each in files}
    for secret in (cluster.env["RAY_AUTH_TOKEN"], cluster.credentials["AWS_SECRET_ACCESS_KEY"]):
        assert secret.encode() not in written
    assert not list(cluster.home.rglob("pwned"))
    cluster.wait_for_nodes(3)


def test_wait_shows_the_output_and_exits_as_the_sweep_does(tmp_path, client):
    """Its algorithm lies in a folder of its own, which only that reference can have uploaded."""
    (tmp_path / "idea").mkdir()
    (tmp_path / "idea" / "my.py").write_text(
        "import packtune\nclass MyPPO(packtune.PPO):\n"
        "    def extra_loss(self, batch): return self.lr + 1e-12 * batch.values.mean()\n"
    )
    (home := tmp_path / "specs").mkdir()
    spec = tiny(env="my_envs.py:Corridor", algorithm="../idea/my.py:MyPPO", checks={"reward": 2})
    path = project(home, spec)
    done = client("submit", path, "--out", tmp_path / "out", "--simulate-gpus", 4, "--wait")
    assert "PASS  runs: 1 finished\nFAIL  reward" in done.stderr
    assert done.returncode == 1
    assert analysis.load(tmp_path / "out").history["extra_loss"][0] == pytest.approx(1e-3)


@pytest.mark.very_long
def test_the_first_releases_program_runs(tmp_path, cluster):
    command = [
        sys.executable,
        "-B",
        DATA / "release-1" / "program.py",
        "cluster",
        cluster.address,
        cluster.url,
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=cluster.env)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.very_long
def test_requirements_and_variables_arrive(tmp_path, client):
    with zipfile.ZipFile(wheel := tmp_path / "extra-1-py3-none-any.whl", "w") as archive:
        archive.writestr("extra.py", "")
        archive.writestr(
            "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1\n"
        )
        archive.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("extra-1.dist-info/RECORD", "")
    (tmp_path / "needy.py").write_text(
        "import os\nfrom my_envs import Corridor\n"
        "class Needy(Corridor):\n"
        "    def reset(self, **options):\n"
        "        import extra\n"
        "        assert os.environ['GREETING'] == 'a b; $c'\n"
        "        return super().reset(**options)\n"
    )
    path = project(tmp_path, tiny(env="needy.py:Needy", checks={"reward": 2}))
    options = ["--pip", wheel, "--env", "GREETING=a b; $c", "--simulate-gpus", 4, "--wait"]
    done = client("submit", path, "--out", tmp_path / "out", *options)
    assert "PASS  runs: 1 finished" in done.stderr
    assert (done.returncode, "FAIL  reward" in done.stderr) == (1, True)


CHECKS_ITS_VARIABLES = """
import os
from my_envs import Corridor
for name, value in {values!r}.items():
    assert os.environ[name] == value, (name, os.environ[name])
"""


@pytest.mark.long
def test_variables_arrive_byte_for_byte(tmp_path, client):
    """The driver and the trial both import the env. Tune passes AWS's variables on a second way."""
    secret = "a$HOME ${HOME} ${NOT_SET} $$ $ \\$PATH '\"`id`\n\u00e9=%s$"
    values = {"SECRET": secret, "AWS_SESSION_TOKEN": secret, "EMPTY": ""}
    (tmp_path / "picky.py").write_text(CHECKS_ITS_VARIABLES.format(values=values))
    options = [f"--env={name}" for name in values] + ["--simulate-gpus", 4, "--wait"]
    path = project(tmp_path, tiny(env="picky.py:Corridor"))
    done = client("submit", path, "--out", tmp_path / "out", *options, **values)
    assert "PASS  runs: 1 finished" in done.stderr, done.stderr


@pytest.mark.long
def test_a_runtime_env_that_cannot_be_built_shows_rays_reason(tmp_path, client):
    options = ["--pip", tmp_path / "absent-1-py3-none-any.whl", "--env", "PIP_NO_INDEX=1"]
    options += ["--env", "SECRET=hunter2", "--wait"]
    done = client("submit", project(tmp_path, tiny()), "--out", tmp_path / "out", *options)
    job = done.stdout.strip()
    shown = {
        "submit": done.stderr,
        "status": client("status", job).stdout,
        "logs": client("logs", job).stdout,
        "follow": client("logs", job, "--follow").stdout,
    }
    counts = {name: text.count("runtime_env setup failed") for name, text in shown.items()}
    assert (done.returncode, counts) == (1, dict.fromkeys(shown, 1))
    for text in shown.values():
        assert "No such file or directory" in text
        assert "hunter2" not in text


@pytest.mark.parametrize("variable", ["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"])
@pytest.mark.long_except("RAY_ADDRESS")
def test_the_address_option_outranks_rays_variables(client, variable):
    elsewhere = {variable: f"http://127.0.0.1:{free_port()}"}
    assert "has no job nobody" in one_line(client("status", "nobody", **elsewhere))


def test_the_address_of_run_outranks_rays_variables(tmp_path, cluster):
    closed = f"127.0.0.1:{free_port()}"
    env = cluster.env | {"RAY_ADDRESS": closed, "RAY_API_SERVER_ADDRESS": f"http://{closed}"}
    path = project(tmp_path, tiny({"num_gpus": 1}, packing={"accelerator": "B200"}))
    options = ["--out", tmp_path / "out", "--address", cluster.address, "--simulate-gpus", 4]
    assert "there are cards of A10, H100" in one_line(packtune("run", path, *options, env=env))


@pytest.mark.long
def test_a_path_that_the_nodes_do_not_share_is_refused_with_the_remedy(tmp_path, cluster):
    """/proc/self/cwd is another folder in each process, as a local disk is on each node."""
    options = ["--out", "/proc/self/cwd/out", "--address", cluster.address, "--simulate-gpus", 4]
    done = packtune("run", project(tmp_path, tiny()), *options, env=cluster.env, cwd=tmp_path)
    assert "a path that every node mounts, or an object store" in one_line(done)
    assert not (tmp_path / "out" / "sweep.json").exists()


@pytest.mark.long
def test_an_env_that_the_nodes_cannot_import_is_refused(tmp_path, client):
    (tmp_path / "local.py").write_text("import big_data\nfrom my_envs import Corridor\n")
    (tmp_path / "big_data.py").touch()
    (tmp_path / ".packtuneignore").write_text("big_*\n")
    path = project(tmp_path, tiny(env="local.py:Corridor"))
    done = client("submit", path, "--out", tmp_path / "out", "--wait")
    assert (done.returncode, "No module named 'big_data'" in done.stderr) == (2, True)


@pytest.mark.parametrize("command", ["submit", "run"])
@pytest.mark.long_except("submit")
def test_a_wrong_token_and_an_unreachable_address(tmp_path, cluster, client, command):
    arguments = command, project(tmp_path, tiny()), "--out", tmp_path / "out", "--address"
    right, closed = cluster.address, f"127.0.0.1:{free_port()}"
    if command == "submit":
        right, closed = cluster.url, f"http://{closed}"
    refused = one_line(client(*arguments, right, RAY_AUTH_TOKEN="not-the-token"))
    assert "refused the token" in refused
    assert "not-the-token" not in refused
    assert "cannot reach" in one_line(client(*arguments, closed))


def test_a_version_mismatch(tmp_path, client):
    class OldRay(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"ray_version": "2.40.0"}')

    with http.server.HTTPServer(("127.0.0.1", 0), OldRay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = ["--out", "/shared", "--address", f"http://127.0.0.1:{server.server_port}"]
        refused = one_line(client("submit", project(tmp_path, tiny()), *options))
        server.shutdown()
    assert "runs Ray 2.40.0, and packtune needs Ray 2.61" in refused


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "relative"], "would lie in the job's temporary folder"),
        (["--out", "s3://key:hunter/2@bucket/x"], "may hold no credentials"),
        (["--out", "/shared", "--env", "NOT_SET_ANYWHERE"], "is not set here"),
    ],
)
@pytest.mark.long_except("options1-may hold no credentials")
def test_what_submit_refuses_at_once(tmp_path, client, options, message):
    refused = one_line(client("submit", project(tmp_path, tiny()), *options))
    assert message in refused
    assert "hunter" not in refused


@pytest.mark.parametrize("command", [["status"], ["logs", "--follow"]])
@pytest.mark.long
def test_an_unknown_job(client, command):
    assert "has no job nobody" in one_line(client(*command, "nobody"))


def test_a_lease_keeps_out_a_second_driver_and_lapses_with_its_holder(cluster, monkeypatch):
    monkeypatch.setattr(locking, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(locking, "LEASE_SECONDS", 3)
    folder = Folder(cluster.s3("lease"))
    folder.storage.write("driver.lock", b"a driver that was killed")
    with locking.locked(folder), pytest.raises(BadInput, match="in use by process"):
        locking.locked(folder).__enter__()
    assert not folder.storage.exists("driver.lock")


def test_the_cluster_listens_on_loopback_alone(cluster):
    assert cluster.listening_addresses() == {"127.0.0.1"}


@pytest.mark.very_long
def test_a_submitted_script_resumes_from_its_files_in_an_object_store(tmp_path, cluster, client):
    body = """
    saved = pathlib.Path("state/steps")
    first = int(saved.read_text()) if saved.exists() else 0
    for steps in range(first + 1, int(sys.argv[1]) + 1):
        say(steps, score=first + int(open(sys.argv[2]).read()))
    saved.parent.mkdir(exist_ok=True)
    saved.write_text(sys.argv[1])
    """
    (tmp_path / "bonus.txt").write_text("10")
    path = script(tmp_path, body, "{steps}", "bonus.txt", params={"num_gpus": 0.25})
    out = cluster.s3("script")
    for steps in (2, 4):
        options = ["--set", f"stop.steps={steps}", "--simulate-gpus", 4, "--wait", *CREDENTIALS]
        done = client("submit", path, "--out", out, *options)
        assert done.returncode == 0, done.stderr
    assert analysis.load(out).history["score"].tolist() == [10, 10, 12, 12]
    assert "1 finished" in packtune("watch", out).stdout
