"""Checks a spec and expands it into configs, finding every fault before anything starts."""

import importlib.util
import itertools
from collections.abc import Iterable, Set
from dataclasses import replace

from packtune.analysis.objectives.registry import objective_faults
from packtune.engines.own.registry import OWN_ENGINES
from packtune.engines.registry import ENGINES
from packtune.engines.routing import Router
from packtune.errors import BadInput, not_one_of
from packtune.search_spaces.expansion import expand, size_fault
from packtune.search_spaces.parts import AlgorithmPart, OwnTrainerPart
from packtune.search_spaces.reading.document import Document, SpecSource
from packtune.search_spaces.reading.validation import SpecReader
from packtune.search_spaces.schema.spec import Spec
from packtune.search_spaces.space import Space
from packtune.store.runs.policies import StoredPolicy
from packtune.sweeps.preparation.env_checks import CheckedEnvs
from packtune.sweeps.preparation.equal_terms import unequal_terms
from packtune.sweeps.preparation.idle_settings import idle_settings
from packtune.sweeps.preparation.own_code_checks import opponent_refusals, own_code_faults
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.preparation.search_starts import (
    try_first_faults,
    untrainable_guesses,
    with_builtin_space,
)
from packtune.sweeps.preparation.secret_checks import secret_faults
from packtune.sweeps.preparation.spec_warnings import spec_warnings
from packtune.sweeps.preparation.starting_policy import (
    fit_faults,
    read_starting_policy,
    starting_policy_of,
)
from packtune.sweeps.searches.registry import SEARCH_METHODS, read_search
from packtune.user_code import load_attribute, trying_user_code


def prepare(
    source: SpecSource, overrides: Iterable[str] = (), may_have_folder: bool = False
) -> PreparedSweep:
    """Read and prepare a spec as a new sweep. Raises BadInput with all of its faults.

    `may_have_folder` is for a caller that cannot see the sweep's folder. What only a stored sweep
    may set then draws a warning, and the driver decides.
    """
    reader = SpecReader(source, overrides)
    spec = replace(reader.spec, has_folder=may_have_folder)
    start = read_starting_policy(spec, reader.document)
    return prepare_spec(spec, reader.document, reader.faulty, start=start)


def prepare_spec(
    spec: Spec,
    document: Document,
    faulty: Set[str] = frozenset(),
    routing: int | None = None,
    is_set_up: bool = False,
    start: StoredPolicy | None = None,
) -> PreparedSweep:
    """Check a spec that has been read, and expand it. Raises BadInput with all of its faults.

    `faulty` names the entries that the reader left out, and whose faults `document` holds.
    `routing` is the version of the engine-choosing rule that an existing sweep folder keeps.
    `is_set_up` says that the spec's `setup` has run. `start` is the policy of its `start_from`.
    """
    spec, has_search = _with_typed_search(spec, document, faulty)
    if too_large := size_fault(spec):
        document.add_problem(("params",) if spec.searched else ("seeds",), too_large)
        document.raise_problems()
    if faults := list(secret_faults(spec)):
        document.add_problems(faults)
        document.raise_problems()
    envs = CheckedEnvs(spec, document, is_set_up)
    spec = with_builtin_space(spec, envs, document, faulty)
    if "search" not in faulty:
        document.add_problems(objective_faults(spec, not faulty & {"stop", "checks"}))
    if has_search:
        document.add_problems(SEARCH_METHODS[spec.search.method].spec_faults(spec, faulty))
        document.add_problems(try_first_faults(spec, faulty))
    _check_setup(spec, document)
    _check_loggers(spec, document)
    if spec.algorithm in OWN_ENGINES:
        router, space = Router("auto", routing), _space_of_own_trainer(spec, document, faulty)
    else:
        faulty = faulty | _check_engines(spec, document)
        router = Router("auto" if "engine" in faulty else spec.engine, routing)
        policy = starting_policy_of(start) if start else None
        space = Space(spec, lambda part: AlgorithmPart(part, envs.catalog(part), router, policy))
    configs = [] if "algorithm" in faulty else expand(space)
    if not configs and not document.problems:
        document.add_problem(("exclude",), "excludes every config")
    # A refusal that involves a faulty entry only repeats that fault.
    refusals = [[r for r in config.refusals if not faulty & set(r.keys)] for config in configs]
    distinct, has_no_config = dict.fromkeys(itertools.chain.from_iterable(refusals)), all(refusals)
    fatal = (each for each in distinct if has_no_config or each.refuses_spec)
    document.problems += map(document.locate_refusal, fatal)
    if not envs.needs_setup:
        in_code = *own_code_faults(configs), *opponent_refusals(spec, configs)
        document.problems += map(document.locate_refusal, in_code)
    document.raise_problems()
    method, sound = SEARCH_METHODS[spec.search.method], next(c for c in configs if not c.refusals)
    idle_faults, idle_warnings = idle_settings(space, configs)
    document.add_problems(method.config_faults(spec, configs))
    document.add_problems(untrainable_guesses(space))
    document.add_problems([*unequal_terms(spec, configs), *idle_faults])
    for message in fit_faults(start, sound) if start and not envs.needs_setup else ():
        document.add_problem(("start_from",), message)
    document.raise_problems()
    prepared = PreparedSweep(
        spec,
        document,
        space,
        configs,
        router.version,
        method.runs_at_once(spec),
        envs.needs_setup,
        start,
    )
    warnings = (*idle_warnings, *spec_warnings(prepared), *envs.doubts)
    prepared.warnings.extend(dict.fromkeys(itertools.starmap(document.locate, warnings)))
    return prepared


def _space_of_own_trainer(spec: Spec, document: Document, faulty: Set[str]) -> Space:
    """Check a user's own trainer and build its space. Raises BadInput if the spec has faults."""
    if not faulty and getattr(spec, spec.algorithm):
        engine = OWN_ENGINES[spec.algorithm](spec)
        document.add_problems(engine.spec_faults(spec))
    document.raise_problems()
    return Space(spec, lambda part: OwnTrainerPart(part, engine))


def _with_typed_search(spec: Spec, document: Document, faulty: Set[str]) -> tuple[Spec, bool]:
    """The spec with its method's own type of `search`, and whether that section is valid."""
    search, faults = (None, []) if "search" in faulty else read_search(spec.search)
    document.add_problems(faults)
    return replace(spec, search=search or spec.search), bool(search)


def _check_setup(spec: Spec, document: Document) -> None:
    try:
        with trying_user_code():
            if spec.setup:
                load_attribute(spec.setup, spec.folder)
    except BadInput as error:
        document.add_problem(("setup",), str(error))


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
    for (name, engine), part in itertools.product(ENGINES.items(), spec.algorithm_parts):
        for path, message in engine.spec_faults(part):
            document.add_problem(path, message)
            faulty.add(name)
    return faulty
