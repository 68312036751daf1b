"""The exported files of a policy of several agents: an ONNX graph for each group, and a video."""

import contextlib
import copy
import math
import re

import numpy as np

from packtune.envs.agents.layout import AGENTS, AgentLayout
from packtune.envs.agents.playing import wanted_for_play
from packtune.envs.kinds.registry import kind_of
from packtune.envs.spaces.masks import MASK
from packtune.envs.videos import gif
from packtune.interop.policies import loaded_groups
from packtune.search_spaces.configs import RunEnv
from packtune.store.runs.policies import StoredPolicy

_MAX_FRAMES, _LONGEST_SIDE, _SHORTEST_FRAME = 500, 500, 20


def onnx_files_of_groups(policy: StoredPolicy, env: RunEnv) -> dict[str, bytes]:
    """`policy.GROUP.onnx` for each group. `env` has been examined."""
    from packtune.interop.export.onnx_graph import as_onnx

    spaces, files = kind_of(env).agent_spaces(), dict[str, bytes]()
    for group, (places, loaded) in loaded_groups(policy, spaces).items():
        name = re.sub(r"[^\w-]", "_", group)
        # A Mac's disk takes names that differ only in case for one.
        while f"policy.{name}.onnx".casefold() in map(str.casefold, files):
            name += "_"
        files[f"policy.{name}.onnx"] = as_onnx(loaded, *list(spaces.values())[places[0]])
    return files


def video_of_agents(policy: StoredPolicy, env: RunEnv, name: str) -> dict[str, bytes]:
    """One episode as a GIF, with the policy playing all agents greedily, if the env renders."""
    kind = kind_of(env)
    if not (film := kind.film()):
        return {}
    groups = loaded_groups(policy, kind.agent_spaces()).values()
    agents = {place: copy.copy(loaded) for places, loaded in groups for place in places}
    layout, wanted, frames = AgentLayout(env.facts), wanted_for_play(env.facts, 1), []
    out, actions = wanted.blank(), np.ones((1, layout.entries), np.float32)
    seen, outcome, info = out.at(0)
    with contextlib.closing(film.kind.open(wanted, None, range(1))) as envs:
        film.watch(envs, lambda frame: frames.append(_shrunk(frame)))
        envs.reset(0, out)
        for agent in agents.values():
            agent.reset()
        while not (outcome["terminated"] or outcome["truncated"]) and len(frames) < _MAX_FRAMES:
            for place in np.flatnonzero(info[AGENTS]["due"]).tolist():
                mask = {MASK: info[MASK][layout.masks[place]]}
                own = {
                    key: mask.get(key, each) for key, each in agents[place].info_defaults.items()
                }
                action = agents[place].act(seen[layout.observations[place]].copy(), own)
                actions[0, layout.actions[place]] = action
            envs.step(actions, out)
    # The env has begun its next episode within the last step.
    shown = frames[:-1] if outcome["terminated"] or outcome["truncated"] else frames
    return {name: gif(shown, max(1000 * film.seconds, _SHORTEST_FRAME))}


def _shrunk(frame: np.ndarray) -> np.ndarray:
    stride = math.ceil(max(frame.shape[:2]) / _LONGEST_SIDE)
    return np.array(frame[::stride, ::stride], np.uint8)
