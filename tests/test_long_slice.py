"""Each long test is in one slice, and `--long-slice` runs that slice beside the other tests."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.conftest import pytest_collection_modifyitems
from tests.long_slice import SLICES, mark_long_cases, slice_for


def item(number, *marks):
    return SimpleNamespace(number=number, get_closest_marker=marks.__contains__)


def test_the_slices_hold_each_test_once_and_are_alike_in_size():
    tests = [item(number, "long") for number in range(5 * SLICES + 3)]
    slices = [slice_for(f"{0xCFF795E + step:040x}", tests) for step in range(SLICES)]
    assert sorted(test.number for each in slices for test in each) == list(range(len(tests)))
    assert {len(each) for each in slices} == {5, 6}


def selected(commit, items):
    pytest_collection_modifyitems(mock.Mock(getoption=lambda _: commit), items := list(items))
    return [each.number for each in items]


def test_the_commits_slice_runs_first_and_then_all_that_is_not_long():
    items = [item(0), item(1), *(item(number, "long") for number in range(2, 2 + 2 * SLICES))]
    assert selected("a", items) == [12, 12 + SLICES, 0, 1]
    assert selected(None, items) == list(range(2 + 2 * SLICES))


def test_no_slice_holds_a_very_long_test():
    items = [item(0, "long", "very_long"), item(1, "long")]
    assert [n for commit in range(SLICES) for n in selected(f"{commit:x}", items)] == [1]
    assert selected(None, items) == [0, 1]


def test_those_on_the_shared_ray_follow_each_other():
    items = [item(0), item(1, "ray"), item(2), item(3, "ray"), item(4)]
    assert selected(None, items) == [0, 1, 3, 2, 4]


def test_the_cases_that_long_except_does_not_name_are_long():
    def marked(*names):
        cases = [mock.Mock(**{"callspec.id": name}) for name in "abc"]
        cases[0].get_closest_marker.return_value = pytest.mark.long_except(*names)
        mark_long_cases(cases)
        return [case.add_marker.called for case in cases]

    assert marked("b") == [True, False, True]
    with pytest.raises(LookupError, match=r"has no case \['d'\]"):
        marked("b", "d")
