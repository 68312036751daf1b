"""The engine of each spec key that brings a trainer."""

from collections.abc import Callable

from packtune.engines.own.base import OwnEngine
from packtune.engines.own.functions.engine import FunctionEngine
from packtune.engines.own.rllib_configs.engine import RLlibConfigEngine
from packtune.engines.own.scripts.engine import ScriptEngine
from packtune.search_spaces.schema.spec import Spec

OWN_ENGINES: dict[str, Callable[[Spec], OwnEngine]] = {
    "script": ScriptEngine,
    "trainer": FunctionEngine,
    "rllib_config": RLlibConfigEngine,
}
