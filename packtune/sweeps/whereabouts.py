"""Notes in run records where and how their trial computes."""

from collections.abc import Iterable
from typing import Any

import torch

from packtune.analysis.records import RunRecord
from packtune.resources.cards import card_load
from packtune.sweeps.engines.base import Engine
from packtune.sweeps.envs.source import EnvSource
from packtune.sweeps.provenance import code_hash, processor, versions

# A run that goes on under other values of these has no uninterrupted twin.
_ARITHMETIC = (
    "torch",
    "instructions",
    "card",
    "stack_size",
    "env_code",
    "model_code",
    "compiled",
    "compiler",
)


class Whereabouts:
    def __init__(self, env: EnvSource, model: str) -> None:
        self.actors: list[dict[str, Any]] = []
        self._loads: list[float] = []
        self._machine = versions() | {
            "processor": processor(),
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "env_code": code_hash(env.reference, env.folder),
            "model_code": code_hash(model, env.folder),
        }

    def note(self, engine: Engine, records: Iterable[RunRecord]) -> None:
        first, self.actors, computed_in = not self.actors, engine.actors(), engine.computed_in()
        main = self.actors[0]
        holder = next((actor for actor in self.actors if actor["gpu_ids"]), main)
        if (
            holder["card"]
            and not first
            and (load := card_load(str(holder["gpu_ids"][0]))) is not None
        ):
            self._loads.append(load)
        stack = computed_in["stack_size"] if main["card"] else None
        replay = self._machine | {"card": holder["card"], "stack_size": stack}
        replay |= {
            "compiled": computed_in["compiled"],
            "compiler": computed_in.pop("compiler", None),
        }
        facts = computed_in | {
            "node": main["node"],
            "gpu_ids": list(dict.fromkeys(i for actor in self.actors for i in actor["gpu_ids"])),
            "gpu_load": sum(self._loads) / len(self._loads) if self._loads else None,
            "actors": self.actors,
            "replay": replay,
        }
        host_memory = sum(actor["host_memory"] for actor in self.actors)
        gpu_memory = sum(actor["peak_gpu_memory"] or 0 for actor in self.actors)
        for record in records:
            if record.iterations and any(
                record.replay.get(f) != replay.get(f) for f in _ARITHMETIC
            ):
                record.resumed = "inexactly"
            record.notes = list(dict.fromkeys(record.notes + engine.notes))
            vars(record).update({name: value for name, value in facts.items() if value is not None})
            record.peak_host_memory = max(record.peak_host_memory or 0, host_memory)
            record.peak_gpu_memory = max(record.peak_gpu_memory or 0, gpu_memory) or None
