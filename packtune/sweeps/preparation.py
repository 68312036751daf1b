"""Checks a spec and expands it into configs, finding every fault before anything starts."""

import importlib.util
import itertools
from collections.abc import Iterable, Iterator, Set

from packtune.algorithms.env_facts import EnvFacts
from packtune.algorithms.parameter import ENV_PREFIX, with_prefix
from packtune.analysis.objectives.registry import OBJECTIVES, objective_of
from packtune.engines.registry import ENGINES
from packtune.engines.routing import Router
from packtune.envs.building import EnvBuilder, env_of
from packtune.envs.catalog import EnvCatalog
from packtune.envs.examining import EnvDoesNotBuild
from packtune.envs.settings_checks import Doubt, doubts
from packtune.errors import BadInput, not_one_of
from packtune.search_spaces.document import Document, KeyPath, SpecSource
from packtune.search_spaces.expansion import expand, size_fault
from packtune.search_spaces.reading import SpecReader
from packtune.search_spaces.space import Space
from packtune.search_spaces.spec import Spec
from packtune.sweeps.prepared import PreparedSweep
from packtune.sweeps.searches.registry import SEARCH_METHODS
from packtune.sweeps.spec_warnings import spec_warnings
from packtune.user_code import load_attribute, trying_user_code


def prepare(source: SpecSource, overrides: Iterable[str] = ()) -> PreparedSweep:
    """Read and prepare a spec as a new sweep. Raises BadInput with all of its faults."""
    reader = SpecReader(source, overrides)
    return prepare_spec(reader.spec, reader.document, reader.faulty)


def prepare_spec(
    spec: Spec,
    document: Document,
    faulty: Set[str] = frozenset(),
    routing: int | None = None,
    is_set_up: bool = False,
) -> PreparedSweep:
    """Check a spec that has been read, and expand it. Raises BadInput with all of its faults.

    `faulty` names the entries that the reader left out, and whose faults `document` holds.
    `routing` is the version of the engine-choosing rule that an existing sweep folder keeps.
    `is_set_up` says that the spec's `setup` has run.
    """
    _check_search(spec, document, faulty)
    if too_large := size_fault(spec):
        document.add_problem(("params",) if spec.searched else ("seeds",), too_large)
        document.raise_problems()
    envs = _examined_envs(spec, document, is_set_up)
    _check_user_code(spec, document, envs.first)
    doubtful = list(_doubtful_settings(spec)) if envs.first else []
    for path, doubt in doubtful:
        if doubt.is_certain:
            document.add_problem(path, doubt.message)
    _check_loggers(spec, document)
    faulty = faulty | _check_engines(spec, document)
    router = Router("auto" if "engine" in faulty else spec.engine, routing)
    space = Space(spec, envs, router)
    configs = [] if "algorithm" in faulty else expand(space)
    if not configs and not document.problems:
        document.add_problem(("exclude",), "excludes every config")
    # A refusal that involves a faulty entry only repeats that fault.
    refusals = [[r for r in config.refusals if not faulty & set(r.keys)] for config in configs]
    if all(refusals):
        distinct = dict.fromkeys(itertools.chain.from_iterable(refusals))
        document.problems += map(document.locate_refusal, distinct)
    document.raise_problems()
    runs_at_once = SEARCH_METHODS[spec.search.method].runs_at_once(spec)
    prepared = PreparedSweep(
        spec, document, space, configs, router.version, runs_at_once, envs.first is None
    )
    prepared.warnings.extend(document.locate(*each) for each in spec_warnings(prepared))
    prepared.warnings.extend(document.locate(path, doubt.message) for path, doubt in doubtful)
    return prepared


