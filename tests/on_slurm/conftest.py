import os
import shutil
import tempfile

import pytest

from tests.helpers import wait_for
from tests.on_slurm.site import SlurmSite


@pytest.fixture(scope="package")
def _started_site():
    if os.geteuid() or not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("it needs root, and Debian's slurm-wlm and iproute2")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        site = SlurmSite(home)
        try:
            site.start()
            yield site
        finally:
            site.close()


@pytest.fixture
def site(_started_site):
    """Each test finds it idle, and must not have reached for any address outside it."""
    before = _started_site.tries_to_leave()
    yield _started_site
    _started_site.output("scancel", "--me")
    wait_for(lambda: not _started_site.output("squeue", "--noheader"), 90)
    assert _started_site.tries_to_leave() == before
