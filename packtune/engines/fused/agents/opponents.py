"""The fixed opponent against which a self-play run is scored."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from packtune.engines.agent_policies import agent_policies
from packtune.engines.base import Engine, LoadedPolicy
from packtune.engines.seeding import seeded
from packtune.envs.agents.layout import AGENTS, AgentLayout
from packtune.envs.agents.playing import RandomActions
from packtune.envs.building.builder import load_code, mask_of
from packtune.envs.building.keywords import parameters_of
from packtune.envs.failures import EnvFailure
from packtune.envs.inspection.random_play import time_limit
from packtune.envs.kinds.registry import kind_of
from packtune.envs.spaces.actions import choices_of, flat_action
from packtune.envs.spaces.facts import Spaces
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.stalls import Stalled
from packtune.errors import BadInput, describe_error, error_and_place, place_of, short_repr
from packtune.hyperparameters.groups.agents import AgentParams
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.search_spaces.configs import Run
from packtune.store.runs.policies import StoredPolicy, read_exported_policy

_TRIED_STEPS = 20


class Opponent(Protocol):
    """Plays any agent of an env. It keeps nothing between calls, so all runs can share it."""

    memory_size: int

    def act(
        self, agent: int, observation: np.ndarray, mask: np.ndarray, memory: np.ndarray, seed: int
    ) -> np.ndarray:
        """The flat action of the agent at this place, from its flat observation and mask.

        `memory` [memory_size] is all 0 as the agent's life begins, and changes in place. Any chance
        must come from `seed`. Raises EnvFailure where the user's code fails.
        """


class RandomOpponent:
    """Takes each legal action equally often."""

    memory_size = 0

    def __init__(self, spaces: Sequence[Spaces]) -> None:
        self._actions = RandomActions(spaces)

    def act(
        self, agent: int, observation: np.ndarray, mask: np.ndarray, memory: np.ndarray, seed: int
    ) -> np.ndarray:
        return self._actions.draw(agent, mask[None], np.random.default_rng(seed))[0]


class FunctionOpponent:
    """The user's function from an observation to an action, both as the env has them."""

    memory_size = 0

    def __init__(
        self, function: Callable[..., Any], names: Sequence[str], spaces: Sequence[Spaces]
    ) -> None:
        self._function, self._names, self._spaces = function, names, spaces
        self._choices = [choices_of(actions) for _, actions in spaces]
        parameters = parameters_of(function)
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        self._keywords = [name for name in ("agent", MASK) if takes_any or name in parameters]

    def act(
        self, agent: int, observation: np.ndarray, mask: np.ndarray, memory: np.ndarray, seed: int
    ) -> np.ndarray:
        (observations, actions), name = self._spaces[agent], self._names[agent]
        seen = gym.spaces.unflatten(observations, observation.copy())
        offered = {"agent": name, MASK: mask.astype(np.int8) if len(mask) else None}
        try:
            with seeded(int(seed)):
                action = self._function(seen, **{key: offered[key] for key in self._keywords})
        except (Exception, SystemExit) as error:
            raise EnvFailure(f"for {name}, the opponent raised {error_and_place(error)}") from error
        fault = f"for {name}, the opponent returned {short_repr(action)}"
        if (flat := flat_action(actions, action)) is None:
            raise EnvFailure(f"{fault}; it should return an action in {actions}")
        first = 0
        for options, chosen in zip(self._choices[agent], flat, strict=False):
            legal, first = mask[first : first + options], first + options
            if legal.any() and not legal[int(chosen)]:
                raise EnvFailure(
                    f"{fault}, which the mask forbids; it gets that if it takes the keyword {MASK}"
                )
        return flat