def _check_search(spec: Spec, document: Document, faulty: Set[str]) -> None:
    if "search" in faulty:
        return
    if spec.objective not in OBJECTIVES:
        document.add_problem(("search", "objective"), not_one_of(spec.objective, OBJECTIVES))
    elif not faulty & {"stop", "checks"} and (fault := objective_of(spec).spec_fault(spec)):
        document.add_problem(("search", "objective"), fault)
    method = SEARCH_METHODS.get(spec.search.method)
    if method is None:
        document.add_problem(("search", "method"), not_one_of(spec.search.method, SEARCH_METHODS))
        return
    changed = spec.search.model_dump(exclude_defaults=True).keys() - set(method.options)
    for name, other in SEARCH_METHODS.items():
        for key in [key for key in other.options if key in changed]:
            document.add_problem(("search", key), f"needs 'method: {name}'")
    for path, message in method.spec_faults(spec, faulty):
        document.add_problem(path, message)


def _examined_envs(spec: Spec, document: Document, is_set_up: bool) -> EnvCatalog:
    """Examine the spec's env, and add any fault to `document`.

    An env that does not build is no fault yet if the spec has a `setup` that has still to run.
    """
    envs = EnvCatalog(spec, awaits_setup=bool(spec.setup) and not is_set_up)
    if not _finds_wrappers(spec, document):
        return envs
    try:
        if spec.env:
            envs.examine_first()
    except BadInput as error:
        if is_set_up or not spec.setup or not isinstance(error, EnvDoesNotBuild):
            document.add_problem(("env",), str(error))
    return envs


def _finds_wrappers(spec: Spec, document: Document) -> bool:
    builder, before = EnvBuilder(env_of(spec, {})), len(document.problems)
    for index, wrapper in enumerate(spec.wrappers):
        try:
            with trying_user_code():
                builder.load(wrapper.use)
        except BadInput as error:
            document.add_problem(("wrappers", index), str(error))
    return len(document.problems) == before


def _check_user_code(spec: Spec, document: Document, env: EnvFacts | None) -> None:
    with trying_user_code():
        if env and spec.user_models:
            from packtune.engines.encoders import model_fault

            for reference in spec.user_models:
                if fault := model_fault(reference, env, spec.folder):
                    document.add_problem(("params", "model"), fault)
        try:
            if spec.setup:
                load_attribute(spec.setup, spec.folder)
        except BadInput as error:
            document.add_problem(("setup",), str(error))


def _doubtful_settings(spec: Spec) -> Iterator[tuple[KeyPath, Doubt]]:
    """Of the env and its wrappers, which must have been found."""
    builder = EnvBuilder(env_of(spec, {}))
    with trying_user_code():
        maker = builder.constructor()
        wrappers = [(builder.load(each.use), each.settings) for each in spec.wrappers]
    yield from ((("env_config", each.name), each) for each in doubts(maker, spec.env_config))
    for name, axis in with_prefix(spec.params, ENV_PREFIX).items():
        for value in axis.values:
            yield from ((("params", ENV_PREFIX + name), d) for d in doubts(maker, {name: value}))
    for index, wrapper in enumerate(wrappers):
        yield from ((("wrappers", index, each.name), each) for each in doubts(*wrapper))


def _check_loggers(spec: Spec, document: Document) -> None:
    """Check that each logger is installed. All but TensorBoard are optional libraries."""
    for logger in spec.loggers:
        # A logger is named after its library.
        if logger != "tensorboard" and not importlib.util.find_spec(logger):
            document.add_problem(
                ("loggers",), f"{logger} is not installed: install packtune[{logger}]"
            )


def _check_engines(spec: Spec, document: Document) -> set[str]:
    """Check `engine` and each engine's own settings. Returns the spec's keys that are at fault.

    An engine's settings stand in the spec under the engine's name.
    """
    faulty = set()
    if spec.engine not in (valid := ["auto", *ENGINES]):
        document.add_problem(("engine",), not_one_of(spec.engine, valid))
        faulty.add("engine")
    for name, engine in ENGINES.items():
        for path, message in engine.spec_faults(spec):
            document.add_problem(path, message)
            faulty.add(name)
    return faulty
