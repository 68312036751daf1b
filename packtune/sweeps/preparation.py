"""Spec -> configs, with every fault of the input found before anything starts."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from packtune.errors import BadInput
from packtune.resources.footprint import buffer_bytes
from packtune.resources.nodes import Node, require_accelerator, with_accelerator
from packtune.resources.planner import Plan, Planner
from packtune.search_spaces.configs import Config, Run, Space
from packtune.search_spaces.document import Document, KeyPath, SpecSource
from packtune.search_spaces.env_facts import EnvFacts
from packtune.search_spaces.expansion import expand, grid_size, idle_parameters, size_fault
from packtune.search_spaces.parameters import ENV_PREFIX, RLLIB_PREFIX, section
from packtune.search_spaces.reading import SpecReader
from packtune.search_spaces.rules import Refusal
from packtune.search_spaces.spec import Spec
from packtune.search_spaces.values import format_size, parse_size
from packtune.sweeps.embedded_ray import no_implicit_start
from packtune.sweeps.envs.source import EnvDoesNotBuild, EnvSource
from packtune.sweeps.trackers import TRACKERS
from packtune.sweeps.user_code import load_attribute

_STAND_IN = EnvFacts(observation_size=1, actions="discrete", action_size=2)


@dataclass(frozen=True)
class Prepared:
    """`provisional` means that `facts` are a stand-in: the env needs the spec's `setup` first."""

    spec: Spec
    document: Document
    env: EnvSource
    facts: EnvFacts
    configs: list[Config]
    warnings: list[str]
    provisional: bool = False

    @property
    def runs(self) -> list[Run]:
        return [Run(config, seed) for config in self.configs for seed in self.spec.seeds]

    @property
    def most_files(self) -> int:
        """For each run a policy and maybe a video; a checkpoint for it, each rerun and `verify`."""
        spec = self.spec
        configs = max(len(self.configs), (spec.search.samples or 1) * grid_size(spec))
        runs = configs * len(spec.seeds) + spec.checks.finalists * spec.checks.confirm_seeds
        videos = any(config.params.get("evaluation_video") for config in self.configs)
        return runs * (3 + spec.checks.reruns + videos)

    @cached_property
    def allowance(self) -> int:
        """The bytes that each of those files may take."""
        return parse_size(self.spec.recovery.checkpoint_disk) // self.most_files

    def plan(self, nodes: Sequence[Node]) -> tuple[Planner, Plan]:
        """Refuses a sweep of which these nodes can train nothing.

        Under Optuna, `configs` are random stand-ins, and the plan is that of one batch of them.
        """
        require_accelerator(nodes, self.spec.packing.accelerator)
        nodes = with_accelerator(nodes, self.spec.packing.accelerator)
        planner, runs, search = (
            Planner(nodes, self.facts, self.spec.packing),
            self.runs,
            self.spec.search,
        )
        plan = planner.plan(runs)
        if search.method == "optuna" and plan.trials:
            possible = {run.key for trial in plan.trials for run in trial.runs}
            size = search.batch * grid_size(self.spec) * len(self.spec.seeds)
            plan = planner.plan([run for run in runs if run.key in possible][:size])
        if not plan.trials:
            refusals = dict.fromkeys(refusal for _, refusal in plan.skipped)
            raise BadInput(*(_located(self.document, refusal) for refusal in refusals))
        return planner, plan


def prepare(source: SpecSource, overrides: Iterable[str] = ()) -> Prepared:
    reader = SpecReader(source, overrides)
    return prepare_spec(reader.spec, reader.document, reader.faulty)


