"""How the fused engine cuts up a batch. The rules and the planner count in the same way."""

import math

from packtune.search_spaces.parameters import Params


def rollout_length(params: Params) -> int:
    return math.ceil(params["train_batch_size"] / params["num_envs_per_env_runner"])


def batch_rows(params: Params) -> int:
    return rollout_length(params) * params["num_envs_per_env_runner"]


def minibatch_rows(params: Params) -> int:
    """The samples behind one step of the optimiser."""
    if "updates_per_batch" in params:
        return math.ceil(batch_rows(params) / params["updates_per_batch"])
    return params.get("minibatch_size") or batch_rows(params)


def updates_until(params: Params, epochs: int) -> int:
    """The optimiser's steps in a batch's first `epochs`. As in RLlib, they run across epochs."""
    if "updates_per_batch" in params:
        return epochs * params["updates_per_batch"]
    return math.ceil(epochs * batch_rows(params) / minibatch_rows(params))


def piece_rows(params: Params) -> int:
    """The samples that pass through the nets at once: a minibatch, or an equal piece of one."""
    rows = minibatch_rows(params)
    return math.ceil(rows / math.ceil(rows / (params.get("max_minibatch_size") or rows)))
