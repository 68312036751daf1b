"""Writes parameters.md from the parameters' declarations. `make docs` runs this."""

import json
from pathlib import Path

from packtune.engines.fused.engine import UNSUPPORTED_PARAMETERS
from packtune.engines.rllib.translation import honoured_parameters
from packtune.errors import flow_yaml
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.parameter import Role
from packtune.hyperparameters.presets import Task
from packtune.hyperparameters.registry import ALGORITHMS, algorithms_with, all_parameters
from packtune.hyperparameters.spaces import SPACES
from packtune.search_spaces.configs import UNEXAMINED
from packtune.search_spaces.reading.other_tools import ALIASES

INTRODUCTION = """\
# Parameters

<!-- Written by `make docs` from packtune/hyperparameters/. -->

These go under a spec's `params`, fixed or [searched](spec.md#searched-forms). Names and defaults
are RLlib's, except that `num_env_runners` and `num_learners` are 0.
{aliases}.

An engine honours a parameter or refuses it. Where only one engine takes a value other than the
default, the row says so, and `engine: auto` picks that engine.
"""
RANGES = """\
## Built-in ranges

[`search.space: builtin`](../guides/search.md#the-built-in-ranges) and `packtune tune` search these.
They are for runs of 100,000 steps: `epsilon_steps` follows `stop.steps`, and PPO's largest batch is
at most a fifth of it. Those for images, PPG and TD3 have not been tested by a benchmark.

| algorithm | parameter | vectors | images |
|---|---|---|---|"""
IMAGES = EnvFacts(84 * 84, "discrete", 2, shape=(84, 84, 1), uint8=True)
SECTIONS = {
    Role.NUMBER: (
        "Per-run numbers",
        "Search these freely: MLP runs that differ only in them and in their seeds train together "
        "as one stack.",
    ),
    Role.SHAPE: ("Shapes", "Each different value of one of these needs a trial of its own."),
    Role.RESERVATION: (
        "Reservations",
        "These decide where and how a run is computed. They are part of its id only where the "
        "sweep searches them.",
    ),
}


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def defaults(name: str) -> str:
    """Each default, with the algorithms that have it."""
    owners: dict[str, list[str]] = {}
    for algorithm in algorithms_with(name):
        owners.setdefault(shown(ALGORITHMS[algorithm].declared[name].default), []).append(algorithm)
    if [len(each) for each in owners.values()] == [len(ALGORITHMS)]:
        return f"`{next(iter(owners))}` (all)"
    return "; ".join(f"`{value}` ({', '.join(names)})" for value, names in owners.items())


def row(name: str) -> str:
    parameter = all_parameters()[name]
    notes = [parameter.doc]
    if parameter.only_if:
        notes.append(f"Only where {parameter.only_if.text}.")
    if name in UNSUPPORTED_PARAMETERS:
        notes.append("RLlib engine only.")
    elif name not in honoured_parameters(ALGORITHMS["PPO"]):
        notes.append("Fused engine only.")
    elif name not in honoured_parameters(ALGORITHMS["DQN"]):
        notes.append("For DQN and SAC, fused engine only.")
    return f"| `{name}` | {defaults(name)} | {' '.join(notes)} |"


def range_rows() -> list[str]:
    rows = []
    for algorithm, space in SPACES.items():
        both = [space(Task(facts, {}, 100_000)) for facts in (UNEXAMINED, IMAGES)]
        for name in both[0] | both[1]:
            first, second = (f"`{flow_yaml(s[name])}`" if name in s else "" for s in both)
            second = "the same" if first == second else second
            rows.append(f"| {algorithm} | `{name}` | {first} | {second} |")
    return rows


def page() -> str:
    aliases = ", ".join(f"`{alias}` is read as `{name}`" for alias, name in ALIASES.items())
    lines = [INTRODUCTION.format(aliases=aliases)]
    for role, (title, text) in SECTIONS.items():
        lines += [f"## {title}\n\n{text}\n\n| parameter | default | meaning |\n|---|---|---|"]
        lines += [row(name) for name, each in all_parameters().items() if each.role == role]
        lines += [""]
    return "\n".join([*lines, RANGES, *range_rows(), ""])


if __name__ == "__main__":
    (Path(__file__).parent / "reference" / "parameters.md").write_text(page())
