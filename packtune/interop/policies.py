"""Loads a stored policy as a function from observation to action, for `load_policy`."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from packtune.analysis.display import printable
from packtune.engines.agent_policies import group_policies, has_groups
from packtune.engines.base import Engine, LoadedPolicy
from packtune.engines.registry import ENGINES
from packtune.envs.failures import EnvMistake
from packtune.envs.kinds.agent_envs import facts_of_agents
from packtune.envs.kinds.jax_envs import JaxKind
from packtune.envs.kinds.registry import owner_of_object
from packtune.envs.simulators.groups import (
    for_policy,
    has_policy_group,
    is_on_device,
    policy_space,
    single_spaces,
)
from packtune.envs.spaces.actions import ActionDecoder, choices_of
from packtune.envs.spaces.facts import Spaces, spaces_of
from packtune.envs.spaces.masks import MASK, mask_reader, write_mask
from packtune.errors import BadInput, describe_error, not_one_of
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.groups.agents import AGENTS
from packtune.hyperparameters.parameter import MODEL_PREFIX
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.store.runs.policies import StoredPolicy
from packtune.sweeps.resume.consent import code_in_settings
from packtune.user_code import reference_to


@contextlib.contextmanager
def _building_nets(policy: StoredPolicy) -> Iterator[tuple[Engine, AlgorithmParams]]:
    """Of the code that a stored policy names, these parameters import only its `own_model`."""
    # RLlib imports the classes that some settings name. None of those bears on the actions.
    settings = {
        name: value
        for name, value in policy.params.items()
        if name in ("model", AGENTS) or name.startswith(MODEL_PREFIX) or not code_in_settings(value)
    }
    params = ALGORITHMS[policy.algorithm](settings)
    try:
        yield ENGINES[policy.engine], params
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(
            "the policy does not fit this env and model: building its net raised "
            + describe_error(error)
        ) from error


def loaded_policy(
    policy: StoredPolicy, observations: gym.Space[Any], actions: gym.Space[Any]
) -> LoadedPolicy:
    """Build the net of a single agent's stored policy."""
    with _building_nets(policy) as (engine, params):
        if has_groups(params):
            raise BadInput("the policy was trained for several agents, and this env has one")
        return engine.load_policy(params, policy.weights, observations, actions)


def loaded_groups(
    policy: StoredPolicy, spaces: dict[str, Spaces]
) -> dict[str, tuple[tuple[int, ...], LoadedPolicy]]:
    """Build the nets of several agents' stored policy, as `group_policies` gives them."""
    with _building_nets(policy) as (engine, params):
        facts = facts_of_agents(spaces)
        return group_policies(engine, params, policy.weights, facts, list(spaces.values()))


def with_named_model(policy: StoredPolicy, model: str | Callable[..., Any] | None) -> StoredPolicy:
    """Put the caller's `model` in place of the untrusted code that a policy file names."""
    if not policy.own_model:
        if model is not None:
            raise BadInput("this policy has a built-in model, so it takes no model=")
        return policy
    if model is None:
        raise BadInput(
            f"the policy's model is code, {printable(policy.own_model)}, which runs only if you "
            f"name it. Pass its class as model=, or if you trust it, model={policy.own_model!r}"
        )
    reference = model if isinstance(model, str) else reference_to(model)
    return replace(policy, params=policy.params | {"model": reference})


class Policy:
    """A trained policy. Call it with one env's observation to get its greedy action."""

    def __init__(self, stored: StoredPolicy, env: Any) -> None:
        self._actors: dict[str | None, _Actor] = {}
        self._groups: gym.Space[Any] | None = None
        if not (owner := owner_of_object(env)):
            self._actors[None] = self._lone_actor(stored, env)
            return
        if issubclass(owner, JaxKind):
            own = owner.spaces_of(env)
            self._actors[None] = _Actor(loaded_policy(stored, *own), *own)
            return
        spaces = owner.agents_of(env)
        # Where the agents' choices differ, only some of them need have had a mask.
        are_alike = len({choices_of(actions) for _, actions in spaces.values()} - {()}) == 1
        for places, loaded in loaded_groups(stored, spaces).values():
            for name in (list(spaces)[place] for place in places):
                self._actors[name] = _Actor(copy.copy(loaded), *spaces[name], are_alike)
        self.reset()

    def _lone_actor(self, stored: StoredPolicy, env: Any) -> "_Actor":
        """A simulator may look like any other env, so it counts as one if the policy fits it so."""
        usual, single = spaces_of(env), single_spaces(env)
        if single and single[0] != usual[0] and not has_policy_group(single[0]):
            with contextlib.suppress(BadInput):  # A wrapper may have made it a single env.
                return _Actor(loaded_policy(stored, *usual), *usual)
        if single:
            with contextlib.suppress(BadInput):
                seen = policy_space(single[0]), single[1]
                actor, self._groups = _Actor(loaded_policy(stored, *seen), *seen), single[0]
                return actor
        return _Actor(loaded_policy(stored, *usual), *usual)

    def reset(self) -> None:
        """Call this as an episode begins. A policy with an LSTM then forgets the last one."""
        for actor in self._actors.values():
            actor.policy.reset()

    def __call__(self, observation: Any, action_mask: Any = None, *, agent: Any = None) -> Any:
        """The greedy action. If it trained with masks, pass one here or in a Dict observation.

        In an env of several agents, `agent` says whose observation it is. Each has its own memory.
        """
        if self._groups is not None:
            observation = _on_host(for_policy(self._groups, observation))
        if actor := self._actors.get(None if agent is None else str(agent)):
            return actor.act(observation, action_mask)
        if None in self._actors:
            raise BadInput("this policy is a single agent's, so it takes no agent=")
        if agent is None:
            raise BadInput("this policy is that of several agents: call it with agent=...")
        raise BadInput(f"agent: {not_one_of(str(agent), list(map(str, self._actors)))}")


def _on_host(observation: Any) -> Any:
    """One env's part of a simulator's observation, as numpy's arrays."""
    from torch.utils._pytree import tree_map

    from packtune.envs.simulators.arrays import as_tensor

    return tree_map(lambda x: as_tensor(x).cpu().numpy() if is_on_device(x) else x, observation)


class _Actor:
    """A loaded policy, between the observations and actions of one agent as its env has them."""

    def __init__(
        self,
        policy: LoadedPolicy,
        observations: gym.Space[Any],
        actions: gym.Space[Any],
        needs_mask: bool = True,
    ) -> None:
        self.policy, self._needs_mask = policy, needs_mask
        self._observations, self._decoder = observations, ActionDecoder(actions)
        self._is_discrete = isinstance(actions, gym.spaces.Discrete)

    def act(self, observation: Any, action_mask: Any) -> Any:
        info = {name: each.copy() for name, each in self.policy.info_defaults.items()}
        if MASK in info:
            own = mask_reader(None, "observation")(observation, {})
            mask = own if action_mask is None else action_mask
            if mask is None and self._needs_mask:
                raise BadInput("this policy was trained with masks: call it with action_mask=...")
            try:
                write_mask(mask, info[MASK])
            except EnvMistake as mistake:
                raise BadInput(str(mistake)) from None
        elif action_mask is not None:
            raise BadInput("this policy was trained without action_mask, so it takes no mask")
        flat = np.array(gym.spaces.flatten(self._observations, observation), np.float32)
        (action,) = self._decoder.each(self.policy.act(flat, info)[None])
        return int(action) if self._is_discrete else action
