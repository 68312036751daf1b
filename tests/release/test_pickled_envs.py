"""Envs that packtune 0.2 pickled name modules that have since moved. They must load and go on.

Each sample was built by that release's own code, reset, played for three steps and pickled.
next-steps.json has what `play` then gave there.
"""

import json
import pickletools
from contextlib import closing

import pytest

from packtune.store.files.unpickling import unpickled
from packtune.store.migrations import MOVED_MODULES
from tests.helpers import DATA
from tests.release.pickled_envs import play

FOLDER = DATA / "pickled-envs"
NEXT_STEPS = json.loads((FOLDER / "next-steps.json").read_text())


@pytest.mark.parametrize("name", NEXT_STEPS)
def test_it_loads_and_goes_on_as_it_did(name):
    with closing(unpickled((FOLDER / f"{name}.pickle").read_bytes())) as env:
        assert play(env) == pytest.approx(NEXT_STEPS[name], rel=1e-4, abs=1e-6)


def test_the_samples_name_every_module_that_has_moved():
    pickles = (pickletools.genops(path.read_bytes()) for path in FOLDER.glob("*.pickle"))
    named = {text for each in pickles for _, text, _ in each if isinstance(text, str)}
    moved = {old for old, new in MOVED_MODULES.items() if old != new and ".sweeps." not in old}
    assert moved <= named
