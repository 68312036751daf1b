"""The base of on-policy algorithms: a stochastic policy, a value net, and Adam on minibatches."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from packtune.engines.fused.algorithms.base import (
    ActingNet,
    Decision,
    FusedAlgorithm,
    Rollout,
    Update,
)
from packtune.engines.fused.algorithms.rewards import initial_reward_state, shaped_rewards
from packtune.engines.fused.backends.base import Backend, KernelBackend, StackSetup
from packtune.engines.fused.backends.descent import GradientDescent, Loss
from packtune.engines.fused.backends.optimiser import AdamGroup, Optimiser
from packtune.engines.fused.backends.registry import choose_backend
from packtune.engines.fused.device.transfers import PhaseClock
from packtune.engines.fused.envs.steps import PolicyInput
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.base import HeadLayout, Heads
from packtune.engines.fused.nets.distributions import ILLEGAL, distribution_for
from packtune.engines.fused.nets.mlp import StackedMlp
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.precision import DTYPES
from packtune.engines.seeding import Stream
from packtune.envs.spaces.masks import MASK
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.policy_gradient import PolicyGradientParams

G = TypeVar("G", bound=PolicyGradientParams)


class Targets(NamedTuple):
    """The fixed inputs of PPO's loss, as [runs, k, samples], with k = 1 for the last five.

    `old` holds the canonical outputs of the policy that sampled. `weight` is 0 for a step that only
    reset its env.
    """

    actions: Tensor
    old: Tensor
    old_value: Tensor
    old_log_prob: Tensor
    advantage: Tensor
    value: Tensor
    weight: Tensor

    @staticmethod
    def of(table: Tensor, outputs: int) -> "Targets":
        """Split a table that holds the fields joined along their second axis."""
        return Targets(*table.split([table.shape[1] - outputs - 5, outputs, *[1] * 5], dim=1))


def weighted_means(terms: list[Tensor], weight: Tensor) -> tuple[Tensor, Tensor]:
    """The result of a `Loss`, from terms [runs, samples]. The first term is the loss itself."""
    weight = weight / weight.sum(dim=1, keepdim=True).clamp(min=1)
    with torch.no_grad():
        statistics = (torch.stack(terms, dim=1) * weight[:, None]).sum(dim=2)
    return (terms[0] * weight).sum(dim=1), statistics


def capped_squared_error(values: Tensor, targets: Tensor, cap: Tensor) -> Tensor:
    """min((V - target)^2, cap), as in RLlib. A sample above the cap teaches the net nothing."""
    error = values - targets
    return (error * error).clamp(max=cap)


def worse_of_clipped(values: Tensor, old: Tensor, targets: Tensor, limit: Tensor) -> Tensor:
    """V, or V held within `limit` of the old one if that is further from the target.

    Its squared error is the clipped value loss of OpenAI's PPO.
    """
    held = values.detach().clamp(old - limit, old + limit)
    return torch.where((held - targets).abs() > (values - targets).abs(), held, values)


class PolicyGradient(FusedAlgorithm[G]):
    """An algorithm that samples from its policy and then descends a loss on that batch.

    A subclass gives the `loss`, and in `learn` builds its table and takes its steps.
    """

    statistics: Sequence[str]
    """The names of the columns that `learn` returns first."""
    kept_by_kernels = (*FusedAlgorithm.kept_by_kernels, "act", "learn", "shuffled_rows")
    has_auxiliary_value: ClassVar[bool] = False
    changes_members = False

    def __init__(self, stack: Sequence[G], setup: StackSetup) -> None:
        super().__init__(stack, setup)
        params, heads = self.params, self.head_layout(setup.env)
        if params.action_mask:
            self.info_defaults = {**self.info_defaults, MASK: np.ones(sum(setup.env.choices), bool)}
        self.distribution = distribution_for(setup.action_space, setup.device)
        self.backend = choose_backend(self.workload(heads), self.loss)
        self.backend.record_in(self.graphs)
        # The back end has now been checked against torch's sums, so its own can take over.
        self.distribution = distribution_for(
            setup.action_space, setup.device, self.backend.reductions, params.scale_actions
        )
        self.net = self.backend.net
        self._clips = any(each.grad_clip for each in stack)
        self._decays = setup.has_schedules or any(each.weight_decay for each in stack)
        self.descent = self.make_descent(self.loss, params.precision, self.adam_groups())

    def head_layout(self, env: EnvFacts) -> HeadLayout:
        free = env.axes if self.params.free_log_std else 0
        outputs = env.action_size + env.axes - free
        layout = HeadLayout(outputs, free, self.params.vf_share_layers, self.has_auxiliary_value)
        hidden = env.observation_size - (env.without_state or env).observation_size
        return layout._replace(value_features=hidden)

    def adam_groups(self) -> list[AdamGroup]:
        return [AdamGroup()]

    def make_descent(
        self, loss: Loss, precision: str, groups: Sequence[AdamGroup], prefix: str = ""
    ) -> GradientDescent:
        """Build the Adam loop for `loss` over these weight `groups`; `prefix` names its state.

        The C and Triton back ends compute only `self.loss`, so any other loss runs in torch.
        """
        dtype = DTYPES[precision]
        optimiser = Optimiser(groups, prefix, dtype == torch.float16, self._clips, self._decays)
        if loss != self.loss and isinstance(self.backend, KernelBackend):
            descent = Backend.descent(self.backend, loss, optimiser, dtype)
        else:
            descent = self.backend.descent(loss, optimiser, dtype)
        descent.graphs = self.graphs
        return descent

    @abstractmethod
    def loss(self, heads: Heads, table: Tensor, numbers: Numbers) -> tuple[Tensor, Tensor]:
        """A `Loss`, on a minibatch of the table that `learn` builds."""

    @abstractmethod
    def learn(
        self, state: Tensors, rollout: Rollout, order: Tensor, numbers: Numbers
    ) -> tuple[Tensor, ...]:
        """Train some of the stack's runs, in place. It must not wait for the device.

        The rollout's rewards are already shaped. `order` holds the shuffled rows of each minibatch,
        [runs, minibatches, size]. Returns the statistics [runs, k], and anything else that a
        subclass wants from `learn_all`.
        """

    def initial_state(self, params: G, generator: np.random.Generator) -> Arrays:
        state = self.descent.optimiser.initial_state(self.net.size) | initial_reward_state(params)
        if params.weight_init == "orthogonal" and isinstance(self.net, StackedMlp):
            weights = self.net.orthogonal(generator)
        else:
            weights = self.net.initial(generator)
        if params.log_std_init and self.setup.env.axes:
            row = torch.from_numpy(weights)[None]
            self.net.log_std_biases(row, self.setup.env.axes).add_(params.log_std_init)
        return state | {"weights": weights}

    def draw_noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """The distribution's noise for each step and env, as [runs, steps, noise_size, N]."""
        draw = getattr(self.setup.draws, self.distribution.noise_kind)
        shape = steps, self.distribution.noise_size, self.params.num_envs_per_env_runner
        return self.distribution.shape_noise(draw(members, Stream.ACTIONS, *shape))

    def act(
        self, net: ActingNet, step: PolicyInput, memory: Tensors, noise: Tensor | None
    ) -> Decision:
        return self.decide(net(step.observation), step, noise)

    def decide(self, outputs: Tensor, step: PolicyInput, noise: Tensor | None) -> Decision:
        """Sample from the net's outputs. Those of illegal actions are kept as `ILLEGAL`."""
        policy = outputs[:, : self.distribution.outputs].float()
        if self.params.action_mask:
            allowed = self.distribution.allowed(step.signals[MASK].mT)
            kept = torch.where(allowed, policy, ILLEGAL).to(outputs.dtype)
            outputs = torch.cat([kept, outputs[:, self.distribution.outputs :]], dim=1)
            policy = torch.where(allowed, policy, -math.inf)
        actions = self.distribution.sample(policy, policy.new_zeros(()) if noise is None else noise)
        return Decision(outputs, actions, self.distribution.for_env(actions))

    def canonical(self, outputs: Tensor, old: Tensor) -> Tensor:
        """`Distribution.canonical` of new outputs, with the actions masked that `old` has so."""
        if self.params.action_mask:
            is_option = torch.arange(old.shape[1], device=old.device) < sum(self.setup.env.choices)
            outputs = torch.where((old < ILLEGAL / 2) & is_option[:, None], ILLEGAL, outputs)
        return self.distribution.canonical(outputs)

    def update(
        self,
        members: Sequence[Member],
        state: Tensors,
        rollout: Rollout,
        numbers: Numbers,
        clock: PhaseClock,
    ) -> Update:
        statistics, *_ = self.learn_all(members, state, rollout, numbers)
        clock.ended("learn")
        return self.with_loss_scale(state, statistics)

    def learn_all(
        self, members: Sequence[Member], state: Tensors, rollout: Rollout, numbers: Numbers
    ) -> tuple[Tensor, ...]:
        """Shuffle, and call `learn` for all runs, in tiles.

        It is one CUDA graph where one kernel takes all minibatches. Else its loops record a piece.
        """
        learn: Callable[..., Any] = functools.partial(self._learn_tiles, state)
        if not self.descent.loops_on_host:
            learn = self.graphs.of(learn, state, "the update")
        return learn(rollout, self.shuffled_rows(members), numbers)

    def with_loss_scale(self, state: Tensors, statistics: Tensor) -> Update:
        """The statistics as an `Update`, with the column `loss_scale` under float16."""
        optimiser = self.descent.optimiser
        if not optimiser.scaled:
            return Update(self.statistics, statistics)
        columns = torch.cat([statistics, optimiser.scale(state)], dim=1)
        return Update([*self.statistics, "loss_scale"], columns)

    def shuffled_rows(self, members: Sequence[Member]) -> Tensor:
        params, rows = self.params, self.params.batch_rows
        shape = params.updates_in(params.num_epochs), params.minibatch_rows
        epochs = math.ceil(math.prod(shape) / rows)
        order = self.setup.draws.shuffled(members, Stream.SHUFFLE, epochs, rows)
        return order.flatten(1)[:, : math.prod(shape)].unflatten(1, shape).contiguous()

    def _learn_tiles(
        self, state: Tensors, rollout: Rollout, order: Tensor, numbers: Numbers
    ) -> tuple[Tensor, ...]:
        results = []
        for tile in self.backend.tiling.tiles(range(len(order))):
            with tile.borrowed(state) as part:
                batch, rows, own = tree_map(tile.of, (rollout, order, numbers))
                rewards = shaped_rewards(self.params, part, batch, own, self.backend.reductions)
                batch = batch._replace(rewards=rewards)
                results.append(
                    [each[: len(tile.rows)] for each in self.learn(part, batch, rows, own)]
                )
        return tuple(map(torch.cat, zip(*results, strict=True)))

    @property
    def learner_dtype(self) -> torch.dtype | None:
        return self.descent.computed_in
