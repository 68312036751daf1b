import tempfile

import pytest
from pyarrow import fs

from tests.on_cluster.nodes import LoopbackCluster


@pytest.fixture(scope="package")
def cluster():
    """Two worker nodes with 4 CPUs and 2 logical GPUs each. Ray's sockets need a short path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home, pytest.MonkeyPatch.context() as patch:
        cluster = LoopbackCluster(home)
        for name, value in (cluster.env | cluster.credentials).items():
            if name.startswith("AWS_"):
                patch.setenv(name, value)
        try:
            cluster.start()
            fs.FileSystem.from_uri(cluster.s3("any"))[0].create_dir("sweeps")
            yield cluster
        finally:
            cluster.close()
