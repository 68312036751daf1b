"""Ray's private names are used in one file, and each of them is still there."""

import ast
import importlib
import inspect
import os
import pkgutil
import re
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from packtune import ray_compat
from tests.test_architecture import SOURCES

# What ray_compat.py uses, by the module, class or function that has it.
PRIVATE_NAMES = {
    "ray:init": ("_memory", "_temp_dir", "_node_ip_address"),
    "ray.job_config:JobConfig": ("_py_driver_sys_path",),
    "ray._private.auto_init_hook": ("enable_auto_connect",),
    "ray._private.node:Node": (
        "start_api_server",
        "start_monitor",
        "start_ray_processes",
        "get_gcs_client",
        "kill_all_processes",
        "get_session_dir_path",
        "node_id",
        "_ray_params",
    ),
    "ray._private.parameter:RayParams": ("runtime_env_agent_port", "min_worker_port", "temp_dir"),
    "ray._raylet": (
        "persist_port",
        "METRICS_AGENT_PORT_NAME",
        "METRICS_EXPORT_PORT_NAME",
        "DASHBOARD_AGENT_LISTEN_PORT_NAME",
    ),
    "ray._raylet:AuthenticationTokenLoader": ("instance", "reset_cache"),
    "ray._raylet:Config": ("initialize",),
    "ray._raylet:InnerGcsClient": ("get_all_node_info", "get_cluster_status", "internal_kv_get"),
    "ray._private.ray_constants": (
        "ENABLE_RAY_CLUSTER",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV",
        "DEBUG_AUTOSCALING_STATUS",
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER",
    ),
    "ray.core.generated.autoscaler_pb2": ("GetClusterStatusReply",),
    "ray._private.services": ("ConsolePopen", "RAY_PATH"),
    "ray._private.utils": (
        "get_dashboard_dependency_error",
        "get_entrypoint_name",
        "set_sigterm_handler",
    ),
    "ray.runtime_context:RuntimeContext": ("worker",),
    "ray._private.worker:Worker": ("mode",),
    "ray._private.worker:connect": ("core_worker", "gcs_client"),
    "ray._raylet:CoreWorker": ("resource_ids",),
    "ray.air._internal.usage": ("tag_callbacks",),
    "ray.tune.execution.class_cache": ("os", "DEFAULT_ENV_VARS"),
    "ray.air.execution._internal.actor_manager:RayActorManager": ("_actor_task_failed",),
    "ray.tune.execution.class_cache:_ActorClassCache": ("get",),
    "ray.tune.experiment.trial:Trial": ("temporary_state",),
    "ray.tune.experiment.trial:_TemporaryTrialState": ("ray_actor",),
    "ray.job_submission:JobSubmissionClient": ("_do_request",),
    "ray.rllib.algorithms.algorithm_config:AlgorithmConfig": (
        "_model_config",
        "_rl_module_spec",
        "_train_batch_size_per_learner",
    ),
    "ray.rllib.core.learner.torch.torch_learner:TorchLearner": (
        "_params",
        "_update",
        "_learner_index",
    ),
    "ray.rllib.algorithms.impala.impala_learner:IMPALALearner": (
        "_agg_event",
        "_learner_thread",
        "_gpu_loader_in_queue",
        "_learner_thread_in_queue",
    ),
    "ray.rllib.env.single_agent_env_runner:SingleAgentEnvRunner": (
        "_seed",
        "_try_env_step",
        "_callbacks",
    ),
    "ray.rllib.env.multi_agent_env_runner:MultiAgentEnvRunner": ("_callbacks",),
    "ray.rllib.utils.serialization": ("_deserialize_ndarray",),
    "ray.rllib.core.models.base:Encoder": ("_forward",),
    "ray.rllib.core.models.catalog:Catalog": ("_get_encoder_config",),
}
# These are ours, or belong to named tuples, ctypes, torch or ruamel.
NOT_RAYS = {
    "_columns",
    "_on_env",
    "_asdict",
    "_spec",
    "_manifest",
    "_picture",
    "_fields",
    "_fields_",
    "_replace",
    "_exit",
    "_pytree",
    "_version",
    "_lazy_call",
    "_send",
}
NOT_RAYS |= {"_BatchNorm", "_DropoutNd", "_width", "_autoreset_envs", "_getframe"}
NOT_RAYS |= {"_forward_pre_hooks"}
NOT_RAYS |= {"_copies", "_remove_borrowed", "_allow_val_change"}
NOT_RAYS |= {"_C", "_cdata", "_schema", "_python_dispatch", "_force_original_view_tracking"}
NOT_RAYS |= {"_functorch", "_add_batch_dim", "_remove_batch_dim"}
NOT_RAYS |= {"_vmap_increment_nesting", "_vmap_decrement_nesting"}
NOT_RAYS |= {"_hold", "_make", "_played", "_spaces", "_resumes_exactly"}
NOT_RAYS |= {"_with_own_state", "_with_way_of_saving"}
NOT_RAYS |= {"_cuda_beginAllocateToPool", "_cuda_endAllocateToPool", "_cuda_releasePool"}
NOT_RAYS |= {"_env", "_foreach_copy_", "_generators", "_kind"}
LISTED = [(owner, name) for owner, names in PRIVATE_NAMES.items() for name in names]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def has(owner, name):
    """As an attribute, as one that its methods set, or as a keyword argument."""
    if hasattr(owner, name):
        return True
    parts = inspect.getmro(owner) if inspect.isclass(owner) else [inspect.unwrap(owner)]
    source = "".join(inspect.getsource(each) for each in parts if is_rays_python(each))
    return bool(
        re.search(
            rf"(self|worker)\.{name}\b[^=\n]*=|[ (]{name}: |kwargs\.pop\(\s*\"{name}\"", source
        )
    )


