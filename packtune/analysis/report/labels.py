"""Short names for configs, which tell them apart in a legend or a list."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from packtune.analysis.display import printable
from packtune.analysis.report.summary import searched_cell
from packtune.analysis.results.loading import Results
from packtune.search_spaces.schema.spec import Spec

_USUAL_PARTS = 3


def short_labels(results: Results, configs: pd.DataFrame) -> list[str]:
    """A label for each of these rows of `configs`. No two configs get the same one.

    It has the first few searched values that vary among them, and each further one that it takes to
    tell the config from another. Where none does, as between members of a population, its id does.
    """
    parts = _parts(results.spec, configs)
    names = sorted(parts, key=lambda name: len(set(parts[name])) == 1)
    shown: list[set[str]] = [set() for _ in range(len(configs))]
    lookalikes = [list(range(len(configs)))]
    for name in names:
        following: list[list[int]] = []
        for rows in lookalikes:
            by_value = defaultdict(list)
            for row in rows:
                by_value[parts[name][row]].append(row)
            following += by_value.values()
            for row in rows:
                if parts[name][row] and (len(by_value) > 1 or len(shown[row]) < _USUAL_PARTS):
                    shown[row].add(name)
        lookalikes = following
    labels = [
        ", ".join(parts[name][row] for name in parts if name in shown[row]) or algorithm
        for row, algorithm in enumerate(configs["algorithm"])
    ]
    counts = Counter(map(_as_read, labels))
    return [
        label if counts[_as_read(label)] == 1 else f"{label}, id {config_id}"
        for label, config_id in zip(labels, configs["config_id"], strict=True)
    ]


def distinct_cells(values: Iterable[Any]) -> list[str]:
    """Each value as a table shows it, or in full where that would look like another of them."""
    exact = [(repr(value), value) for value in values]
    cells = {key: searched_cell(value) for key, value in dict(exact).items()}
    counts = Counter(map(_as_read, cells.values()))
    return [
        cells[key] if counts[_as_read(cells[key])] == 1 else _in_full(value) for key, value in exact
    ]


def _in_full(value: Any) -> str:
    if value is None or value != value:
        return "none"
    return printable(json.dumps(value, ensure_ascii=False, default=str))


def _as_read(text: str) -> str:
    """A page shows a run of spaces as one."""
    return " ".join(text.split())


def _parts(spec: Spec, configs: pd.DataFrame) -> Mapping[str, list[str]]:
    """Each config's words for each searched parameter. Empty if its algorithm lacks that one."""
    algorithms = configs["algorithm"].tolist()
    parts = {"algorithm": algorithms} if spec.algorithms[1:] else {}
    for name in (name for name in spec.searched if name not in parts):
        titles = {
            each: printable(name.removeprefix(f"{each}."))
            for each in set(algorithms)
            if name in (*spec.names_for(each).values(), "wrappers")
            and each in spec.params[name].when.get("algorithm", [each])
        }
        cells = zip(algorithms, distinct_cells(configs[name].tolist()), strict=True)
        parts[name] = [f"{titles[each]} {text}" if each in titles else "" for each, text in cells]
    return parts
