"""The driver of a submitted sweep. A launcher gives it the folder that holds its request."""

import json
import sys
from pathlib import Path

from packtune.cli.frontend import TERMINAL
from packtune.cli.outcome import exit_status, report_and_judge
from packtune.cluster.connection import RayOptions
from packtune.cluster.launchers.base import REQUEST, REQUEUED
from packtune.output import own_process
from packtune.search_spaces.reading.validation import SpecReader
from packtune.store.files.ownership import FolderKey
from packtune.store.folder import Folder
from packtune.sweeps.driver import run_sweep


def main(place: str = "", *remarks: str) -> int:
    """Run the submitted sweep, and return the job's exit status.

    A launcher that names the `place` of the request also says what follows a stop.
    """
    request = json.loads(Path(place, REQUEST).read_text())
    if REQUEUED in remarks:
        request |= {"accept_code_change": False, "trust": False}
    # Relative in a Ray Job, since each node unpacks the upload in a place of its own.
    reader = SpecReader(request["spec"], folder=Path(request["folder"]))
    ray_options = RayOptions(
        simulate_gpus=request["simulate_gpus"], address=request["address"], origin=request["origin"]
    )
    folder = Folder(request["out"])
    folder.key = FolderKey(**request["key"])
    try:
        choices = request["retry_failed"], request["accept_code_change"]
        run_sweep(reader, folder, ray_options, TERMINAL, *choices, trust=request["trust"])
    except KeyboardInterrupt:
        if not place:
            print("Stopped. To resume, submit the same sweep again.", file=sys.stderr)
        return 130
    return report_and_judge(request["out"])


if __name__ == "__main__":
    own_process()
    sys.exit(exit_status(lambda: main(*sys.argv[1:])))
