"""A head with no CPUs, and Ray's own autoscaler on its fake node provider, all on loopback."""

import contextlib
import json
import subprocess

import psutil

from tests.on_cluster.nodes import LoopbackCluster, free_port

# The fake provider cannot start a node whose group declares its memory, as KubeRay's groups do.
# A node's agent in its minimal form opens no HTTP port, and starts in time on a busy machine.
PROVIDER = """
from unittest import mock
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
def minimal_agent():
    check = "ray._private.utils.get_dashboard_dependency_error"
    return mock.patch(check, return_value=ImportError())
class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, config, tags, count, resources, labels):
        resources = {name: amount for name, amount in resources.items() if name != "memory"}
        with minimal_agent():
            super().create_node_with_resources_and_labels(config, tags, count, resources, labels)
"""
# The id by which the fake provider knows the head.
HEAD_ID = "f" * 51 + "00000"
# `ray.init` takes no autoscaling config, and `ray start` would post a usage report. The provider's
# nodes are children of the monitor, so they inherit the head's private environment.
HEAD = """
import json, sys, ray
from unittest import mock
from ray._private.node import Node
from provider import minimal_agent
config, scratch, start = json.loads(sys.argv[1]), sys.argv[2], Node.start_monitor
def start_monitor(node):
    config["provider"]["gcs_address"] = node.gcs_address
    node._ray_params.autoscaling_config = scratch + "/autoscaling.json"
    with open(node._ray_params.autoscaling_config, "w") as file:
        json.dump(config, file)
    start(node)
with mock.patch.object(Node, "start_monitor", start_monitor):
    with mock.patch.object(Node, "start_api_server"), minimal_agent():
        ray.init(address="local", num_cpus=0, num_gpus=0, include_dashboard=False,
                 object_store_memory=10**8, _temp_dir=scratch,
                 _system_config={"health_check_period_ms": 1000})
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


class AutoscaledCluster(LoopbackCluster):
    """`groups` gives each node group's resources and its most nodes, by name."""

    def start(self, version, groups):
        (next(self.home.glob("venv/lib/*/site-packages")) / "provider.py").write_text(PROVIDER)
        types = {
            name: {
                "resources": resources | {"object_store_memory": 10**8},
                "node_config": {},
                "min_workers": 0,
                "max_workers": most,
            }
            for name, (resources, most) in (groups | {"ray.head.default": ({"CPU": 0}, 0)}).items()
        }
        config = {
            "cluster_name": "tests",
            "max_workers": sum(most for _, most in groups.values()),
            "provider": {
                # Its own type, fake_multinode, reads a file that Ray's wheel lacks.
                "type": "external",
                "module": "provider.Provider",
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": True,
            },
            "available_node_types": types,
            "head_node_type": "ray.head.default",
            "upscaling_speed": 1.0,
            "idle_timeout_minutes": 10,
            "auth": {},
            "docker": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        }
        for stage in ("initialization", "setup", "head_setup", "worker_setup"):
            config[f"{stage}_commands"] = []
        config |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
        env = self.env | {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_raylet_start_wait_time_s": "120",
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
            "RAY_enable_autoscaler_v2": str(int(version == 2)),
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "AUTOSCALER_METRIC_PORT": str(free_port()),
        }
        if version == 2:
            env["RAY_CLOUD_INSTANCE_ID"] = HEAD_ID
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        head = self._start("-c", HEAD, json.dumps(config), self.home / "ray", env=env, **pipes)
        self.address = head.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:"), (self.home / "log").read_text()

    def raylets(self):
        """Those of the worker nodes."""
        raylets = []
        for process in self.processes[0].children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == "raylet" and HEAD_ID not in " ".join(process.cmdline()):
                    raylets.append(process)
        return raylets
