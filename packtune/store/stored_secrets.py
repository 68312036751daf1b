"""Takes the typed secrets out of a spec that is to be stored, and puts them back."""

from typing import Any

from packtune.secret_values import DataPath, Mask, with_leaves

# The keys under which a user may write any text. A mark elsewhere would make the spec invalid.
_FREE_KEYS = ("name", "env_config", "wrappers", "params", "exclude", "rllib", "start_from")
_FREE_ENTRIES = (("script", "command"), ("script", "settings"), ("final_evaluation", "env_config"))

Originals = dict[str, Any]
"""For each masked value of a spec, the value as it was typed."""


def without_secrets(spec: dict[str, Any]) -> tuple[dict[str, Any], Originals]:
    """A written spec with its typed secrets masked, and what `with_secrets` needs to undo that."""
    mask = Mask(Mask.of(spec).typed)
    originals: Originals = {}
    if not mask:
        return spec, originals
    masked = mask.data(spec)
    free_keys = _FREE_KEYS if spec.get("score_ranges") else (*_FREE_KEYS, "env")

    def choose(path: DataPath, typed: Any) -> Any:
        value = masked
        for key in path:
            value = value[key]
        is_free = path[0] in free_keys or path[:2] in _FREE_ENTRIES
        if not (is_free and isinstance(value, str)) or value == typed:
            return typed
        originals[value] = typed
        return value

    return with_leaves(spec, choose), originals


def with_secrets(data: Any, originals: Originals) -> Any:
    """A stored spec or a run's parameters, as they were typed."""
    return with_leaves(
        data, lambda _, value: originals.get(value, value) if isinstance(value, str) else value
    )
