"""Every use of a name that Ray does not promise to keep. The rest of packtune calls these instead.

This is why Ray is pinned to one minor version. tests/test_ray_compat.py lists these names, and
says after an upgrade which has gone. Ray is imported only once a function needs it.
"""

import base64
import contextlib
import functools
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

_AUTO_INIT_HOOK = "ray._private.auto_init_hook"
# After this long, Ray is left to wait for its node and to say what went wrong.
_NODE_START_SECONDS = 10
IMPORTED_BY_TRIALS = (
    "pydantic.v1",
    "starlette.requests",
    "IPython.core.interactiveshell",
    "ray.dag",
)
"""What Ray imports, if it is installed, only once a worker runs a Tune trial."""


@contextlib.contextmanager
def nodes_without_outward_services() -> Iterator[None]:
    """Within this, a node that starts binds loopback and leaves out what talks to other hosts.

    A head's API server asks the cloud metadata addresses which cloud it is on, and no setting
    stops it, so that process is not started. Nor is the autoscaler's monitor, which has no work.
    The node's agent runs in its minimal form, with no HTTP or metrics ports.
    """
    from ray._private import node, ray_constants, utils

    with (
        # Ray reads these from the environment when it is imported, which may have been before.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(node.Node, "start_monitor"),
        mock.patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
    ):
        yield


def spaces_without_pickles() -> contextlib.AbstractContextManager[Any]:
    """Makes RLlib read a saved episode's spaces without unpickling, which runs code."""
    import numpy as np

    def array_of(text: str) -> Any:
        return np.load(io.BytesIO(zlib.decompress(base64.b64decode(text))), allow_pickle=False)

    return mock.patch("ray.rllib.utils.serialization._deserialize_ndarray", array_of)


def set_auto_init(allowed: bool) -> None:
    """Say whether a Ray call may start a default Ray, if Ray has already read its setting."""
    if _AUTO_INIT_HOOK in sys.modules:
        vars(sys.modules[_AUTO_INIT_HOOK])["enable_auto_connect"] = allowed


@contextlib.contextmanager
def without_rays_signal_handlers() -> Iterator[None]:
    """Keeps `ray.init` from taking over SIGTERM, on which its handlers exit or abort."""
    with (
        mock.patch("ray._private.utils.set_sigterm_handler"),
        mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def read_settings_again() -> None:
    """Make Ray's native code read its variables anew, in a fork that has been given others."""
    from ray._raylet import Config

    Config.initialize("")


class StandIns(NamedTuple):
    """For each Python script of a node, a script of ours with its arguments, to put in front of it.

    The raylet will not wait for its agents. It will call the one for runtime envs at this port.
    """

    worker: list[str]
    log_monitor: list[str]
    dashboard_agent: list[str]
    runtime_env_agent: list[str]
    runtime_env_port: int


def _with_stand_ins(command: list[str], stand_ins: StandIns) -> list[str]:
    """Rewrite a process's command, and the commands in the raylet's options."""
    from ray._private.services import RAY_PATH

    for name, front in {
        "_private/workers/default_worker.py": stand_ins.worker,
        "_private/log_monitor.py": stand_ins.log_monitor,
        "dashboard/agent.py": stand_ins.dashboard_agent,
        "_private/runtime_env/agent/main.py": stand_ins.runtime_env_agent,
    }.items():
        script, as_text = os.path.join(RAY_PATH, name), subprocess.list2cmdline
        if script in command:
            place = command.index(script)
            return [*command[:place], *front, *command[place:]]
        command = [each.replace(as_text([script]), as_text([*front, script])) for each in command]
    return command


def _announce_agents(node: Any, runtime_env_port: int) -> None:
    """Tell the raylet its agents' ports, for which it would wait. The dashboard's has none."""
    from ray import _raylet

    node._ray_params.runtime_env_agent_port = runtime_env_port
    for name in (
        _raylet.METRICS_AGENT_PORT_NAME,
        _raylet.METRICS_EXPORT_PORT_NAME,
        _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    ):
        _raylet.persist_port(node.get_session_dir_path(), node.node_id, name, -1)


@contextlib.contextmanager
def _starting_a_node(
    stand_ins: StandIns | None, outlives_sigterm: bool, meanwhile: Callable[[], object]
) -> Iterator[None]:
    """Changes how a node that is made in this block starts its processes.

    Ray starts them, and then looks once a second whether they are up. This calls `meanwhile` in
    that gap, and then looks more often.

    They get process groups of their own. A signal to the driver's group, as `timeout` sends, then
    leaves the trials alive until they have saved. With `outlives_sigterm`, so does one to each.
    """
    from ray._private import services
    from ray._private.node import Node

    start, popen = Node.start_ray_processes, services.ConsolePopen

    def in_own_group(command: list[str], **options: Any) -> Any:
        command = _with_stand_ins(command, stand_ins) if stand_ins else command
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * outlives_sigterm)
        try:
            process = popen(command, process_group=0, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if outlives_sigterm:
            process.terminate = process.kill
        return process

    def start_and_wait(node: Node) -> None:
        if stand_ins:
            _announce_agents(node, stand_ins.runtime_env_port)
        start(node)
        meanwhile()
        deadline = time.monotonic() + _NODE_START_SECONDS
        while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.02)

    with (
        mock.patch.object(Node, "start_ray_processes", start_and_wait),
        mock.patch.object(services, "ConsolePopen", in_own_group),
        without_rays_signal_handlers(),
    ):
        yield


