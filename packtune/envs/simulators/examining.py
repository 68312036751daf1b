"""Finds a simulator's facts by playing it at random. This runs in the simulator's own process."""

import contextlib
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor
from torch.utils._pytree import tree_leaves

from packtune.envs.failures import EnvMistake
from packtune.envs.inspection.examining import building, fault_of
from packtune.envs.saving.pickles import offers_state
from packtune.envs.simulators.arrays import as_tensor
from packtune.envs.simulators.building import built
from packtune.envs.simulators.finals import FINAL_KEYS, key_of_finals
from packtune.envs.simulators.groups import (
    CRITIC,
    attribute,
    critic_space,
    first_array,
    for_policy,
    is_on_device,
    policy_space,
    single_spaces,
)
from packtune.envs.simulators.libraries import LIBRARIES
from packtune.envs.simulators.reports import Played, Report
from packtune.envs.simulators.simulator import (
    FINAL_INFO,
    Simulator,
    Step,
    Wanted,
    entries,
    is_number_for_each,
)
from packtune.envs.simulators.sources import ARRAY_LIBRARIES
from packtune.envs.spaces.actions import axes_of
from packtune.envs.spaces.facts import facts_of
from packtune.envs.spaces.masks import MASK
from packtune.envs.wrappers import has_reward_wrappers, layers_of
from packtune.errors import BadInput, describe_error
from packtune.hyperparameters.env_facts import EnvFacts, Goals, MaskSource, Simulation, StepTime
from packtune.jax_process import started_jax
from packtune.search_spaces.configs import RunEnv

# Long enough for the usual time limit of 1,000 steps. The clock counts only if the mode is known.
_STEPS, _SECONDS, _ENVS_RECORDED, _ENOUGH_ENDS = 1100, 5.0, 16, 8
_DECLARE = (
    "set metadata = {'autoreset_mode': gymnasium.vector.AutoresetMode.SAME_STEP} on it if it "
    "resets within an episode's last step, or NEXT_STEP if it does in the step after that"
)


