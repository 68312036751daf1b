"""The base of the kinds of env that have several agents: examining and timing them."""

import contextlib
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np

from packtune.envs.agents.contests import RewardLog
from packtune.envs.agents.layout import AGENTS, AgentLayout
from packtune.envs.agents.playing import AgentEnvs, AgentPlayer, wanted_for_play
from packtune.envs.failures import EnvMistake
from packtune.envs.inspection.examining import building, fault_of
from packtune.envs.inspection.random_play import time_limit
from packtune.envs.inspection.timing import episode_steps
from packtune.envs.kinds.base import EnvKind
from packtune.envs.spaces.facts import Spaces, facts_of
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.run_envs import EnvsWanted, SavedEnvs
from packtune.envs.stepping.stalls import Stalled
from packtune.errors import BadInput, describe_error
from packtune.hyperparameters.env_facts import Agent, EnvFacts, EnvTiming, MaskSource
from packtune.user_code import trying_user_code

# Lengths of play, in rounds: a round is a step, or in a turn-based env a step for each agent.
_ROUNDS_FOR_MASKS, _ROUNDS_FOR_STATE, _COMPARED_ROUNDS, _SLOW_ROUNDS = 64, 128, 30, 3
# The further play that shows a contest. It lasts longer in a game that has paid nothing so far.
_ROUNDS, _IF_NO_REWARD, _MORE_SECONDS = 448, 4, 2.0
_SLOW_STEP, _TIMED_SECONDS, _STALL_SECONDS = 0.1, 0.1, 30
_FAILURES = Exception, SystemExit, Stalled


def facts_of_agents(spaces: dict[str, Spaces]) -> EnvFacts:
    """The facts that the spaces of an env's agents give."""
    agents = []
    for name, own in spaces.items():
        try:
            agents.append(Agent(name, facts_of(*own)))
        except BadInput as error:
            raise BadInput(f"for {name}, {error}") from None
    size = sum(agent.facts.observation_size for agent in agents)
    return replace(agents[0].facts, agents=tuple(agents), resets_at_once=True, state_size=size)


