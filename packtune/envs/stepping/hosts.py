"""Where a trial's envs step: in its own process, as here, or in env processes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from packtune.envs.building.builder import EnvBuilder
from packtune.envs.failures import EnvFailure, call_env
from packtune.envs.stepping.copies import Copies
from packtune.envs.stepping.run_envs import EnvsWanted, RunEnvs, SavedEnvs, StepArrays
from packtune.envs.stepping.stalls import StallWatch
from packtune.envs.stepping.vector_groups import VectorGroups
from packtune.envs.stepping.vectors import Vector
from packtune.errors import is_out_of_memory
from packtune.secret_values import Mask

OpenEnvs = Copies | Vector | VectorGroups


class Playing(NamedTuple):
    """A run's row of its stack, its envs, and where they write."""

    row: int
    envs: Any
    out: StepArrays


class EnvHost(Protocol):
    """Whatever goes wrong in the envs that it opens comes out as an `EnvFailure`."""

    def open(
        self, owner: str, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None = None
    ) -> RunEnvs:
        """Build or restore the envs of the run with the key `owner`."""

    def step(self, playing: Sequence[Playing], actions: np.ndarray) -> dict[int, EnvFailure]:
        """Step the envs of several runs, each with its row of `actions`. Returns who failed."""

    def close(self) -> None: ...


def open_envs(
    builder: EnvBuilder,
    wanted: EnvsWanted,
    saved: Sequence[SavedEnvs] | None = None,
    positions: range | None = None,
) -> OpenEnvs:
    """A run's envs in this process. Only copies of a plain env can be opened in part."""
    if not builder.facts.is_vector:
        return Copies(builder, wanted, positions or range(wanted.count), saved)
    try:
        return Vector(builder, wanted, saved)
    except Exception as error:
        if saved or builder.sample_size in (1, wanted.count) or is_out_of_memory(error):
            raise
    return VectorGroups(builder, wanted)


class WatchedEnvs:
    """`RunEnvs` whose errors and hangs come out as an `EnvFailure`."""

    def __init__(self, envs: OpenEnvs, watch: StallWatch, owner: str, mask: Mask) -> None:
        self.envs, self._watch, self.owner, self._mask = envs, watch, owner, mask

    def reset(self, seed: int | None, out: StepArrays) -> None:
        call_env(self._watch, self.owner, self.envs.reset, seed, out, mask=self._mask)

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        call_env(self._watch, self.owner, self.envs.step, actions, out, mask=self._mask)

    def save(self) -> Sequence[SavedEnvs] | None:
        return self.envs.save()

    def close(self) -> None:
        call_env(self._watch, self.owner, self.envs.close, mask=self._mask)


class InProcess:
    """The `EnvHost` that steps one run's envs after another's, in the calling process."""

    def __init__(self, builder: EnvBuilder, watch: StallWatch) -> None:
        self._builder, self._watch, self._mask = builder, watch, builder.mask

    def open(
        self,
        owner: str,
        wanted: EnvsWanted,
        saved: Sequence[SavedEnvs] | None = None,
        positions: range | None = None,
    ) -> WatchedEnvs:
        envs = call_env(
            self._watch, owner, open_envs, self._builder, wanted, saved, positions, mask=self._mask
        )
        return WatchedEnvs(envs, self._watch, owner, self._mask)

    def step(self, playing: Sequence[Playing], actions: np.ndarray) -> dict[int, EnvFailure]:
        failures, count, chosen = {}, actions.shape[1], None
        if playing and not self._builder.facts.is_vector:
            # For all runs at once, since a run often has only one env.
            chosen = playing[0].envs.envs.decoder.each(actions.reshape(len(actions) * count, -1))
        for row, envs, out in playing:
            try:
                if chosen is None:
                    envs.step(actions[row], out)
                else:
                    call_env(
                        self._watch,
                        envs.owner,
                        envs.envs.play,
                        chosen,
                        row * count,
                        out,
                        mask=self._mask,
                    )
            except EnvFailure as failure:
                failures[row] = failure
        return failures

    def close(self) -> None:
        """The envs are closed by whoever opened them."""
