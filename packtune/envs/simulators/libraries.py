"""Builds the tasks of Isaac Lab and ManiSkill by name. Only a simulator's process imports them."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from packtune.envs.stepping.run_envs import FINAL
from packtune.envs.wrappers import layers_of
from packtune.errors import BadInput, suggestion

# Isaac Sim ends its process as it closes, so its app stays open for as long as that lives.
_OPEN_APPS = contextlib.ExitStack()
Wrap = Callable[[Any], Any]
"""Puts an env into the spec's wrappers."""


def _require_task(task: str, library: str, tasks: Collection[str]) -> None:
    if task not in tasks:
        raise BadInput(f"{library} has no task '{task}'; {suggestion(task, tasks)}")


def _isaac_lab(
    task: str,
    wrap: Wrap,
    num_envs: int,
    seed: int,
    device: str,
    action_limit: float | None = None,
    **settings: Any,
) -> Any:
    """`physics`, `renderer` and `presets` select as on its command line. Other keys are paths."""
    app = importlib.import_module("isaaclab.app")
    if not hasattr(app, "launch_simulation"):
        raise BadInput(
            "isaaclab/NAME needs Isaac Lab 3; for an earlier one, name a function that builds the "
            "env, as docs/guides/simulators.md shows"
        )
    parse_env_cfg = importlib.import_module("isaaclab_tasks.utils").parse_env_cfg
    tasks = [name for name, each in gym.registry.items() if "env_cfg_entry_point" in each.kwargs]
    _require_task(task, "Isaac Lab", tasks)
    selectors = [name for name in ("physics", "renderer", "presets") if name in settings]
    overrides = [f"{name}={settings.pop(name)}" for name in selectors]
    config = parse_env_cfg(task, device=device, num_envs=num_envs, overrides=overrides)
    config.seed, config.compute_final_obs = seed, True
    for path, value in settings.items():
        _set_path(config, path, value)
    _OPEN_APPS.enter_context(app.launch_simulation(config, {"device": device}))
    env: Any = gym.make(task, cfg=config)
    if hasattr(env.unwrapped, "possible_agents"):
        env.close()
        raise BadInput("it is a task of several agents, and a simulator's must have one")
    if action_limit:
        shape = env.unwrapped.single_action_space.shape
        env.unwrapped.single_action_space = gym.spaces.Box(-action_limit, action_limit, shape)
    return wrap(env)


def is_of_isaac_lab(env: Any) -> bool:
    bases = type(layers_of(env)[-1]).__mro__
    return any(each.__module__.startswith("isaaclab") for each in bases)


def _set_path(config: Any, path: str, value: Any) -> None:
    """Set a field such as `rewards.alive.weight`. A mapping sets each of the fields within."""
    for name in path.split("."):
        owner, fields = config, config if isinstance(config, dict) else vars(config)
        if name not in fields:
            raise BadInput(f"env_config.{path}: there is no '{name}'; {suggestion(name, fields)}")
        config = fields[name]
    if isinstance(value, dict) and config is not None:
        for key, inner in value.items():
            _set_path(config, key, inner)
        return
    value = tuple(value) if isinstance(config, tuple) and isinstance(value, list) else value
    if isinstance(owner, dict):
        owner[name] = value
    else:
        setattr(owner, name, value)


def _mani_skill(
    task: str,
    wrap: Wrap,
    num_envs: int,
    seed: int,
    device: str,
    ignore_terminations: bool = True,
    **settings: Any,
) -> Any:
    _require_task(task, "ManiSkill", resolve_name("mani_skill.utils.registration:REGISTERED_ENVS"))
    backend = settings.pop("sim_backend", "physx_cpu" if device == "cpu" else "physx_cuda")

    def make(count: int) -> Any:
        env = wrap(gym.make(task, num_envs=count, sim_backend=backend, **settings))
        return with_resets(env, ignore_terminations)

    return _SideBySide([make(1) for _ in range(num_envs)]) if "cpu" in backend else make(num_envs)


def with_resets(env: Any, ignore_terminations: bool = True) -> Any:
    """Put an env of ManiSkill, which never resets itself, into its vector env. Others pass.

    Its tasks terminate on success and pay for each step near it, so a policy would learn to stop
    short. Episodes therefore run to their time limit.
    """
    library = sys.modules.get("mani_skill.envs.sapien_env")
    if not library or not isinstance(layers_of(env)[-1], library.BaseEnv):
        return env
    vector_env = resolve_name("mani_skill.vector.wrappers.gymnasium:ManiSkillVectorEnv")
    return vector_env(env, ignore_terminations=ignore_terminations)


class _SideBySide(VectorEnv[Any, Any, Any]):
    """ManiSkill's vector envs as one, since on a CPU each can hold only a single env."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts, self.num_envs = parts, len(parts)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = parts[0].single_observation_space
        self.single_action_space = parts[0].single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        seeds = np.random.default_rng(seed).integers(2**31, size=self.num_envs).tolist()
        results = (part.reset(seed=own) for part, own in zip(self._parts, seeds, strict=True))
        return tuple(map(_joined, zip(*results, strict=True)))

    def step(self, actions: Any) -> Any:
        from torch.utils._pytree import tree_map

        results = []
        for index, part in enumerate(self._parts):
            *result, info = part.step(tree_map(lambda each, at=index: each[at : at + 1], actions))
            last = info.get("final_observation", result[0])
            results.append((*result, info.get("final_info", info) | {FINAL: last}))
        return tuple(map(_joined, zip(*results, strict=True)))

    def close_extras(self, **kwargs: Any) -> None:
        for part in self._parts:
            part.close()


def _joined(values: Sequence[Any]) -> Any:
    import torch

    if isinstance(first := values[0], Mapping):
        shared = (key for key in first if all(key in each for each in values))
        return {key: _joined([each[key] for each in values]) for key in shared}
    return torch.cat([torch.atleast_1d(x) for x in values]) if torch.is_tensor(first) else first


class Library(NamedTuple):
    """A library whose tasks a spec names as PREFIX/TASK. `packages` compute its steps."""

    make: Callable[..., Any]
    requirement: str
    packages: tuple[str, ...]


LIBRARIES = {
    "isaaclab": Library(_isaac_lab, "isaaclab", ("isaaclab", "isaacsim", "newton", "warp")),
    "maniskill": Library(_mani_skill, "mani-skill", ("mani_skill", "sapien")),
}


def library_of(reference: str) -> Library | None:
    prefix, _, task = reference.partition("/")
    return LIBRARIES.get(prefix) if task and ":" not in task else None


def named_maker(reference: str) -> Callable[..., Any]:
    """What builds a library's task. Raises BadInput if that library is not installed."""
    library = library_of(reference)
    assert library
    if not importlib.util.find_spec(package := library.packages[0]):
        raise BadInput(f"{package} is not installed: pip install {library.requirement}")
    return functools.partial(library.make, reference.partition("/")[2])
