"""The spec that `packtune init` prints."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ruamel.yaml import YAML, YAMLError

from packtune.analysis.display import plural
from packtune.envs.inspection.catalog import env_of
from packtune.envs.inspection.needs import needed_count, needed_wrapper, outcome_metrics
from packtune.errors import BadInput, flow_yaml, not_one_of, short_repr
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.values import respelt
from packtune.resources.advice import SLOW_STEP
from packtune.resources.machines.nodes import this_machine
from packtune.search_spaces.configs import Config
from packtune.search_spaces.reading.validation import SpecReader
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.preparation.wall_clock import estimate_wall_clock

Row = tuple[str, str]
"""A line of the spec, and its comment."""
_CRITIC_RATES = "critic_lr: {grid: [1e-3, 3e-3]}"
# For each algorithm: what to search, and the steps for vectors and for images.
_STARTS = {
    "PPO": (["lr: {grid: [5e-4, 1.5e-3, 4e-3]}"], 100_000, 2_000_000),
    "DQN": (["lr: {grid: [5e-4, 1e-3, 2e-3]}"], 100_000, 2_000_000),
    "SAC": ([_CRITIC_RATES, "gamma: {grid: [0.98, 0.99]}"], 20_000, 20_000),
    "TD3": ([_CRITIC_RATES, "exploration_noise: {grid: [0.1, 0.3]}"], 20_000, 20_000),
}
_FOR_IMAGES = {
    "PPO": ["lr: {grid: [1e-4, 2.5e-4]}"],
    "DQN": ["lr: {grid: [5e-5, 1e-4]}", "replay_capacity: 50_000"],
}
# From this many seconds a step, the usual budget would take hours. It is then cut to a fifth.
_VERY_SLOW_STEP, _CUT, _FEWEST_STEPS = 0.005, 5, 20_000
_LONG_SWEEP = 1800


def first_spec(env: str, algorithm: str, wrappers: Sequence[str] = ()) -> str:
    """Try an env, and write a commented spec that suits it, as YAML.

    Each of `wrappers` is a reference, or a mapping as a spec would have it. Raises BadInput where
    the env is faulty, or the algorithm cannot train it.
    """
    if (algorithm := respelt(algorithm, _STARTS)) not in _STARTS:
        raise BadInput(f"--algorithm: {not_one_of(algorithm, _STARTS)}")
    wrapping = [(_wrapper_entry(each), "") for each in wrappers]
    head: dict[str, Any] = {"env": env, "algorithm": algorithm, "preset": "fast"}
    head |= {"stop": {"steps": 1}, "wrappers": [entry for entry, _ in wrapping]}
    spec = SpecReader(head, ()).spec
    bare, stall_seconds = env_of(spec, {}), spec.recovery.stall_seconds
    if count := needed_count(bare, stall_seconds):
        head["params"], bare = {"num_envs_per_env_runner": count}, replace(bare, count=count)
    if needed := needed_wrapper(bare, stall_seconds):
        wrapping.append((needed.wrapper.written(), needed.reason))
    config = prepare(head | {"wrappers": [entry for entry, _ in wrapping]}).configs[0]
    tried = config.env

    rows = [(f"env: {_scalar(env)}", _spaces(tried.facts))]
    if wrapping:
        rows.append(("wrappers:", "innermost first" if wrapping[1:] else ""))
        rows += [(f"  - {_scalar(entry)}", reason) for entry, reason in wrapping]
    if metrics := [flow_yaml(each.written()) for each in outcome_metrics(tried, stall_seconds)]:
        rows.append((f"metrics: [{', '.join(metrics)}]", "from info; reported beside the score"))
    rows += [
        (f"algorithm: {algorithm}", ""),
        ("preset: fast", "sets all that is not under params"),
        ("params:", "a grid tries each value; a plain value is fixed"),
        *((f"  {text}", comment) for text, comment in _params(config, count)),
        ("seeds: 3", "runs of each config; they train together"),
        _stop(algorithm, tried.facts),
    ]
    if tried.facts.has_frames and algorithm == "DQN":
        rows.append(("recovery: {checkpoint_disk: 64GiB}", "each run saves its replay buffer"))
    width = min(max(len(text) for text, comment in rows if comment), 40)
    written = "".join(
        f"{text:{width}}  # {comment}\n" if comment else f"{text}\n" for text, comment in rows
    )
    return f"{written}# {_how_long(written)}\n"


def _how_long(written: str) -> str:
    """The spec's last line. For a long sweep it also warns, since the spec may go to a file."""
    machine = this_machine()
    try:
        prepared = prepare(YAML(typ="safe", pure=True).load(written))
        seconds, sentence = estimate_wall_clock(prepared, *prepared.plan([machine]))
    except BadInput:
        return "This machine cannot train it; packtune plan says why."
    text = f"On this machine's {plural(int(machine.cpus), 'core')} {sentence}."
    if (seconds or 0) > _LONG_SWEEP:
        text += " To shorten it, lower seeds or stop.steps."
        print(f"warning: this is a long sweep. {text}", file=sys.stderr)
    return text


