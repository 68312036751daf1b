"""Marks and orders the tests, keeps them apart, and starts the shared Ray.

`pytest --markers` explains the marks.
"""

import contextlib
import gc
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
from packtune.process_state import importing
from packtune.resources.machines.nodes import Node
from tests.compilers.builds import BUILDS
from tests.isolation import disown_test_files, users_code_forgotten, variables_restored
from tests.long_slice import SLICES, mark_long_cases, slice_for

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Tests in these folders start Rays of their own, in other processes.
OWN_RAY = ("commands", "on_cluster")
LONG_TIMEOUT_SECONDS = 1800
MARKS = (
    "very_long: a test of about a minute or more, which no slice holds; `make long` runs it",
    "long_except(*ids): all cases of this test are long, but for those with these ids",
)
_shared_ray = None


def pytest_addoption(parser):
    parser.addoption(
        "--long-slice",
        metavar="COMMIT",
        help=f"of the long tests, run only the one in {SLICES} that this hash chooses",
    )
    parser.addoption(
        "--kernels",
        choices=BUILDS,
        help="build the C kernels in this way, and not with `cc`; other processors are emulated",
    )


def pytest_configure(config):
    # Tests that are started within a Slurm job must not plan for it.
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH_"))]:
        del os.environ[name]
    for mark in MARKS:
        config.addinivalue_line("markers", mark)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Among so many libraries, the garbage collector would take an eighth of the tests' time."""
    gc.set_threshold(20_000)
    with importing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    if isinstance(cases := (yield), list) and cases:
        mark_long_cases(cases)
    return cases


def pytest_itemcollected(item):
    if item.path.parent.name in OWN_RAY:
        item.add_marker("own_ray")
    elif item.path.parent.name == "on_ray":
        item.add_marker("ray")
    if item.get_closest_marker("very_long"):
        item.add_marker("long")
    if is_long := item.get_closest_marker("long"):
        item.add_marker(pytest.mark.timeout(LONG_TIMEOUT_SECONDS))
    # A group runs in one process, so each Ray and each file's fixtures are made once.
    if item.get_closest_marker("ray"):
        item.add_marker(pytest.mark.xdist_group("ray"))
    elif item.path.parent.name == "on_cluster":
        item.add_marker(pytest.mark.xdist_group("cluster"))
    elif not is_long:
        item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


def pytest_collection_modifyitems(config, items):
    if (commit := config.getoption("long_slice")) is not None:
        long = [item for item in items if item.get_closest_marker("long")]
        chosen = slice_for(commit, long)
        config.hook.pytest_deselected(items=[item for item in long if item not in chosen])
        # They go first, so that no worker is still in a drill when the other has finished.
        items[:] = [*chosen, *(item for item in items if not item.get_closest_marker("long"))]
    if on_ray := [item for item in items if item.get_closest_marker("ray")]:
        first = items.index(on_ray[0])
        items[first:] = on_ray + [x for x in items[first:] if not x.get_closest_marker("ray")]


@pytest.fixture(scope="session", autouse=True)
def _quick_and_tidy_process(tmp_path_factory):
    """Libraries leave temporary files behind. No test loses power, so none waits for the disk."""
    tmp_path_factory.getbasetemp()  # It outlasts the session, so it must not lie in the one below.
    # Sockets lie there too, and they need a short path.
    folder = tempfile.TemporaryDirectory(prefix="pt-", ignore_cleanup_errors=True)
    with folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder.name)
        patch.setattr(tempfile, "tempdir", folder.name)
        patch.setattr(os, "fsync", lambda _: None)
        disown_test_files()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # The first trial would, for all later tests.
        yield
        _end_shared_ray()


@pytest.fixture(scope="session", autouse=True)
def _kernels_as_asked(pytestconfig):
    name = pytestconfig.getoption("kernels")
    with BUILDS[name].in_use() if name else contextlib.nullcontext():
        yield


@pytest.fixture(scope="module", autouse=True)
def _forget_a_files_code(tmp_path_factory):
    with users_code_forgotten(tmp_path_factory.getbasetemp()):
        yield


@pytest.fixture(autouse=True)
def _apart_from_other_tests(request, tmp_path_factory):
    if request.node.get_closest_marker("ray") and not _shared_ray:
        _start_shared_ray()
    with variables_restored(), users_code_forgotten(tmp_path_factory.getbasetemp()):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """A test without the mark would otherwise plan for the shared Ray, and inherit its settings."""
    try:
        return (yield)
    finally:
        if not (nextitem and nextitem.get_closest_marker("ray")):
            _end_shared_ray()


def _start_shared_ray():
    """One Ray in this process for the tests marked `ray`: 12 logical CPUs and one logical GPU."""
    from packtune.engines.registry import ENGINES

    global _shared_ray
    machine = Node("tests", cpus=12, gpus=1, memory=16 * GIB, simulated=True)
    modules = [module for engine in ENGINES.values() for module in engine.trial_imports]
    with contextlib.ExitStack() as started:
        started.enter_context(embedded_ray(machine, trial_imports=modules))
        started.enter_context(_quick_connectors())
        _shared_ray = started.pop_all()


def _end_shared_ray():
    global _shared_ray
    running, _shared_ray = _shared_ray, None
    if running:
        running.close()


def _quick_connectors():
    """Each RLlib connector reads the whole call stack to find its caller, which under pytest takes
    seconds for an algorithm. This gives it the caller alone."""

    def stack():
        return [None, SimpleNamespace(frame=sys._getframe(2))]

    quick = SimpleNamespace(stack=stack, getargvalues=inspect.getargvalues)
    return mock.patch("ray.rllib.connectors.connector_v2.inspect", quick)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """For a library that writes to the working folder, as MuJoCo does with its warnings."""
    monkeypatch.chdir(tmp_path)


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
