"""Features that react to a run's finished episodes: `adaptive_gamma` and `restore_best`.

Another such feature is a subclass of `EpisodeHook`, and an entry in `HOOKS`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from packtune.engines.fused.members import Member
from packtune.engines.fused.state import Arrays, Tensors, policy_names
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.store.runs.scores import Episode

WINDOW = 100
GAMMA_MOMENTUM, HORIZON_PERCENTILE, HORIZONS = 0.98, 80, 3
_BEST = "best_"


class EpisodeHook:
    """Is called by a stack around each iteration, if any of its runs wants the hook.

    A hook keeps a run's plain values in `Member.experience` and its tensors in the stack's state.
    Checkpoints hold both, so their names never change.
    """

    def is_wanted(self, params: StackableParams) -> bool:
        raise NotImplementedError

    def initial_experience(self, params: StackableParams) -> dict[str, Any]:
        return {}

    def initial_state(self, arrays: Arrays) -> Arrays:
        """Its own entries of a new run's state, given the others."""
        return {}

    def before_iteration(
        self, members: Sequence[Member], state: Tensors, numbers: dict[str, np.ndarray]
    ) -> None:
        """It may change `numbers`, each run's hyperparameters for this iteration, in place."""

    def after_iteration(
        self, member: Member, episodes: Sequence[Episode], state: Tensors, row: int
    ) -> dict[str, float]:
        """Take in the episodes that a run has just finished. Returns columns for its history."""
        raise NotImplementedError

    def final_policy(self, member: Member, state: Tensors) -> Tensors:
        """The state to read a run's policy from, for its policy file and its final evaluation."""
        return state


class AdaptiveGamma(EpisodeHook):
    """Moves gamma towards 1 - 1 / (3 h), where h is the length of most successful episodes.

    An episode succeeds if it reaches `max_return` or, without one, the highest return so far.
    """

    def is_wanted(self, params: StackableParams) -> bool:
        return params.adaptive_gamma

    def initial_experience(self, params: StackableParams) -> dict[str, Any]:
        return {"gamma": params.gamma, "top_return": None, "top_lengths": []}

    def before_iteration(
        self, members: Sequence[Member], state: Tensors, numbers: dict[str, np.ndarray]
    ) -> None:
        rows = [row for row, member in enumerate(members) if member.params.adaptive_gamma]
        numbers["gamma"][rows] = [members[row].experience["gamma"] for row in rows]

    def after_iteration(
        self, member: Member, episodes: Sequence[Episode], state: Tensors, row: int
    ) -> dict[str, float]:
        kept, max_return = member.experience, member.params.max_return
        gamma, top, lengths = kept["gamma"], kept["top_return"], kept["top_lengths"]
        for episode_return, length in episodes:
            if max_return is None and (top is None or episode_return > top):
                top, lengths = episode_return, []
            if episode_return >= (top if max_return is None else max_return):
                lengths.append(length)
        kept["top_return"], kept["top_lengths"] = top, lengths[-WINDOW:]
        if lengths:
            horizon = float(np.percentile(lengths[-WINDOW:], HORIZON_PERCENTILE))
            target = 1 - 1 / (HORIZONS * horizon)
            kept["gamma"] = GAMMA_MOMENTUM * gamma + (1 - GAMMA_MOMENTUM) * target
        return {"discount": gamma}


class RestoreBest(EpisodeHook):
    """Keeps a copy of the policy that was sampling when a run's 100-episode mean was highest."""

    def is_wanted(self, params: StackableParams) -> bool:
        return params.restore_best

    def initial_experience(self, params: StackableParams) -> dict[str, Any]:
        return {"returns": [], "best_score": None}

    def initial_state(self, arrays: Arrays) -> Arrays:
        return {_BEST + name: arrays[name] for name in policy_names(arrays)}

    def before_iteration(
        self, members: Sequence[Member], state: Tensors, numbers: dict[str, np.ndarray]
    ) -> None:
        self._sampling = {name: state[name].clone() for name in policy_names(state)}

    def after_iteration(
        self, member: Member, episodes: Sequence[Episode], state: Tensors, row: int
    ) -> dict[str, float]:
        kept = member.experience
        kept["returns"] = returns = (kept["returns"] + [each[0] for each in episodes])[-WINDOW:]
        if len(returns) < WINDOW:
            return {}
        score = sum(returns) / WINDOW
        if kept["best_score"] is None or score > kept["best_score"]:
            kept["best_score"] = score
            for name, tensor in self._sampling.items():
                state[_BEST + name][row] = tensor[row]
        return {"best_score": kept["best_score"]}

    def final_policy(self, member: Member, state: Tensors) -> Tensors:
        if member.experience["best_score"] is None:
            return state
        return {name: state[_BEST + name] for name in policy_names(state)}


HOOKS: list[type[EpisodeHook]] = [AdaptiveGamma, RestoreBest]
