"""`num_gpus: auto` on made-up timings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.hyperparameters.values import GIB, MIB
from packtune.resources.costs import START_SECONDS, TrialCost
from packtune.resources.device_split import on_cpu
from packtune.resources.machines.nodes import Node
from packtune.resources.planner import Planner
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import EXAMPLES, ROOT, tiny

MACHINE = Node("node", 9, 1, gpu_memory=80 * GIB)
SPEC = tiny({"num_gpus": "auto", "lr": {"grid": [1e-3, 1e-2]}}, seeds=16)


def splitter(overrides=(), cpu=None, gpu=None, spec=SPEC, node=MACHINE):
    """`cpu` and `gpu` are the seconds of an iteration: for a trial, and for each of its runs."""
    prepared = prepare(spec, ["stop={iterations: 1000}", *overrides])
    costs = {}
    for run in prepared.runs:
        costs |= {on_cpu(run).shape: TrialCost(0, 0, *cpu)} if cpu else {}
        costs |= {run.shape: TrialCost(0, MIB, *gpu, load=1)} if gpu else {}
    return prepared.splitter(Planner([node], prepared.spec.packing, costs), prepared.runs)


def planned(choices):
    """The runs on the CPUs and those on the card, as the plan has them."""
    trials = choices.planner.plan(list(map(choices.placed, choices.runs))).trials
    return [[r for t in trials if bool(t.share) == each for r in t.runs] for each in (False, True)]


@pytest.mark.parametrize(
    ("gpu", "on_cpus", "seconds"),
    [
        ((1, 0), 32, START_SECONDS["cpu"] + 1000 * 4 * 0.08),
        ((0.05, 0), 0, START_SECONDS["gpu"] + 1000 * 0.05),
        ((0, 0.01), 16, START_SECONDS["gpu"] + 1000 * 16 * 0.01),
    ],
    ids=["CPUs", "cards", "both"],
)
def test_it_takes_the_layout_that_ends_soonest(gpu, on_cpus, seconds):
    """Nine cores take four runs each. Beside the card's trial, eight take two each."""
    choices = splitter(cpu=(0, 0.08), gpu=gpu)
    (split,) = choices.chosen.values()
    assert list(map(len, planned(choices))) == [on_cpus, 32 - on_cpus]
    assert split.seconds == pytest.approx(seconds)


def test_with_both_the_cpus_take_the_cores_that_the_card_leaves():
    choices = splitter(cpu=(0, 0.08), gpu=(0, 0.01))
    plan = choices.planner.plan(list(map(choices.placed, choices.runs)))
    assert [(trial.share, len(trial.runs)) for trial in plan.trials] == [(10_000, 16)] + [
        (0, 2)
    ] * 8
    assert len(plan.placements) == 9


def test_a_short_sweep_does_not_wait_for_a_card_to_start():
    quick = {"cpu": (0, 0.08), "gpu": (0.05, 0)}
    assert not planned(splitter(["stop.iterations=10"], **quick))[1]


def test_many_shapes_take_turns_on_a_card_and_run_side_by_side_on_cpus():
    timings = {"cpu": (0, 0.08), "gpu": (0.05, 0)}
    assert not planned(splitter(["seeds=1", "lr=0.1"], **timings))[0]
    shapes = ["seeds=1", "lr=0.1", "num_epochs={grid: [1, 2, 3, 4, 5, 6, 7, 8]}"]
    assert not planned(splitter(shapes, **timings))[1]


TIMINGS = st.tuples(st.floats(1e-4, 1), st.floats(0, 0.1))


@given(TIMINGS, TIMINGS, st.integers(1, 20))
def test_every_config_has_the_same_seeds_on_cpus_and_no_layout_is_worse_than_cards(cpu, gpu, seeds):
    choices = splitter([f"seeds={seeds}"], cpu, gpu)
    on_cpus, on_cards = planned(choices)
    assert len(on_cpus + on_cards) == 2 * seeds
    assert not {run.seed for run in on_cpus} & {run.seed for run in on_cards}
    (split,) = choices.chosen.values()
    assert split.seconds <= (START_SECONDS["gpu"] + 1000 * (gpu[0] + 2 * seeds * gpu[1])) * 1.0001


@pytest.mark.parametrize(
    "override",
    [
        "env=packtune/GpuCartPole-v0",
        "precision=bf16-mixed",
        "inference_precision=fp16",
        "precision={grid: [fp32, tf32]}",
        "compile={grid: [auto, eager]}",
        "cuda_graphs=true",
        "stop.seconds=1000",
    ],
)
def test_a_sweep_that_needs_or_studies_the_card_stays_on_it(override):
    assert not planned(splitter([override], cpu=(0, 1e-3), gpu=(1, 0)))[0]


def test_a_simulated_card_is_always_used():
    simulated = Node("node", 9, 1, simulated=True)
    assert not planned(splitter(cpu=(0, 1e-3), gpu=(1, 0), node=simulated))[0]


@pytest.mark.parametrize(
    ("spec", "overrides", "on_card"),
    [
        (EXAMPLES / "cartpole.yaml", [], False),
        (ROOT / "benchmarks" / "reference.yaml", [], False),
        (EXAMPLES / "cartpole.yaml", ["seeds=256", "env=packtune/CartPole-v1"], True),
        (EXAMPLES / "cartpole.yaml", ["fcnet_hiddens=[1024, 1024]"], True),
    ],
    ids=["demo", "reference", "many runs", "large net"],
)
def test_estimates_alone_tell_the_clear_cases_apart(spec, overrides, on_card):
    _, plan = prepare(spec, ["num_gpus=auto", *overrides]).plan([Node("node", 4, 1)])
    assert {trial.share > 0 for trial in plan.trials} == {on_card}


def test_it_measures_only_what_a_tenth_of_the_time_allows_and_nothing_twice():
    def measured(iterations, **timings):
        stacks = splitter([f"stop.iterations={iterations}"], **timings).worth_measuring()
        return [("cpu" if stack[0].on_cpu else "gpu", len(stack)) for stack in stacks]

    assert measured(100) == []
    assert measured(100_000) == [("gpu", 32), ("cpu", 8)]
    assert measured(100_000, gpu=(0.01, 0)) == [("cpu", 8)]
    assert measured(100_000, gpu=(0.01, 0), cpu=(0.01, 0)) == []


def test_cpus_are_not_measured_where_one_iteration_would_outlast_that():
    large = ["fcnet_hiddens=[4096, 4096, 4096]", "train_batch_size=4096", "stop.iterations=500"]
    assert [stack[0].on_cpu for stack in splitter(large).worth_measuring()] == [False]


def test_a_lone_run_is_measured_only_if_it_could_train_on_the_cpus():
    lone = ["seeds=1", "lr=1e-3", "stop.iterations=1000000"]
    assert len(splitter(lone).worth_measuring()) == 2
    assert splitter([*lone, "precision=bf16-mixed"]).worth_measuring() == []