class Examiner:
    """Builds an env once. `report` and then `way_of_saving` play that one simulator."""

    def __init__(self, env: RunEnv) -> None:
        self._env = env
        self._device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        with building(f"; it was given num_envs={env.count}, which num_envs_per_env_runner sets"):
            self._envs = built(env, env.count, 0, self._device)

    def report(self) -> Report | None:
        """None if it is no simulator, and so steps on the host like any other env."""
        envs, is_batched = self._envs, attribute(self._envs, "num_envs") is not None
        if not (is_batched or isinstance(envs, VectorEnv)) or hasattr(envs, "agents"):
            return None
        with building():
            if not is_on_device(array := first_array(first := envs.reset(seed=0))):
                return None
            if not (spaces := single_spaces(envs)):
                raise BadInput(
                    "it gives tensors for several envs at once, so it needs the attributes "
                    "single_observation_space and single_action_space, as a vector env has"
                )
            facts = self._first_facts(*spaces, first)
        if "num_envs" in self._env.settings:
            raise BadInput("env_config.num_envs is set by num_envs_per_env_runner, under params")
        self._facts, self._played = facts, list[Played]()
        try:
            facts = self._with_play(facts)
        except (Exception, SystemExit) as error:
            is_like_numpy = hasattr(array, "__array__") and not isinstance(array, Tensor)
            if is_like_numpy and isinstance(envs, VectorEnv):
                return None  # It may keep to Gymnasium's conventions instead.
            # Any fault refuses it, since how it resets is then not known.
            return Report(replace(facts, mistake=next(iter(fault_of(error).values()))), [])
        assert facts.simulation
        # Gymnasium's usual vector env is stepped through numpy wherever its arrays allow that.
        is_usual = facts.simulation.mode == AutoresetMode.NEXT_STEP and isinstance(envs, VectorEnv)
        if is_usual and hasattr(array, "__array__") and self._has_numpy_rewards():
            return None
        return Report(facts, self._played)

    def _has_numpy_rewards(self) -> bool:
        rewards = self._simulator.results[1]
        return not isinstance(rewards, Tensor) and hasattr(rewards, "__array__")

    def _first_facts(self, observations: Any, actions: Any, first: Any) -> EnvFacts:
        """A task of Isaac Lab may declare a critic's group, and not give it."""
        spaces, critic = (policy_space(observations), actions), critic_space(observations)
        gives_critic = hasattr(first[0], "keys") and CRITIC in first[0]
        known = ARRAY_LIBRARIES | {name for each in LIBRARIES.values() for name in each.packages}
        simulation = Simulation(
            spaces,
            critic_size=0 if critic is None or not gives_critic else gym.spaces.flatdim(critic),
            libraries=frozenset(known & sys.modules.keys()),
        )
        facts = facts_of(*spaces)
        has_goals = "desired_goal" in (entry.key for entry in facts.entries)
        return replace(
            facts,
            simulation=simulation,
            goals=Goals("hindsight replay cannot judge a simulator's steps") if has_goals else None,
            is_vector=True,
            steps_jointly=True,
            resets_at_once=True,
            needs_gpu=as_tensor(first_array(first)).is_cuda
            or bool(attribute(self._envs, "needs_gpu")),
            uses_jax=bool(started_jax()),
            wraps_rewards=has_reward_wrappers(self._envs),
            saving=None,
            why_unsaved="its simulator cannot be saved",
        )

    def _with_play(self, facts: EnvFacts) -> EnvFacts:
        metadata = attribute(self._envs, "metadata") or {}
        # Gymnasium's vector envs write their own mode into the dict that all plain envs inherit.
        declared = metadata is not gym.Env.metadata and metadata.get("autoreset_mode")
        if not declared and not isinstance(self._envs, VectorEnv):
            declared = AutoresetMode.SAME_STEP
        assert facts.simulation
        mode = AutoresetMode(declared or AutoresetMode.SAME_STEP)
        wanted = Wanted(self._env.count, 0, self._device, mode, bool(facts.simulation.critic_size))
        self._simulator = simulator = Simulator(self._env, wanted, self._envs)
        simulator.reset(0)
        flags = self._env.count * sum(facts.choices)
        fitting = (name for name, mask in self._masks().items() if as_tensor(mask).numel() == flags)
        self._facts = facts = replace(facts, mask_source=next(fitting, None))
        steps, times, gives_final, pooled = self._play(has_clock=bool(declared))
        rewards, ends, cuts = (np.array(each) for each in zip(*steps, strict=True))
        mode = wanted.mode if declared or gives_final else _mode_shown_by(rewards, ends)
        if mode == AutoresetMode.SAME_STEP:
            _require_resets(ends, cuts)
        simulator.wanted = wanted._replace(mode=mode)
        has_finals = gives_final and simulator.uses_finals
        assert facts.simulation
        simulation = facts.simulation._replace(
            mode=mode,
            lacks_finals=mode == AutoresetMode.SAME_STEP and bool(cuts.any()) and not has_finals,
            pooled=frozenset(pooled),
        )
        return replace(
            facts,
            simulation=simulation,
            resets_at_once=mode != AutoresetMode.NEXT_STEP,
            step_time=min(times),
            lives="lives" in simulator.results[-1],
        )

    def _masks(self) -> dict[MaskSource, Any]:
        """The latest step's action masks, by their source."""
        observation, *_, info = self._simulator.results
        seen = for_policy(self._simulator.space, observation)
        given: dict[MaskSource, Any] = {"observation": seen, "info": info}
        return {
            n: each[MASK] for n, each in given.items() if hasattr(each, "keys") and MASK in each
        }

    def _action(self, random: np.random.Generator) -> Tensor:
        count, choices = self._env.count, self._facts.choices
        assert self._facts.simulation
        *_, centre, radius = axes_of(self._facts.simulation.spaces[1])
        draws = random.random((count, sum(choices)))
        if source := self._facts.mask_source:
            draws += as_tensor(self._masks()[source]).cpu().numpy().reshape(count, -1)
        picks = [each.argmax(1) for each in np.split(draws, np.cumsum(choices, dtype=int), 1)[:-1]]
        axes = centre + radius * random.uniform(-1, 1, (count, len(centre)))
        return torch.tensor(np.column_stack([*picks, axes]), device=self._device)

    def _play(self, has_clock: bool) -> tuple[list[Any], list[StepTime], bool, set[str]]:
        """Play until each env has ended two episodes, or has played on after a long one."""
        random, until = np.random.default_rng(0), time.monotonic() + _SECONDS
        steps, times, pooled, gives_final = list[Any](), [], set[str](), False
        episodes = np.zeros(self._env.count, int)
        while len(steps) < _STEPS and not (has_clock and steps and time.monotonic() > until):
            action, began, cpu = self._action(random), time.perf_counter(), time.process_time()
            step = self._simulator.step(action)
            rewards, cuts = step.rewards.cpu().numpy(), step.truncated.cpu().numpy()
            times.append(StepTime(time.perf_counter() - began, time.process_time() - cpu))
            _require_finite(step)
            ends, info = cuts | step.terminated.cpu().numpy(), self._simulator.results[-1]
            steps.append((rewards, ends, cuts & ~step.terminated.cpu().numpy()))
            gives_final |= bool(key_of_finals(info))
            self._played.append(Played(ends[:_ENVS_RECORDED], self._numbers(info, ends, pooled)))
            if (episodes := episodes + ends).min() >= 2 and len(steps) > _ENOUGH_ENDS:
                break
        return steps, times, gives_final, pooled

    def _numbers(self, info: Any, ends: np.ndarray, pooled: set[str]) -> dict[str, Any]:
        """The entries of `info` for the first envs. `pooled` gets those with one for all envs."""
        found, count = dict[str, Any](), self._env.count
        last = info.get(FINAL_INFO) if isinstance(info.get(FINAL_INFO), Mapping) else {}
        for source in (info, last):
            for name, value in entries(source):
                if isinstance(value, int | float) or is_number_for_each(value, count):
                    values = as_tensor(value).double().cpu().numpy()
                    pooled |= {name} if values.size < count or not values.ndim else set()
                    values = np.broadcast_to(values.ravel(), count)[:_ENVS_RECORDED]
                    is_due = ends[:_ENVS_RECORDED] | (source is info)
                    found[name] = np.where(is_due, values, found.get(name, np.nan))
                elif name not in (*FINAL_KEYS, FINAL_INFO) and not isinstance(value, Mapping):
                    found[name] = [type(value).__name__] * min(count, _ENVS_RECORDED)
        return found

    def way_of_saving(self) -> dict[str, Any]:
        """The facts of how it can be saved, or why not. A way must replay an episode's end."""
        is_plain = len(layers_of(self._envs)) == 1 and offers_state(self._envs)
        reason = "its simulator neither pickles nor has get_state and set_state"
        for way in ("state", "pickle") if is_plain else ("pickle",):
            try:
                if self._goes_on_alike(way):
                    return {"saving": way, "why_unsaved": None}
                reason = f"its simulator does not go on alike from a {way} of itself"
            except (Exception, SystemExit) as error:
                if way == "state":
                    reason = f"its simulator's state does not load ({describe_error(error)})"
        return {"why_unsaved": reason}

    def _goes_on_alike(self, way: str) -> bool:
        simulator, random = self._simulator, np.random.default_rng(1)
        simulator.reset(1)
        simulator.step(self._action(random))
        saved = simulator.save(way)
        actions, first = [], []
        for _ in self._played:
            actions.append(self._action(random))
            first.append(simulator.step(actions[-1]))
        simulator.reset(2)
        simulator.restore(way, saved)
        second = [simulator.step(each) for each in actions]
        pairs = zip(tree_leaves(first), tree_leaves(second), strict=True)
        has_ended = any(each.ends.any() for each in self._played)
        return has_ended and all(torch.equal(*pair) for pair in pairs)

    def close(self) -> None:
        with contextlib.suppress(Exception, SystemExit):
            (self._simulator.envs if hasattr(self, "_simulator") else self._envs).close()


