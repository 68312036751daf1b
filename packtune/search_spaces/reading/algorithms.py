"""Reads a spec's `algorithm`: built-in names, and references to classes of the user's."""

from collections.abc import Mapping
from typing import Any

from packtune.errors import BadInput, not_one_of
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.hyperparameters.subclassing import LOSS_METHODS
from packtune.hyperparameters.values import respelt
from packtune.search_spaces.own_algorithms import (
    OwnAlgorithm,
    is_reference,
    stand_in,
    with_code,
)
from packtune.search_spaces.reading.document import Document, KeyPath
from packtune.search_spaces.reading.other_tools import ALIASES
from packtune.search_spaces.reading.own_trainers import COLUMNS
from packtune.search_spaces.reading.unused_names import require_effect
from packtune.search_spaces.schema.spec import KEYS

_LATER_COLUMNS = ("cost", "on_front", "iteration", *LOSS_METHODS)


class AlgorithmReader:
    """Validates algorithms' names, and collects the classes of the user's own in `own`.

    With `declarations`, those are built from that stored data, and none of the user's code runs.
    """

    def __init__(self, document: Document, declarations: Mapping[str, Any] | None) -> None:
        self._document, self._declarations = document, declarations
        self.own: dict[str, type[OwnAlgorithm]] = {}

    def read(self, path: KeyPath, written: Any) -> str:
        """The algorithm's proper name. Raises InvalidEntry where there is no such algorithm."""
        name = respelt(written, ALGORITHMS)
        if is_reference(name):
            try:
                self.own[name] = self._class_of(name)
            except BadInput as error:
                raise self._document.invalid(path, str(error)) from None
        elif not (isinstance(name, str) and name in ALGORITHMS):
            is_file = str(name).endswith(".py")
            message = f"name its class too, as in {name}:MyPPO"
            message = message if is_file else not_one_of(str(name), ALGORITHMS)
            raise self._document.invalid(path, message)
        return str(name)

    def _class_of(self, reference: str) -> type[OwnAlgorithm]:
        document, prefix = self._document, self._document.algorithm_prefixes[reference]
        if self._declarations is not None:
            return stand_in(reference, prefix, self._declarations.get(reference))
        kind = with_code(reference, prefix, document.folder, document.objects)
        for name in kind.declaration.parameters:
            if taken := _other_use(name):
                raise BadInput(f"{name} is {taken}; give your parameter another name")
        require_effect(kind)
        return kind


def _other_use(name: str) -> str | None:
    if name in COLUMNS or name in _LATER_COLUMNS:
        return "a column of the results"
    if name in ALIASES:
        return f"another name for {ALIASES[name]}"
    return "a key of the spec" if name in KEYS else None
