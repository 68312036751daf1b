"""Whole sweeps that are ranked by a metric or by their final evaluation."""

import pytest

import packtune
from packtune.store.decisions import read_batches
from packtune.store.folder import Folder
from tests.helpers import BY_SCORE, prepare_as_stored, render, scripted, tiny

pytestmark = pytest.mark.usefixtures("without_ray")
DOOR, TOLLS = "tests.metric_envs:Door", "tests.metric_envs:Tolls"
SHAPED = tiny(
    {"lr": 0.02, "env_config.bonus": {"grid": [0, 3]}}, env=DOOR, seeds=2, stop={"iterations": 12}
)
EARLY = [{"early": {"default": 0}}]


def test_a_searched_reward_is_refused_until_the_objective_compares(tmp_path):
    for objective in [None, "score", "auc", "evaluation.score"]:
        with pytest.raises(
            packtune.BadInput, match=r"varies env_config.bonus.* are not comparable"
        ):
            packtune.plan(SHAPED | {"search": {"objective": objective}})
    sweeps = []
    for objective in ["evaluation.is_success", "evaluation.score"]:
        more = {
            "search": {"objective": objective},
            "final_evaluation": {"env_config": {"bonus": 0}},
        }
        sweeps.append(sweep := packtune.run(SHAPED | more, tmp_path))
        assert list(sweep.configs["env_config.bonus"]) == [0, 3]
        assert sweep.configs["score"][0] < sweep.configs["score"][1]
        assert sweep.configs[objective][0] == 1 > sweep.configs[objective][1]
        assert b"comparable" not in render(sweep, "table")
    assert sweeps[1].runs["seconds"].equals(sweeps[0].runs["seconds"]), "nothing trains again"
    with pytest.raises(packtune.BadInput, match=r"evaluation.early can be measured now"):
        packtune.run(
            SHAPED | {"search": {"objective": "metrics.early"}, "metrics": EARLY}, tmp_path
        )


def test_a_searched_setting_of_the_env_needs_a_named_objective():
    spec = tiny({"env_config.toll": {"grid": [1, 2]}}, env=TOLLS)
    with pytest.raises(packtune.BadInput, match=r"say so with search: \{objective: score\}"):
        packtune.plan(spec)
    assert packtune.plan(spec | {"search": BY_SCORE}).configs == 2
    assert "varies env_config.bonus" in prepare_as_stored(SHAPED).warnings[0]


def test_searched_wrappers_are_configs(tmp_path):
    paid = {"use": "tests.metric_envs:Paid", "extra": 2}
    spec = tiny(env=TOLLS, wrappers={"grid": [[], [paid]]})
    with pytest.raises(packtune.BadInput, match="The search varies wrappers"):
        packtune.plan(spec)
    sweep = packtune.run(spec | {"search": {"objective": "metrics.cost"}}, tmp_path / "out")
    assert list(packtune.compare(sweep, "wrappers")["score_change"]) == [0, 6]
    chosen = sweep.configs.set_index("score")["config_id"][9]
    packtune.export(tmp_path / "out", tmp_path / "best", config_id=chosen, onnx=False)
    assert packtune.expand(tmp_path / "best" / "spec.yaml")["config_id"][0] == chosen
    with pytest.raises(packtune.BadInput, match="to search extra, give each list"):
        packtune.expand(tiny(env=TOLLS, wrappers=[paid | {"extra": {"grid": [1, 2]}}]))


