"""Stands in for `wandb agent`, within a script that uses the real wandb package.

Each run is offline, gets the trial's settings in its config, and sends the trial what it logs.
"""

from __future__ import annotations

import fnmatch
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Send = Callable[..., None]


def take_over(request: dict[str, Any], send: Send, wandb: Any) -> None:
    """Patch the imported `wandb` module. A user's module that only has its name is left alone."""
    if not hasattr(wandb, "sdk"):
        return
    config, log, init = _Config(request, send), _Log(request, send), wandb.init

    @functools.wraps(init)
    def init_for_trial(*arguments: Any, **options: Any) -> Any:
        if not request["is_online"]:
            options["mode"] = "offline"
        if request["wandb_folder"]:
            options["dir"] = request["wandb_folder"]
        before, run = wandb.run, init(*arguments, **options)
        if run is not before:
            log.begin()
            config.give_to(run.config)
        return run

    def agent(sweep_id: str, function: Any = None, *arguments: Any, **options: Any) -> None:
        if function is None:
            raise RuntimeError("packtune is the agent here, so name your program in the command")
        function()
        wandb.finish()

    wandb.init, wandb.agent, wandb.sweep = init_for_trial, agent, lambda *_, **__: "packtune"
    if not request["is_online"]:
        wandb.login = lambda *_, **__: True
    run_class, config_class = wandb.sdk.wandb_run.Run, wandb.sdk.wandb_config.Config
    _call_after(run_class, "log", log.on_log)
    _call_after(run_class, "define_metric", log.on_define_metric)
    _call_after(wandb.sdk.wandb_summary.Summary, "update", log.on_summary)
    for name in ("__getitem__", "get", "__contains__", "keys", "items", "_as_dict"):
        _call_before(config_class, name, functools.partial(config.on_call, name))
    _call_before(config_class, "__getattribute__", config.on_attribute)


def _call_after(kind: type, name: str, then: Callable[..., None]) -> None:
    method = getattr(kind, name)

    @functools.wraps(method)
    def both(self: Any, *arguments: Any, **options: Any) -> Any:
        result = method(self, *arguments, **options)
        then(*arguments, **options)
        return result

    setattr(kind, name, both)


def _call_before(kind: type, name: str, first: Callable[..., None]) -> None:
    method = getattr(kind, name)

    def both(self: Any, *arguments: Any) -> Any:
        first(self, *arguments)
        return method(self, *arguments)

    setattr(kind, name, both)


class _Config:
    """Puts a run's settings into `wandb.config`, and tells the trial which the script reads.

    The seed goes only to a script that has one there or asks for one, since another may pass its
    whole config on as keywords.
    """

    def __init__(self, request: dict[str, Any], send: Send) -> None:
        self._settings, self._seed, self._send = request["settings"], request["seed"], send
        self._unread: set[str] = set()
        self._unseeded: Any = None

    def give_to(self, config: Any) -> None:
        defaults = dict(config.items())
        settings = _with_whole_numbers(self._settings, defaults)
        config.merge_locked(settings, user="sweep", _allow_val_change=True)
        self._unread = set(settings)
        self._unseeded = None if "seed" in settings else config
        self._send("wandb.init", list(defaults))

    def on_attribute(self, config: Any, name: str) -> None:
        if name in ("_items", "__dict__"):
            self.on_call("items", config)

    def on_call(self, method: str, config: Any, key: Any = None, *_: Any) -> None:
        is_pending = self._unread if key is None else key in self._unread
        may_seed = config is self._unseeded and key in (None, "seed")
        if not (is_pending or may_seed) or not _is_called_by_script():
            return
        if may_seed and (key == "seed" or "seed" in object.__getattribute__(config, "_items")):
            self._unseeded = None
            config.merge_locked({"seed": self._seed}, user="sweep", _allow_val_change=True)
        if is_pending and method not in ("keys", "__contains__"):
            read = set(self._unread) if key is None else {key}
            self._unread -= read
            self._send("wandb.config", sorted(read))


def _is_called_by_script() -> bool:
    """Whether the script itself is reading its config, and not printing or writing it, or wandb."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__") in (__name__, "wandb.sdk.wandb_config"):
        name = frame.f_code.co_name
        if frame.f_globals["__name__"] != __name__ and name not in ("__getattr__", "as_dict"):
            return False
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").partition(".")[0] != "wandb")


def _with_whole_numbers(value: Any, default: Any) -> Any:
    """Turn whole floats such as 1e6 into integers, as W&B does, unless the default is a float."""
    if isinstance(value, dict):
        defaults = default if isinstance(default, dict) else {}
        return {key: _with_whole_numbers(each, defaults.get(key)) for key, each in value.items()}
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e16
    return int(value) if is_whole and not isinstance(default, float) else value


class _Log:
    """Sends the trial the score and metrics that a script logs, and each other name once.

    The steps are the first of: the key that the spec names, the score's `step_metric`, `step=`, the
    key `steps`, and the number of calls.
    """

    def __init__(self, request: dict[str, Any], send: Send) -> None:
        self._score, self._steps_key, self._send = request["score"], request["steps"], send
        self._wanted = {self._score, *request["metrics"]}
        self._names: set[str] = set()
        self.begin()

    def begin(self) -> None:
        self._axis = None if self._steps_key == "steps" else self._steps_key
        self._latest: dict[str, Any] = {}
        self._step: int | None = None
        self._calls = 0

    def on_define_metric(self, name: str, step_metric: Any = None, *_: Any, **__: Any) -> None:
        if step_metric and self._steps_key == "steps" and fnmatch.fnmatchcase(self._score, name):
            self._axis = getattr(step_metric, "name", step_metric)

    def on_log(self, data: Mapping[str, Any], step: Any = None, commit: Any = None) -> None:
        self._step = self._step if step is None else int(step)
        self._calls += commit is not False
        self._report("wandb.log", data, self._calls + (commit is False))

    def on_summary(self, d: Mapping[str, Any]) -> None:
        self._report("wandb.summary", d, max(self._calls, 1))

    def _report(self, source: str, data: Mapping[str, Any], calls: int) -> None:
        values = dict(_flattened(data))
        self._latest.update({k: _plain(values[k]) for k in (self._axis, "steps") if k in values})
        given = (self._latest.get(self._axis or ""), self._step, self._latest.get("steps"))
        steps = next((each for each in given if isinstance(each, (int, float))), None)
        wanted = {name: _plain(values[name]) for name in self._wanted if name in values}
        new = [name for name in values if name not in self._names]
        self._names.update(new)
        if wanted or new:
            self._send(source, steps, calls, wanted, new)


def _flattened(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _plain(value: Any) -> Any:
    """Convert a logged value to a float. For one that is no number, return its type's name."""
    if value is None or isinstance(value, str):
        return None if value is None else "str"
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return type(value).__name__
