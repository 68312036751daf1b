"""Popular packages of envs: which ids each registers, and how to get round their known faults."""

import os
import re
import sys
from typing import NamedTuple


class Family(NamedTuple):
    """A package of envs. Importing `module` registers the ids that match the pattern `ids`.

    `requirement` is its name for pip. `simulators` are the packages that compute its steps, whose
    versions a run's record keeps.
    """

    module: str
    requirement: str
    ids: str
    simulators: tuple[str, ...] = ()


FAMILIES = (
    Family("minigrid", "minigrid", r"MiniGrid-|BabyAI-"),
    Family("minatar", "minatar", r"MinAtar/"),
    Family(
        "highway_env",
        "highway-env",
        r"(highway|parking|intersection|merge|roundabout|racetrack|exit|u-turn|two-way"
        r"|lane-keeping|random-road)-",
    ),
    Family(
        "gymnasium_robotics",
        "gymnasium-robotics",
        r"Fetch(Reach|Push|Slide|Pick)|Hand(Reach|Manipulate)|AdroitHand|(Point|Ant)Maze_|FrankaK",
        ("mujoco",),
    ),
    Family("shimmy", "shimmy[dm-control]", r"dm_control/", ("dm_control", "mujoco")),
)


def family_of(env_id: str) -> Family | None:
    return next((each for each in FAMILIES if re.match(each.ids, env_id, re.IGNORECASE)), None)


def import_variables(module: str) -> dict[str, str]:
    """The environment variables under which a module is to be imported.

    Left to itself, dm_control renders through a window, and with no display that aborts the
    process. With rendering off, only an env that observes pixels fails, and with an error.
    """
    can_render = os.environ.keys() & {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"}
    is_headless = sys.platform == "linux" and not can_render
    return {"MUJOCO_GL": "off"} if module == "shimmy" and is_headless else {}


def known_cure(fault: str) -> str:
    """Advice to append to an env's error message, if its cause is a known one. Else empty."""
    if "No OpenGL rendering backend" in fault:
        return "; to render with no display, set the variable MUJOCO_GL to egl or osmesa"
    if re.search(r"`assert joint_type in .*gymnasium_robotics/", fault):
        return (
            "; this gymnasium-robotics cannot read the joints of MuJoCo 3.12 or later: upgrade it, "
            "or pip install 'mujoco<3.12'"
        )
    return ""
