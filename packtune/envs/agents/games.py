"""Steps one PettingZoo env, parallel or turn-based, and follows which of its agents are alive."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packtune.envs.agents.layout import FINAL_STATE, STATE
from packtune.envs.agents.rows import AgentRows, Happened, Info
from packtune.envs.failures import EnvMistake
from packtune.envs.stepping.copies import single_number
from packtune.envs.stepping.run_envs import FINAL, StepArrays
from packtune.errors import short_repr

_RESULTS = {
    "reset": ("observations", "infos"),
    "step": ("observations", "rewards", "terminations", "truncations", "infos"),
}
_NO_INFO: Info = {}
_NUMBERS, _MAPPINGS, _SEQUENCES = (float, int, np.generic), (dict, Mapping), (tuple, list)


class Game(ABC):
    """A PettingZoo env. Its methods fill in `step`, and write the row `at` of `out`.

    `alive` has the agents whose lives have begun and not ended, and `due` those that act next.
    """

    def __init__(self, env: Any, rows: AgentRows) -> None:
        self.env, self._rows = env, rows
        self._places = {agent: place for place, agent in enumerate(env.possible_agents)}
        self.alive: list[Any] = []
        self.due: list[Any] = []

    @abstractmethod
    def begin(self, seed: int | None, step: Happened, out: StepArrays, at: int) -> None:
        """Start an episode."""

    @abstractmethod
    def play(
        self, chosen: Sequence[Any], row: int, step: Happened, out: StepArrays, at: int
    ) -> None:
        """Step with the due agents' actions, `chosen[place][row]`. None is due if that ends it."""

    def _place(self, agent: Any) -> int:
        if (place := self._places.get(agent)) is None:
            raise EnvMistake(
                f"{short_repr(agent)} is one of the env's agents; it should be in possible_agents "
                "too, which lists all that may ever take part"
            )
        return place

    def _write_state(self, row: np.ndarray, observations: Mapping[Any, Any] | None = None) -> None:
        """Without a `state()`, it is these observations, or else those of all present agents."""
        if self._rows.facts.has_state:
            self._rows.write_own_state(self.env, row)
            return
        if observations is None:
            observations = {agent: self.env.observe(agent) for agent in self.env.agents}
        row.fill(0)
        for agent, observation in observations.items():
            if observation is not None:
                self._rows.observe(self._place(agent), observation, row)


def _reward(value: Any, agent: Any) -> float:
    if isinstance(value, _NUMBERS):
        return float(value)
    try:
        return float(single_number(value, "reward"))
    except EnvMistake as mistake:
        raise EnvMistake(f"for {agent}, {mistake}") from None


def _checked(call: str, results: Any) -> Any:
    names = _RESULTS[call]
    if not isinstance(results, _SEQUENCES) or len(results) != len(names):
        found = f"{len(results)} values" if isinstance(results, tuple) else short_repr(results)
        raise EnvMistake(
            f"{call} returned {found}; it should return {len(names)} dicts: ({', '.join(names)})"
        )
    for name, each in zip(names, results, strict=True):
        if not isinstance(each, _MAPPINGS):
            raise EnvMistake(
                f"{call} returned {short_repr(each)} as its {name}; it should be a dict, with an "
                "entry for each agent"
            )
    return results


def _info(value: Any, agent: Any) -> Info:
    if not isinstance(value, _MAPPINGS):
        raise EnvMistake(f"the env gave {short_repr(value)} as {agent}'s info; it should be a dict")
    return value


def _observation(observations: Mapping[Any, Any], agent: Any, state: str) -> Any:
    if agent not in observations:
        raise EnvMistake(f"the env gave no observation for {agent}, which {state}")
    return observations[agent]


