"""Estimates of the memory that one run holds."""

import itertools
import math
from typing import NamedTuple

from packtune.search_spaces.batches import batch_rows, piece_rows
from packtune.search_spaces.configs import Config
from packtune.search_spaces.env_facts import NATURE_LAYERS, EnvFacts
from packtune.search_spaces.parameters import Params
from packtune.search_spaces.values import MIB

_EMULATOR = 4 * MIB


class _Net(NamedTuple):
    """Numbers in a net's weights, and in what a backward pass holds for each sample."""

    weights: int
    activations: int


def _mlp(params: Params, env: EnvFacts) -> _Net:
    widths = [env.observation_size, *params["fcnet_hiddens"], 2 * env.action_size]
    weights = sum((before + 1) * after for before, after in itertools.pairwise(widths))
    return _Net(2 * weights, 6 * sum(widths))


def _cnn(params: Params, image: tuple[int, int, int]) -> _Net:
    """A user's module is taken for an IMPALA CNN."""
    channels, *sides = image
    weights, activations = 0, 2 * math.prod(image)
    for width, (kernel, stride) in zip(params["cnn_channels"], itertools.cycle(NATURE_LAYERS)):
        if params["model"] == "nature_cnn":
            sides = [(side - kernel) // stride + 1 for side in sides]
            weights += channels * width * kernel**2
            activations += 3 * width * math.prod(sides)
        else:
            weights += 9 * width * (channels + 4 * width)
            activations += 4 * width * math.prod(sides)
            sides = [math.ceil(side / 2) for side in sides]
        channels = width
    weights += channels * math.prod(sides) * params["cnn_hidden"]
    towers = 1 if params["vf_share_layers"] else 2
    return _Net(towers * weights, towers * activations)


def _observation_bytes(params: Params, env: EnvFacts) -> int:
    return env.observation_size * (1 if env.keeps_uint8(params.get("model", "mlp")) else 4)


def run_bytes(config: Config, env: EnvFacts) -> int:
    """The tensors of one run, on whichever device trains it."""
    params, batch = config.params, config.params["train_batch_size"]
    is_cnn = env.image and params.get("model", "mlp") != "mlp"
    net = _cnn(params, env.image) if env.image and is_cnn else _mlp(params, env)
    row = _observation_bytes(params, env)
    row += 4 * (3 * env.action_size + 8 + 2 * params.get("num_epochs", 1))
    # RLlib finds the values of a whole batch in one pass.
    whole = net.activations if is_cnn and config.engine == "rllib" else 0
    whole = whole or 2 * max(params["fcnet_hiddens"])
    at_once = max(piece_rows(params), params.get("aux_minibatch_size", 0))
    replay = params.get("replay_capacity", 0) * (env.observation_size + env.action_size + 64)
    copies = 14 if config.algorithm == "PPG" else 8
    tensors = 4 * (copies * net.weights + batch * whole + at_once * net.activations + replay)
    # A captured graph keeps its inputs and its intermediate tensors for good.
    return (tensors + 3 * batch * row) * (2 if params.get("cuda_graphs") else 1)


def buffer_bytes(params: Params, env: EnvFacts) -> int:
    """PPG's observations, value targets and recorded policy outputs."""
    row = _observation_bytes(params, env) + 4 * (2 * env.action_size + 2)
    return params.get("n_pi", 0) * batch_rows(params) * row


def host_bytes(config: Config, env: EnvFacts) -> int:
    """What stays on the host on any device. PPG's buffer is there twice during a checkpoint."""
    emulators = config.params["num_envs_per_env_runner"] * _EMULATOR if env.threaded else 0
    return 2 * buffer_bytes(config.params, env) + emulators
