"""The record that the sweep folder keeps of each run."""

from dataclasses import dataclass, field
from typing import Any, Literal

from packtune.search_spaces.configs import Run, run_key

Status = Literal["running", "finished", "pruned", "diverged", "failed", "skipped"]
# The fields that repeat the last row of the history, with their values before there is one.
_LATEST = {"score": None, "steps": 0, "episodes": 0, "seconds": 0.0, "fingerprint": None}


@dataclass
class RunRecord:
    """One run's status, results, resource use and per-iteration history.

    Each field up to `params` is a column of the `runs` frame; docs/folder.md explains them.
    """

    run_id: str
    config_id: str
    seed: int
    rerun: int
    engine: str
    status: Status = "running"
    error: str | None = None
    score: float | None = None
    steps: int = 0
    iterations: int = 0
    episodes: int = 0
    seconds: float = 0.0
    trial_seconds: float = 0.0
    pruned_at: int | None = None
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
    replay: dict[str, Any] = field(default_factory=dict)
    code: dict[str, list[str]] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    history: dict[str, list[Any]] = field(default_factory=dict)

    @staticmethod
    def of(run: Run, **facts: Any) -> "RunRecord":
        """Start a record for `run`. `facts` sets further fields."""
        config = run.config
        return RunRecord(
            run.run_id,
            config.config_id,
            run.seed,
            run.rerun,
            config.engine.name,
            params=config.params.as_dict(),
            **facts,
        )

    @property
    def key(self) -> str:
        return run_key(self.run_id, self.rerun)

    @property
    def has_result(self) -> bool:
        """Whether it is an original that has trained, or has diverged at once."""
        return not self.rerun and (self.iterations > 0 or self.status == "diverged")

    @property
    def failed_in_env(self) -> bool:
        """Whether its env raised or hung, and not its process or its memory that gave out."""
        return self.status == "failed" and (self.error or "").startswith("the env ")

    def add_notes(self, *notes: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def set_history(self, history: dict[str, list[Any]]) -> None:
        """Take a history, up to this record's last iteration. A shorter one sets the run back."""
        self.iterations = min(self.iterations, len(history.get("steps", ())))
        self.history = {name: values[: self.iterations] for name, values in history.items()}
        if not self.iterations:
            self.history = {}
        for column, untrained in _LATEST.items():
            setattr(self, column, self.history[column][-1] if self.iterations else untrained)

    def append(self, row: dict[str, Any]) -> None:
        """Add an iteration to the history."""
        self.extend({column: [value] for column, value in row.items()})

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
