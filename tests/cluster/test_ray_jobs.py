"""The Jobs client, against a small server on loopback that holds one job."""

import contextlib
import http.server
import json
import threading

import pytest

from packtune.cluster.launchers.base import job_variables
from packtune.cluster.launchers.ray_jobs import RayJobs
from packtune.errors import BadInput

pytestmark = pytest.mark.slow

REASON = "runtime_env setup failed: no such wheel"


@contextlib.contextmanager
def jobs_server(log, **job):
    job |= {"type": "SUBMISSION", "entrypoint": "", "status": "FAILED", "metadata": {}}
    answers = {"version": {"ray_version": "2.61.0"}, "logs": {"logs": log}, "job": job}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answers[self.path.rpartition("/")[2]]).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("variable", ["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"])
def test_the_given_address_outranks_rays_variables(monkeypatch, variable):
    with jobs_server("ours") as ours, jobs_server("another") as another:
        monkeypatch.setenv(variable, another)
        assert RayJobs(ours).logs("job") == "ours"


@pytest.mark.parametrize("log", ["", REASON, "[  10 s] runs: 1 running\n"])
def test_rays_reason_for_a_failure_is_shown_once(log):
    with jobs_server(log, message=REASON) as address:
        client = RayJobs(address)
        assert [client.logs("job").count(REASON), client.status("job").count(REASON)] == [1, 1]


def test_a_driver_that_exited_has_given_its_own_reason():
    with jobs_server("bad input", message="Job failed: bad input", driver_exit_code=2) as address:
        assert RayJobs(address).logs("job") == "bad input"


def test_a_value_that_is_not_utf8_is_refused():
    assert job_variables(["NAME=\u00e9"]) == {"NAME": "\u00e9"}
    with pytest.raises(BadInput, match="--env NAME: Ray can pass only UTF-8"):
        job_variables(["NAME=\udcff"])
