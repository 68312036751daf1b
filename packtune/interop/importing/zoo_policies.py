"""Translates an RL Zoo entry's `policy` and `policy_kwargs` into our model parameters."""

import re
from typing import Any

from packtune.errors import BadInput, not_one_of
from packtune.hyperparameters.values import respelt
from packtune.interop.importing.draft import Draft, mapping
from packtune.interop.importing.python_text import Code, parsed

_ACTIVATIONS = {"ReLU": "relu", "Tanh": "tanh", "SiLU": "silu"}
_POLICIES = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy", "MlpLstmPolicy")
_OTHER_POLICIES = ("CnnLstmPolicy", "MultiInputLstmPolicy")


def policy_of(entry: dict[str, Any]) -> Any:
    """The entry's policy: a name of Stable-Baselines3's, or the dotted path of a user's class."""
    names = _POLICIES + _OTHER_POLICIES
    policy = respelt(entry.get("policy") or "MlpPolicy", names)
    if policy not in names and not re.fullmatch(r"\w+(\.\w+)+", str(policy)):
        raise BadInput(f"policy: {not_one_of(policy, names)}")
    return policy


def translate_policy(entry: dict[str, Any], draft: Draft) -> None:
    """Set the draft's model from `policy` and `policy_kwargs`, which it pops from `entry`."""
    policy = policy_of(entry)
    entry.pop("policy", None)
    is_ppo = draft.spec["algorithm"] == "PPO"
    settings = mapping("policy_kwargs", parsed("policy_kwargs", entry.pop("policy_kwargs", None)))
    if policy not in _POLICIES:
        draft.left_out("policy", policy, "the net follows from the env's observations")
    elif policy == "MlpLstmPolicy":
        draft.params |= {"use_lstm": True, "lstm_cell_size": settings.pop("lstm_hidden_size", 256)}
        draft.gap("policy", "packtune's LSTM comes after the MLP, and the Zoo's before it")
    elif policy != "MultiInputPolicy":
        draft.params["model"] = "nature_cnn" if policy == "CnnPolicy" else "mlp"
    is_cnn = policy == "CnnPolicy"
    for name, value in settings.items():
        key = f"policy_kwargs.{name}"
        activation = _ACTIVATIONS.get(str(value).rpartition(".")[2])
        if name == "net_arch" and not is_cnn and (widths := _widths(key, value, draft)):
            draft.params["fcnet_hiddens"] = widths
        elif name == "activation_fn" and activation and not is_cnn:
            draft.params["fcnet_activation"] = activation
        elif name == "ortho_init" and is_ppo and not is_cnn and isinstance(value, bool):
            draft.params["weight_init"] = "orthogonal" if value else "uniform"
        elif name == "log_std_init" and is_ppo and not isinstance(value, Code):
            if entry.get("use_sde"):
                draft.left_out(key, value, "it is the scale of gSDE's noise")
            else:
                draft.params["log_std_init"] = value
        elif name == "optimizer_kwargs" and isinstance(value, dict) and list(value) == ["eps"]:
            draft.params["adam_epsilon"] = value["eps"]
        elif (name, value) != ("n_critics", 2):
            draft.left_out(key, value)


def _widths(key: str, value: Any, draft: Draft) -> list[int] | None:
    """Read the policy's layer widths from `net_arch`: a list, a mapping, or both in turn."""
    listed = value if isinstance(value, list) else [value]
    shared = [each for each in listed if type(each) is int]
    rest = [each for each in listed if type(each) is not int]
    if not rest:
        return shared
    if rest[1:] or not isinstance(rest[0], dict) or not isinstance(rest[0].get("pi"), list):
        return None
    if shared or any(each != rest[0]["pi"] for each in rest[0].values()):
        draft.gap(key, "the value net is separate and has the policy's widths")
    return shared + rest[0]["pi"]
