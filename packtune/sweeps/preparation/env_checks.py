"""Tries each of a spec's envs before anything starts, and reports what is wrong with them."""

from collections.abc import Iterator
from dataclasses import replace

from packtune.envs.building.builder import constructor_of, load_code
from packtune.envs.building.keywords import Doubt, doubts
from packtune.envs.inspection.catalog import EnvCatalog, env_of, examine
from packtune.envs.inspection.examining import EnvDoesNotBuild
from packtune.envs.inspection.metric_checks import metric_faults
from packtune.envs.kinds.registry import kind_of
from packtune.errors import BadInput
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.parameter import ENV_PREFIX, with_prefix
from packtune.search_spaces.agents import info_metrics
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.reading.document import Document, KeyPath, Remark
from packtune.search_spaces.schema.spec import Spec
from packtune.user_code import trying_user_code


class CheckedEnvs:
    """Builds and tries each env of a spec in each list of wrappers, and keeps their catalogs.

    Errors go to `document`, and warnings to `doubts`. An env that does not build is no error yet if
    the spec has a `setup` that has still to run. It then `needs_setup`.
    """

    def __init__(self, spec: Spec, document: Document, is_set_up: bool) -> None:
        self._document, self._awaits_setup = document, bool(spec.setup) and not is_set_up
        self._catalogs: dict[str, EnvCatalog] = {}
        self.doubts: list[Remark] = []
        for index, env in enumerate(spec.envs if spec.trainer_kind.builds_envs else []):
            for wrappers in spec.wrapper_options:
                part = replace(spec, env=env, wrappers=wrappers)
                self._catalogs[_key(part)] = EnvCatalog(part, self._awaits_setup)
                self._check(part, ("env", index) if spec.envs[1:] else ("env",))
        self.needs_setup = any(each.first is None for each in self._catalogs.values())

    def catalog(self, part: Spec) -> EnvCatalog:
        return self._catalogs[_key(part)]

    def _check(self, part: Spec, path: KeyPath) -> None:
        catalog, add_problem = self.catalog(part), self._document.add_problem
        if not self._finds_wrappers(part) or not part.env:
            return
        try:
            catalog.examine_first()
        except BadInput as error:
            if not self._awaits_setup or not isinstance(error, EnvDoesNotBuild):
                add_problem(path, str(error))
            return
        env, prefix = catalog.first_env, f"on {part.env}, " if path[1:] else ""
        for key, doubt in _doubtful_settings(part, env.facts):
            if doubt.is_certain:
                add_problem(key, prefix + doubt.message)
            else:
                self.doubts.append((key, prefix + doubt.message))
        with trying_user_code():
            for key, message in _measuring_faults(part, env):
                add_problem(key, prefix + message)

    def _finds_wrappers(self, part: Spec) -> bool:
        env, before = env_of(part, {}), len(self._document.problems)
        for index, wrapper in enumerate(part.wrappers):
            try:
                with trying_user_code():
                    load_code(env, wrapper.use)
            except BadInput as error:
                self._document.add_problem(("wrappers", index), str(error))
        return len(self._document.problems) == before


def _key(part: Spec) -> str:
    return repr((part.env, part.wrappers))


def _measuring_faults(part: Spec, env: RunEnv) -> Iterator[Remark]:
    """Yield errors in the metrics, and in the env under the final evaluation's `env_config`."""
    stall_seconds = part.recovery.stall_seconds
    if env.facts.mistake or env.facts.trouble:
        return
    env = replace(env, metrics=info_metrics(part, env))
    if env.metrics:
        path = ("metrics",) if part.metrics else ("search", "objective")
        yield from ((path, fault) for fault in metric_faults(env, stall_seconds, part.objectives))
    if not part.evaluation or not part.evaluation.env_config:
        return
    path = "final_evaluation", "env_config"
    try:
        facts = examine(env.with_settings(part.evaluation.env_config), stall_seconds)
    except BadInput as error:
        yield path, str(error)
        return
    if facts.mistake:
        yield path, facts.mistake
    elif _spaces(facts) != _spaces(env.facts):
        yield path, "it changes the env's spaces, so the trained policies could not play it"


def _spaces(facts: EnvFacts) -> object:
    agents = [(agent.name, _spaces(agent.facts)) for agent in facts.agents]
    return facts.shape, facts.choices, facts.axes, agents, facts.takes_turns


def _doubtful_settings(part: Spec, facts: EnvFacts) -> Iterator[tuple[KeyPath, Doubt]]:
    """Yield the settings that the constructor of the env, or of a wrapper, may not accept."""
    env = replace(env_of(part, {}), facts=facts)
    with trying_user_code():
        maker = constructor_of(kind_of(env).maker())
        wrappers = [(load_code(env, each.use), each.settings) for each in part.wrappers]
    yield from ((("env_config", each.name), each) for each in doubts(maker, part.env_config))
    for name, axis in with_prefix(part.params, ENV_PREFIX).items():
        for value in axis.values:
            yield from ((("params", ENV_PREFIX + name), d) for d in doubts(maker, {name: value}))
    for each in doubts(maker, part.evaluation.env_config) if part.evaluation else ():
        yield ("final_evaluation", "env_config", each.name), each
    for index, wrapper in enumerate(wrappers):
        yield from ((("wrappers", index, each.name), each) for each in doubts(*wrapper))
