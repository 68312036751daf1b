"""The reason why a config cannot run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Refusal:
    """`keys` are the settings involved. The one to change comes first.

    `is_harmless` marks a setting that could be trained with, and would only have no effect.
    """

    keys: tuple[str, ...]
    reason: str
    is_harmless: bool = False
