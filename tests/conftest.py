"""Marks tests by their folders, and starts the shared Ray. pyproject.toml explains the marks."""

import inspect
import os
import sys
import tempfile
import uuid
from types import SimpleNamespace
from unittest import mock

# Before Ray is imported: a stray Ray call must raise, and not start a default Ray.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
# Before Triton is imported, which torch may do: its kernels then run on the CPU.
os.environ["TRITON_INTERPRET"] = "1"
# Before onnxruntime is imported: it otherwise sends usage data to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The key that signs the tests' folders is not the user's. A test's subprocesses share it.
os.environ["XDG_CONFIG_HOME"] = os.path.join(tempfile.gettempdir(), f"packtune-tests-{os.getuid()}")

import pytest
from hypothesis import settings

from packtune.cluster.embedded.start import embedded_ray
from packtune.hyperparameters.values import GIB
from packtune.resources.machines.nodes import Node
from tests.long_slice import SLICES, slice_for

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Tests in these folders start Rays of their own, in other processes.
OWN_RAY = ("commands", "on_cluster")
LONG_TIMEOUT_SECONDS = 1800


def pytest_addoption(parser):
    parser.addoption(
        "--long-slice",
        metavar="COMMIT",
        help=f"of the long tests, run only the one in {SLICES} that this hash chooses",
    )


def pytest_collection_modifyitems(config, items):
    if (commit := config.getoption("long_slice")) is None:
        return
    long = [item for item in items if item.get_closest_marker("long")]
    chosen = slice_for(commit, long)
    config.hook.pytest_deselected(items=[item for item in long if item not in chosen])
    # They go first, so that no worker is still in a drill when the other has finished.
    items[:] = [*chosen, *(item for item in items if not item.get_closest_marker("long"))]


def pytest_itemcollected(item):
    if item.path.parent.name in OWN_RAY:
        item.add_marker("own_ray")
    elif item.path.parent.name == "on_ray":
        item.add_marker("ray")
    # A group runs in one process, so each Ray that tests share is started once.
    if item.get_closest_marker("ray"):
        item.add_marker(pytest.mark.xdist_group("ray"))
    elif item.path.parent.name == "on_cluster":
        item.add_marker(pytest.mark.xdist_group("cluster"))
    if item.get_closest_marker("long"):
        item.add_marker(pytest.mark.timeout(LONG_TIMEOUT_SECONDS))


@pytest.fixture(scope="session")
def shared_ray():
    """One Ray in this process for all tests: 12 logical CPUs and one logical GPU."""
    from packtune.engines.registry import ENGINES

    machine = Node("tests", cpus=12, gpus=1, memory=16 * GIB, simulated=True)
    modules = [module for engine in ENGINES.values() for module in engine.trial_imports]
    with embedded_ray(machine, trial_imports=modules), _quick_connectors():
        yield


def _quick_connectors():
    """Each RLlib connector reads the whole call stack to find its caller, which under pytest takes
    seconds for an algorithm. This gives it the caller alone."""

    def stack():
        return [None, SimpleNamespace(frame=sys._getframe(2))]

    quick = SimpleNamespace(stack=stack, getargvalues=inspect.getargvalues)
    return mock.patch("ray.rllib.connectors.connector_v2.inspect", quick)


@pytest.fixture(autouse=True)
def _shared_ray_where_marked(request):
    if request.node.get_closest_marker("ray"):
        request.getfixturevalue("shared_ray")


@pytest.fixture
def gpu_path(monkeypatch):
    """Trials in this process run a GPU's code on the CPU, with Triton's kernels interpreted."""
    monkeypatch.setenv("PACKTUNE_GPU_PATH", "1")


@pytest.fixture
def trials_in_this_process(monkeypatch):
    """Stands in for Tune, so that the whole driver runs without the seconds of an actor's start."""
    monkeypatch.setattr("packtune.cluster.tune_experiment.run_trials", _run_trials)


@pytest.fixture
def without_ray(monkeypatch, trials_in_this_process):
    """Lets the whole driver run on this machine's CPUs, and starts no Ray for it."""
    monkeypatch.setattr("packtune.cluster.connection.ray_is_running", lambda: False)
    monkeypatch.setattr("packtune.cluster.connection.Cluster.start", lambda *_: None)


def _run_trials(dispatcher):
    from packtune.worker.work import start_work

    while not dispatcher.finished:
        trial_id = uuid.uuid4().hex[:8]
        # The rerun check asks for another process.
        with mock.patch("packtune.worker.training._PROCESS", trial_id):
            trial_spec = dispatcher.admit(trial_id).trial_spec
            training = start_work(trial_spec, trial_id)
        while not training.done and not dispatcher.halted:
            training.advance(1e-9)
            if trial_spec.matches:
                dispatcher.reported(trial_id, training.report())
        if has_ended := training.done:
            dispatcher.ended(trial_id, None)
        training.close(save=not has_ended)


@pytest.fixture(autouse=True)
def _forget_a_tests_own_modules(tmp_path_factory):
    """A worker is a new process. This one would count an earlier test's files as a run's code."""
    path, known = list(sys.path), set(sys.modules)
    yield
    temporary = str(tmp_path_factory.getbasetemp())
    for name in sys.modules.keys() - known:
        if str(vars(sys.modules[name]).get("__file__")).startswith(temporary):
            del sys.modules[name]
    sys.path[:] = [place for place in sys.path if place in path or not place.startswith(temporary)]
