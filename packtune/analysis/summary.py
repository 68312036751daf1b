"""The text and tables that the terminal, Markdown and HTML reports share."""

import math
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator

import pandas as pd

from packtune.algorithms.values import format_size
from packtune.analysis.code_versions import version_remarks
from packtune.analysis.comparisons import compare, probability_better
from packtune.analysis.display import cell, first_few, plural, printable
from packtune.analysis.objectives.registry import objective_of
from packtune.analysis.statistics import MIN_SEEDS_FOR_INTERVAL
from packtune.analysis.sweep import Sweep

Grid = tuple[list[str], list[list[str]]]
# Runs whose shares of a time budget differ by more than this factor were not treated alike.
_UNEQUAL = 1.05
_COMPARED = (
    "precision",
    "inference_precision",
    "num_gpus",
    "gpu_memory",
    "num_gpus_per_env_runner",
)


def headline(sweep: Sweep) -> str:
    """A report's first line: what was trained, how much of it, and where."""
    spec, runs = sweep._spec, sweep.runs[sweep.runs["rerun"] == 0]
    engines = " and ".join(sorted(set(runs["engine"]))) or "no"
    places = ", ".join(sorted(set(runs["device"].dropna()))) or "no device yet"
    simulated = " with simulated GPUs" if runs["simulated"].any() else ""
    return printable(
        f"{spec.name}: {spec.algorithm} on {spec.env}, {plural(len(sweep.configs), 'config')}, "
        f"{plural(len(runs), 'run')}, {engines} engine, on {places}{simulated}"
    )


def _format_numbers(values: Iterable[float]) -> list[str]:
    """Format numbers to four significant digits, and large ones in full."""
    return [cell(value if abs(value) >= 1e4 else float(f"{value:.4g}")) for value in values]


def _intervals(lows: pd.Series, highs: pd.Series) -> list[str]:
    ends = zip(_format_numbers(lows), _format_numbers(highs), strict=True)
    return ["-" if low == "-" else f"{low} to {high}" for low, high in ends]


def _grid(columns: dict[str, list[str]]) -> Grid:
    """Turn titled columns into a header and rows. Columns with nothing in them are left out."""
    shown = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    return list(shown), [list(row) for row in zip(*shown.values(), strict=True)]


def ranking(sweep: Sweep, most: int | None = None) -> Grid:
    """The table of configs, best first, with at most `most` rows."""
    configs = sweep.configs[:most]
    columns = {"rank": [str(rank + 1) for rank in range(len(configs))]}
    columns["config"] = list(configs["config_id"])
    for name in sweep._spec.searched:
        columns[name] = [cell(value) for value in configs.get(name, [None] * len(configs))]
    columns["confirmed"] = _format_numbers(configs["confirmed_score"])
    columns["its interval"] = _intervals(configs["confirmed_ci_low"], configs["confirmed_ci_high"])
    columns["score"] = _format_numbers(configs["score"])
    columns["95% interval"] = _intervals(configs["ci_low"], configs["ci_high"])
    columns["seeds"] = [cell(seeds) for seeds in configs["seeds"]]
    columns["reached"] = ["-" if pd.isna(share) else f"{share:.0%}" for share in configs["reached"]]
    columns["steps to target"] = [cell(steps) for steps in configs["steps_to_target"].round()]
    for title, column in objective_of(sweep._spec).report_columns.items():
        columns[title] = _format_numbers(configs[column])
    if (configs["status"] != "finished").any() or configs["broken"].any():
        columns["status"] = [
            f"{status}, {broken} broke" if 0 < broken < seeds else status
            for status, broken, seeds in configs[["status", "broken", "seeds"]].to_numpy()
        ]
    return _grid(columns)


def remarks(sweep: Sweep) -> list[str]:
    """Notes on how to read the ranking, such as ties or too few seeds."""
    spec, configs = sweep._spec, sweep.configs
    lines = [*map(printable, version_remarks(sweep)), *_budget_remarks(sweep)]
    if remark := objective_of(spec).remark(spec):
        lines.append(remark)
    if configs["confirmed_score"].notna().any():
        seeds = plural(len(spec.held_out_seeds), "seed")
        lines.append(f"The finalists are ranked on {seeds} that the search never saw (confirmed).")
    if len(spec.seeds) < MIN_SEEDS_FOR_INTERVAL:
        lines.append(f"Too few seeds for an interval, which needs {MIN_SEEDS_FOR_INTERVAL}.")
    if 0 < spec.checks.confirm_seeds < MIN_SEEDS_FOR_INTERVAL:
        lines.append(
            f"Too few held-out seeds for an interval, which needs {MIN_SEEDS_FOR_INTERVAL}."
        )
    if tied := [str(index + 1) for index in configs.index[configs["tied_with_best"]]]:
        ranks = first_few(tied, 10)
        overlap = f"their intervals of {spec.objective.replace('_', ' ')} overlap"
        lines.append(f"Rank 1 cannot be told apart from rank {ranks}: {overlap}.")
    if len(configs) > 1 and (configs["status"][:2] == "finished").all() and len(spec.seeds) > 1:
        chance = probability_better(sweep, *configs["config_id"][:2])
        if not pd.isna(chance):
            lines.append(f"A seed of rank 1 beats a seed of rank 2 in {chance:.0%} of pairs.")
    return lines