def _wrapper_entry(text: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text) if text.lstrip().startswith("{") else text
    except YAMLError:
        raise BadInput(
            f"--wrapper: {short_repr(text)} is not YAML; write package.module:Class, or "
            "{use: package.module:Class, keyword: value}"
        ) from None


def _is_very_slow(facts: EnvFacts) -> bool:
    return facts.step_time.seconds > _VERY_SLOW_STEP and not facts.is_vector


def _params(config: Config, count: int | None) -> list[Row]:
    algorithm, model, facts = config.params.algorithm, config.params.model, config.env.facts
    searched = _STARTS[algorithm][0]
    if facts.has_frames:
        searched = _FOR_IMAGES.get(algorithm, searched)
    rows = [(line, "") for line in searched]
    if model == "mlp" and any(image.uint8 for image in facts.images):
        rows.append(("model: mlp", "" if facts.has_frames else "too small a grid for nature_cnn"))
    if count:
        rows.append((f"num_envs_per_env_runner: {count}", "the env refuses the preset's number"))
    if facts.has_mask:
        rows.append(("action_mask: true", f"the env has a mask, in its {facts.mask_source}"))
    if _is_very_slow(facts) and algorithm == "PPO" and not facts.has_frames:
        rows.append(("train_batch_size: 512", "more updates from few steps"))
    if facts.step_time.seconds > SLOW_STEP and not (facts.threaded or facts.is_torch):
        off = "" if _is_very_slow(facts) else "# "
        advice = "the env is slow: give it the cores that you have"
        rows.append((f"{off}num_env_processes: 8", advice))
    return rows


def _stop(algorithm: str, facts: EnvFacts) -> Row:
    _, for_vectors, for_images = _STARTS[algorithm]
    steps, comment = for_images if facts.has_frames else for_vectors, "for each run"
    if _is_very_slow(facts):
        steps = max(steps // _CUT, _FEWEST_STEPS)
        minutes = steps * facts.step_time.seconds / 60
        comment += f"; the env alone takes about {minutes:.0f} CPU minutes for them"
    return f"stop: {{steps: {steps:_}}}", comment


def _scalar(value: Any) -> str:
    """Write a value as YAML, leaving a reference such as file.py:Class without quotes."""
    is_plain = isinstance(value, str) and re.fullmatch(r"\w[\w./-]*:[\w./-]+", value)
    return value if is_plain else flow_yaml(value)


def _spaces(env: EnvFacts) -> str:
    seen = " x ".join(map(str, env.shape))
    parts = [f"{sum(env.choices)} discrete options"] if env.choices else []
    parts += [f"{env.axes} continuous"] if env.axes else []
    return f"observations: {seen}; actions: {' and '.join(parts)}"
