"""The list of what went wrong in a sweep, and in which of its configs."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from packtune.analysis.display import plural, printable
from packtune.analysis.report.labels import short_labels
from packtune.analysis.results.loading import Results

_MOST_FILES, _MOST_CONFIGS = 5, 3


def incidents(results: Results, in_full: bool = False) -> list[str]:
    """Lines on stray files and the latest repairs, then on errors and notes, commonest first.

    Each names the configs that it concerns, best first. Only `in_full` are all files and all
    configs listed.
    """
    names = _ConfigNames(results, None if in_full else _MOST_CONFIGS)
    files = [
        f"{name} is not counted: {why}" for name, why in results.contents.inventory.strays.items()
    ]
    files += [line for each in results.manifest.launches[::-1] for line in each.get("repairs", ())]
    owners = dict(zip(results.runs["run_id"], results.runs["config_id"], strict=True))
    lines = [
        names.after(line, [owners[word] for word in re.findall(r"\w+", line) if word in owners])
        for line in files[: None if in_full else _MOST_FILES]
    ]
    if more := len(files) - len(lines):
        lines.append(f"... and {more:,} more such files; --format json lists them all")
    for text, ids in sorted(_configs_by_event(results).items(), key=lambda each: -len(each[1])):
        lines.append(names.after(f"{plural(len(ids), 'run')}: {text}", ids))
    return list(map(printable, lines))


def _configs_by_event(results: Results) -> dict[str, list[str]]:
    """For each error and note, the config of each run that has it."""
    found = defaultdict(list)
    columns = ["config_id", "status", "error", "notes", "resumed"]
    for config_id, status, error, notes, resumed in results.runs[columns].to_numpy():
        events = [f"{status}: {error}"] if isinstance(error, str) else []
        for text in (*events, *notes, *(["resumed inexactly"] if resumed == "inexactly" else [])):
            found[text].append(config_id)
    return found


class _ConfigNames:
    """Names at most `most` configs in a line, by their ids and labels."""

    def __init__(self, results: Results, most: int | None) -> None:
        self._results, self._most = results, most

    @cached_property
    def _ranked(self) -> dict[str, tuple[int, str]]:
        configs = self._results.configs
        labels = short_labels(self._results, configs)
        return {
            config_id: (rank, f"{config_id} ({label})")
            for rank, (config_id, label) in enumerate(
                zip(configs["config_id"], labels, strict=True)
            )
        }

    def after(self, line: str, ids: Iterable[str]) -> str:
        # A config of which only a rerun or a held-out run is left has no rank.
        found = sorted(self._ranked.get(each, (len(self._ranked), each)) for each in set(ids))
        if not found:
            return line
        named = [name for _, name in found[: self._most]]
        more = f" and {len(found) - len(named):,} more" if len(found) > len(named) else ""
        return f"{line}; in config{'s' if found[1:] else ''} {', '.join(named)}{more}"
