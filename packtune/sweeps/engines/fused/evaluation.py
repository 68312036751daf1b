"""Greedy evaluation on envs of its own."""

import numpy as np
import torch
from torch import Tensor

from packtune.search_spaces.parameters import Params
from packtune.sweeps.devices import DTYPES
from packtune.sweeps.engines.fused import normalisers
from packtune.sweeps.engines.fused.distributions import Distribution
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.mlp import StackedMlp
from packtune.sweeps.engines.fused.stack_envs import StackEnvs, Tensors
from packtune.sweeps.envs.episodes import EpisodeTally
from packtune.sweeps.seeding import Stream

_STEPS_AT_A_TIME = 32
# A greedy policy can keep an episode going for ever; its return is then the one so far.
MAX_EPISODE_STEPS = 27_000


class Evaluator:
    """Each env plays exactly one episode: taking the first to finish would favour short ones.

    Every evaluation of a run starts from the same env seeds, and touches no training stream.
    """

    def __init__(
        self, params: Params, model: StackedMlp, distribution: Distribution, envs: StackEnvs
    ) -> None:
        self._model, self._distribution, self._envs = model, distribution, envs
        self._episodes = params["evaluation_duration"]
        self._dtype = DTYPES[params["inference_precision"]]

    @torch.no_grad()
    def scores(self, trained: list[Lane], due: list[bool], training: Tensors) -> list[float]:
        """The mean return of each lane that is due. A lane whose env fails gets the failure."""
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

    def _play(self, lanes: list[Lane], training: Tensors) -> list[float]:
        device, moments = training["weights"].device, training.get("observation_moments")
        opened = [self._envs.open(lane) for lane in lanes]
        state: dict[str, Tensor] = {
            name: torch.from_numpy(np.stack([each[name] for each in opened])).to(device)
            for name in opened[0]
        }
        over = np.zeros((len(lanes), self._episodes), bool)
        state["done"] = torch.tensor(over, device=device)
        policy = self._model.policy(training["weights"].to(self._dtype))
        tally, current = EpisodeTally.empty(*over.shape), state["observation"]
        for _ in range(0, MAX_EPISODE_STEPS, _STEPS_AT_A_TIME):
            self._envs.begin(lanes, state, _STEPS_AT_A_TIME)
            for step in range(_STEPS_AT_A_TIME):
                if moments is not None:
                    current = normalisers.normalised_observations(moments, current)
                actions = self._distribution.sample(policy(current).float(), current.new_zeros(()))
                current = self._envs.step(step, self._distribution.for_env(actions))
            rewards, _, done = (
                each.cpu().numpy().swapaxes(0, 1) for each in self._envs.finish(state)
            )
            playing = ~(over | (done.cumsum(axis=0) - done > 0))
            tally.add(rewards, np.zeros_like(done), playing)
            over = over | done.any(axis=0)
            state["done"] = torch.tensor(done[-1], device=device)
            if all(
                over[i].all() or not lane.active or lane.failure for i, lane in enumerate(lanes)
            ):
                break
        return [float(returns.mean()) for returns in tally.returns]
