"""An entry of a spec's `wrappers`."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from packtune.search_spaces.schema.axes import LISTS, RANGES


@dataclass(frozen=True)
class Wrapper:
    """An env wrapper. `use` names a class or function, called with the env and `settings`."""

    use: str
    settings: dict[str, Any] = field(default_factory=dict)

    def written(self) -> Any:
        return {"use": self.use} | self.settings if self.settings else self.use


def wrapper_of(entry: Any) -> Wrapper:
    settings = dict(entry) if isinstance(entry, dict) else {"use": entry}
    use = settings.pop("use", None)
    if isinstance(use, str) and re.fullmatch(r"\w+(\.\w+)+", use):
        raise ValueError(f"write a colon before the class, as in {':'.join(use.rsplit('.', 1))}")
    if not isinstance(use, str) or not re.fullmatch(r".+:.+", use):
        raise ValueError(
            "expected package.module:Class or file.py:Class, or a mapping with that under 'use'"
        )
    for name, value in settings.items():
        if isinstance(value, dict) and len(value) == 1 and value.keys() <= {*LISTS, *RANGES}:
            raise ValueError(
                f"to search {name}, give each list of wrappers: wrappers: {{grid: [[...], [...]]}}"
            )
    return Wrapper(use, settings)


Wrappers = Annotated[list[Annotated[Wrapper, PlainValidator(wrapper_of)]], Field(max_length=64)]
