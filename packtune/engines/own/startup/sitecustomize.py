"""Caps torch's GPU memory in a Python process that knows nothing of packtune.

Any version of Python may run this, so it imports nothing of ours. It does not import torch either,
but waits until the program does.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


def _cap(torch: Any) -> None:
    for card in range(torch.cuda.device_count()):
        torch.cuda.set_per_process_memory_fraction(float(os.environ["PACKTUNE_GPU_FRACTION"]), card)


class _TorchFinder:
    """Finds torch as the other finders would, and has it cap itself when it first uses CUDA."""

    _is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_cap(torch: Any) -> None:
                execute(torch)
                torch.cuda._lazy_call(lambda: _cap(torch))

            spec.loader.exec_module = execute_and_cap
        return spec


def _run_the_hidden_sitecustomize() -> None:
    elsewhere = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TorchFinder())
    _run_the_hidden_sitecustomize()
