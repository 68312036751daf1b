"""Writes into run records where and how their trial computes: hardware, versions and code."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from packtune.engines.trainer import Trainer
from packtune.envs.inspection.packages import env_packages
from packtune.provenance.code_hashes import UserCode
from packtune.provenance.versions import ARITHMETIC, code_hash, processor, versions
from packtune.resources.machines.cards import card_load
from packtune.search_spaces.configs import Run
from packtune.store.runs.records import RunRecord

# Keys of a record's `conditions`. If one changes when a run resumes, its results may differ from
# those of a run that never stopped.
_AFFECTS_ARITHMETIC = (
    "arithmetic",
    "torch",
    "numpy",
    "gymnasium",
    "instructions",
    "card",
    "stack_size",
    "compiled",
    "compiler",
    "streams",
    "jax",
    "neighbours",
)


class TrialConditions:
    """Collects a trial's hardware, versions and resource use for the records of its runs."""

    def __init__(self, run: Run, driver_code: Mapping[str, str]) -> None:
        self._code = UserCode(run.code_references, run.env.folder, driver_code)
        self.actors: list[dict[str, Any]] = []
        self._uses_jax = run.env.facts.uses_jax
        self._loads: list[float] = []
        self._machine: dict[str, Any] = versions() | {
            "arithmetic": ARITHMETIC,
            "processor": processor(),
            "env_code": code_hash("".join(run.env.references[:1]), run.env.folder),
            "model_code": code_hash(run.params.model, run.env.folder),
            "env_packages": env_packages(run.env),
        }

    def changed_since(self, record: RunRecord) -> list[str]:
        """The user's files and the env's packages that are no longer as this run last had them."""
        code = self._code.current(record.code) | self._code.imported()
        changed = [name for name, was in record.code.items() if code.get(name, was[-1]) != was[-1]]
        packages = self._machine["env_packages"]
        before = record.conditions.get("env_packages", {})
        return changed + [name for name, was in before.items() if packages.get(name, was) != was]

    def note(self, trainer: Trainer, records: Iterable[RunRecord]) -> None:
        """Write the trial's current facts into these records.

        A run that resumed under conditions that affect its arithmetic is marked as inexact.
        """
        first = not self.actors
        self.actors, computed_in = trainer.actors(), trainer.computed_in()
        main = self.actors[0]
        holder = next((actor for actor in self.actors if actor["gpu_ids"]), main)
        if holder["card"] and not first and (load := card_load(holder["card_uuid"])) is not None:
            self._loads.append(load)
        is_padded = computed_in.pop("needs_one_size", True) and main["card"]
        stack = computed_in["stack_size"] if is_padded else None
        conditions = self._machine | {"card": holder["card"], "stack_size": stack}
        torch = sys.modules.get("torch") if computed_in["compiled"] else None
        conditions |= {
            "instructions": torch and torch.backends.cpu.get_cpu_capability(),
            "compiled": computed_in["compiled"],
            "compiler": computed_in.pop("compiler", None),
        }
        if streams := computed_in.pop("streams", None):
            conditions["streams"] = streams
        notes, code = list(trainer.notes), self._code.imported() | computed_in.pop("code", {})
        if neighbours := computed_in.pop("neighbours", None):
            conditions["neighbours"] = neighbours
            notes.append("it shared a simulator with other runs, on which its exact results depend")
        if holder["card"] and self._uses_jax:
            conditions["jax"] = "gpu" if any(a.get("jax") == "gpu" for a in self.actors) else "cpu"
            if conditions["jax"] == "cpu":
                notes.append(
                    "JAX computed on the CPU, as in env processes or without its CUDA plugin"
                )
        if kernels := sorted({each for a in self.actors for each in a.get("unrepeatable", ())}):
            conditions["unrepeatable"] = ", ".join(kernels)
            notes.append(f"it does not repeat: a GPU has no repeatable {', '.join(kernels)}")
        facts = computed_in | {
            "node": main["node"],
            "gpu_ids": list(dict.fromkeys(i for actor in self.actors for i in actor["gpu_ids"])),
            "gpu_load": sum(self._loads) / len(self._loads) if self._loads else None,
            "actors": self.actors,
            "conditions": conditions,
        }
        facts = {name: value for name, value in facts.items() if value is not None}
        host_memory = sum(actor["host_memory"] for actor in self.actors)
        gpu_memory = sum(actor["peak_gpu_memory"] or 0 for actor in self.actors)
        # Compilers and matrix libraries choose their code by the processor, and torch's
        # `instructions` do not even tell an Arm from an older x86.
        compared = (*_AFFECTS_ARITHMETIC, *(() if main["card"] else ("processor",)))
        for record in records:
            changes = (record.conditions.get(k) != conditions.get(k) for k in compared)
            if (first and record.iterations and any(changes)) or (kernels and record.resumed):
                record.resumed = "inexactly"
            for name, version in code.items():
                if record.code.setdefault(name, [version])[-1] != version:
                    record.code[name].append(version)
                    record.resumed = record.resumed and "inexactly"
            record.add_notes(*notes)
            vars(record).update(facts)
            record.peak_host_memory = max(record.peak_host_memory or 0, host_memory)
            record.peak_gpu_memory = max(record.peak_gpu_memory or 0, gpu_memory) or None
