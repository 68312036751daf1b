"""Changes to RLlib's RLModules: packtune's encoders, and the right greedy action for SAC."""

from dataclasses import dataclass
from typing import Any

from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import (
    TorchDeterministic,
    TorchSquashedGaussian,
)
from ray.rllib.core.models import base, configs
from ray.rllib.core.models.torch.base import TorchModel
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from packtune.engines.encoders import Encoder, UserCode
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.ray_compat import CatalogHooks, EncoderHooks

_KEY = "packtune_encoder"


class _Adapter(EncoderHooks, TorchModel, base.Encoder):
    def __init__(self, config: "_EncoderConfig") -> None:
        TorchModel.__init__(self, config)
        base.Encoder.__init__(self, config)
        self.net = Encoder(*config.arguments)

    def encode(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {base.ENCODER_OUT: self.net(inputs[Columns.OBS])}


@dataclass
class _EncoderConfig(configs.ModelConfig):
    arguments: Any = None

    @property
    def output_dims(self) -> tuple[int]:
        return (Encoder(*self.arguments).features,)

    def build(self, framework: str = "torch") -> _Adapter:
        return _Adapter(self)


class _Catalog(CatalogHooks, PPOCatalog):
    @staticmethod
    def encoder_config(model_config: dict[str, Any]) -> Any:
        return _EncoderConfig(arguments=model_config[_KEY])


def use_encoder(config: Any, params: AlgorithmParams, env: EnvFacts, code: UserCode) -> None:
    """Make an `AlgorithmConfig` build the config's `model` in place of RLlib's own MLP."""
    model = config.model_config | {_KEY: (params, env, code)}
    config.rl_module(model_config=model, rl_module_spec=RLModuleSpec(catalog_class=_Catalog))


class _SquashedWhenGreedy(TorchSquashedGaussian):
    def to_deterministic(self) -> TorchDeterministic:
        return TorchDeterministic(loc=self.loc.tanh())


def squash_greedy_actions(module: Any) -> None:
    """Make a module that samples tanh(mean + noise) take tanh(mean) as its greedy action.

    RLlib leaves out the tanh there, and so plays larger actions than the policy has learnt.
    """
    if module.get_inference_action_dist_cls() is TorchSquashedGaussian:
        module.action_dist_cls = _SquashedWhenGreedy
