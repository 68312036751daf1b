"""Holds the host's launches for a step of each algorithm to a bound. A replay counts as one."""

import pytest

from benchmarks.launches import ALGORITHMS, for_a_step, spec_of
from benchmarks.stand_in_card import Card

# With a TorchEnv, and with an env on the host. A share of each iteration's own work is in them.
ON_POLICY, OFF_POLICY = (4, 13), (8, 10)
BOUNDS = dict(zip(ALGORITHMS, [ON_POLICY] * 3 + [OFF_POLICY] * 3, strict=True))
envs = pytest.mark.parametrize("on_host", [False, True], ids=["TorchEnv", "host"])


def counted(name, on_host, graphs):
    with Card(only_counts=True).in_place() as card:
        return for_a_step(card, spec_of(name, on_host, graphs), warm_up=2 * graphs)


@envs
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_step_takes_few_launches_and_waits_only_for_the_actions_of_host_envs(name, on_host):
    launches, waits = counted(name, on_host, graphs=True)
    assert 1 < launches <= BOUNDS[name][on_host]
    assert on_host <= waits < on_host + 0.1


@envs
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.long_except("PPO-host")
def test_without_graphs_each_breaks_its_bound(name, on_host):
    assert counted(name, on_host, graphs=False).launches > 2 * BOUNDS[name][on_host]
