"""Saves and restores the state of an RLlib config's callbacks, which RLlib's checkpoints omit.

That is their instance and class attributes, and any policies that they have added, as in self-play.
"""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import ray.cloudpickle
from ray.actor import ActorHandle
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import force_list
from ray.tune import Trainable

from packtune.ray_compat import callbacks_of_runner, given_module_spec

State = dict[tuple[int, bool, str], bytes | None]
"""Pickled attributes, by the callback's index, whether it is a class attribute, and its name.

The value is None for one that cannot be pickled.
"""
# A copy of one of these would be cut off from the run.
_LIVE = (Trainable, EnvRunner, ActorHandle, gym.Env, gym.vector.VectorEnv)


class _Pickler(ray.cloudpickle.CloudPickler):
    def persistent_id(self, value: Any) -> None:
        if isinstance(value, _LIVE):
            raise pickle.PicklingError


def _pickled(value: Any) -> bytes | None:
    with contextlib.suppress(Exception), io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()
    return None


def _owner(callback: Any, name: str) -> type:
    return next((each for each in type(callback).__mro__ if name in vars(each)), type(callback))


def _state_of(callbacks: list[Any]) -> State:
    state: State = {}
    for place, callback in enumerate(callbacks):
        for name in dir(type(callback)):
            value = vars(_owner(callback, name)).get(name)
            is_code = callable(value) or hasattr(value, "__get__")
            if not (is_code or name.startswith(("__", "_abc", "_annotated"))):
                state[place, True, name] = _pickled(value)
        state |= {(place, False, name): _pickled(each) for name, each in vars(callback).items()}
    return state


def _restore(callbacks: list[Any], state: State) -> list[str]:
    """Set the callbacks' saved attributes. Returns the names of those that could not be saved."""
    lost = []
    for (place, is_of_class, name), saved in state.items():
        for callback in callbacks[place : place + 1]:
            holder = _owner(callback, name) if is_of_class else callback
            if saved:
                setattr(holder, name, pickle.loads(saved))
            elif not isinstance(getattr(holder, name, None), _LIVE):
                lost.append(f"{type(callback).__name__}.{name}")
    return lost


def _in_each_process(algorithm: Any, work: Callable[[list[Any], str], Any]) -> dict[str, Any]:
    """Call `work` on the callbacks of the algorithm and of each env runner, with their name."""
    found = {"algorithm": work(force_list(algorithm.callbacks), "algorithm")}
    groups = {"runner": algorithm.env_runner_group, "evaluator": algorithm.eval_env_runner_group}
    for kind, group in groups.items():

        def on_runner(runner: Any, kind: str = kind) -> tuple[str, Any]:
            name = f"{kind} {runner.worker_index}"
            return name, work(callbacks_of_runner(runner), name)

        found |= dict(group.foreach_env_runner(on_runner)) if group else {}
    return found


def has_callback_objects(config: Any) -> bool:
    return any(each.__name__ != "RLlibCallback" for each in force_list(config.callbacks_class))


def callback_functions(config: Any) -> Iterator[Any]:
    for name, value in vars(config).items():
        yield from force_list(value) if name.startswith("callbacks_on_") else ()


def saved_callbacks(algorithm: Any) -> bytes:
    config, saved = algorithm.config, {}
    if has_callback_objects(config):
        saved["attributes"] = _in_each_process(algorithm, lambda each, _: _state_of(each))
    if config.is_multi_agent:
        names = "policies", "policy_mapping_fn", "policies_to_train"
        saved["agents"] = {name: getattr(config, name) for name in names}
        saved["modules"] = given_module_spec(config)
    return bytes(ray.cloudpickle.dumps(saved))


def with_added_policies(config: Any, saved: bytes) -> Any:
    state = pickle.loads(saved)
    if "agents" in state and set(state["agents"]["policies"]) != set(config.policies):
        return config.multi_agent(**state["agents"]).rl_module(rl_module_spec=state["modules"])
    return config


def restore_callbacks(algorithm: Any, saved: bytes) -> list[str]:
    """Restore the callbacks' attributes in every process. Returns the names of lost ones."""
    if not (states := pickle.loads(saved).get("attributes")):
        return []
    lost = _in_each_process(algorithm, lambda each, name: _restore(each, states.get(name, {})))
    return sorted({name for names in lost.values() for name in names})
