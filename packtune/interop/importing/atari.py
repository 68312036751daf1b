"""Translates other tools' Atari wrappers into the settings of ale-py's own preprocessing.

Those wrappers skip frames on top of the emulator, whose `frameskip` is therefore set to 1 in their
files. Here `frameskip` is the whole skip.
"""

from typing import Any

from packtune.interop.importing.draft import Draft, mapping, number

_USUAL_SKIP = 4
_NEW_STACK = ("enable_env_runner_and_connector_v2", "enable_rl_module_and_learner")


def translate_rllib_wrappers(config: dict[str, Any], draft: Draft) -> None:
    """Add to an experiment's `config` the Atari preprocessing that RLlib's old stack implies."""
    is_deepmind = config.pop("preprocessor_pref", "deepmind") == "deepmind"
    if not is_deepmind or any(map(config.get, _NEW_STACK)):
        draft.gap("env", "RLlib gave this game's frames as they are; here ale-py preprocesses them")
        return
    draft.gap("env", "ale-py's own preprocessing stands in for RLlib's Atari wrappers")
    settings = config["env_config"] = mapping("env_config", config.get("env_config"))
    match settings.get("frameskip"):
        case 1:
            settings["frameskip"] = _USUAL_SKIP
        case {"grid_search": list(skips)}:
            skips[:] = [_USUAL_SKIP if each == 1 else each for each in skips]
    model = config["model"] = mapping("model", config.get("model"))
    if "dim" in model:
        settings |= dict.fromkeys(("img_height", "img_width"), model.pop("dim"))
    if model.pop("framestack", True) is False:
        settings["stack_num"] = 1
    if config.get("clip_rewards") is None:
        config["clip_rewards"] = True
    config["terminal_on_life_loss"] = True


def translate_sb3_wrapper(keywords: dict[str, Any], settings: dict[str, Any], draft: Draft) -> None:
    """Turn the `keywords` of SB3's `AtariWrapper` into parameters and into the env's `settings`."""
    draft.gap("env_wrapper", "ale-py's own preprocessing stands in for AtariWrapper")
    draft.params["clip_rewards"] = keywords.pop("clip_reward", True)
    draft.params["terminal_on_life_loss"] = keywords.pop("terminal_on_life_loss", True)
    skip = number("env_wrapper.frame_skip", keywords.pop("frame_skip", _USUAL_SKIP))
    skip *= number("env_kwargs.frameskip", settings.pop("frameskip", 1))
    if skip != _USUAL_SKIP:
        settings["frameskip"] = int(skip)
    if "screen_size" in keywords:
        settings |= dict.fromkeys(("img_height", "img_width"), keywords.pop("screen_size"))
    if "noop_max" in keywords:
        settings["noop_max"] = keywords.pop("noop_max")
    if sticky := keywords.pop("action_repeat_probability", 0):
        settings["repeat_action_probability"] = sticky
    for name, value in keywords.items():
        draft.left_out(f"env_wrapper.{name}", value)
