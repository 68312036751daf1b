"""A stored policy of the RLlib engine, loaded into RLlib's module to act or to be evaluated."""

import contextlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces import space_utils

from packtune.engines.base import require_same_weights
from packtune.engines.encoders import UserCode
from packtune.engines.precision import DTYPES
from packtune.engines.rllib.envs import ActionFlattener, flat_spaces
from packtune.engines.rllib.modules import squash_greedy_actions, use_encoder
from packtune.engines.rllib.precision import hold_in_half
from packtune.engines.rllib.settings import algorithm_config
from packtune.engines.seeding import Stream, derived_seed
from packtune.engines.trainer import Evaluated, PolicyWeights
from packtune.envs.spaces.facts import facts_of
from packtune.envs.stepping.hosts import InProcess
from packtune.envs.stepping.metrics import METRICS, episode_values, new_totals, wanted_info
from packtune.envs.stepping.run_envs import EnvsWanted
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.values import CNNS
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.sections import FinalEvaluation


class GreedyModule:
    """The RLlib engine's `LoadedPolicy`, with the precision and action scaling of evaluation."""

    def __init__(
        self,
        params: AlgorithmParams,
        weights: PolicyWeights,
        observations: gym.Space[Any],
        actions: gym.Space[Any],
        code: UserCode | None = None,
    ) -> None:
        config, flat = algorithm_config(params), flat_spaces(observations, actions)
        if config.model_config.get("use_lstm"):
            raise BadInput(
                "a policy with RLlib's use_lstm cannot be loaded; one that is trained with "
                "use_lstm under params, on the fused engine, can"
            )
        facts = facts_of(observations, actions)
        if params.model != "mlp":
            use_encoder(config, params, facts, code or UserCode())
        with torch.random.fork_rng(devices=[]):
            module = _loaded(config, flat, weights)
            if params.model not in ("mlp", *CNNS):
                _require_same_outputs(params.model, module, _loaded(config, flat, weights))
        squash_greedy_actions(module)
        if params.inference_precision != "fp32":
            hold_in_half(module, DTYPES[params.inference_precision])
        acting = config.get_evaluation_config_object() if params.evaluation_interval else config
        self._module, self._config = module, acting
        self._kind = facts.actions
        self._bounds = space_utils.get_base_struct_from_space(flat[1])
        self._flatten = ActionFlattener(actions, acting)
        self.info_defaults: Mapping[str, np.ndarray] = {}

    def reset(self) -> None:
        """Do nothing, since this policy has no recurrent state."""

    def carried_memory(self) -> dict[str, np.ndarray]:
        return {}

    @torch.no_grad()
    def _greedy(self, observations: torch.Tensor) -> Any:
        outputs = self._module.forward_inference({Columns.OBS: observations})
        if Columns.ACTIONS in outputs:
            return outputs[Columns.ACTIONS]
        kind = self._module.get_inference_action_dist_cls()
        return kind.from_logits(outputs[Columns.ACTION_DIST_INPUTS]).to_deterministic().sample()

    def act_on_tensors(self, observation: Any, info: dict[str, Any], memory: dict[str, Any]) -> Any:
        if self._kind == "other":
            raise BadInput("an RLlib policy needs Discrete actions or a Box of floats for that")
        action, box = self._greedy(observation), self._bounds
        if self._kind == "continuous" and self._config.normalize_actions and box.is_bounded():
            low, high = (torch.tensor(each).float().ravel() for each in (box.low, box.high))
            return low + (action + 1) * (high - low) / 2
        return action

    def act(self, observation: np.ndarray, info: dict[str, np.ndarray]) -> np.ndarray:
        greedy = self._greedy(torch.from_numpy(observation)[None])
        (action,) = space_utils.unbatch(convert_to_numpy(greedy))
        if self._config.normalize_actions:
            action = space_utils.unsquash_action(action, self._bounds)
        elif self._config.clip_actions:
            action = space_utils.clip_action(action, self._bounds)
        return self._flatten(action, 1)[0]


def _loaded(config: Any, spaces: tuple[gym.Space[Any], ...], weights: PolicyWeights) -> Any:
    module = config.get_rl_module_spec(spaces={DEFAULT_MODULE_ID: spaces}).build()
    if isinstance(module, TargetNetworkAPI):
        module.make_target_networks()  # The learner had them, so the file does.
    require_same_weights(weights, module.state_dict())
    module.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
    return module


@torch.no_grad()
def _require_same_outputs(model: str, *copies: Any) -> None:
    """Raise BadInput if two copies of a user's model, with equal weights, give other outputs."""
    seen = {Columns.OBS: torch.rand(4, *copies[0].observation_space.shape)}
    first, second = (each.forward_inference(seen)[Columns.ACTION_DIST_INPUTS] for each in copies)
    if not torch.allclose(first, second, atol=1e-6, equal_nan=True):
        raise BadInput(
            f"{model} gives other outputs each time that it is built with the stored weights: it "
            "has random values that are not in its state dict, so the trained policy is lost"
        )


def final_evaluation(
    run: Run, weights: PolicyWeights, settings: FinalEvaluation, watch: StallWatch
) -> Evaluated:
    """Play a run's policy in one new env, an episode at a time. Raises EnvFailure or BadInput."""
    env, metrics = run.env.with_settings(settings.env_config), run.env.metrics
    wanted = EnvsWanted(1, 0, info=wanted_info(metrics))
    total, ends = 0.0, []
    values: list[np.ndarray] = []
    with contextlib.closing(InProcess(env, watch).open(run.key, wanted)) as envs:
        code = UserCode(env.folder, env.objects)
        policy = GreedyModule(run.params, weights, *envs.envs.spaces, code)
        latest = EnvsWanted(1, gym.spaces.flatdim(envs.envs.spaces[0]), info=wanted.info).blank()
        for episode in range(settings.episodes):
            envs.reset(derived_seed(run.seed, Stream.FINAL_EVALUATION, episode), latest)
            policy.reset()
            for _ in range(settings.max_steps):
                envs.step(policy.act(latest.observations[0].copy(), {})[None], latest)
                outcome = latest.outcomes[0]
                total += float(outcome["score"])
                values += [latest.info[METRICS].copy()] if metrics else [np.empty((1, 0))]
                if outcome["terminated"] or outcome["truncated"]:
                    break
            ends.append(len(values) - 1)
    done = np.isin(np.arange(len(values)), ends)[None, :, None]
    totals, real = new_totals(metrics, 1, 1), np.ones_like(done)
    found = episode_values(metrics, totals, np.array(values)[None], done, real)
    return Evaluated(total / settings.episodes, found)
