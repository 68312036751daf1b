"""Reading `search.objective` and `search.direction` as lists."""

import pytest

import packtune
from packtune.analysis.objectives.registry import objective_of, second_objective_of
from packtune.search_spaces.reading.validation import load_spec
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import tiny

TOLLS = "tests.metric_envs:Tolls"
PAID = {"use": "tests.metric_envs:Paid", "extra": 2}
SAMPLED = {"params": {"lr": {"uniform": [0.1, 0.2]}}, "stop": {"steps": 100_000}}


def test_the_first_objective_ranks_and_each_has_its_direction():
    spec = prepare(tiny(), ["search.objective=[Score,COST]"]).spec
    assert (spec.objective, spec.second_objective) == ("score", "cost")
    assert (objective_of(spec).sign, second_objective_of(spec).sign) == (1, -1)
    search = {"objective": ["metrics.Loss", "auc"], "direction": ["MIN", "max"]}
    spec = load_spec(tiny(search=search))
    assert (objective_of(spec).sign, second_objective_of(spec).sign) == (-1, 1)
    assert (spec.training_column, load_spec(spec.written())) == ("metrics.Loss", spec)


def test_a_list_of_one_is_that_one():
    spec = load_spec(tiny(search={"objective": ["auc"], "direction": ["min"]}))
    assert spec == load_spec(tiny(search={"objective": "auc", "direction": "min"}))
    assert (spec.second_objective, second_objective_of(spec)) == (None, None)


def test_a_second_objective_turns_on_its_metric_and_the_evaluation():
    spec = load_spec(tiny(search={"objective": ["score", "evaluation.hits"]}))
    assert spec.result_columns == ["metrics.hits", "evaluation.score", "evaluation.hits"]
    assert not spec.ranks_by_evaluation
    spec = load_spec(tiny(search={"objective": ["metrics.hits", "evaluation.hits"]}))
    assert len(spec.all_metrics) == 1


@pytest.mark.parametrize(
    ("search", "keys", "message"),
    [
        ({"objective": ["score", "auc", "cost"]}, {}, "objective: expected one, or a list of two"),
        ({"objective": []}, {}, "expected one, or a list of two"),
        ({"objective": ["score", 3]}, {}, "valid string"),
        ({"objective": ["auc", "AUC"]}, {}, "names auc twice"),
        ({"objective": ["score", "costs"]}, {}, "did you mean 'cost'"),
        ({"objective": "cost"}, {}, r"whatever it learnt; name it second, as in \[score, cost\]"),
        ({"objective": ["cost", "auc"]}, {}, r"name it second, as in \[auc, cost\]"),
        ({"objective": ["score", "steps_to_target"]}, {}, "needs stop.reward"),
        ({"objective": ["auc", "score"]}, {"stop": {"steps": 9, "reward": 1}}, "overshoot"),
        ({"objective": ["score", "cost"], "direction": ["max", "max"]}, {}, "only the direction"),
        ({"objective": ["score", "cost"], "direction": ["max", "mim"]}, {}, "did you mean 'min'"),
        ({"objective": ["score", "cost"], "direction": "min"}, {}, "one for each objective"),
        ({"objective": ["metrics.a", "metrics.b"], "direction": "min"}, {}, "one for each"),
        ({"direction": ["max", "min"]}, {}, "there is one objective"),
        ({"objective": ["score", "metrics.nothing"]}, {}, "info had no 'nothing'"),
        ({"objective": ["score", "cost"], "method": "optuna", "samples": 2}, SAMPLED, "for two"),
        ({"objective": ["score", "cost"], "method": "pbt", "interval": 9000}, SAMPLED, "for two"),
        (
            {"objective": ["metrics.cost", "score"]},
            {
                "env": TOLLS,
                "wrappers": {"grid": [[], [PAID]]},
            },
            "returns are not comparable",
        ),
    ],
)
def test_a_pair_that_makes_no_sense_is_refused(search, keys, message):
    with pytest.raises(packtune.BadInput, match=message):
        prepare(tiny(search=search, **keys))


@pytest.mark.parametrize(
    ("second", "message"),
    [("cost", "no model of your trainer"), ("evaluation.x", "cannot evaluate")],
)
def test_a_users_trainer_must_report_the_second_objective(second, message):
    script = {"command": ["python", "-c", "pass"], "score": "reward"}
    with pytest.raises(packtune.BadInput, match=message):
        prepare({"script": script, "search": {"objective": ["score", second]}})
