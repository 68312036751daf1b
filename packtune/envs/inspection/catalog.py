"""Makes a spec's envs into `RunEnv`s with facts. Each distinct `env_config` is examined once."""

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from packtune.envs.building.builder import constructor_of, mask_of
from packtune.envs.building.keywords import parameters_of
from packtune.envs.inspection.contract import GIVES_TENSORS
from packtune.envs.inspection.examining import EnvDoesNotBuild, building
from packtune.envs.kinds.base import EnvKind, UnknownEnv
from packtune.envs.kinds.copies import CopiesKind
from packtune.envs.kinds.registry import kind_of, owner_of_name, owner_of_object
from packtune.envs.kinds.simulators import SimulatorKind, report_on
from packtune.envs.kinds.vectors import GymnasiumVectorKind
from packtune.errors import BadInput, short_repr
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.parameter import ENV_PREFIX, with_prefix
from packtune.hyperparameters.presets import PRESETS, Task
from packtune.jax_process import watch_jax
from packtune.search_spaces.configs import UNEXAMINED, RunEnv, digest
from packtune.search_spaces.schema.axes import RANGES, WHOLE_RANGES
from packtune.search_spaces.schema.spec import Spec
from packtune.user_code import trying_user_code


def env_of(spec: Spec, settings: Mapping[str, Any]) -> RunEnv:
    """Describe the env of a spec that names just one, with this `env_config`. Builds nothing."""
    (name,), wrappers = spec.envs, tuple(spec.wrappers)
    registered = _registered_entry(name)
    env = RunEnv(name, spec.folder, settings, registered, wrappers, spec.objects, spec.all_metrics)
    return replace(env, count=_first_count(spec))


def _registered_entry(reference: str) -> EnvSpec | None:
    """Gymnasium's entry for a bare id, if this process has registered it by now."""
    return None if owner_of_name(reference) else gym.registry.get(reference)


def _first_count(spec: Spec) -> int:
    """How many envs a run of the first config has, as far as that is known without the env."""
    key, algorithm = "num_envs_per_env_runner", spec.algorithms[0]
    if entry := spec.names_for(algorithm).get(key):
        return int(spec.params[entry].values[0])
    preset = PRESETS.get(spec.preset or "", {}).get(spec.base_of(algorithm))
    values = preset(Task(UNEXAMINED, {}, None)) if preset else {}
    values = {**spec.class_of(algorithm).defaults(), **values, **spec.changed_defaults(algorithm)}
    return int(values.get(key, 1))


def examine(env: RunEnv, stall_seconds: float, ask_lives: bool = False) -> EnvFacts:
    """Find an env's kind, and have that find its facts. No message shows a secret.

    Raises BadInput where the env cannot be found or built. What goes wrong later is in its facts.
    """
    mask, used_jax = mask_of(env), watch_jax(env.reference)
    try:
        with warnings.catch_warnings(action="ignore"):
            with building():
                kind = kind_of(env, stall_seconds)
            facts = _facts_by(kind, stall_seconds, ask_lives)
    except BadInput as error:
        raise type(error)(*map(mask.text, error.problems)) from (None if mask else error.__cause__)
    return replace(
        facts,
        uses_jax=facts.uses_jax or used_jax(),
        mistake=facts.mistake and mask.text(facts.mistake),
        trouble=facts.trouble and mask.text(facts.trouble),
        why_unsaved=facts.why_unsaved and mask.text(facts.why_unsaved),
    )


def _facts_by(kind: EnvKind, stall_seconds: float, ask_lives: bool) -> EnvFacts:
    """Only a call shows what a function builds. If another kind owns that, it takes over."""
    if kind.env.wrappers and not kind.takes_wrappers:
        raise BadInput("it steps as a whole batch, so it takes no wrappers")
    owner: type[EnvKind] | None = SimulatorKind
    try:
        facts = kind.examine(stall_seconds, ask_lives)
        if GIVES_TENSORS not in (facts.mistake or "") or not _is_simulator(kind, stall_seconds):
            return replace(facts, kind=facts.kind or type(kind))
    except BadInput as error:
        cause = error.__cause__
        # A simulator's maker may need `device` or `seed`, which no other kind passes.
        may_be_batched = not isinstance(error, EnvDoesNotBuild) or isinstance(kind, CopiesKind)
        if isinstance(cause, UnknownEnv) and owner_of_object(cause.built):
            owner = owner_of_object(cause.built)
            with contextlib.suppress(Exception):
                cause.built.close()
        elif not may_be_batched or not _is_simulator(kind, stall_seconds):
            raise
    assert owner
    return _facts_by(owner(kind.env), stall_seconds, ask_lives)


def _is_simulator(kind: EnvKind, stall_seconds: float) -> bool:
    """Whether an env that has failed as another kind is one, though its source did not show it."""
    if not isinstance(kind, CopiesKind | GymnasiumVectorKind):
        return False
    with contextlib.suppress(BadInput):
        takes_count = "num_envs" in parameters_of(constructor_of(kind.maker()))
        return takes_count and bool(report_on(kind.env, stall_seconds))
    return False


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
        self._follows_count = False
        self.first: EnvFacts | None = None

    def examine_first(self) -> None:
        """Examine the env under the first value of each searched setting, and set `first`.

        Raises BadInput where the env cannot be found or built, or may need the spec's `setup`.
        """
        first = self._facts(self._first_env)
        if self._awaits_setup and (fault := first.mistake or first.trouble):
            raise EnvDoesNotBuild(fault)
        self.first = first
        # The id may only now be registered. A sweep must not depend on what was imported before.
        entry = _registered_entry(self._first_env.reference)
        self._first_env = replace(self._first_env, registered=entry)
        self._follows_count = not kind_of(replace(self._first_env, facts=first)).takes_any_count
        self._known[self._key(self._first_env)] = self.first

    @property
    def first_env(self) -> RunEnv:
        return self.env_for(self._first_env.settings, self._first_env.count)

    def _key(self, env: RunEnv) -> str:
        settings = {n: value for n, value in env.settings.items() if n not in self._float_ranges}
        return digest([settings, env.count if self._follows_count else 0])

    def env_for(self, settings: Mapping[str, Any], count: int) -> RunEnv:
        """The env for a config with this `env_config` and number of envs, examined once.

        If it does not build under these settings, it gets the first env's facts. Its runs can then
        be planned, and will fail with the env's own error. A number of envs that it refuses is a
        mistake, so that config is skipped.
        """
        env = replace(self._first_env, settings=settings, count=count)
        if self.first is None:
            return env
        if (key := self._key(env)) not in self._known:
            try:
                self._known[key] = self._facts(env)
            except BadInput as error:
                as_first = replace(env, count=self._first_env.count)
                mistake = str(error) if self._key(as_first) == self._key(self._first_env) else None
                self._known[key] = replace(self.first, mistake=mistake, trouble=None)
        return replace(env, facts=self._known[key])

    def _facts(self, env: RunEnv) -> EnvFacts:
        with trying_user_code():
            facts = examine(env, self._stall_seconds, self._asks_lives)
        shown = mask_of(env).data(dict(env.settings))
        own = (name for name in self._searched if name in env.settings.keys() - self._float_ranges)
        if values := ", ".join(f"{name}={short_repr(shown[name])}" for name in own):
            mistake, trouble = (
                each and f"with {values}, {each}" for each in (facts.mistake, facts.trouble)
            )
            return replace(facts, mistake=mistake, trouble=trouble)
        return facts
