"""`make oldest` finds a lower bound for each library."""

from tests.lower_bounds import PYPROJECT, lower_bounds, requirements


def test_a_bound_is_found_wherever_it_stands():
    pyproject = """
        [project]
        dependencies = ["a[x,y]>=1.2,<2", "b.c<3,>= 2.0rc1", "d", "e; python_version >= '3.12'"]
        optional-dependencies = {extra = ["f-g>=4"]}
    """
    assert lower_bounds(pyproject) == {"a": "1.2", "b.c": "2.0rc1", "f-g": "4"}


def test_only_tools_and_what_another_library_bounds_go_without():
    pyproject = PYPROJECT.read_text()
    for_users, _, _ = pyproject.partition("\ndev = [")
    unbounded = {
        each for each in requirements(for_users) if ">=" not in each and "packtune" not in each
    }
    assert unbounded == {"aiohttp", "opencv-python-headless", "pydantic-core", "ray[default]"}
