"""The step of an env of several agents, as `StepArrays` hold it.

Each env is one row, in which its agents lie side by side in the order of `EnvFacts.agents`:

    observations   [envs, features]   valid for an agent that is `due`
    outcomes       [envs]             the whole env's: all agents' rewards, and the episode's end
    info[AGENTS]   [envs, agents]     each agent's `AGENT_STEP`
    info[FINAL]    [envs, features]   an agent's last observation, in the step that truncates it
    info[MASK]     [envs, options]    where it is wanted; all true for an agent that has none
    info[STATE]    [envs, state]      where it is wanted; the env's state as the due agents act
    info[FINAL_STATE]                 with it; the state in a step that truncates an agent
    info[AGENT_METRICS]  [envs, agents, metrics]   where it is wanted; what each one's info gives

An env resets within its episode's last step. That step ends every agent that was alive, holds the
old episode's rewards, and has the new one's first agents `due`. Some agent is always due.

A row of actions begins with a flag. Where it is 0 the env is *held*: it does not step, and its row
is left as it was. Only an env that `takes_turns` is ever held. Each agent's flat action follows,
and counts only if the agent is due.
"""

import itertools
from collections.abc import Iterable

import numpy as np

from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.run_envs import FINAL
from packtune.hyperparameters.env_facts import EnvFacts

AGENTS, STATE, FINAL_STATE = "agents", "state", "final_state"
AGENT_METRICS = "agent_metrics"
AGENT_STEP = np.dtype([("reward", "f8"), ("due", "?"), ("terminated", "?"), ("truncated", "?")])
"""`reward` is what the agent has earned and no earlier step has given. It may come in any step up
to the one in which the agent is next `due` or ends. `terminated` and `truncated` are true only in
the step in which its life ends."""


def side_by_side(sizes: Iterable[int], first: int = 0) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=first))]


class AgentLayout:
    """Where each agent's observation, mask and action lie in an env's row."""

    def __init__(self, env: EnvFacts) -> None:
        each = [agent.facts for agent in env.agents]
        self.observations = side_by_side(own.observation_size for own in each)
        self.masks = side_by_side(sum(own.choices) for own in each)
        self.actions = side_by_side((len(own.choices) + own.axes for own in each), first=1)
        self.features, self.entries = self.observations[-1].stop, self.actions[-1].stop
        self._state_size = env.state_size

    def info(self, masks: bool, state: bool, uint8: bool = False) -> dict[str, np.ndarray]:
        """The entries of `EnvsWanted.info` that make envs give this step."""
        wanted = {
            AGENTS: np.zeros(len(self.observations), AGENT_STEP),
            FINAL: np.zeros(self.features, np.uint8 if uint8 else np.float32),
        }
        if masks:
            wanted[MASK] = np.ones(self.masks[-1].stop, bool)
        if state:
            wanted |= dict.fromkeys((STATE, FINAL_STATE), np.zeros(self._state_size, np.float32))
        return wanted