class AgentKind(EnvKind):
    """Its envs give the step of envs/agents/layout.py, and it examines them through that step."""

    sample_size: ClassVar[int] = 1
    """How many envs are played side by side to examine it."""

    @abstractmethod
    def first_facts(self) -> tuple[EnvFacts, dict[str, Spaces]]:
        """Build the env. Returns the facts that it takes to open it, and its agents' spaces."""

    @abstractmethod
    def ways_of_saving(self) -> Iterator[Any]:
        """The values of the facts' `saving` that are worth trying, the best first."""

    @abstractmethod
    def open(
        self, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None, positions: range
    ) -> AgentEnvs: ...

    def own_state_size(self) -> int:
        """The size of the env's own `state()`, which may raise. 0 if it has none."""
        return 0

    _spaces: dict[str, Spaces] | None = None

    def agent_spaces(self) -> dict[str, Spaces]:
        if self._spaces is None:
            self._spaces = self.first_facts()[1]
        return self._spaces

    def spaces(self) -> Spaces:
        """Those of the first agent."""
        return next(iter(self.agent_spaces().values()))

    @contextlib.contextmanager
    def player(self, count: int = 1, state: bool = False) -> Iterator[AgentPlayer]:
        wanted, spaces = wanted_for_play(self.env.facts, count, state), self.agent_spaces()
        with contextlib.closing(self.open(wanted, None, range(count))) as envs:
            yield AgentPlayer(envs, wanted, list(spaces.values()))

    def _knowing(self, facts: EnvFacts, **changes: Any) -> Self:
        kind = type(self)(replace(self.env, facts=replace(facts, **changes)))
        kind._spaces = self._spaces
        return kind

    def examine(self, stall_seconds: float, ask_lives: bool) -> EnvFacts:
        with building():
            facts, self._spaces = self.first_facts()
        try:
            facts = self._knowing(facts)._played(stall_seconds)
        except _FAILURES as error:
            return replace(_with_masks(facts, {}, self.agent_spaces()), **fault_of(error))
        with contextlib.suppress(*_FAILURES), time_limit(stall_seconds):
            facts = self._knowing(facts)._with_own_state()
        return self._knowing(facts)._with_way_of_saving(stall_seconds)

    def _steps(self, rounds: int) -> int:
        facts = self.env.facts
        rounds = min(rounds, _SLOW_ROUNDS) if facts.step_time.seconds > _SLOW_STEP else rounds
        return rounds * (len(facts.agents) if facts.takes_turns else 1)

    def _played(self, stall_seconds: float) -> EnvFacts:
        """Add to the facts what random play shows: the masks, and whether it is a contest."""
        facts, count = self.env.facts, self.sample_size
        log = RewardLog(count, len(facts.agents))
        with time_limit(stall_seconds) as watch, self.player(count) as player:

            def note(call: str) -> None:
                _check_finite(facts, player, call)
                log.note(player.out.info[AGENTS], player.ended)
                watch.begin("")

            player.reset()
            note("reset")
            for step in range(self._steps(_ROUNDS_FOR_MASKS // count)):
                if step < _SLOW_ROUNDS or player.step_time.seconds < _SLOW_STEP:
                    player.step()
                    note("step")
            # Ids and bits depend on these two, and the further play on the machine's speed.
            masked = _with_masks(facts, player.envs.rows.mask_sources, self.agent_spaces())
            masked = replace(masked, steps_a_turn=log.steps_a_turn() if facts.takes_turns else 1)
            usual = self._steps(_ROUNDS // count)
            for step in range(usual * _IF_NO_REWARD):
                # By its quickest step, so that a busy machine does not shorten the play.
                is_long = step * player.step_time.seconds > _MORE_SECONDS
                if is_long or (step >= usual and log.has_rewards):
                    break
                player.step()
                note("step")
        return replace(
            masked,
            is_contest=log.is_contest(),
            is_zero_sum=log.is_zero_sum(),
            step_time=player.step_time,
        )

    def _with_own_state(self) -> EnvFacts:
        """Raises unless the env's `state()` works through to the end of an episode."""
        if not (size := self.own_state_size()):
            return self.env.facts
        kind = self._knowing(self.env.facts, has_state=True, state_size=size)
        with kind.player(state=True) as player:
            player.reset()
            for _ in range(self._steps(_ROUNDS_FOR_STATE)):
                player.step()
                if player.is_done:
                    break
        return kind.env.facts

    def _with_way_of_saving(self, stall_seconds: float) -> EnvFacts:
        facts, reason = self.env.facts, "a copy of the env does not go on as the original does"
        for way in self.ways_of_saving():
            try:
                with time_limit(stall_seconds):
                    if self._knowing(facts, saving=way)._resumes_exactly():
                        return replace(facts, saving=way)
            except EnvMistake as mistake:
                reason = f"the env does not pickle, and {mistake}"
            except _FAILURES as error:
                reason = f"the env cannot be saved ({describe_error(error)})"
        return replace(facts, saving=None, why_unsaved=reason)

    def _resumes_exactly(self) -> bool:
        """Save envs that have a past, and see whether restored ones give the same steps."""
        count, steps = min(self.sample_size, 2), self._steps(_COMPARED_ROUNDS)
        wanted, spaces = wanted_for_play(self.env.facts, count), list(self.agent_spaces().values())
        with self.player(count) as player:
            for seed, length in enumerate((steps // 2, 3)):
                player.reset(seed)
                for _ in range(length):
                    player.step()
            if not (saved := player.envs.save()):
                player.envs.pickled()
                return False
            record = [(player.step(), _results(player)) for _ in range(steps)]
            player.reset(None)
        with contextlib.closing(self.open(wanted, saved, range(count))) as envs:
            copy = AgentPlayer(envs, wanted, spaces)
            for actions, results in record:
                envs.step(actions, copy.out)
                if _results(copy) != results:
                    return False
            copy.reset(None)
            return copy.seen() == player.seen()

    def timing(self) -> EnvTiming:
        """How far this play gets depends on the clock, so it finds no facts."""
        facts = self.env.facts
        if not facts.timings:
            facts.timings.append(EnvTiming(*facts.step_time))
            if facts.step_time.seconds < _SLOW_STEP and not (facts.mistake or facts.trouble):
                with (
                    contextlib.suppress(*_FAILURES),
                    trying_user_code(),
                    time_limit(_STALL_SECONDS),
                ):
                    facts.timings[0] = self._timed()
        return facts.timings[0]

    def time_limit(self, envs: Any) -> int | None:
        """The most steps of an episode of these open envs, if they say."""
        return None

    def _timed(self) -> EnvTiming:
        steps, age, ends = 0, 0, list[int]()
        with self.player(self.env.count if self.env.facts.is_vector else 1) as player:
            player.reset()
            player.step()  # A first step may pay for warming up.
            player.reset()
            computing, until = 0.0, time.perf_counter() + _TIMED_SECONDS
            while steps < 5 or time.perf_counter() < until:
                actions, began = player.action(), time.process_time()
                player.envs.step(actions, player.out)
                computing, steps, age = computing + time.process_time() - began, steps + 1, age + 1
                if player.ended[0]:
                    ends, age = [*ends, age], 0
            limit = self.time_limit(player.envs)
        waiting = max(self.env.facts.step_time.seconds - self.env.facts.step_time.cpu_seconds, 0)
        return EnvTiming(
            computing / steps + waiting, computing / steps, episode_steps(limit, ends, age)
        )


def _results(player: AgentPlayer) -> bytes:
    return player.seen() + player.out.info[AGENTS]["reward"].tobytes()


def _check_finite(facts: EnvFacts, player: AgentPlayer, call: str) -> None:
    observations, rewards = player.out.observations, player.out.info[AGENTS]["reward"]
    if np.isfinite(observations).all() and np.isfinite(rewards).all():
        return
    for place, columns in enumerate(AgentLayout(facts).observations):
        for what, values in {
            "observation": observations[:, columns],
            "reward": rewards[:, place],
        }.items():
            if len(bad := values[~np.isfinite(values)]):
                raise EnvMistake(
                    f"{call} gave {bad[0]} in the {what} of {facts.agents[place].name}; all its "
                    "numbers should be finite"
                )


def _with_masks(
    facts: EnvFacts, seen: dict[int, MaskSource], spaces: dict[str, Spaces]
) -> EnvFacts:
    """An agent that showed no mask, perhaps as it never acted, is taken to be like its equals."""
    each, agents = list(spaces.values()), []
    for place, (own, agent) in enumerate(zip(each, facts.agents, strict=True)):
        source = seen.get(place) or next((seen[at] for at in sorted(seen) if each[at] == own), None)
        if not source and isinstance(own[0], gym.spaces.Dict) and MASK in own[0].spaces:
            source = "observation"
        agents.append(Agent(agent.name, replace(agent.facts, mask_source=source)))
    sources = (agent.facts.mask_source for agent in agents)
    return replace(facts, agents=tuple(agents), mask_source=next(filter(None, sources), None))
