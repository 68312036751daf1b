"""Envs from other people's packages are found, and `init` writes what they need."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, Sequence

import packtune
from packtune.cli.first_spec import first_spec
from packtune.envs.building.families import FAMILIES, Family, family_of
from packtune.envs.inspection.packages import env_packages
from packtune.envs.kinds.registry import kind_of
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests import helpers
from tests.helpers import tiny, train, written
from tests.written_envs import Short

long = pytest.mark.long


class Inventory(Short):
    observation_space = Dict(view=Short.observation_space, items=Sequence(Discrete(3)))

    def show(self):
        return {"view": super().show(), "items": (1,) * self.clock}


class Judged(Short):
    def tell(self):
        ending = {"is_success": np.float32(1)} if self.clock == 3 else {}
        return {"success": False, "solved": "perhaps", "crashed": 0.5} | ending


@pytest.fixture
def initialised(tmp_path):
    def prepared(env, *wrappers, algorithm="PPO"):
        (path := tmp_path / "first.yaml").write_text(first_spec(env, algorithm, wrappers))
        sweep = prepare(path)
        assert sweep.warnings == []
        return sweep

    return prepared


@pytest.fixture
def register(monkeypatch):
    def registered(maker):
        entry = gym.envs.registration.EnvSpec(f"{maker.__name__}-v0", maker)
        monkeypatch.setitem(gym.registry, entry.id, entry)
        return entry.id

    return registered


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package of one module, and forgets its ids afterwards."""
    before = set(gym.registry)

    def installed(name, source, entry_points=""):
        (info := tmp_path / "site" / f"{name}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\nRequires-Dist: gymnasium\n")
        (info / "entry_points.txt").write_text(entry_points)
        (info.parent / name).mkdir()
        (info.parent / name / "__init__.py").write_text(f"import gymnasium\n{source}\n")
        monkeypatch.syspath_prepend(info.parent)

    yield installed
    for name in gym.registry.keys() - before:
        del gym.registry[name]


def registering(name):
    return f"gymnasium.register({name!r}, {written('Short')!r})"


@pytest.mark.parametrize("env", ["Toys/Top-v0", "toys:Toys/Top-v0"])
def test_an_id_that_an_entry_point_registers_is_found_in_either_form(install, env):
    source = f"def register(): {registering('Toys/Top-v0')}"
    install("toys", source, "[gymnasium.envs]\nToys = toys:register")
    install("others", "raise SystemError", "[gymnasium.envs]\nOthers = others:register")
    assert prepare(tiny(env=env)).runs[0].env.facts.observation_size == 3


def test_a_bare_id_has_its_entry_whether_or_not_its_package_was_imported_before(install):
    source = f"def register(): {registering('Games/Top-v0')}"
    install("games", source, "[gymnasium.envs]\nGames = games:register")
    first, second = (prepare(tiny(env="Games/Top-v0")).runs[0].env for _ in range(2))
    assert first.registered is second.registered is gym.registry["Games/Top-v0"]


def test_a_bare_id_of_another_package_gets_its_line_and_nothing_is_imported(install):
    install("mazes", registering("Hedge-v0"))
    with pytest.raises(BadInput, match=r"write env: mazes:Hedge-v0$"):
        prepare(tiny(env="Hedge-v0"))
    assert "mazes" not in sys.modules
    assert prepare(tiny(env="mazes:Hedge-v0")).runs


def test_so_does_one_that_a_file_beside_the_spec_registers(tmp_path):
    (tmp_path / "mine.py").write_text(f"import gymnasium\n{registering('Mine-v0')}")
    (tmp_path / "spec.yaml").write_text("env: Mine-v0\nstop: {steps: 1}")
    with pytest.raises(BadInput, match=r"write env: mine.py:Mine-v0$"):
        prepare(tmp_path / "spec.yaml")


def test_a_bare_id_never_imports_its_family_from_beside_the_spec(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "packtune.envs.building.families.FAMILIES", [Family("planted", "real-one", "Pl-")]
    )
    (tmp_path / "planted.py").write_text("raise SystemError")
    (tmp_path / "spec.yaml").write_text("env: Pl-v0\nstop: {steps: 1}")
    with pytest.raises(BadInput, match="planted is not installed; pip install 'real-one'"):
        prepare(tmp_path / "spec.yaml")


def test_an_observation_that_is_not_numbers_is_named_and_init_leaves_it_out(register, initialised):
    with pytest.raises(BadInput) as refused:
        prepare(tiny(env=Inventory))
    assert "observation['items'] is a Sequence" in str(refused.value)
    assert "FilterObservation, filter_keys: [view]}]`" in str(refused.value)
    assert initialised(register(Inventory)).runs[0].env.facts.observation_size == 3


def test_init_lists_the_flags_of_success_that_info_has(register, initialised):
    assert [each.written() for each in initialised(register(Judged)).spec.metrics] == [
        {"is_success": {"reduce": "last", "default": 0}},
        {"success": "max"},
    ]


