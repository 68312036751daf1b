"""Ranks configs: builds the `configs` frame, with each config's runs summarised in one row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from packtune.analysis.measures import BROKEN, has_own_cost
from packtune.analysis.model.beliefs import predictions
from packtune.analysis.objectives.base import Objective
from packtune.analysis.objectives.fitness import aggregate_runs, config_estimates, run_fitness
from packtune.analysis.objectives.registry import OBJECTIVES, objective_of
from packtune.analysis.ranking.counted_runs import counted_runs
from packtune.analysis.statistics import Strata, iqm
from packtune.analysis.uncertainty import Difference, Estimates, difference
from packtune.hyperparameters.parameter import PASSED_PREFIXES
from packtune.search_spaces.schema.spec import RATING, Spec

_ENVS_PREFIX = "envs."
_COLUMNS = [
    *("config_id", "score", "ci_low", "ci_high", "seeds", "broken", "too_broken", "status"),
    *("steps", "reached", "steps_to_target", "seconds_to_target", "auc"),
    *("objective", "objective_low", "objective_high", "pruned_at", "paused_at", "extended_to"),
    "ended_early",
]
_CONFIRMED = [
    *("score", "ci_low", "ci_high", "seeds", "broken", "too_broken", "reached", "steps_to_target"),
    *("objective", "objective_low", "objective_high", "ended_early"),
]
_RATINGS = [RATING, f"{RATING}_low", f"{RATING}_high"]
_STATUS_ORDER = ("running", "paused", "pruned", "finished", "diverged", "failed", "skipped")
_DEMOTIONS = ["too_broken", "ended_early"]
_BUDGETS = ["pruned_at", "paused_at", "extended_to"]


def _parameter_columns(spec: Spec, runs: pd.DataFrame) -> list[str]:
    known = {name for each in spec.algorithms for name in spec.class_of(each).declared}
    known |= {"algorithm", *spec.searched, *spec.names_for(spec.algorithm)}
    return [name for name in runs.columns if name in known or name.startswith(PASSED_PREFIXES)]


class Ranking(NamedTuple):
    """The `configs` frame, and the estimates behind it that reports need.

    `compared` has the fitness of rank 1 and of each config with the same budget, which are the rows
    `is_compared`. `searched` has every row's on the search's own seeds. `on_envs` has each config's
    value on each env with its interval, in the objective's own unit. `gain` is the fitness that
    rank 1 has over the search's baseline, if both have held-out seeds.
    """

    configs: pd.DataFrame
    compared: Estimates
    on_envs: dict[str, pd.DataFrame]
    searched: Estimates
    is_compared: np.ndarray
    gain: Difference | None


def finalists(spec: Spec, configs: pd.DataFrame) -> pd.Series:
    """Which configs are confirmed on held-out seeds: the search's best, and its baseline."""
    is_baseline = _is_baseline(spec, configs)
    places = configs["search_rank"].mask(is_baseline).rank()
    return is_baseline | (places <= spec.checks.finalists)


def _is_baseline(spec: Spec, configs: pd.DataFrame) -> pd.Series:
    return configs["config_id"].isin([spec.first_guess.baseline] if spec.first_guess else [])


