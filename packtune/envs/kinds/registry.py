"""Lists the kinds of env, and finds the kind of a run's env."""

from typing import Any

from packtune.envs.building.builder import maker_of
from packtune.envs.kinds.base import EnvKind
from packtune.envs.kinds.copies import CopiesKind
from packtune.envs.kinds.emulators import EmulatorKind
from packtune.envs.kinds.jax_envs import BraxKind, GymnaxKind
from packtune.envs.kinds.pettingzoo_envs import PettingZooKind
from packtune.envs.kinds.simulators import SimulatorKind
from packtune.envs.kinds.torch_envs import TorchKind
from packtune.envs.kinds.vectors import GymnasiumVectorKind
from packtune.envs.kinds.vmas_envs import VmasKind
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.schema.sections import Recovery

ENV_KINDS: dict[str, type[EnvKind]] = {
    "copies": CopiesKind,
    "vector": GymnasiumVectorKind,
    "simulator": SimulatorKind,
    "torch": TorchKind,
    "emulator": EmulatorKind,
    "gymnax": GymnaxKind,
    "brax": BraxKind,
    "pettingzoo": PettingZooKind,
    "vmas": VmasKind,
}
"""From the general to the special: where several recognise an env, the last of them gets it."""


def owner_of_name(reference: str) -> type[EnvKind] | None:
    """The kind that looks this `env` up by itself, so that Gymnasium is not asked for it."""
    return next((each for each in reversed(ENV_KINDS.values()) if each.owns_name(reference)), None)


def owner_of_object(built: Any) -> type[EnvKind] | None:
    """The kind of an env that a function has built, where that is none of Gymnasium's."""
    return next((each for each in reversed(ENV_KINDS.values()) if each.owns_object(built)), None)


def kind_of(env: RunEnv, stall_seconds: float = Recovery().stall_seconds) -> EnvKind:
    """The kind that builds and steps this env.

    An examined env carries its kind in its facts, so a worker looks nothing up. For any other,
    this imports the env's code, and raises BadInput if there is none.
    """
    if known := env.facts.kind or owner_of_name(env.reference):
        return known(env)
    kinds = [each(env) for each in reversed(ENV_KINDS.values())]
    if claimant := next((kind for kind in kinds if kind.claims(stall_seconds)), None):
        return claimant
    maker = maker_of(env)
    return next(kind for kind in kinds if kind.recognises(maker))
