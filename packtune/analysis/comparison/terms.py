"""Finds equal terms for several folders: one task, one objective, one scale and equal steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from packtune.analysis.comparison.entries import Entry
from packtune.analysis.display import first_few
from packtune.analysis.measures import MEASURES, measures
from packtune.analysis.objectives.base import Objective
from packtune.analysis.objectives.registry import OBJECTIVES, has_given_ranges, objective_of
from packtune.analysis.ranking.no_winner import UNEQUAL_STEPS, runs_at_their_budget
from packtune.errors import BadInput, not_one_of, short_repr
from packtune.hyperparameters.parameter import ENV_PREFIX, with_prefix
from packtune.search_spaces.schema.metrics import EVALUATION_PREFIX, EVALUATION_SCORE
from packtune.search_spaces.schema.spec import LATEST_DEFAULTS, RATING, Spec
from packtune.store.runs.scores import SCORED_EPISODES

# Runs whose steps differ by less than this factor count as equally long, and are not cut.
_SAME_STEPS = 1.02
_TO_TARGET = "steps_to_target"
_SAME_TASK = "if that changes no result's meaning, pass --same-task"


@dataclass(frozen=True)
class Terms:
    """How a comparison measures its `entries`, the last of which is the baseline.

    `name` is the objective's. With `same_task`, the user vouches that the envs are alike.
    """

    entries: Sequence[Entry]
    name: str
    direction: str | None = None
    same_task: bool = False

    @cached_property
    def envs(self) -> list[str]:
        """The envs that all folders have. A script need not name its env."""
        lists = [each.spec.envs for each in self.entries]
        if self.same_task and max(map(len, lists)) == 1:
            return [next((env for (env,) in lists[::-1] if env), "")]
        return [env for env in lists[-1] if all(env in each for each in lists)]

    def winners_runs(self, entry: Entry, env: str) -> pd.DataFrame:
        return entry.winners_runs(env if entry.spec.envs[1:] else entry.spec.envs[0])

    @property
    def is_evaluated(self) -> bool:
        return self.name.startswith(EVALUATION_PREFIX)

    @cached_property
    def lengths(self) -> dict[str, list[float]]:
        """By env, the steps of each winner's runs; its budget if all stopped at their reward."""

        def length(entry: Entry, env: str) -> float:
            runs = self.winners_runs(entry, env)
            runs = (
                runs if entry.spec.stop.reward is None else runs_at_their_budget(entry.spec, runs)
            )
            return float(runs["compared_steps"].mean() if len(runs) else entry.budget or np.nan)

        return {env: [length(each, env) for each in self.entries] for env in self.envs}

    def steps_on(self, env: str) -> int:
        """The steps that every winner was given and reached on an env, or 0 if that is unknown."""
        known = [*self.lengths[env], *(each.budget or np.nan for each in self.entries)]
        return int(min((steps for steps in known if steps > 0), default=0))

    @cached_property
    def cuts(self) -> dict[str, int]:
        """The step at which all are read, for each env on which some trained for longer."""
        times = {each.spec.is_timed and each.spec.stop.seconds for each in self.entries}
        if len(times) == 1 and times != {False}:
            return {}
        return {e: self.steps_on(e) for e in self.envs if _ratio(self.lengths[e]) > _SAME_STEPS}

    @cached_property
    def ranges_from(self) -> Entry | None:
        """The last folder that has `score_ranges` in the objective's unit. They serve for all."""
        given = (e for e in self.entries[::-1] if has_given_ranges(e.spec, self._objective(e)))
        return next(given, None) if self.envs[1:] else None

    @property
    def target(self) -> float | None:
        """The lowest of the folders' reward targets, which every curve shows the way to."""
        targets = (each.spec.target for each in self.entries)
        return min((each for each in targets if each is not None), default=None)

    @cached_property
    def _directions(self) -> dict[str, str]:
        """By label, the direction of each folder that ranks by this quantity."""
        return {
            each.label: objective_of(each.spec).direction
            for each in self.entries
            if each.spec.training_column == self._measuring(each).training_column
            and _TO_TARGET not in (self.name, each.spec.objective)
        }

    def _measuring(self, entry: Entry, direction: str | None = None) -> Spec:
        """A folder's spec with this objective, and with all that its own recorded."""
        spec, keys = entry.spec, {"objective": self.name, "direction": direction}
        recorded: Any = {"metrics": list(spec.all_metrics), "final_evaluation": spec.evaluation}
        return replace(spec, search=spec.search.model_copy(update=keys), **recorded)

    def _objective(self, entry: Entry) -> Objective:
        return objective_of(self._measuring(entry))

    def spec_for(self, entry: Entry) -> Spec:
        """A folder's spec as it would be under these terms."""
        spec = self._measuring(entry, self.direction or next(iter(self._directions.values()), None))
        stop: dict[str, Any] = {"steps": min(map(self.steps_on, self.envs)) or None}
        stop |= {"reward": self.target} if self.name == _TO_TARGET else {}
        return replace(
            spec,
            env=self.envs,
            stop=spec.stop.model_copy(update=stop),
            score_ranges=self.ranges_from.spec.score_ranges if self.ranges_from else {},
            defaults=LATEST_DEFAULTS,
        )

    def runs_of(self, entry: Entry) -> pd.DataFrame:
        """A folder's `Entry.runs` on the shared envs, measured anew under these terms."""
        spec, history = self.spec_for(entry), entry.results.history_of(entry.runs)
        runs = entry.runs if entry.spec.envs[1:] else entry.runs.assign(env=self.envs[0])
        runs = runs[runs["env"].isin(self.envs)]
        curves = {name: each.to_numpy() for name, each in history.select_dtypes("number").items()}
        rows, found = history.groupby("run_id").indices, []
        for run_id, env, steps in runs[["run_id", "env", "compared_steps"]].to_numpy():
            own = {name: each[rows.get(run_id, [])] for name, each in curves.items()}
            found.append(measures(spec, own, cut=int(min(steps, self.cuts.get(env, steps)))))
        names = dict.fromkeys([*MEASURES, *(each.column for each in spec.all_metrics)])
        return runs.assign(**{name: [each[name] for each in found] for name in names})

    def lacking(self) -> list[Entry]:
        """The folders whose winner has no value of the objective on some env."""
        column = "compared_score" if self.name == _TO_TARGET else None
        column = column or self._objective(self.entries[0]).column
        return [
            each
            for each in self.entries
            if column not in each.runs
            or any(self.winners_runs(each, env)[column].isna().all() for env in self.envs)
        ]

    def task_differences(self) -> list[str]:
        """What differs in the envs on which the objective was measured."""
        found: list[str] = []
        for env in self.envs:
            tasks = {each.label: self._task(each, env) for each in self.entries}
            for key in dict.fromkeys(key for task in tasks.values() for key in task):
                # Code is compared only among the folders that have its hash.
                asked = [n for n, task in tasks.items() if key in task or "code" not in key.split()]
                found += _differing(key, {label: tasks[label].get(key) for label in asked})
        return list(dict.fromkeys(found))

    def _task(self, entry: Entry, env: str) -> dict[str, Any]:
        spec, (run,) = entry.spec, self.winners_runs(entry, env)[:1].to_dict("records")
        values = entry.results.frames.settings[run["config_id"]][run["env"]]
        settings = spec.env_config | with_prefix(values, ENV_PREFIX)
        wrappers = values.get("wrappers", [each.written() for each in spec.wrappers])
        task = {"env": run["env"] or None, "wrappers": list(wrappers) or None}
        if self.is_evaluated and spec.evaluation:
            settings |= spec.evaluation.env_config
            task["final_evaluation.max_steps"] = spec.evaluation.max_steps
        files = [each.use.rpartition(":")[0] for each in spec.wrappers]
        if spec.self_play:
            task["self_play.opponent"] = spec.self_play.opponent
            files += [
                each.rpartition(":")[0] or each for each in spec.self_play.as_params.references
            ]
        code = {f"the code of {name}": run["code"].get(name, [None])[-1] for name in files}
        code["the code of the env"] = run["replay"].get("env_code")
        task |= {key: version for key, version in code.items() if version}
        return task | {ENV_PREFIX + name: value for name, value in settings.items()}

    def faults(self) -> Iterator[str]:
        """Each reason why the folders cannot be compared by this objective."""
        if lacking := self.lacking():
            yield from (f"{each.label} has no {self.name}" for each in lacking)
            return
        if not self.same_task:
            yield from (f"{each}; {_SAME_TASK}" for each in self.task_differences())
        if not self.direction:
            differing = _differing("search.direction", self._directions)
            yield from (f"{each}; choose one with --direction" for each in differing)
        yield from self._stop_faults()
        yield from self._metric_faults()
        yield from self._evaluation_faults() if self.is_evaluated else self._window_faults()

    def _stop_faults(self) -> Iterator[str]:
        if self.name == _TO_TARGET:
            if self.target is None:
                yield f"{_TO_TARGET} needs stop.reward or checks.reward in one of the folders"
            if self.direction == "max":
                yield f"{_TO_TARGET} has only the direction min"
            return
        rewards = {each.label: each.spec.stop.reward for each in self.entries}
        is_usual = all(each.spec.objective == self.name for each in self.entries)
        if set(rewards.values()) != {None} and (len(set(rewards.values())) > 1 or not is_usual):
            stopped = first_few([label for label, each in rewards.items() if each is not None])
            yield f"the runs of {stopped} ended at stop.reward, so only {_TO_TARGET} compares them"

    def _metric_faults(self) -> Iterator[str]:
        definitions = {
            each.label: metric.written()
            for each in self.entries
            for metric in each.spec.all_metrics
            if self.name in (metric.column, metric.evaluation_column)
            and each.spec.trainer_kind.builds_envs
        }
        return _differing("the entry of metrics", definitions)

    def _evaluation_faults(self) -> Iterator[str]:
        """An evaluation is of the last weights, so it cannot be read at an earlier step."""
        budgets = {(each.budget, each.spec.stop.iterations) for each in self.entries}
        for env in self.cuts:
            if len(budgets) > 1 or _ratio(self.lengths[env]) > UNEQUAL_STEPS:
                trained = self.steps_in_words(env)
                yield f"{self.name} is of policies that trained unequally: {trained}"

    def steps_in_words(self, env: str) -> str:
        pairs = zip(self.entries, self.lengths[env], strict=True)
        return ", ".join(f"{each.label} for {n:,.0f} steps" for each, n in pairs if n > 0)

    def _window_faults(self) -> Iterator[str]:
        """A stored score is already a mean over episodes, which cannot be taken over others.

        Different trainers of the user's report in their own ways, so their windows do not compare.
        """
        groups: dict[str, list[Entry]] = {}
        for each in self.entries:
            key = "" if each.spec.trainer_kind.builds_envs else each.trainer
            groups.setdefault(key, []).append(each)
        for group in groups.values():
            windows = {each.label: each.spec.stop.window for each in group}
            is_final = self.name not in ("auc", _TO_TARGET)
            if not (is_final and len({n for each in group for n in self._windows(each)}) == 1):
                mend = "give them one, or run each again with a final_evaluation"
                yield from (f"{each}; {mend}" for each in _differing("stop.window", windows))

    def _windows(self, entry: Entry) -> Iterator[float | None]:
        """How many episodes each of the winner's scores averages, where it is read."""
        if entry.spec.stop.window or SCORED_EPISODES not in entry.results.history:
            yield entry.spec.stop.window
            return
        for env in self.envs:
            for _, own in entry.results.history_of(self.winners_runs(entry, env)).groupby("run_id"):
                row = min(own["steps"].searchsorted(self.steps_on(env)), len(own) - 1)
                yield own[SCORED_EPISODES].iloc[row]


