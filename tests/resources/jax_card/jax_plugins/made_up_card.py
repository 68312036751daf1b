"""A plugin that gives JAX a made-up card. JAX finds and starts it just as it does CUDA's.

Each start adds a line to the file that CARD_LOG names, with the options that CUDA's would get.
"""

import json
import os

from jax._src import xla_bridge
from jaxlib import xla_client


def initialize():
    options = xla_client.generate_pjrt_gpu_plugin_options()

    def start():
        with open(os.environ["CARD_LOG"], "a") as log:
            start = options | {"pid": os.getpid(), "flags": os.environ.get("XLA_FLAGS", "")}
            print(json.dumps(start), file=log)
        return xla_bridge.make_cpu_client()

    xla_bridge.register_backend_factory("made_up", start, priority=500, fail_quietly=False)
