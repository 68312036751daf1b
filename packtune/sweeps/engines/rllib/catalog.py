"""packtune's encoders in RLlib's PPO module, in place of its own MLP."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.models import base, configs
from ray.rllib.core.models.torch.base import TorchModel
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from packtune.search_spaces.env_facts import EnvFacts
from packtune.search_spaces.parameters import Params
from packtune.sweeps.engines.encoders import Encoder

_KEY = "packtune_encoder"


class _Adapter(TorchModel, base.Encoder):
    def __init__(self, config: "_EncoderConfig") -> None:
        TorchModel.__init__(self, config)
        base.Encoder.__init__(self, config)
        self.net = Encoder(*config.arguments)

    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {base.ENCODER_OUT: self.net(inputs[Columns.OBS])}


@dataclass
class _EncoderConfig(configs.ModelConfig):
    arguments: Any = None

    @property
    def output_dims(self) -> tuple[int]:
        return (Encoder(*self.arguments).features,)

    def build(self, framework: str = "torch") -> _Adapter:
        return _Adapter(self)


class _Catalog(PPOCatalog):
    @classmethod
    def _get_encoder_config(cls, model_config_dict: dict[str, Any], **spaces: Any) -> Any:
        return _EncoderConfig(arguments=model_config_dict[_KEY])


def use_encoder(config: Any, params: Params, env: EnvFacts, folder: Path) -> None:
    """Changes the `AlgorithmConfig` in place."""
    model = config.model_config | {_KEY: (dict(params), env, folder)}
    config.rl_module(model_config=model, rl_module_spec=RLModuleSpec(catalog_class=_Catalog))
