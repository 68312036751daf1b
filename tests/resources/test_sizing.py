from packtune.hyperparameters.values import GIB, MIB
from packtune.resources.costs import Measurement, TrialCost
from packtune.resources.machines.nodes import Node
from packtune.resources.planner import Planner
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import tiny


def auto(cost, runs=64, cpus=16, gpus=1):
    """The share and the largest stack that `auto` chooses."""
    run = prepare(tiny({"num_gpus": "auto"})).runs[0]
    node = Node("node", cpus, gpus, gpu_memory=16 * GIB)
    return Planner([node], costs={run.shape: cost}).sizing(run, runs)


def test_a_cost_is_the_line_through_two_samples():
    cost = TrialCost.fit(Measurement(1, 1.5, 110), Measurement(5, 3.5, 150), load=0.5)
    assert cost == TrialCost(
        memory=100, memory_per_run=10, seconds=1, seconds_per_run=0.5, load=0.5
    )


def test_auto_means_no_share_without_a_gpu():
    assert auto(None, gpus=0)[0] == 0


def test_auto_shares_a_card_among_as_many_trials_as_keep_it_busy():
    assert auto(TrialCost(0, MIB, seconds=0.1, seconds_per_run=1, load=0.25))[0] == 2500
    assert auto(TrialCost(0, MIB, seconds=0.1, seconds_per_run=1, load=1.0))[0] == 10000


def test_auto_takes_no_smaller_share_than_the_cpus_can_use():
    assert auto(TrialCost(0, MIB, load=0.01), cpus=2)[0] == 5000


def test_auto_keeps_a_stack_within_its_share():
    """Half of 16 GiB, less the context, filled to 80%, is 5.8 GiB: one run. A third holds none."""
    assert auto(TrialCost(GIB, 3 * GIB, seconds=0.001, load=0.1)) == (5000, 1)