def _ratio(lengths: Sequence[float]) -> float:
    known = [each for each in lengths if each > 0]
    return max(known) / min(known) if known else 1.0


def _differing(what: str, values: dict[str, Any]) -> Iterator[str]:
    """A clause that gives each folder's value, if they are not all equal."""
    if any(each != next(iter(values.values())) for each in values.values()):
        shown = {n: "unset" if each is None else short_repr(each) for n, each in values.items()}
        yield f"{what} is " + ", and ".join(f"{text} in {label}" for label, text in shown.items())


def _candidates(entries: Sequence[Entry]) -> list[str]:
    """The folders' objectives, and the same quantities in training or evaluation, best first.

    One that they share comes first. But an evaluation is free of exploration, so it leads where
    the algorithms differ.
    """
    # Ratings from different tournaments do not compare, but scores against one opponent do.
    specs = [replace(each.spec, is_rated=False) for each in entries]
    own = {spec.objective for spec in specs}
    names = set(own)
    for spec in specs:
        pairs = [("score", EVALUATION_SCORE)]
        pairs += [(each.column, each.evaluation_column) for each in spec.all_metrics]
        names.update(*(pair for pair in pairs if spec.objective in pair))
    is_named = any(spec.search.objective for spec in specs)
    is_settled = len(own) == 1 and (is_named or len({each.trainer for each in entries}) == 1)

    def preference(name: str) -> tuple[Any, ...]:
        is_evaluated = name.startswith(EVALUATION_PREFIX)
        return not (is_settled and name in own), not is_evaluated, name != "score", name

    return sorted(names, key=preference)


