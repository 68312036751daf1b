"""The contract of a kind of env: how packtune recognises, examines, steps and saves it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from packtune.envs.building.builder import Maker, maker_of
from packtune.envs.inspection.random_play import Player
from packtune.envs.inspection.timing import timing_from_play
from packtune.envs.spaces.facts import Spaces, spaces_of
from packtune.envs.stepping.run_envs import EnvsWanted, OpenEnvs, SavedEnvs, StepArrays
from packtune.envs.torch_env import TorchEnv
from packtune.errors import place_of_definition
from packtune.hyperparameters.env_facts import EnvFacts, EnvTiming
from packtune.search_spaces.configs import RunEnv

StepOneRun = Callable[[Any, int, StepArrays], None]
"""Called with a run's open envs, its row of the stack's actions, and where to write the step."""


class Film(NamedTuple):
    """An env that renders: its `kind`, and for how many `seconds` each frame is shown."""

    kind: "EnvKind"
    seconds: float
    watch: Callable[[Any, Callable[[np.ndarray], None]], None]
    """Has one open env of that kind hand over a frame after each reset and each step."""


class UnknownEnv(TypeError):
    """A function has built what its kind does not step. Another kind may own that object."""

    def __init__(self, built: Any, maker: Callable[..., Any]) -> None:
        root = type(built).__mro__[-2:][0]
        super().__init__(
            "expected a gymnasium.Env, a gymnasium.vector.VectorEnv, a TorchEnv, or an env of "
            f"gymnax, Brax, PettingZoo or VMAS; got a {type(built).__name__}, which derives from "
            f"{root.__module__}.{root.__name__}{place_of_definition(maker)}"
        )
        self.built = built


class EnvKind(ABC):
    """One way in which an env may be written. An instance stands for one run's env.

    A new kind is a subclass and a line in registry.py. It defines `owns_name` or `recognises`,
    `examine`, `open`, and `sample` or `spaces`. If it can put its env into a Gymnasium vector env,
    it need only derive from `VectorKind` and define `vector`.
    """

    takes_wrappers: ClassVar[bool] = True
    why_no_info: ClassVar[str | None] = None
    """What to tell a user who asks for metrics, if its steps give no `info`."""
    trial_imports: ClassVar[tuple[str, ...]] = ()
    """Slow modules that its trials need, and that a process may import before it forks them."""

    def __init__(self, env: RunEnv) -> None:
        self.env = env

    @staticmethod
    def owns_name(reference: str) -> bool:
        """Whether a spec's `env` is a name of this kind's own, which `maker` then looks up."""
        return False

    @staticmethod
    def owns_object(built: Any) -> bool:
        """Whether an env that a function has built is of this kind, and not Gymnasium's."""
        return False

    @staticmethod
    def agents_of(built: Any) -> dict[str, Spaces]:
        """The spaces of each agent of an env that it `owns_object`, by the agent's name."""
        return {}

    def claims(self, stall_seconds: float) -> bool:
        """Whether the env is of this kind, where that must be known before its code is imported."""
        return False

    def recognises(self, maker: Maker) -> bool:
        """Whether this class, function or Gymnasium entry builds an env of this kind."""
        return False

    def maker(self) -> Maker:
        """Find what builds the env. Raises BadInput if this process lacks it."""
        return maker_of(self.env)

    def libraries(self) -> set[str]:
        """The packages whose versions a run records. If none, they are found from its imports."""
        return set()

    @property
    def takes_any_count(self) -> bool:
        """Whether every number of envs works. If not, each that a config asks for is examined."""
        return True

    @abstractmethod
    def examine(self, stall_seconds: float, ask_lives: bool) -> EnvFacts:
        """Find the env's facts, in the driver and before anything trains.

        Raises BadInput where it cannot be built; a fault in playing it goes into the facts.
        `ask_lives` says that the spec needs to know `lives`, even if that takes time.
        """

    def sample(self) -> Any:
        """Build it as a Gymnasium env or vector env, which the caller closes.

        The checks of metrics and rewards play this at random, and pass over a kind without it.
        """
        raise NotImplementedError

    @contextmanager
    def player(self) -> Iterator[Any]:
        """Build it for random play. The checks of metrics use what this gives as a `Player`."""
        with closing(self.sample()) as built:
            yield Player(built, self.env.facts)

    def timing(self) -> EnvTiming:
        """Time a step of an examined env's `sample`. It plays only for an estimate, and once."""
        facts = self.env.facts
        if not facts.timings:
            facts.timings.append(timing_from_play(self.sample, facts))
        return facts.timings[0]

    def time_at_its_best(self, seconds: float) -> None:
        """Time it again and again for about this long, and keep the fastest result as its `timing`.

        A shared machine may run at half its speed for seconds on end. Runs that are sized then stay
        too short for good, while runs that prove slower than planned only become fewer.
        """
        found, until = self.env.facts.timings, time.monotonic() + seconds
        best, took = self.timing(), 0.0
        while found and (began := time.monotonic()) + took < until:
            found.clear()
            found[:] = [best := min(best, self.timing())]
            took = time.monotonic() - began

    def spaces(self) -> Spaces:
        """The observation and action space of one env."""
        with closing(self.sample()) as built:
            return spaces_of(built)

    def agent_spaces(self) -> dict[str, Spaces]:
        """The spaces of each of the facts' `agents`, in their order."""
        return {}

    @abstractmethod
    def open(
        self, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None, positions: range
    ) -> OpenEnvs:
        """Build a run's envs in this process, or restore them from what their `save` returned.

        `positions` says which of them. That is all, if the facts say `is_vector`.
        """

    def stepper(self, first: Any, actions: np.ndarray) -> StepOneRun:
        """Prepare one step of a stack, from its flat actions [runs, envs, ...].

        A kind overrides this to do work once for all runs. `first` is one run's open envs.
        """
        return lambda envs, row, out: envs.step(actions[row], out)

    def film(self) -> "Film | None":
        """The same env built to render, if it can. Only a kind with agents is asked."""
        return None

    def torch_env(self) -> TorchEnv | None:
        """Build it as a `TorchEnv`, if it has that form, to step it on the training device."""
        return None
