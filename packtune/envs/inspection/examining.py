"""Finds an env's `EnvFacts` before anything starts, by building, resetting and stepping it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from packtune.envs.building.builder import EnvBuilder, autoreset_mode
from packtune.envs.building.constructors import WorkerIndex
from packtune.envs.building.families import known_cure
from packtune.envs.builtin import arcade
from packtune.envs.failures import EnvMistake
from packtune.envs.inspection.contract import checked_layers
from packtune.envs.inspection.random_play import Player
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
from packtune.envs.stepping.raw_rewards import has_reward_wrappers
from packtune.envs.stepping.stalls import Stalled, StallWatch
from packtune.errors import BadInput, describe_error, error_and_place, place_of
from packtune.hyperparameters.env_facts import EnvFacts

# These come from a slip in the code. Any other error may come from this machine, which need not be
# one that trains.
_SLIPS = (AttributeError, IndexError, NameError, NotImplementedError, TypeError)


class EnvDoesNotBuild(BadInput):
    """The env's code was found, and its constructor raised."""


def examine(builder: EnvBuilder, stall_seconds: float, ask_lives: bool = False) -> EnvFacts:
    """Raises BadInput where the env cannot be built. What goes wrong later is in its facts.

    A library's emulator is trusted, and is reset only with `ask_lives`.
    """
    hide = builder.mask.text
    try:
        facts = _examined(builder, stall_seconds, ask_lives)
    except BadInput as error:
        raise type(error)(*map(hide, error.problems)) from (
            None if builder.mask else error.__cause__
        )
    return replace(
        facts,
        mistake=facts.mistake and hide(facts.mistake),
        trouble=facts.trouble and hide(facts.trouble),
        why_unsaved=facts.why_unsaved and hide(facts.why_unsaved),
    )


def _examined(builder: EnvBuilder, stall_seconds: float, ask_lives: bool) -> EnvFacts:
    is_emulator, worker = arcade.is_arcade(builder.reference), WorkerIndex()
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as lifetime:
        lifetime.callback(worker.release)
        with _building():
            torch_env = builder.torch_env()
            if builder.env.wrappers and (torch_env or is_emulator):
                raise BadInput("it steps as a whole batch, so it takes no wrappers")
            if torch_env:
                facts = facts_of(torch_env.observation_space, torch_env.action_space)
                return replace(facts, is_torch=True, is_vector=True, needs_gpu=torch_env.needs_gpu)
            env = _vector_form(builder, worker)
            is_vector = env is not None
            env = env if is_vector else builder.single(worker)
            try:
                facts = replace(facts_of(*spaces_of(env)), is_vector=is_vector)
                facts = replace(facts, needs_gpu=getattr(env, "needs_gpu", False))
                facts = replace(facts, is_atari=arcade.is_atari(builder.reference, env))
            except BaseException:
                env.close()
                raise
            if is_emulator:
                lives = ask_lives and "lives" in env.reset(seed=0)[1]
                env.close()
                return replace(facts, lives=lives, threaded=True, slow_to_restore=True)
        watch = StallWatch(stall_seconds, ends_process=False)
        lifetime.callback(watch.close)
        watch.begin("")
        return _tried(builder, env, facts, worker)


def read_spaces(builder: EnvBuilder) -> tuple[Any, Any]:
    """Build one env, for its observation and action space alone."""
    if torch_env := builder.torch_env():
        return spaces_of(torch_env)
    with contextlib.closing(builder.sample()) as env:
        return spaces_of(env)


@contextlib.contextmanager
def _building() -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        fault = error_and_place(error)
        raise EnvDoesNotBuild(f"building the env raised {fault}{known_cure(fault)}") from error


def _vector_form(builder: EnvBuilder, worker: WorkerIndex) -> Any:
    size = builder.sample_size
    try:
        with _building():
            return builder.vector(size, worker=worker)
    except EnvDoesNotBuild as error:
        if arcade.is_arcade(builder.reference):
            raise
        raise EnvDoesNotBuild(
            f"{error}; it was given num_envs={size}, which num_envs_per_env_runner sets"
        ) from error.__cause__


def _tried(builder: EnvBuilder, env: Any, facts: EnvFacts, worker: WorkerIndex) -> EnvFacts:
    """Add what shows once the env plays, and close it."""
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
    except EnvMistake as mistake:
        facts = replace(facts, mistake=str(mistake))
    except _SLIPS as error:
        facts = replace(facts, mistake=f"the env raised {error_and_place(error)}")
    except Stalled as error:
        facts = replace(facts, trouble=f"{error}{place_of(error)}")
    except (Exception, SystemExit) as error:
        fault = error_and_place(error)
        facts = replace(facts, trouble=f"the env raised {fault}{known_cure(fault)}")
    facts = replace(
        facts, lives=player.lives, mask_source=player.mask_source, step_time=player.step_time
    )
    facts = replace(facts, **_way_of_saving(builder, env, worker, replay))
    if may_remember and not (facts.running_statistics or facts.mistake or facts.trouble):
        return replace(facts, running_statistics=remembering_wrapper(builder, facts))
    return facts


def _way_of_saving(
    builder: EnvBuilder, env: Any, worker: WorkerIndex, replay: Callable[[Any], bool] | None
) -> dict[str, Any]:
    """Close the env, and find out on the way how it can be saved."""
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
            if replay(builder):
                return {"saving": "state"}
        reason = "a new env that is given its state does not go on as the original does"
    return {"saving": None, "why_unsaved": reason}
