"""Warns of what a valid spec asks for that its author may not have meant."""

from collections.abc import Iterator

from packtune.algorithms.values import format_size
from packtune.engines.registry import ENGINES
from packtune.search_spaces.document import KeyPath
from packtune.search_spaces.expansion import unused_parameters
from packtune.sweeps.prepared import PreparedSweep


def spec_warnings(prepared: PreparedSweep) -> Iterator[tuple[KeyPath, str]]:
    """Yields the spec key that each warning is about, and its text."""
    spec, configs = prepared.spec, prepared.configs
    for name, condition in unused_parameters(spec, configs).items():
        yield ("params", name), f"has no effect: it applies only where {condition}"

    for each in ENGINES.values():
        yield from each.spec_warnings(spec, configs)

    inexact = (config.engine.name for config in configs if not config.engine.resumes_exactly)
    if spec.search.halving and (engine := next(inexact, None)):
        yield (
            ("search", "halving"),
            f"the {engine} engine resumes inexactly at each rung, so reruns cannot check it",
        )

    flattened = (config.env.facts for config in configs if config.params.model == "mlp")
    images = next((env for env in flattened if env.uint8 and len(env.shape) > 2), None)
    if images and "model" not in spec.params:
        yield (
            ("env",),
            f"its images of shape {images.shape} are flattened into an MLP; see docs/pixels.md",
        )

    buffer = max(config.params.host_buffer(config.env.facts) for config in configs)
    if buffer.size > prepared.allowance:
        yield (
            ("recovery", "checkpoint_disk"),
            f"leaves {format_size(prepared.allowance)} for a checkpoint, and {buffer.name} takes "
            f"up to {format_size(buffer.size)}: an interrupted run may lose its progress",
        )
