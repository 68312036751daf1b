"""The contract of a Ray that packtune starts itself, and the usual one: on this machine alone."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from packtune.cluster.embedded.groundwork import ForkServer
from packtune.cluster.embedded.start import embedded_ray
from packtune.cluster.embedded.watchdog import RayWatch
from packtune.resources.machines.nodes import Node


class OwnRay(Protocol):
    nodes: list[Node]
    """They are known before it starts, and then get Ray's ids as their names."""

    def start(
        self,
        lifetime: contextlib.ExitStack,
        needed_later: Sequence[str],
        trial_imports: Sequence[str],
        watch: RayWatch,
    ) -> None:
        """Run until `lifetime` closes, as `embedded_ray` does. `watch` learns of further nodes."""

    def stop_forking(self) -> None:
        """Let each further worker start as a new Python."""


class OnThisMachine:
    def __init__(self, machine: Node) -> None:
        self.nodes = [machine]
        self._forks: ForkServer | None = None

    def start(
        self,
        lifetime: contextlib.ExitStack,
        needed_later: Sequence[str],
        trial_imports: Sequence[str],
        watch: RayWatch,
    ) -> None:
        ray = embedded_ray(self.nodes[0], needed_later, trial_imports)
        self._forks = lifetime.enter_context(ray).forks
        self.nodes = [replace(self.nodes[0], name=sys.modules["ray"].nodes()[0]["NodeID"])]

    def stop_forking(self) -> None:
        if self._forks:
            self._forks.stop_forking()