def prepare_spec(
    spec: Spec, document: Document, faulty: Set[str] = frozenset(), is_set_up: bool = False
) -> Prepared:
    env = EnvSource.find(spec.env, spec.folder)
    if too_large := size_fault(spec):
        document.complain(("params",) if spec.searched else ("seeds",), too_large)
        document.raise_problems()
    # What a user's module prints when it is imported is not the command's data.
    with contextlib.redirect_stdout(sys.stderr), no_implicit_start():
        facts = _examine_env(spec, env, document, is_set_up) if spec.env else None
        if facts and spec.user_models:
            from packtune.sweeps.engines.encoders import model_fault

            for reference in spec.user_models:
                if fault := model_fault(reference, facts, spec.folder):
                    document.complain(("params", "model"), fault)
        try:
            if spec.setup:
                load_attribute(spec.setup, spec.folder)
        except BadInput as error:
            document.complain(("setup",), str(error))
    for logger in spec.loggers:
        if logger in TRACKERS and not importlib.util.find_spec(logger):
            document.complain(
                ("loggers",), f"{logger} is not installed: install packtune[{logger}]"
            )
    configs = expand(Space(spec, facts)) if "algorithm" not in faulty else []
    if not configs and not document.problems:
        document.complain(("exclude",), "excludes every config")
    if any(section(config.params, RLLIB_PREFIX) for config in configs):
        configs = _with_rllibs_refusals(spec, configs, document)
    # A refusal that involves a faulty entry is an echo: that entry has fallen to its default.
    sound = [[r for r in config.refusals if not faulty & set(r.keys)] for config in configs]
    if all(sound):
        for refusal in dict.fromkeys(refusal for each in sound for refusal in each):
            document.problems.append(_located(document, refusal))
    document.raise_problems()
    warnings = [
        document.locate(("params", name), f"has no effect: it applies only where {condition}")
        for name, condition in idle_parameters(spec, configs).items()
    ]
    if spec.search.halving and any(config.engine == "rllib" for config in configs):
        caveat = "RLlib resumes inexactly after each rung, so such runs cannot be checked by reruns"
        warnings.append(document.locate(("search", "halving"), caveat))
    flattened = any(config.params.get("model", "mlp") == "mlp" for config in configs)
    if facts and facts.uint8 and len(facts.shape) > 2 and flattened and "model" not in spec.params:
        caveat = f"its images of shape {facts.shape} are flattened into an MLP; see docs/pixels.md"
        warnings.append(document.locate(("env",), caveat))
    prepared = Prepared(spec, document, env, facts or _STAND_IN, configs, warnings, facts is None)
    buffer = max(buffer_bytes(config.params, prepared.facts) for config in configs)
    if buffer > prepared.allowance:
        caveat = (
            f"leaves {format_size(prepared.allowance)} for a checkpoint, and PPG's buffer takes up "
            f"to {format_size(buffer)}: an interrupted run may lose its progress"
        )
        warnings.append(document.locate(("recovery", "checkpoint_disk"), caveat))
    return prepared


def _examine_env(
    spec: Spec, env: EnvSource, document: Document, is_set_up: bool
) -> EnvFacts | None:
    """With the first value of each setting that is searched."""
    first = {name: axis.values[0] for name, axis in spec.params.items()}
    try:
        settings = spec.env_config | section(first, ENV_PREFIX)
        return env.facts(settings, ask_lives="terminal_on_life_loss" in spec.params)
    except BadInput as error:
        if is_set_up or not spec.setup or not isinstance(error, EnvDoesNotBuild):
            document.complain(("env",), str(error))
        return None


def _with_rllibs_refusals(spec: Spec, configs: list[Config], document: Document) -> list[Config]:
    """Only RLlib knows its settings, so a spec that passes some pays for importing it."""
    from packtune.sweeps.engines.rllib.settings import refused_by_rllib, setting_fault

    before = len(document.problems)
    written: list[tuple[KeyPath, str, object]] = [
        (("rllib", name), name, value) for name, value in spec.rllib.items()
    ]
    for name, axis in section(spec.params, RLLIB_PREFIX).items():
        written += [(("params", RLLIB_PREFIX + name), name, value) for value in axis.values]
    for path, name, value in written:
        if fault := setting_fault(spec.algorithm, name, value):
            document.complain(path, fault)
    return configs if len(document.problems) > before else refused_by_rllib(configs)


def _located(document: Document, refusal: Refusal) -> str:
    """The refusal, at the first of its keys that the spec spells out."""
    params = document.data.get("params")
    for key in refusal.keys:
        if isinstance(params, dict) and key in params:
            return document.locate(("params", key), refusal.reason)
        if key.split(".")[0] in document.data:
            return document.locate(tuple(key.split(".", 1)), refusal.reason)
    return document.locate(("params", refusal.keys[0]), refusal.reason)
