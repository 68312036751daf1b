"""Whole sweeps on a shared VMAS simulator: populations, longer stops and exported teams."""

import pytest

import packtune
from tests.helpers import fingerprints
from tests.simulators.test_vmas import drift

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("without_ray")]


def test_a_population_has_a_winner_whose_rerun_is_the_same(tmp_path):
    search = {"method": "pbt", "population": 4, "interval": 42}
    keys = {"search": search, "checks": {"reruns": 1}, "stop": {"steps": 126}}
    sweep = packtune.run(drift({"lr": {"loguniform": [1e-4, 1e-2]}}, **keys), tmp_path)
    assert sweep.best is not None
    assert {verdict.outcome for verdict in packtune.check(sweep)} == {"pass"}


def test_a_sweep_goes_further_exactly_and_its_team_is_exported(tmp_path):
    def run(steps, name, **keys):
        params = {"normalize_observations": True, "central_value": True, "lr": 0.01}
        spec = drift(params, seeds=2, stop={"steps": steps}, **keys)
        return packtune.run(spec, tmp_path / name)

    run(42, "parts")
    assert fingerprints(run(84, "parts")) == fingerprints(whole := run(84, "whole"))
    packtune.export(tmp_path / "whole", tmp_path / "best", onnx=False)
    started = run(84, "started", start_from=str(tmp_path / "best"))
    assert set(started.runs["status"]) == set(whole.runs["status"])
    assert not {*fingerprints(started).values()} & {*fingerprints(whole).values()}
