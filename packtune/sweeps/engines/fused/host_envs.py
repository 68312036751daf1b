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

from packtune.search_spaces.configs import Config
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.optimiser import Tensors
from packtune.sweeps.engines.fused.transfers import to_device
from packtune.sweeps.envs.arcade import is_arcade
from packtune.sweeps.envs.flat import EnvFailure, FlatEnvs, guarded
from packtune.sweeps.envs.joining import joined
from packtune.sweeps.envs.source import EnvSource, facts_of
from packtune.sweeps.seeding import derived_seed
from packtune.sweeps.stalls import StallWatch


class _StatePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):
            raise pickle.PicklingError("this env pickles its arguments, not its state")
        return super().reducer_override(value)


class HostEnvs:
    on_device = False

    def __init__(
        self, config: Config, count: int, source: EnvSource, device: torch.device, watch: StallWatch
    ) -> None:
        self._config, self._source, self._device, self._watch = config, source, device, watch
        sample = guarded(watch, "", source.vector, config.env_config, 1)
        self.action_space = sample.single_action_space
        self.facts = facts_of(sample.single_observation_space, self.action_space)
        guarded(watch, "", sample.close)
        self._count, self._uint8 = count, self.facts.keeps_uint8(config.params["model"])
        self._blank = np.zeros((count, self.facts.observation_size), "u1" if self._uint8 else "f4")
        self._counts_lives = config.params["terminal_on_life_loss"]
        self.seconds = 0.0

    def _attach(self, lane: Lane, make: Any, *arguments: Any) -> FlatEnvs:
        inner = guarded(self._watch, lane.run.key, make, *arguments)
        lane.envs = FlatEnvs(inner, self._watch, lane.run.key, self._uint8)
        return lane.envs

    def open(self, lane: Lane) -> dict[str, np.ndarray]:
        observation, lives = self._blank.copy(), np.zeros(self._count, np.int64)
        try:
            if lane.active:
                config, threads = self._config, self._config.params["num_env_threads"]
                envs = self._attach(
                    lane, self._source.vector, config.env_config, self._count, threads
                )
                seed = derived_seed(lane.run.seed, lane.env_stream, lane.steps)
                observation[:], info = envs.reset(seed=seed)
                lives[:] = info.get("lives", 0) if self._counts_lives else 0
        except EnvFailure as failure:
            lane.failure = str(failure)
        return {"observation": observation} | ({"lives": lives} if self._counts_lives else {})

    def reopen(self, lane: Lane, saved: bytes | None) -> bool:
        with contextlib.suppress(EnvFailure):
            if saved is not None:
                self._attach(lane, pickle.loads, saved)
        return lane.envs is not None

    def save(self, lane: Lane) -> bytes | None:
        assert lane.envs is not None
        content = io.BytesIO()
        try:
            _StatePickler(content).dump(lane.envs.inner)
        except Exception:
            return None
        return content.getvalue()

    def is_movable(self, lane: Lane) -> bool:
        twin = Lane(lane.run)
        opens = not is_arcade(self._source.reference) and self.reopen(twin, self.save(lane))
        twin.close()
        return opens

    def noise(self, lanes: Sequence[Lane], steps: int) -> Tensor:
        """These envs draw for themselves."""
        return torch.empty(steps, 0)

    def begin(self, lanes: Sequence[Lane], state: Tensors, noise: Tensor) -> None:
        self._playing = [(i, lane, lane.envs) for i, lane in enumerate(lanes) if lane.envs]
        self._joined = joined([envs.inner for _, _, envs in self._playing])
        indices = [index for index, _, _ in self._playing]
        self._rows = slice(None) if len(indices) == len(lanes) else indices
        self._observations = np.stack([self._blank] * len(lanes))
        shape = len(lanes), len(noise), self._count
        self._rewards, self._lives = np.zeros(shape), np.zeros(shape, np.int64)
        self._terminated, self._truncated = np.zeros((2, *shape), bool)
        self.seconds = 0.0

    def step(self, step: int, actions: Tensor) -> Tensor:
        chosen, began = actions.cpu().numpy(), time.perf_counter()
        if self._joined:
            self._note(self._rows, step, self._joined.step(chosen[self._rows]))
        for index, lane, envs in () if self._joined else self._playing:
            try:
                if not lane.failure:
                    *results, info = envs.step(chosen[index])
                    self._note(index, step, results)
                    if self._counts_lives:
                        self._lives[index, step] = info.get("lives", 0)
            except EnvFailure as failure:
                lane.failure = str(failure)
        self.seconds += time.perf_counter() - began
        return to_device(self._observations, self._device)

    def _note(self, rows: Any, step: int, results: Sequence[np.ndarray]) -> None:
        (
            self._observations[rows],
            self._rewards[rows, step],
            self._terminated[rows, step],
            self._truncated[rows, step],
        ) = results

    def finish(self, state: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        if self._joined:
            self._joined.part()
        arrays = self._rewards, self._terminated, self._terminated | self._truncated
        rewards, terminated, done = (to_device(each, self._device) for each in arrays)
        if self._counts_lives:
            lives = to_device(self._lives, self._device)
            terminated = terminated | (
                lives < torch.cat([state["lives"][:, None], lives[:, :-1]], 1)
            )
            state["lives"].copy_(lives[:, -1])
        return rewards, terminated, done
