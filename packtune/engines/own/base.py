"""What the engines of a user's own trainer share. Each is made for one spec."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

import gymnasium as gym

from packtune.engines.base import Engine, LoadedPolicy, Unsupported
from packtune.engines.trainer import PolicyWeights
from packtune.errors import BadInput
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.own_trainers import OwnParams
from packtune.hyperparameters.values import parse_size
from packtune.search_spaces.configs import Footprint
from packtune.search_spaces.schema.spec import FinalEvaluation, Spec


class OwnEngine(Engine):
    """It trains one run a trial, and knows nothing of the trainer's env or policy."""

    resumes_exactly = False

    @abstractmethod
    def __init__(self, spec: Spec) -> None: ...

    @property
    @abstractmethod
    def identity(self) -> Any:
        """What a config's id hashes of the trainer, as JSON data."""

    def with_processes(self, params: OwnParams) -> OwnParams:
        """These values, with any further processes that the planner must reserve for."""
        return params

    def trains(self, algorithm: str) -> bool:
        return algorithm == self.name

    def unsupported(self, params: AlgorithmParams, env: EnvFacts | None) -> Iterator[Unsupported]:
        return iter(())

    def stacks(self, params: AlgorithmParams) -> bool:
        return False

    def footprint(self, params: AlgorithmParams, env: EnvFacts) -> Footprint:
        assert isinstance(params, OwnParams)
        return Footprint(parse_size(params.host_memory), 0)

    def acts_on_gpu(self, params: AlgorithmParams, learner_has_gpu: bool) -> bool:
        return learner_has_gpu

    def load_policy(
        self,
        params: AlgorithmParams,
        weights: PolicyWeights,
        observations: gym.Space[Any],
        actions: gym.Space[Any],
    ) -> LoadedPolicy:
        raise BadInput("packtune cannot load the policy of your own trainer")


class OpaqueTrainer:
    """A spec that would need to evaluate, copy or set a policy is refused when it is read."""

    warm_up_iterations, works_ahead, reports_tables = 0, False, False

    def __init__(self) -> None:
        self.inexact: dict[str, str | None] = {}
        self.notes: list[str] = []

    def roll_back(self) -> bool:
        return False

    def is_movable(self) -> bool:
        return False

    def policy(self, key: str) -> PolicyWeights:
        return {}

    def evaluate(self, keys: Collection[str], settings: FinalEvaluation) -> NoReturn:
        raise NotImplementedError("the policy is the user's own")

    def _refuse(self, *arguments: Any, **more: Any) -> None:
        raise NotImplementedError("the policy is the user's own")

    copy_run = start_from_policy = _refuse