def equal_terms(
    entries: Sequence[Entry],
    objective: str | None = None,
    direction: str | None = None,
    same_task: bool = False,
) -> Terms:
    """The first terms that are fair to all folders. Without any, `BadInput` has the causes."""
    recorded = (name for each in entries for name in each.spec.result_columns)
    usual = (name for name in OBJECTIVES if name not in ("cost", RATING))
    known = dict.fromkeys([*usual, EVALUATION_SCORE, *recorded])
    if objective == RATING:
        raise BadInput(
            "objective: a rating holds only within its own tournament; score compares the "
            "winners' results against the same fixed opponent"
        )
    if objective is not None and objective not in known:
        raise BadInput(f"objective: {not_one_of(objective, known)}")
    if direction not in (None, "max", "min"):
        raise BadInput(f"direction: {not_one_of(direction, ['max', 'min'])}")
    names = [objective] if objective else _candidates(entries)
    options = [Terms(entries, name, direction, same_task) for name in names]
    if not options[0].envs:
        envs = (f"{e.label} has {first_few(e.spec.envs) or 'none named'}" for e in entries)
        mend = "" if any(e.spec.envs[1:] for e in entries) else "; if it is one, pass --same-task"
        raise BadInput(f"the folders share no env: {'; '.join(envs)}{mend}")
    asked = {objective, *(replace(each.spec, is_rated=False).objective for each in entries)}
    faults: list[str] = []
    for terms in options:
        if not (found := list(terms.faults())):
            return terms
        faults += found if terms.name in asked or not terms.lacking() else []
    raise BadInput(*faults)
