"""What every report shows: what was trained, the ranking, and the versions."""

import shlex

import pandas as pd

from packtune.analysis.display import (
    Grid,
    cell,
    first_few,
    grid,
    numbers,
    plural,
    printable,
    ranges,
)
from packtune.analysis.measures import BROKEN
from packtune.analysis.objectives.registry import (
    OBJECTIVES,
    fitness_sign,
    objective_of,
    objective_title,
    second_objective_of,
)
from packtune.analysis.ranking.no_winner import runs_at_their_budget, unequal_steps
from packtune.analysis.results.loading import Results
from packtune.search_spaces.schema.spec import RATING, Spec

RANKED = "*"
"""Ends the title of a column that the ranking follows."""
_VERSIONS = ("packtune", "python", "ray", "torch", "gymnasium", "numpy", "processor", "card")
OBJECTIVE = ["objective", "objective_low", "objective_high"]


def headline(results: Results) -> str:
    """A report's first line: what was trained, how much of it, and where."""
    spec, runs = results.spec, results.originals
    engines = " and ".join(sorted(set(runs["engine"]))) or "no"
    places = ", ".join(sorted(set(runs["device"].dropna()))) or "no device yet"
    simulated = " with simulated GPUs" if runs["simulated"].any() else ""
    trainer = spec.script.title if spec.script else spec.trainer or spec.rllib_config
    trainer = trainer or " and ".join(spec.algorithms)
    envs = f" on {first_few(spec.envs)}" if spec.env else ""
    return printable(
        f"{spec.name}: {trainer}{envs}, "
        f"{plural(len(results.configs), 'config')}, "
        f"{plural(len(runs), 'run')}, {engines} engine, on {places}{simulated}"
    )


def in_own_unit(spec: Spec, fitness: pd.DataFrame) -> pd.DataFrame:
    """Turn columns of fitness, low and high back into values of the objective."""
    if fitness_sign(spec) > 0:
        return fitness
    return (0.0 - fitness.iloc[:, [0, 2, 1]]).set_axis(fitness.columns, axis=1)


def _shares(values: pd.Series) -> list[str]:
    return ["-" if pd.isna(share) else f"{share:.0%}" for share in values]


def _ranked_cells(spec: Spec, configs: pd.DataFrame, prefix: str) -> dict[str, list[str]]:
    """The table's columns for the objective. The `prefix` 'confirmed_' picks held-out seeds."""
    title, interval = ("confirmed ", "its interval") if prefix else ("", "95% interval")
    values = in_own_unit(spec, configs[[prefix + name for name in OBJECTIVE]])
    value, low, high = (values[name] for name in values)
    if leading := ({} if spec.envs[1:] else objective_of(spec).ranked_columns()):
        cells = {}
        for name, column in leading.items():
            as_text = _shares if column == "reached" else _whole
            cells[f"{title}{name}{RANKED}"] = as_text(configs[prefix + column])
        # A miss has a penalty in place of steps, so the interval would not be one of steps.
        low = low.where(configs[prefix + "reached"] == 1).clip(lower=0)
        return cells | {interval: ranges(low.round(), high.round())}
    return {f"{title}{objective_title(spec)}{RANKED}": numbers(value), interval: ranges(low, high)}


def _searched_cells(spec: Spec, configs: pd.DataFrame) -> dict[str, list[str]]:
    """The columns for the search's own seeds, behind any prediction that the ranking follows."""
    cells = _ranked_cells(spec, configs, "")
    if not spec.search.pools_results:
        return cells
    predicted = {f"predicted{RANKED}": numbers(fitness_sign(spec) * configs["predicted"] + 0.0)}
    return predicted | {title.removesuffix(RANKED): each for title, each in cells.items()}


def _whole(values: pd.Series) -> list[str]:
    return [cell(each) for each in values.round()]


def ranking(results: Results, most: int | None = None) -> Grid:
    """The table of configs, best first, with at most `most` rows."""
    spec, configs = results.spec, results.configs[:most]
    columns = {"rank": [str(rank + 1) for rank in range(len(configs))]}
    columns["config"] = list(configs["config_id"])
    columns |= {name: [cell(value) for value in configs[name]] for name in spec.searched}
    columns |= _ranked_cells(spec, configs, "confirmed_") | _searched_cells(spec, configs)
    if spec.objective != "score":
        title = objective_title(spec, OBJECTIVES["score"])
        columns |= {f"confirmed {title}": numbers(configs["confirmed_score"])}
        columns |= {title: numbers(configs["score"])}
    if spec.is_rated and spec.objective != RATING:
        columns[RATING] = numbers(configs[RATING])
    columns |= {n: numbers(configs[n]) for n in spec.result_columns if n != spec.objective}
    if (name := spec.second_objective) in ("auc", "cost"):
        columns[objective_title(spec, second_objective_of(spec))] = numbers(configs[name])
    if spec.second_objective:
        columns["on front"] = ["yes" if each else "-" for each in configs["on_front"]]
    columns["seeds"] = [cell(seeds) for seeds in configs["seeds"]]
    if not columns.keys() & {"reached", f"reached{RANKED}"}:
        columns["reached"] = _shares(configs["reached"])
        columns["steps to target"] = _whole(configs["steps_to_target"])
    has_other_budgets = configs[["extended_to", "paused_at"]].notna().any(axis=None)
    if has_other_budgets or unequal_steps(runs_at_their_budget(spec, results.searched_runs)):
        columns["steps"] = _whole(configs["steps"])
    statuses = configs["status"].mask(configs["ended_early"], "ended early")
    if (statuses != "finished").any() or configs["broken"].any():
        columns["status"] = [
            f"{status}, {broken} broke" if broken and status not in BROKEN else status
            for status, broken in zip(statuses, configs["broken"], strict=True)
        ]
    return grid(columns)


def command(results: Results) -> str:
    """The command that repeats the sweep, once its spec is saved as spec.json beside its code."""
    simulated = max((launch["simulated_gpus"] for launch in results.manifest.launches), default=0)
    options = ["--simulate-gpus", str(simulated)] if simulated else []
    return shlex.join(["packtune", "run", "spec.json", "--out", "repeated", *options])


def versions(results: Results) -> str:
    """List the package versions and hardware of the processes that trained, not the driver's."""
    seen = {n: {run[n] for run in results.runs["replay"] if run.get(n)} for n in _VERSIONS}
    return ", ".join(f"{name} {' and '.join(sorted(each))}" for name, each in seen.items() if each)
