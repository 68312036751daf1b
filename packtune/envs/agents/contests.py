"""Tells from the rewards of random play whether an env's agents are opposed."""

import numpy as np

# How strongly two agents' returns must be opposed, and over how many episodes.
_RETURNS, _EPISODES = -0.9, 8
# The same for the changes of their rewards from one action to the next. An agent may have terms of
# its own besides the contested one, as the prey has in a chase.
_CHANGES, _ACTIONS = -0.4, 100


class RewardLog:
    """Keeps what each agent earned for each of its actions, episode by episode."""

    def __init__(self, envs: int, agents: int) -> None:
        self._agents = agents
        self._open = [self._new() for _ in range(envs)]
        self._ended: list[list[list[float]]] = []
        self._steps, self._turns = 0, np.zeros(agents, int)
        self.has_rewards = False

    def _new(self) -> list[list[float]]:
        return [[0.0] for _ in range(self._agents)]

    def note(self, steps: np.ndarray, ended: np.ndarray) -> None:
        """Take in a step's `AGENT_STEP`s, [envs, agents], and which envs ended an episode."""
        self.has_rewards |= bool(steps["reward"].any())
        self._steps, self._turns = self._steps + len(steps), self._turns + steps["due"].sum(axis=0)
        for env, agents in enumerate(steps.tolist()):
            for earned, (reward, *_) in zip(self._open[env], agents, strict=True):
                earned[-1] += reward
            if ended[env]:
                self._ended.append(self._open[env])
                self._open[env] = self._new()
            for earned, (_, is_due, *_) in zip(self._open[env], agents, strict=True):
                earned += [0.0] * is_due

    def steps_a_turn(self) -> int:
        return round(self._steps / int(self._turns.max()))

    @property
    def _returns(self) -> np.ndarray:
        return np.array([list(map(sum, each)) for each in self._ended]).reshape(-1, self._agents)

    def is_zero_sum(self) -> bool:
        """Whether the returns always sum to 0, or vary and always sum to some other constant."""
        if not (returns := self._returns).any():
            return False
        sums, tolerance = returns.sum(1), 1e-6 * abs(returns).max()
        is_varied = len(returns) >= _EPISODES and np.ptp(returns, axis=0).max() > tolerance
        return bool(abs(sums - (sums[0] if is_varied else 0)).max() <= tolerance)

    def is_contest(self) -> bool:
        """Whether what one agent gains, some other clearly loses."""
        if self.is_zero_sum() or _are_opposed(self._returns, _RETURNS, _EPISODES):
            return True
        changes = [np.empty((0, self._agents))]
        # An agent's first entry is from before it acted, and in an open episode its last is unpaid.
        for episode in self._ended + [[own[:-1] for own in each] for each in self._open]:
            length = min((len(own) for own in episode if len(own) > 1), default=1)
            rewards = [own[1:length] or [0.0] * (length - 1) for own in episode]
            changes.append(np.diff(np.array(rewards).T, axis=0))
        return _are_opposed(np.concatenate(changes), _CHANGES, _ACTIONS)


def _are_opposed(samples: np.ndarray, correlation: float, fewest: int) -> bool:
    if len(samples) < fewest:
        return False
    varying = samples[:, samples.std(0) > 1e-9]
    return varying.shape[1] > 1 and bool(np.corrcoef(varying.T).min() < correlation)
