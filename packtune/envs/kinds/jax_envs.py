"""The kinds of gymnax's and Brax's envs, which are pure functions in JAX.

Examining one only traces it. Compiling, which may take a minute, waits until it is played.
"""

import contextlib
import functools
import importlib
import importlib.util
import io
import re
import sys
import time
import warnings
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from packtune.envs.building.builder import Maker, constructor_of
from packtune.envs.building.constructors import EnvContext, WorkerIndex, construct
from packtune.envs.inspection.examining import building, fault_of
from packtune.envs.kinds.vectors import VectorKind
from packtune.envs.spaces.facts import Spaces, facts_of
from packtune.envs.spaces.masks import MASK
from packtune.errors import BadInput, suggestion
from packtune.hyperparameters.env_facts import EnvFacts, EnvTiming
from packtune.jax_process import jax_on_cpu
from packtune.output import owns_process
from packtune.search_spaces.configs import digest
from packtune.user_code import trying_user_code

if TYPE_CHECKING:
    from packtune.envs.jax_envs.base import JaxEnv
    from packtune.envs.jax_envs.rows import RowEnv

# A process imports the library, and then lowers the env and loads its code, for which it takes
# about this many times as long as the tracing.
_IMPORT_SECONDS, _START_BY_TRACING = 3.0, 2.5
_LONG_START = 7.0
_BRAX_BASES = ("brax.envs.base.Env", "mujoco_playground._src.mjx_env.MjxEnv")


@dataclass(frozen=True)
class _Recipe:
    """All that decides what an env computes. Runs with equal recipes share its compiled code."""

    maker: Maker
    settings: str
    kind: "JaxKind" = field(compare=False)


@functools.lru_cache(maxsize=8)
def _traced(recipe: _Recipe) -> tuple["RowEnv", float]:
    from packtune.envs.jax_envs.rows import RowEnv

    began = time.process_time()
    return RowEnv(recipe.kind.build()), time.process_time() - began


class JaxKind(VectorKind):
    """`LIBRARY/NAME`, a class in that library's form, or a function that gives such an env."""

    takes_wrappers = False
    trial_imports: ClassVar[tuple[str, ...]] = ("jax",)
    library: ClassVar[str]

    @classmethod
    def owns_name(cls, reference: str) -> bool:
        return bool(re.fullmatch(rf"{cls.library}/[\w.-]+", reference))

    @staticmethod
    @abstractmethod
    def registered() -> dict[str, Any]:
        """Import the library, and return its envs' classes by name. Neither makes those public."""

    @staticmethod
    @abstractmethod
    def adapted(built: Any) -> "JaxEnv":
        """Take an env that it `owns_object`."""

    @abstractmethod
    def build(self) -> "JaxEnv": ...

    @classmethod
    def spaces_of(cls, built: Any) -> Spaces:
        env = cls.adapted(built)
        return env.observation_space, env.action_space

    def maker(self) -> Maker:
        if not self.owns_name(reference := self.env.reference):
            return super().maker()
        if not importlib.util.find_spec(library := self.library):
            raise BadInput(f"{reference} needs {library}: pip install 'packtune[{library}]'")
        name, known = reference.removeprefix(f"{library}/"), self.registered()
        if name not in known:
            raise BadInput(f"{library} has no env '{name}'; {suggestion(name, known)}")
        return known[name]

    def libraries(self) -> set[str]:
        return {self.library, "jax", "jaxlib"} if self.owns_name(self.env.reference) else set()

    def _recipe(self) -> _Recipe:
        return _Recipe(constructor_of(self.maker()), digest(dict(self.env.settings)), self)

    def traced(self) -> "RowEnv":
        """Build and trace the env, unless this process has."""
        return _traced(self._recipe())[0]

    def tile(self) -> int:
        """How many envs a CPU steps as one batch. It follows from a run's number of envs alone."""
        from packtune.envs.jax_envs.programs import tile_for

        return tile_for(self.env.count)

    def spaces(self) -> Spaces:
        with jax_on_cpu():
            return self.traced().spaces

    def vector(self, count: int, threads: int = 1, worker: WorkerIndex | None = None) -> Any:
        from packtune.envs.jax_envs.vector import VectorJaxEnv

        return VectorJaxEnv(self.traced(), count, self.tile())

    def examine(self, stall_seconds: float, ask_lives: bool) -> EnvFacts:
        try:
            env, seconds = _traced(self._recipe())
            if env.env.has_own_step:
                env.require_like_finals()
        except Exception as error:
            # Building it again shows whether that failed, or else the tracing.
            with building():
                built = self.build()
                facts = facts_of(built.observation_space, built.action_space)
            if isinstance(error, BadInput):
                raise
            return _of_jax(facts, mistake=next(iter(fault_of(error).values())))
        masks = [each for each in env.facts.entries if each.key == MASK]
        has_mask = masks and masks[0].size == sum(env.facts.choices)
        return _of_jax(
            env.facts,
            info_keys=env.info_keys,
            mask_source="observation" if has_mask else None,
            state_bytes=env.row_bytes,
            start_seconds=_IMPORT_SECONDS + _START_BY_TRACING * seconds,
        )

    def timing(self) -> EnvTiming:
        """This compiles what the trials will use, so they find it in the cache."""
        from packtune.envs.jax_envs.vector import timing_of

        facts = self.env.facts
        if not facts.timings:
            if owns_process() and facts.start_seconds > _LONG_START:
                print(f"compiling {self.env.reference}, in order to time it", file=sys.stderr)
            timing = EnvTiming()
            with contextlib.suppress(Exception), trying_user_code():
                timing = timing_of(self.traced(), self.tile())
            facts.timings.append(timing)
        return facts.timings[0]


