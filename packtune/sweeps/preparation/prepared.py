"""A sweep whose input has been checked and expanded, and which can be planned and run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from packtune.errors import BadInput
from packtune.hyperparameters.values import parse_size
from packtune.resources.device_split import DeviceSplitter
from packtune.resources.machines.nodes import Node, require_accelerator, with_accelerator
from packtune.resources.planner import Plan, Planner
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.expansion import grid_size
from packtune.search_spaces.reading.document import Document
from packtune.search_spaces.schema.spec import Spec
from packtune.search_spaces.space import Space
from packtune.store.runs.policies import StoredPolicy

# How many samples a search is taken to draw if only its seconds bound it.
_OPEN_ENDED_SAMPLES = 50


@dataclass(frozen=True)
class PreparedSweep:
    """A checked spec with its configs, as `prepare` returns it.

    Under an adaptive search, `configs` are random stand-ins, of which `runs_at_once` runs are
    planned. `routing` is the version of the rule that chose their engines. `needs_setup` means that
    the env could not be examined before the spec's `setup` has run; prepare it again then.
    """

    spec: Spec
    document: Document
    space: Space
    configs: list[Config]
    routing: int
    runs_at_once: int | None = None
    needs_setup: bool = False
    start: StoredPolicy | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def runs(self) -> list[Run]:
        return [run for config in self.configs for run in config.runs(self.spec.common_seeds)]

    @property
    def _config_count(self) -> int:
        """The expected number of configs in the whole search, also where few are known yet."""
        search = self.spec.search
        samples = _OPEN_ENDED_SAMPLES if search.is_open_ended else search.first_samples
        return max(len(self.configs), samples * grid_size(self.spec))

    @cached_property
    def allowance(self) -> int:
        """The bytes of `checkpoint_disk` that one checkpoint, policy or video is sure to get.

        A run has a policy, maybe a video, and a checkpoint for itself, each rerun and `verify`.
        """
        spec = self.spec
        runs = self._config_count * spec.runs_of_a_config
        runs += spec.checks.finalists * spec.checks.confirm_seeds * len(spec.envs)
        videos = any(config.params.evaluation_video for config in self.configs)
        files = runs * (3 + spec.checks.reruns + (1 if videos else 0))
        return parse_size(spec.recovery.checkpoint_disk) // files

    def splitter(self, planner: Planner, runs: Sequence[Run]) -> DeviceSplitter:
        """Build the chooser that decides which of these `num_gpus: auto` runs train on CPUs."""
        total = self._config_count * self.spec.runs_of_a_config
        batches = max(total / self.runs_at_once, 1) if self.runs_at_once else 1
        return DeviceSplitter(planner, self.spec, runs, batches)

    def plan(self, nodes: Sequence[Node]) -> tuple[Planner, Plan]:
        """Plan the trials on these nodes. Raises BadInput if the nodes can train none."""
        packing, runs = self.spec.planned_packing, self.runs
        require_accelerator(nodes, packing.accelerator)
        planner = Planner(with_accelerator(nodes, packing.accelerator), packing)

        def placed(runs: Sequence[Run]) -> Plan:
            return planner.plan(list(map(self.splitter(planner, runs).placed, runs)))

        plan = placed(runs)
        if self.runs_at_once and plan.trials:
            possible = {run.key for trial in plan.trials for run in trial.runs}
            plan = placed([run for run in runs if run.key in possible][: self.runs_at_once])
        if not plan.trials:
            refusals = dict.fromkeys(refusal for _, refusal in plan.skipped)
            raise BadInput(*map(self.document.locate_refusal, refusals))
        return planner, plan