def test_init_takes_wrappers_with_or_without_keywords(initialised):
    limit = "{use: gymnasium.wrappers:TimeLimit, max_episode_steps: 7}"
    sweep = initialised("CartPole-v1", limit, "gymnasium.wrappers:TimeAwareObservation")
    assert sweep.spec.wrappers[0].settings == {"max_episode_steps": 7}
    assert sweep.runs[0].env.facts.observation_size == 5


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [("gymnasium.wrappers.TimeLimit", "write a colon"), ("{use: [", "--wrapper: .* is not YAML")],
)
def test_init_refuses_a_wrapper_that_it_cannot_use(wrapper, message):
    with pytest.raises(BadInput, match=message):
        first_spec("CartPole-v1", "PPO", [wrapper])


@pytest.mark.parametrize(
    ("env", "given", "added", "shape"),
    [
        ("minigrid:MiniGrid-Empty-5x5-v0", [], "ImgObsWrapper", (7, 7, 3)),
        (
            "MiniGrid-Empty-5x5-v0",
            ["minigrid.wrappers:FullyObsWrapper"],
            "ImgObsWrapper",
            (5, 5, 3),
        ),
        pytest.param("MiniGrid-Fetch-5x5-N2-v0", [], "FlatObsWrapper", (2835,), marks=long),
    ],
)
def test_minigrids_mission_is_kept_only_where_it_varies(initialised, env, given, added, shape):
    sweep = initialised(env, *given)
    assert [each.use for each in sweep.spec.wrappers] == [*given, f"minigrid.wrappers:{added}"]
    assert sweep.runs[0].env.facts.shape == shape


@long
@pytest.mark.parametrize("family", FAMILIES, ids=lambda each: each.module)
@pytest.mark.usefixtures("in_tmp_path")
def test_a_familys_pattern_covers_the_ids_that_it_registers(family):
    program = (
        f"import gymnasium as gym; before = set(gym.registry); import {family.module} as module\n"
        "if module.__name__ == 'minatar': from minatar.gym import register_envs; register_envs()\n"
        "print(*(name for name in gym.registry.keys() - before if not name.startswith('GymV2')))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert {family_of(name) for name in done.stdout.split()} == {family}


@long
@pytest.mark.usefixtures("in_tmp_path")
def test_dm_controls_pixels_are_refused_with_a_cure_where_there_is_no_display(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    done = helpers.packtune("init", "dm_control/reach_site_vision-v0")
    assert (done.returncode, "set the variable MUJOCO_GL" in done.stderr) == (2, True)


@long
@pytest.mark.usefixtures("in_tmp_path")
def test_a_run_of_dm_control_records_the_versions_of_its_simulator():
    env = prepare(tiny(env="dm_control/cartpole-balance-v0")).runs[0].env
    assert env_packages(env).keys() >= {"shimmy", "dm_control", "mujoco"}


@long
def test_minigrid_learns_the_shortest_way_under_inits_settings(tmp_path):
    (path := tmp_path / "first.yaml").write_text(first_spec("MiniGrid-Empty-5x5-v0", "PPO"))
    sweep = train(path, tmp_path / "out", ["lr=4e-3", "seeds=1", "stop.steps=24000"])
    assert sweep.runs["score"][0] > 0.93


@long
@pytest.mark.own_ray
@pytest.mark.parametrize(
    ("env", "metrics", "cuts"),
    [
        ("minigrid:MiniGrid-Empty-5x5-v0", [], ["stop.steps=2000"]),
        ("MinAtar/Breakout-v1", [], ["stop.steps=1000", "num_env_processes=2"]),
        ("highway-fast-v0", ["crashed"], ["stop.steps=100", "train_batch_size=128"]),
        ("PointMaze_UMaze-v3", ["success"], ["stop.steps=1500", "gamma=0.9"]),
        ("dm_control/cartpole-balance-v0", [], ["stop.steps=10000", "num_env_processes=2"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_family_trains_from_inits_spec_and_exports(tmp_path, monkeypatch, env, metrics, cuts):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "first.yaml").write_text(helpers.packtune("init", env).stdout)
    rate = "critic_lr" if "Maze" in env else "lr"
    options = [f"--set={each}" for each in (f"{rate}=1e-3", "seeds=1", *cuts)]
    for command in (
        ["run", "first.yaml", "--out", "out", *options],
        ["export", "out", "--output", "best"],
    ):
        done = helpers.packtune(*command)
        assert done.returncode == 0, done.stderr
    run = packtune.load("out").runs.iloc[0]
    assert np.isfinite([run["score"], *(run[f"metrics.{name}"] for name in metrics)]).all()
    assert (tmp_path / "best" / "policy.onnx").exists()
    played = kind_of(prepare("best/spec.yaml").runs[0].env).sample()
    assert packtune.load_policy("best", played)(played.reset(seed=0)[0]) in played.action_space
