"""Where the disk cannot hold every policy, the leading configs keep theirs."""

import packtune
from packtune.store.runs.policies import read_exported_policy
from packtune.sweeps.policy_keeping import PolicyKeeper
from tests.helpers import tiny

RATES = [1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2]


def crowded(disk, **keys):
    """A policy takes about 20 KiB."""
    params = {"lr": {"grid": RATES}, "fcnet_hiddens": [64, 64]}
    return tiny(params, seeds=2, recovery={"checkpoint_disk": disk}, **keys)


def kept(sweep, out):
    """The rank of each config with a policy, once for each."""
    ranks = {each: rank for rank, each in enumerate(sweep.configs["config_id"], start=1)}
    names = {path.stem.removesuffix("-0") for path in out.glob("policies/*")}
    return sorted(sweep.runs["config_id"][sweep.runs["run_id"].isin(names)].map(ranks))


def test_the_leaders_keep_their_best_policies_and_then_their_others(tmp_path, without_ray):
    spec, out = crowded("90KiB"), tmp_path / "out"
    sweep = packtune.run(spec, out)
    assert kept(sweep, out) == [1, 1, 2, 3]
    assert sum(path.stat().st_size for path in out.glob("policies/*")) <= 90 * 1024
    for rank in (0, 2):
        config = sweep.configs["config_id"].iloc[rank]
        packtune.export(out, tmp_path / config, config_id=config, onnx=False)
        best = sweep.runs.query("config_id == @config").nlargest(1, "score")
        assert read_exported_policy(tmp_path / config).fingerprint == best["fingerprint"].item()
    assert packtune.run(spec, out).runs["trial_id"].equals(sweep.runs["trial_id"])


def test_policies_are_deleted_while_the_sweep_runs(tmp_path, without_ray, monkeypatch):
    counts, tidy = [], PolicyKeeper.tidy

    def tidy_and_count(keeper):
        tidy(keeper)
        counts.append(len(list(tmp_path.glob("policies/*"))))

    monkeypatch.setattr("packtune.sweeps.policy_keeping._LOOK_SECONDS", 0)
    monkeypatch.setattr(PolicyKeeper, "tidy", tidy_and_count)
    sweep = packtune.run(crowded("70KiB", packing={"max_stack": 1}), tmp_path)
    assert len(counts) > len(RATES)
    assert max(counts) <= 4
    assert kept(sweep, tmp_path) == [1, 2, 3]


def test_plan_warns_only_where_the_leaders_may_not_fit():
    assert not packtune.plan(crowded("70KiB")).warnings
    (warning,) = packtune.plan(crowded("20KiB")).warnings
    assert "checkpoint_disk: is too low to keep the policies that matter" in warning


def test_a_new_ranking_says_where_its_winner_has_lost_its_policy(tmp_path, without_ray, capsys):
    packtune.run(crowded("70KiB"), tmp_path)
    assert "has no policy" not in capsys.readouterr().err
    packtune.run(crowded("70KiB", search={"direction": "min"}), tmp_path)
    assert "the best run has no policy" in capsys.readouterr().err
