"""Fills in `search.space: builtin`, and checks the guesses of `search.try_first`."""

from collections.abc import Iterator, Set
from dataclasses import replace

from packtune.errors import flow_yaml, short_repr, suggestion
from packtune.hyperparameters.parameter import SELF_PLAY_PREFIX
from packtune.hyperparameters.presets import Task
from packtune.hyperparameters.spaces import SPACES
from packtune.search_spaces.configs import UNEXAMINED
from packtune.search_spaces.expansion import cross_with_grid, first_samples
from packtune.search_spaces.reading.document import Document, Remark
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.spec import Spec
from packtune.search_spaces.space import Space
from packtune.sweeps.preparation.env_checks import CheckedEnvs

_TRY_FIRST = "search", "try_first"


def with_builtin_space(spec: Spec, envs: CheckedEnvs, document: Document, faulty: Set[str]) -> Spec:
    """Add each algorithm's own ranges for the first env, but for the parameters that the spec sets.

    With several algorithms an entry is for one of them, as in `DQN.lr`.
    """
    if not spec.search.space:
        return spec
    if lacking := [each for each in spec.algorithms if spec.base_of(each) not in SPACES]:
        reason = f"there are built-in ranges for {', '.join(SPACES)}, and none for {lacking[0]}"
        document.add_problem(("search", "space"), f"{reason}; give yours under params")
        return spec
    # An env that needs the spec's setup is examined only later, and may then call for others.
    given = replace(spec, params={n: a for n, a in spec.params.items() if n not in spec.builtin})
    added = {}
    for part in given.algorithm_parts:
        flags = {n: True for n, axis in part.params.items() if any(v is True for v in axis.values)}
        game = {SELF_PLAY_PREFIX + key: value for key, value in spec.self_play or ()}
        task = Task(envs.catalog(part).first or UNEXAMINED, flags | game, spec.stop.steps)
        prefix = spec.prefix_of(part.algorithm) if spec.algorithms[1:] else ""
        for name, written in SPACES[spec.base_of(part.algorithm)](task).items():
            if name not in part.params and name not in faulty:
                added[prefix + name] = Axis(*next(iter(written.items())))
    return replace(given, params=added | given.params, builtin=frozenset(added))


def try_first_faults(spec: Spec, faulty: Set[str]) -> Iterator[Remark]:
    """Yield each guess at a parameter that is not sampled, or at a value outside its range."""
    guesses, sampled = spec.search.try_first, [n for n, a in spec.params.items() if a.sampled]
    if len(guesses) > (spec.search.samples or len(guesses)):
        yield _TRY_FIRST, f"its {len(guesses)} guesses count towards search.samples; raise that"
    for index, guess in enumerate(guesses):
        for name, value in ((n, each) for n, each in guess.items() if n not in faulty):
            path, axis = (*_TRY_FIRST, index, name), spec.params.get(name)
            if not axis:
                hint = f"; {suggestion(name, sampled)}" if sampled else ""
                yield path, f"has no range under params{hint}"
            elif not axis.sampled:
                yield path, f"is {'a grid' if axis.searched else 'fixed'} under params; sample it"
            elif not axis.holds(value) or axis.nearest(value) != value:
                advice = "; give it a range under params" if name in spec.builtin else ""
                yield path, f"{short_repr(value)} is not within {flow_yaml(axis.written())}{advice}"


def untrainable_guesses(space: Space) -> Iterator[Remark]:
    for index, sample in enumerate(first_samples(space)):
        configs = list(cross_with_grid(space, sample))
        if all(config.refusals for config in configs):
            reason = configs[0].refusals[0].reason if configs else "exclude leaves it out"
            yield (*_TRY_FIRST, index), f"cannot be trained: {reason}"
