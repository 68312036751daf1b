"""Writes values as a user would type them on one line of a spec."""

import io
from typing import Any

from ruamel.yaml import YAML


def flow_yaml(value: Any) -> str:
    """Quoted wherever YAML needs that."""
    text, yaml = io.StringIO(), YAML()
    yaml.width, yaml.default_flow_style = 10**6, True
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump({"key": value}, text)
    return text.getvalue().strip().removeprefix("{key: ").removesuffix("}")
