"""A stack's Gymnasium envs: a vector env for each run, whose stream and faults are its own."""

import contextlib
import io
import pickle
import time
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium.utils import EzPickle
from torch import Tensor
from torch.utils._pytree import tree_map

from packtune.algorithms.common import AlgorithmParams
from packtune.engines.fused.members import Member
from packtune.engines.fused.sampling.steps import InfoDefaults, Steps
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.fused.transfers import to_device
from packtune.engines.seeding import derived_seed
from packtune.envs.arcade import is_arcade
from packtune.envs.building import EnvBuilder
from packtune.envs.flat import EnvFailure, FlatEnvs, call_env
from packtune.envs.joining import joined
from packtune.envs.spaces import facts_of
from packtune.envs.stalls import StallWatch
from packtune.store.checkpoints import unpickled


class _StatePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):
            raise pickle.PicklingError("this env pickles its arguments, not its state")
        return super().reducer_override(value)


class HostEnvs:
    """`StackEnvs` for envs that step in numpy. A run whose env fails gives blanks from then on."""

    on_device = False

    def __init__(
        self,
        builder: EnvBuilder,
        params: AlgorithmParams,
        count: int,
        device: torch.device,
        watch: StallWatch,
    ) -> None:
        self._builder, self._device, self._watch = builder, device, watch
        sample = call_env(watch, "", builder.vector, 1)
        self.action_space = sample.single_action_space
        self.facts = facts_of(sample.single_observation_space, self.action_space)
        call_env(watch, "", sample.close)
        self._count, self._threads = count, params.num_env_threads
        self._uint8 = self.facts.keeps_uint8(params.model)
        self._blank = np.zeros((count, self.facts.observation_size), "u1" if self._uint8 else "f4")
        self._blank_info: Arrays = {}
        self.seconds = 0.0

    def read_info(self, defaults: InfoDefaults) -> None:
        self._blank_info = {name: np.stack([each] * self._count) for name, each in defaults.items()}

    def _attach(self, member: Member, make: Any, *arguments: Any) -> FlatEnvs:
        inner = call_env(self._watch, member.run.key, make, *arguments)
        member.envs = FlatEnvs(inner, self._watch, member.run.key, self._uint8)
        return member.envs

    def open(self, member: Member) -> Arrays:
        arrays = {name: blank.copy() for name, blank in self._blank_info.items()}
        arrays |= {"observation": self._blank.copy(), "done": np.zeros(self._count, bool)}
        try:
            if member.active:
                envs = self._attach(member, self._builder.vector, self._count, self._threads)
                seed = derived_seed(member.run.seed, member.env_stream, member.steps)
                arrays["observation"][:], info = envs.reset(seed=seed)
                for name in self._blank_info.keys() & info.keys():
                    arrays[name][:] = info[name]
        except EnvFailure as failure:
            member.failure = str(failure)
        return arrays

    def reopen(self, member: Member, saved: bytes) -> None:
        self._attach(member, unpickled, saved)

    def save(self, member: Member) -> bytes | None:
        assert member.envs is not None
        content = io.BytesIO()
        try:
            _StatePickler(content).dump(member.envs.inner)
        except Exception:
            return None
        return content.getvalue()

    def is_movable(self, member: Member) -> bool:
        """A game is restored by playing its actions again, which is too slow."""
        if is_arcade(self._builder.reference) or (saved := self.save(member)) is None:
            return False
        with contextlib.closing(Member(member.run)) as copy, contextlib.suppress(EnvFailure):
            self.reopen(copy, saved)
            return True
        return False

    def noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """These envs draw for themselves."""
        return torch.empty(steps, 0)

    def begin(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> None:
        self._playing = [(row, each, each.envs) for row, each in enumerate(members) if each.envs]
        self._joined = joined([envs.inner for _, _, envs in self._playing])
        rows = [row for row, _, _ in self._playing]
        self._rows = slice(None) if len(rows) == len(members) else rows
        self._observations = np.stack([self._blank] * len(members))
        shape = len(members), len(noise), self._count
        self._rewards = np.zeros(shape)
        self._terminated, self._truncated = np.zeros((2, *shape), bool)
        self._info = {
            name: np.broadcast_to(blank, shape[:2] + blank.shape).copy()
            for name, blank in self._blank_info.items()
        }
        self.seconds = 0.0

    def step(self, step: int, actions: Tensor) -> Tensor:
        chosen, began = actions.cpu().numpy(), time.perf_counter()
        if self._joined:
            self._note(self._rows, step, self._joined.step(chosen[self._rows]))
        for row, member, envs in () if self._joined else self._playing:
            try:
                if not member.failure:
                    *results, info = envs.step(chosen[row])
                    self._note(row, step, results)
                    for name, values in self._info.items():
                        values[row, step] = info.get(name, self._blank_info[name])
            except EnvFailure as failure:
                member.failure = str(failure)
        self.seconds += time.perf_counter() - began
        return to_device(self._observations, self._device)

    def _note(self, rows: Any, step: int, results: Sequence[np.ndarray]) -> None:
        (
            self._observations[rows],
            self._rewards[rows, step],
            self._terminated[rows, step],
            self._truncated[rows, step],
        ) = results

    def signals(self, step: int, names: Sequence[str]) -> Tensors:
        known = {name: values[:, step] for name, values in self._info.items()}
        known["done"] = self._terminated[:, step] | self._truncated[:, step]
        return {name: to_device(known[name], self._device) for name in names}

    def finish(self, state: Tensors) -> Steps:
        if self._joined:
            self._joined.part()
        arrays = self._rewards, self._terminated, self._truncated, self._info
        return Steps.following(state, *tree_map(lambda each: to_device(each, self._device), arrays))