def rank(spec: Spec, runs: pd.DataFrame, reference: pd.DataFrame) -> Ranking:
    """Build the `configs` frame from the `runs` frame, best config first.

    Finalists come first, ordered by their results on held-out seeds. The rest keep the order that
    the search's seeds gave them. `reference` is as in `run_fitness`.
    """
    runs = counted_runs(spec, runs[runs["rerun"] == 0])
    beliefs = predictions(spec, reference) if spec.search.pools_results else None
    configs, searched, on_envs = _summarise(spec, runs[~runs["held_out"]], reference, beliefs)
    configs = configs.assign(search_rank=configs.index + 1)
    budgets = configs[finalists(spec, configs)].set_index("config_id")["extended_to"].fillna(0)
    # Held-out runs count only with their config's own budget.
    confirming = runs["config_id"].map(budgets) == runs["extended_to"].fillna(0)
    confirming &= runs["held_out"] & (runs["status"] != "running")
    if spec.objective == RATING:
        confirming &= ~objective_of(spec).is_pending(spec, runs)
    confirmed, held_out, _ = _summarise(spec, runs[confirming], reference)
    further = [*spec.result_columns, *(_RATINGS if spec.self_play else ())]
    added = confirmed.set_index("config_id")[[*_CONFIRMED, *further]]
    first = runs.drop_duplicates("config_id").set_index("config_id")
    described = first[["engine", "simulated", *_parameter_columns(spec, runs)]]
    if not has_own_cost(spec):
        configs["cost"] = configs["config_id"].map(_costs(runs[~runs["held_out"]])).astype(float)
    configs = configs.join(added.add_prefix("confirmed_"), on="config_id")
    # The copy joins the many single columns, or pandas warns at the next new one.
    configs = configs.join(described, on="config_id").copy()
    for flag in _DEMOTIONS:
        configs[flag] |= configs.pop(f"confirmed_{flag}").eq(True)
    held_out_rank = configs["config_id"].map({name: row for row, name in enumerate(added.index)})
    keys = _standing(configs) | {"held out": held_out_rank, "searched": configs["search_rank"]}
    configs = configs.loc[_order(keys)]
    held_out_rows = held_out_rank[configs.index].fillna(-1).to_numpy(int)
    estimates = searched = searched[configs.index.to_numpy()]
    # Held-out seeds flatter no config, so they replace the search's where they are enough.
    if held_out.has_noise:
        estimates = estimates.replaced(held_out_rows >= 0, held_out[held_out_rows])
    configs = configs.reset_index(drop=True)
    is_compared, is_tied = _comparable(configs, estimates), np.zeros(len(configs), bool)
    is_tied[is_compared] = estimates[is_compared].contenders()
    is_tied[:1] = False
    configs = configs.assign(tied_with_best=is_tied)
    gain = _gain(spec, configs, held_out_rows, held_out)
    return Ranking(configs, estimates[is_compared], on_envs, searched, is_compared, gain)


def _gain(
    spec: Spec, configs: pd.DataFrame, rows: np.ndarray, held_out: Estimates
) -> Difference | None:
    """`rows` gives each config's row of `held_out`, or -1."""
    pair = np.r_[0, np.flatnonzero(_is_baseline(spec, configs))]
    if len(pair) < 2 or min(rows[pair]) < 0 or configs["extended_to"][pair].nunique(False) > 1:
        return None
    if not pair[1]:
        return Difference(0.0, 0.0, 0.0)
    winner, baseline = (held_out[rows[[each]]] for each in pair)
    return difference(winner, baseline, (len(held_out.values) - 1, 1))


def _costs(runs: pd.DataFrame) -> pd.Series:
    """By config id, the mean cost of a run. Each env counts alike, however many runs it has."""
    return runs.groupby(["config_id", "env"])["cost"].mean().groupby("config_id").mean()


def _comparable(configs: pd.DataFrame, estimates: Estimates) -> np.ndarray:
    """A mask of the configs that can be tested against rank 1: sound, and with its budget."""
    budgets = configs[_BUDGETS].fillna(0).assign(ended_early=configs["ended_early"].astype(int))
    is_alike = (budgets == budgets[:1].max()).all(axis=1) & ~configs["too_broken"]
    found = is_alike.to_numpy(bool) & np.isfinite(estimates.values)
    return found & found[:1].any()


