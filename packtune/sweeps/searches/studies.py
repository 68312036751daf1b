"""Translates a search space for Optuna, and asks it for reproducible suggestions."""

import itertools
import json
import math
import warnings
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import optuna
from optuna import distributions as ranges
from optuna import samplers
from optuna.trial import FrozenTrial, TrialState

from packtune.search_spaces.configs import digest
from packtune.search_spaces.expansion import cross_with_grid, draw, draw_limit, first_samples
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.spec import Spec
from packtune.search_spaces.space import Space

# How often the sampler may repeat itself before a random draw takes its place.
_SAMPLER_TRIES = 10


@dataclass(frozen=True)
class ConfigResult:
    """The outcome of one config, as it is reported to Optuna.

    `value` is its fitness (higher is better), and is None where no seed gave a result. `pruned_at`
    is a step count. `facts` become the user attributes of its trial.
    """

    config_id: str
    params: Mapping[str, Any]
    sample: dict[str, Any]
    value: float | None
    pruned_at: int | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Dimension:
    """An axis as Optuna sees it: some forms are searched in a transformed variable."""

    name: str
    axis: Axis

    @property
    def label(self) -> str:
        labels = {"one_minus_loguniform": f"1 - {self.name}", "pow2": f"log2 {self.name}"}
        return labels.get(self.axis.form, self.name)

    @property
    def range(self) -> ranges.BaseDistribution:
        form, values = self.axis.form, [self.encode(value) for value in self.axis.values]
        if form in ("grid", "choice"):
            return ranges.CategoricalDistribution(values)
        if form in ("int", "logint", "pow2"):
            return ranges.IntDistribution(min(values), max(values), log=form == "logint")
        return ranges.FloatDistribution(min(values), max(values), log=form != "uniform")

    def encode(self, value: Any) -> Any:
        if self.axis.form in ("grid", "choice"):
            return json.dumps(value)
        if self.axis.form == "pow2":
            return round(math.log2(value))
        return 1 - value if self.axis.form == "one_minus_loguniform" else value

    def decode(self, value: Any) -> Any:
        if self.axis.form == "choice":
            return json.loads(value)
        if self.axis.form == "pow2":
            return 2**value
        return self.axis.tidy(1 - value if self.axis.form == "one_minus_loguniform" else value)


def _dimensions(spec: Spec) -> list[_Dimension]:
    return [_Dimension(name, spec.params[name]) for name in sorted(spec.searched)]


def as_trials(spec: Spec, results: list[ConfigResult], prunes: bool = False) -> list[FrozenTrial]:
    """Convert config results to finished Optuna trials.

    A parameter is left out where it was inactive. A config with no value counts as the worst.
    With `prunes`, as under halving, it is also marked as pruned, so that TPE ranks it last.
    """
    values = [each.value for each in results if each.value is not None] or [0.0]
    worst = min(values) - (max(values) - min(values) or 1.0) / 10
    dimensions, trials = _dimensions(spec), []
    for each in results:
        params, value = each.params, worst if each.value is None else each.value
        active = [
            dimension
            for dimension in dimensions
            if dimension.axis.holds(chosen := params.get(dimension.name))
            and each.sample.get(dimension.name, chosen) == chosen
        ]
        # TPE puts a pruned trial below all complete ones, so one with no value is pruned too.
        step = each.pruned_at or (0 if each.value is None and prunes else None)
        trials.append(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if step is None else TrialState.PRUNED,
                value=value,
                intermediate_values={} if step is None else {step: value},
                params={d.label: d.encode(params[d.name]) for d in active},
                distributions={d.label: d.range for d in active},
                user_attrs={"config_id": each.config_id, **each.facts},
            )
        )
    return trials


class Sampling(NamedTuple):
    """Which of Optuna's samplers to ask. Its first `random_samples` are drawn at random."""

    sampler: str
    random_samples: int
    prunes: bool

    def seeded(self, seed: int) -> samplers.BaseSampler:
        first = self.random_samples
        if self.sampler == "tpe":
            return samplers.TPESampler(seed=seed, n_startup_trials=first, constant_liar=True)
        if self.sampler == "gp":
            return samplers.GPSampler(seed=seed, n_startup_trials=first)
        return samplers.RandomSampler(seed=seed)


def suggest(
    space: Space,
    batch: int,
    count: int,
    results: list[ConfigResult],
    taken: Set[str],
    sampling: Sampling,
) -> list[dict[str, Any]]:
    """Ask Optuna for the next batch of samples, given the results so far.

    Returns up to `count` samples that each add a config not in `taken`; fewer once the space is
    exhausted. They depend on the arguments alone: each batch has a fresh study and its own seed.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    spec, taken = space.spec, set(taken)
    samples: list[dict[str, Any]] = []
    with warnings.catch_warnings(action="ignore"):
        seed = int(digest([spec.search.seed, batch]), 16) % 2**32
        study = optuna.create_study(direction="maximize", sampler=sampling.seeded(seed))
        study.add_trials(as_trials(spec, results, sampling.prunes))
        guesses = iter(first_samples(space))
        while len(samples) < count:
            for sample in itertools.chain(guesses, _candidates(spec, study, seed)):
                if new := {config.config_id for config in cross_with_grid(space, sample)} - taken:
                    taken |= new
                    samples.append(sample)
                    break
            else:
                break
    return samples


def _candidates(spec: Spec, study: optuna.Study, seed: int) -> Iterator[dict[str, Any]]:
    """Proposals for one sample: the sampler's first, then random draws in case it repeats."""
    sampled = [dimension for dimension in _dimensions(spec) if dimension.axis.sampled]
    for _ in range(_SAMPLER_TRIES):
        trial = study.ask({dimension.label: dimension.range for dimension in sampled})
        yield {each.name: each.decode(trial.params[each.label]) for each in sampled}
        study.tell(trial, state=TrialState.FAIL)
    first = seed + draw_limit(spec) * len(study.trials)
    yield from (draw(spec, index) for index in range(first, first + draw_limit(spec)))


def write_study(spec: Spec, results: list[ConfigResult], sign: int, path: str) -> None:
    """Export results as an Optuna study, in an SQLite file that optuna-dashboard opens.

    It has the objective's own values, which are the fitness times `sign`, and its direction.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = optuna.storages.RDBStorage(f"sqlite:///{path}")
    study = optuna.create_study(
        storage=storage, study_name=spec.name, direction="maximize" if sign > 0 else "minimize"
    )
    for result, trial in zip(results, as_trials(spec, results), strict=True):
        if result.value is None:
            # Only the sampler needs a value that stands in. A pruned run may lack its evaluation.
            trial.state = TrialState.PRUNED if result.pruned_at else TrialState.FAIL
            trial.value, trial.intermediate_values = None, {}
        else:
            trial.value = value = sign * result.value
            trial.intermediate_values = dict.fromkeys(trial.intermediate_values, value)
        study.add_trial(trial)
    storage.engine.dispose()
