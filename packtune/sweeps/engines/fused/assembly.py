"""Picks a stack's model and learner, and how they compute: in a C kernel, compiled, or eagerly."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from packtune.search_spaces.batches import piece_rows
from packtune.search_spaces.parameters import Params
from packtune.sweeps.engines.fused.auxiliary import AuxiliaryPhase
from packtune.sweeps.engines.fused.distributions import Distribution, distribution_for
from packtune.sweeps.engines.fused.learner import Learner
from packtune.sweeps.engines.fused.mlp import StackedMlp
from packtune.sweeps.engines.fused.model import Layout, Model
from packtune.sweeps.engines.fused.module_model import ModuleModel
from packtune.sweeps.engines.fused.rollout import Sampler
from packtune.sweeps.engines.fused.stack_envs import StackEnvs
from packtune.sweeps.engines.fused.tiling import Tiling


class Parts(NamedTuple):
    model: Model
    distribution: Distribution
    sampler: Sampler
    learner: Learner
    auxiliary: AuxiliaryPhase | None
    tiling: Tiling
    compiled: str


def assemble(stack: Sequence[Params], envs: StackEnvs, folder: Path, device: torch.device) -> Parts:
    params, env = stack[0], envs.facts
    layout, distribution = Layout.of(params, env), distribution_for(envs.action_space, device)
    model: Model
    if params["model"] == "mlp":
        model = StackedMlp(
            env.observation_size, params["fcnet_hiddens"], params["fcnet_activation"], layout
        )
    else:
        model = ModuleModel(params, env, folder, device)
    learner = Learner(stack, model, distribution, device)
    auxiliary = AuxiliaryPhase(stack, model, distribution, env, device) if layout.phasic else None
    tiling = (
        Tiling(len(stack), True)
        if device.type != "cpu"
        else Tiling(model.runs_in_cache(piece_rows(params)))
    )
    sampler = Sampler(params, model, distribution, envs)
    return Parts(model, distribution, sampler, learner, auxiliary, tiling, "eager")
