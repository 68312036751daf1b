import os
import subprocess
from dataclasses import replace

import pytest

from packtune.cluster.ignore_files import IGNORE_FILE
from packtune.cluster.upload import MAX_UPLOAD, staged, user_files
from packtune.errors import BadInput
from packtune.search_spaces.reading.validation import load_spec
from packtune.search_spaces.schema.spec import Spec

KEPT = ["envs/data/map.txt", "envs/maze.py", "specs/spec.yaml"]
LEFT = [
    *(".git/HEAD", ".env", "env/pyvenv.cfg", "env/lib.py", "old/sweep.json", "old/runs/a.json"),
    *("results/table.csv", "__pycache__/maze.pyc", "movie.mp4"),
]


@pytest.fixture
def spec(tmp_path):
    for name in [*KEPT[:2], "elsewhere/big.bin", *(f"envs/{name}" for name in LEFT), KEPT[2]]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "specs" / ".packtuneignore").write_text("\ufeff*.mp4\r\n")
    (tmp_path / KEPT[2]).write_text("env: ../envs/maze.py:Maze\nstop: {steps: 1}\n")
    return load_spec(tmp_path / KEPT[2])


def test_an_upload_holds_the_code_and_packtune_and_no_results_or_secrets(spec):
    with staged(spec) as (upload, folder):
        files = [path for path in (upload / "user").rglob("*") if path.is_file()]
        assert sorted(str(path.relative_to(upload / "user")) for path in files) == [
            *KEPT[:2],
            "specs/spec-folder",
        ]
        assert (upload / folder / "../envs/maze.py").exists()
        assert (upload / "packtune" / "cli" / "job_main.py").exists()
        assert (upload / "packtune" / "engines/fused/backends/c/ppo.c").exists()
        shipped = {path.parent.name for path in upload.glob("*/__init__.py")}
        assert shipped == {"packtune", "sweeps", "search_spaces", "resources", "analysis"}


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def uploaded(folder, env="env.py:Env"):
    """The files, relative to the spec's folder, and what `submit` says."""
    notes = []
    _, files = user_files(Spec(env=env, folder=folder), notes.append)
    return sorted(os.path.relpath(path, folder) for path in files), notes


TREE = ["env.py", "a.bin", "keep.bin", "data", "top.txt", "#note", "sub/top.txt", "sub/data/x.txt"]
TREE += ["sub/b.bin", "sub/deep/er/c.txt", "logs/keep.bin", "other/logs"]


@pytest.mark.parametrize(
    "ignore_files",
    [
        {".": "*.bin\n!keep.bin\n"},
        {".": "/top.txt\n#note\n\n"},
        {".": "data/\nlogs/\n!logs/keep.bin\n"},
        {".": "sub/*.txt\n**/er\n\\#note\n"},
        {".": "sub/**\n!sub/b.bin\n"},
        {".": "*\n!*/\n!*.py\n!*.txt\n"},
        {".": "*.txt\n", "sub": "!data/\n!deep\n"},
        {".": "logs/\n!logs/\n*.txt\n"},
        {".": "*.bin\n", "sub": "!b.bin\n/top.txt\n"},
    ],
)
@pytest.mark.parametrize("name", [IGNORE_FILE, ".gitignore"])
def test_an_ignore_file_means_what_gits_does(tmp_path, ignore_files, name):
    touch(tmp_path, *TREE)
    for folder, patterns in ignore_files.items():
        (tmp_path / folder / name).write_text(patterns)
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    git = ["git", "-C", tmp_path, "ls-files", "--others", f"--exclude-per-directory={name}"]
    kept = set(subprocess.check_output(git, text=True).split()) & set(TREE)
    _, files = user_files(Spec(env="env.py:Env", folder=tmp_path))
    assert {str(path.relative_to(tmp_path)) for path in files} == kept != set(TREE)


@pytest.mark.parametrize("content", [b"data\\\n", "*.mp4".encode("utf-16")])
def test_an_ignore_file_that_cannot_be_read_is_named(spec, content):
    (spec.folder / IGNORE_FILE).write_bytes(content)
    with pytest.raises(BadInput, match=r"\.packtuneignore: expected \.gitignore patterns"):
        user_files(spec)


