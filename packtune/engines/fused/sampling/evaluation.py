"""Evaluates the greedy policies of a stack's runs, on envs that training does not use."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from packtune.algorithms.stackable import StackableParams
from packtune.engines.fused.algorithms.base import FusedAlgorithm
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import normalised_observations
from packtune.engines.fused.sampling.acting import EnvsAndMemory
from packtune.engines.fused.sampling.steps import StackEnvs
from packtune.engines.fused.state import MOMENTS, Tensors
from packtune.engines.fused.transfers import to_device, to_host
from packtune.engines.precision import DTYPES
from packtune.engines.seeding import Stream
from packtune.envs.videos import MAX_FRAMES, frame_of

_STEPS_AT_A_TIME = 32


class Evaluation(NamedTuple):
    """One run's mean evaluation return, and its video if one is wanted.

    `frames` show the first episode of the first env.
    """

    score: float
    frames: Sequence[np.ndarray]


def episode_quotas(params: StackableParams) -> np.ndarray:
    """How many episodes each evaluation env plays.

    The numbers are fixed beforehand, since taking the first to finish would favour short episodes.
    """
    episodes = params.evaluation_duration
    envs = min(params.evaluation_num_envs or episodes, episodes)
    return (episodes + np.arange(envs)) // envs


class Evaluator(EnvsAndMemory):
    """Scores the greedy policy of each run of a stack.

    Every evaluation of a run starts from the same env seeds, and touches no training stream.

    A greedy policy can keep an episode going for ever. So an env stops after
    `evaluation_max_steps` for each episode of its quota, and the one under way counts as it stands.
    """

    def __init__(
        self, params: StackableParams, algorithm: FusedAlgorithm[Any], envs: StackEnvs
    ) -> None:
        super().__init__(algorithm, envs)
        self._quotas, self._films = episode_quotas(params), params.evaluation_video
        self._limits = params.evaluation_max_steps * self._quotas
        self._dtype = DTYPES[params.inference_precision]

    @torch.no_grad()
    def evaluate(
        self, trained: list[Member], due: list[bool], training: Tensors
    ) -> list[Evaluation]:
        """Evaluate the runs that are `due`.

        Returns a result for each row, which means something only where it is `due`. A run whose
        evaluation env fails is marked as failed.
        """
        members = [
            Member(member.run, active=wanted, env_stream=Stream.EVALUATION)
            for member, wanted in zip(trained, due, strict=True)
        ]
        try:
            return self._play(members, training)
        finally:
            for member, original in zip(members, trained, strict=True):
                original.failure = original.failure or member.failure
                member.close()

    def _play(self, members: list[Member], training: Tensors) -> list[Evaluation]:
        device, moments = training["weights"].device, training.get(MOMENTS)
        opened = [self.start_envs(member) for member in members]
        state = {n: to_device(np.stack([each[n] for each in opened]), device) for n in opened[0]}
        shape = len(members), len(self._quotas)
        totals, finished, begun = np.zeros(shape), np.zeros(shape, int), np.ones(shape, int)
        frames: list[list[np.ndarray]] = [[] for _ in members]
        net = self._algorithm.acting_net(training["weights"].to(self._dtype))
        memory = self.memory(state)
        for first in range(0, self._limits.max(), _STEPS_AT_A_TIME):
            current = self.begin(members, state, self._envs.noise(members, _STEPS_AT_A_TIME))
            for member in members:
                member.iterations += 1  # Moves a counter-based stream on.
            shown = []
            for step in range(_STEPS_AT_A_TIME):
                if self._films:
                    shown.append(current.observation[:, 0].clone())
                if moments is not None:
                    normalised = normalised_observations(moments, current.observation)
                    current = current._replace(observation=normalised)
                current = self.step(
                    step, self._algorithm.act(net, current, memory, None).env_actions
                )
            state["observation"], steps = current.observation, self._envs.finish(state)
            rewards, done, is_reset, *seen = to_host(
                steps.scores, steps.done, steps.is_reset, *shown
            )
            for step in range(_STEPS_AT_A_TIME):
                if self._films and first + step < min(MAX_FRAMES, self._limits[0]):
                    for row in np.flatnonzero(finished[:, 0] == 0):
                        frames[row].append(frame_of(seen[step][row], self._envs.facts))
                counts = (
                    (finished < self._quotas) & (first + step < self._limits) & ~is_reset[:, step]
                )
                totals += np.where(counts, rewards[:, step], 0)
                begun = np.where(counts, finished + 1, begun)
                finished += counts & done[:, step]
            over = (finished == self._quotas).all(axis=1)
            if all(
                over[i] or not member.active or member.failure for i, member in enumerate(members)
            ):
                break
        scores = (totals.sum(axis=1) / begun.sum(axis=1)).tolist()
        return [Evaluation(*each) for each in zip(scores, frames, strict=True)]
