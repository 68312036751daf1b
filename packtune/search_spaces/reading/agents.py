"""Reads what `params` may say about several agents: their groups, and the pool of `self_play`."""

from typing import Any

from packtune.hyperparameters.parameter import SELF_PLAY_PREFIX, Parameter, Role
from packtune.search_spaces.reading.axis_reader import AxisReader
from packtune.search_spaces.reading.document import Document, KeyPath
from packtune.search_spaces.schema.sections import PoolSize

_POOL = SELF_PLAY_PREFIX + "pool"


def self_play_reader(document: Document, path: KeyPath, name: str) -> AxisReader:
    """The reader of an entry `self_play.NAME`. Raises InvalidEntry unless it may be searched."""
    if name != _POOL:
        reason = "it is the yardstick of all configs; " * (name == SELF_PLAY_PREFIX + "opponent")
        raise document.invalid(path, f"{reason}of self_play, only pool may stand under params")
    if document.data.get("self_play") in (None, False):
        raise document.invalid(path, "needs the line 'self_play: true', outside params")
    return AxisReader(document, name, Parameter(Role.SHAPE, None, "", annotation=PoolSize))


def searched_settings(section: Any) -> list[str]:
    """The keys of a spec's `self_play` that hold a form such as a grid, and so are misplaced."""
    entries = section.items() if isinstance(section, dict) else ()
    return [key for key, value in entries if key == "pool" and isinstance(value, dict)]
