"""Runs `packtune tune`: writes its spec or takes up the stored one, trains, and exports."""

import contextlib
import io
import math
import re
import shlex
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from packtune.analysis.display import plural, printable
from packtune.analysis.results.loading import Results, load_results
from packtune.cli.drafting import USUAL_ALGORITHM, with_fast_preset, wrapper_entry
from packtune.cli.frontend import TERMINAL
from packtune.cli.tuning.tuned_spec import TunedSpec, algorithm_to_tune, tuned_spec
from packtune.cluster.connection import Cluster, RayOptions
from packtune.errors import BadInput
from packtune.interop.export.exporting import export_winner
from packtune.interop.export.spec_file import SPEC
from packtune.search_spaces.configs import digest
from packtune.search_spaces.reading.document import read_document
from packtune.search_spaces.reading.validation import SpecReader
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.storage import Location, Storage
from packtune.store.folder import Folder
from packtune.store.runs.policies import EXPORTED_POLICY
from packtune.sweeps.driver import run_sweep
from packtune.sweeps.resume.consent import is_own
from packtune.sweeps.resume.repair import find_manifest
from packtune.sweeps.search_clock import seconds_of_command

BEST = "best"
"""The folder within the sweep's that gets the winner's spec and policy."""
_HEADER = "# Written by packtune tune. Its arguments and this text had the hashes {} and {}.\n"
_HASHES = re.compile(re.escape(_HEADER.strip()).replace(r"\{\}", r"(\w+)") + r"\r?\n")
# All of PettingZoo's envs have these makers, so their modules name them.
_PETTINGZOO_MAKER = re.compile(r"(\w+_v\d+):(parallel_|raw_)?env$")


def _name_of(env: Any) -> str | None:
    name = env if isinstance(env, str) else getattr(env, "__name__", "<")
    if module := _PETTINGZOO_MAKER.search(name):
        return module[1]
    return (
        None if "<" in name else re.sub(r"[^\w.-]+", "-", name.rpartition(":")[2]).strip(".-")[:80]
    )


def default_folder(env: Any, algorithm: Any) -> str:
    """A folder such as results/Acrobot-v1, or results/Maze-DQN for maze.py:Maze."""
    if not (name := _name_of(env)):
        raise BadInput("the env has no name to call its folder by; give out")
    suffix = (
        ""
        if not algorithm or (algorithm := with_fast_preset(algorithm)) == USUAL_ALGORITHM
        else f"-{_name_of(algorithm) or 'own'}"
    )
    return str(Path("results", name + suffix))


def tune_env(
    env: Any,
    seconds: float,
    out: Location,
    algorithm: Any,
    wrappers: Sequence[Any],
    overrides: Sequence[str],
    cpus: int | None,
) -> Results:
    """Tune an env, or go on with the tuning in `out`. Raises as `run_sweep` does."""
    began = time.monotonic() - seconds_of_command()
    if not 0 < seconds < math.inf:
        raise BadInput(f"--seconds: expected a number above 0; found {seconds:g}")
    seconds = int(seconds) if seconds % 1 == 0 else seconds
    head = {"env": env, "wrappers": list(map(wrapper_entry, wrappers))}
    head |= {"algorithm": with_fast_preset(algorithm or USUAL_ALGORITHM)}
    folder, ray_options, given = Folder(out), RayOptions(cpus), read_document(head)
    arguments = digest([given.data, sorted(overrides)])
    # A folder for which another algorithm was chosen is not one of `--algorithm PPO`.
    accepted = [arguments] if algorithm else [arguments, digest([arguments, "chosen"])]
    if not (text := _stored_spec(folder, accepted, seconds, given.objects)):
        if not algorithm and (chosen := algorithm_to_tune(head, overrides)) != USUAL_ALGORITHM:
            head["algorithm"], arguments = chosen, accepted[1]
        with contextlib.ExitStack() as lifetime:
            nodes = Cluster(ray_options, Spec(), lifetime).nodes()
        tuned = tuned_spec({"name": _name_of(env) or "tuned"} | head, seconds, overrides, nodes)
        _announce(tuned, folder)
        body = (tuned.moved_to(Path(folder.location)) if folder.storage.local else tuned).as_yaml()
        text = _HEADER.format(arguments, digest(body)) + body
    folder.storage.write(SPEC, text.encode())
    reader = _reader(folder, text, given.objects)
    run_sweep(reader, folder, ray_options, TERMINAL, began=began)
    results = load_results(folder.location)
    export_winner(results, f"{folder.location}/{BEST}")
    return results


def where_to_go_on(out: str) -> str:
    """The command's last line."""
    report = f"For all results: packtune report {shlex.quote(out)}"
    if not Storage(f"{out}/{BEST}").exists(EXPORTED_POLICY):
        return report
    return f"The winner's spec and policy are in {out}/{BEST}. {report}"


def _reader(folder: Folder, text: str, objects: dict[str, Any]) -> SpecReader:
    """Read the folder's spec, which has this text. In an object store its paths are from here."""
    if folder.storage.local:
        return SpecReader(Path(folder.location, SPEC), objects=objects)
    return SpecReader(YAML(typ="safe", pure=True).load(text), objects=objects)


def _stored_spec(
    folder: Folder, arguments: Collection[str], seconds: float, objects: dict[str, Any]
) -> str | None:
    """The spec of an earlier call with any of these hashes, with the new seconds, or else None.

    Its steps stay, since the env's timing differs from one call to the next.
    """
    manifest = find_manifest(folder, Spec()).manifest
    text = (folder.storage.read(SPEC) or b"").decode("utf-8-sig", "replace")
    hashes, where = _HASHES.search(text), folder.location
    if not hashes:
        names = {"a sweep": manifest, f"a {SPEC}": text, f"{BEST}/": folder.storage.sizes(BEST)}
        if taken := [name for name, is_there in names.items() if is_there]:
            raise BadInput(
                f"{where} holds {taken[0]} that tune did not write; choose another --out"
            )
        return None
    is_unedited = hashes[2] == digest(text.replace(hashes[0], ""))
    if is_unedited and not (manifest and folder.storage.sizes("runs")):
        return None
    if hashes[1] not in arguments:
        raise BadInput(f"{where} was tuned with other arguments; choose another --out")
    if not is_own(folder, manifest):
        advice = f"read its {SPEC}, which may name code, and give that to packtune run"
        raise BadInput(f"{where} has no sweep that your key has signed; {advice}")
    _reader(folder, text, objects).document.raise_problems()
    yaml, written = YAML(), io.StringIO()
    yaml.width, yaml.preserve_quotes = 10**6, True
    data = yaml.load(text)
    if data.setdefault("search", {}).get("seconds") == seconds:
        return text
    data["search"]["seconds"] = seconds
    yaml.dump(data, written)
    return written.getvalue()


def _announce(tuned: TunedSpec, folder: Folder) -> None:
    sizes, checks = tuned.sizes, tuned.data["checks"]
    finalists, seeds = plural(checks["finalists"], "finalist"), checks["confirm_seeds"]
    confirming = f", with {seeds} fresh seeds each for {finalists} and the preset" if seeds else ""
    lines = [f"There is time for about {sizes.runs} runs of {sizes.steps:,} steps{confirming}."]
    lines += [f"The spec is {folder.location}/{SPEC}"]
    for line in lines + ([f"warning: {sizes.doubt}"] if sizes.doubt else []):
        print(printable(line), file=sys.stderr, flush=True)
