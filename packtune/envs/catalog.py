"""The envs of a sweep: one for each distinct `env_config`, each examined once."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packtune.algorithms.env_facts import EnvFacts
from packtune.algorithms.parameter import ENV_PREFIX, with_prefix
from packtune.envs.building import EnvBuilder, find_env
from packtune.errors import BadInput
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

    def __init__(self, spec: Spec) -> None:
        first_values = {name: axis.values[0] for name, axis in spec.params.items()}
        settings = spec.env_config | with_prefix(first_values, ENV_PREFIX)
        self._first_env = find_env(spec.env, spec.folder, settings)
        self._asks_lives = "terminal_on_life_loss" in spec.params
        self._float_ranges = {
            name
            for name, axis in with_prefix(spec.params, ENV_PREFIX).items()
            if axis.form in RANGES and axis.form not in WHOLE_RANGES
        }
        self._known: dict[str, EnvFacts] = {}
        self.first: EnvFacts | None = None

    def examine_first(self) -> None:
        """Examine the env under the first value of each searched setting, and set `first`.

        Raises BadInput where the env cannot be found or built.
        """
        self.first = self._facts(self._first_env)
        self._known[self._key(self._first_env.settings)] = self.first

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
                # A copy, because an id hashes the settings and a constructor may change them.
                self._known[key] = self._facts(replace(env, settings=copy.deepcopy(settings)))
            except BadInput:
                self._known[key] = self.first
        return replace(env, facts=self._known[key])

    def _facts(self, env: RunEnv) -> EnvFacts:
        with trying_user_code():
            return EnvBuilder(env).examine(self._asks_lives)
