"""Picks a stack's model and learner, and how they compute: in the kernel, compiled, or eagerly.

The choice follows from the parameters, the device and the machine's compilers, never from a clock.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from packtune.search_spaces.batches import piece_rows
from packtune.search_spaces.parameters import Params
from packtune.sweeps.compilers import NoCompiler, c_compiler
from packtune.sweeps.engines.fused.auxiliary import AuxiliaryPhase
from packtune.sweeps.engines.fused.distributions import distribution_for
from packtune.sweeps.engines.fused.kernel.binding import KernelLearner, KernelMlp
from packtune.sweeps.engines.fused.learner import Learner
from packtune.sweeps.engines.fused.mlp import StackedMlp
from packtune.sweeps.engines.fused.model import Layout, Model
from packtune.sweeps.engines.fused.module_model import ModuleModel
from packtune.sweeps.engines.fused.rollout import Sampler
from packtune.sweeps.engines.fused.stack_envs import StackEnvs
from packtune.sweeps.engines.fused.tiling import Tiling

# The most runs that torch's compiled code takes at a time on a CPU. A lone run pays for all.
_COMPILED_TILE = 8


@dataclass(frozen=True)
class Mode:
    """`note` says why nothing was compiled, where something should have been."""

    name: Literal["kernel", "torch", "eager"] = "eager"
    compiler: str | None = None
    note: str | None = None


class Parts:
    """`stack` holds the parameters of each lane."""

    def __init__(
        self, stack: Sequence[Params], envs: StackEnvs, folder: Path, device: torch.device
    ) -> None:
        params, env, layout = stack[0], envs.facts, Layout.of(stack[0], envs.facts)
        self.distribution = distribution = distribution_for(envs.action_space, device)
        mlp = env.observation_size, params["fcnet_hiddens"], params["fcnet_activation"], layout
        is_mlp, on_cpu = params["model"] == "mlp", device.type == "cpu"
        self.model: Model = StackedMlp(*mlp) if is_mlp else ModuleModel(params, env, folder, device)
        self.mode, learner_class = Mode(), Learner
        self.tiling = Tiling(self.model.runs_in_cache(piece_rows(params)))
        suits_kernel = is_mlp and on_cpu and params["precision"] == "fp32" and not layout.phasic
        try:
            if params["compile"] == "auto" and suits_kernel:
                compiler = c_compiler()
                self.model = KernelMlp(*mlp, env.actions == "continuous", compiler)
                self.mode, learner_class = Mode("kernel", compiler.version), KernelLearner
                self.tiling = Tiling(len(stack))
            elif params["compile"] == "torch":
                compiler = c_compiler("CXX", "g++") if on_cpu else c_compiler()
                self.mode = Mode("torch", compiler.version)
                self.tiling = Tiling(min(self.tiling.size, _COMPILED_TILE), fixed=True)
        except NoCompiler as error:
            self.mode = Mode(note=f"it ran eagerly, which is slower: {error}")
        if not on_cpu or params["cuda_graphs"]:
            self.tiling = Tiling(len(stack), fixed=True)
        self.sampler = Sampler(params, self.model, distribution, envs)
        self.learner = learner_class(stack, self.model, distribution, device)
        self.auxiliary = None
        if layout.phasic:
            self.auxiliary = AuxiliaryPhase(stack, self.model, distribution, env, device)
        if self.mode.name == "torch":
            # On a CPU a stack of MLPs shrinks as its runs end, and its policy is not tiled.
            self._compile(with_policy=not (on_cpu and is_mlp))

    def _compile(self, with_policy: bool) -> None:
        # An actor serves trial after trial, and torch gives up on a function after a few shapes.
        torch.compiler.reset()

        def compiler(function: Any) -> Any:
            # Left to itself, torch times several forms of a GPU reduction and keeps the fastest.
            options: Any = {"deterministic": True, "compile_threads": 1}
            return torch.compile(function, dynamic=False, options=options)

        self.learner.descent.compile_with(compiler)
        if self.auxiliary:
            self.auxiliary.descent.compile_with(compiler)
        if with_policy:
            self.sampler.compile_with(compiler)
