"""The kind of an emulator that steps a batch natively: Atari in ale-py, and envpool's games."""

import importlib
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from types import ModuleType
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from packtune.envs.building.builder import Maker
from packtune.envs.building.constructors import WorkerIndex
from packtune.envs.inspection.examining import building
from packtune.envs.kinds.vectors import VectorKind
from packtune.envs.spaces.facts import facts_of, spaces_of
from packtune.errors import BadInput, suggestion
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.secret_values import resolved

ATARI, PROCGEN, ENVPOOL = "ALE/", "Procgen/", "envpool/"
# A game resumes by playing its logged actions again, which takes a few minutes for this many steps.
# Past it, a resumed run starts new episodes.
MAX_LOGGED_STEPS = 500_000
# The families of envpool whose envs have one player, a flat observation and unclipped scores.
_ENVPOOL_FAMILIES = ("envpool.mujoco.gym", "envpool.classic_control", "envpool.box2d")
_OURS = ("seed", "env_seed", "num_envs", "batch_size", "autoreset_mode")
# The emulator settings that `env_config` may not hold, each with the reason that the user is given.
_RESERVED = {
    "reward_clipping": "would clip the scores too; set clip_rewards under params",
    "episodic_life": "would cut the scores short; set terminal_on_life_loss under params",
    "life_loss_info": "would cut the scores short; set terminal_on_life_loss under params",
    "num_threads": "would use CPUs that Ray has not reserved; set num_env_threads under params",
} | dict.fromkeys(_OURS, "is set by packtune")


class EmulatorKind(VectorKind):
    """A game named `ALE/...`, `Procgen/...` or `envpool/...`, which steps on threads of its own."""

    takes_wrappers = False

    @staticmethod
    def owns_name(reference: str) -> bool:
        pattern = f"(ale_py:)?({ATARI}|{PROCGEN}|{ENVPOOL})[^:]*"
        return bool(re.fullmatch(pattern, reference, re.IGNORECASE))

    def maker(self) -> Maker:
        _require(self.env.reference)
        return ArcadeEnvs

    def libraries(self) -> set[str]:
        return {"ale_py" if _is_atari(self.env.reference) else "envpool"}

    def vector(self, count: int, threads: int = 1, worker: WorkerIndex | None = None) -> Any:
        games = ArcadeEnvs(self.env.reference, self.env.settings, count)
        games.threads = threads
        return games

    def examine(self, stall_seconds: float, ask_lives: bool) -> EnvFacts:
        """A library's emulator is trusted and not played. Even a reset is slow."""
        with building(), closing(self.vector(1)) as games:
            facts = replace(facts_of(*spaces_of(games)), is_atari=_is_atari(self.env.reference))
            lives = ask_lives and "lives" in games.reset(seed=0)[1]
        return replace(facts, is_vector=True, lives=lives, threaded=True, slow_to_restore=True)


def _is_atari(reference: str) -> bool:
    return reference.removeprefix("ale_py:").upper().startswith(ATARI)


def _library(name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if re.search("Qt ?5", str(error)):
            raise _no_qt() from error
        raise BadInput(f"this env needs {name}: install packtune[{extra}] ({error})") from error


def _no_qt() -> BadInput:
    return BadInput("Procgen needs the Qt 5 GUI library: on Debian or Ubuntu, install libqt5gui5")


def _require(reference: str) -> None:
    """Raises BadInput unless this process has the game and its libraries."""
    reference = reference.removeprefix("ale_py:")
    if _is_atari(reference):
        _library("ale_py", "atari")
        games = [name for name in gym.registry if name.startswith(ATARI)]
    elif reference.lower().startswith(ENVPOOL):
        specs = _library("envpool", "envpool").registration.registry.specs
        games = [ENVPOOL + name for name, spec in specs.items() if spec[0] in _ENVPOOL_FAMILIES]
    else:
        envpool, procgen = (_library(name, "envpool") for name in ("envpool", "envpool.procgen"))
        try:
            procgen.ProcgenEnvSpec  # noqa: B018 - envpool reports a missing Qt only here.
        except ImportError as error:
            raise _no_qt() from error
        specs = envpool.registration.registry.specs
        games = [PROCGEN + name for name, spec in specs.items() if spec[0] == procgen.__name__]
    if reference not in games:
        raise BadInput(f"unknown env '{reference}'; {suggestion(reference, games)}")


class ArcadeEnvs(VectorEnv[Any, Any, Any]):
    """A vector env of one game of ale-py or envpool that can be pickled into a checkpoint.

    Neither library gives out its state, but both are deterministic. So this pickles as its seed
    and its logged actions, and plays them again when it is loaded.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(self, reference: str, settings: Mapping[str, Any], count: int) -> None:
        _require(reference)
        if reserved := settings.keys() & _RESERVED.keys():
            name = min(reserved)
            raise BadInput(f"env_config.{name} {_RESERVED[name]}")
        self._reference = reference.removeprefix("ale_py:")
        self._settings, self.num_envs = dict(settings), count
        self.threads = 1
        """How many threads step the emulators. A change takes effect at the next reset."""
        self._seed = 0
        self._actions: list[np.ndarray] = []
        self._inner = self._emulators(1)
        self.single_observation_space = self._inner.single_observation_space
        self.single_action_space = self._inner.single_action_space
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)

    def _emulators(self, count: int) -> Any:
        settings: Any = {"num_envs": count, "num_threads": min(self.threads, count)}
        settings |= resolved(self._settings)
        if self._reference.startswith(ATARI):
            return gym.make_vec(self._reference, reward_clipping=False, **settings)
        import envpool

        name = self._reference.partition("/")[2]
        return envpool.make_gymnasium(name, seed=self._seed, **settings)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start new episodes on new emulators, because envpool takes a seed only when built."""
        self._inner.close()
        self._seed = self._seed + self.num_envs if seed is None else seed
        self._actions = []
        self._inner = self._emulators(self.num_envs)
        is_atari = self._reference.startswith(ATARI)
        return self._inner.reset(seed=self._seed) if is_atari else self._inner.reset()

    @property
    def _logs_actions(self) -> bool:
        return len(self._actions) * self.num_envs <= MAX_LOGGED_STEPS

    def step(self, actions: Any) -> Any:
        if self._logs_actions:
            self._actions.append(np.array(actions))
        return self._inner.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_inner"):
            self._inner.close()
            del self._inner  # ale-py's threads end only with the object.

    def __getstate__(self) -> dict[str, Any]:
        if not self._logs_actions:
            raise TypeError("too many steps to resume by playing the logged actions again")
        made_from = self._reference, self._settings, self.num_envs
        played = {"seed": self._seed, "actions": np.array(self._actions)}
        return played | {"made_from": made_from, "threads": self.threads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ArcadeEnvs.__init__(self, *state["made_from"])
        self.threads = state["threads"]
        self.reset(seed=state["seed"])
        for actions in state["actions"]:
            self.step(actions)
