"""Greedy evaluation on envs of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from packtune.search_spaces.parameters import Params
from packtune.sweeps.devices import DTYPES
from packtune.sweeps.engines.fused import normalisers
from packtune.sweeps.engines.fused.distributions import Distribution
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.model import Model
from packtune.sweeps.engines.fused.optimiser import Tensors
from packtune.sweeps.engines.fused.stack_envs import StackEnvs
from packtune.sweeps.engines.fused.transfers import to_device, to_host
from packtune.sweeps.seeding import Stream
from packtune.sweeps.videos import MAX_FRAMES, frame_of

_STEPS_AT_A_TIME = 32


class Evaluation(NamedTuple):
    """`frames` show the first episode of the first env, where a video is wanted."""

    score: float
    frames: Sequence[np.ndarray]


def quotas(params: Params) -> np.ndarray:
    """The episodes that each env plays. Taking the first to finish would favour short ones."""
    episodes = params["evaluation_duration"]
    envs = min(params["evaluation_num_envs"] or episodes, episodes)
    return (episodes + np.arange(envs)) // envs


class Evaluator:
    """Every evaluation of a run starts from the same env seeds, and touches no training stream.

    A greedy policy can keep an episode going for ever. So an env stops after
    `evaluation_max_steps` for each episode of its quota, and the one under way counts as it stands.
    """

    def __init__(
        self, params: Params, model: Model, distribution: Distribution, envs: StackEnvs
    ) -> None:
        self._model, self._distribution, self._envs = model, distribution, envs
        self._quotas, self._films = quotas(params), params["evaluation_video"]
        self._limits = params["evaluation_max_steps"] * self._quotas
        self._dtype = DTYPES[params["inference_precision"]]

    @torch.no_grad()
    def evaluate(self, trained: list[Lane], due: list[bool], training: Tensors) -> list[Evaluation]:
        """Of use for the lanes that are due. A lane whose env fails gets the failure."""
        lanes = [
            Lane(lane.run, active=wanted, env_stream=Stream.EVALUATION)
            for lane, wanted in zip(trained, due, strict=True)
        ]
        try:
            return self._play(lanes, training)
        finally:
            for lane, original in zip(lanes, trained, strict=True):
                original.failure = original.failure or lane.failure
                lane.close()

    def _play(self, lanes: list[Lane], training: Tensors) -> list[Evaluation]:
        device, moments = training["weights"].device, training.get("observation_moments")
        opened = [self._envs.open(lane) for lane in lanes]
        state = {n: to_device(np.stack([each[n] for each in opened]), device) for n in opened[0]}
        shape = len(lanes), len(self._quotas)
        totals, finished, begun = np.zeros(shape), np.zeros(shape, int), np.ones(shape, int)
        resetting, frames = np.zeros(shape, bool), [[] for _ in lanes]  # type: ignore[var-annotated]
        policy = self._model.policy(training["weights"].to(self._dtype))
        current, greedy = state["observation"], torch.zeros((), device=device)
        for first in range(0, self._limits.max(), _STEPS_AT_A_TIME):
            state["done"], shown = to_device(resetting, device), []
            self._envs.begin(lanes, state, self._envs.noise(lanes, _STEPS_AT_A_TIME))
            for step in range(_STEPS_AT_A_TIME):
                if self._films:
                    shown.append(current[:, 0].clone())
                if moments is not None:
                    current = normalisers.normalised_observations(moments, current)
                actions = self._distribution.sample(policy(current).float(), greedy)
                current = self._envs.step(step, self._distribution.for_env(actions))
            rewards, _, done, *seen = to_host(*self._envs.finish(state), *shown)
            for step in range(_STEPS_AT_A_TIME):
                if self._films and first + step < min(MAX_FRAMES, self._limits[0]):
                    for lane in np.flatnonzero(finished[:, 0] == 0):
                        frames[lane].append(frame_of(seen[step][lane], self._envs.facts))
                counts = (finished < self._quotas) & (first + step < self._limits) & ~resetting
                totals += np.where(counts, rewards[:, step], 0)
                begun = np.where(counts, finished + 1, begun)
                resetting = done[:, step] & ~resetting
                finished += counts & resetting
            over = (finished == self._quotas).all(axis=1)
            if all(over[i] or not lane.active or lane.failure for i, lane in enumerate(lanes)):
                break
        scores = (totals.sum(axis=1) / begun.sum(axis=1)).tolist()
        return [Evaluation(*each) for each in zip(scores, frames, strict=True)]
