"""The base of off-policy algorithms: a replay buffer, rounds of updates, and target nets."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import FusedAlgorithm, Rollout, Update
from packtune.engines.fused.algorithms.own_losses.calling import Fields, OwnLosses
from packtune.engines.fused.algorithms.rewards import scaled_rewards, signed_rewards
from packtune.engines.fused.backends.base import StackSetup, Workload
from packtune.engines.fused.backends.optimiser import AdamGroup, Optimiser
from packtune.engines.fused.backends.registry import choose_backend
from packtune.engines.fused.backends.updates import Minibatch, Round, move_target
from packtune.engines.fused.device.transfers import PhaseClock, to_device, to_host
from packtune.engines.fused.draws import Draws
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.base import HeadLayout
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.replay.buffers import Ends, Replay, Transitions
from packtune.engines.fused.replay.registry import replay_for
from packtune.engines.fused.replay.transitions import SingleSteps, transitions
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.precision import DTYPES
from packtune.engines.seeding import Stream
from packtune.envs.spaces.masks import MASK
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.off_policy import ReplayParams
from packtune.hyperparameters.subclassing import own_losses

R = TypeVar("R", bound=ReplayParams)
# Starts the names of each env's last n - 1 steps, whose transitions are not yet whole.
_WAITING = "waiting_"


class OffPolicy(FusedAlgorithm[R]):
    """An algorithm that stores its steps, and learns from samples of all that it has stored.

    The state's `weights` are those of the net that acts. Any other net has a prefix: its entries
    are PREFIXweights, PREFIXtarget, and those of its optimiser.
    """

    statistics: Sequence[str]
    """The names of the columns that `step` returns."""
    kept_by_kernels = ("initial_state", "draw_noise", "columns", "close")
    targets: ClassVar[Sequence[str]]
    """The prefixes of the nets that have a target."""
    update_noise = 0
    """How many normal numbers `step` needs for each sample."""
    round_setting_names: ClassVar[Sequence[str]] = ("tau",)
    """The parameters that a round on a GPU reads there in float64, as the host would."""
    replay: Replay

    def __init__(self, stack: Sequence[R], setup: StackSetup) -> None:
        super().__init__(stack, setup)
        params, env = self.params, setup.env
        self.own_loss = OwnLosses(params, "loss", setup)
        self.statistics = (*self.statistics, *self.own_loss.statistics)
        self.backend = choose_backend(self.workload(self.head_layout(env)))
        self.backend.record_in(self.graphs)
        self.net, self.dtype = self.backend.net, DTYPES[params.precision]
        self._clips = any(each.grad_clip for each in stack)
        self.updates = self.backend.updates(self.step, self.graphs)
        self._has_learnt = False
        no_steps = (torch.from_numpy(each)[None, :0] for each in self._blank_steps(1, 1))
        blank, _ = transitions(SingleSteps(*no_steps), torch.ones(1, 1), 1)
        empty = (x.new_empty(len(stack), *x.shape[1:], device=setup.device) for x in blank)
        self.replay = replay_for(params, setup, Transitions(*empty))
        masks = {MASK: np.ones(env.action_size, bool)} if params.action_mask else {}
        self.info_defaults = {**masks, **self.replay.info_defaults}

    def workload(self, heads: HeadLayout) -> Workload:
        """The kernels take whole steps, so any loss of the user's leaves the step to torch."""
        workload = super().workload(heads)
        is_users = bool(own_losses(type(self.params)))
        return replace(workload, losses=frozenset(), is_users=True) if is_users else workload

    @abstractmethod
    def head_layout(self, env: EnvFacts) -> HeadLayout:
        """The heads of the net that acts."""

    @abstractmethod
    def step(self, state: Tensors, moves_actor: bool, batch: Minibatch, numbers: Numbers) -> Tensor:
        """Take one gradient step on a minibatch from the buffer. See `Step`."""

    def draw_exploration(self, draws: Draws, members: Sequence[Member], steps: int) -> Tensor:
        """The part of `draw_noise` that does not depend on how many steps a run has stored."""
        raise NotImplementedError

    def exploration(self, drawn: Tensor, stored: Tensor, settings: Tensors) -> Tensor:
        """The rest of it, on the device. `stored` and the `round_settings` are [runs, 1]."""
        raise NotImplementedError

    def round_settings(self, member: Member) -> list[float]:
        return [getattr(member.params, name) for name in self.round_setting_names]

    def has_usual_rounds(self) -> bool:
        """Whether a subclass leaves in force all that rounds/ does in its own way."""

        def maker(name: str) -> type:
            return next(each for each in type(self).__mro__ if name in vars(each))

        is_kept = all(maker(name) is OffPolicy for name in ("update", "learn", "is_learning"))
        return is_kept and issubclass(maker("exploration"), maker("draw_noise"))

    def params_of(self, member: Member) -> R:
        return cast(R, member.params)

    def moves_actor(self, update: int) -> bool:
        """Whether the update with this number in its iteration also moves the net that acts."""
        return True

    def columns(self, members: Sequence[Member]) -> Mapping[str, Sequence[float]]:
        """Columns of history that need no device, with a value for each run."""
        return {"replay_size": [self.replay.size(member) for member in members]}

    def optimiser(self, prefix: str, rate: str) -> Optimiser:
        is_scaled = self.dtype == torch.float16
        plain = Optimiser([AdamGroup(prefix, rate)], prefix, is_scaled, self._clips, decays=False)
        return self.backend.optimiser(plain)

    def net_state(self, optimiser: Optimiser, weights: np.ndarray) -> Arrays:
        """One net's initial entries of the state: its weights, optimiser and any target."""
        prefix = optimiser.prefix
        target = {f"{prefix}target": weights.copy()} if prefix in self.targets else {}
        return optimiser.initial_state(len(weights)) | {f"{prefix}weights": weights} | target

    def descend(
        self,
        state: Tensors,
        optimiser: Optimiser,
        loss: Callable[[Tensor], Sequence[Tensor]],
        numbers: Numbers,
    ) -> list[Tensor]:
        """Take a step of Adam. `loss` gives means [runs] from a net's weights.

        The first is descended. Returns them all.
        """
        weights = state[f"{optimiser.prefix}weights"]
        leaf = weights.detach().requires_grad_()
        means = loss(leaf.to(self.dtype))
        (gradient,) = torch.autograd.grad(means[0], leaf, optimiser.scale(state)[:, 0])
        optimiser.step(state | {"weights": weights}, gradient, numbers)
        return [each.detach() for each in means]

    def stored_fields(self, batch: Minibatch) -> Fields:
        """The fields of a user's `batch` that come straight from the buffer."""
        rewards = len(self.setup.env.choices) + self.setup.env.axes
        return {
            "observations": batch.seen.float,
            "next_observations": batch.next_seen.float,
            "rewards": lambda: batch.table[:, rewards],
            "discounts": lambda: batch.table[:, rewards + 1],
        }

    def try_own_losses(self, numbers: Numbers, generator: np.random.Generator) -> None:
        size, features = self.params.train_batch_size, self.setup.env.observation_size
        shapes = [(size, features)] * 2 + [(self.replay.stored.table.shape[2], size)]
        shapes.append((self.update_noise, size))
        drawn = (torch.from_numpy(generator.random((1, *each), np.float32)) for each in shapes)
        first = self.initial_state(self.params, generator)
        state = {name: torch.from_numpy(each)[None] for name, each in first.items()}
        self.step(state, True, Minibatch(*drawn), numbers)

    def follow(self, state: Tensors, numbers: Numbers) -> None:
        """Polyak-average the target nets after a step, unless they move at an interval."""
        if not self.params.target_network_update_freq:
            self.move_targets(state, numbers.tau)

    def move_targets(self, state: Tensors, tau: Tensor) -> None:
        for prefix in self.targets:
            move_target(state[f"{prefix}target"], state[f"{prefix}weights"], tau)

    @property
    def learning_starts(self) -> int:
        return max(self.params.num_steps_sampled_before_learning_starts, 1)

    def is_learning(self, members: Sequence[Member]) -> np.ndarray:
        """Which runs have stored enough steps to learn. The others take random actions."""
        start = self.learning_starts
        return np.array([member.stored >= start for member in members])

    def _blank_steps(self, envs: int, count: int) -> list[np.ndarray]:
        """Zeros for the fields of one run's `SingleSteps`, as [envs, count, ...]."""
        env, shape = self.setup.env, (envs, count)
        kind = np.uint8 if self.params.keeps_uint8(env) else np.float32
        return [
            *(np.zeros((*shape, env.observation_size), kind) for _ in range(2)),
            np.zeros((*shape, len(env.choices) + env.axes), np.float32),
            np.zeros((*shape, env.action_size if self.params.action_mask else 0), bool),
            np.zeros(shape, np.float32),
            *(np.zeros(shape, bool) for _ in range(3)),
        ]

    def initial_memory(self, envs: int) -> Arrays:
        """Each env's last n - 1 steps. They count as memory, so that new envs begin with none."""
        named = zip(
            SingleSteps._fields, self._blank_steps(envs, self.params.n_step - 1), strict=True
        )
        return {_WAITING + name: each for name, each in named} if self.params.n_step > 1 else {}

    def whole_steps(
        self, state: Tensors, rollout: Rollout, numbers: Numbers
    ) -> tuple[SingleSteps, Transitions, Tensor]:
        """The waiting steps and the rollout's, and their `transitions`. The last n - 1 wait."""
        params = self.params
        rewards = scaled_rewards(signed_rewards(params, rollout), numbers)
        steps = SingleSteps.of(rollout, rewards, params.action_mask)
        if params.n_step > 1:
            waiting = [state[_WAITING + name].transpose(1, 2) for name in SingleSteps._fields]
            steps = SingleSteps(
                *(torch.cat(pair, dim=1) for pair in zip(waiting, steps, strict=True))
            )
            for kept, joined in zip(waiting, steps, strict=True):
                kept.copy_(joined[:, 1 - params.n_step :])
        return steps, *transitions(steps, numbers.gamma, params.n_step)

    def ends_of(self, steps: SingleSteps, rollout: Rollout) -> list[Tensor]:
        """The fields of `Ends`, with each key of its `info` as one."""
        infos = (rollout.info[name][:, 1:] for name in self.replay.info_defaults)
        return [steps.real, steps.terminated, steps.ended, *infos]

    def follow_episodes(
        self, members: Sequence[Member], ends: Sequence[np.ndarray], numbers: Numbers
    ) -> None:
        """Show the replay where a round's episodes ended. `ends` are as from `ends_of`."""
        info = dict(zip(self.replay.info_defaults, ends[3:], strict=True))
        self.replay.follow(members, Ends(ends[0], ends[1], ends[2], info), numbers)

    def _store(
        self, members: Sequence[Member], state: Tensors, rollout: Rollout, numbers: Numbers
    ) -> None:
        steps, whole, real = self.whole_steps(state, rollout, numbers)
        self.replay.add(members, whole, real.cpu().numpy())
        if self.replay.follows_episodes:
            self.follow_episodes(members, to_host(*self.ends_of(steps, rollout)), numbers)

    def draw_samples(self, draws: Draws, members: Sequence[Member]) -> tuple[Tensor, Tensor]:
        """The `drawn` and the `noise` of a `Round`."""
        count, size = self.params.gradient_steps, self.params.train_batch_size
        drawn = draws.whole(members, Stream.SHUFFLE, count, size)
        return drawn, draws.normal(members, Stream.UPDATES, count, self.update_noise, size)

    def _move_due_targets(
        self, members: Sequence[Member], state: Tensors, stored_before: Sequence[int]
    ) -> None:
        """Move a run's targets once for each `target_network_update_freq` that it has passed."""
        interval = self.params.target_network_update_freq
        taus = [
            1 - (1 - self.params_of(member).tau) ** (member.stored // interval - before // interval)
            for member, before in zip(members, stored_before, strict=True)
        ]
        if any(taus):
            self.move_targets(
                state, to_device(np.array(taus, np.float32)[:, None], self.setup.device)
            )

    def update(
        self,
        members: Sequence[Member],
        state: Tensors,
        rollout: Rollout,
        numbers: Numbers,
        clock: PhaseClock,
    ) -> Update | None:
        stored_before = [member.stored for member in members]
        self._store(members, state, rollout, numbers)
        statistics = self.learn(members, state, stored_before, numbers)
        clock.ended("learn")
        is_last = members[0].round + 1 == self.params.rounds
        return self.report(members, state, statistics) if is_last else None

    def learn(
        self,
        members: Sequence[Member],
        state: Tensors,
        stored_before: Sequence[int],
        numbers: Numbers,
    ) -> Tensor | None:
        """Take a round's updates. Returns the last one's statistics, if any run learns."""
        if self.params.target_network_update_freq:
            self._move_due_targets(members, state, stored_before)
        # Drawn also where no run learns, or a run's streams would depend on the others.
        (drawn, noise), count = (
            self.draw_samples(self.setup.draws, members),
            self.params.gradient_steps,
        )
        if not (learning := self.is_learning(members)).any():
            return None
        moves = [self.moves_actor(members[0].round * count + each) for each in range(count)]
        spans, goals = self.replay.spans(members), self.replay.goals_to_sample(members)
        round_ = Round(self.replay.stored, spans, drawn, noise, learning, moves, goals)
        return self.updates.take(state, round_, numbers)

    def report(
        self, members: Sequence[Member], state: Tensors, statistics: Tensor | None
    ) -> Update:
        """The iteration's columns of history. A run that does not learn yet has no losses."""
        losses = {}
        if statistics is not None:
            rows = to_host(statistics)[0].tolist()
            for row in np.flatnonzero(self.is_learning(members)).tolist():
                losses[row] = dict(zip(self.statistics, rows[row], strict=False))
        self._has_learnt |= bool(losses)
        columns = self.columns(members)
        table = to_device(np.array([*columns.values()], np.float64).T, self.setup.device)
        if self.dtype == torch.float16:
            return Update([*columns, "loss_scale"], torch.cat([table, state["scale"]], 1), losses)
        return Update([*columns], table, losses)

    @property
    def learner_dtype(self) -> torch.dtype | None:
        return self.dtype if self._has_learnt else None

    def adopt_policy(self, state: Tensors, row: int) -> None:
        if "" in self.targets:
            state["target"][row] = state["weights"][row]

    def close(self) -> None:
        super().close()
        self.replay.close()