class _Summariser:
    """Reduces each config's runs to a row of `configs`. It takes runs as arrays of row numbers."""

    def __init__(self, spec: Spec, runs: pd.DataFrame, reference: pd.DataFrame) -> None:
        self._spec, self.objective = spec, objective_of(spec)
        self._runs, self._reference = runs, reference
        self._status, self._seeds = runs["status"].to_numpy(object), runs["seed"].to_numpy()
        self._steps = runs["compared_steps"].to_numpy(float)
        self._broken = np.isin(self._status, BROKEN)
        self._areas = run_fitness(spec, runs, OBJECTIVES["auc"], reference)
        self._values = self.objective.values(spec, runs)
        has_result = runs["compared_score"].notna().to_numpy() | np.isfinite(self._values)
        self._has_result = ~self._broken & has_result
        self._to_target = runs[["steps_to_target", "seconds_to_target"]].to_numpy(float)
        self._reached = ~self._broken & np.isfinite(self._to_target[:, 0])
        self._ended_early = runs["ended_early"].to_numpy(bool)
        self._budgets = runs[_BUDGETS].to_numpy(float)
        self._results = {name: runs[name].to_numpy(float) for name in spec.result_columns}
        self._on_env = {env: (runs["env"] == env).to_numpy() for env in spec.envs}

    def strata(self, runs: np.ndarray) -> list[np.ndarray]:
        """Split a config's runs that have trained by env. All are empty unless each env has one."""
        runs = runs[(self._steps[runs] > 0) | self._broken[runs]]
        strata = [runs[at[runs]] for at in self._on_env.values()]
        counts = self._has_result[runs].any() and all(map(len, strata))
        return strata if counts else [runs[:0] for _ in strata]

    def row(self, runs: np.ndarray, strata: list[np.ndarray]) -> dict[str, Any]:
        row: dict[str, Any] = {
            "seeds": len(set(self._seeds[runs][self._status[runs] != "skipped"])),
            "broken": int(self._broken[runs].sum()),
            "too_broken": self._broken[runs].mean() > self._spec.checks.allow_broken,
            "ended_early": self._ended_early[runs].any(),
            "status": min(self._status[runs], key=_STATUS_ORDER.index),
        }
        row |= dict(zip(_BUDGETS, np.fmax.reduce(self._budgets[runs]), strict=True))
        if not len(runs := np.concatenate(strata)):
            return row
        row["auc"] = aggregate_runs(
            self._spec, OBJECTIVES["auc"], [self._areas[at] for at in strata]
        )
        row["steps"], reached = self._steps[runs].mean(), self._reached[runs]
        row["reached"] = np.nan if self._spec.target is None else reached.mean()
        if reached.any():
            row["steps_to_target"], row["seconds_to_target"] = iqm(self._to_target[runs][reached].T)
        return row | {name: self._sound_iqm(values, runs) for name, values in self._results.items()}

    def _sound(self, values: np.ndarray, runs: np.ndarray) -> np.ndarray:
        return values[runs][~self._broken[runs] & np.isfinite(values[runs])]

    def _sound_iqm(self, values: np.ndarray, runs: np.ndarray) -> float:
        return float(iqm(given)) if len(given := self._sound(values, runs)) else np.nan

    def estimates(self, objective: Objective, samples: Sequence[Strata]) -> Estimates:
        fitness = run_fitness(self._spec, self._runs, objective, self._reference)
        is_open = objective.is_pending(self._spec, self._runs)
        by_env = [
            [fitness[at[:0] if is_open[np.concatenate(each)].any() else at] for at in each]
            for each in samples
        ]
        return config_estimates(self._spec, objective, by_env)

    def on_env(self, samples: Sequence[Strata], index: int) -> np.ndarray:
        """Each config's objective on one env, as [configs, (value, low, high)]."""
        values = [[self._sound(self._values, each[index])] for each in samples]
        found = Estimates.of(values, known=self.objective.bounds(self._spec))
        return np.column_stack([found.values, found.intervals()])


