import pytest

from packtune.errors import BadInput
from packtune.search_spaces.reading import load_spec
from packtune.sweeps.shipping import MAX_UPLOAD, staged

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
        assert (upload / "packtune" / "sweeps" / "job_main.py").exists()


def test_an_upload_that_is_too_large_is_refused_with_its_biggest_paths(spec, tmp_path):
    with (tmp_path / KEPT[0]).open("wb") as file:
        file.truncate(MAX_UPLOAD + 1)
    with pytest.raises(BadInput, match=r"biggest paths:\n +90 MiB  envs/data\n"):
        staged(spec).__enter__()