def test_an_upload_that_is_too_large_is_refused_with_its_biggest_paths(spec, tmp_path):
    with (tmp_path / KEPT[0]).open("wb") as file:
        file.truncate(MAX_UPLOAD + 1)
    with pytest.raises(BadInput, match=r"biggest paths:\n +90 MiB  envs/data\n"):
        staged(spec).__enter__()


def test_all_of_gits_ignore_files_count_for_a_spec_deep_in_a_repository(tmp_path):
    repository, folder = tmp_path / "repository", tmp_path / "repository" / "a" / "b"
    touch(folder, "env.py", "shared.key", "own.key", "global.key", "wanted.key")
    subprocess.run(["git", "init", "--quiet", repository], check=True)
    subprocess.run(["git", "-C", repository, "config", "core.excludesFile", "../all"], check=True)
    (repository / ".gitignore").write_text("/a/b/shared.key\nwanted.key\n")
    (repository / ".git" / "info" / "exclude").write_text("own.key\n")
    (tmp_path / "all").write_text("global.key\n")
    (folder / IGNORE_FILE).write_text("!wanted.key\n")
    assert uploaded(folder) == (
        ["env.py", "wanted.key"],
        ["not uploaded, since git ignores it: global.key, own.key, shared.key"],
    )


def test_code_that_git_ignores_is_refused_with_the_line_that_brings_it(tmp_path):
    touch(tmp_path, ".git/HEAD", "scratch/env.py", "scratch/secret.txt")
    (tmp_path / ".gitignore").write_text("scratch/\n")
    with pytest.raises(BadInput, match=r"git ignores it; to upload it, add '!env.py' to .*scratch"):
        uploaded(tmp_path / "scratch")
    (tmp_path / "scratch" / IGNORE_FILE).write_text("!env.py")
    assert uploaded(tmp_path / "scratch")[0] == ["env.py"]


def test_a_link_is_followed_only_to_a_file_that_could_go_itself(tmp_path):
    project = tmp_path / "project"
    touch(tmp_path, "outside.txt", "far/env.py")
    touch(project, "env.py", ".env", "secrets.json", "private/a.txt", "data/map.txt")
    (project / ".gitignore").write_text("secrets.json\nprivate/\n")
    targets = [
        "../outside.txt",
        ".env",
        "secrets.json",
        "private/a.txt",
        "../far",
        "link-0",
        "data",
    ]
    for number, target in enumerate(targets):
        (project / f"link-{number}").symlink_to(target)
    (project / "map").symlink_to("data/map.txt")
    files, notes = uploaded(project)
    assert files == ["data/map.txt", "env.py", "map"]
    assert "is a link" in notes[1]
    assert "link-0, link-1" in notes[1]
    with pytest.raises(BadInput, match="which is not uploaded: it is a link"):
        uploaded(project, "link-4/env.py:Env")


def test_what_git_tracks_or_accepts_is_not_held_against_it(tmp_path):
    wanted = ["conf/sweep.json", "data/map.txt", "env.py", "src/results/__init__.py"]
    touch(tmp_path, *wanted, "data/big.bin")
    (tmp_path / ".gitignore").write_bytes(b"# donn\xe9es\nbroken\\\ndata/\n")
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    subprocess.run(["git", "-C", tmp_path, "add", "--force", "data/map.txt"], check=True)
    assert uploaded(tmp_path)[0] == wanted


def test_a_folder_that_is_brought_back_still_leaves_out_what_git_names_in_it(tmp_path):
    touch(tmp_path, "env.py", "data/map.txt", "data/secret.key")
    (tmp_path / ".gitignore").write_text("data/\n*.key\n")
    (tmp_path / IGNORE_FILE).write_text("!data/\n")
    assert uploaded(tmp_path)[0] == ["data/map.txt", "env.py"]


@pytest.mark.parametrize(
    "script",
    [
        {"command": ["python", "-u", "../train.py"]},
        {"command": ["python", "{spec_folder}/../train.py"]},
        {"command": ["python", "train.py"], "cwd": ".."},
    ],
)
def test_a_script_goes_with_its_folder_wherever_that_lies(tmp_path, script):
    touch(tmp_path, "train.py", "nets.py", "sweeps/notes.txt")
    spec = replace(load_spec({"script": script | {"score": "s"}}), folder=tmp_path / "sweeps")
    assert {path.name for path in user_files(spec)[1]} == {"train.py", "nets.py", "notes.txt"}
