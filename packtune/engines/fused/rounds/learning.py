"""The algorithm's part of a round on a GPU: its noise, storing its steps, and its updates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import Rollout, Update
from packtune.engines.fused.algorithms.off_policy import OffPolicy
from packtune.engines.fused.backends.updates import Round
from packtune.engines.fused.device.transfers import to_host
from packtune.engines.fused.draws import ROUND_TURNS, PlacedDraws
from packtune.engines.fused.members import Member
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.replay.buffers import OtherGoals
from packtune.engines.fused.state import Tensors


class _Counts(NamedTuple):
    """What the host would know of each run, as [runs, 1]."""

    slot: Tensor
    key: Tensor
    turn: Tensor  # As in `CountedDraws`, of the round under way
    stored: Tensor
    stored_before: Tensor  # As that round began


class RoundLearning:
    """Does what `OffPolicy.update` does, with the same bits, but never waits for the device.

    How many steps a run has stored depends on its env's resets, so that count stays on the device
    until the iteration ends. The host knows only a bound, which tells it when no run learns yet.

    `noise` and `store` launch kernels on tensors at fixed addresses, for the caller to record.
    """

    def __init__(self, algorithm: OffPolicy[Any]) -> None:
        self._algorithm, self._params, self._replay = algorithm, algorithm.params, algorithm.replay
        self.held = algorithm.graphs.held(self)
        self._goals: OtherGoals | None = None
        # A graph holds the buffer's address. The plan has counted all of it from the start.
        self._replay.make_room(self._replay.capacity)

    def recorded(self, function: Callable[..., Any], what: str, *arguments: Any) -> Any:
        """Call a function of the state and of what is `held`, as a graph for these `arguments`."""
        bound, changing = functools.partial(function, *arguments), (self.state, self.held.trees)
        return self._algorithm.graphs.of(bound, changing, what, arguments)()

    def begin(self, members: Sequence[Member], state: Tensors, numbers: Numbers) -> None:
        """Put all that an iteration needs on the device, and draw the policy's noise for it."""
        algorithm, params, held = self._algorithm, self._params, self.held
        self._members, self.state, self._given_numbers = members, state, numbers
        device = algorithm.setup.device
        rows = [(m.slot, m.stream_key, m.iterations, m.stored, m.stored) for m in members]
        counts = held.upload("counts", np.array(rows, np.int64).T[..., None].copy(), device)
        self._counts, self._numbers = _Counts(*counts), held.put("numbers", numbers)
        settings = [algorithm.round_settings(each) for each in members]
        table = held.upload("settings", np.array(settings, np.float64).T[..., None].copy(), device)
        self._settings = dict(zip(algorithm.round_setting_names, table, strict=True))
        turns = self._counts.turn + torch.arange(params.rounds, device=device) * ROUND_TURNS
        self.draws = PlacedDraws(device, self._counts.key, turns)
        """Gives the numbers of all of the iteration's rounds at once."""
        held.put("noise", algorithm.draw_exploration(self.draws, members, params.round_length))
        held.upload("step", np.zeros(1, np.int64), device)
        self._most_stored = max(each.stored for each in members)
        are_learning = zip(members, algorithm.is_learning(members), strict=True)
        self._do_all_learn = all(does for member, does in are_learning if member.active)
        self._statistics: Tensor | None = None

    def noise(self, steps: int) -> Tensor:
        """As `draw_noise`, for the next `steps` that are stored."""
        held, stored = self.held, self._counts.stored_before
        places = held["step"]
        if steps > 1:
            places = places + torch.arange(steps, device=places.device)
        drawn = held["noise"].index_select(1, places)
        return self._algorithm.exploration(drawn, stored, self._settings)

    def store(self, rollout: Rollout, ends_round: bool) -> None:
        """Store some of a round's steps. Its last also move the targets, and draw its samples."""
        algorithm, counts, held = self._algorithm, self._counts, self.held
        steps, whole, real = algorithm.whole_steps(self.state, rollout, self._numbers)
        self._replay.add_on_device(counts.slot, counts.stored, whole, real)
        held["step"].add_(rollout.real.shape[1])
        if self._replay.follows_episodes:
            held.put("ends", algorithm.ends_of(steps, rollout))
        if not ends_round:
            return
        if interval := self._params.target_network_update_freq:
            passed = counts.stored // interval - counts.stored_before // interval
            algorithm.move_targets(self.state, (1 - (1 - self._settings["tau"]) ** passed).float())
        draws = PlacedDraws(counts.key.device, counts.key, counts.turn)
        held.put("samples", algorithm.draw_samples(draws, self._members))
        held.put("update", torch.zeros_like(held["step"]))
        counts.turn.add_(ROUND_TURNS)
        counts.stored_before.copy_(counts.stored)

    def ends(self) -> list[np.ndarray]:
        """Where the latest stored steps ended episodes, if the replay `follows_episodes`."""
        return [each.copy() for each in to_host(*self.held["ends"])]

    def follow(self, ends: Sequence[Sequence[np.ndarray]]) -> None:
        """Hand a round's `ends` to such a replay, which works on the host."""
        joined = [np.concatenate(each, axis=1) for each in zip(*ends, strict=True)]
        for member, count in zip(self._members, joined[0].sum(axis=(1, 2)).tolist(), strict=True):
            member.stored += count
        self._algorithm.follow_episodes(self._members, joined, self._given_numbers)
        if goals := self._replay.goals_to_sample(self._members):
            waiting = self.held.upload("waiting", goals.waiting, self._algorithm.setup.device)
            self._goals = goals._replace(waiting=waiting)

    def learn(self, number: int) -> None:
        """Take the updates of the round with this number, once its steps are stored."""
        algorithm, params = self._algorithm, self._params
        self._most_stored += params.round_length * params.num_envs_per_env_runner
        if self._most_stored < algorithm.learning_starts:
            return
        if not self._do_all_learn:
            self.recorded(self._keep_state, "the warm-up's copy")
        for update in range(number * params.gradient_steps, (number + 1) * params.gradient_steps):
            self.recorded(self._update, "the update", moves := algorithm.moves_actor(update))
        self._statistics = self.held["statistics", moves]
        if not self._do_all_learn:
            self.recorded(self._restore_idle_runs, "the warm-up")

    def _update(self, moves_actor: bool) -> None:
        held, counts, replay = self.held, self._counts, self._replay
        drawn, noise = (each.index_select(1, held["update"]) for each in held["samples"])
        held["update"].add_(1)
        spans = torch.cat([counts.slot * replay.rows, counts.stored.clamp(1, replay.capacity)], 1)
        (batch,) = Round(
            replay.stored, spans, drawn, noise, np.empty(0), [moves_actor], self._goals
        ).minibatches()
        statistics = self._algorithm.step(self.state, moves_actor, batch, self._numbers)
        held.put(("statistics", moves_actor), statistics)

    def _keep_state(self) -> None:
        self.held.put("kept", self.state)

    def _restore_idle_runs(self) -> None:
        learns = self._counts.stored[:, 0] >= self._algorithm.learning_starts
        kept = self.held["kept"]
        for name, new in self.state.items():
            new.copy_(torch.where(learns.view(-1, *[1] * (new.dim() - 1)), new, kept[name]))

    def finish(self) -> Update:
        """Wait for the device, and bring the members' counts up to date."""
        (counts,) = to_host(self._counts.stored[:, 0])
        for member, count in zip(self._members, counts.tolist(), strict=True):
            member.stored = count
        return self._algorithm.report(self._members, self.state, self._statistics)
