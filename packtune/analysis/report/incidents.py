"""The list of what went wrong in a sweep, and in which of its configs."""

import re
from collections import defaultdict

from packtune.analysis.display import first_few, plural, printable
from packtune.analysis.report.labels import short_labels
from packtune.analysis.results.loading import Results

_MOST_FILES, _MOST_CONFIGS = 5, 3


def incidents(results: Results, in_full: bool = False) -> list[str]:
    """Lines on stray files and the latest repairs, then on errors and notes, commonest first.

    Each names the configs that it concerns, best first. Only `in_full` lists every file and config.
    """
    runs, strays = results.runs, results.inventory.strays
    files = [f"{name} is not counted: {why}" for name, why in strays.items()]
    files += [line for each in results.manifest.launches[::-1] for line in each.get("repairs", ())]
    owners = dict(zip(runs["run_id"], runs["config_id"], strict=True))
    found = [
        (line, [owners[word] for word in re.findall(r"\w+", line) if word in owners])
        for line in files[: None if in_full else _MOST_FILES]
    ]
    if more := len(files) - len(found):
        found.append((f"... and {more:,} more such files; --format json lists them all", []))
    events = sorted(_configs_by_event(results).items(), key=lambda each: -len(each[1]))
    found += [(f"{plural(len(ids), 'run')}: {text}", ids) for text, ids in events]
    names = _ranked_names(results) if found else {}
    return [printable(line + _in_configs(ids, names, in_full)) for line, ids in found]


def _configs_by_event(results: Results) -> dict[str, list[str]]:
    """For each error and note, the config of each run that has it."""
    found = defaultdict(list)
    columns = ["config_id", "status", "error", "notes", "resumed"]
    for config_id, status, error, notes, resumed in results.runs[columns].to_numpy():
        events = [f"{status}: {error}"] if isinstance(error, str) else []
        for text in (*events, *notes, *(["resumed inexactly"] if resumed == "inexactly" else [])):
            found[text].append(config_id)
    return found


def _ranked_names(results: Results) -> dict[str, tuple[int, str]]:
    """By config id, its rank and the words that name it."""
    ids, labels = results.configs["config_id"], short_labels(results.spec, results.configs)
    return {each: (rank, f"{each} ({labels[rank]})") for rank, each in enumerate(ids)}


def _in_configs(ids: list[str], names: dict[str, tuple[int, str]], in_full: bool) -> str:
    # A config of which only a rerun or a held-out run is left has no rank.
    named = [name for _, name in sorted(names.get(each, (len(names), each)) for each in set(ids))]
    listed = first_few(named, len(named) if in_full else _MOST_CONFIGS)
    return f"; in config{'s' if named[1:] else ''} {listed}" if named else ""
