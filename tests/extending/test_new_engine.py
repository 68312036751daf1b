"""An engine and a search method that packtune knows only through their registries."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import packtune
from packtune.engines.base import Engine, Unsupported
from packtune.engines.devices import set_up_device
from packtune.engines.registry import ENGINES
from packtune.engines.trainer import IterationResult
from packtune.hyperparameters.values import GIB
from packtune.search_spaces.configs import Footprint
from packtune.sweeps.searches.listed import GridSearch
from packtune.sweeps.searches.registry import SEARCH_METHODS
from tests.helpers import render, tiny


class RandomPlay:
    """A trainer that learns nothing. Its episodes score the run's learning rate."""

    warm_up_iterations, works_ahead, reports_tables = 0, False, False

    def __init__(self, run):
        self.run, self.inexact, self.notes = run, {}, ["it only pretended"]
        self.process = set_up_device(0, False)

    def iterate(self):
        return {self.run.key: IterationResult(10, [(self.run.params.lr, 10)], {}, np.zeros(1))}

    def save(self, key):
        return {"exact": True}

    def policy(self, key):
        return {}

    def actors(self):
        return [self.process.facts("main")]

    def computed_in(self):
        return {"device": "cpu", "stack_size": 1, "compiled": "eager"}

    def drop(self, keys):
        pass

    def close(self):
        pass


class Pretend(Engine):
    name, resumes_exactly = "pretend", True

    def trains(self, algorithm):
        return True

    def unsupported(self, params, env):
        return [Unsupported(name, name) for name in params.changed() if name != "lr"]

    def stacks(self, params):
        return False

    def footprint(self, params, env):
        return Footprint(process=GIB, tensors=0)

    def acts_on_gpu(self, params, learner_has_gpu):
        return False

    def start(self, runs, allocation, saved, watch):
        return RandomPlay(*runs)

    def load_policy(self, params, weights, observations, actions):
        return SimpleNamespace(info_defaults={}, act=lambda *_: np.zeros(1), reset=lambda: None)


class EveryOther(GridSearch):
    def __init__(self, prepared, ledger):
        super().__init__(replace(prepared, configs=prepared.configs[::2]), ledger)


SPEC = tiny(engine="pretend") | {"params": {"lr": {"grid": [1, 2, 3]}}}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(ENGINES, "pretend", Pretend())
    monkeypatch.setitem(SEARCH_METHODS, "every_other", EveryOther)


def test_it_is_planned_by_its_own_footprint_and_refuses_what_it_lacks():
    (kind,) = packtune.plan(SPEC, cpus=1).trial_kinds
    assert (kind["engine"], kind["trials"], kind["bundles"][0]["memory"]) == ("pretend", 3, GIB)
    with pytest.raises(packtune.BadInput, match="gamma needs the fused engine"):
        packtune.plan(SPEC, overrides=["gamma=0.5"])


@pytest.mark.ray
def test_the_driver_runs_it_under_a_new_search_method(tmp_path, trials_in_this_process):
    sweep = packtune.run(SPEC, tmp_path, overrides=["search.method=every_other"])
    assert sweep.configs[["engine", "score"]].to_numpy().tolist() == [
        ["pretend", 3],
        ["pretend", 1],
    ]
    assert b"2 runs: it only pretended" in render(sweep, "table")
