"""Runs packtune's own Ray over the nodes of a Slurm job. Its head is here, and trains nothing."""

import contextlib
import ipaddress
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from packtune.child_processes import import_variables, module_command
from packtune.cluster.embedded.groundwork import own_import_path, ray_variables
from packtune.cluster.embedded.start import embedded_ray
from packtune.cluster.embedded.watchdog import RayWatch
from packtune.cluster.slurm import node_main
from packtune.cluster.slurm.commands import ONE_TASK, allocated_nodes, step_variables
from packtune.errors import BadInput, SweepError
from packtune.hyperparameters.values import GIB
from packtune.process_state import in_slurm_job
from packtune.resources.machines.nodes import Node

# The step in which salloc may open its shell, in place of the login node.
_INTERACTIVE_STEP = "4294967290"
# A first import from a network file system can take minutes.
_ANSWER_SECONDS, _END_SECONDS = 900, 8
_ONLY_HERE = "To train on this machine alone, pass --cpus"


def reaches_beyond_this_machine() -> bool:
    """Whether this process may use other machines of a Slurm job.

    A batch script may, and so may salloc's shell. A task that srun has started keeps to its node.
    """
    is_task = os.environ.get("SLURM_STEP_ID", _INTERACTIVE_STEP) != _INTERACTIVE_STEP
    is_whole_job = "SLURMD_NODENAME" in os.environ and os.environ.get("SLURM_JOB_NUM_NODES") == "1"
    return in_slurm_job() and "SLURM_JOB_NUM_NODES" in os.environ and not (is_task or is_whole_job)


class _Step:
    """node_main.py on one node. A step on several would not get all the GPUs of each."""

    def __init__(self, node: Node, simulate_gpus: int) -> None:
        self.name = node.name
        command = [*ONE_TASK, f"--nodelist={node.name}", "--whole", "--job-name=packtune-ray"]
        command += [f"--gpus={node.gpus}"] * bool(node.gpus)
        self.process = subprocess.Popen(
            command + module_command(node_main.__name__, simulate_gpus, node.memory or 0),
            env=step_variables() | ray_variables() | import_variables(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,  # On Ctrl-C the trials must save first.
        )
        self._answers: queue.Queue[Any] = queue.Queue()
        self._other_lines: deque[str] = deque(maxlen=10)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self.process.stdout
        for line in (each.decode(errors="replace").strip() for each in self.process.stdout):
            if not line.startswith(node_main.MESSAGE):
                self._other_lines += [line] if line else []
            elif (said := json.loads(line.removeprefix(node_main.MESSAGE))) == node_main.TERMINATED:
                # In a pre-emption's grace time, only a job's steps get that signal.
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                self._answers.put(said)
        self._answers.put(None)

    def answer(self) -> Any:
        with contextlib.suppress(queue.Empty):
            if (answer := self._answers.get(timeout=_ANSWER_SECONDS)) is not None:
                return answer
        said = "".join(f"\n  {line}" for line in self._other_lines) or " it gave no answer"
        raise SweepError(f"Ray did not start on the node {self.name}:{said}")

    def tell(self, order: object) -> None:
        """With None, the node ends."""
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{json.dumps(order)}\n".encode())


class OnAllocation:
    """An `OwnRay`. It starts a step on each node at once, to learn what the job has there."""

    def __init__(self, simulate_gpus: int, lifetime: contextlib.ExitStack) -> None:
        job = os.environ["SLURM_JOB_ID"]
        try:
            held = allocated_nodes(job)
        except BadInput as error:
            raise BadInput(f"cannot use Slurm job {job}: {error}. {_ONLY_HERE}") from None
        if not held:
            raise BadInput(f"Slurm job {job} holds no nodes. {_ONLY_HERE}")
        self._steps: list[_Step] = []
        lifetime.callback(self._end_steps)
        self._steps += (_Step(node, simulate_gpus) for node in held)
        answers = [step.answer() for step in self._steps]
        self.nodes = [
            replace(Node(**answer["machine"]), name=step.name)
            for step, answer in zip(self._steps, answers, strict=True)
        ]
        # Each has said from where its step was started, which is an address that it can reach.
        addresses = (ipaddress.ip_address(answer["driver"]) for answer in answers)
        self._host = str(min(addresses, key=lambda each: each.is_loopback))

    def start(
        self,
        lifetime: contextlib.ExitStack,
        needed_later: Sequence[str],
        trial_imports: Sequence[str],
        watch: RayWatch,
    ) -> None:
        lifetime.enter_context(embedded_ray(Node("", 0, 0, GIB), needed_later, (), self._host))
        lifetime.callback(self._end_steps)
        head = sys.modules["ray"].get_runtime_context().gcs_address
        order = {"head": head, "trial_imports": trial_imports, "import_path": own_import_path()}
        for step in self._steps:
            step.tell(order)
        ids = [step.answer() for step in self._steps]
        self.nodes = [replace(node, name=each) for node, each in zip(self.nodes, ids, strict=True)]
        for step in self._steps:
            watch.also_watch(f"node on {step.name}", step.process.pid)

    def stop_forking(self) -> None:
        for step in self._steps:
            step.tell(node_main.STOP_FORKING)

    def _end_steps(self) -> None:
        steps, self._steps, until = self._steps, [], time.monotonic() + _END_SECONDS
        for step in steps:
            step.tell(None)
        for process in (step.process for step in steps):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(until - time.monotonic())
            process.terminate()  # On this, srun kills its step.
            process.wait()
