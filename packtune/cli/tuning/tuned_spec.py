"""The spec that `packtune tune` writes for an env and a time."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from packtune.cli.drafting import (
    DISK_FOR_FRAMES,
    FRAMES_IN_A_BUFFER,
    GAME_COMMENT,
    USUAL_ALGORITHM,
    Row,
    algorithm_for,
    commented,
    metrics_of,
    needs_of,
    scalar,
    spaces_in_words,
    wrapper_rows,
)
from packtune.cli.tuning.sizing import Sizes, batch_for, sizes_for
from packtune.errors import flow_yaml
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.agents import SelfPlay
from packtune.hyperparameters.groups.off_policy import ReplayParams
from packtune.hyperparameters.presets import Task
from packtune.hyperparameters.registry import OWN_TRAINERS
from packtune.hyperparameters.spaces import SPACES
from packtune.resources.machines.nodes import Node
from packtune.resources.run_time import TimeModel, expected_time
from packtune.search_spaces.configs import MODULE_PARAMETERS
from packtune.search_spaces.expansion import grid_points, sample_near, unset_values
from packtune.search_spaces.reading.validation import SpecReader
from packtune.search_spaces.schema.sections import Checks, Search
from packtune.store.stored_secrets import without_secrets
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.preparation.preparing import prepare_spec
from packtune.user_code import file_part

_ANY_STEPS = 10**7
_WORTH_A_STACK, _MANY_RUNS = 0.07, 40
_NOT_FOR_SET = [
    *((key,) for key in ("env", "algorithm", "search", "stop", *OWN_TRAINERS)),
    *(("search", key) for key in ("method", "seconds")),
    *(("stop", key) for key in ("iterations", "seconds")),
]
_NAMING_CODE = "env", "wrappers", "algorithm", "setup"
_ORDER = ["name", "env", "env_config", "wrappers", "metrics", "self_play", "algorithm", "preset"]
_ORDER += ["params", "search", "seeds", "stop", "final_evaluation", "checks"]
_COMMENTS = {
    "self_play": GAME_COMMENT,
    "preset": "the search begins here",
    "search": "to go on, raise seconds and run this file",
    "seeds": "most configs get only the first",
    "stop": "for each run",
    "checks": "the finalists and the preset get fresh seeds",
}


class TunedSpec(NamedTuple):
    """A spec as plain `data`, its env's facts, and how it was sized."""

    data: dict[str, Any]
    facts: EnvFacts
    sizes: Sizes

    def as_yaml(self) -> str:
        return commented(row for key in self.data for row in self._rows(key, self.data[key]))

    def _rows(self, key: str, value: Any) -> Iterator[Row]:
        if key == "wrappers" and isinstance(value, list):
            yield from wrapper_rows([(each, "") for each in value])
        elif key in ("params", "search") and value:
            yield f"{key}:", _COMMENTS.get(key, "")
            yield from ((f"  {flow_yaml(n)}: {scalar(each)}", "") for n, each in value.items())
        else:
            comment = spaces_in_words(self.facts) if key == "env" else _COMMENTS.get(key, "")
            yield f"{key}: {scalar(value)}", comment

    def moved_to(self, folder: Path) -> "TunedSpec":
        """This spec for a file in `folder`: paths from the working folder are made from there."""

        def path(name: str) -> str:
            is_relative = not (name.startswith(("/", "~")) or "://" in name)
            return os.path.relpath(Path.cwd() / name, folder.resolve()) if is_relative else name

        def code(value: Any) -> Any:
            if isinstance(value, dict):
                return {
                    k: code(v) if k in ("use", "grid", "choice") else v for k, v in value.items()
                }
            if isinstance(value, list):
                return list(map(code, value))
            file = isinstance(value, str) and file_part(value)
            return path(file) + value.removeprefix(file) if file else value

        data, search = dict(self.data), self.data["search"]
        data |= {key: code(data[key]) for key in _NAMING_CODE if key in data}
        modules = {n: code(v) for n, v in data["params"].items() if n in MODULE_PARAMETERS}
        data["params"] = data["params"] | modules
        if data.get("start_from"):
            data["start_from"] = path(data["start_from"])
        if opponent := isinstance(game := data.get("self_play"), dict) and game.get("opponent"):
            is_policy = isinstance(opponent, str) and SelfPlay(opponent).policy_file
            data["self_play"] = game | {"opponent": path(opponent) if is_policy else code(opponent)}
        if earlier := search.get("learn_from"):
            names = [earlier] if isinstance(earlier, str) else earlier
            data["search"] = search | {"learn_from": list(map(path, names))}
        return self._replace(data=data)


