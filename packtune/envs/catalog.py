"""The envs of a sweep: one for each distinct `env_config`, each examined once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packtune.algorithms.env_facts import EnvFacts
from packtune.algorithms.parameter import ENV_PREFIX, with_prefix
from packtune.envs.building import EnvBuilder, env_of
from packtune.envs.examining import EnvDoesNotBuild, examine
from packtune.errors import BadInput, short_repr
from packtune.search_spaces.axes import RANGES, WHOLE_RANGES
from packtune.search_spaces.configs import RunEnv, digest
from packtune.search_spaces.spec import Spec
from packtune.user_code import trying_user_code


class EnvCatalog:
    """Gives each config its env, with the facts that it has under that config's settings.

    `first` holds the facts under the first value of each searched setting, once `examine_first`
    has succeeded. Until then, envs are handed out unexamined. A setting that is drawn from a range
    of floats is taken not to change the facts, since each sample would otherwise cost a build.
    """

    def __init__(self, spec: Spec, awaits_setup: bool = False) -> None:
        self._awaits_setup = awaits_setup
        first_values = {name: axis.values[0] for name, axis in spec.params.items()}
        settings = spec.env_config | with_prefix(first_values, ENV_PREFIX)
        self._first_env = env_of(spec, settings)
        self._stall_seconds = spec.recovery.stall_seconds
        self._searched = [
            n.removeprefix(ENV_PREFIX) for n in spec.searched if n.startswith(ENV_PREFIX)
        ]
        self._asks_lives = any(name.endswith("terminal_on_life_loss") for name in spec.params)
        self._float_ranges = {
            name
            for name, axis in with_prefix(spec.params, ENV_PREFIX).items()
            if axis.form in RANGES and axis.form not in WHOLE_RANGES
        }
        self._known: dict[str, EnvFacts] = {}
        self.first: EnvFacts | None = None

    def examine_first(self) -> None:
        """Examine the env under the first value of each searched setting, and set `first`.

        Raises BadInput where the env cannot be found or built, or may need the spec's `setup`.
        """
        first = self._facts(self._first_env)
        if self._awaits_setup and (fault := first.mistake or first.trouble):
            raise EnvDoesNotBuild(fault)
        self.first = first
        self._known[self._key(self._first_env.settings)] = self.first

    @property
    def first_env(self) -> RunEnv:
        return self.env_for(self._first_env.settings)

    def _key(self, settings: Mapping[str, Any]) -> str:
        return digest({n: value for n, value in settings.items() if n not in self._float_ranges})

    def env_for(self, settings: Mapping[str, Any]) -> RunEnv:
        """The env for a config with this `env_config`, examined when it is first asked for.

        If it does not build under these settings, it gets the first env's facts. Its runs can then
        be planned, and will fail with the env's own error.
        """
        env = replace(self._first_env, settings=settings)
        if self.first is None:
            return env
        if (key := self._key(settings)) not in self._known:
            try:
                self._known[key] = self._facts(env)
            except BadInput:
                self._known[key] = replace(self.first, mistake=None, trouble=None)
        return replace(env, facts=self._known[key])

    def _facts(self, env: RunEnv) -> EnvFacts:
        with trying_user_code():
            facts = examine(EnvBuilder(env), self._stall_seconds, self._asks_lives)
        own = (name for name in self._searched if name in env.settings.keys() - self._float_ranges)
        if values := ", ".join(f"{name}={short_repr(env.settings[name])}" for name in own):
            mistake, trouble = (
                each and f"with {values}, {each}" for each in (facts.mistake, facts.trouble)
            )
            return replace(facts, mistake=mistake, trouble=trouble)
        return facts
