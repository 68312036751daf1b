"""What a report says of two objectives: the front, and the cheapest config as good as the best."""

import math
from collections.abc import Iterator

import pandas as pd

from packtune.analysis.display import Grid, cell, grid, numbers, plural, printable, ranges
from packtune.analysis.objectives.registry import (
    fitness_sign,
    objective_of,
    objective_title,
    second_objective_of,
)
from packtune.analysis.ranking.front import is_sound
from packtune.analysis.report.labels import short_labels
from packtune.analysis.report.summary import in_own_unit
from packtune.analysis.results.alternatives import Alternative, Alternatives
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import MIN_SEEDS_FOR_INTERVAL

# With one objective, only a config that costs at most this share of the winner is pointed out.
_MUCH_CHEAPER = 0.5
_MOST_ROWS = 40
_BETTER = {1: "higher", -1: "lower"}


def alternative(results: Results) -> str | None:
    """The line beneath the answer, on the cheapest config that is as good as the winner."""
    spec, configs = results.spec, results.configs
    if results.why_no_winner or not results.complete or len(configs) < 2:
        return None
    if not is_sound(configs)[0] or not (spec.second_objective or _costs_differ(results)):
        return None
    found = Alternatives(results)
    chosen = found.chosen()
    if spec.second_objective or (chosen and _share_of_cost(found, chosen) <= _MUCH_CHEAPER):
        return printable(_in_words(results, found, chosen))
    return None


def _costs_differ(results: Results) -> bool:
    if not results.spec.trainer_kind.knows_workload:
        return False
    return bool(results.configs["cost"].min() <= _MUCH_CHEAPER * results.configs["cost"][0])


def _share_of_cost(found: Alternatives, other: Alternative) -> float:
    return float(found.second[other.row] / found.second[0])


def _in_words(results: Results, found: Alternatives, chosen: Alternative | None) -> str:
    title, is_cost = objective_title(results.spec, found.objective), found.objective.label == "cost"
    better = "cheaper" if is_cost else f"better in {title}"
    if pd.isna(found.second[0]):
        return f"The best config's {title} is unknown, so no other can be set against it."
    if not len(found.better):
        return f"No sound config that trained as far as the best is {better}."
    as_good = f"as good as the best, to within {cell(found.margin)}"
    if chosen:
        start = f"The cheapest config that is {as_good}, is"
        start = start if is_cost else f"Of the configs that are {as_good}, the best in {title} is"
        line = f"{start} {_described(results, found, chosen)}."
        other = found.nearest()
        if found.second[other.row] > found.second[chosen.row]:
            line += f" Rank {other.row + 1} is {better} still, but is not shown to be as good."
        return line
    other = found.nearest()
    line = f"No config that is {better} is shown to be {as_good}. "
    start = "A candidate" if other.gap.value <= found.margin else "The nearest"
    line += f"{start} is {_described(results, found, other)}."
    if math.isnan(other.gap.low):
        seeds, needed = plural(other.seeds, "seed"), MIN_SEEDS_FOR_INTERVAL
        return f"{line} With {seeds} that cannot be told from noise; it takes {needed} or more."
    is_open = other.gap.low < found.margin < other.gap.high
    return line + (" More seeds would tell." if is_open else "")


def _described(results: Results, found: Alternatives, other: Alternative) -> str:
    """Such as 'rank 3 (1a2b: lr 0.1), at 35% of its cost. It gives up 2 in score (95% ...)'."""
    spec, pair = results.spec, results.configs.loc[[0, other.row]]
    name = f"rank {other.row + 1} ({pair['config_id'][other.row]}: {short_labels(spec, pair)[1]})"
    if found.objective.label == "cost":
        edge = f"at {100 * _share_of_cost(found, other):.3g}% of the cost"
    else:
        own, winners = numbers(found.second[[other.row, 0]] * fitness_sign(spec, found.objective))
        edge = f"with {own} against {winners}"
    (gap, low, high), title = other.gap, objective_title(spec)
    seeds = f" on {plural(other.seeds, 'held-out seed')}" if other.is_held_out else ""
    if gap == low == high == 0:
        return f"{name}, {edge}. It ties with the best in {title}{seeds or ' on every seed'}"
    verb, gap, low, high = ("gains", -gap, -high, -low) if gap < 0 else ("gives up", gap, low, high)
    interval = "" if math.isnan(low) else f" (95% interval {ranges([low], [high])[0]})"
    return f"{name}, {edge}. It {verb} {numbers([gap])[0]} in {title}{seeds}{interval}"


