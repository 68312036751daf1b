"""Steps a simulator with flat tensors. A step never makes the host wait for the device."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from torch import Tensor

from packtune.envs.failures import EnvMistake
from packtune.envs.saving.pickles import pickled
from packtune.envs.simulators.arrays import (
    Actions,
    Observations,
    as_tensor,
    maker_of_arrays,
    one_for_each,
)
from packtune.envs.simulators.building import (
    built,
    generator_states,
    seeded,
    set_generator_states,
)
from packtune.envs.simulators.finals import key_of_finals, step_through_wrappers
from packtune.envs.simulators.groups import (
    attribute,
    first_array,
    for_policy,
    policy_space,
    single_spaces,
)
from packtune.envs.simulators.libraries import is_of_isaac_lab
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.run_envs import FINAL
from packtune.envs.wrappers import layers_of, reward_marks
from packtune.errors import short_repr
from packtune.search_spaces.configs import RunEnv
from packtune.store.files.unpickling import unpickled

FINAL_INFO = "final_info"
# Isaac Lab and ManiSkill keep an episode's figures in these entries of `info`.
_LOGS = "log", "episode"


class Wanted(NamedTuple):
    """What is asked of a simulator: its size, its seed, and the form of its steps."""

    envs: int
    seed: int
    device: torch.device
    mode: AutoresetMode = AutoresetMode.SAME_STEP
    with_critic: bool = False
    uint8: bool = False
    info: Mapping[str, np.ndarray] = {}
    """As in `EnvsWanted`."""


class Step(NamedTuple):
    """A step of all envs, in new tensors [envs, ...]. `info` is as in `StepArrays`."""

    observations: Tensor
    rewards: Tensor
    scores: Tensor
    terminated: Tensor
    truncated: Tensor
    info: dict[str, Tensor]


class Simulator:
    """A simulator in this process. It may overwrite its arrays, so all that it gives is copied.

    Where it resets within a step, `info[FINAL]` has the last observation of each episode that has
    ended. If it gives none, the observation before that step stands in, as the nearest known.
    """

    def __init__(self, env: RunEnv, wanted: Wanted, envs: Any = None) -> None:
        """`envs` is the simulator, if that has been built already."""
        self._env, self.wanted, (count, seed, device, *_) = env, wanted, wanted
        self._adopt(built(env, count, seed, device) if envs is None else envs)
        if (size := attribute(self.envs, "num_envs")) not in (None, count):
            raise EnvMistake(f"it was asked for {count} envs, and has {size}")
        if not (spaces := single_spaces(self.envs)):
            raise EnvMistake("it has no single_observation_space or no single_action_space")
        self.space, actions = spaces
        known = env.facts.simulation
        if known and _sizes(known.spaces) != _sizes((policy_space(self.space), actions)):
            raise EnvMistake("its spaces are not those that it had when it was examined")
        dtype = torch.uint8 if wanted.uint8 else torch.float32
        self._observations = Observations(self.space, count, wanted.with_critic, dtype, device)
        self._actions = Actions(actions, device, is_of_isaac_lab(self.envs))
        self._defaults = {
            name: torch.tensor(each, device=device).expand(count, *each.shape)
            for name, each in wanted.info.items()
        }
        config = attribute(self.envs, "cfg")
        self._has_finite_horizon = getattr(config, "is_finite_horizon", False) is True
        self.results: Any = ()
        """What its latest `reset` or `step` returned, as it was."""
        self.uses_finals = True
        """False if the last observations in its latest step's `info` have missed a wrapper."""

    def _adopt(self, envs: Any) -> None:
        """Take a simulator, and put a tap beneath any wrappers that change its rewards."""
        self.envs, self._tap = envs, None
        if marked := reward_marks(envs):
            if not isinstance(inner := marked[-1].env, _Tap | _VectorTap):
                marked[-1].env = (_VectorTap if isinstance(inner, VectorEnv) else _Tap)(inner)
            self._tap = marked[-1].env

    def reset(self, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Begin new episodes in all envs. Returns their observations and `info`."""
        with seeded(seed):
            observation, info = self.results = _checked(self.envs.reset(seed=seed), "reset", 2)
        self._latest = self._observations.rows(self._observations.parts(observation))
        self._make_array = maker_of_arrays(first_array(observation))
        return self._latest, self._signals(observation, info)

    def step(self, actions: Tensor) -> Step:
        count, device = self.wanted.envs, self.wanted.device
        if self._tap:
            self._tap.total = 0.0
        decoded = self._actions.decoded(actions, self._make_array)
        results, have_missed_a_wrapper = step_through_wrappers(self.envs, decoded)
        self.uses_finals = not have_missed_a_wrapper
        observation, reward, *ends, info = _checked(results, "step", 5)
        self.results, before = results, self._latest
        rewards = one_for_each(reward, "reward", count).to(device, torch.float32, copy=True)
        scores = self._tap.total.to(device).reshape(count) if self._tap else rewards
        terminated, truncated = (
            one_for_each(flags, name, count).to(device, torch.bool, copy=True)
            for flags, name in zip(ends, ("terminated", "truncated"), strict=True)
        )
        done, parts = terminated | truncated, self._observations.parts(observation)
        self._latest, signals = self._observations.rows(parts), self._signals(observation, info)
        if METRICS in signals:
            signals[METRICS] = self._metrics(info, done)
        if self.wanted.mode == AutoresetMode.SAME_STEP:
            signals[FINAL] = self._finals(info, parts, done, before)
        elif self.wanted.mode == AutoresetMode.DISABLED:
            signals = self._reset_ended(done, signals)
        terminated = done if self._has_finite_horizon else terminated
        return Step(self._latest, rewards, scores, terminated, truncated, signals)

    def _finals(self, info: Any, parts: list[Tensor], done: Tensor, before: Tensor) -> Tensor:
        """Isaac Lab leaves an earlier step's in `info`, so they count only where `done`."""
        if not (self.uses_finals and (key := key_of_finals(info))):
            return before
        given = self._observations.parts(info[key], f"info['{key}']")
        return torch.where(
            done[:, None], self._observations.last_rows(given, parts, before), before
        )

    def _reset_ended(self, done: Tensor, signals: dict[str, Tensor]) -> dict[str, Tensor]:
        """For a simulator that leaves resets to its caller. Gymnasium forbids an empty mask."""
        signals[FINAL] = self._latest
        if not done.any():
            return signals
        observation, info = self.envs.reset(options={"reset_mask": self._make_array(done)})
        self._latest = self._observations.rows(self._observations.parts(observation))
        return signals | {n: x for n, x in self._signals(observation, info).items() if n == MASK}

    def _signals(self, observation: Any, info: Mapping[str, Any]) -> dict[str, Tensor]:
        signals = dict(self._defaults)
        for name in signals.keys() - {METRICS}:
            is_observed = name == MASK and self._env.facts.mask_source == "observation"
            value = for_policy(self.space, observation)[MASK] if is_observed else info.get(name)
            if value is not None:
                signals[name] = as_tensor(value).to(signals[name], copy=True).view_as(signals[name])
        return signals

    def _metrics(self, info: Mapping[str, Any], done: Tensor) -> Tensor:
        """[envs, metrics]. An env that has reset already has its last step under `final_info`."""
        columns, last = [], info.get(FINAL_INFO)
        for metric in self._env.metrics:
            values = self._metric(info, metric.name)
            if isinstance(last, Mapping):
                values = torch.where(done, self._metric(last, metric.name), values)
            columns.append(values)
        return torch.stack(columns, dim=1)

    def _metric(self, info: Mapping[str, Any], name: str) -> Tensor:
        missing = self._defaults[METRICS][:, 0]
        if (value := dict(entries(info)).get(name)) is None:
            return missing
        if isinstance(value, int | float):
            return torch.full_like(missing, value)
        if not is_number_for_each(value, self.wanted.envs):
            raise EnvMistake(
                f"the env's info has {short_repr(value)} under '{name}'; a metric should be one "
                "number or flag for each env"
            )
        values = as_tensor(value).to(missing).flatten().expand_as(missing)
        if (is_given := info.get(f"_{name}")) is None:
            return values
        return torch.where(as_tensor(is_given).to(missing.device), values, missing)

    def save(self, way: str) -> bytes:
        """All that its next steps depend on: as a `pickle`, or as the `state` that it gives out."""
        own = self.envs if way == "pickle" else layers_of(self.envs)[-1].get_state()
        return pickled((own, self._latest.cpu(), generator_states()))

    def restore(self, way: str, content: bytes) -> None:
        """The reverse of `save`, for a simulator that has been reset."""
        own, latest, generators = unpickled(content)
        if way == "pickle":
            self.envs.close()
            self._adopt(own)
        else:
            layers_of(self.envs)[-1].set_state(own)
        self._latest = latest.to(self.wanted.device)
        set_generator_states(generators)

    def close(self) -> None:
        self.envs.close()


def entries(info: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The entries of an `info` that a metric may name: its logs', and then its own."""
    for log in _LOGS:
        if isinstance(info.get(log), Mapping):
            yield from info[log].items()
    yield from info.items()


def is_number_for_each(value: Any, count: int) -> bool:
    """Whether this is an array with one number for each env, or one for all."""
    is_array = hasattr(value, "__dlpack__") or isinstance(value, np.generic)
    if not is_array or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OSU"):
        return False
    return as_tensor(value).numel() in (1, count)


def _sizes(spaces: tuple[Any, Any]) -> list[int]:
    return [gym.spaces.flatdim(each) for each in spaces]


def _checked(results: Any, call: str, count: int) -> Any:
    if not isinstance(results, tuple | list) or len(results) != count:
        found = f"{len(results)} values" if isinstance(results, tuple) else short_repr(results)
        between = ", reward, terminated, truncated" if call == "step" else ""
        raise EnvMistake(
            f"{call} returned {found}; it should return {count}: (observation{between}, info)"
        )
    if not isinstance(results[-1], Mapping):
        raise EnvMistake(
            f"{call} returned {short_repr(results[-1])} as its info; it should be a dict"
        )
    return results


class _Summing:
    """Sums the raw rewards in `total`, as a `RewardTap` does on the host."""

    env: Any
    total: Any = 0.0

    def step(self, actions: Any) -> Any:
        results = self.env.step(actions)
        self.total = self.total + as_tensor(results[1]).float()
        return results


class _Tap(_Summing, gym.Wrapper[Any, Any, Any, Any]):
    pass


class _VectorTap(_Summing, VectorWrapper):
    pass
