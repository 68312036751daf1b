"""The part of `Trainer` that is the same wherever packtune does not know the policy."""

from collections.abc import Collection
from typing import Any, NoReturn

from packtune.engines.base import PolicyWeights
from packtune.search_spaces.schema.spec import FinalEvaluation


class OpaqueTrainer:
    """A spec that would need to evaluate, copy or set a policy is refused when it is read."""

    warm_up_iterations, works_ahead, reports_tables = 0, False, False

    def __init__(self) -> None:
        self.inexact: dict[str, str | None] = {}
        self.notes: list[str] = []

    def roll_back(self) -> bool:
        return False

    def is_movable(self) -> bool:
        return False

    def policy(self, key: str) -> PolicyWeights:
        return {}

    def evaluate(self, keys: Collection[str], settings: FinalEvaluation) -> NoReturn:
        raise NotImplementedError("the policy is the user's own")

    def _refuse(self, *arguments: Any, **more: Any) -> None:
        raise NotImplementedError("the policy is the user's own")

    copy_run = start_from_policy = _refuse
