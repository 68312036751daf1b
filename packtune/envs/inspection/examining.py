"""Finds the `EnvFacts` of a Gymnasium env or vector env, by playing, saving and closing it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv

from packtune.envs.building.constructors import WorkerIndex
from packtune.envs.building.families import known_cure
from packtune.envs.failures import EnvMistake
from packtune.envs.goals.inspection import goals_of
from packtune.envs.inspection.contract import checked_layers
from packtune.envs.inspection.random_play import Build, Player, time_limit
from packtune.envs.inspection.running_statistics import (
    has_own_wrappers,
    known_normaliser,
    remembering_wrapper,
)
from packtune.envs.saving.pickles import (
    close_and_watch,
    offers_state,
    pickled,
    restores_itself,
)
from packtune.envs.spaces.facts import facts_of, spaces_of
from packtune.envs.stepping.stalls import Stalled
from packtune.envs.stepping.vectors import autoreset_mode
from packtune.envs.wrappers import has_reward_wrappers
from packtune.errors import BadInput, describe_error, error_and_place, place_of
from packtune.hyperparameters.env_facts import EnvFacts

# These come from a slip in the code. Any other error may come from this machine, which need not be
# one that trains.
_SLIPS = (AttributeError, IndexError, NameError, NotImplementedError, TypeError)


class EnvDoesNotBuild(BadInput):
    """The env's code was found, and its constructor raised."""


@contextlib.contextmanager
def building(advice: str = "") -> Iterator[None]:
    """Turn an error in this block into `EnvDoesNotBuild`, with `advice` after its message."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        fault = error_and_place(error)
        message = f"building the env raised {fault}{known_cure(fault)}{advice}"
        raise EnvDoesNotBuild(message) from error


def facts_from_play(env: Any, worker: WorkerIndex, build: Build, stall_seconds: float) -> EnvFacts:
    """Examine an env that has just been built with `worker`, and close it. `build` makes more."""
    with building():
        try:
            bases = type(getattr(env, "unwrapped", env)).__mro__
            facts = replace(
                facts_of(*spaces_of(env)),
                is_vector=isinstance(env, VectorEnv),
                steps_jointly=type(env) is CartPoleVectorEnv,
                needs_gpu=getattr(env, "needs_gpu", False),
                is_atari=any(base.__module__.startswith("ale_py") for base in bases),
            )
        except BaseException:
            env.close()
            raise
    with time_limit(stall_seconds):
        facts = _played(build, env, facts, worker)
    with time_limit(stall_seconds):
        return replace(facts, goals=goals_of(build, facts))


def fault_of(error: BaseException) -> dict[str, Any]:
    """The `mistake` or `trouble` in the facts of an env that raised this as it was played."""
    if isinstance(error, EnvMistake):
        return {"mistake": str(error)}
    if isinstance(error, Stalled):
        return {"trouble": f"{error}{place_of(error)}"}
    fault = error_and_place(error)
    if isinstance(error, _SLIPS):
        return {"mistake": f"the env raised {fault}"}
    return {"trouble": f"the env raised {fault}{known_cure(fault)}"}


def _played(build: Build, env: Any, facts: EnvFacts, worker: WorkerIndex) -> EnvFacts:
    """Play an env, add to its facts what that shows, and close it."""
    at_once = isinstance(env, VectorEnv) and autoreset_mode(env) != AutoresetMode.NEXT_STEP
    facts = replace(facts, resets_at_once=at_once, wraps_rewards=has_reward_wrappers(env))
    player, replay, may_remember = Player(env, facts), None, has_own_wrappers(env)
    try:
        facts = replace(facts, running_statistics=known_normaliser(env))
        with checked_layers(env):
            player.reset()
            player.step()
        while player.wants_more_timing():
            player.step()
        replay = player.record() if offers_state(env) else None
    except (Exception, SystemExit, Stalled) as error:
        facts = replace(facts, **fault_of(error))
    facts = replace(
        facts, lives=player.lives, mask_source=player.mask_source, step_time=player.step_time
    )
    facts = replace(facts, **_way_of_saving(build, env, worker, replay))
    if may_remember and not (facts.running_statistics or facts.mistake or facts.trouble):
        return replace(facts, running_statistics=remembering_wrapper(build, facts))
    return facts


def _way_of_saving(
    build: Build, env: Any, worker: WorkerIndex, replay: Callable[[Any], bool] | None
) -> dict[str, Any]:
    """Close the env, and return the facts that say how it can be saved, or why it cannot."""
    reason, working = None, []
    try:
        pickled(env)
    except (Exception, Stalled) as error:
        reason = f"the env does not pickle ({describe_error(error)})"
    with contextlib.suppress(Exception, SystemExit, Stalled):
        working = close_and_watch(env)
    if worker.is_taken:
        reason = "the env reads worker_index, which a copy of it must not share"
    if holding := [each for each in working if not restores_itself(each)]:
        reason = f"{type(holding[0]).__name__} holds something that its close() releases"
    if reason is None:
        return {"slow_to_restore": bool(working)}
    if replay and all(each is env.unwrapped for each in holding):
        with contextlib.suppress(Exception, SystemExit, Stalled):
            if replay(build):
                return {"saving": "state"}
        reason = "a new env that is given its state does not go on as the original does"
    return {"saving": None, "why_unsaved": reason}
