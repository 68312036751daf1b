"""A real Ray head with its Jobs server, worker nodes and an S3 server, all on loopback."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from packtune.cluster.embedded.start import PRIVATE
from packtune.process_state import cache_folder
from tests.helpers import bare_environment, wait_for

# Started through `ray.init`, a head posts no usage report; `ray start` would.
HEAD = """
import sys, ray
from unittest import mock
with mock.patch.object(ray._private.node.Node, "start_monitor"):
    ray.init(address="local", num_cpus=0, num_gpus=0, include_dashboard=True,
             dashboard_port=int(sys.argv[1]), object_store_memory=10**8, _temp_dir=sys.argv[2],
             _system_config={"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0})
address = ray.get_runtime_context().gcs_address
# Without this file, which `ray start` writes, a job would join any Ray on the machine.
ray._private.utils.write_ray_address(address, sys.argv[2])
print(address, flush=True)
sys.stdin.read()
"""
# `ray start --address` refuses to keep a node on loopback.
WORKER = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
address, gpus, accelerator, scratch = sys.argv[1:]
node = Node(RayParams(
    gcs_address=address, node_ip_address="127.0.0.1", num_cpus=4, num_gpus=int(gpus),
    memory=8 * 2**30, object_store_memory=10**8, resources={"accelerator_type:" + accelerator: 1},
    min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0, temp_dir=scratch),
    head=False)
sys.stdin.read()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class LoopbackCluster:
    """`env` is the environment of a client that may use it."""

    def __init__(self, home):
        self.home, self.processes, self.workers = Path(home), [], []
        # The nodes lack packtune, so jobs run on what was shipped.
        self._python = bare_environment(self.home / "venv") / "bin" / "python"
        # With this file in its home, a head does not ask the cloud metadata addresses.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"} | PRIVATE
        self.env |= {
            "HOME": str(home),
            "XDG_CACHE_HOME": str(cache_folder().parent),  # so that the kernel is built once
            "PATH": f"{self._python.parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        self.credentials = {
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        }

    def _start(self, *command, **options):
        log = (self.home / "log").open("a")
        options = {"stdout": log, "stderr": log, "cwd": self.home, "env": self.env} | options
        self.processes.append(psutil.Popen([self._python, *map(str, command)], **options))
        return self.processes[-1]

    def start(self):
        self.s3_port, jobs_port = free_port(), free_port()
        self._start("-m", "moto.server", "-H", "127.0.0.1", "-p", self.s3_port)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        head = self._start("-c", HEAD, jobs_port, self.home / "ray", **pipes)
        self.address, self.url = head.stdout.readline().strip(), f"http://127.0.0.1:{jobs_port}"
        assert self.address.startswith("127.0.0.1:"), (self.home / "log").read_text()
        self.add_worker("A10")
        self.add_worker("H100")
        self.wait_for_nodes(3)
        wait_for(lambda: is_listening(self.s3_port))

    def add_worker(self, accelerator, gpus=2):
        arguments = self.address, gpus, accelerator, self.home / f"ray{len(self.processes)}"
        self.workers.append(self._start("-c", WORKER, *arguments, stdin=subprocess.PIPE))

    def python(self, script):
        """Run a script that is attached to the cluster. -> what it prints."""
        script = (
            f"import ray, time\nray.init(address={self.address!r}, logging_level='ERROR')\n{script}"
        )
        done = subprocess.run(
            [sys.executable, "-c", script],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def wait_for_nodes(self, count):
        self.python(f"while sum(n['Alive'] for n in ray.nodes()) != {count}: time.sleep(0.2)")

    def s3(self, name):
        options = "scheme=http&region=us-east-1&allow_bucket_creation=true"
        return f"s3://sweeps/{name}?endpoint_override=127.0.0.1:{self.s3_port}&{options}"

    def listening_addresses(self):
        alive = [process for process in self.processes if process.poll() is None]
        listening = set()
        for process in [each for root in alive for each in (root, *root.children(recursive=True))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
        return {ip.removeprefix("::ffff:") for ip in listening} - {"::1"}

    def close(self):
        for process in reversed(self.processes):
            kill_tree(process)
