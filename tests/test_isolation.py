"""What a test leaves in its process is gone before the next one."""

import os
import sys

import gymnasium as gym

from packtune import user_code
from packtune.provenance.code_hashes import users_modules
from tests.isolation import users_code_forgotten, variables_restored

MAZE = "import gymnasium, parts.walls\nclass Maze: ...\ngymnasium.register('Left-v0', Maze)\n"


def state():
    kept = user_code._loaded, user_code.loaded_versions, user_code._own_names, user_code.imported_by
    return [list(each) for each in (users_modules(), sys.path, gym.registry, *kept)]


def test_a_users_modules_folders_and_envs_are_forgotten(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "walls.py").touch()
    (tmp_path / "left.py").write_text(MAZE)
    before = state()
    with users_code_forgotten(tmp_path):
        user_code.keep_own_name("left.py:Maze")
        user_code.load_attribute("left.py:Maze", tmp_path)
        assert all(now != was for now, was in zip(state(), before, strict=True))
    assert state() == before
    assert not sys.modules.keys() & {"parts", "packtune_user_left"}


def test_so_is_a_module_that_lies_outside_the_temporary_folder(tmp_path):
    (tmp_path / "elsewhere.py").write_text("def make(): ...")
    with users_code_forgotten(tmp_path / "temporary"):
        user_code.load_attribute("elsewhere:make", tmp_path)
        assert "elsewhere" in users_modules()
    assert "elsewhere" not in users_modules()


def test_a_test_file_is_no_runs_code_and_a_helper_is():
    assert users_modules().keys() & {__name__, "tests.isolation"} == {"tests.isolation"}


def test_variables_are_put_back():
    os.environ.update(CHANGED="1", DELETED="1")
    before = dict(os.environ)
    with variables_restored():
        os.environ.update(CHANGED="2", ADDED="2")
        del os.environ["DELETED"]
    assert dict(os.environ) == before
