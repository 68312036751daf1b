"""Builds the spec that trains one config of a sweep again, for `export` and the HTML report."""

from typing import Any

import pandas as pd

from packtune.analysis.results.loading import Results
from packtune.hyperparameters.parameter import (
    ENV_PREFIX,
    MODEL_PREFIX,
    RLLIB_PREFIX,
    SCHEDULE_PREFIX,
    SELF_PLAY_PREFIX,
    with_prefix,
)
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.sections import Search


class ConfigSpecs:
    """Gives each config's spec. A parameter that differs between its envs is left to the preset."""

    def __init__(self, results: Results) -> None:
        spec, self._settings = results.spec, results.frames.settings
        search = Search(objective=spec.search.objective, direction=spec.search.direction)
        self._base = spec.written() | {"exclude": [], "search": search.model_dump()}
        self._stop, self._count, self._class_of = spec.stop, len(spec.envs), spec.class_of
        facts = results.configs.set_index("config_id")[["algorithm", "engine", "extended_to"]]
        self._facts = dict(zip(facts.index, facts.to_numpy().tolist(), strict=True))

    def of(self, config_id: str) -> dict[str, Any]:
        algorithm, engine, extended_to = self._facts[config_id]
        kind = self._class_of(algorithm)
        usual = kind.defaults()
        first, *others = ({**usual, **each} for each in self._settings[config_id].values())
        agreed = {n: each for n, each in first.items() if all(o.get(n) == each for o in others)}
        preset = None if len(agreed) == len(first) else self._base["preset"]
        stop = self._stop if pd.isna(extended_to) else self._stop.extended_to(int(extended_to))
        if not kind.trainer_kind.declares_parameters:
            params = {name: Axis("value", [each]).written() for name, each in agreed.items()}
            return self._base | {"params": params, "stop": stop.model_dump()}
        if engine == "rllib":
            agreed.pop("cuda_graphs", None)  # Format 1 stores false, which a new spec may not give.
        keywords = {n: each for n, each in first.items() if n.startswith(MODEL_PREFIX)}
        schedules = {n: each for n, each in with_prefix(first, SCHEDULE_PREFIX).items() if each}
        scheduled = {"schedules": schedules} if schedules or "schedules" in self._base else {}
        played = with_prefix(first, SELF_PLAY_PREFIX)
        params = {name: agreed[name] for name in usual if name in agreed}
        # A bare mapping could be read as a searched value.
        mappings = {name: each for name, each in params.items() if isinstance(each, dict)}
        return (
            self._base
            | scheduled
            | ({"self_play": played} if played else {})
            | {
                "algorithm": algorithm,
                "engine": engine if self._count == 1 else self._base["engine"],
                "preset": preset,
                "wrappers": first.get("wrappers", self._base["wrappers"]),
                "params": params
                | {n: Axis("value", [each]).written() for n, each in (mappings | keywords).items()},
                "env_config": with_prefix(first, ENV_PREFIX),
                "rllib": with_prefix(first, RLLIB_PREFIX),
                "stop": stop.model_dump(),
            }
        )
