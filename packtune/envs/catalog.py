"""The envs of a sweep: one for each distinct `env_config`, each examined once."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packtune.algorithms.env_facts import EnvFacts
from packtune.algorithms.parameter import ENV_PREFIX, with_prefix
from packtune.envs.building import EnvBuilder, find_env
from packtune.errors import BadInput
from packtune.search_spaces.configs import RunEnv, digest
from packtune.search_spaces.spec import Spec
from packtune.user_code import trying_user_code


class EnvCatalog:
    """Gives each config its env, with the facts that it has under that config's settings.

    `first` holds the facts under the first value of each searched setting, once `examine_first`
    has succeeded. Until then, envs are handed out unexamined.
    """

    def __init__(self, spec: Spec) -> None:
        first_values = {name: axis.values[0] for name, axis in spec.params.items()}
        settings = spec.env_config | with_prefix(first_values, ENV_PREFIX)
        self._first_env = find_env(spec.env, spec.folder, settings)
        self._asks_lives = "terminal_on_life_loss" in spec.params
        self._known: dict[str, RunEnv] = {}
        self.first: EnvFacts | None = None

    def examine_first(self) -> None:
        """Examine the env under the first value of each searched setting, and set `first`.

        Raises BadInput where the env cannot be found or built.
        """
        self.first = self._facts(self._first_env)
        self._known[digest(self._first_env.settings)] = replace(self._first_env, facts=self.first)

    def env_for(self, settings: Mapping[str, Any]) -> RunEnv:
        """The env for a config with this `env_config`, examined when it is first asked for.

        If it does not build under these settings, it gets the first env's facts. Its runs can then
        be planned, and will fail with the env's own error.
        """
        if self.first is None:
            return replace(self._first_env, settings=settings)
        if (key := digest(settings)) not in self._known:
            env = replace(self._first_env, settings=settings, facts=self.first)
            with contextlib.suppress(BadInput):
                env = replace(env, facts=self._facts(env))
            self._known[key] = env
        return self._known[key]

    def _facts(self, env: RunEnv) -> EnvFacts:
        with trying_user_code():
            return EnvBuilder(env).examine(self._asks_lives)
