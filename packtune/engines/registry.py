"""The engines that a spec may name."""

from packtune.engines.base import Engine
from packtune.engines.fused.algorithms.registry import FUSED_ALGORITHMS
from packtune.engines.fused.engine import FusedEngine
from packtune.engines.rllib.engine import RLlibEngine

ENGINES: dict[str, Engine] = {
    "fused": FusedEngine(FUSED_ALGORITHMS),
    "rllib": RLlibEngine(),
}