def _require_finite(step: Step) -> None:
    for name, values in {"an observation": step.observations, "a reward": step.rewards}.items():
        if not values.isfinite().all():
            raise EnvMistake(f"step returned {name} that is not finite, under random actions")


def _mode_shown_by(rewards: np.ndarray, ends: np.ndarray) -> AutoresetMode:
    """Tell a vector env's mode from its rewards [steps, envs]: a step that only resets pays 0."""
    after, others = rewards[1:][ends[:-1]], rewards[1:][~ends[:-1]]
    if after.any():
        return AutoresetMode.SAME_STEP
    if len(after) > 1 and (others != 0).mean() > 0.9:
        return AutoresetMode.NEXT_STEP
    raise EnvMistake(f"it does not say when it resets, and random play does not show; {_DECLARE}")


def _require_resets(ends: np.ndarray, cuts: np.ndarray) -> None:
    """An env that nobody resets stays over. `ends` and `cuts` (truncations) are [steps, envs]."""
    first_ends = ends[1:-1] & ~ends[:-2]
    is_sure = (first_ends & cuts[1:-1]).any() or first_ends.sum() >= _ENOUGH_ENDS
    if is_sure and ends[2:][first_ends].all():
        raise EnvMistake(
            "its envs stay over once an episode has ended; a simulator must reset them itself, or "
            "have the autoreset_mode DISABLED and take reset(options={'reset_mask': ...})"
        )
