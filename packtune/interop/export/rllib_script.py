"""Writes a config as a plain RLlib script."""

import math
import pprint
import textwrap
from dataclasses import dataclass
from typing import Any

from packtune.engines.agent_policies import has_groups
from packtune.engines.rllib.engine import RLlibEngine
from packtune.engines.rllib.translation import model_config, rllib_settings, untranslated
from packtune.envs.building.families import family_of
from packtune.envs.builtin.classic_control import ENV_CLASSES
from packtune.envs.kinds.emulators import ENVPOOL
from packtune.hyperparameters.algorithms.sac import SACParams
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.parameter import Role
from packtune.hyperparameters.schedules import schedules_of
from packtune.search_spaces.schema.spec import Spec
from packtune.secret_values import DataPath, variable_of, variables_in, with_leaves

_SCRIPT = '''\
"""Config {config_id} as an RLlib AlgorithmConfig. Run this file to train it."""

{imports}from ray.rllib.algorithms.{module} import {algorithm}Config
from ray.rllib.connectors.env_to_module import FlattenObservations
{gaps}
config = (
    {algorithm}Config()
    .environment({env!r}, env_config={env_config!r})
    .env_runners(env_to_module_connector=lambda env, spaces, device: FlattenObservations())
    .update_from_dict(
{settings}
    )
    .rl_module(model_config={model!r})
)

if __name__ == "__main__":
    algorithm, steps = config.build_algo(), 0
    while steps < {steps}:
        sampled = algorithm.train()["env_runners"]
        steps = sampled["num_env_steps_sampled_lifetime"]
        print(steps, sampled.get("episode_return_mean"))
'''


def _gaps(spec: Spec, params: AlgorithmParams) -> list[str]:
    """Remarks on the parts of this config that a plain RLlib script cannot reproduce."""
    gaps = [
        f"RLlib has no setting for {name}={value!r}"
        for name, value in untranslated(params).items()
        if params.role(name) != Role.RESERVATION
    ]
    gaps += [f"the script lacks the schedule of {name}" for name in schedules_of(params)]
    if isinstance(params, SACParams) and params.evaluation_interval:
        gaps.append("RLlib evaluates SAC's Box actions without their tanh, so its scores differ")
    if spec.start_from:
        gaps.append("the script starts from new weights, and not from those of start_from")
    (env,) = spec.envs
    is_ours = env in ENV_CLASSES or env.startswith(ENVPOOL)
    if ":" in env or is_ours or family_of(env) or spec.wrappers:
        wrapped = ", in the spec's wrappers," if spec.wrappers else ""
        gaps.append(f"RLlib must be given the env {env!r}: register it{wrapped} under that name")
    return gaps


@dataclass(frozen=True, repr=False)
class _Variable:
    name: str

    def __repr__(self) -> str:
        return f"os.environ[{self.name!r}]"


def _in_python(_: DataPath, value: Any) -> Any:
    return _Variable(name) if (name := variable_of(value)) else value


def rllib_script(
    config_id: str, spec: Spec, params: AlgorithmParams, env_config: dict[str, Any], steps: int
) -> tuple[dict[str, bytes], list[str]]:
    """The file of a script that trains this config for `steps` env steps, and what it lacks.

    Every value that a user wrote goes in through repr, so it cannot become code.
    """
    if not RLlibEngine().trains(spec.algorithm):
        return {}, [f"RLlib has no {spec.algorithm}, so there is no RLlib script"]
    if has_groups(params):
        return {}, ["there is no RLlib script for an env of several agents"]
    gaps = _gaps(spec, params)
    settings = textwrap.indent(pprint.pformat(rllib_settings(params), width=88), " " * 8)
    uses_inf = repr(math.inf) in settings + repr(env_config)
    imports = "import os\n" if any(variables_in(env_config)) else ""
    imports += "from math import inf\n" if uses_inf else ""
    comments = "".join(f"# {gap}.\n" for gap in gaps)
    text = _SCRIPT.format(
        config_id=config_id,
        imports=imports + "\n" if imports else "",
        module=params.algorithm.lower(),
        algorithm=params.algorithm,
        gaps=f"\n{comments}" if comments else "",
        env=spec.env,
        env_config=with_leaves(env_config, _in_python),
        settings=settings,
        model=model_config(params),
        steps=steps,
    )
    return {"rllib_config.py": text.encode()}, gaps
