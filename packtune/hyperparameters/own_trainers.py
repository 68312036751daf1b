"""The parameters of a trainer that the user brings: its resources, and any others by name."""

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from packtune.hyperparameters.base import AlgorithmParams, Cpus
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.parameter import Refusal, reservation
from packtune.hyperparameters.trainer_kind import TrainerKind
from packtune.hyperparameters.values import ShareOrAuto, Size

ESCAPED = "params."
"""The prefix of a user's parameter whose name, such as `steps`, is that of a results column."""
_RESERVATIONS = ("num_gpus", "gpu_memory", "num_cpus", "host_memory")
_USERS_CODE = TrainerKind(
    declares_parameters=False,
    builds_envs=False,
    has_policy=False,
    knows_workload=False,
    hashes_weights=False,
    may_ignore_seed=True,
    adds_metrics=True,
)


class OwnParams(AlgorithmParams):
    """One config's values for a user's own trainer. Only its resources are declared.

    All other parameters are in `own`, under their column names. They are kept apart so that one
    called `model` or `num_learners` means nothing to the planner.
    """

    memory_parameters = ("host_memory",)
    policy_parameters = starting_parameters = exploration_parameters = ()
    own: dict[str, Any]
    given: list[str]
    """The names of the resource parameters that the spec sets explicitly."""

    num_gpus: ShareOrAuto = reservation(0.0, "The run's GPU [share](../guides/gpus.md).")
    num_cpus: Cpus = reservation(1.0, "The run's CPUs, and its threads.")
    host_memory: Size = reservation("512MiB", "The host memory that is reserved for the run.")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.declared = {name: cls.declared[name] for name in _RESERVATIONS}

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        own = {**self.defaults(), **(values or {})}
        reserved = {name: own.pop(name) for name in _RESERVATIONS}
        vars(self).update(AlgorithmParams.defaults(), **reserved, own=own)
        given = [name for name in _RESERVATIONS if name in (values or {})]
        vars(self).update(num_cpus_for_main_process=self.num_cpus, given=given)

    @classmethod
    def entries_among(cls, entries: Collection[str]) -> dict[str, str]:
        return {name: name for name in entries}

    @property
    def for_trainer(self) -> dict[str, Any]:
        """The user's parameters, by the names that the spec gave them."""
        return {name.removeprefix(ESCAPED): value for name, value in self.own.items()}

    @property
    def fixed_share(self) -> float | None:
        return None if self.gpu_memory else super().fixed_share

    def as_dict(self) -> dict[str, Any]:
        return self.own | {name: getattr(self, name) for name in _RESERVATIONS}

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for the planner's fields. The user's parameters stay."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def tensor_bytes(self, env: EnvFacts) -> int:
        return 0

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        if self.num_gpus == "auto":
            yield Refusal(
                ("num_gpus",), "auto cannot measure your own trainer: give a share, such as 0.25"
            )
        elif self.gpu_memory and self.num_gpus:
            yield Refusal(("gpu_memory", "num_gpus"), "give num_gpus or gpu_memory, not both")
        yield from self._share_refusals()


class ScriptParams(OwnParams):
    algorithm = "script"
    trainer_kind = replace(_USERS_CODE, nests_parameters=True)


class FunctionParams(OwnParams):
    algorithm = "trainer"
    trainer_kind = replace(_USERS_CODE, window=1)


class RLlibConfigParams(OwnParams):
    algorithm = "rllib_config"
    trainer_kind = replace(_USERS_CODE, nests_parameters=True, hashes_weights=True, window=1)
    host_memory = "1GiB"