def is_rays_python(thing):
    module = inspect.getmodule(thing)
    return module.__name__.startswith("ray.") and module.__file__.endswith(".py")


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name"), LISTED)
def test_ray_still_has(owner, name):
    assert has(pkgutil.resolve_name(owner), name), f"{owner} has no {name}: mend ray_compat.py"
    assert not has(pkgutil.resolve_name(owner), f"{name}_renamed")


def private_names_in(source):
    """Private names that are imported, passed as keywords, or used of another object than self."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in (
            "self",
            "cls",
        ):
            names.add(node.attr)
        elif isinstance(node, ast.keyword):
            names.add(node.arg or "")
        elif isinstance(node, ast.alias | ast.ImportFrom):
            names.update((node.name if isinstance(node, ast.alias) else node.module).split("."))
        elif isinstance(node, ast.Constant) and str(node.value).startswith("ray."):
            names.update(re.split("[.:]", node.value))
    return set(filter(is_private, names)) - NOT_RAYS


def test_no_other_module_reaches_for_a_private_name():
    found = {module: private_names_in(source) for module, source in SOURCES.items()}
    assert {module for module, names in found.items() if names} == {"packtune.ray_compat"}
    listed = set(re.findall(r"\w+", repr(PRIVATE_NAMES)))
    assert found["packtune.ray_compat"] <= listed


@pytest.mark.slow
def test_no_subclass_of_rays_shares_a_private_name_with_its_base():
    """That would be to use it, or to overwrite it by accident."""
    checked = 0
    for module in [
        name for name, source in SOURCES.items() if re.search("^from ray", source, re.M)
    ]:
        for ours in vars(importlib.import_module(module)).values():
            if inspect.isclass(ours) and ours.__module__ == module:
                used = set(re.findall(r"(?:self\.|def |cls\.)(_[a-z]\w*)", inspect.getsource(ours)))
                for base in filter(is_rays_python, ours.__bases__):
                    checked += 1
                    assert [name for name in used if has(base, name)] == [], ours
    assert checked >= 8


@pytest.mark.slow
@given(
    st.lists(st.sampled_from([*"${}\\ \né_a", "SET", "UNSET", "${SET}", "${UNSET}"])).map("".join)
)
@example("$SET ${SET} ${UNSET} $${PACKTUNE_NEVER_SET} ${a$SET}")
def test_an_escaped_value_survives_rays_expansion(value):
    from ray._private.utils import update_envs

    with mock.patch.dict(os.environ, SET="expanded"):
        update_envs({"PLAIN": "$SET", "ESCAPED": ray_compat.literal_in_runtime_env(value)})
        assert (os.environ["PLAIN"], os.environ["ESCAPED"]) == ("expanded", value)