def _of_jax(facts: EnvFacts, **more: Any) -> EnvFacts:
    facts = replace(facts, is_jax=True, uses_jax=True, is_vector=True, steps_jointly=True)
    return replace(facts, resets_at_once=True, saving="state", **more)


class GymnaxKind(JaxKind):
    """A class's `env_config` holds its params and its constructor's keywords."""

    library = "gymnax"
    # These are most of gymnax's import. That itself starts JAX's threads, which a fork would lack.
    trial_imports = ("jax", "flax.struct", "matplotlib.pyplot", "seaborn")

    @staticmethod
    def registered() -> dict[str, Any]:
        return vars(importlib.import_module("gymnax.registration"))["_registry"]

    @staticmethod
    def owns_object(built: Any) -> bool:
        env = built[0] if isinstance(built, tuple) and len(built) == 2 else built
        return "gymnax" in sys.modules and all(hasattr(env, n) for n in ("step_env", "reset_env"))

    def recognises(self, maker: Maker) -> bool:
        return isinstance(maker, type) and self.owns_object(maker)

    @staticmethod
    def adapted(built: Any) -> "JaxEnv":
        from packtune.envs.jax_envs.gymnax_envs import GymnaxEnv

        return GymnaxEnv(built)

    def build(self) -> "JaxEnv":
        maker, context = constructor_of(self.maker()), EnvContext(self.env.settings)
        from packtune.envs.jax_envs.gymnax_envs import with_settings

        is_class = isinstance(maker, type)
        return self.adapted(
            with_settings(maker, context) if is_class else construct(maker, context)
        )


class BraxKind(JaxKind):
    """A class's `env_config` holds its keywords, and `episode_length` and `action_repeat`."""

    library = "brax"

    @staticmethod
    def registered() -> dict[str, Any]:
        with contextlib.redirect_stdout(io.StringIO()):  # MJX prints that it lacks Warp.
            return vars(importlib.import_module("brax.envs"))["_envs"]

    @staticmethod
    def owns_object(built: Any) -> bool:
        bases = (built if isinstance(built, type) else type(built)).__mro__
        return any(f"{each.__module__}.{each.__name__}" in _BRAX_BASES for each in bases)

    def recognises(self, maker: Maker) -> bool:
        return isinstance(maker, type) and self.owns_object(maker)

    def libraries(self) -> set[str]:
        return (names := super().libraries()) and names | {"mujoco"}

    @staticmethod
    def adapted(built: Any) -> "JaxEnv":
        from packtune.envs.jax_envs.brax_envs import BraxEnv

        return BraxEnv(built)

    def build(self) -> "JaxEnv":
        maker, context = constructor_of(self.maker()), EnvContext(self.env.settings)
        from packtune.envs.jax_envs.brax_envs import mend_model_check, with_settings

        mend_model_check()  # A constructor may already use the physics.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Brax System")  # It recommends MJX, at each build.
            if isinstance(maker, type):
                return with_settings(maker, context)
            return self.adapted(construct(maker, context))
