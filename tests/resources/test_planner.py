from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.cli.plan import summarise_plan
from packtune.errors import BadInput
from packtune.hyperparameters.values import GIB
from packtune.resources import advice
from packtune.resources.bundles import ONE
from packtune.resources.machines.nodes import Node, describe_nodes
from packtune.resources.planner import Planner
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import BY_SCORE, EXAMPLES, RECIPE_1, probe, tiny


def node(cpus=64, gpus=1, **facts):
    return Node(facts.pop("name", "node"), cpus, gpus, **facts)


def planned(params, *nodes, **keys):
    return prepare(tiny(params, **keys)).plan(nodes or [node()])[1]


@pytest.mark.parametrize(("share", "runners", "at_once"), RECIPE_1)
@pytest.mark.parametrize("envs", [1, 16])
def test_the_published_numbers_of_the_partial_gpu_example(share, runners, at_once, envs):
    example = EXAMPLES / ("gpu_env_runners.yaml" if runners else "fractional_gpus.yaml")
    overrides = f"num_gpus={share}", f"num_env_runners={runners}", f"num_envs_per_env_runner={envs}"
    assert len(prepare(example, overrides).plan([node()])[1].placements) == at_once


@pytest.mark.parametrize(("share", "gpus", "slots"), [(0.15, 8, 48), ("1/3", 2, 6), (2, 5, 2)])
def test_slots_are_counted_card_by_card(share, gpus, slots):
    plan = planned({"num_gpus": share}, node(gpus=gpus), seeds=100)
    assert (len(plan.placements), plan.limited_by) == (slots, "GPU")


@pytest.mark.parametrize(("runs", "stacks"), [(4, [1] * 4), (32, [8] * 4), (6, [2, 2, 1, 1])])
def test_slots_are_filled_before_runs_are_stacked(runs, stacks):
    assert [len(trial.runs) for trial in planned({"num_gpus": 0.25}, seeds=runs).trials] == stacks


def test_the_last_wave_is_filled():
    plan = planned({"num_epochs": {"grid": [1, 2, 3]}}, node(cpus=2, gpus=0), seeds=4)
    assert [len(trial.runs) for trial in plan.trials] == [4, 4, 2, 2]


def test_every_process_is_on_the_bill():
    params = {
        "num_gpus": 1,
        "num_learners": 2,
        "num_env_runners": 2,
        "num_gpus_per_env_runner": 0.1,
    }
    params |= {"evaluation_interval": 1, "evaluation_num_env_runners": 1}
    bundles = planned(params, node(gpus=3)).trials[0].bundles
    assert [(bundle.role, bundle.cpus / ONE, bundle.gpus / ONE) for bundle in bundles] == [
        ("main", 1, 0),
        *[("env runner", 1, 0.1)] * 2,
        ("evaluation runner", 1, 0.1),
        *[("learner", 1, 1)] * 2,
    ]


@pytest.mark.parametrize(
    ("cluster", "at_once", "limit"),
    [
        (["cpus=3,gpus=1"], 3, "CPU"),
        (["cpus=64,gpus=1,memory=3GiB"], 2, "memory"),
        (["cpus=2,gpus=4", "cpus=64,gpus=1", "cpus=64"], 6, "CPU"),
        (["cpus=64,gpus=8,count=2"], 20, "trials"),
    ],
)
def test_the_limiting_resource(cluster, at_once, limit):
    plan = planned({"num_gpus": 0.25}, *describe_nodes(cluster), seeds=20)
    assert (len(plan.placements), plan.limited_by) == (at_once, limit)


@pytest.mark.parametrize(
    ("params", "nodes", "message"),
    [
        ({"num_gpus": 1.5}, [node(gpus=4)], r"1 \+ 0.5 cards"),
        ({"num_gpus": 0.00005}, [node()], "below 0.0001"),
        ({"num_gpus": 0.5, "num_learners": 2}, [node()], "2 learners x 0.5 would share a card"),
        ({"num_env_runners": 4}, [node(cpus=4)], r"1 main \+ 4 x 1 env runner = 5 CPUs"),
        ({"num_gpus": 2}, [node(), node(name="b")], "free on each card: 1, 1"),
        (
            {"num_gpus": 0.6, "num_env_runners": 2, "num_gpus_per_env_runner": 0.6},
            [node(gpus=2)],
            r"0.6 main \+ 2 x 0.6 env runner = 1.8 GPUs",
        ),
        ({"num_gpus": 0.25}, [node(gpus=0)], "--simulate-gpus"),
        ({"num_gpus": 0.01}, [node()], "a CUDA context alone takes"),
        ({"num_gpus": "auto", "gpu_memory": "20GiB"}, [node()], "more than a card's 16.0 GiB"),
        ({"precision": "tf32"}, [node()], "tf32 exists only on a GPU"),
        ({"precision": "tf32", "num_gpus": 1}, [node(simulated=True)], "only on a GPU"),
        ({"precision": "bf16-mixed", "num_gpus": 1}, [node(capability=7.5)], "capability 8.0"),
        ({"inference_precision": "bf16", "num_gpus": 1}, [node(capability=7.5)], "capability 8.0"),
    ],
)
def test_a_trial_that_can_never_run_is_refused_with_the_arithmetic(params, nodes, message):
    with pytest.raises(BadInput, match=message):
        planned(params, *nodes)


def test_impossible_points_are_skipped_and_the_rest_planned():
    plan = planned({"num_gpus": {"grid": [0.5, 1.5, 2]}})
    assert (len(plan.trials), len(plan.skipped)) == (1, 2)


