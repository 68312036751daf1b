"""What packtune keeps of the user's Slurm jobs, which Slurm itself soon forgets."""

import json
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

JOB_PREFIX = "slurm-"


def state_folder() -> Path:
    """It has a folder for each submission, with its request and logs, and a record for each job."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "packtune/slurm")


@dataclass
class JobRecord:
    """One job, over all the times that Slurm starts it. Once it runs, it alone writes this."""

    number: str
    request: str
    """The submission's folder."""
    name: str
    out: str
    log: str | None = None
    """The file with its output, once it has started."""
    cluster: str | None = None
    starts: int = 0
    progress: int = 0
    """The most work that the sweep folder has held."""
    has_trained: bool = False
    idle_starts: int = 0
    """How many of the latest starts have reached their time limit and added nothing to that."""
    exit_status: int | None = None
    """Set once it has ended for good."""

    @property
    def job(self) -> str:
        return JOB_PREFIX + self.number

    def write(self) -> None:
        folder = Path(self.request).parent
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
            json.dump(asdict(self), draft)
        os.replace(draft.name, folder / f"{self.job}.json")


def read_record(folder: Path, number: str) -> JobRecord | None:
    try:
        return JobRecord(**json.loads((folder / f"{JOB_PREFIX}{number}.json").read_text()))
    except FileNotFoundError:
        return None


def latest_record(out: str) -> JobRecord | None:
    """Of the jobs on this sweep folder, the one that was last submitted, started or ended."""
    for path in sorted(state_folder().glob(f"{JOB_PREFIX}*.json"), key=os.path.getmtime)[::-1]:
        record = read_record(path.parent, path.stem.removeprefix(JOB_PREFIX))
        if record and record.out == out:
            return record
    return None
