"""The kind of a VMAS env, which simulates all of a run's envs and agents as one batch."""

import contextlib
import importlib
import importlib.util
import io
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from packtune.envs.agents.playing import AgentEnvs
from packtune.envs.building.builder import Maker, constructor_of
from packtune.envs.building.constructors import EnvContext, construct
from packtune.envs.building.keywords import parameters_of
from packtune.envs.inspection.random_play import time_limit
from packtune.envs.kinds.agent_envs import AgentKind, facts_of_agents
from packtune.envs.spaces.facts import Spaces
from packtune.envs.stepping.run_envs import EnvsWanted, SavedEnvs
from packtune.envs.stepping.stalls import Stalled
from packtune.errors import BadInput, place_of_definition, suggestion
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.search_spaces.configs import digest

VMAS = "vmas/"
MAX_STEPS = 100
"""The time limit of a scenario, unless `env_config` has `max_steps`. Most never end without one."""
_ALWAYS_RESERVED = {
    "num_envs": "is set by num_envs_per_env_runner, under params",
    "device": "is the device that trains, which num_gpus sets; a function needs a default for it",
}
_RESERVED = _ALWAYS_RESERVED | dict.fromkeys(
    ("seed", "wrapper", "grad_enabled"), "is set by packtune"
)


def _loaded(module: str, name: str) -> tuple[type, ...]:
    """One of VMAS's classes. Nothing can be of it unless VMAS has been imported."""
    return (getattr(sys.modules[module], name),) if module in sys.modules else ()


def _is_scenario(maker: Maker) -> bool:
    base = _loaded("vmas.simulator.scenario", "BaseScenario")
    return isinstance(maker, type) and issubclass(maker, base)


class VmasKind(AgentKind):
    """`vmas/NAME`, a scenario's class, or a function that takes `num_envs` and gives a VMAS env."""

    takes_wrappers = False
    sample_size = 8

    @staticmethod
    def owns_name(reference: str) -> bool:
        return bool(re.fullmatch(rf"{VMAS}\w+", reference))

    @staticmethod
    def owns_object(built: Any) -> bool:
        return isinstance(built, _loaded("vmas.simulator.environment", "Environment"))

    @staticmethod
    def agents_of(built: Any) -> dict[str, Spaces]:
        from packtune.envs.vmas.steps import spaces_of_agents

        names = [agent.name for agent in built.agents]
        if len(set(names)) < len(names):
            raise BadInput("its agents should each have a name of their own")
        return dict(zip(names, spaces_of_agents(built), strict=True))

    def recognises(self, maker: Maker) -> bool:
        return _is_scenario(maker)

    def maker(self) -> Maker:
        if not self.owns_name(self.env.reference):
            return super().maker()
        return _scenario(self.env.reference.removeprefix(VMAS))

    def libraries(self) -> set[str]:
        return {"vmas"} if self.owns_name(self.env.reference) else set()

    @property
    def takes_device(self) -> bool:
        """Whether it can be built on a GPU. A function must take the keyword `device` for that."""
        maker = constructor_of(self.maker())
        return _is_scenario(maker) or "device" in parameters_of(maker)

    def build(self, count: int, device: str = "cpu") -> Any:
        maker, context = constructor_of(self.maker()), EnvContext(self.env.settings)
        for name in sorted(_RESERVED.keys() & context.keys()):
            if name in _ALWAYS_RESERVED or _is_scenario(maker):
                raise BadInput(f"env_config.{name} {_RESERVED[name]}")
        if not _is_scenario(maker) and "num_envs" not in parameters_of(maker):
            raise BadInput(
                "it gives a VMAS env, so it must take the keyword num_envs"
                + place_of_definition(maker)
            )
        context.update({"num_envs": count} | ({"device": device} if self.takes_device else {}))
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "Scenario kwargs")
            if _is_scenario(maker):
                env = sys.modules["vmas"].make_env(maker(), **{"max_steps": MAX_STEPS} | context)
            else:
                env = construct(maker, context)
        for warning in caught:
            if unused := re.match(
                r"Scenario kwargs: (.*) passed but not used", str(warning.message)
            ):
                raise BadInput(f"the scenario has no use for the settings {unused[1]}")
        if env.num_envs != count:
            raise BadInput(f"it was asked for {count} envs, and has {env.num_envs}")
        if env.max_steps is None:
            raise BadInput("a VMAS env needs a time limit, since most never end; set max_steps")
        if env.device.type != device.partition(":")[0]:
            raise BadInput(
                f"it was built on {env.device}, and not on {device}; it should take the keyword "
                "device, and pass that to VMAS" + place_of_definition(maker)
            )
        if env.grad_enabled:
            raise BadInput("a VMAS env is stepped without grad_enabled")
        env.terminated_truncated, env.dict_spaces = True, False
        return env

    def first_facts(self) -> tuple[EnvFacts, dict[str, Spaces]]:
        self.maker()  # Says so, if VMAS is missing.
        from packtune.envs.vmas.simulator import built

        spaces = self.agents_of(built(self.build, 2))
        return replace(facts_of_agents(spaces), is_vector=True), spaces

    def examine(self, stall_seconds: float, ask_lives: bool) -> EnvFacts:
        facts = super().examine(stall_seconds, ask_lives)
        from packtune.envs.vmas.sharing import why_not_shared

        reason: str | None = "it could not be tried"
        if not (facts.mistake or facts.trouble):
            with contextlib.suppress(Stalled), time_limit(stall_seconds):
                reason = why_not_shared(self.build)
        return replace(facts, why_apart=reason, tried_settings=digest(dict(self.env.settings)))

    def ways_of_saving(self) -> Iterator[str]:
        yield "state"

    def time_limit(self, envs: Any) -> int:
        return envs.inner.max_steps

    def open(
        self, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None, positions: range
    ) -> AgentEnvs:
        self.maker()  # A saved env names the user's classes.
        from packtune.envs.agents.batches import Batch

        return Batch(self.env, self.build, wanted.count, saved)


def _scenario(name: str) -> Maker:
    """A scenario's class. VMAS's own loader gives it no module, by which a pickle could name it."""
    if not (found := importlib.util.find_spec("vmas")) or not found.origin:
        raise BadInput(f"{VMAS}{name} needs VMAS: pip install 'packtune[vmas]'")
    root = Path(found.origin).parent
    files = {file.stem: file for file in root.glob("scenarios/**/[a-z]*.py")}
    if name not in files:
        raise BadInput(f"VMAS has no scenario '{name}'; {suggestion(name, files)}")
    with contextlib.redirect_stderr(io.StringIO()):  # The old Gym prints that it is old.
        importlib.import_module("vmas")
    parts = files[name].relative_to(root.parent).with_suffix("").parts
    return importlib.import_module(".".join(parts)).Scenario
