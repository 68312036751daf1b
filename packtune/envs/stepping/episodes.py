"""Adds up rewards into finished episodes, for both engines."""

import numpy as np

from packtune.store.runs.scores import Episode


class EpisodeTally:
    """Tracks the return and length so far of each env's episode, in arrays of [runs, envs]."""

    def __init__(self, returns: np.ndarray, lengths: np.ndarray) -> None:
        self.returns, self.lengths = returns, lengths

    @staticmethod
    def empty(runs: int, envs: int) -> "EpisodeTally":
        return EpisodeTally(np.zeros((runs, envs)), np.zeros((runs, envs), np.int64))

    def add(self, rewards: np.ndarray, done: np.ndarray, real: np.ndarray) -> list[list[Episode]]:
        """Count a stretch of steps. Returns each run's finished episodes, by time and then by env.

        All arguments are [steps, runs, envs]. `real` is false on a step that only resets an env.
        """
        returns, lengths = np.empty(rewards.shape), np.empty(rewards.shape, np.int64)
        rewards, going = np.where(real, rewards, 0), ~done
        with np.errstate(invalid="ignore", over="ignore"):
            for step in range(len(rewards)):
                self.returns = np.add(self.returns, rewards[step], out=returns[step]) * going[step]
                self.lengths = np.add(self.lengths, real[step], out=lengths[step]) * going[step]
        ended = (done & real).swapaxes(0, 1)
        flat = list(
            zip(
                returns.swapaxes(0, 1)[ended].tolist(),
                lengths.swapaxes(0, 1)[ended].tolist(),
                strict=True,
            )
        )
        ends = ended.sum(axis=(1, 2)).cumsum().tolist()
        return [flat[start:end] for start, end in zip([0, *ends], ends, strict=False)]
