"""The reason why a config cannot run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Refusal:
    """`keys` are the settings involved. The one to change comes first.

    `is_harmless` marks a setting that could be trained with, and would only have no effect.
    `refuses_spec` marks one that the spec's author must settle, where skipping the config would
    leave a comparison that nobody asked for.
    """

    keys: tuple[str, ...]
    reason: str
    is_harmless: bool = False
    refuses_spec: bool = False