def test_a_small_trial_starts_beside_a_large_one_that_waits():
    plan = planned({"num_gpus": {"grid": [0.6, 0.4]}}, node(gpus=2), seeds=3, engine="rllib")
    assert sorted(plan.trials[index].share for index in plan.placements) == [4000, 4000, 6000, 6000]


@pytest.mark.parametrize(("spread", "cards"), [(True, [0, 0, 1, 1]), (False, [0, 0, 0, 0])])
def test_trials_are_spread_over_cards(spread, cards):
    plan = planned({"num_gpus": 0.25}, node(gpus=2), seeds=4, packing={"spread": spread})
    assert sorted(placements[0].cards[0] for placements in plan.placements.values()) == cards
    assert {trial.share for trial in plan.trials} == {2500}


def test_gpu_memory_becomes_a_share_with_room_for_the_context():
    plan = planned({"num_gpus": "auto", "gpu_memory": "4GiB"}, node(gpu_memory=19 * GIB), seeds=9)
    assert (plan.trials[0].share, len(plan.placements)) == (2500, 4)


def test_the_printed_plan_has_bill_picture_limit_and_hint():
    prepared = prepare(tiny({"num_gpus": 0.3}, seeds=8))
    text = str(summarise_plan(prepared, *prepared.plan([node()])))
    assert "3 trials at once, limited by GPU" in text
    assert "0.3 main = 0.3 GPUs" in text
    assert f"[{'A' * 12}{'B' * 12}{'C' * 12}....] 0.9" in text
    assert "num_gpus 0.25 would fit 4 trials at once instead of 3" in text


def test_an_exclusive_card_is_warned_of_only_where_it_is_shared():
    for share, count in [(0.5, 1), (1, 0), ("auto", 0)]:
        planner, plan = prepare(tiny({"num_gpus": share}, seeds=4)).plan([node(exclusive=True)])
        assert len(advice.warnings(planner, plan)) == count


SHARES = st.sampled_from([0, 0.1, 0.15, 0.25, 0.3, "1/3", 0.4, 0.6, 0.75, 1, 2, "auto"])
NODES = st.lists(
    st.tuples(st.integers(1, 12), st.integers(0, 4), st.sampled_from([None, 2 * GIB, 9 * GIB])),
    min_size=1,
    max_size=3,
)


@given(
    st.lists(SHARES, min_size=1, max_size=3),
    st.lists(st.integers(0, 3), min_size=1, max_size=2),
    st.sampled_from([0, 0.1, 0.35]),
    st.integers(1, 12),
    NODES,
)
def test_no_card_or_node_is_oversubscribed(shares, runners, runner_share, seeds, described):
    params = {"num_gpus": {"grid": shares}, "num_env_runners": {"grid": runners}}
    prepared = prepare(tiny(params | {"num_gpus_per_env_runner": runner_share}, seeds=seeds))
    nodes = [Node(str(index), *facts) for index, facts in enumerate(described)]
    plan = Planner(nodes).plan(prepared.runs)

    used = Counter()
    for index, placements in plan.placements.items():
        assert tuple(placement.bundle for placement in placements) == plan.trials[index].bundles
        for placement in placements:
            used[placement.node, "cpus"] += placement.bundle.cpus
            used[placement.node, "memory"] += placement.bundle.memory
            assert len(set(placement.cards)) == -(-placement.bundle.gpus // ONE)
            for card in placement.cards:
                assert card < nodes[int(placement.node)].gpus
                used[placement.node, card] += min(placement.bundle.gpus, ONE)
    for each in nodes:
        assert used[each.name, "cpus"] <= each.cpus * ONE
        assert used[each.name, "memory"] <= (each.memory or float("inf"))
        assert all(used[each.name, card] <= ONE for card in range(each.gpus))

    placed = [run for trial in plan.trials for run in trial.runs] + [r for r, _ in plan.skipped]
    assert sorted(run.key for run in placed) == sorted(run.key for run in prepared.runs)
    assert all(len({run.shape for run in trial.runs}) == 1 for trial in plan.trials)
    assert bool(plan.placements) == bool(plan.trials)


def test_each_run_is_planned_with_the_env_under_its_own_settings():
    params = {"env_config.length": {"grid": [2, 400_000]}}
    plan = planned(params, node(gpus=0), env=probe("Corridor"), search=BY_SCORE)
    memory = {t.first_run.env.facts.observation_size: t.bundles[0].memory for t in plan.trials}
    assert memory[400_001] > memory[3] + GIB


def test_among_several_nodes_reservations_leave_no_leftovers_that_mislead_ray():
    plan = planned({"num_gpus": 0.4}, node(gpus=2), node(gpus=2, name="b"), seeds=8)
    assert (len(plan.placements), {(t.share, t.bundles[0].gpus) for t in plan.trials}) == (
        8,
        {(4000, 5000)},
    )


@pytest.mark.parametrize(
    ("packing", "at_once"),
    [({"max_trials": 3}, 3), ({"max_gpus": 1.2}, 2), ({"accelerator": "H100"}, 2)],
)
def test_caps_and_the_accelerator_type_limit_a_plan(packing, at_once):
    nodes = describe_nodes(["cpus=8,gpus=1,accelerator=H100", "cpus=8,gpus=4,accelerator=A10"])
    assert len(planned({"num_gpus": 0.5}, *nodes, seeds=20, packing=packing).placements) == at_once
