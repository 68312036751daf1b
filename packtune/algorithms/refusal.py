"""The reason why a config cannot run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Refusal:
    """`keys` are the settings involved. The one to change comes first."""

    keys: tuple[str, ...]
    reason: str
