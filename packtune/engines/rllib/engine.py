"""The RLlib engine's checks and estimates. RLlib is imported only to validate or to train."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym

from packtune.engines.base import Engine, IdleSetting, LoadedPolicy, Unsupported
from packtune.engines.rllib.effects import ALL, flattened, why_idle
from packtune.engines.rllib.translation import added_by_packtune, untranslated
from packtune.engines.trainer import Allocation, PolicyWeights, Trainer
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.off_policy import ReplayParams
from packtune.hyperparameters.parameter import RLLIB_PREFIX, SCHEDULE_PREFIX, Refusal, with_prefix
from packtune.hyperparameters.values import MIB
from packtune.process_state import importing
from packtune.ray_compat import spaces_without_pickles
from packtune.search_spaces.configs import Config, Footprint, Rates, Run
from packtune.search_spaces.reading.document import KeyPath, Remark
from packtune.search_spaces.schema.spec import Spec
from packtune.store.runs.checkpoints import EngineState

_PROCESS_BYTES = 448 * MIB
_REPLAYING_SECONDS, _SECONDS_A_REPLAYED_ROW = 12e-3, 150e-6
_MODEL_CONFIG = RLLIB_PREFIX + "model_config"
_ENCODER_SETTINGS = ("fcnet_", "use_lstm", "lstm_", "max_seq_len")


def _written_settings(spec: Spec) -> list[tuple[KeyPath, str, Any]]:
    """List the key path, name and value of each RLlib setting, once for each searched option."""
    written: list[tuple[KeyPath, str, Any]] = [
        (("rllib", name), name, value) for name, value in spec.rllib.items()
    ]
    for name, axis in with_prefix(spec.params, RLLIB_PREFIX).items():
        written += [(("params", RLLIB_PREFIX + name), name, value) for value in axis.values]
    return written


def _options(spec: Spec) -> dict[Remark, list[Any]]:
    """Collect each RLlib setting's searched values, by its key path and its flattened name.

    `...` stands where one option of a nested setting lacks a key that another has.
    """
    written = defaultdict(list)
    for path, outer, value in _written_settings(spec):
        written[path, outer].append(dict(flattened({outer: value})))
    return {
        ((*path, *name.removeprefix(outer).split(".", 1)[1:]), name): [
            each.get(name, ...) for each in options
        ]
        for (path, outer), options in written.items()
        for option in options
        for name in option
    }


def _read_as_unset(spec: Spec) -> Iterator[Remark]:
    """Yield a message for each setting that may be -1, which RLlib takes for 'not set'."""
    for (path, name), values in _options(spec).items():
        form = spec.params[str(path[1])].form if path[0] == "params" else "value"
        has_it = values[0] <= -1 <= values[1] if form == "int" else -1 in values
        if has_it and form != "uniform" and "." not in name:
            yield path, "-1 has no effect, since RLlib reads it as 'not set'; write -1.0001"


class RLlibEngine(Engine):
    name = "rllib"
    resumes_exactly = False
    trial_imports = ("packtune.engines.rllib.trainer",)

    def trains(self, algorithm: str) -> bool:
        return algorithm in ALL

    def unsupported(self, params: AlgorithmParams, env: EnvFacts | None) -> Iterator[Unsupported]:
        if env and env.agents:
            yield Unsupported("env", "an env of several agents")
            return
        if env and env.simulation:
            yield Unsupported("env", "a simulator (a vector env that gives tensors)")
        elif env and env.resets_at_once:
            yield Unsupported("env", "a vector env whose autoreset mode is not next-step")
        for name, value in untranslated(params).items():
            if name not in added_by_packtune(type(params)):
                yield Unsupported(name, f"{name}={value}")
        for name in params.as_dict():
            if name.startswith(SCHEDULE_PREFIX):
                yield Unsupported(name, name)

    def spec_faults(self, spec: Spec) -> Iterator[Remark]:
        if (written := _written_settings(spec)) and self.trains(spec.algorithm):
            from packtune.engines.rllib.settings import setting_fault

            for path, name, value in written:
                if fault := setting_fault(spec.algorithm, name, value):
                    yield path, fault
        if not spec.has_first_defaults:
            yield from _read_as_unset(spec)
        named = (each for _, outer, value in written for each in flattened({outer: value}))
        if spec.evaluation and ("model_config.use_lstm", True) in named:
            yield ("final_evaluation",), "cannot play RLlib's use_lstm; set use_lstm under params"

    def spec_warnings(self, spec: Spec, configs: Sequence[Config]) -> Iterator[Remark]:
        return _read_as_unset(spec)

    def idle_settings(self, spec: Spec, configs: Sequence[Config]) -> Iterator[IdleSetting]:
        for (path, name), (first, *others) in _options(spec).items():
            if idle := why_idle(spec.algorithm, name, configs):
                is_searched = any(each != first for each in others)
                yield IdleSetting(path, idle.reason, is_searched, idle.is_never_read)
        graphs, engines = spec.params.get("cuda_graphs"), {each.engine.name for each in configs}
        if graphs and False in graphs.values and engines == {self.name}:
            reason = "has no effect on the rllib engine, which records no graphs"
            yield IdleSetting(("params", "cuda_graphs"), reason, is_never_read=True)

    def refusals(self, params: AlgorithmParams) -> Iterator[Refusal]:
        """Have RLlib validate a config. Importing it is slow, so only one with `rllib` settings."""
        if not params.rllib:
            return
        model_settings = params.rllib.get("model_config")
        if params.model != "mlp" and isinstance(model_settings, dict):
            for key in filter(lambda key: key.startswith(_ENCODER_SETTINGS), model_settings):
                yield Refusal(
                    (_MODEL_CONFIG, "model"),
                    f"{key} shapes RLlib's encoder, which {params.model} replaces",
                )
        from packtune.engines.rllib.settings import validation_refusal

        if refusal := validation_refusal(params):
            yield refusal

    def footprint(self, params: AlgorithmParams, env: EnvFacts) -> Footprint:
        tensors = params.tensor_bytes(env)
        if isinstance(params, ReplayParams):
            tensors += params.replay_capacity * 4 * (env.observation_size + env.action_size + 64)
        if env.image and params.model != "mlp":
            # RLlib finds the values of a whole batch in one pass.
            tensors += 4 * params.train_batch_size * params.net_size(env).activations
        return Footprint(_PROCESS_BYTES, tensors)

    def acts_on_gpu(self, params: AlgorithmParams, learner_has_gpu: bool) -> bool:
        return params.num_gpus_per_env_runner > 0

    def rates(self, params: AlgorithmParams, env: EnvFacts) -> Rates:
        if not isinstance(params, ReplayParams):
            return Rates()
        drawing = _REPLAYING_SECONDS + params.train_batch_size * _SECONDS_A_REPLAYED_ROW
        return Rates(update=Rates().update + drawing)

    def start(
        self,
        runs: Sequence[Run],
        allocation: Allocation,
        saved: Mapping[str, EngineState],
        watch: StallWatch,
    ) -> Trainer:
        with importing():
            from packtune.engines.rllib.trainer import RLlibTrainer

        with spaces_without_pickles():
            return RLlibTrainer(runs[0], allocation, saved.get(runs[0].key), watch)

    def load_policy(
        self,
        params: AlgorithmParams,
        weights: PolicyWeights,
        observations: gym.Space[Any],
        actions: gym.Space[Any],
    ) -> LoadedPolicy:
        from packtune.engines.rllib.policy import GreedyModule

        return GreedyModule(params, weights, observations, actions)
