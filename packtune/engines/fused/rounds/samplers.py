"""The samplers of DQN, SAC and TD3 on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import FusedAlgorithm, Update
from packtune.engines.fused.algorithms.off_policy import OffPolicy
from packtune.engines.fused.device.transfers import PhaseClock
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.steps import Outcomes, PolicyInput
from packtune.engines.fused.members import Member
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.rounds.learning import RoundLearning
from packtune.engines.fused.rounds.stepping import stepping_for
from packtune.engines.fused.sampling.base import Sampler
from packtune.engines.fused.sampling.beside_gpu import CpuSampler, HalvedSampler
from packtune.engines.fused.sampling.in_torch import StepSampler
from packtune.engines.fused.state import Tensors
from packtune.engines.precision import DTYPES
from packtune.envs.stepping.metrics import METRICS

_LONG_ROUND = 16


def _has_rounds_on_gpu(algorithm: FusedAlgorithm[Any]) -> bool:
    is_off_policy = isinstance(algorithm, OffPolicy) and algorithm.has_usual_rounds()
    return is_off_policy and algorithm.setup.on_gpu_path


class RoundSampler(StepSampler):
    """Takes a step as one graph that acts, the envs' step, and one graph that stores it.

    Each of the round's updates is one more. The host waits only for the actions of envs that lie
    there, and for the ends of episodes under hindsight.
    """

    algorithm: OffPolicy[Any]

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        return _has_rounds_on_gpu(algorithm)

    def __init__(self, algorithm: OffPolicy[Any], source: EnvSource) -> None:
        super().__init__(algorithm, source)
        self._learning = RoundLearning(algorithm)
        self._stepping = stepping_for(self.envs, self._learning)

    def iterate(
        self, members: Sequence[Member], state: Tensors, numbers: Numbers, clock: PhaseClock
    ) -> tuple[Update, Outcomes]:
        learning, stepping, rounds = self._learning, self._stepping, self._params.rounds
        length, follows = self._params.round_length, self.algorithm.replay.follows_episodes
        learning.begin(members, state, numbers)
        stepping.begin(members, rounds, length)
        played = []
        for number in range(rounds):
            ends = []
            for step in range(length):
                with torch.no_grad():
                    learning.recorded(self._choose_actions, "acting")
                    stepping.step(number * length + step, learning.held["decision"].env_actions)
                    played.append(learning.recorded(self._store, "storing", step + 1 == length))
                ends += [learning.ends()] if follows else []
            if follows:
                learning.follow(ends)
            clock.ended("sample")
            learning.learn(number)
            clock.ended("learn")
        if (seconds := stepping.finish()) is not None:
            clock.add("env", seconds)
        return learning.finish(), _unpacked(played)

    def _choose_actions(self) -> None:
        learning, state = self._learning, self._learning.state
        net = self.algorithm.acting_net(
            state["weights"].to(DTYPES[self._params.inference_precision])
        )
        seen = PolicyInput(state["observation"], {name: state[name] for name in self._signal_names})
        decision = self.algorithm.act(net, seen, self.memory(state), learning.noise(1)[:, 0])
        self.computed_in = decision.outputs.dtype
        learning.held.put("decision", decision)
        # The envs' step overwrites these in the state.
        learning.held.put("info", {name: state[name][:, None] for name in self._info_names})

    def _store(self, ends_round: bool) -> tuple[Tensor, Tensors]:
        """Returns the step's `Outcomes`, packed so that one copy takes them out of the graph."""
        held, state = self._learning.held, self._learning.state
        observation, steps = self._stepping.arrived()
        observations = torch.stack([state["observation"], observation], dim=1)
        state["observation"].copy_(observation)
        outputs, actions = (each[:, :, None] for each in held["decision"][:2])
        rollout = self._rollout(held["info"], steps, observations, outputs, actions)
        self._learning.store(rollout, ends_round)
        *columns, metrics, _ = rollout.outcomes
        return torch.stack([each.double() for each in columns]), metrics


def _unpacked(played: Sequence[tuple[Tensor, Tensors]]) -> Outcomes:
    rewards, done, real, scores = torch.cat([packed for packed, _ in played], dim=2)
    metrics = {METRICS: torch.cat([x[METRICS] for _, x in played], 1)} if played[0][1] else {}
    return Outcomes(rewards, done.bool(), real.bool(), scores, metrics)


class _WholeRounds(Sampler):
    """Leaves a round's steps to the `play` of another sampler, and stores and learns in graphs."""

    algorithm: OffPolicy[Any]

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        return _has_rounds_on_gpu(algorithm) and super().suits(algorithm, source)

    def __init__(self, algorithm: OffPolicy[Any], source: EnvSource) -> None:
        super().__init__(algorithm, source)
        self._learning = RoundLearning(algorithm)

    def iterate(
        self, members: Sequence[Member], state: Tensors, numbers: Numbers, clock: PhaseClock
    ) -> tuple[Update, Outcomes]:
        learning, outcomes = self._learning, []
        learning.begin(members, state, numbers)
        for number in range(self._params.rounds):
            with torch.no_grad():
                noise = learning.recorded(learning.noise, "exploring", self._params.round_length)
                rollout = self.play(members, state, noise)
                held = learning.held.put("rollout", rollout)
                learning.recorded(lambda: learning.store(held, True), "storing")  # noqa: B023
            if self.algorithm.replay.follows_episodes:
                learning.follow([learning.ends()])
            clock.ended("sample")
            learning.learn(number)
            clock.ended("learn")
            clock.add("env", self.env_seconds or 0)
            outcomes.append(rollout.outcomes)
        return learning.finish(), Outcomes.joined(outcomes)


class HalvedRoundSampler(_WholeRounds, HalvedSampler):
    """For envs that step in threads, such as Atari's."""


class CpuRoundSampler(_WholeRounds, CpuSampler):
    """For a small net, where a round has enough steps to pay for fetching the weights."""

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        return algorithm.params.round_length >= _LONG_ROUND and super().suits(algorithm, source)