class NodeSetup(NamedTuple):
    """What a node of packtune's own has, and how it starts. `host` is None for loopback."""

    cpus: int
    gpus: int
    memory: int | None
    object_store_memory: int
    folder: str
    host: str | None
    stand_ins: StandIns | None
    outlives_sigterm: bool


def start_local_ray(
    setup: NodeSetup, import_path: list[str], meanwhile: Callable[[], object]
) -> None:
    """`ray.init` for a new Ray with its head here. Its workers search `import_path` for modules."""
    import ray

    # Each entry is put in front of those before it.
    job = ray.job_config.JobConfig(_py_driver_sys_path=import_path[::-1])
    with (
        _starting_a_node(setup.stand_ins, setup.outlives_sigterm, meanwhile),
        # Ray would store the command line, which may hold a secret or bytes that are not UTF-8.
        mock.patch("ray._private.utils.get_entrypoint_name", return_value="packtune"),
    ):
        ray.init(
            "local",
            job_config=job,
            num_cpus=setup.cpus,
            num_gpus=setup.gpus,
            object_store_memory=setup.object_store_memory,
            include_dashboard=False,
            _memory=setup.memory,
            _temp_dir=setup.folder,
            _node_ip_address=setup.host,
        )


@contextlib.contextmanager
def joining_node(setup: NodeSetup, head: str) -> Iterator[str]:
    """Run a further node of the Ray at `head`, on ports that the system picks. Yields its id."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    params = RayParams(
        gcs_address=head,
        node_ip_address=setup.host,
        num_cpus=setup.cpus,
        num_gpus=setup.gpus,
        memory=setup.memory,
        object_store_memory=setup.object_store_memory,
        temp_dir=setup.folder,
        min_worker_port=0,
        max_worker_port=0,
    )
    with _starting_a_node(setup.stand_ins, setup.outlives_sigterm, lambda: None):
        node = Node(params, head=False, shutdown_at_exit=False)
    try:
        yield node.node_id
    finally:
        node.kill_all_processes(check_alive=False)


def forget_token() -> None:
    """Have Ray read its token and its settings again, which it keeps for the life of a process."""
    from ray._raylet import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()
    read_settings_again()


def trials_without_runtime_env() -> contextlib.AbstractContextManager[Any]:
    """Lets Tune's actors take workers that are forked, or that Ray has started in advance.

    Tune gives its actors a runtime env to pass on some variables, and each then needs a new Python.
    On a local Ray the workers have inherited those variables anyway.
    """
    import ray
    from ray.tune.execution.class_cache import _ActorClassCache

    return mock.patch.object(_ActorClassCache, "get", staticmethod(functools.cache(ray.remote)))


def tune_without_callback_tags() -> contextlib.AbstractContextManager[Any]:
    """Keeps Tune from spending a second importing MLflow and W&B for its usage statistics."""
    return mock.patch("ray.air._internal.usage.tag_callbacks")


def tune_surviving_any_ray_error() -> contextlib.AbstractContextManager[Any]:
    """Makes any error of Ray's end one trial, as the death of its actor.

    Tune ends the whole experiment on one that is neither a task's nor an actor's, such as a kill
    by the memory monitor.
    """
    from ray.air.execution._internal.actor_manager import RayActorManager
    from ray.exceptions import RayActorError, RayError, RayTaskError

    handle = RayActorManager._actor_task_failed

    def as_death(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        expected = isinstance(exception, RayActorError | RayTaskError)
        if isinstance(exception, RayError) and not expected:
            exception = RayActorError(error_msg=f"{type(exception).__name__}: {exception}")
        handle(manager, tracked_actor_task, exception)

    return mock.patch.object(RayActorManager, "_actor_task_failed", as_death)


def actor_of(trial: Any) -> Any:
    """The handle of a running Tune trial's actor."""
    return trial.temporary_state.ray_actor


