"""The hash seed of the processes that step envs. It decides the order of a set of strings.

Python reads it only as it starts, so whoever starts such a process passes these variables on.
"""

import os
from collections.abc import Mapping

VARIABLE = "PYTHONHASHSEED"
OURS = "PACKTUNE_SET_HASH_SEED"
"""Tells a process that the seed which it has inherited is not the user's."""


def users_hash_seed(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variable, if the user has set it."""
    is_users = variables.get(VARIABLE) and not variables.get(OURS)
    return {VARIABLE: variables[VARIABLE]} if is_users else {}


def hash_seed_variables(seed: int = 0) -> dict[str, str]:
    """The variables that give a new process the user's hash seed, or else this one."""
    return users_hash_seed() or {VARIABLE: str(seed % 2**32), OURS: "1"}
