"""Prepares a Python process of a trainer that knows nothing of packtune.

It holds torch and JAX to the GPU share. In a script it also starts the modules beside this one.
Any version of Python may run them, so they import nothing of packtune. Nor do they import torch,
JAX or wandb: they wait until the program does.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any


class _AfterImport:
    """An import hook that calls `then` with a module, right after that module has been imported."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._is_asking = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_hand_over(module: Any) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = execute_and_hand_over
        return spec


def _after_import(name: str, then: Callable[[Any], None]) -> None:
    sys.meta_path.insert(0, _AfterImport(name, then))


class _Share:
    """Gives a fraction of the card to torch or JAX, and half to each once both have started on it.

    JAX's limit is fixed when it starts. So if it comes first, only torch's is halved.
    """

    def __init__(self, fraction: float) -> None:
        self._fraction, self._has_jax = fraction, False
        self._cuda: Any = None

    def _cap_torch(self) -> None:
        fraction = self._fraction / 2 if self._has_jax else self._fraction
        for card in range(self._cuda.device_count()):
            self._cuda.set_per_process_memory_fraction(fraction, card)

    def await_torch(self, torch: Any) -> None:
        def cap() -> None:
            self._cuda = torch.cuda
            self._cap_torch()

        torch.cuda._lazy_call(cap)

    def await_jax(self, xla_client: Any) -> None:
        """JAX's CUDA plugin asks this module for its options as it starts."""

        def options_within_the_share() -> Any:
            options = usual()
            self._has_jax = not os.environ.get("JAX_PLATFORMS", "").startswith("cpu")
            if self._cuda:
                options["memory_fraction"] = self._fraction / 2
                self._cap_torch()
            return options

        if hasattr(xla_client, "generate_pjrt_gpu_plugin_options"):
            usual: Callable[[], Any] = xla_client.generate_pjrt_gpu_plugin_options
            xla_client.generate_pjrt_gpu_plugin_options = options_within_the_share


def _serve_script(scratch: str) -> None:
    """Install the hooks that the trial's request asks for. They send it lines of JSON."""
    import json

    with open(os.path.join(scratch, "request.json"), encoding="utf-8") as file:
        request = json.load(file)

    def send(*message: Any) -> None:
        with open(os.path.join(scratch, "messages"), "ab", buffering=0) as file:
            file.write(json.dumps(message).encode() + b"\n")

    # Now, since the program may change its import path.
    imports, wandb_runs = map(importlib.import_module, ("_packtune_imports", "_packtune_wandb"))
    imports.report_imports(send)
    _after_import("wandb", functools.partial(wandb_runs.take_over, request, send))
    if request["links"]:
        links = importlib.import_module("_packtune_links").Links(*request["links"])
        sys.addaudithook(links.on_audit_event)
        _after_import("torch", links.guard_torch_save)


def _run_the_hidden_sitecustomize() -> None:
    elsewhere = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _start() -> None:
    fraction, scratch = map(os.environ.get, ("PACKTUNE_GPU_FRACTION", "PACKTUNE_SCRATCH"))
    if fraction:
        share = _Share(float(fraction))
        _after_import("torch", share.await_torch)
        _after_import("jaxlib.xla_client", share.await_jax)
    if scratch and os.path.exists(os.path.join(scratch, "request.json")):
        _serve_script(scratch)
    _run_the_hidden_sitecustomize()


if __name__ == "sitecustomize":
    _start()
