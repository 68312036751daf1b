import os

# Before Ray is imported: a stray Ray call must raise, and not start a default Ray.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

import pytest
from hypothesis import settings

from packtune.resources.nodes import Node
from packtune.search_spaces.values import GIB
from packtune.sweeps.embedded_ray import embedded_ray

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_ray():
    """One Ray in this process for all tests: 12 logical CPUs and one logical GPU."""
    with embedded_ray(Node("tests", cpus=12, gpus=1, memory=16 * GIB, simulated=True)):
        yield
