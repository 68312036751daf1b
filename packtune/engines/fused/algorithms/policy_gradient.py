"""What on-policy algorithms share: a stochastic policy, a value net, and Adam on minibatches."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from packtune.algorithms.env_facts import EnvFacts
from packtune.algorithms.policy_gradient import PolicyGradientParams
from packtune.engines.base import require_same_weights
from packtune.engines.fused.algorithms.base import (
    ActingNet,
    Decision,
    FusedAlgorithm,
    Rollout,
    StackSetup,
    Update,
)
from packtune.engines.fused.algorithms.rewards import initial_reward_state, shaped_rewards
from packtune.engines.fused.backends.base import Workload, torch_net
from packtune.engines.fused.backends.descent import GradientDescent, Loss
from packtune.engines.fused.backends.optimiser import AdamGroup, Optimiser
from packtune.engines.fused.backends.registry import choose_backend
from packtune.engines.fused.capture import CapturedGraph
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.base import HeadLayout, Heads
from packtune.engines.fused.nets.distributions import distribution_for
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.sampling.steps import PolicyInput
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.fused.transfers import PhaseClock
from packtune.engines.precision import DTYPES
from packtune.engines.seeding import Stream
from packtune.errors import BadInput

G = TypeVar("G", bound=PolicyGradientParams)


class PolicyGradient(FusedAlgorithm[G]):
    """An algorithm that samples from its policy and then descends a loss on that batch.

    A subclass gives the `loss`, and in `learn` builds its table and takes its steps.
    """

    statistics: ClassVar[Sequence[str]]
    """The names of the columns that `learn` returns first."""
    losses: ClassVar[frozenset[str]] = frozenset()
    """Names for its losses. A back end with built-in gradients serves only those it knows."""
    has_auxiliary_value: ClassVar[bool] = False
    changes_members = False

    def __init__(self, stack: Sequence[G], setup: StackSetup) -> None:
        super().__init__(stack, setup)
        params, heads = self.params, self.head_layout(self.params, setup.env)
        self.distribution = distribution_for(setup.action_space, setup.device)
        where = setup.folder, setup.device, setup.on_gpu_path
        workload = Workload(params, setup.env, heads, self.losses, len(stack), *where)
        self.backend = choose_backend(workload, self.loss)
        # The back end was verified against torch's own sums. From here on they are its own.
        self.distribution = distribution_for(
            setup.action_space, setup.device, self.backend.reductions
        )
        setup.notes.extend(self.backend.notes)
        self.net = self.backend.net
        self._clips = any(each.grad_clip for each in stack)
        self._decays = any(each.weight_decay for each in stack)
        self.descent = self.make_descent(self.loss, params.precision, self.adam_groups())
        self._graph: CapturedGraph | None = None

    @classmethod
    def head_layout(cls, params: PolicyGradientParams, env: EnvFacts) -> HeadLayout:
        deviations = env.action_size if env.actions == "continuous" else 0
        free = deviations if params.free_log_std else 0
        outputs = env.action_size + deviations - free
        return HeadLayout(outputs, free, params.vf_share_layers, cls.has_auxiliary_value)

    def adam_groups(self) -> list[AdamGroup]:
        return [AdamGroup()]

    def make_descent(
        self, loss: Loss, precision: str, groups: Sequence[AdamGroup], prefix: str = ""
    ) -> GradientDescent:
        dtype = DTYPES[precision]
        optimiser = Optimiser(groups, prefix, dtype == torch.float16, self._clips, self._decays)
        return self.backend.descent(loss, optimiser, dtype)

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
        return state | {"weights": self.net.initial(generator)}

    def acting_net(self, weights: Tensor) -> ActingNet:
        return self.net.policy(weights)

    def draw_noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """[runs, steps, noise_size, N]"""
        draw = getattr(self.setup.draws, self.distribution.noise_kind)
        shape = steps, self.distribution.noise_size, self.params.num_envs_per_env_runner
        return self.distribution.shape_noise(draw(members, Stream.ACTIONS, *shape))

    def act(
        self, net: ActingNet, step: PolicyInput, memory: Tensors, noise: Tensor | None
    ) -> Decision:
        outputs = net(step.observation)
        policy = outputs[:, : self.distribution.outputs].float()
        actions = self.distribution.sample(policy, policy.new_zeros(()) if noise is None else noise)
        return Decision(outputs, actions, self.distribution.for_env(actions))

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
        """Shuffle, and call `learn` for all runs, in tiles or as a CUDA graph."""
        learn: Callable[..., tuple[Tensor, ...]] = functools.partial(self._learn_tiles, state)
        if self.captures:
            self._graph = self._graph or CapturedGraph(learn, state, "the update", self.setup.notes)
            learn = self._graph
        return learn(rollout, self._shuffled_rows(members), numbers)

    def with_loss_scale(self, state: Tensors, statistics: Tensor) -> Update:
        optimiser = self.descent.optimiser
        if not optimiser.scaled:
            return Update(self.statistics, statistics)
        columns = torch.cat([statistics, optimiser.scale(state)], dim=1)
        return Update([*self.statistics, "loss_scale"], columns)

    def _shuffled_rows(self, members: Sequence[Member]) -> Tensor:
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

    def policy_weights(self, weights: Tensor) -> Tensors:
        return self.net.named_policy(weights)

    def set_policy_weights(self, weights: Tensor, named: Tensors) -> None:
        self.net.set_named_policy(weights, named)

    @classmethod
    def load_policy(
        cls, params: G, named: Tensors, setup: StackSetup
    ) -> Callable[[Tensor], Tensor]:
        if cls.info_defaults or cls.initial_memory is not FusedAlgorithm.initial_memory:
            raise BadInput(
                f"a policy of {params.algorithm} cannot be loaded: it acts on more than the "
                "observation, since it reads the env's info or carries state from step to step"
            )
        net = torch_net(
            params, setup.env, cls.head_layout(params, setup.env), setup.folder, setup.device
        )
        weights, distribution = (
            torch.zeros(1, net.size),
            distribution_for(setup.action_space, setup.device),
        )
        require_same_weights(named, net.named_policy(weights))
        net.set_named_policy(weights, named)
        policy = net.policy(weights.to(DTYPES[params.inference_precision]))

        def act(seen: Tensor) -> Tensor:
            outputs = policy(seen[None]).float()
            return distribution.for_env(distribution.sample(outputs, torch.zeros(())))

        return act

    def close(self) -> None:
        self._graph = None
