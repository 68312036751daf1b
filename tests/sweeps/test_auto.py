"""What the driver does for `num_gpus: auto`, on a made-up machine with made-up trials."""

import time
import uuid

import pytest

import packtune
from packtune.hyperparameters.values import GIB, MIB
from packtune.resources.bundles import ONE
from packtune.resources.costs import TrialCost
from packtune.resources.machines.nodes import Node
from packtune.store.folder import Folder
from packtune.sweeps.scheduling import auto
from tests.helpers import scripted_record, tiny

SPEC = tiny({"num_gpus": "auto"}, seeds=32, stop={"iterations": 100_000, "reward": 1, "window": 1})
EVEN = {"cpu": TrialCost(0, 0, 0, 0.008), "gpu": TrialCost(0, MIB, 0, 0.001, load=1)}
CARD_WINS = EVEN | {"gpu": TrialCost(0, MIB, 0.001, 0, load=1)}


class Machine:
    """Nine cores and a card. A measurement whose cost is None never ends, and 'fails' fails."""

    def __init__(self):
        self.costs, self.measured, self.trials_left = EVEN, [], float("inf")

    def run_trials(self, dispatcher):
        hanging = []
        while request := dispatcher.admit(trial_id := uuid.uuid4().hex):
            trial_spec = request.trial_spec
            kind = "gpu" if trial_spec.allocation.share else "cpu"
            if not trial_spec.measure:
                self.train(trial_spec, trial_id)
            elif self.costs[kind] is None:
                hanging.append(trial_id)
                self.hanging = trial_id
                self.wait_in_vain(dispatcher)
                continue
            elif self.costs[kind] != "fails":
                self.measured.append(kind)
                dispatcher.reported(trial_id, {"cost": self.costs[kind]})
            dispatcher.ended(trial_id, None)
        for trial_id in hanging:
            dispatcher.ended(trial_id, None)

    def train(self, trial_spec, trial_id):
        if not self.trials_left:
            raise KeyboardInterrupt
        self.trials_left -= 1
        for job in trial_spec.jobs:
            record = scripted_record(job.run, [1.0])
            record.trial_id, record.ended = trial_id, time.time()
            record.gpu_share = trial_spec.allocation.share / ONE
            Folder(trial_spec.location).write_record(record)


@pytest.fixture
def machine(without_ray, monkeypatch, tmp_path):
    machine, node = Machine(), Node("node", 9, 1, gpu_memory=80 * GIB)
    monkeypatch.setattr("packtune.cluster.tune_experiment.run_trials", machine.run_trials)
    monkeypatch.setattr("packtune.cluster.connection.granted_machine", lambda *_: node)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return machine


def cpu_seeds(out, *overrides, rerun=0):
    runs = packtune.run(SPEC, out, overrides=overrides).runs
    assert set(runs["status"]) == {"finished"}
    return sorted(set(runs["seed"][(runs["gpu_share"] == 0) & (runs["rerun"] == rerun)]))


def forget_costs(tmp_path):
    for path in tmp_path.glob("cache/packtune/costs/*"):
        path.write_text("{")


def test_it_measures_both_once_and_remembers_for_the_next_sweep(machine, tmp_path, capsys):
    assert cpu_seeds(tmp_path / "first") == list(range(17, 33))
    assert "puts 16 runs on the CPUs to end the sweep sooner" in capsys.readouterr().err
    machine.costs = CARD_WINS
    assert cpu_seeds(tmp_path / "second", "lr=0.1") == list(range(17, 33))
    assert machine.measured == ["gpu", "cpu"]
    assert cpu_seeds(tmp_path / "other shape", "num_epochs=3") == []
    forget_costs(tmp_path)
    assert cpu_seeds(tmp_path / "third") == []
    assert machine.measured == ["gpu", "cpu"] * 3


def test_a_resume_a_new_config_and_a_rerun_keep_the_choice(machine, tmp_path):
    machine.trials_left = 0
    with pytest.raises(KeyboardInterrupt):
        cpu_seeds(tmp_path / "out", "lr={grid: [0.1]}")
    forget_costs(tmp_path)
    machine.costs, machine.trials_left = CARD_WINS, float("inf")
    assert cpu_seeds(tmp_path / "out", "lr={grid: [0.1]}") == list(range(17, 33))
    more = ["lr={grid: [0.1, 0.2]}", "seeds=64", "checks.reruns=1"]
    runs = packtune.run(SPEC, tmp_path / "out", overrides=more).runs
    assert len(runs) == 2 * 64 * 2
    assert list(runs["gpu_share"] == 0) == list(runs["seed"].between(17, 32))


def test_a_run_that_began_without_a_card_stays_without_unless_given_a_share(machine, tmp_path):
    cpu_seeds(tmp_path / "out", "num_gpus=0", "seeds=2")
    machine.costs = CARD_WINS
    assert cpu_seeds(tmp_path / "out", "checks.reruns=1", rerun=1) == [1, 2]
    assert cpu_seeds(tmp_path / "out", "checks.reruns=2", "num_gpus=1", rerun=2) == []


def test_a_short_sweep_measures_nothing(machine, tmp_path):
    assert len(cpu_seeds(tmp_path / "out", "stop.iterations=100")) == 32
    assert machine.measured == []


def test_a_failed_measurement_leaves_the_estimate(machine, tmp_path):
    machine.costs = {"gpu": TrialCost(0, MIB, 100, 0), "cpu": "fails"}
    assert len(cpu_seeds(tmp_path / "out")) == 32


def test_it_stops_waiting_for_a_measurement_after_a_tenth_of_the_time(
    machine, tmp_path, monkeypatch
):
    """The card alone takes 20 s to start and 100 s to train."""
    machine.costs, now = CARD_WINS | {"cpu": None}, [0.0]
    monkeypatch.setattr(auto, "monotonic", lambda: now[0])

    def wait_in_vain(dispatcher):
        now[0] = 11.9
        dispatcher.tick()
        assert dispatcher.admit("too early") is None
        now[0] = 12.1
        dispatcher.tick()

    machine.wait_in_vain = wait_in_vain
    assert cpu_seeds(tmp_path / "out") == []
    assert now == [12.1]


@pytest.mark.parametrize(("compiles_for", "waits_until"), [(23, 35), (10_000, 612)])
def test_the_time_that_a_measurement_compiles_is_not_counted_unless_it_hangs(
    machine, tmp_path, monkeypatch, compiles_for, waits_until
):
    """As above, measuring may take 12 s."""
    machine.costs, now = CARD_WINS | {"cpu": None}, [0.0]
    monkeypatch.setattr(auto, "monotonic", lambda: now[0])

    def wait_in_vain(dispatcher):
        dispatcher.reported(machine.hanging, {"compiling": True})
        while not dispatcher._queue.has_waiting:
            now[0] += 1
            if now[0] == compiles_for:
                dispatcher.reported(machine.hanging, {"compiling": False})
            dispatcher.tick()

    machine.wait_in_vain = wait_in_vain
    assert cpu_seeds(tmp_path / "out") == []
    assert now[0] == pytest.approx(waits_until, abs=1)
