"""Remembers measured costs in the cache folder, for the next sweep of the same shape."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict

from pydantic import TypeAdapter, ValidationError

from packtune.engines.compilers import cache_folder
from packtune.errors import SweepError
from packtune.provenance.versions import code_hash, processor, versions
from packtune.resources.costs import TrialCost
from packtune.resources.machines.nodes import Node
from packtune.search_spaces.configs import Run, digest
from packtune.store.files.storage import Storage


class CostCache:
    """A cost holds for the same code, libraries and kinds of node. Any file may be lost."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._storage = Storage(cache_folder() / "costs")
        kinds = {
            (node.accelerator or "", node.gpu_memory, node.simulated) for node in nodes if node.gpus
        }
        self._machine = [sorted(kinds), processor(), versions()]

    def _name(self, run: Run) -> str:
        code = [code_hash(each, run.env.folder) for each in (*run.env.references, run.params.model)]
        return f"{digest([run.shape, code, self._machine])}.json"

    def recall(self, run: Run) -> TrialCost | None:
        try:
            return TypeAdapter(TrialCost).validate_json(self._storage.read(self._name(run)) or b"")
        except (SweepError, ValidationError):
            return None

    def remember(self, run: Run, cost: TrialCost) -> None:
        with contextlib.suppress(SweepError):
            self._storage.write(self._name(run), json.dumps(asdict(cost)).encode())