def front_points(results: Results) -> pd.DataFrame:
    """The sound configs by row of `configs`, best on the first objective first.

    `first`, `low`, `high` and `second` are their values of the two objectives, in their own units.
    """
    spec = results.spec
    points = results.trade_offs.sort_values("first", ascending=False, kind="stable")
    if spec.search.pools_results:
        # The intervals are those of the measured values, and need not hold a prediction.
        points = points.assign(objective_low=math.nan, objective_high=math.nan)
    first = in_own_unit(spec, points[["first", "objective_low", "objective_high"]])
    points = points.assign(
        **dict(zip(("first", "low", "high"), first.to_numpy().T, strict=True)),
        second=points["second"] * fitness_sign(spec, second_objective_of(spec)),
    )
    rows = pd.Series(results.configs.index, results.configs["config_id"])
    return points.set_axis(rows[points.index].to_numpy())


def axis_titles(results: Results) -> tuple[str, str]:
    """What the front's table and chart call the first objective, and the second."""
    spec = results.spec
    unit = ", in modelled seconds" if spec.second_objective == "cost" else ""
    first = "predicted " * spec.search.pools_results + objective_title(spec)
    return first, objective_title(spec, second_objective_of(spec)) + unit


def front_table(results: Results) -> Iterator[tuple[str, Grid]]:
    spec = results.spec
    if not spec.second_objective or not len(points := front_points(results)):
        return
    front = points[points["on_front"]]
    shown = front[:: math.ceil(len(front) / _MOST_ROWS)]
    configs, (first, second) = results.configs.loc[shown.index], axis_titles(results)
    columns = {"rank": [str(row + 1) for row in shown.index], "config": list(configs["config_id"])}
    columns |= {name: [cell(value) for value in configs[name]] for name in spec.searched}
    columns |= {first: numbers(shown["first"]), "95% interval": ranges(shown["low"], shown["high"])}
    columns |= {second: numbers(shown["second"]), "seeds": list(map(cell, shown["seeds"]))}
    part = f", {len(shown)} of its {len(front):,} configs" if len(shown) < len(front) else ""
    yield f"The front{part}", grid(columns)


def front_remarks(results: Results) -> Iterator[str]:
    spec, configs = results.spec, results.configs
    if not (second := second_objective_of(spec)):
        return
    points, sound = results.trade_offs, configs[is_sound(configs)]
    if len(points):
        aims = (
            f"{objective_title(spec, each)} ({_BETTER[fitness_sign(spec, each)]})"
            for each in (objective_of(spec), second)
        )
        terms = ["on the search's seeds"] * bool(configs["confirmed_objective"].notna().any())
        terms += ["at the spec's budget"] * (sound["extended_to"].nunique(dropna=False) > 1)
        line = f"The front has the sound configs that no other beats in both {' and '.join(aims)}"
        yield ", ".join([line, *terms]) + "."
        if points["seeds"][points["on_front"]].min() < MIN_SEEDS_FOR_INTERVAL and len(points) > 1:
            yield f"With under {MIN_SEEDS_FOR_INTERVAL} seeds, a place on the front may be luck."
    if lacking := int((~sound["config_id"].isin(points.index)).sum()):
        yield f"The front leaves out {plural(lacking, 'config')} without {spec.second_objective}."
