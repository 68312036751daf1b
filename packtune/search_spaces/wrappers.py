"""An entry of a spec's `wrappers`."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, PlainValidator


@dataclass(frozen=True)
class Wrapper:
    """`use` names a class or function, which gets the env and then `settings` as keywords."""

    use: str
    settings: dict[str, Any] = field(default_factory=dict)

    def written(self) -> Any:
        return {"use": self.use} | self.settings if self.settings else self.use


def _wrapper(entry: Any) -> Wrapper:
    settings = dict(entry) if isinstance(entry, dict) else {"use": entry}
    use = settings.pop("use", None)
    if isinstance(use, str) and re.fullmatch(r"\w+(\.\w+)+", use):
        raise ValueError(f"write a colon before the class, as in {':'.join(use.rsplit('.', 1))}")
    if not isinstance(use, str) or not re.fullmatch(r".+:.+", use):
        raise ValueError(
            "expected package.module:Class or file.py:Class, or a mapping with that under 'use'"
        )
    return Wrapper(use, settings)


Wrappers = Annotated[list[Annotated[Wrapper, PlainValidator(_wrapper)]], Field(max_length=64)]