def _summarise(
    spec: Spec, runs: pd.DataFrame, reference: pd.DataFrame, beliefs: pd.DataFrame | None = None
) -> tuple[pd.DataFrame, Estimates, dict[str, pd.DataFrame]]:
    """A row for each config, best first; their fitness in that order; and `Ranking.on_envs`.

    `beliefs` are a model's `predictions`, which then decide the order.
    """
    summariser, groups = _Summariser(spec, runs, reference), runs.groupby("config_id").indices
    samples = list(map(summariser.strata, groups.values()))
    rows = [
        {"config_id": config_id} | summariser.row(own, strata)
        for (config_id, own), strata in zip(groups.items(), samples, strict=True)
    ]
    columns = [*_COLUMNS, *spec.result_columns]
    whole = {"config_id": str, "status": str, "seeds": int, "broken": int}
    whole |= dict.fromkeys(_DEMOTIONS, bool)
    configs = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(columns, float) | whole)
    scores, objectives = (
        summariser.estimates(each, samples) for each in (OBJECTIVES["score"], summariser.objective)
    )
    on_envs = {
        env: pd.DataFrame(summariser.on_env(samples, at), list(groups), ["value", "low", "high"])
        for at, env in enumerate(spec.envs if spec.envs[1:] else ())
    }
    on_each = {_ENVS_PREFIX + env: each["value"].to_numpy() for env, each in on_envs.items()}
    configs = configs.assign(score=scores.values, objective=objectives.values)
    configs = pd.concat([configs, pd.DataFrame(on_each, configs.index)], axis=1)
    belief = 0.0
    if beliefs is not None:
        # The model knows only the spec's own budget.
        is_known = configs[_BUDGETS].isna().all(axis=1)
        belief, configs["predicted"] = (
            configs["config_id"].map(beliefs[n]).astype(float).where(is_known) for n in beliefs
        )
    order = _best_first(spec, summariser.objective, configs, belief)
    configs = configs.loc[order].reset_index(drop=True)
    scores, objectives = scores[order], objectives[order]
    # Rank 1's intervals are wider, since it was picked as the best of several.
    rivals = objectives[_comparable(configs, objectives)].contenders()[1:].sum()
    chosen_from = np.ones(len(configs), int)
    chosen_from[:1] += rivals + (configs["status"][1:] == "pruned").sum()
    configs[["ci_low", "ci_high"]] = scores.intervals(chosen_from)
    configs[["objective_low", "objective_high"]] = objectives.intervals(chosen_from)
    if spec.self_play:
        ratings = summariser.estimates(OBJECTIVES[RATING], samples)[order]
        configs[_RATINGS] = np.column_stack([ratings.values, ratings.intervals(chosen_from)])
    return configs, objectives, on_envs


def _standing(configs: pd.DataFrame) -> dict[str, Any]:
    """The sort keys that outweigh any score: a config ranks after all that trained for longer."""
    stopped_at = configs[["pruned_at", "paused_at"]].min(axis=1)
    return {
        "unscored": configs["score"].isna() & configs["objective"].isna(),
        "ended early": configs["ended_early"],
        "stopped": -stopped_at.fillna(np.inf),
        "too broken": configs["too_broken"],
        "extended": -configs["extended_to"].fillna(0),
    }


def _order(keys: dict[str, Any]) -> np.ndarray:
    return np.asarray(pd.DataFrame(keys).sort_values(list(keys)).index)


def _best_first(
    spec: Spec, objective: Objective, configs: pd.DataFrame, belief: pd.Series | float
) -> np.ndarray:
    """The order of the rows. Of two equal results, the one that was learnt sooner comes first."""
    keys = _standing(configs) | {"believed": -belief}
    keys |= {} if spec.envs[1:] else objective.leading_sort_keys(configs)
    in_training = -objective.sign * configs[spec.training_column]
    keys["fitness"] = -configs["objective"]
    keys["until it has a fitness"] = in_training.where(configs["objective"].isna(), 0)
    keys["broken"] = configs["broken"]
    if objective.is_return and not spec.has_first_defaults:
        keys["slower"] = -objective.sign * configs["auc"]
    return _order(keys | {"id": configs["config_id"]})
