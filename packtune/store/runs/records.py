"""The record that the sweep folder keeps of each run."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from packtune.resources.run_time import modelled_pace
from packtune.search_spaces.configs import Run, digest, run_key
from packtune.secret_values import Mask

Status = Literal["running", "finished", "paused", "pruned", "diverged", "failed", "skipped"]
# The fields that repeat the last row of the history, with their values before there is one.
_LATEST = {"score": None, "steps": 0, "episodes": 0, "seconds": 0.0, "fingerprint": None}


@dataclass
class RunRecord:
    """One run's status, results, resource use and per-iteration history.

    Each field up to `schedule` is a column of the `runs` frame (see docs/reference/folder.md).
    """

    PROGRESS: ClassVar = ("status", "steps", "iterations", "seconds", "score", "error")
    """The fields that a display of progress shows."""

    run_id: str
    config_id: str
    seed: int
    rerun: int
    engine: str
    env: str | None = None
    algorithm: str | None = None
    status: Status = "running"
    error: str | None = None
    score: float | None = None
    steps: int = 0
    iterations: int = 0
    episodes: int = 0
    seconds: float = 0.0
    trial_seconds: float = 0.0
    pruned_at: int | None = None
    extended_to: int | None = None
    fingerprint: str | None = None
    device: str | None = None
    simulated: bool = False
    node: str | None = None
    gpu_ids: list[int | str] = field(default_factory=list)
    trial_id: str | None = None
    process: str | None = None
    started: float | None = None
    ended: float | None = None
    stack_size: int = 0
    gpu_share: float = 0.0
    gpu_seconds: float = 0.0
    gpu_load: float | None = None
    peak_gpu_memory: int | None = None
    peak_host_memory: int | None = None
    compiled: str | None = None
    learner_dtype: str | None = None
    inference_dtype: str | None = None
    resumed: Literal["exactly", "inexactly"] | None = None
    notes: list[str] = field(default_factory=list)
    actors: list[dict[str, Any]] = field(default_factory=list)
    conditions: dict[str, Any] = field(default_factory=dict)
    """What decides a run's bits besides its config and seed: versions, hardware and stack size."""
    code: dict[str, list[str]] = field(default_factory=dict)
    schedule: list[dict[str, Any]] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    ended_under: int | None = None
    ended_early: bool = False
    pace: dict[str, float] = field(default_factory=dict)
    """The fields of its `Pace`. It is empty for a user's own trainer, and before format 5."""
    flags: list[str] = field(default_factory=list)
    """The metrics that were 0 or 1 in each of its episodes."""
    choices: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    history: dict[str, list[Any]] = field(default_factory=dict)

    @staticmethod
    def of(run: Run, **facts: Any) -> "RunRecord":
        """Start a record for `run`. `facts` sets further fields."""
        return RunRecord(**_identity(run), **facts)

    def as_stored(self) -> dict[str, Any]:
        """Its fields under the keys that files and the `runs` frame use."""
        return {stored_key(name): value for name, value in vars(self).items()}

    def assign_to(self, run: Run) -> None:
        """Take this run's ids, parameters and schedule, and keep all results."""
        vars(self).update(_identity(run))

    def has_schedule_of(self, run: Run) -> bool:
        return self.schedule == [change._asdict() for change in run.config.schedule]

    def masked(self, mask: Mask) -> "RunRecord":
        """This record as it is stored and shown, with no secret in it."""
        if not mask:
            return self
        typed = Mask(mask.typed)
        return replace(
            self,
            env=typed.data(self.env),
            params=typed.data(self.params),
            choices=typed.data(self.choices),
            error=self.error and mask.text(self.error),
            notes=list(map(mask.text, self.notes)),
        )

    def evaluation(self, settings_id: str) -> dict[str, Any] | None:
        """The final evaluation of its latest weights with these settings, if there is one."""
        return find_evaluation(self.evaluations, self.fingerprint, settings_id)

    @property
    def key(self) -> str:
        return run_key(self.run_id, self.rerun)

    @property
    def label(self) -> str:
        """A name such as `seed-1`, unique within its config, for TensorBoard's folders."""
        if self.run_id == digest([self.config_id, self.seed]):
            return f"seed-{self.seed}"
        name = re.sub(r"[^A-Za-z0-9-]+", "_", self.env or "")[-60:]
        return f"{name}-seed-{self.seed}-{self.run_id[:4]}"

    @property
    def has_result(self) -> bool:
        """Whether it counts in a ranking: it is no rerun, and it has trained or diverged."""
        return not self.rerun and (self.iterations > 0 or self.status == "diverged")

    @property
    def failed_in_env(self) -> bool:
        """Whether it failed because its env raised or hung, not for a lost process or memory."""
        return self.status == "failed" and (self.error or "").startswith("the env ")

    def add_notes(self, *notes: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def set_history(self, history: dict[str, list[Any]]) -> None:
        """Set the history, cut to `iterations`. If it is shorter, the counters go back with it."""
        self.iterations = min(self.iterations, len(history.get("steps", ())))
        self.history = {name: values[: self.iterations] for name, values in history.items()}
        if not self.iterations:
            self.history = {}
        for column, untrained in _LATEST.items():
            setattr(self, column, self.history[column][-1] if self.iterations else untrained)

    def extend(self, columns: dict[str, list[Any]]) -> None:
        """Add iterations to the history, whose columns stay equally long."""
        blank = [None] * len(columns["steps"])
        for column in [column for column in columns if column not in self.history]:
            self.history[column] = [None] * self.iterations
        for column, values in self.history.items():
            values.extend(columns.get(column, blank))
        self.iterations += len(blank)
        for column in _LATEST:
            setattr(self, column, columns[column][-1])


def stored_key(field_name: str) -> str:
    """Files and frames have a record's `conditions` under the key `replay`."""
    return "replay" if field_name == "conditions" else field_name


def as_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Undo `RunRecord.as_stored`, to get the arguments of a record."""
    return {"conditions" if key == "replay" else key: value for key, value in stored.items()}


def _identity(run: Run) -> dict[str, Any]:
    config = run.config
    has_pace = config.params.trainer_kind.knows_workload and not config.refusals
    return {
        "run_id": run.run_id,
        "config_id": config.config_id,
        "seed": run.seed,
        "rerun": run.rerun,
        "engine": config.engine.name,
        "env": run.env.reference,
        "algorithm": config.params.algorithm,
        "schedule": [change._asdict() for change in config.schedule],
        "pace": modelled_pace(config)._asdict() if has_pace else {},
        "choices": dict(config.choices),
        "params": config.params_at().as_dict(),
    }


def find_evaluation(
    evaluations: Iterable[dict[str, Any]], fingerprint: str | None, settings_id: str
) -> dict[str, Any] | None:
    wanted = fingerprint, settings_id
    return next((e for e in evaluations if (e["fingerprint"], e["settings"]) == wanted), None)
