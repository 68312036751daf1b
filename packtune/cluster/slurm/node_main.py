"""The program on each node of a Slurm job: it runs a node of the driver's Ray there.

It and the driver exchange lines of JSON, through srun. It describes its machine, is told where the
head is, and answers with its node's id. It ends when its input does.
"""

import contextlib
import json
import os
import select
import socket
import sys
from dataclasses import asdict
from typing import Any

from packtune.cluster.embedded.start import further_node
from packtune.cluster.embedded.watchdog import RayWatch
from packtune.output import own_process
from packtune.process_state import has_outlived_sigterm, outlive_sigterm
from packtune.resources.machines.nodes import this_machine, with_memory_up_to

MESSAGE = "packtune-node "
"""Begins each of its lines. A site's prolog may print others."""
STOP_FORKING, TERMINATED = "stop forking", "terminated"


def _say(message: object) -> None:
    print(f"\n{MESSAGE}{json.dumps(message)}", flush=True)


def _address_towards(head: str) -> str:
    """This machine's address on the way to the head. Connecting by UDP sends nothing."""
    host, _, port = head.rpartition(":")
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, int(port)))
        return str(probe.getsockname()[0])


class _Orders:
    """The driver's lines. While it waits for one, it passes on a SIGTERM and watches the node."""

    def __init__(self) -> None:
        self._lines = open(0, "rb", buffering=0, closefd=False)  # noqa: SIM115
        self._has_told, self.watch = False, RayWatch()

    def next(self) -> Any:
        """None once the driver has gone."""
        while not select.select([self._lines], [], [], 0.2)[0]:
            if has_outlived_sigterm() and not self._has_told:
                self._has_told = True
                _say(TERMINATED)
            self.watch.poll()
            if self.watch.cause:
                sys.exit(self.watch.cause)
        return json.loads(self._lines.readline() or "null")


def main(simulate_gpus: int, memory: int) -> None:
    outlive_sigterm()
    own_process()
    machine, orders = with_memory_up_to(this_machine(None, simulate_gpus), memory), _Orders()
    _say({"machine": asdict(machine), "driver": os.environ["SLURM_LAUNCH_NODE_IPADDR"]})
    if not (order := orders.next()):
        return
    sys.path[:0] = order["import_path"]
    host = _address_towards(order["head"])
    with further_node(machine, order["trial_imports"], host, order["head"]) as (base, node_id):
        orders.watch.find_processes()
        _say(node_id)
        while orders.next() == STOP_FORKING:
            if base.forks:
                base.forks.stop_forking()


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        main(*map(int, sys.argv[1:]))
