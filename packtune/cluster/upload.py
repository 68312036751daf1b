"""Gathers the code to upload to a cluster: packtune itself, and the folders of the user's code."""

import contextlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from packtune.analysis.display import first_few
from packtune.child_processes import IMPORT_ROOT
from packtune.engines.own.scripts.files import CODE_SUFFIXES
from packtune.errors import BadInput
from packtune.hyperparameters.values import MIB, format_size
from packtune.provenance.code_hashes import OUR_PACKAGES
from packtune.search_spaces.schema.spec import Spec
from packtune.store.runs.policies import EXPORTED_POLICY
from packtune.user_code import code_file

# Ray's Jobs server takes a request of at most 100 MiB.
MAX_UPLOAD = 90 * MIB


def user_files(spec: Spec, say: Callable[[str], None] = lambda _: None) -> tuple[Path, list[Path]]:
    """Find the user's files to upload. Returns a folder above them and the spec, and the files.

    There are none for a spec that names no code of its own, or names it by an absolute path. `say`
    is told of what is left out that the user may expect to go.
    """
    # Nodes import this module too, and need not have pathspec.
    from packtune.cluster.ignore_files import BY_GIT, BY_LINK, IGNORE_FILE, Project

    named, folders = _named_code(spec)
    policies, project = _policies(spec), Project(spec.folder, folders)
    root = Path(os.path.commonpath([spec.folder, *folders, *policies]))
    files, sizes = dict.fromkeys([*project.files(), *policies]), Counter[str]()
    for path in [path for path in named if path.is_file() and path not in files]:
        reason = next(filter(None, map(project.left_out.get, (path, *path.parents))))
        advice = f"; to upload it, add '!{path.name}' to {path.parent / IGNORE_FILE}"
        advice = advice if reason == BY_GIT and path in project.left_out else ""
        raise BadInput(f"the spec names {path}, which is not uploaded: {reason}{advice}")
    for reason in (BY_GIT, BY_LINK):
        paths = [path for path, why in project.left_out.items() if why == reason]
        if names := [os.path.relpath(path, spec.folder) for path in paths]:
            say(f"not uploaded, since {reason}: {first_few(names)}")
    for path in files:
        sizes["/".join(path.relative_to(root).parts[:2])] += path.stat().st_size
    if sizes.total() > MAX_UPLOAD:
        biggest = "".join(f"\n  {format_size(n):>9}  {name}" for name, n in sizes.most_common(5))
        raise BadInput(
            f"the upload from {root} would be {format_size(sizes.total())}, and Ray takes "
            f"{format_size(MAX_UPLOAD)}. The biggest paths:{biggest}\n"
            f"List what the env does not need in {spec.folder / IGNORE_FILE}, as in a .gitignore."
        )
    return root, list(files)


def _named_code(spec: Spec) -> tuple[list[Path], set[Path]]:
    """The files of code that the spec names by relative paths, and the folders to upload."""
    names, folders = [], set()
    if script := spec.script:
        cwd = script.cwd or "."
        home = spec.folder if cwd[0] in "/~" else Path(os.path.normpath(spec.folder / cwd))
        folders = {spec.folder, home}
        for argument in script.command:
            name = argument.rpartition("=")[2]
            beside = name.removeprefix("{spec_folder}/")
            file = (home if beside == name else spec.folder) / beside
            is_code = name.endswith(CODE_SUFFIXES) and not os.path.isabs(name)
            names += [str(file)] if is_code and os.path.isfile(file) else []
    for reference in (each for each in spec.code_references if ":" in each):
        path = code_file(reference, Path())
        package = reference.split(":")[0].split(".")[0]
        if path and not path.is_absolute():
            names.append(str(path))
        elif not path and any((spec.folder / f"{package}{end}").exists() for end in ("", ".py")):
            folders.add(spec.folder)
    files = [Path(os.path.normpath(spec.folder / name)) for name in names]
    return files, folders | {file.parent for file in files}


def _policies(spec: Spec) -> list[Path]:
    """The policies that `start_from` and `self_play` name by relative paths.

    Any other must be on the cluster.
    """
    start = spec.start_from and spec.start_from.removesuffix(EXPORTED_POLICY)
    names = [] if start is None or "://" in start else [os.path.join(start, EXPORTED_POLICY)]
    if spec.self_play and (opponent := spec.self_play.as_params.policy_file):
        names.append(opponent)
    relative = (name for name in names if not os.path.isabs(os.path.expanduser(name)))
    return list(filter(Path.exists, (Path(os.path.normpath(spec.folder / n)) for n in relative)))


@contextlib.contextmanager
def staged(spec: Spec, say: Callable[[str], None] = lambda _: None) -> Iterator[tuple[Path, Path]]:
    """Copy all that is to be uploaded into a temporary folder.

    Yields that folder, which is Ray's working_dir, and where the spec's folder lies within it.
    """
    root, files = user_files(spec, say)
    with tempfile.TemporaryDirectory(prefix="packtune-upload-") as scratch:
        upload = Path(scratch)
        for package in OUR_PACKAGES:
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(IMPORT_ROOT / package, upload / package, ignore=skipped)
        inside = "user" / spec.folder.relative_to(root)
        # The spec's own folder must exist for a path such as ../envs/maze.py to lead anywhere.
        (upload / inside).mkdir(parents=True)
        (upload / inside / "spec-folder").touch()
        for path in files:
            copy = upload / "user" / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        yield upload, inside