class PolicyOpponent:
    """An exported policy, which acts greedily. Its recurrent state begins at 0."""

    def __init__(self, policies: Sequence[LoadedPolicy]) -> None:
        self._policies = policies
        carried = {id(each): each.carried_memory() for each in set(policies)}
        self._shapes = [{n: a.shape for n, a in carried[id(each)].items()} for each in policies]
        self.memory_size = max(sum(map(math.prod, each.values())) for each in self._shapes)

    def act(
        self, agent: int, observation: np.ndarray, mask: np.ndarray, memory: np.ndarray, seed: int
    ) -> np.ndarray:
        import torch

        policy, parts, first = self._policies[agent], {}, 0
        for name, shape in self._shapes[agent].items():
            last = first + math.prod(shape)
            parts[name], first = torch.from_numpy(memory[first:last]).view(shape), last
        given = {**policy.info_defaults, MASK: mask}
        info = {name: torch.tensor(given[name])[None] for name in policy.info_defaults}
        seen = torch.tensor(observation, dtype=torch.float32)[None]
        return policy.act_on_tensors(seen, info, parts).numpy().ravel().astype(np.float32)


def fixed_opponent(run: Run, spaces: Sequence[Spaces]) -> Opponent:
    """The `opponent` of a run's `self_play`. Raises BadInput if it is missing, or does not fit.

    `spaces` are those of the env's agents.
    """
    assert isinstance(run.params, AgentParams)
    self_play, env = run.params.self_play, run.env
    if self_play and self_play.function:
        names = [agent.name for agent in env.facts.agents]
        return FunctionOpponent(load_code(env, self_play.function), names, spaces)
    if self_play and (folder := self_play.policy_path(env.folder)):
        return PolicyOpponent(_loaded(read_exported_policy(folder), run, spaces))
    return RandomOpponent(spaces)


def _loaded(policy: StoredPolicy, run: Run, spaces: Sequence[Spaces]) -> list[LoadedPolicy]:
    """The code that a policy file names is never run. The run's own model stands in for it."""
    engine, env = run.config.engine, run.env
    assert isinstance(engine, Engine)
    params = ALGORITHMS[policy.algorithm](policy.params)
    if policy.own_model:
        if "model" not in run.params.own_modules:
            raise BadInput(
                f"its model is code, {short_repr(policy.own_model)}, which runs only if that is "
                "also your spec's model. Or make the opponent a function that uses load_policy"
            )
        params = params.replace(model=run.params.model)
    return agent_policies(
        engine, params, policy.weights, env.facts, spaces, env.folder, env.objects
    )


def opponent_faults(run: Run, stall_seconds: float) -> Iterator[str]:
    """Let a run's opponent play all agents for a few steps, and yield what is wrong with it."""
    kind, hide = kind_of(run.env), mask_of(run.env).text
    try:
        spaces = list(kind.agent_spaces().values())
    except (Exception, SystemExit):
        return  # This machine need not be one that trains.
    try:
        opponent = fixed_opponent(run, spaces)
    except BadInput as error:
        yield hide(str(error))
        return
    except Exception as error:
        yield hide(f"loading it raised {describe_error(error)}")
        return
    try:
        with time_limit(stall_seconds), kind.player() as player:
            _play(opponent, player, AgentLayout(run.env.facts))
    except EnvFailure as failure:
        yield hide(str(failure))
    except Stalled as error:
        yield f"a move took over {stall_seconds:g} s (recovery.stall_seconds){place_of(error)}"
    except (Exception, SystemExit):
        return  # That is the env's fault, and its own checks report it.


def _play(opponent: Opponent, player: Any, layout: AgentLayout) -> None:
    """The env goes on by random moves, so that the opponent sees many positions."""
    player.reset()
    memory = np.zeros((len(layout.masks), opponent.memory_size), np.float32)
    for seed in range(_TRIED_STEPS):
        observations, _, info = player.out.at(0)
        for agent in np.flatnonzero(info[AGENTS]["due"]).tolist():
            seen, mask = observations[layout.observations[agent]], info[MASK][layout.masks[agent]]
            opponent.act(agent, seen, mask, memory[agent], seed)
        player.step()
