"""The spec that repeats one config of a sweep: its own, or that of its population."""

from typing import Any

import pandas as pd

from packtune.analysis.display import printable
from packtune.analysis.results.loading import Results
from packtune.hyperparameters.parameter import ENV_PREFIX, RLLIB_PREFIX, with_prefix
from packtune.hyperparameters.registry import OWN_TRAINERS, params_class
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.spec import Search


class ConfigSpecs:
    """A parameter that differs between a config's envs is left to the preset and the defaults."""

    def __init__(self, results: Results) -> None:
        spec, self._settings = results.spec, results.frames.settings
        search = Search(objective=spec.search.objective, direction=spec.search.direction)
        self._base = spec.written() | {"exclude": [], "search": search.model_dump()}
        self._stop, self._count = spec.stop, len(spec.envs)
        facts = results.configs.set_index("config_id")[["algorithm", "engine", "extended_to"]]
        self._facts = dict(zip(facts.index, facts.to_numpy().tolist(), strict=True))

    def of(self, config_id: str) -> dict[str, Any]:
        algorithm, engine, extended_to = self._facts[config_id]
        usual = params_class(algorithm).defaults()
        first, *others = ({**usual, **each} for each in self._settings[config_id].values())
        agreed = {n: each for n, each in first.items() if all(o.get(n) == each for o in others)}
        stop = self._stop if pd.isna(extended_to) else self._stop.extended_to(int(extended_to))
        if algorithm in OWN_TRAINERS:
            params = {name: Axis("value", [each]).written() for name, each in agreed.items()}
            return self._base | {"params": params, "stop": stop.model_dump()}
        return self._base | {
            "algorithm": algorithm,
            "engine": engine if self._count == 1 else self._base["engine"],
            "preset": None if len(agreed) == len(first) else self._base["preset"],
            "wrappers": first.get("wrappers", self._base["wrappers"]),
            "params": {name: agreed[name] for name in usual if name in agreed},
            "env_config": with_prefix(first, ENV_PREFIX),
            "rllib": with_prefix(first, RLLIB_PREFIX),
            "stop": stop.model_dump(),
        }


def schedule_comments(results: Results) -> list[str]:
    """For each row of a population's `configs`, its schedule as comments for the sweep's spec.

    No key of a spec states a schedule, so only the whole population repeats a member.
    """
    spec, runs, history = results.spec, results.searched_runs, results.history
    runs = runs[runs["env"] == spec.envs[0]]
    furthest = runs.sort_values("schedule", key=lambda each: each.map(len), kind="stable")
    schedules = dict(zip(furthest["config_id"], furthest["schedule"], strict=True))
    members = history["run_id"].map(dict(zip(runs["run_id"], runs["config_id"], strict=True)))
    steps = history.groupby([members, "iteration"])["steps"].mean().round().to_dict()
    where = f" on {printable(spec.envs[0])}" if spec.envs[1:] else ""
    comments = []
    for config_id, extended_to in results.configs[["config_id", "extended_to"]].to_numpy():
        lines = [f"The whole population. Its member {config_id} has this schedule{where}:"]
        for change in schedules.get(config_id, ()):
            values = ", ".join(f"{name} {each!r}" for name, each in change["values"].items())
            start = steps.get((config_id, change["iteration"]), 0)
            lines.append(f"  from step {start:,.0f}: {values}")
        if not pd.isna(extended_to):
            lines.append(f"packtune extend then trained it on to {extended_to:,.0f} steps.")
        if spec.has_first_defaults:
            lines.append("It ran under the defaults of packtune 0.1; a new sweep may differ.")
        comments.append("".join(f"# {line}\n" for line in lines))
    return comments
