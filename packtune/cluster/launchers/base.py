"""The contract of a launcher, which is behind `packtune submit`, `status`, `logs` and `stop`."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from packtune.errors import BadInput
from packtune.resources.machines.nodes import Node
from packtune.resources.planner import Plan, Planner
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.ownership import FolderKey

JOB_MODULE, REQUEST = "packtune.cli.job_main", "request.json"
"""The program that is a job's driver, and the file in its working folder that it reads.

Its arguments may name another folder, and then `REQUEUED`.
"""
REQUEUED = "requeued"
"""Says that the job has trained before, so that the user's consents for its first start lapse."""
QUEUE_SECONDS = 20.0
"""The pause between two questions about a job, since one controller serves a whole site."""


@dataclass(frozen=True)
class Submission:
    """A validated sweep, and what `packtune submit` was told about running it."""

    spec: Spec
    plan: Callable[[list[Node]], tuple[Planner, Plan]]
    """Plans the sweep for these nodes. Raises BadInput if it cannot run on them."""
    out: str
    run_options: Mapping[str, Any]
    """`simulate_gpus`, `retry_failed`, `accept_code_change` and `trust`, for the job's driver."""
    pip: Sequence[str]
    variables: Mapping[str, str]
    flags: Sequence[str]
    """Those of the launcher's own `flags` that were given."""
    arguments: Sequence[str]
    """What followed `--` on the command line."""

    def write_request(self, folder: Path, spec_folder: Path, ray_address: str | None) -> None:
        """Write what JOB_MODULE needs into the `folder` in which it will start.

        The job finds the user's code at `spec_folder`. It attaches to the Ray at `ray_address`, or
        else starts the embedded one. It signs the sweep folder with a key made here, so that the
        folder counts as the user's own. All this travels as data, and so meets no shell.
        """
        request = {
            "spec": self.spec.written(),
            "folder": str(spec_folder),
            "origin": str(self.spec.folder),
            "out": self.out,
            "key": vars(FolderKey.for_new_folder(self.out.rstrip("/"))),
            "address": ray_address,
        }
        (folder / REQUEST).write_text(json.dumps({**request, **self.run_options}))


class Launcher(ABC):
    """Decides where a sweep's driver runs, and how Ray comes up for it.

    A new launcher is a subclass and a line in registry.py. `submit --NAME` then chooses it. The ids
    of its jobs must begin with `NAME-`, by which the other commands find it. Each method raises
    BadInput for an unknown job, or where the launcher's service cannot be reached.
    """

    usage: ClassVar[str] = ""
    """What `submit --help` says about `--NAME` and the `flags`."""
    flags: ClassVar[tuple[str, ...]] = ()
    """On/off options that `submit` takes only with this launcher, such as `--print`."""
    required: ClassVar[tuple[str, ...]] = ()
    """Which of the options `address` and `out` it cannot do without."""

    def __init__(self, address: str) -> None:
        self.address = address

    @abstractmethod
    def submit(self, submission: Submission, say: Callable[[str], None]) -> str | None:
        """Start the job and return its id, or None after a dry run. `say` prints a note."""

    @abstractmethod
    def status(self, job: str) -> str:
        """Describe the job's state, with its latest progress or how it ended."""

    @abstractmethod
    def logs(self, job: str) -> str:
        """The job's output so far."""

    @abstractmethod
    def follow(self, job: str, show: Callable[[str], None]) -> None:
        """Pass the job's output to `show` as it comes, until the job has ended."""

    @abstractmethod
    def exit_status(self, job: str) -> int:
        """The exit status of an ended job, as `packtune run` would have given it."""

    @abstractmethod
    def stop(self, job: str) -> None:
        """Stop a job as Ctrl-C would, and wait until it has saved its runs and ended."""

    @classmethod
    def job_on(cls, out: str) -> str | None:
        """A job that works on this sweep folder or waits to, where that is known."""
        return None


def latest_progress(log: str) -> str:
    """A job's output from its last line of progress on. Empty before the first."""
    starts = [found.start() for found in re.finditer(r"(?m)^\[ *\d+ s\]", log)]
    return log[starts[-1] :] if starts else ""


def job_variables(settings: Sequence[str]) -> dict[str, str]:
    """Parse the `--env` options into the job's environment variables.

    Each is NAME=VALUE, or a bare NAME, which takes this process's value and so keeps it off the
    command line.
    """
    variables = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise BadInput("--env takes NAME or NAME=VALUE, with a name of letters, digits and _")
        if not equals and name not in os.environ:
            raise BadInput(f"--env {name}: that variable is not set here")
        variables[name] = value if equals else os.environ[name]
        # Python holds each such byte as a lone surrogate, on which Ray's workers crash.
        if re.search(r"[\ud800-\udfff]", variables[name]):
            raise BadInput(
                f"--env {name}: Ray can pass only UTF-8; encode the value, say in base64"
            )
    return variables