def _budget_remarks(sweep: Sweep) -> Iterator[str]:
    """Sentences on budgets that did not give every run the same."""
    stop, runs = sweep._spec.stop, sweep._holdings.originals
    if (runs["compared_steps"] < runs["steps"]).any():
        pruned = ", and pruned runs at their rung" if runs["pruned_at"].notna().any() else ""
        yield f"Batch sizes may differ, so scores are read at {stop.steps:,} steps{pruned}."
    timed = runs[runs["seconds"] >= (stop.seconds or math.inf)]
    # The mean size of the stacks in which a run trained.
    sharing = timed["seconds"] / timed["trial_seconds"]
    if sharing.max() > _UNEQUAL * sharing.min():
        yield (
            f"The budgets were unequal: stop.seconds counts a whole stack's time, which "
            f"{sharing.min():.3g} to {sharing.max():.3g} runs shared. They took "
            f"{timed['steps'].min():,} to {timed['steps'].max():,} steps. For a fair ranking, use "
            "stop.steps, or set packing.max_stack to 1."
        )


def comparisons(sweep: Sweep) -> dict[str, Grid]:
    """A table of matched runs for each precision or GPU share parameter that the sweep searches."""
    grids = {}
    for name in [name for name in _COMPARED if name in sweep._spec.searched]:
        if len(rows := compare(sweep, name)) > 1:
            columns = {
                name: [cell(value) for value in rows[name]],
                "runs": [cell(count) for count in rows["runs"]],
                "score": _format_numbers(rows["score"]),
                "change": _format_numbers(rows["score_change"]),
                "95% interval": _intervals(rows["change_low"], rows["change_high"]),
                "steps/s": _format_numbers(rows["steps_per_second"]),
                "GPU-seconds": _format_numbers(rows["gpu_seconds"]),
            }
            for title, column in (("GPU", "peak_gpu_memory"), ("host", "peak_host_memory")):
                sizes = ["-" if pd.isna(size) else format_size(size) for size in rows[column]]
                columns[f"{title} memory"] = sizes
            grids[name] = _grid(columns)
    return grids


def incidents(sweep: Sweep, most_files: int | None = 5) -> list[str]:
    """Lines on stray files and the latest repairs, then on errors and notes, commonest first."""
    lines = [
        f"{name} is not counted: {why}" for name, why in sweep._holdings.inventory.strays.items()
    ]
    lines += [line for each in sweep._manifest.launches[::-1] for line in each.get("repairs", ())]
    if most_files and len(lines) > most_files:
        more = len(lines) - most_files
        lines[most_files:] = [f"... and {more:,} more such files; --format json lists them all"]
    found: Counter[str] = Counter()
    columns = ["status", "error", "notes", "resumed"]
    for status, error, notes, resumed in sweep.runs[columns].to_numpy():
        if isinstance(error, str):
            found[f"{status}: {error}"] += 1
        found.update(notes)
        if resumed == "inexactly":
            found["resumed inexactly"] += 1
    lines += [f"{plural(count, 'run')}: {text}" for text, count in found.most_common()]
    return list(map(printable, lines))


def command(sweep: Sweep) -> str:
    """The command that repeats the sweep, once its spec is saved as spec.json beside its code."""
    simulated = max((launch["simulated_gpus"] for launch in sweep._manifest.launches), default=0)
    options = ["--simulate-gpus", str(simulated)] if simulated else []
    return shlex.join(["packtune", "run", "spec.json", "--out", "repeated", *options])


def versions(sweep: Sweep) -> str:
    """List the package versions and hardware of the processes that trained.

    On a cluster, these need not be the driver's.
    """
    seen: dict[str, set[str]] = {}
    for replay in sweep.runs["replay"]:
        for name in (
            "packtune",
            "python",
            "ray",
            "torch",
            "gymnasium",
            "numpy",
            "processor",
            "card",
        ):
            seen.setdefault(name, set()).update(filter(None, [replay.get(name)]))
    return ", ".join(f"{name} {' and '.join(sorted(each))}" for name, each in seen.items() if each)
