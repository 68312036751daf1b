"""Each long test is in one slice, and `--long-slice` runs that slice beside the other tests."""

from types import SimpleNamespace
from unittest import mock

from tests.conftest import pytest_collection_modifyitems
from tests.long_slice import SLICES, slice_for


def test_the_slices_hold_each_test_once_and_are_alike_in_size():
    tests = list(range(5 * SLICES + 3))
    slices = [slice_for(f"{0xCFF795E + step:040x}", tests) for step in range(SLICES)]
    assert sorted(test for each in slices for test in each) == tests
    assert {len(each) for each in slices} == {5, 6}


def selected(commit):
    def item(number):
        return SimpleNamespace(number=number, get_closest_marker=lambda _: number >= 2)

    items = [item(number) for number in range(2 + 2 * SLICES)]
    pytest_collection_modifyitems(mock.Mock(getoption=lambda _: commit), items)
    return [each.number for each in items]


def test_the_commits_slice_runs_first_and_then_all_that_is_not_long():
    assert selected("a") == [12, 12 + SLICES, 0, 1]
    assert selected(None) == list(range(2 + 2 * SLICES))
