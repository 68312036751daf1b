"""Finds the last observations in a simulator's `info`, unless they have missed a wrapper.

A wrapper that changes a step's observation mostly leaves the one in `info` as it was. The value at
a time limit would then be that of an observation in other units.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from packtune.envs.stepping.run_envs import FINAL
from packtune.envs.wrappers import layers_of

FINAL_KEYS = FINAL, "final_observation", "terminal_observation"
_Marks = list[tuple[Any, int]]


def key_of_finals(info: Mapping[str, Any]) -> str | None:
    return next((key for key in FINAL_KEYS if info.get(key) is not None), None)


def step_through_wrappers(envs: Any, actions: Any) -> tuple[Any, bool]:
    """A step's results, and whether a wrapper has changed its observation but not the last ones.

    That shows in which arrays they are, so no value is read. Nothing is put between the layers,
    since a wrapper may use the attributes of the next.
    """
    *wrappers, simulator = layers_of(envs)
    if not wrappers:
        return envs.step(actions), False
    own, inner_step, inner = vars(simulator).get("step"), simulator.step, list[Any]()

    def noted(*arguments: Any, **keywords: Any) -> Any:
        results = inner_step(*arguments, **keywords)
        inner[:] = _marks(results)
        return results

    simulator.step = noted
    try:
        results = envs.step(actions)
    finally:
        del simulator.step
        vars(simulator).update({"step": own} if own else {})
    kept = list(map(_are_same, inner, _marks(results)))
    return results, kept == [False, True]


def _marks(results: Any) -> list[_Marks]:
    """The arrays of the observation and of the last ones, each with its count of writes."""
    if not (isinstance(results, tuple | list) and results and isinstance(results[-1], Mapping)):
        return []
    observation, *_, info = results
    finals = info[key] if (key := key_of_finals(info)) else []
    return [[(x, _writes(x)) for x in tree_leaves(each)] for each in (observation, finals)]


def _writes(array: Any) -> int:
    return array._version if isinstance(array, Tensor) and not array.is_inference() else 0


def _are_same(first: _Marks, second: _Marks) -> bool:
    return [(id(x), writes) for x, writes in first] == [(id(x), writes) for x, writes in second]