def granted_gpu_ids() -> list[int | str]:
    """The cards that Ray assigned to this process, as the node names them. A driver has none."""
    import ray

    is_worker = ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    ids = ray.get_runtime_context().get_accelerator_ids()["GPU"] if is_worker else []
    return [int(card) if card.isdigit() else card for card in ids]


def held_gpu_positions() -> list[int]:
    """This worker's cards, as positions in Ray's list of the node's GPUs."""
    import ray

    held = ray.get_runtime_context().worker.core_worker.resource_ids()
    return sorted({index for name in held if name.startswith("GPU") for index, _ in held[name]})


class AutoscalerReport(NamedTuple):
    """What the cluster's autoscaler, v1 or v2, last said. Neither tells its node groups.

    `stamp` changes with each of its rounds, and is 0 before the first. `can_launch` is false on a
    hand-started cluster, whose autoscaler only watches. `launching` counts the nodes on their way,
    and `failing` says that some could not be started.
    """

    stamp: float
    can_launch: bool
    launching: int
    failing: bool = False


def autoscaler_report() -> AutoscalerReport:
    import ray
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    gcs = ray.get_runtime_context().worker.gcs_client
    status = GetClusterStatusReply.FromString(gcs.get_cluster_status())
    # KubeRay gives each node an instance id, and so does any other provider under v2.
    has_provider = any(node.instance_id for node in status.cluster_resource_state.node_states)
    if written := gcs.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None):
        v1 = json.loads(written)
        nodes = v1.get("autoscaler_report", {})
        # Where it only watches, v1 names a type after each node's id.
        has_types = any(
            not re.fullmatch("node_[0-9a-f]{56}", kind) for kind in nodes.get("active_nodes", ())
        )
        requested = sum(nodes.get("pending_launches", {}).values())
        launching = requested + len(nodes.get("pending_nodes", ()))
        groups = nodes.get("node_availability_summary", {}).get("node_availabilities", {})
        unavailable = any(not group["is_available"] for group in groups.values())
        failing = unavailable or bool(nodes.get("failed_nodes"))
        return AutoscalerReport(v1["time"], has_provider or has_types, launching, failing)
    v2 = status.autoscaling_state
    launching = sum(each.count for each in v2.pending_instance_requests) + len(v2.pending_instances)
    stamp = v2.last_seen_cluster_resource_state_version
    return AutoscalerReport(stamp, has_provider, launching, bool(v2.failed_instance_requests))


def literal_in_runtime_env(value: str) -> str:
    """Escape the value of a runtime env's variable, so that it reaches each process unchanged.

    Ray expands `$NAME` and `${NAME}`, and has no escape. But it then deletes each `${NAME}` that
    is not set, in one pass, so such a reference can keep a `$` apart from what follows it.
    """
    return re.sub(r"\$(?=[\w{])", "$${PACKTUNE_NEVER_SET}", value)


