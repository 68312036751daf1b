"""The base classes of the engines and trainers that run a user's own training code."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

import gymnasium as gym

from packtune.engines.base import Engine, LoadedPolicy, Unsupported
from packtune.engines.trainer import PolicyWeights, SingleRunTrainer
from packtune.errors import BadInput
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.own_trainers import OwnParams
from packtune.hyperparameters.values import parse_size
from packtune.search_spaces.configs import Footprint
from packtune.search_spaces.schema.sections import FinalEvaluation
from packtune.search_spaces.schema.spec import Spec


class OwnEngine(Engine):
    """An engine that is built for one spec, to run its `script`, `trainer` or `rllib_config`.

    It trains one run a trial, and knows nothing of the trainer's env or policy.
    """

    resumes_exactly = False
    identity: Any
    """JSON data that identifies the trainer, such as its command. Config ids hash it."""

    @abstractmethod
    def __init__(self, spec: Spec) -> None: ...

    def with_processes(self, params: OwnParams) -> OwnParams:
        """Add to `params` any actors that the trainer starts, for the planner to reserve."""
        return params

    def trains(self, algorithm: str) -> bool:
        return algorithm == self.name

    def unsupported(self, params: AlgorithmParams, env: EnvFacts | None) -> Iterator[Unsupported]:
        return iter(())

    def footprint(self, params: AlgorithmParams, env: EnvFacts) -> Footprint:
        assert isinstance(params, OwnParams)
        return Footprint(parse_size(params.host_memory), 0)

    def load_policy(
        self,
        params: AlgorithmParams,
        weights: PolicyWeights,
        observations: gym.Space[Any],
        actions: gym.Space[Any],
    ) -> LoadedPolicy:
        raise BadInput("packtune cannot load the policy of your own trainer")


class OpaqueTrainer(SingleRunTrainer):
    """Base class of the trainers that run the user's code, whose policy packtune cannot reach.

    A spec that would need that policy evaluated or replaced is refused when it is read.
    """

    def computed_in(self) -> dict[str, Any]:
        return {"device": self.allocation.device, "stack_size": 1, "compiled": None}

    def roll_back(self) -> bool:
        return False

    def policy(self, key: str) -> PolicyWeights:
        return {}

    def evaluate(self, keys: Collection[str], settings: FinalEvaluation) -> NoReturn:
        raise NotImplementedError("the policy is the user's own")

    def start_from_policy(self, key: str, weights: PolicyWeights) -> NoReturn:
        raise NotImplementedError("the policy is the user's own")
