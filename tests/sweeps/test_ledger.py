"""Which runs a launch trains, given those that the folder holds."""

import pytest

from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.ledger import Ledger
from packtune.worker.jobs import Job
from tests.helpers import scripted, tiny

OUTCOMES = {1: [1, 2, 3], 2: [1, 2], 3: "failed", 4: "diverged", 5: "skipped"}


@pytest.mark.parametrize(("retry_failed", "seeds"), [(False, [2, 5, 6]), (True, [2, 3, 5, 6])])
def test_short_new_and_skipped_runs_are_missing_and_failed_ones_on_request(
    tmp_path, retry_failed, seeds
):
    scripted(tmp_path, tiny(seeds=5), lambda run: OUTCOMES[run.seed])
    prepared = prepare(tiny(seeds=6))
    ledger = Ledger(Folder(tmp_path), prepared.spec, retry_failed)
    missing = ledger.missing(Job(run, prepared.spec.stop) for run in prepared.runs)
    assert [job.run.seed for job in missing] == seeds


@pytest.mark.parametrize(("reruns", "files"), [(0, 6), (2, 10)])
def test_the_disk_is_shared_among_all_files_that_the_sweep_can_write(reruns, files):
    """A run has a policy, a checkpoint, and one more for `verify` and for each rerun."""
    spec = tiny(seeds=2, checks={"reruns": reruns}, recovery={"checkpoint_disk": "30MiB"})
    assert prepare(spec).allowance == 30 * 2**20 // files