class _LiteralEnvironment:
    """Stands in for `os.environ`, with each value escaped for a runtime env."""

    def __contains__(self, name: str) -> bool:
        return name in os.environ

    def __getitem__(self, name: str) -> str:
        return literal_in_runtime_env(os.environ[name])


def trials_with_literal_variables() -> contextlib.AbstractContextManager[Any]:
    """Keeps Ray from expanding a `$` in the AWS credentials that Tune copies to its actors."""
    escaped = SimpleNamespace(environ=_LiteralEnvironment())
    return mock.patch("ray.tune.execution.class_cache.os", escaped)


def trials_with_variables(variables: dict[str, str]) -> contextlib.AbstractContextManager[Any]:
    """Adds to the runtime env of Tune's actors, which the actors that they start inherit."""
    return mock.patch.dict("ray.tune.execution.class_cache.DEFAULT_ENV_VARS", variables)


def jobs_server_ray_version(client: Any) -> str:
    return str(client._do_request("GET", "/api/version").json()["ray_version"])


class LearnerHooks:
    """Public names for what we need of RLlib's `TorchLearner`. List it first among the bases."""

    _params: dict[Any, Any]

    @property
    def trainable_weights(self) -> dict[Any, Any]:
        """The learner's parameters, under the same keys as its gradients."""
        return self._params

    @property
    def index_in_group(self) -> int:
        return getattr(self, "_learner_index", 0)

    @property
    def learning_thread(self) -> threading.Thread | None:
        """The thread in which APPO and IMPALA learn."""
        return getattr(self, "_learner_thread", None)

    @property
    def learning_thread_queues(self) -> list[Any]:
        return [vars(self)["_gpu_loader_in_queue"], vars(self)["_learner_thread_in_queue"]]

    def wait_for_thread_with(self, event: threading.Event) -> None:
        """Replace the event on which `update` waits for the learning thread."""
        self._agg_event = event

    def on_update_error(self, error: Exception) -> None:
        """Called in the thread that learns, before the error ends it."""

    def _update(self, batch: Any) -> Any:
        try:
            return super()._update(batch)  # type: ignore[misc]
        except Exception as error:
            self.on_update_error(error)
            raise


class EnvRunnerHooks:
    """Public names for what we need of `SingleAgentEnvRunner`. List it first among the bases."""

    def set_env_seed(self, seed: int) -> None:
        self._seed = seed

    def _try_env_step(self, actions: Any) -> Any:
        """Raise the env's own error, which RLlib hides behind one with no message."""
        try:
            return super()._try_env_step(actions)  # type: ignore[misc]
        except RuntimeError as error:
            raise (error.__cause__ or error) from None


class EncoderHooks:
    """Lets an RLlib encoder define `encode` in place of the private `_forward`."""

    encode: Callable[[dict[str, Any]], dict[str, Any]]

    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self.encode(inputs)


class CatalogHooks:
    """Lets an RLlib catalog define a static `encoder_config` in place of the private method."""

    encoder_config: Callable[[dict[str, Any]], Any]

    @classmethod
    def _get_encoder_config(cls, model_config_dict: dict[str, Any], **spaces: Any) -> Any:
        return cls.encoder_config(model_config_dict)


CONFIG_ATTRIBUTES = {
    "model_config": "_model_config",
    "train_batch_size_per_learner": "_train_batch_size_per_learner",
}
"""Where an `AlgorithmConfig` keeps the settings whose public names are computed."""


def given_batch_per_learner(config: Any) -> int | None:
    """`train_batch_size_per_learner` if the user set it. The public one fills in a default."""
    batch: int | None = config._train_batch_size_per_learner
    return batch


def callbacks_of_runner(runner: Any) -> list[Any]:
    """The callback objects of one of RLlib's env runners."""
    return list(getattr(runner, "_callbacks", ()))


def given_module_spec(config: Any) -> Any:
    return config._rl_module_spec
