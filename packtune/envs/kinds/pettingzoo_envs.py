"""The kind of a PettingZoo env, parallel or turn-based, of which a run steps several copies."""

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from packtune.envs.agents.copies import GameCopies, spaces_of_agents
from packtune.envs.agents.rows import flat_state
from packtune.envs.building.builder import Maker, constructor_of, wrapped
from packtune.envs.building.constructors import EnvContext, WorkerIndex, construct
from packtune.envs.kinds.agent_envs import AgentKind, facts_of_agents
from packtune.envs.kinds.base import Film, StepOneRun
from packtune.envs.saving.pickles import close_and_watch, pickled, restores_itself
from packtune.envs.spaces.facts import Spaces
from packtune.envs.stepping.run_envs import EnvsWanted, SavedEnvs
from packtune.envs.wrappers import pettingzoo_classes
from packtune.errors import BadInput, error_and_place, place_of_definition, suggestion
from packtune.hyperparameters.env_facts import EnvFacts

# The namespaces of PettingZoo's registry, and the package that fills each.
_PACKAGES = dict.fromkeys(("atari", "butterfly", "classic", "sisl"), "pettingzoo") | {"mpe": "mpe2"}
_NAME = re.compile(rf"(?:pettingzoo:|mpe2:)?(({'|'.join(_PACKAGES)})/[\w-]+)")


class PettingZooKind(AgentKind):
    """A name in PettingZoo's registry, or any class or function that gives one of its envs."""

    @staticmethod
    def owns_name(reference: str) -> bool:
        return bool(_NAME.fullmatch(reference)) and reference not in gym.registry

    @staticmethod
    def owns_object(built: Any) -> bool:
        return isinstance(built, pettingzoo_classes())

    @staticmethod
    def agents_of(built: Any) -> dict[str, Spaces]:
        names = list(map(str, getattr(built, "possible_agents", None) or ()))
        if not names or len(set(names)) < len(names):
            raise BadInput(
                "its possible_agents should list each agent that may ever take part, once"
                + place_of_definition(type(built.unwrapped))
            )
        return dict(zip(names, spaces_of_agents(built), strict=True))

    def recognises(self, maker: Maker) -> bool:
        return isinstance(maker, type) and issubclass(maker, pettingzoo_classes())

    def maker(self) -> Maker:
        named = _NAME.fullmatch(self.env.reference)
        return _registered(named[1], _PACKAGES[named[2]]) if named else super().maker()

    def libraries(self) -> set[str]:
        named = _NAME.fullmatch(self.env.reference)
        home = _PACKAGES[named[2]] if named else re.split("[.:]", self.env.reference)[0]
        return {"pettingzoo", home} if home in _PACKAGES.values() else set()

    def build(self, worker: WorkerIndex | None = None, position: int = 0) -> Any:
        """Build the copy at this position of a run, in its wrappers."""
        context = EnvContext(self.env.settings, worker, position)
        return wrapped(
            self.env, construct(constructor_of(self.maker()), context), pettingzoo_classes()
        )

    @contextlib.contextmanager
    def _built(self) -> Iterator[Any]:
        with (
            contextlib.closing(WorkerIndex()) as worker,
            contextlib.closing(self.build(worker)) as env,
        ):
            yield env

    def first_facts(self) -> tuple[EnvFacts, dict[str, Spaces]]:
        with self._built() as env:
            spaces = self.agents_of(env)
            takes_turns = isinstance(env, sys.modules["pettingzoo"].AECEnv)
            needs_gpu = getattr(env.unwrapped, "needs_gpu", False)
        return replace(
            facts_of_agents(spaces), takes_turns=takes_turns, needs_gpu=needs_gpu
        ), spaces

    def own_state_size(self) -> int:
        with self._built() as env:
            env.reset(seed=0)
            state = flat_state(env)
        return len(state) if np.isfinite(state).all() else 0

    def ways_of_saving(self) -> Iterator[str]:
        """A pickle will not do for an env that holds something which its `close()` releases."""
        is_plain = False
        with contextlib.suppress(Exception), contextlib.closing(WorkerIndex()) as worker:
            env = self.build(worker)
            try:
                env.reset(seed=0)
                pickled(env)
            finally:
                working = close_and_watch(env)
            is_plain = all(map(restores_itself, working))
        yield from ("pickle", "replay") if is_plain else ("replay",)

    def open(
        self, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None, positions: range
    ) -> GameCopies:
        return GameCopies(self.env, self.build, wanted, positions, saved)

    def stepper(self, first: GameCopies, actions: np.ndarray) -> StepOneRun:
        """Decodes the actions of all runs at once, since a run often has only one env."""
        runs, count = actions.shape[:2]
        chosen = first.rows.decoded(actions.reshape(runs * count, -1))
        return lambda envs, row, out: envs.play(actions[row], chosen, row * count, out)

    def film(self) -> Film | None:
        with self._built() as env:
            metadata = getattr(env, "metadata", {})
        if "rgb_array" not in metadata.get("render_modes", ()):
            return None
        kind = type(self)(self.env.with_settings({"render_mode": "rgb_array"}))
        moves = len(self.env.facts.agents) if metadata.get("is_parallelizable") else 1
        seconds = 1 / metadata.get("render_fps", 10) / (moves if self.env.facts.takes_turns else 1)
        return Film(kind, seconds, GameCopies.watch)


@functools.cache
def _registered(name: str, package: str) -> Maker:
    """What builds the env of this name: in its parallel form, if it has one."""
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise BadInput(f"{name} needs {package}: pip install {package}") from error
    library = sys.modules["pettingzoo"]
    if not hasattr(library, "parallel_registry"):
        module = f"{'mpe2' if package == 'mpe2' else 'pettingzoo.' + name.partition('/')[0]}"
        raise BadInput(
            f"this PettingZoo has no registry; write {module}.{name.partition('/')[2]}:env"
        )
    entries = library.aec_registry | library.parallel_registry
    written = {re.sub(r"-v(?=\d+$)", "_v", key): entry for key, entry in entries.items()}
    if not (entry := entries.get(name) or written.get(name)):
        raise BadInput(f"PettingZoo has no env '{name}'; {suggestion(name, written)}")
    maker = entry.entry_point
    if isinstance(maker, str):
        module, _, attribute = maker.partition(":")
        try:
            maker = getattr(importlib.import_module(module), attribute)
        except ImportError as error:
            raise BadInput(
                f"importing {module} raised {error_and_place(error)}; "
                f"pip install 'pettingzoo[{entry.namespace}]'"
            ) from error
    limit = {} if entry.max_cycles is None else {"max_cycles": entry.max_cycles}
    return functools.partial(maker, **keywords) if (keywords := limit | entry.kwargs) else maker
