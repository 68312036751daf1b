"""The samplers that act in the C kernels, on the very arrays that envs on the host write.

For a small net, the torch calls of a step would cost far more than its arithmetic.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import FusedAlgorithm, Rollout, Update
from packtune.engines.fused.algorithms.off_policy import OffPolicy
from packtune.engines.fused.algorithms.policy_gradient import PolicyGradient
from packtune.engines.fused.backends.c.binding import CBackend
from packtune.engines.fused.backends.c.nets import KernelNet
from packtune.engines.fused.backends.c.replay import CReplayBackend
from packtune.engines.fused.backends.c.structs import address, struct
from packtune.engines.fused.device.transfers import PhaseClock
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.steps import Outcomes
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.module import ModuleNet
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.replay.buffers import Ends
from packtune.engines.fused.sampling.in_torch import StepSampler
from packtune.engines.fused.state import MOMENTS, Tensors
from packtune.envs.spaces.actions import axes_of
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.run_envs import FINAL, StepArrays


def _kernel_can_act(algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
    params = algorithm.params
    is_plain = params.inference_precision == "fp32" and params.cuda_graphs is not True
    return is_plain and isinstance(algorithm.backend, CBackend) and not source.on_device


class KernelSampler(StepSampler):
    """Samples for an on-policy algorithm, in one call of backends/c/acting.h a step."""

    algorithm: PolicyGradient[Any]

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        return _kernel_can_act(algorithm, source) and type(algorithm).act is PolicyGradient.act

    def play(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> Rollout:
        net, params, steps = self.algorithm.net, self.algorithm.params, noise.shape[1]
        assert isinstance(net, KernelNet)
        action_space = self.algorithm.setup.action_space
        seen = self.envs.begin_in_place(members, state, steps)
        (runs, envs, features), entries = seen.shape, net.struct.choices + net.struct.axes
        # A shared module's values come with its policy, which saves the update a pass.
        keeps_value = (
            isinstance(net, ModuleNet) and net.struct.towers == 1 and params.precision == "fp32"
        )
        outputs = net.struct.outputs + net.struct.free_outputs + keeps_value
        batch = {
            "observations": seen.new_empty(runs, steps + 1, envs, features),
            "outputs": torch.empty(runs, outputs, steps, envs),
            "actions": torch.empty(runs, entries, steps, envs),
        }
        env_actions = np.empty((runs, envs, entries), np.float32)
        acting = struct(
            "Acting",
            runs=runs,
            envs=envs,
            steps=steps,
            entry=seen.element_size(),
            keeps_value=keeps_value,
            weights=state["weights"],
            noise=noise.contiguous(),
            bounds=np.array(axes_of(action_space, params.scale_actions), np.float32),
            seen=seen,
            mask=self.envs.latest.info[MASK] if params.action_mask else None,
            moments=state.get(MOMENTS),
            env_actions=env_actions,
            **batch,
        )
        act, advance, scratch = net.kernel.act, self.envs.advance, address(net.scratch)
        for step in range(steps):
            act(net.struct, scratch, acting, step)
            advance(step, env_actions)
        self.computed_in, self.env_seconds = torch.float32, self.envs.seconds
        return self._finish(state, seen, **batch)


class _EndsOfRound:
    """Notes where episodes end in each round, for a replay that `follows_episodes`.

    `latest` is where the envs write each step, and `done` is the kernel's flag of the last one.
    """

    def __init__(
        self, latest: StepArrays, done: Tensor, steps: int, info_names: Iterable[str]
    ) -> None:
        self._done, sources = done.numpy(), {name: latest.info[name] for name in info_names}

        def for_each_step(each: np.ndarray) -> np.ndarray:
            return np.empty((len(each), steps, *each.shape[1:]), each.dtype)

        real, terminated, ended = (for_each_step(self._done) for _ in range(3))
        self.ends = Ends(real, terminated, ended, {n: for_each_step(x) for n, x in sources.items()})
        self._copies = [(terminated, latest.outcomes["terminated"]), (ended, self._done)]
        self._copies += [(self.ends.info[name], each) for name, each in sources.items()]
        self._is_real = ~self._done

    def note(self, step: int) -> None:
        """Called once the kernel has stored a step."""
        self.ends.real[:, step], self._is_real = self._is_real, ~self._done
        for kept, source in self._copies:
            kept[:, step] = source


class ReplayKernelSampler(StepSampler):
    """Explores and fills the replay buffers of an off-policy algorithm, in backends/c/collecting.h.

    It builds no rollout: a round may be a single step, which would cost more than its update.
    """

    algorithm: OffPolicy[Any]

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        if not (isinstance(algorithm, OffPolicy) and _kernel_can_act(algorithm, source)):
            return False
        return algorithm.params.n_step == 1 and not algorithm.params.terminal_on_life_loss

    def iterate(
        self, members: Sequence[Member], state: Tensors, numbers: Numbers, clock: PhaseClock
    ) -> tuple[Update, Outcomes]:
        algorithm, envs, params = self.algorithm, self.envs, self.algorithm.params
        backend, replay, length = algorithm.backend, algorithm.replay, params.round_length
        assert isinstance(backend, CReplayBackend)
        seen, net = envs.begin_in_place(members, state, params.rollout_length), backend.net.struct
        stored = np.array([member.stored for member in members], np.int64)
        replay.make_room(int(stored.max()) + params.rollout_length * seen.shape[1])
        env_actions = np.empty((*seen.shape[:2], net.choices + net.axes), np.float32)
        done, trail = state["done"].clone(), None
        if replay.follows_episodes:
            trail = _EndsOfRound(envs.latest, done, length, replay.info_defaults)
        collecting = struct(
            "Collecting",
            algorithm=backend.algorithm_number,
            clip_rewards=params.clip_rewards,
            runs=len(members),
            envs=seen.shape[1],
            capacity=replay.capacity,
            rows=replay.rows,
            columns=replay.stored.table.shape[2],
            entry=seen.element_size(),
            net=net,
            weights=state["weights"],
            bounds=np.array(axes_of(algorithm.setup.action_space), np.float32),
            gamma=numbers.gamma,
            reward_scale=numbers.reward_scale,
            seen=seen,
            final=envs.latest.info.get(FINAL),
            mask=envs.latest.info.get(MASK),
            outcomes=envs.latest.outcomes.view(np.uint8),
            slots=np.array([member.slot for member in members], np.int64),
            stored=stored,
            done=done,
            acted_on=torch.empty_like(seen),
            actions=np.empty_like(env_actions),
            env_actions=env_actions,
            scratch=backend.acting_scratch,
            **replay.stored._asdict(),
        )
        for number in range(params.rounds):
            for member in members:
                member.round = number
            stored_before = stored.tolist()
            noise = algorithm.draw_noise(members, length).contiguous()
            collecting.noise = address(noise)
            collecting.steps, collecting.noises = noise.shape[1:3]
            for step in range(length):
                backend.kernel.explore(collecting, step)
                envs.advance(number * length + step, env_actions)
                backend.kernel.store(collecting)
                if trail:
                    trail.note(step)
            for member, count in zip(members, stored.tolist(), strict=True):
                member.stored = count
            if trail:
                replay.follow(members, trail.ends, numbers)
            clock.ended("sample")
            statistics = algorithm.learn(members, state, stored_before, numbers)
            clock.ended("learn")
        clock.add("env", envs.seconds)
        state["observation"].copy_(seen)
        self.computed_in, outcomes = torch.float32, envs.finish(state).outcomes(envs.facts)
        return algorithm.report(members, state, statistics), outcomes
