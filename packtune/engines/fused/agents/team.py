"""The `Learner` of several agents: a single agent's algorithm for each group."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import (
    ActingNet,
    FusedAlgorithm,
    Learner,
    MakeLearner,
    Rollout,
    Update,
)
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.device.transfers import PhaseClock, to_device
from packtune.engines.fused.envs.steps import PolicyInput
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import normalised_observations
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors, prefixed
from packtune.engines.precision import DTYPES
from packtune.envs.agents.layout import side_by_side
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.agents import AgentParams, weight_name, weights_of_group
from packtune.hyperparameters.parameter import with_prefix


class GroupPolicy(NamedTuple):
    """One group's policy in each run, ready to act. `moments` is a view of the state."""

    net: ActingNet
    moments: Tensor | None

    def normalised(self, seen: Tensor) -> Tensor:
        return seen if self.moments is None else normalised_observations(self.moments, seen)


class Team(Learner[AgentParams]):
    """Trains the `groups` of an env's agents, each with an instance of the same `algorithm`.

    A run's `weights` and `MOMENTS` hold those of all groups, one after another, so that the stack
    hashes, keeps and copies them as one policy. Any other entry of group i is named 'i/NAME'.
    """

    def __init__(
        self, algorithm: type[FusedAlgorithm[Any]], stack: Sequence[AgentParams], setup: StackSetup
    ) -> None:
        super().__init__(stack, setup)
        by_run = [params.groups(setup.env) for params in stack]
        self.groups, self.sides = by_run[0], self.params.sides(setup.env)
        self.algorithms: list[FusedAlgorithm[Any]] = []
        for in_each_run in zip(*by_run, strict=True):
            group = in_each_run[0]
            _, actions = setup.agent_spaces[group.agents[0]]
            own = replace(setup, env=group.facts, action_space=actions, agent_spaces=())
            self.algorithms.append(algorithm([each.params for each in in_each_run], own))
        self.backend = self.algorithms[0].backend
        self._weights = side_by_side(each.backend.net.size for each in self.algorithms)
        self._features = side_by_side(group.facts.observation_size for group in self.groups)
        self.size, self.features = self._weights[-1].stop, self._features[-1].stop
        self._learning: dict[int, Tensor] = {}

    def initial_state(self, params: AgentParams, generator: np.random.Generator) -> Arrays:
        state, weights, groups = Arrays(), [], params.groups(self.setup.env)
        for index, (algorithm, group) in enumerate(zip(self.algorithms, groups, strict=True)):
            own = algorithm.initial_state(group.params, generator)
            weights.append(own.pop("weights"))
            state |= prefixed(f"{index}/", own)
        return state | {"weights": np.concatenate(weights)}

    def initial_memories(self, envs: int) -> Arrays:
        """One run's recurrent state for the agents of this many new envs."""
        state = Arrays()
        for index, (algorithm, group) in enumerate(zip(self.algorithms, self.groups, strict=True)):
            state |= prefixed(
                f"memory/{index}/", algorithm.initial_memory(envs * len(group.agents))
            )
        return state

    def memory(self, state: Tensors, group: int, prefix: str = "") -> Tensors:
        return with_prefix(state, f"{prefix}memory/{group}/")

    def policies(self, state: Tensors) -> list[GroupPolicy]:
        """Bind each group's policy to these entries of `policy_names`."""
        weights = state["weights"].to(DTYPES[self.params.inference_precision])
        return [
            GroupPolicy(
                algorithm.acting_net(weights[:, own].contiguous()),
                state[MOMENTS][:, :, features] if MOMENTS in state else None,
            )
            for algorithm, own, features in zip(
                self.algorithms, self._weights, self._features, strict=True
            )
        ]

    @torch.no_grad()
    def blank_steps(self) -> Iterator[list[np.ndarray]]:
        """For each group, what one run's policy sees, outputs and chooses, by acting on zeros."""
        device = self.setup.device
        policies = self.policies({"weights": torch.zeros(1, self.size, device=device)})
        for (*_, facts, params), algorithm, policy in zip(
            self.groups, self.algorithms, policies, strict=True
        ):
            columns = params.num_envs_per_env_runner
            dtype = np.uint8 if params.keeps_uint8(facts) else np.float32
            seen = np.zeros((1, columns, facts.observation_size), dtype)
            defaults = {**algorithm.info_defaults, "done": np.array(True)}
            signals = {name: np.stack([each] * columns) for name, each in defaults.items()}
            on_device = [
                {name: to_device(each[None], device) for name, each in part.items()}
                for part in (signals, algorithm.initial_memory(columns))
            ]
            step = PolicyInput(to_device(seen, device), on_device[0])
            outputs, actions, _ = algorithm.act(policy.net, step, on_device[1], None)
            yield [seen, *(np.zeros(each.mT.shape, np.float32) for each in (outputs, actions))]

    def draw_noise(self, members: Sequence[Member]) -> list[Tensor]:
        """Each group's noise, for each action that its agents may take in an iteration."""
        rows = self.params.actions_an_iteration(self.setup.env)
        return [each.draw_noise(members, rows) for _, each in self._in_rounds(members)]

    def _in_rounds(self, members: Sequence[Member]) -> Iterator[tuple[int, FusedAlgorithm[Any]]]:
        """Each group counts as a round, since a GPU's streams give one draw a round."""
        for index, algorithm in enumerate(self.algorithms):
            for member in members:
                member.round = index
            yield index, algorithm

    def update(
        self,
        members: Sequence[Member],
        state: Tensors,
        rollouts: Sequence[tuple[Rollout, Tensors]],
        numbers: Numbers,
        clock: PhaseClock,
    ) -> Update:
        """Each group learns from its rollout and its memory. The statistics are their means."""
        updates = []
        for index, algorithm in self._in_rounds(members):
            (rollout, memory), weights = rollouts[index], state["weights"][:, self._weights[index]]
            own = (
                with_prefix(state, f"{index}/") | memory | {"weights": self._copied(index, weights)}
            )
            update = algorithm.update(members, own, rollout, numbers, clock)
            assert update
            updates.append(update)
            weights.copy_(own["weights"])
        total = functools.reduce(torch.add, (each.statistics for each in updates))
        return Update(updates[0].names, total / len(updates))

    def _copied(self, group: int, weights: Tensor) -> Tensor:
        """A group's weights as a matrix of their own. A CUDA graph needs it at one address."""
        if group not in self._learning or self._learning[group].shape != weights.shape:
            self._learning[group] = weights.new_empty(weights.shape)
        return self._learning[group].copy_(weights)

    def _of_group(self, state: Tensors, index: int) -> Tensors:
        """Views of a group's policy, without the moments of what only its value net sees."""
        views, facts = (
            {"weights": state["weights"][..., self._weights[index]]},
            self.groups[index].facts,
        )
        if MOMENTS in state:
            observed = (facts.without_state or facts).observation_size
            views[MOMENTS] = state[MOMENTS][..., self._features[index]][..., :observed]
        return views

    def named_policy(self, policy: Tensors) -> Tensors:
        return {
            weight_name(group.name, name): each
            for index, group in enumerate(self.groups)
            for name, each in self.algorithms[index]
            .named_policy(self._of_group(policy, index))
            .items()
        }

    def set_named_policy(self, state: Tensors, row: int, named: Tensors) -> None:
        for index, group in enumerate(self.groups):
            own = weights_of_group(named, group.name)
            self.algorithms[index].set_named_policy(self._of_group(state, index), row, own)

    @property
    def learner_dtype(self) -> torch.dtype | None:
        return self.algorithms[0].learner_dtype

    def close(self) -> None:
        super().close()
        self._learning.clear()
        for algorithm in self.algorithms:
            algorithm.close()


def learner_for(algorithm: type[FusedAlgorithm[Any]], env: EnvFacts) -> MakeLearner:
    """What builds a stack's learner: the algorithm itself, or a team of it for several agents."""
    return functools.partial(Team, algorithm) if env.agents else algorithm
