"""A sweep as a Ray Job, on the cluster. It starts in the folder that `submit` uploaded."""

import dataclasses
import json
import sys
from pathlib import Path

from packtune.search_spaces.reading import SpecReader
from packtune.sweeps.cluster import Where
from packtune.sweeps.driver import run_sweep
from packtune.sweeps.jobs_client import REQUEST
from packtune.sweeps.outcome import exit_status, report_and_judge
from packtune.sweeps.preparation import prepare_spec


def main() -> int:
    request = json.loads(Path(REQUEST).read_text())
    reader = SpecReader(request["spec"])
    # Relative, since each node unpacks the upload in a place of its own.
    spec = dataclasses.replace(reader.spec, folder=Path(request["folder"]))
    where = Where(simulate_gpus=request["simulate_gpus"], address="auto", origin=request["origin"])
    try:
        run_sweep(
            prepare_spec(spec, reader.document), request["out"], where, request["retry_failed"]
        )
    except KeyboardInterrupt:
        print("Stopped. To resume, submit the same sweep again.", file=sys.stderr)
        return 130
    return report_and_judge(request["out"])


if __name__ == "__main__":
    sys.exit(exit_status(main))
