"""A measurement for `num_gpus: auto`, of a made-up trainer on a made-up card and clock."""

import threading
from types import SimpleNamespace

import pytest

from packtune.engines.trainer import Allocation
from packtune.hyperparameters.values import GIB
from packtune.sweeps.preparation.preparing import prepare
from packtune.worker import measuring
from packtune.worker.jobs import Job, TrialSpec
from packtune.worker.work import start_work
from tests.helpers import tiny


class Card:
    """A trainer, with its card and clock. Iterations take 0.1 s, but for those in `compiles`.

    As NVML does at its slowest, the card reports its load in the last whole second that has ended.
    """

    warm_up_iterations, works_ahead = 2, False

    def __init__(self):
        self.now, self.load, self.compiles = 0.5, 0.8, {1: 23.0}
        self.facts = {"role": "main", "card": "H100", "card_uuid": "GPU-0", "peak_gpu_memory": GIB}
        self._busy, self._was_read = [], threading.Condition()

    def start(self, *given):
        self._iterations = 0
        return self

    def iterate(self):
        self._iterations += 1
        began, self.now = self.now, self.now + self.compiles.get(self._iterations, 0.1)
        self._busy += [] if self._iterations in self.compiles else [(began, self.now)]
        if any(each.name == "card load" for each in threading.enumerate()):
            with self._was_read:
                self._was_read.wait()
        return {}

    def read(self, uuid):
        with self._was_read:
            self._was_read.notify()
        end = int(self.now)
        busy = sum(max(min(b, end) - max(a, end - 1), 0) for a, b in self._busy)
        return self.load and self.load * busy

    def actors(self):
        return [self.facts]

    def close(self):
        pass


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(measuring, "start_trainer", card.start)
    monkeypatch.setattr(measuring, "card_load", card.read)
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: card.now))
    monkeypatch.setattr(measuring, "_READING_SECONDS", 1e-4)
    return card


def reports(seeds=1):
    prepared = prepare(tiny(seeds=seeds))
    jobs = tuple(Job(run, prepared.spec.stop) for run in prepared.runs)
    trial_spec = TrialSpec(jobs, Allocation(), "", prepared.spec.recovery, GIB, measure=True)
    work = start_work(trial_spec, "trial")
    while not work.done:
        work.advance(0)
        yield work.report()
    work.close(save=False)


def cost():
    return list(reports())[-1]["cost"]


def test_the_load_is_read_only_once_nvml_has_sampled_the_timed_iterations(card):
    measured = cost()
    assert (measured.load, measured.seconds) == pytest.approx((0.8, 0.1))


@pytest.mark.parametrize("load", [None, 0], ids=["not reported", "always idle"])
def test_an_unknown_load_counts_as_full(card, load):
    card.load = load
    assert cost().at_work(trials=8, cards=1) == 1


def test_a_trial_without_a_card_loads_none_and_does_not_wait_for_a_reading(card):
    card.facts["card"] = None
    assert cost().at_work(trials=8, cards=1) == 8
    assert card.now < 25


@pytest.mark.parametrize("late", [3, 4, 20])
def test_an_iteration_that_compiles_late_is_in_neither_the_time_nor_the_load(card, late):
    card.compiles[late] = 9.0
    measured = cost()
    assert (measured.load, measured.seconds) == pytest.approx((0.8, 0.1))


def test_an_iteration_that_the_card_had_done_ahead_is_not_timed(card):
    card.works_ahead, card.load, card.compiles[3] = True, None, 0.001
    assert cost().seconds == pytest.approx(0.1)


def test_it_ends_though_iterations_keep_compiling(card):
    card.compiles = dict.fromkeys(range(5, 10**5, 5), 2.0)
    assert cost().load == 1


def test_the_driver_hears_of_each_warm_up_before_it_begins(card):
    said = [(report.get("compiling"), card.now) for report in reports(seeds=4)]
    assert [each for each, _ in said] == [True, False, True, False, None]
    assert [round(now) for _, now in said[:4]] == [0, 24, 24, 47]


@pytest.mark.parametrize(("of_jax", "needed"), [(GIB // 4, 1.5 * GIB), (GIB, 2 * GIB)])
def test_with_jax_a_share_must_hold_twice_what_the_larger_library_takes(card, of_jax, needed):
    card.facts["peak_jax_memory"] = of_jax
    assert cost().memory == needed


def test_a_real_stack_is_measured():
    measured = list(reports(seeds=2))[-1]["cost"]
    assert measured.steps == pytest.approx(tiny()["params"]["train_batch_size"], rel=0.1)
    assert measured.load == 0
