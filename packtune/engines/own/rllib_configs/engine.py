"""The `rllib_config` engine: the user's `AlgorithmConfig`, with a config's values laid over it."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from packtune.engines.base import IdleSetting
from packtune.engines.own.base import OwnEngine
from packtune.engines.rllib.effects import why_unread
from packtune.engines.trainer import Allocation, Trainer
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput, describe_error, suggestion
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.own_trainers import ESCAPED, OwnParams
from packtune.hyperparameters.parameter import Refusal
from packtune.process_state import importing
from packtune.ray_compat import CONFIG_ATTRIBUTES, given_batch_per_learner, given_module_spec
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.reading.document import Remark
from packtune.search_spaces.schema.metrics import METRICS_PREFIX
from packtune.search_spaces.schema.spec import Spec
from packtune.secret_values import resolved
from packtune.store.runs.checkpoints import UNTRUSTED, EngineState
from packtune.user_code import load_attribute, trying_user_code

# RLlib's settings that the planner reads, under the same names.
_PROCESSES = (
    "num_env_runners",
    "num_cpus_per_env_runner",
    "num_gpus_per_env_runner",
    "num_learners",
    "evaluation_num_env_runners",
)
_OTHER_NAMES = {"lambda": "lambda_"} | CONFIG_ATTRIBUTES
_NOT_RESERVED = ("custom_resources_per_env_runner", "num_aggregator_actors_per_learner")
_LISTED_POLICIES = 8
_SPEC_KEYS = {"env": "env", "num_cpus_for_main_process": "num_cpus"}


def base_config(source: Any) -> Any:
    """Get the user's `AlgorithmConfig`, which `source` is or returns. Raises BadInput."""
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    try:
        config = source() if callable(source) else source
    except Exception as error:
        raise BadInput(f"calling it raised {describe_error(error)}") from error
    if not isinstance(config, AlgorithmConfig):
        raise BadInput(f"expected an AlgorithmConfig; found a {type(config).__name__}")
    if not (config.enable_rl_module_and_learner and config.enable_env_runner_and_connector_v2):
        raise BadInput("it is on RLlib's old API stack, and packtune trains only the new one")
    return config


def overlaid(base: Any, values: Mapping[str, Any], env: str = "") -> Any:
    """Copy an `AlgorithmConfig` and apply `values`. A dotted name sets one entry of a mapping."""
    config = base.copy(copy_frozen=False)
    for name, value in values.items():
        setting, *keys = name.split(".")
        attribute = _OTHER_NAMES.get(setting, setting)
        setattr(config, attribute, _with_entry(getattr(config, attribute), keys, value))
    return config.environment(env) if env else config


def _with_entry(outer: Any, keys: Sequence[str], value: Any) -> Any:
    if not keys:
        return copy.deepcopy(value)
    entries = dict(vars(outer) if dataclasses.is_dataclass(outer) else outer or {})
    return entries | {keys[0]: _with_entry(entries.get(keys[0]), keys[1:], value)}


def _name_fault(base: Any, name: str) -> str | None:
    setting, *keys = name.split(".")
    if setting in _SPEC_KEYS:
        return f"packtune calls it {_SPEC_KEYS[setting]}"
    known = [each for each in (*vars(base), *_OTHER_NAMES) if not each.startswith("_")]
    if setting not in known:
        return f"{type(base).__name__} has no setting '{setting}'; {suggestion(setting, known)}"
    value = getattr(base, _OTHER_NAMES.get(setting, setting))
    if keys and not (value is None or isinstance(value, dict) or dataclasses.is_dataclass(value)):
        return f"{setting} has no entries"
    if setting == "train_batch_size" and given_batch_per_learner(base):
        return "the config sets train_batch_size_per_learner, which RLlib takes instead"
    if setting == "model" or (setting == "model_config" and _has_own_model_configs(base)):
        return "RLlib reads only a module spec's own model_config, or else the config's"
    if setting == "model_config" and keys and given_module_spec(base) is None:
        from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

        known = [*vars(DefaultModelConfig()), *base.model_config]
        if keys[0] not in known:
            return f"the default model has no such setting; {suggestion(keys[0], known)}"
    return None


def _has_own_model_configs(base: Any) -> bool:
    spec = given_module_spec(base)
    modules = getattr(spec, "rl_module_specs", None) or {"": spec}
    specs = modules.values() if isinstance(modules, dict) else [modules]
    return all(getattr(each, "model_config", None) for each in specs)


