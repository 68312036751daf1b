"""Reads the parts of a spec that differ when it has a `script`, `trainer` or `rllib_config`."""

from collections.abc import Iterator
from typing import Any

from packtune.hyperparameters.own_trainers import ESCAPED
from packtune.hyperparameters.registry import own_trainer_keys, trainer_kind_in
from packtune.search_spaces.reading.axis_reader import AxisReader
from packtune.search_spaces.reading.document import Document, KeyPath, Remark
from packtune.search_spaces.reading.params_reader import ParamsReader
from packtune.search_spaces.schema.metrics import Metric
from packtune.search_spaces.schema.spec import Spec

COLUMNS = frozenset(
    """
    run_id config_id seed rerun engine env algorithm status error score steps iterations episodes
    seconds trial_seconds pruned_at extended_to fingerprint device simulated node gpu_ids trial_id
    process started ended stack_size gpu_share gpu_seconds gpu_load peak_gpu_memory
    peak_host_memory compiled learner_dtype inference_dtype resumed notes actors replay code
    schedule held_out paused_at compared_score compared_steps auc steps_to_target
    seconds_to_target lowest_score worst_seen steps_per_second ci_low ci_high seeds broken reached
    objective objective_low objective_high search_rank tied_with_best too_broken skipped sweep
    location wrappers rank config utility ended_early
    """.split()  # noqa: SIM905
)
"""The column names of the results. A user's parameter with such a name gets a prefix.

Ids hash the prefixed names, so a name stays here even when its column is gone, as `utility` is.
Nor can a later column be added: a parameter named `cost` takes that column's place."""
_COLUMN_PREFIXES = ("metrics.", "evaluation.", "confirmed_", "envs.")
_IDLE_KEYS = {
    "algorithm": "a parameter of that name goes under params",
    "preset": "",
    "engine": "",
    "env_config": "its settings go under params",
    "wrappers": "",
    "schedules": "",
    "self_play": "",
    "rllib": "its settings go under params",
    "start_from": "",
    "final_evaluation": "evaluate in your own code, and report that as a metric",
}


class OwnParamsReader(ParamsReader):
    """Reads `params` and `exclude` for a user's own trainer, which takes any name and value."""

    def _narrowed_spec(self, entry: Any, spec: Spec) -> Spec:
        return spec

    def _as_entry(self, name: str, written: Any) -> Any:
        return written

    def _axis_reader(self, path: KeyPath, name: str, spec: Spec) -> AxisReader:
        return AxisReader(self.document, name, spec.params_class.declared.get(name))

    def _name_in_condition(self, path: KeyPath, written: str, spec: Spec) -> str:
        return column_for(written)


def column_for(parameter: str) -> str:
    is_taken = parameter in COLUMNS or parameter.startswith(_COLUMN_PREFIXES)
    return ESCAPED + parameter if is_taken else parameter


def name_by_columns(document: Document) -> None:
    """Prefix each parameter whose name is a results column, so that `steps` is `params.steps`."""
    if isinstance(params := document.data.get("params"), dict):
        document.data["params"] = {column_for(name): entry for name, entry in params.items()}
        for path in [path for path in document.origins if path[:1] == ("params",) and path[1:]]:
            document.origins["params", column_for(str(path[1])), *path[2:]] = document.origins[path]


def without_idle_keys(data: dict[str, Any], document: Document) -> dict[str, Any]:
    """Report and drop a second trainer, and the keys that only built-in algorithms read."""
    kind, *others = own_trainer_keys(data)
    for key in others:
        document.add_problem((key,), f"give {kind} or {key}, not both")
    for key, advice in _IDLE_KEYS.items():
        if data.get(key) and (key, data[key]) != ("engine", "auto"):
            reason = f"is for packtune's own algorithms, and {kind} would ignore it"
            document.add_problem((key,), f"{reason}; {advice}" if advice else reason)
    kept = {key: value for key, value in data.items() if key not in (*_IDLE_KEYS, *others)}
    stop = kept.get("stop", {})
    if isinstance(stop, dict) and (window := trainer_kind_in(data).window):
        kept["stop"] = {"window": window} | stop
    return kept


def own_trainer_faults(spec: Spec) -> Iterator[Remark]:
    if ESCAPED + "seed" in spec.params:
        yield ("params", ESCAPED + "seed"), "list the seeds under 'seeds', outside params"
    if spec.ranks_by_evaluation:
        advice = "report it from your own code, and rank by metrics.NAME"
        yield ("search", "objective"), f"packtune cannot evaluate your trainer's policy; {advice}"
    if any(each != Metric(each.name) for each in spec.metrics):
        yield ("metrics",), "your trainer reports each value whole, so list only the names"
