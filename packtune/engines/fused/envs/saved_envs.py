"""The format of a run's envs in its checkpoint, and a check for untrusted checkpoints."""

import pickle
from collections.abc import Sequence

from packtune.envs.failures import EnvFailure
from packtune.envs.stepping.run_envs import SavedEnvs
from packtune.errors import describe_error
from packtune.store.files.unpickling import DATA, NamesCode, unpickled

_PARTS, _HALVES = b"parts:", b"halves:"

# Whatever arguments and attributes a pickle gives these, they run no other code.
_PLAIN_CLASSES = {
    "gymnasium.envs.classic_control": (
        "acrobot.AcrobotEnv cartpole.CartPoleEnv cartpole.CartPoleVectorEnv pendulum.PendulumEnv "
        "mountain_car.MountainCarEnv continuous_mountain_car.Continuous_MountainCarEnv"
    ),
    "gymnasium.envs.toy_text": (
        "blackjack.BlackjackEnv cliffwalking.CliffWalkingEnv frozen_lake.FrozenLakeEnv taxi.TaxiEnv"
    ),
    "gymnasium.envs.registration": "EnvSpec",
    "gymnasium.spaces": "box.Box discrete.Discrete multi_discrete.MultiDiscrete tuple.Tuple",
    "gymnasium.vector": "sync_vector_env.SyncVectorEnv vector_env.AutoresetMode",
    "gymnasium.wrappers.common": "OrderEnforcing PassiveEnvChecker TimeLimit",
    "numpy.random": (
        "_pcg64.PCG64 _pickle.__bit_generator_ctor _pickle.__generator_ctor "
        "bit_generator.SeedSequence bit_generator.__pyx_unpickle_SeedSequence"
    ),
    "packtune.envs.kinds.emulators": "ArcadeEnvs",
}
_PLAIN = DATA | {
    f"{package}.{name}" for package, names in _PLAIN_CLASSES.items() for name in names.split()
}


def joined_parts(parts: Sequence[SavedEnvs]) -> bytes:
    return _PARTS + pickle.dumps(list(map(tuple, parts)))


def parts_of(saved: bytes, count: int) -> list[SavedEnvs]:
    """The reverse of `joined_parts`. Without its prefix, `saved` is one pickle of `count` envs."""
    if not saved.startswith(_PARTS):
        return [SavedEnvs("pickle", 0, count, saved)]
    return [SavedEnvs(*each) for each in unpickled(saved.removeprefix(_PARTS), DATA)]


def joined_halves(halves: list[bytes | None]) -> bytes:
    return _HALVES + pickle.dumps(halves)


def halves_of(saved: bytes) -> list[bytes] | None:
    """The reverse of `joined_halves`. None where the envs were saved as one vector env."""
    return unpickled(saved.removeprefix(_HALVES), DATA) if saved.startswith(_HALVES) else None


def require_plain_envs(saved: bytes) -> None:
    """Raise EnvFailure unless loading these envs can run no code of their writer's choosing."""
    try:
        for half in filter(None, halves_of(saved) or [saved]):
            for part in parts_of(half, 0):
                if part.kind == "state":
                    raise NamesCode("a state of any type")
                unpickled(part.content, _PLAIN)
    except NamesCode as error:
        raise EnvFailure(
            f"you did not write its checkpoint, and they hold {error}; --trust loads such envs"
        ) from None
    except Exception as error:
        raise EnvFailure(describe_error(error)) from None