def _metric_faults(spec: Spec, base: Any) -> Iterator[Remark]:
    from packtune.engines.own.rllib_configs.callbacks import (
        callback_functions,
        has_callback_objects,
    )

    policies = sorted(map(str, base.policies)) if base.is_multi_agent else []
    if policies[1:] and spec.searched and not (spec.search.objective or spec.has_first_defaults):
        own = " or ".join(METRICS_PREFIX + name for name in policies[:_LISTED_POLICIES])
        message = (
            "the score sums the returns of all agents, which in a game says nothing of strength. "
            f"Name a policy's return, {own}, or for agents that cooperate, {spec.objective}"
        )
        yield ("search", "objective"), message
    if has_callback_objects(base) or any(callback_functions(base)):
        return
    for name in (each.name for each in spec.all_metrics if each.name not in policies):
        path = ("metrics",) if spec.metrics else ("search", "objective")
        hint = f"; {suggestion(name, policies)}" if policies else ""
        yield path, f"'{name}' is no policy of the config, and no callback logs it{hint}"


class RLlibConfigEngine(OwnEngine):
    name = "rllib_config"
    trial_imports = ("packtune.engines.own.rllib_configs.trainer",)

    def __init__(self, spec: Spec) -> None:
        assert spec.rllib_config
        self.identity = self._reference = spec.rllib_config
        self._folder = spec.folder
        self._object, self._env = spec.objects.get(self._reference), spec.envs[0]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the built config: a worker must call the function, which may register envs."""
        return {name: each for name, each in vars(self).items() if name != "_base"}

    def _source(self, folder: Any) -> Any:
        return load_attribute(self._reference, folder) if self._object is None else self._object

    @cached_property
    def _base(self) -> Any:
        with trying_user_code():
            return base_config(self._source(self._folder))

    def spec_faults(self, spec: Spec) -> Iterator[Remark]:
        stop = spec.stop
        if not (stop.steps or stop.iterations or stop.seconds):
            yield ("stop",), "needs a hard budget: steps, iterations or seconds"
        try:
            base = self._base
        except BadInput as error:
            yield ("rllib_config",), str(error)
            return
        if base.env is None and not spec.env:
            yield ("rllib_config",), "it names no env; set one there, or as 'env' in the spec"
        for name in [name for name in spec.params if name not in spec.params_class.declared]:
            if fault := _name_fault(base, name.removeprefix(ESCAPED)):
                yield ("params", name), fault
        yield from _metric_faults(spec, base)

    def idle_settings(self, spec: Spec, configs: Sequence[Config]) -> Iterator[IdleSetting]:
        given = [each.params.for_trainer for each in configs if isinstance(each.params, OwnParams)]
        config_at = cache(lambda index: overlaid(self._base, given[index]))
        for name, axis in spec.params.items():
            setting = name.removeprefix(ESCAPED)
            having = (config_at(index) for index, values in enumerate(given) if setting in values)
            found = (why_unread(config, setting) for config in having)
            if (idle := next(found, None)) and all(found):
                is_searched = len(axis.values) > 1
                yield IdleSetting(("params", name), idle.reason, is_searched, idle.is_never_read)

    def with_processes(self, params: OwnParams) -> OwnParams:
        config = overlaid(self._base, params.for_trainer)
        counts = {name: getattr(config, name) or 0 for name in _PROCESSES}
        if not all(isinstance(each, int | float) for each in counts.values()):
            return params
        if not params.gpu_memory and "num_gpus" not in params.given:
            counts["num_gpus"] = float(config.num_gpus_per_learner)
        if "num_cpus" not in params.given:
            counts["num_cpus_for_main_process"] = config.num_cpus_for_main_process or 1
        return params.replace(**counts)

    def refusals(self, params: AlgorithmParams) -> Iterator[Refusal]:
        assert isinstance(params, OwnParams)
        keys = (*params.own, "rllib_config")
        try:
            with trying_user_code():
                config = overlaid(self._base, params.for_trainer, self._env)
                # RLlib would hold a share against this machine's cards.
                config.learners(num_gpus_per_learner=0).validate()
        except Exception as error:
            yield Refusal(keys, f"RLlib refuses it: {describe_error(error)}")
            return
        for name in [name for name in _NOT_RESERVED if getattr(config, name)]:
            yield Refusal((name, "rllib_config"), f"packtune reserves nothing for {name}")

    def start(
        self,
        runs: Sequence[Run],
        allocation: Allocation,
        saved: Mapping[str, EngineState],
        watch: StallWatch,
    ) -> Trainer:
        with importing():
            from packtune.engines.own.rllib_configs.trainer import RLlibConfigTrainer

        (run,) = runs
        assert isinstance(run.params, OwnParams)
        if saved.get(run.key, {}).get(UNTRUSTED):
            raise BadInput("you did not write its checkpoint, which is code; --trust loads it")
        base = base_config(self._source(run.env.folder))
        config = overlaid(base, resolved(run.params.for_trainer), run.env.reference)
        return RLlibConfigTrainer(config, run, allocation, saved.get(run.key), watch)