class ParallelGame(Game):
    """All agents that are alive act at once. One that leaves `agents` unannounced is terminated."""

    def begin(self, seed: int | None, step: Happened, out: StepArrays, at: int) -> None:
        observations, infos = _checked("reset", self.env.reset(seed=seed))
        self.alive = self.due = list(self.env.agents)
        self._show(observations, infos, step, out, at)

    def play(
        self, chosen: Sequence[Any], row: int, step: Happened, out: StepArrays, at: int
    ) -> None:
        places, acted = self._places, self.due
        results = self.env.step({agent: chosen[places[agent]][row] for agent in acted})
        observations, rewards, terminations, truncations, infos = _checked("step", results)
        self.alive = self.due = due = [
            agent
            for agent in self.env.agents
            if not (terminations.get(agent) or truncations.get(agent))
            and (agent in observations or agent in acted)
        ]
        present = acted if due == acted else list(dict.fromkeys(acted + due))
        for agent in present:
            step.rewards[self._place(agent)] = _reward(rewards.get(agent, 0.0), agent)
            step.infos[places[agent]] = _info(infos.get(agent, _NO_INFO), agent)
        if due != acted:
            ended = [agent for agent in acted if agent not in due]
            cut = [each for each in ended if truncations.get(each) and not terminations.get(each)]
            for agent in ended:
                (step.truncated if agent in cut else step.terminated)[places[agent]] = True
            for agent in cut:
                last = _observation(observations, agent, "it truncated; its value needs one")
                self._rows.observe(places[agent], last, out.info[FINAL][at])
            if cut and FINAL_STATE in out.info:
                seen = {agent: observations.get(agent) for agent in cut + due}
                self._write_state(out.info[FINAL_STATE][at], seen)
        self._show(observations, infos, step, out, at)

    def _show(
        self, observations: Any, infos: Any, step: Happened, out: StepArrays, at: int
    ) -> None:
        for agent in self.due:
            step.due[place := self._place(agent)] = True
            observation = _observation(observations, agent, "is to act")
            self._rows.show(place, observation, _info(infos.get(agent, _NO_INFO), agent), out, at)
        if self.due and STATE in out.info:
            self._write_state(out.info[STATE][at], {each: observations[each] for each in self.due})


class TurnGame(Game):
    """One agent acts in a step. Its reward is what `last()` gives when its turn comes again."""

    def begin(self, seed: int | None, step: Happened, out: StepArrays, at: int) -> None:
        self.env.reset(seed=seed)
        self.alive, first = [], Happened(len(step.due))
        self._go_on(first, out, at)
        step.due = first.due

    def play(
        self, chosen: Sequence[Any], row: int, step: Happened, out: StepArrays, at: int
    ) -> None:
        self.env.step(chosen[self._places[self.due[0]]][row])
        self._go_on(step, out, at)

    def _go_on(self, step: Happened, out: StepArrays, at: int) -> None:
        """Retire the agents that have ended, until it is the turn of one that has not."""
        env, self.due, retired = self.env, [], set[Any]()
        while True:
            present = env.agents
            for agent in [each for each in self.alive if each not in present]:
                self._vanish(agent, step, out, at)
            if not present:
                return
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            step.rewards[place := self._place(agent)] += _reward(reward, agent)
            step.infos[place] = _info(info, agent)
            if not (terminated or truncated):
                step.due[place], self.due = True, [agent]
                if agent not in self.alive:
                    self.alive.append(agent)
                self._rows.show(place, observation, info, out, at)
                if STATE in out.info:
                    self._write_state(out.info[STATE][at])
                return
            if agent in retired:
                raise EnvMistake(
                    f"{agent} has ended, and step(None) left it as the agent_selection; it should "
                    "remove such an agent, as self._was_dead_step(action) does"
                )
            self._end(agent, None if terminated else [observation], step, out, at)
            retired.add(agent)
            env.step(None)

    def _vanish(self, agent: Any, step: Happened, out: StepArrays, at: int) -> None:
        """End an agent that was taken out of `agents` with no last turn."""
        env = self.env
        earned = getattr(env, "_cumulative_rewards", {}).get(agent, 0.0)
        step.rewards[self._places[agent]] += _reward(earned, agent)
        step.infos[self._places[agent]] = _info(env.infos.get(agent, _NO_INFO), agent)
        is_cut = env.truncations.get(agent) and not env.terminations.get(agent)
        self._end(agent, [env.observe(agent)] if is_cut else None, step, out, at)

    def _end(
        self, agent: Any, last: list[Any] | None, step: Happened, out: StepArrays, at: int
    ) -> None:
        """`last` holds the last observation of an agent that is truncated."""
        place = self._places[agent]
        if last:
            self._rows.observe(place, last[0], out.info[FINAL][at])
            if FINAL_STATE in out.info and True not in step.truncated:
                present = (each for each in self.env.agents if not self._rows.facts.has_state)
                seen = {each: self.env.observe(each) for each in present} | {agent: last[0]}
                self._write_state(out.info[FINAL_STATE][at], seen)
        (step.truncated if last else step.terminated)[place] = True
        if agent in self.alive:
            self.alive.remove(agent)
