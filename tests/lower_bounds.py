"""Prints each lower bound in pyproject.toml as a pin. `make oldest` installs with these."""

import itertools
import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parent.parent / "pyproject.toml"


def requirements(pyproject):
    """The dependencies and those of all extras, as they are written."""
    project = tomllib.loads(pyproject)["project"]
    return [*project["dependencies"], *itertools.chain(*project["optional-dependencies"].values())]


def lower_bounds(pyproject):
    """The lowest version that is allowed, for each library that has one."""
    found = (re.match(r"([\w.-]+)[^;]*?>=\s*([\w.]+)", each) for each in requirements(pyproject))
    return dict(match.groups() for match in found if match)


if __name__ == "__main__":
    for name, version in lower_bounds(PYPROJECT.read_text()).items():
        print(f"{name}=={version}")