def tuned_spec(
    head: dict[str, Any], seconds: float, overrides: Sequence[str], nodes: Sequence[Node]
) -> TunedSpec:
    """Try the env of `head`, and size a sweep to the time. What `overrides` set stays as it is.

    Raises BadInput for a faulty env or override, and where the time is too short.
    """
    batch = batch_for(sum(node.cpus for node in nodes))
    search = {"method": "auto", "space": "builtin", "seconds": seconds, "batch": batch}
    head = head | {"preset": "fast", "search": search, "stop": {"steps": _ANY_STEPS}}
    reader = SpecReader(head, overrides)
    _refuse_overrides(reader)
    data = {key: each for key, each in reader.document.data.items() if each is not None}
    needs = needs_of(reader.spec)
    if needs.wrappers:
        data["wrappers"] = [*data.get("wrappers", []), *(entry for entry, _ in needs.wrappers)]
    data = needs.keys | data | {"params": needs.params | data.get("params", {})}
    data["search"] = data["search"] | needs.search
    probe = _probe(data, reader)
    facts = probe.configs[0].env.facts
    if facts.has_frames and issubclass(probe.spec.params_class, ReplayParams):
        data["params"] = {"replay_capacity": FRAMES_IN_A_BUFFER} | data["params"]
        data["recovery"] = {"checkpoint_disk": DISK_FOR_FRAMES} | data.get("recovery", {})
        probe = _probe(data, reader)
    is_given = ("stop", "steps") in reader.document.origins
    steps = probe.spec.stop.steps if is_given else None
    sizes = sizes_for(_typical(probe, 4 * batch), nodes, seconds, steps, probe.spec.checks)
    data = _sized(data, probe, sizes)
    _prepared(data, reader)
    return TunedSpec(data, facts, sizes)


def algorithm_to_tune(head: dict[str, Any], overrides: Sequence[str]) -> str:
    """Choose by the env as `overrides` leave it. Any fault in them is for `tuned_spec` to find."""
    spec = SpecReader(head | {"stop": {"steps": _ANY_STEPS}}, overrides).spec
    is_one_env = len(spec.envs) == 1 and spec.env and len(spec.wrapper_options) == 1
    return algorithm_for(spec) if is_one_env else USUAL_ALGORITHM


def _sized(given: dict[str, Any], probe: PreparedSweep, sizes: Sizes) -> dict[str, Any]:
    """Add the ranges, written out, and all that follows from the env and the sizes."""
    spec, config = probe.spec, probe.configs[0]
    task = Task(config.env.facts, config.params.as_dict(), sizes.steps)
    ranges = SPACES[spec.base_of(spec.algorithm)](task)
    ranges = {name: each for name, each in ranges.items() if name in spec.builtin}
    usual: dict[str, Any] = {"metrics": metrics_of(config.env, spec), "seeds": len(spec.seeds)}
    search = {key: each for key, each in given["search"].items() if key != "space"}
    data = usual | given | {"params": ranges | given["params"], "search": search}
    data["stop"] = given["stop"] | {"steps": sizes.steps}
    checks = {"confirm_seeds": sizes.confirm_seeds, "finalists": sizes.finalists}
    data["checks"] = checks | given.get("checks", {})
    time = expected_time(config, sizes.steps)
    if time.shared < _WORTH_A_STACK * time.each and sizes.runs < _MANY_RUNS:
        # Lone runs end sooner, so the search learns of them sooner and can use its last seconds.
        data["packing"] = {"max_stack": 1} | given.get("packing", {})
    if (evaluation := spec.evaluation) and not spec.final_evaluation:
        # In an env with no time limit, a good policy would play for longer than it has trained.
        episode = math.ceil(2 * TimeModel.measured(config).timing.episode_steps)
        most = min(max(sizes.steps // evaluation.episodes, episode), evaluation.max_steps)
        data["final_evaluation"] = {"episodes": evaluation.episodes, "max_steps": most}
    keys = sorted(data, key=[*_ORDER, *data].index)
    return {key: data[key] for key in keys if data[key] != []}


def _refuse_overrides(reader: SpecReader) -> None:
    spec, document = reader.spec, reader.document
    for path in filter(document.origins.__contains__, _NOT_FOR_SET):
        document.add_problem(path, "tune decides that itself; for more, write a spec with init")
    if spec.envs[1:]:
        document.add_problem(("env",), "tune takes one env; to tune over several, write a spec")
    if without_secrets(document.data)[1]:
        advice = "write {from_env: NAME} in its place"
        document.problems.append(f"a secret would be written into the folder's spec.yaml; {advice}")
    document.raise_problems()


def _probe(data: dict[str, Any], given: SpecReader) -> PreparedSweep:
    """Prepare the spec before its runs are sized, so with no budget that rests on their size."""
    search = {key: each for key, each in data["search"].items() if key != "steps"}
    return _prepared(data | {"search": search}, given)


def _prepared(data: dict[str, Any], given: SpecReader) -> PreparedSweep:
    """Prepare changed data, with the objects and the places for errors that the `given` has."""
    reader = SpecReader(data, objects=given.spec.objects)
    reader.document.raise_problems()
    return prepare_spec(reader.spec, given.document)


def _typical(probe: PreparedSweep, runs: int) -> PreparedSweep:
    """A sweep of about so many runs that cost what a search's do: the preset's, and random ones."""
    spec = probe.spec
    point = sample_near(spec, unset_values(probe.space)) | next(grid_points(spec))
    possible = (c for c in (probe.space.config(point), *probe.configs) if c and not c.refusals)
    configs = list({each.config_id: each for each in possible}.values())[: max(runs // 2, 1)]
    alone = replace(spec, search=Search(), checks=Checks(), final_evaluation=spec.evaluation)
    alone = replace(alone, seeds=list(range(math.ceil(runs / len(configs)))))
    return replace(probe, spec=alone, configs=configs, runs_at_once=None)
