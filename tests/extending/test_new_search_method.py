"""A search method from outside the package: one file, and a line in the registry."""

import json
from typing import Annotated
from unittest import mock

import pytest
from pydantic import Field

import packtune
from packtune.analysis.objectives.fitness import config_fitness
from packtune.engines.fused.stack import Stack
from packtune.search_spaces.schema.sections import Search
from packtune.sweeps.searches.base import SearchMethod
from packtune.sweeps.searches.registry import SEARCH_METHODS
from tests.helpers import fingerprints, render, tiny


class RaceKeys(Search):
    heat_steps: Annotated[int, Field(ge=1)] = 1000


class Race(SearchMethod):
    """Trains every sample for `heat_steps`, and only the best of them to the end."""

    keys, is_adaptive = RaceKeys, True

    def __init__(self, prepared, ledger):
        super().__init__(prepared, ledger)
        self._prepared = prepared

    @property
    def configs(self):
        return self._prepared.configs

    def jobs(self, busy):
        if busy:
            return []
        ledger, runs, steps = self.ledger, self._prepared.runs, self.spec.search.heat_steps
        if heats := ledger.missing(ledger.job(run, pause_at=steps) for run in runs):
            return heats
        fitness = config_fitness(self.spec, ledger.columns(runs, steps))
        best = max(fitness, key=fitness.get)
        for run in runs:
            if run.config.config_id != best and ledger.records[run.key].status == "running":
                ledger.settle(run, status="pruned", pruned_at=steps)
        return ledger.missing(ledger.job(run) for run in runs if run.config.config_id == best)


SEARCH = {"method": "race", "samples": 3, "heat_steps": 200}
RATES = {"lr": {"loguniform": [1e-4, 1e-1]}, "compile": "eager"}
SPEC = tiny(RATES, search=SEARCH, stop={"steps": 400})


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(SEARCH_METHODS, "race", Race)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.heat_steps=0", "search.heat_steps: expected greater than or equal to 1"),
        ("search.heat_step=5", "unknown key; did you mean 'heat_steps'"),
        ("search.method=random", "search.heat_steps: needs 'method: race'"),
        ("search.population=4", "search.population: needs 'method: pbt'"),
    ],
)
def test_its_key_is_checked_like_any_other(override, message):
    with pytest.raises(packtune.BadInput, match=message):
        packtune.plan(SPEC, cpus=1, overrides=[override])


def test_its_sweep_runs_resumes_and_is_reported_without_its_code(
    tmp_path, monkeypatch, without_ray
):
    whole = packtune.run(SPEC, tmp_path / "whole", cpus=1)
    assert list(whole.configs["status"]) == ["finished", "pruned", "pruned"]

    out, iterate, lives = tmp_path / "killed", Stack.iterate, iter(range(3))

    def dying(stack):
        if next(lives, None) is None:
            raise SystemExit
        return iterate(stack)

    with mock.patch.object(Stack, "iterate", dying), pytest.raises(SystemExit):
        packtune.run(SPEC, out, cpus=1)
    with pytest.raises(packtune.BadInput, match=r"search\.heat_steps: was 200, now 300"):
        packtune.run(SPEC, out, cpus=1, overrides=["search.heat_steps=300"])
    assert fingerprints(packtune.run(SPEC, out, cpus=1)) == fingerprints(whole)
    assert json.loads((out / "sweep.json").read_text())["spec"]["search"]["heat_steps"] == 200

    monkeypatch.delitem(SEARCH_METHODS, "race")
    assert whole.configs["config_id"][0] in render(packtune.load(out), "table").decode()
