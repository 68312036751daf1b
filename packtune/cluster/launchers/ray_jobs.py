"""The default launcher: it runs a sweep as a Ray Job, through a cluster's Jobs server."""

import asyncio
import contextlib
import functools
import logging
import os
import re
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from packtune.child_processes import users_hash_seed
from packtune.cluster.connection import WRONG_TOKEN
from packtune.cluster.launchers.base import JOB_MODULE, Launcher, Submission, latest_progress
from packtune.cluster.upload import staged
from packtune.errors import BadInput, describe_error, short_repr
from packtune.process_state import environment
from packtune.provenance.versions import versions
from packtune.ray_compat import jobs_server_ray_version, literal_in_runtime_env
from packtune.store.files.storage import Storage

# Ray would otherwise kill a stopped job after three seconds, before its runs are saved.
_CLEAN_STOP = {"RAY_JOB_STOP_SIGNAL": "SIGINT", "RAY_JOB_STOP_WAIT_TIME_S": "120"}
# Enough of a followed log to hold Ray's reason for a failure.
_KEPT_CHUNKS = 1000


def _check_destination(out: str) -> None:
    """Raise BadInput unless `out` will outlast the job: an absolute path or a storage URI."""
    if "://" in out:
        Storage.check_uri(out)
    elif not os.path.isabs(out):
        raise BadInput(
            f"--out {short_repr(out)} would lie in the job's temporary folder and be lost; give an "
            "absolute path that every node shares, or an object store such as s3://bucket/folder"
        )


def _missing_reason(info: Any, log: str) -> str:
    """Ray's reason for a job that failed with no exit of its driver, unless the log has it.

    The runtime env could not be built, say, or the driver's node died.
    """
    failed_in_ray = info.status == "FAILED" and info.driver_exit_code is None
    reason = (info.message or "").strip() if failed_in_ray else ""
    return "" if reason in log else f"{reason}\n"


class RayJobs(Launcher):
    """Runs the driver on a running Ray cluster. `address` is the URL of its Jobs server."""

    required = ("address", "out")

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        """Ray's client for the server, and the version of Ray that runs there."""
        address = self.address
        if not re.fullmatch(r"https?://[^@\s]+", address):
            raise BadInput("--address takes the Jobs server's URL, such as http://127.0.0.1:8265")
        import ray
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray").setLevel(logging.ERROR)
        try:
            # Ray's client prefers this variable, and then RAY_ADDRESS, to its argument.
            with environment({"RAY_API_SERVER_ADDRESS": address.rstrip("/")}):
                client = JobSubmissionClient(address.rstrip("/"))
            return client, jobs_server_ray_version(client)
        except ray.exceptions.AuthenticationError:
            raise BadInput(f"the Jobs server at {address} {WRONG_TOKEN}") from None
        except OSError:
            raise BadInput(f"cannot reach a Ray Jobs server at {address}") from None
        except (RuntimeError, KeyError, ValueError) as error:
            missing = "ray[default]" in str(error)
            reason = "install packtune[cluster]" if missing else describe_error(error)
            raise BadInput(f"cannot use the Jobs server at {address}: {reason}") from None

    def submit(self, submission: Submission, say: Callable[[str], None]) -> str:
        """Upload packtune and the user's code, and start the driver in that upload."""
        _check_destination(submission.out)
        (client, theirs), ours = self._connection, versions()["ray"]
        if theirs.split(".")[:2] != ours.split(".")[:2]:
            raise BadInput(f"the cluster runs Ray {theirs}, and packtune needs Ray {ours}")
        variables, pip = {**users_hash_seed(), **submission.variables}, list(submission.pip)
        literal = {name: literal_in_runtime_env(value) for name, value in variables.items()}
        earlier = getattr(submission.spec.search, "learn_from", ())
        if relative := [name for name in earlier if name[0] not in "/~" and "://" not in name]:
            advice = "give its full path on the cluster, or its URI"
            raise BadInput(f"search.learn_from: {relative[0]} would not be uploaded; {advice}")
        with staged(submission.spec, say) as (upload, spec_folder):
            submission.write_request(upload, spec_folder, "auto")
            runtime_env = {"working_dir": str(upload), "env_vars": _CLEAN_STOP | literal}
            return client.submit_job(
                entrypoint=f"exec python -u -m {JOB_MODULE}",
                submission_id=f"packtune-{uuid.uuid4().hex[:10]}",
                runtime_env=runtime_env | ({"pip": pip} if pip else {}),
                metadata={"name": submission.spec.name, "out": submission.out},
            )

    @contextlib.contextmanager
    def _errors_as_messages(self, job: str) -> Iterator[None]:
        """Check the job's id, and turn the errors of a request about the job into BadInput."""
        import aiohttp

        if not re.fullmatch(r"[\w-]+", job):
            raise BadInput(f"{short_repr(job)} is not a job id")
        try:
            yield
        except (OSError, aiohttp.ClientError):
            raise BadInput(
                f"lost the Jobs server at {self.address}; the job is not affected"
            ) from None
        except RuntimeError as error:
            reason = (
                f"has no job {job}" if "404" in str(error) else f"answered {describe_error(error)}"
            )
            raise BadInput(f"the Jobs server at {self.address} {reason}") from None

    def _ask(self, method: str, job: str) -> Any:
        client, _ = self._connection
        with self._errors_as_messages(job):
            return getattr(client, method)(job)

    def logs(self, job: str) -> str:
        """The job's output, and Ray's reason if the job failed outside our code."""
        log = str(self._ask("get_job_logs", job))
        return log + _missing_reason(self._ask("get_job_info", job), log)

    def follow(self, job: str, show: Callable[[str], None]) -> None:
        latest: deque[str] = deque(maxlen=_KEPT_CHUNKS)

        async def tail() -> None:
            async for text in self._connection[0].tail_job_logs(job):
                latest.append(text)
                show(text)

        self._ask("get_job_status", job)  # Only this request says that a job is unknown.
        with self._errors_as_messages(job):
            asyncio.run(tail())
        self._wait_for_end(job)
        if reason := _missing_reason(self._ask("get_job_info", job), "".join(latest)):
            show(reason)

    def _wait_for_end(self, job: str) -> None:
        while not self._ask("get_job_status", job).is_terminal():
            time.sleep(0.5)

    def exit_status(self, job: str) -> int:
        info = self._ask("get_job_info", job)
        if info.status == "STOPPED":
            return 130
        if info.status == "SUCCEEDED":
            return 0
        return 2 if info.driver_exit_code == 2 else 1

    def status(self, job: str) -> str:
        """Progress is read from the log, because the sweep folder may be out of reach."""
        info, log = self._ask("get_job_info", job), self.logs(job)
        about = f"{info.metadata.get('name')} -> {info.metadata.get('out')}"
        latest = latest_progress(log) or info.message or ""
        return f"{job}: {str(info.status).lower()}; {about}\n{latest}".rstrip()

    def stop(self, job: str) -> None:
        self._ask("stop_job", job)
        self._wait_for_end(job)
