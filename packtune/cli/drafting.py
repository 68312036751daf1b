"""What `init` and `tune` share: trying a bare env, and writing a spec with comments."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError

from packtune.analysis.display import plural
from packtune.cli.goal_envs import goal_params, hindsight_algorithm, success_search
from packtune.envs.inspection.catalog import env_of, examine
from packtune.envs.inspection.needs import needed_count, needed_wrapper, outcome_metrics
from packtune.errors import BadInput, flow_yaml, not_one_of, short_repr
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.agents import SelfPlay
from packtune.hyperparameters.presets import PRESETS
from packtune.hyperparameters.values import respelt
from packtune.search_spaces.configs import UNEXAMINED, RunEnv
from packtune.search_spaces.own_algorithms import is_reference
from packtune.search_spaces.schema.spec import Spec
from packtune.user_code import trying_user_code

Row = tuple[str, str]
"""A line of the spec, and its comment."""
GAME_COMMENT = "scored against the opponent; ranked by a tournament"
USUAL_ALGORITHM = "PPO"
COUNT = "num_envs_per_env_runner"
# A replay buffer of images, and the room on disk for the checkpoints that hold such buffers.
FRAMES_IN_A_BUFFER, DISK_FOR_FRAMES = 50_000, "64GiB"


def with_fast_preset(algorithm: Any) -> Any:
    """The proper spelling of an algorithm that has `preset: fast`. Raises BadInput for another.

    A user's class, or a reference to one, stays as it is.
    """
    if isinstance(algorithm, type) or is_reference(algorithm):
        return algorithm
    if (algorithm := respelt(algorithm, PRESETS["fast"])) not in PRESETS["fast"]:
        raise BadInput(f"--algorithm: {not_one_of(algorithm, PRESETS['fast'])}")
    return algorithm


def wrapper_entry(given: Any) -> Any:
    """A `--wrapper` as a spec has it: a reference, or a mapping if it begins with a brace."""
    if not (isinstance(given, str) and given.lstrip().startswith("{")):
        return given
    try:
        return YAML(typ="safe", pure=True).load(given)
    except YAMLError:
        raise BadInput(
            f"--wrapper: {short_repr(given)} is not YAML; write package.module:Class, or "
            "{use: package.module:Class, keyword: value}"
        ) from None


class Needs(NamedTuple):
    """What an env needs before it trains: further `wrappers`, each with why, and `params`.

    `keys` are other entries of the spec, such as a game's `self_play`, and `search` those of
    that section.
    """

    wrappers: list[tuple[Any, str]]
    params: dict[str, Any]
    keys: dict[str, Any]
    search: dict[str, Any]


def needs_of(spec: Spec) -> Needs:
    bare, stall_seconds = env_of(spec, spec.env_config), spec.recovery.stall_seconds
    count = None if COUNT in spec.params else needed_count(bare, stall_seconds)
    env = replace(bare, count=count or bare.count)
    needed = needed_wrapper(env, stall_seconds)
    wrappers = [(needed.wrapper.written(), needed.reason)] if needed else []
    facts = UNEXAMINED if needed else _facts_if_any(env, stall_seconds)
    is_contest = facts.is_contest or facts.is_zero_sum
    is_game = is_contest and not (spec.self_play or spec.search.objective)
    keys = {"self_play": SelfPlay()._asdict()} if is_game else {}
    params = ({COUNT: count} if count else {}) | goal_params(spec, facts)
    return Needs(wrappers, params, keys, success_search(spec, replace(env, facts=facts)))


def algorithm_for(spec: Spec) -> str:
    """The algorithm for a spec's env, where the user has named none."""
    facts = _facts_if_any(env_of(spec, spec.env_config), spec.recovery.stall_seconds)
    return hindsight_algorithm(facts) or USUAL_ALGORITHM


def _facts_if_any(env: RunEnv, stall_seconds: float) -> EnvFacts:
    """A fault of the env is passed over, since the check of the whole spec reports it."""
    with contextlib.suppress(BadInput), trying_user_code():
        return examine(env, stall_seconds)
    return UNEXAMINED


def metrics_of(env: RunEnv, spec: Spec) -> list[Any]:
    """The entries of `metrics` for the outcomes that the env's `info` reports."""
    return [each.written() for each in outcome_metrics(env, spec.recovery.stall_seconds)]


def commented(rows: Iterable[Row]) -> str:
    rows = list(rows)
    width = min(max(len(text) for text, comment in rows if comment), 40)
    return "".join(
        f"{text:{width}}  # {comment}\n" if comment else f"{text}\n" for text, comment in rows
    )


def wrapper_rows(wrappers: Sequence[tuple[Any, str]]) -> list[Row]:
    head = [("wrappers:", "innermost first" if wrappers[1:] else "")] if wrappers else []
    return head + [(f"  - {scalar(entry)}", reason) for entry, reason in wrappers]


def scalar(value: Any) -> str:
    """Write a value as YAML, leaving a reference such as file.py:Class without quotes."""
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w.][\w./-]*:[\w./-]+", value)
    return value if is_plain else flow_yaml(value)


def spaces_in_words(env: EnvFacts) -> str:
    if env.agents:
        first, *others = (spaces_in_words(agent.facts) for agent in env.agents)
        count = plural(len(env.agents), "agent") + (" in turns" if env.takes_turns else "")
        return f"{count}; {first if set(others) <= {first} else 'their spaces differ'}"
    seen = " x ".join(map(str, env.shape))
    parts = [f"{sum(env.choices)} discrete options"] if env.choices else []
    parts += [f"{env.axes} continuous"] if env.axes else []
    return f"observations: {seen}; actions: {' and '.join(parts)}"
