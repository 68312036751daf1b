"""What the fused engine supports and costs. torch is imported only once it trains or acts."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from packtune.engines.base import Engine, LoadedPolicy, Unsupported
from packtune.engines.fused.rates import fused_rates
from packtune.engines.trainer import Allocation, PolicyWeights, Trainer
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.algorithms.sac import SACParams
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.hyperparameters.parameter import RLLIB_PREFIX, Refusal
from packtune.hyperparameters.subclassing import own_losses
from packtune.hyperparameters.values import MIB
from packtune.process_state import importing
from packtune.search_spaces.configs import Config, Footprint, Overhead, Rates, Run
from packtune.search_spaces.own_algorithms import is_reference
from packtune.store.runs.checkpoints import EngineState

if TYPE_CHECKING:
    from packtune.engines.fused.algorithms.base import FusedAlgorithm

_PROCESS_BYTES, _JAX_BYTES = 384 * MIB, 512 * MIB
# One process samples and learns, a batch at a time.
UNSUPPORTED_PARAMETERS = (
    "num_env_runners",
    "rollout_fragment_length",
    "num_learners",
    "evaluation_num_env_runners",
)


class FusedEngine(Engine):
    """packtune's own engine, which trains the runs of a trial as one `Stack`.

    `algorithms` names each `FusedAlgorithm` as 'module:Class'. It is pickled with the engine, so a
    worker needs no registry of its own.
    """

    name = "fused"
    resumes_exactly = has_env_processes = True
    overhead = Overhead(step=150e-6, sample=0, update=0)
    trial_imports = ("packtune.engines.fused.stack",)

    def __init__(self, algorithms: Mapping[str, str]) -> None:
        self._algorithms = algorithms

    def trains(self, algorithm: str) -> bool:
        return algorithm in self._algorithms or is_reference(algorithm)

    def unsupported(self, params: AlgorithmParams, env: EnvFacts | None) -> Iterator[Unsupported]:
        if env and env.is_torch and env.actions == "other" and not env.agents:
            yield Unsupported("env", "a TorchEnv whose actions are not Discrete or floats in a Box")
        if env and isinstance(params, SACParams) and not env.has_bounded_box:
            what = "a simulator with" if env.simulation else "SAC on"
            yield Unsupported("env", f"{what} actions other than a bounded Box")
        for name in UNSUPPORTED_PARAMETERS:
            if value := getattr(params, name):
                yield Unsupported(name, f"{name}={value}")
        for name in params.rllib:
            yield Unsupported(RLLIB_PREFIX + name, RLLIB_PREFIX + name)

    def own_code_faults(self, configs: Sequence[Config]) -> Iterator[Refusal]:
        if not own_losses(type(configs[0].params)):
            return
        from packtune.engines.fused.algorithms.own_losses.trying import loss_fault

        for config in configs:
            for params, facts in config.params.policies(config.env.facts):
                alone = replace(config, params=params, env=replace(config.env, facts=facts))
                if fault := loss_fault(self._implementation(params), alone):
                    yield Refusal(("algorithm",), fault)

    def opponent_faults(self, run: Run, stall_seconds: float) -> Iterator[str]:
        from packtune.engines.fused.agents.opponents import opponent_faults

        return opponent_faults(run, stall_seconds)

    def weight_precisions(self, params: AlgorithmParams) -> set[str]:
        phases = {params.precision, getattr(params, "aux_precision", "fp32")}
        return phases | super().weight_precisions(params)

    def stacks(self, params: AlgorithmParams) -> bool:
        return isinstance(params, StackableParams) and params.stacks

    def footprint(self, params: AlgorithmParams, env: EnvFacts) -> Footprint:
        assert isinstance(params, StackableParams)
        # A captured graph keeps its inputs and its intermediate tensors for good.
        tensors = sum(own.tensor_bytes(facts) for own, facts in params.policies(env))
        tensors *= 2 if params.cuda_graphs is True else 1
        process = _PROCESS_BYTES + (_JAX_BYTES if env.uses_jax else 0)
        return Footprint(process, tensors + params.replay_bytes(env))

    def rates(self, params: AlgorithmParams, env: EnvFacts) -> Rates:
        assert isinstance(params, StackableParams)
        return fused_rates(params, env)

    def start(
        self,
        runs: Sequence[Run],
        allocation: Allocation,
        saved: Mapping[str, EngineState],
        watch: StallWatch,
    ) -> Trainer:
        with importing():
            from packtune.engines.fused.agents.team import learner_for
            from packtune.engines.fused.stack import Stack

            runs = [run.with_code() for run in runs]
            algorithm = self._implementation(runs[0].params)
        return Stack(learner_for(algorithm, runs[0].env.facts), runs, allocation, saved, watch)

    def load_policy(
        self,
        params: AlgorithmParams,
        weights: PolicyWeights,
        observations: gym.Space[Any],
        actions: gym.Space[Any],
    ) -> LoadedPolicy:
        from packtune.engines.fused.policy import GreedyPolicy

        return GreedyPolicy(self._implementation(params), params, weights, observations, actions)

    def _implementation(self, params: AlgorithmParams) -> "type[FusedAlgorithm[Any]]":
        return pkgutil.resolve_name(self._algorithms[params.variant])