@pytest.mark.parametrize("objective", ["metrics.cost", "evaluation.cost"])
@pytest.mark.parametrize(("direction", "pick"), [("min", min), ("max", max)])
@pytest.mark.long_except("min-min-evaluation.cost", "max-max-metrics.cost")
def test_an_objective_prunes_confirms_checks_and_exports(tmp_path, objective, direction, pick):
    search = {"method": "optuna", "samples": 4, "halving": {"factor": 2}}
    search |= {"objective": objective, "direction": direction}
    spec = tiny({"env_config.toll": {"uniform": [1, 2]}}, env=TOLLS, search=search)
    spec |= {"stop": {"steps": 300}, "checks": {"confirm_seeds": 1, "objective": 6, "reruns": 1}}
    sweep = packtune.run(spec, tmp_path / "out")
    best, tolls = sweep.configs.iloc[0], sweep.configs["env_config.toll"]
    assert list(tolls) == sorted(tolls, reverse=direction == "max")
    assert list(sweep.configs["status"]) == ["finished"] * 2 + ["pruned"] * 2
    assert list(sweep.configs[objective]) == pytest.approx(list(3 * tolls))
    assert best[f"confirmed_{objective}"] == pytest.approx(3 * pick(tolls))
    (batch,) = read_batches(Folder(tmp_path / "out")).values()
    assert max(batch.values, key=batch.values.get) == best["config_id"]
    verdicts = {each.check: each.passed for each in packtune.check(sweep)}
    assert verdicts == {"runs": True, "objective": direction == "min", "reruns": True}
    assert f"{objective} is {3 * pick(tolls):.4g} on 1 held-out".encode() in render(sweep, "table")
    packtune.export(tmp_path / "out", tmp_path / "best", onnx=False)
    assert packtune.expand(tmp_path / "best" / "spec.yaml")["env_config.toll"][0] == pick(tolls)


def test_each_seed_is_evaluated_on_episodes_of_its_own_that_training_never_saw(tmp_path):
    spec = tiny({"lr": {"grid": [0.1, 0.2]}}, env=DOOR, metrics=["seed"], seeds=2)
    spec |= {"final_evaluation": {"episodes": 1}, "checks": {"confirm_seeds": 1}}
    runs = packtune.run(spec, tmp_path).runs
    assert list(runs.groupby("seed")["evaluation.seed"].nunique()) == [1, 1, 1]
    assert runs["evaluation.seed"].nunique() == 3
    assert (abs(runs["evaluation.seed"] - runs["metrics.seed"]) > 100).all()


def test_an_evaluation_that_raises_fails_its_run_and_a_retry_only_evaluates(tmp_path):
    spec = tiny(env=DOOR, final_evaluation={"env_config": {"breaks": True}})
    broken = packtune.run(spec, tmp_path).runs.iloc[0]
    assert (broken["status"], broken["error"][-23:]) == ("failed", "in the final evaluation")
    run = packtune.run(spec | {"final_evaluation": True}, tmp_path, retry_failed=True).runs.iloc[0]
    assert (run["status"], run["seconds"]) == ("finished", broken["seconds"])
    assert run["evaluation.score"] in (1, pytest.approx(-0.5))


def test_where_lower_is_better_a_broken_seed_counts_as_the_highest(tmp_path):
    curves = {0.1: [[9, 1], "diverged"], 0.2: [[4], [4]], 0.3: [[9], [9]]}
    spec = tiny({"lr": {"grid": list(curves)}}, seeds=2, search={"direction": "min"})
    spec["checks"] = {"allow_broken": 0.5}
    configs = scripted(tmp_path, spec, lambda run: curves[run.params.lr][run.seed - 1]).configs
    assert configs[["lr", "objective"]].to_numpy().tolist() == [[0.2, -4], [0.1, -5], [0.3, -9]]
    with pytest.raises(packtune.BadInput, match="has only the direction min"):
        packtune.plan(tiny(search={"direction": "max"}, stop={"steps": 9, "reward": 1}))


def test_breaking_costs_a_config_dearly_also_where_all_final_values_are_good(tmp_path):
    def curve(run):
        return "diverged" if run.params.lr == 0.1 and run.seed > 1 else [90, 10 * run.params.lr]

    spec = tiny({"lr": {"grid": [0.1, 0.2]}}, seeds=3, search={"direction": "min"})
    assert list(scripted(tmp_path / "a", spec, curve).configs["objective"]) == pytest.approx(
        [-2, -181 / 3]
    )
    alone = spec | {"params": {"lr": 0.1}, "checks": {"objective": 99}}
    verdict = packtune.check(scripted(tmp_path / "b", alone, curve))[1]
    assert (verdict.passed, "2 of the 3 runs of config" in verdict.detail) == (
        False,
        True,
    )
