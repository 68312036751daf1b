"""Envs that step in processes of their own."""

import contextlib

import psutil
import pytest

import packtune
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import learnt, tiny, train, training_for, wait_for, written

long = pytest.mark.long


@pytest.fixture(autouse=True)
def _leaves_no_process():
    yield
    assert not env_processes(psutil.Process().children(recursive=True))


def env_processes(among):
    alive = (each for each in among if is_running(each.pid))
    return [each for each in alive if "packtune.envs.processes.main" in each.cmdline()]


def by_seed(sweep):
    return sweep.runs.set_index("seed")


@pytest.mark.parametrize(
    ("env", "settings", "params"),
    [
        ("Menu", {"courses": 2}, {"action_mask": True}),
        pytest.param("Referee", {"space": "named"}, {"evaluation_interval": 1}, marks=long),
        pytest.param("batch_of", {"mode": "SAME_STEP", "kind": "CutAtTwo"}, {}, marks=long),
        pytest.param("normalised", {"records": True}, {"use_lstm": True}, marks=long),
        pytest.param("Screen", {"pixels": 36}, {"model": "nature_cnn"}, marks=long),
    ],
)
@pytest.mark.slow
def test_their_number_changes_no_id_and_no_bit_even_at_a_resume(tmp_path, env, settings, params):
    def sweep(out, processes, iterations):
        spec = tiny(params | {"num_env_processes": processes}, env=written(env), seeds=2)
        return train(spec | {"env_config": settings, "stop": {"iterations": iterations}}, out)

    for iterations, processes in enumerate([3, 0, 2], start=1):
        changing = sweep(tmp_path / "changing", processes, iterations)
    assert list(changing.runs["resumed"]) == ["exactly"] * 2
    assert learnt(changing).equals(learnt(sweep(tmp_path / "none", 0, 3)))


@pytest.mark.slow
def test_a_new_process_finds_the_classes_of_a_saved_env_and_its_wrapper(tmp_path):
    (tmp_path / "pole.py").write_text(
        "from gymnasium.envs.classic_control import CartPoleEnv\nclass Pole(CartPoleEnv): ..."
    )
    (tmp_path / "coat.py").write_text("import gymnasium\nclass Coat(gymnasium.Wrapper): ...")
    spec = tiny({"num_env_processes": 1}, env=f"{tmp_path}/pole.py:Pole")
    spec["wrappers"] = [f"{tmp_path}/coat.py:Coat"]
    for iterations in (1, 2):
        runs = train(spec | {"stop": {"iterations": iterations}}, tmp_path / "out").runs
    assert set(runs["resumed"]) == {"exactly"}, runs["notes"][0]


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("dies", "its env process was killed by SIGKILL"),
        pytest.param("exits", "its env process exited with 3", marks=long),
        pytest.param("raises", "RuntimeError: the pole snapped", marks=long),
        pytest.param("hangs", "did not answer for 1 s", marks=long),
        pytest.param("holds_the_gil", "did not answer for 1 s", marks=long),
    ],
)
@pytest.mark.slow
def test_a_fault_fails_its_own_run_though_others_share_the_process(tmp_path, fault, error):
    def sweep(victim, processes):
        spec = tiny({"num_env_processes": processes}, env=written("Crashing"), seeds=3)
        spec |= {"env_config": {"fault": fault, "victim": victim}, "recovery": {"stall_seconds": 1}}
        return by_seed(train(spec, tmp_path / str(victim)))

    struck, spared = sweep(victim=2, processes=2), sweep(victim=99, processes=0)
    assert list(struck["status"]) == ["finished", "failed", "finished"]
    assert error in struck.loc[2, "error"]
    assert list(struck["fingerprint"][[1, 3]]) == list(spared["fingerprint"][[1, 3]])


@pytest.mark.slow
def test_each_has_its_own_global_generator_and_what_it_started_ends_with_it(tmp_path):
    (root := tmp_path / "draws").mkdir()
    spec = tiny({"num_env_processes": 4}, env=written("Spawning"), env_config={"root": str(root)})
    train(spec, tmp_path / "out")
    pids, draws = zip(*((int(each.name), each.read_text()) for each in root.iterdir()), strict=True)
    assert len(set(draws)) == len(draws) == 4
    wait_for(lambda: not any(map(is_running, pids)), seconds=10)


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@long
def test_processes_that_are_killed_between_steps_cost_no_run(tmp_path):
    spec = tiny({"num_env_processes": 2}, env=written("Short"), seeds=2)
    training = training_for(spec, tmp_path / "struck")
    training.advance(1e-9)
    (launcher,) = env_processes(psutil.Process().children())
    forked = [each.pid for each in launcher.children()]
    launcher.kill()
    wait_for(lambda: not any(map(is_running, forked)), seconds=10)
    training.advance(float("inf"))
    training.close(save=False)
    assert learnt(packtune.load(tmp_path / "struck")).equals(learnt(train(spec, tmp_path / "calm")))


def test_the_planner_reserves_their_cpus():
    def at_once(**params):
        spec = tiny(params, env=written("Short"), seeds=16, packing={"max_stack": 1})
        return packtune.plan(spec, cpus=16).concurrent_trials

    assert at_once() == 16
    assert at_once(num_env_processes=4) == 4
    assert at_once(num_env_processes=4, num_cpus_per_env_process=0.5) == 8
    assert at_once(num_env_processes=64) == 4, "a trial has only four envs"


def test_plan_hints_at_them_only_where_a_step_is_slow():
    def plan(seconds, **params):
        spec = tiny(params, env=written("Waiting"), env_config={"seconds": seconds})
        return str(packtune.plan(spec, cpus=4))

    assert "set num_env_processes 4" in plan(0.01)
    assert "since it mostly waits" in plan(0.01)
    assert "set num_env_processes" not in plan(0.01, num_env_processes=2)
    assert "num_env_processes" not in str(packtune.plan(tiny(env=written("Short")), cpus=4))


def test_they_are_refused_where_they_would_do_nothing():
    with pytest.raises(BadInput, match=r"num_env_processes.*needs the fused engine"):
        prepare(tiny({"num_env_processes": 2}, engine="rllib"))
    with pytest.raises(BadInput, match="num_env_processes"):
        prepare(tiny({"num_env_processes": 2}, env="packtune/Pendulum-v1"))
