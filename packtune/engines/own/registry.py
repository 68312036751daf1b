"""The engine of each spec key that brings a trainer."""

from collections.abc import Callable

from packtune.engines.own.base import OwnEngine
from packtune.engines.own.function import FunctionEngine
from packtune.engines.own.rllib_config import RLlibConfigEngine
from packtune.engines.own.script import ScriptEngine
from packtune.search_spaces.spec import Spec

OWN_ENGINES: dict[str, Callable[[Spec], OwnEngine]] = {
    "script": ScriptEngine,
    "trainer": FunctionEngine,
    "rllib_config": RLlibConfigEngine,
}
