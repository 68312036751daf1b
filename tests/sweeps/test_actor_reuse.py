"""What lets Tune hand the actor of a finished trial to one that waits."""

from types import SimpleNamespace

import pytest

from packtune.cluster.requests import TrialRequest
from packtune.hyperparameters.values import GIB
from packtune.resources.bundles import ONE, Bundle
from packtune.resources.machines.nodes import Node
from packtune.sweeps.scheduling import actor_reuse

SMALL, LARGE = ("one core",), ("four cores",)


@pytest.fixture
def idle():
    actors = actor_reuse.IdleActors()
    for name in "abc":
        actors.add(name, SMALL)
    return actors


def released(idle, *waiting, names="abc"):
    return "".join(name for name in names if idle.release(name, waiting))


@pytest.mark.parametrize("count", range(5))
def test_as_many_end_as_there_are_trials_that_wait(idle, count):
    assert released(idle, *[SMALL] * count) == "abc"[:count]


def test_one_that_was_told_to_end_is_told_so_again(idle):
    assert released(idle, SMALL) == released(idle, SMALL) == released(idle) == "a"


def test_after_a_start_the_next_waiting_trial_gets_another(idle):
    assert released(idle, SMALL) == "a"
    idle.note_a_start()
    assert released(idle, SMALL, names="bc") == "b"


def test_all_make_room_for_a_trial_that_needs_other_bundles(idle):
    assert released(idle, LARGE) == "abc"


def test_a_trial_that_did_not_get_the_actor_does_not_wait_for_ever(idle, monkeypatch):
    monkeypatch.setattr(actor_reuse, "time", SimpleNamespace(monotonic=lambda: now))
    now = 0
    assert released(idle, SMALL) == "a"
    now = 1.5
    assert released(idle, SMALL, names="bc") == "b"


def reserved(equal, *needs, per_core=8, cpus=1):
    """The GiB that trials reserve, which need so many and are queued together."""
    asked = [TrialRequest(None, (Bundle("main", cpus * ONE, 0, each * GIB),)) for each in needs]
    nodes = [Node("small", 4, 0, memory=4 * per_core * GIB), Node("large", 4, 0, memory=999 * GIB)]
    return [each.bundles[0].memory / GIB for each in equal.for_all(asked, nodes)]


def test_trials_of_about_one_size_reserve_the_same_now_and_later():
    equal = actor_reuse.EqualBundles()
    assert reserved(equal, 0.75, 1) == [1.25, 1.25]
    assert reserved(equal, 1.25, 0.75) == [1.25, 1.25]
    assert reserved(equal, 1.5, 1) == [1.75, 1.75]


def test_a_small_trial_does_not_reserve_what_a_far_larger_one_needs():
    assert reserved(actor_reuse.EqualBundles(), 4, 1) == [4.25, 1.25]


def test_where_memory_is_short_each_reserves_only_what_it_needs():
    assert reserved(actor_reuse.EqualBundles(), 1.5, 1, per_core=1) == [1.5, 1]
    assert reserved(actor_reuse.EqualBundles(), 1.5, 1, per_core=1, cpus=2) == [1.75, 1.75]
