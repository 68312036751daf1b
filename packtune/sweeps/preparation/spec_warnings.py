"""Warns of what a valid spec asks for that its author may not have meant."""

from collections.abc import Iterator, Sequence

from packtune.analysis.objectives.registry import incomparable_returns
from packtune.engines.own.base import OwnEngine
from packtune.engines.registry import ENGINES
from packtune.hyperparameters.values import format_size
from packtune.search_spaces.configs import Config
from packtune.search_spaces.expansion import unused_parameters
from packtune.search_spaces.reading.document import KeyPath
from packtune.search_spaces.schema.spec import Spec
from packtune.sweeps.policy_keeping import policy_warnings
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.preparation.secret_checks import secret_warnings
from packtune.sweeps.searches.registry import SEARCH_METHODS


def spec_warnings(prepared: PreparedSweep) -> Iterator[tuple[KeyPath, str]]:
    """Yields the spec key that each warning is about, and its text."""
    spec, configs = prepared.spec, [c for each in prepared.configs for c in each.on_each_env]
    yield from secret_warnings(spec)
    if incomparable := incomparable_returns(spec):
        yield ("search", "objective"), incomparable
    for name, condition in unused_parameters(spec, configs).items():
        yield ("params", name), f"has no effect: it applies only where {condition}"
    if isinstance(engine := configs[0].engine, OwnEngine):
        yield from engine.spec_warnings(spec, configs)
        return
    if spec.algorithms[1:] and spec.stop.iterations:
        yield ("stop", "iterations"), "the algorithms' iterations differ in size; use stop.steps"

    for part in spec.algorithm_parts:
        own = [config for config in configs if config.params.algorithm == part.algorithm]
        for each in ENGINES.values():
            yield from each.spec_warnings(part, own)

    yield from SEARCH_METHODS[spec.search.method].warnings(spec, configs)
    yield from _env_warnings(spec, configs)

    flattened = (config.env.facts for config in configs if config.params.model == "mlp")
    parts = (part for env in flattened for part in env.images or [env])
    images = next((each for each in parts if each.uint8 and len(each.shape) > 2), None)
    if images and "model" not in spec.params:
        yield (
            ("env",),
            f"its images of shape {images.shape} are flattened into an MLP; "
            "see docs/guides/algorithms.md",
        )

    yield from policy_warnings(prepared, configs)
    buffer = max(
        config.params.saved_buffer(config.env.facts, spec.stop.steps) for config in configs
    )
    if buffer.size > prepared.allowance:
        yield (
            ("recovery", "checkpoint_disk"),
            f"leaves {format_size(prepared.allowance)} for a checkpoint, and {buffer.name} takes "
            f"up to {format_size(buffer.size)}: an interrupted run may lose its progress",
        )


def _env_warnings(spec: Spec, configs: Sequence[Config]) -> Iterator[tuple[KeyPath, str]]:
    envs = [config.env.facts for config in configs]
    if trouble := next((env.trouble for env in envs if env.trouble), None):
        yield ("env",), f"when it was tried on this machine, {trouble}"
