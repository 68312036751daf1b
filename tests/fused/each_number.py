"""Runs that differ in one per-run number each, for every number that an algorithm declares."""

import json

from packtune.engines.fused.numbers import as_tensors, current_numbers
from packtune.hyperparameters.parameter import Role
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import tiny_replay

EVERY_NUMBER_ACTIVE = {
    "lr": 0.01,
    "adam_epsilon": 1e-3,
    "clip_param": 0.02,
    "vf_clip_param": 2,
    "vf_change_limit": 0.01,
    "grad_clip": 0.3,
    "entropy_coeff": 0.1,
    "use_kl_loss": True,
    "kl_coeff": 5,
    "kl_target": 1e-9,
    "normalize_rewards": True,
    "normalized_reward_limit": 0.3,
    "lr_schedule": "linear",
    "clip_schedule": "linear",
    "entropy_schedule": "linear",
    "schedule_steps": 500,
    "adaptive_gamma": True,
}
"""Values under which each limit is reached, and nearly every parameter has an effect."""

# Where halving a number is not possible or would show nothing.
_OTHER_VALUES = {
    "kl_target": 100,
    "max_return": 1e9,
    "weight_init": "orthogonal",
    "vf_change_limit": 100,
}
# A number that is inactive above, with what makes it active.
_NEEDS = {"lr_decay": "lr_schedule=exponential"}


def _other_value(name, value):
    if name in _OTHER_VALUES:
        return _OTHER_VALUES[name]
    if isinstance(value, bool):
        return not value
    return "none" if isinstance(value, str) else value / 2 or 0.005


def runs_that_each_change_a_number(spec, overrides=()):
    """By the number's name. '' is the spec's own run, and '+NAME' stands in for it beside NAME."""

    def run(*more):
        return prepare(spec, [*overrides, *more]).runs[0]

    runs = {"": run()}
    for name, parameter in runs[""].params.declared.items():
        if parameter.role == Role.NUMBER and (name != "log_std_init" or runs[""].env.facts.axes):
            needs = [_NEEDS[name]] if name in _NEEDS else []
            if needs:
                runs[f"+{name}"] = run(*needs)
            value = _other_value(name, getattr(runs[""].params, name))
            runs[name] = run(*needs, f"{name}={json.dumps(value)}")
    return runs


def replay_runs_that_each_change_a_number(algorithm, params):
    """The same for an off-policy algorithm."""
    active = {"grad_clip": 0.01, "adam_epsilon": 1e-3, "tau": 0.5, "gradient_steps": 2}
    active |= {"DQN": {"lr_schedule": "linear", "schedule_steps": 99, "final_epsilon": 0.3}}.get(
        algorithm, {"actor_lr": 0.01}
    )
    spec = tiny_replay(algorithm, params | active)
    runs = {"": prepare(spec).runs[0]}
    for name, each in runs[""].params.declared.items():
        if each.role == Role.NUMBER and name not in ("lr_decay", "goal_selection_strategy"):
            value = getattr(runs[""].params, name)
            other = (
                "none"
                if isinstance(value, str)
                else type(value or 0.0)(value / 4 if value else 0.9)
            )
            runs[name] = prepare(spec, [f"{name}={json.dumps(other)}"]).runs[0]
    return runs


def numbers_of(members, device):
    return as_tensors(type(members[0].params), current_numbers(members), device)
