"""What goes to a cluster: packtune itself, and the folders of the user's code."""

import contextlib
import fnmatch
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import packtune
from packtune.analysis.folder import MANIFEST
from packtune.errors import BadInput
from packtune.search_spaces.spec import Spec
from packtune.search_spaces.values import MIB, format_size
from packtune.sweeps.user_code import code_file

# Ray's Jobs server takes a request of at most 100 MiB.
MAX_UPLOAD = 90 * MIB
IGNORE_FILE = ".packtuneignore"
_NEVER = (".*", "__pycache__", "node_modules", "*.pyc", "*.egg-info", "results", "wandb", "mlruns")
# A folder that holds one of these is a sweep's results, or a Python environment.
_MARKS = (MANIFEST, "pyvenv.cfg", "conda-meta")


def _walk(folder: Path, ignored: list[str]) -> Iterator[Path]:
    def wanted(path: Path) -> bool:
        names = path.name, path.relative_to(folder).as_posix()
        return not any(fnmatch.fnmatch(name, pattern) for name in names for pattern in ignored)

    for parent, folders, files in os.walk(folder):
        below = [Path(parent, name) for name in folders]
        below = [path for path in below if wanted(path)]
        folders[:] = [path.name for path in below if not any((path / m).exists() for m in _MARKS)]
        paths = (Path(parent, name) for name in files)
        yield from (path for path in paths if wanted(path) and path.is_file())


def user_files(spec: Spec) -> tuple[Path, list[Path]]:
    """-> (a folder above the spec's and all the files, the files).

    Nothing for a spec that names no code of its own, or names it by an absolute path.
    """
    folders = set()
    for reference in spec.code_references:
        path = code_file(reference, Path())
        package = reference.split(":")[0].split(".")[0]
        if path and not path.is_absolute():
            folders.add(Path(os.path.normpath(spec.folder / path)).parent)
        elif not path and any((spec.folder / f"{package}{end}").exists() for end in ("", ".py")):
            folders.add(spec.folder)
    listed = spec.folder / IGNORE_FILE
    lines = listed.read_text("utf-8-sig").splitlines() if listed.exists() else []
    ignored = [*_NEVER, *(line.strip().strip("/") for line in lines)]
    root = Path(os.path.commonpath([spec.folder, *folders]))
    files, sizes = {}, Counter[str]()
    for path in (path for folder in folders for path in _walk(folder, ignored)):
        if path not in files:
            files[path] = path.stat().st_size
            sizes["/".join(path.relative_to(root).parts[:2])] += files[path]
    if sizes.total() > MAX_UPLOAD:
        biggest = "".join(f"\n  {format_size(n):>9}  {name}" for name, n in sizes.most_common(5))
        raise BadInput(
            f"the upload from {root} would be {format_size(sizes.total())}, and Ray takes "
            f"{format_size(MAX_UPLOAD)}. The biggest paths:{biggest}\n"
            f"List what the env does not need in {listed}, a pattern a line."
        )
    return root, list(files)


@contextlib.contextmanager
def staged(spec: Spec) -> Iterator[tuple[Path, Path]]:
    """-> (a folder to be Ray's working_dir, where the spec's folder lies within it)."""
    root, files = user_files(spec)
    with tempfile.TemporaryDirectory(prefix="packtune-upload-") as scratch:
        upload, ours = Path(scratch), Path(packtune.__file__).parent.parent
        for package in ("packtune", "sweeps", "analysis"):
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ours / package, upload / package, ignore=skipped)
        inside = "user" / spec.folder.relative_to(root)
        # The spec's own folder must exist for a path such as ../envs/maze.py to lead anywhere.
        (upload / inside).mkdir(parents=True)
        (upload / inside / "spec-folder").touch()
        for path in files:
            copy = upload / "user" / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        yield upload, inside
