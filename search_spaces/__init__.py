"""List the configs of a packtune spec. `import packtune` offers the same name."""

import pkgutil

from packtune import expand

# This package would hide a user's folder of the same name that has no __init__.py.
__path__ = pkgutil.extend_path(__path__, __name__)
__all__ = ["expand"]
