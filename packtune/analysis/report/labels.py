"""Names configs by their searched values, for a sentence, a legend or a list."""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from packtune.analysis.display import cell, printable
from packtune.search_spaces.schema.spec import Spec

_USUAL_PARTS = 3


def settings_in_words(spec: Spec, config: Mapping[str, Any], most: int | None = None) -> str:
    """A config's searched values as text, such as 'lr 0.001, gamma 0.99', or the first `most`."""
    algorithm = config["algorithm"]
    titles = _titles(spec, algorithm).items()
    named = [f"{title} {searched_cell(config[name])}" for name, title in titles]
    return ", ".join([algorithm, *named][0 if spec.algorithms[1:] or not named else 1 :][:most])


def _titles(spec: Spec, algorithm: str) -> dict[str, str]:
    """The searched parameters that an algorithm takes, each with its name less any 'PPO.'."""
    taken = {*spec.names_for(algorithm).values(), "wrappers"}
    return {
        name: name.removeprefix(spec.prefix_of(algorithm))
        for name in spec.searched
        if name in taken and algorithm in spec.params[name].when.get("algorithm", [algorithm])
    }


def searched_cell(value: Any) -> str:
    """Format a searched value. None and [] are settings here, and not missing values."""
    return "none" if (text := cell(value)) in ("-", "[]") else text


def short_labels(spec: Spec, configs: pd.DataFrame) -> list[str]:
    """A label for each of these rows of `configs`. No two configs get the same one.

    It has the first few searched values that vary among them, and each further one that it takes to
    tell the config from another. Where none does, as between members of a population, its id does.
    """
    parts = _parts(spec, configs)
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
    """Format values for a table, giving in full those that would look alike when rounded."""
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
    """The text as it looks on a page, where a run of spaces shows as one."""
    return " ".join(text.split())


def _parts(spec: Spec, configs: pd.DataFrame) -> Mapping[str, list[str]]:
    """By searched parameter, each config's 'name value'; empty if its algorithm lacks it."""
    algorithms = configs["algorithm"].tolist()
    parts = {"algorithm": algorithms} if spec.algorithms[1:] else {}
    titles = list(map(functools.cache(lambda each: _titles(spec, each)), algorithms))
    for name in (name for name in spec.searched if name not in parts):
        cells = zip(titles, distinct_cells(configs[name].tolist()), strict=True)
        parts[name] = [printable(f"{own[name]} {x}") if name in own else "" for own, x in cells]
    return parts
