"""Makes a config's spec fit to run from the export's folder: full paths, and no secrets."""

import dataclasses
import functools
import io
import itertools
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from packtune.analysis.results.loading import Results
from packtune.hyperparameters.groups.agents import SelfPlay
from packtune.search_spaces.configs import MODULE_PARAMETERS
from packtune.search_spaces.schema.commands import file_beside, literally
from packtune.search_spaces.schema.wrappers import wrapper_of
from packtune.secret_values import FROM_ENV, MARK, DataPath, with_leaves
from packtune.store.files.layout import START
from packtune.user_code import code_file

SPEC = "spec.yaml"


def with_variables(spec: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Replace each masked secret in a spec by an environment variable.

    Returns the spec, and for each new variable the masked value that it stands for.
    """
    variables: dict[str, str] = {}
    for_command: dict[str, Any] = {}

    def variable_for(masked: str, hint: str) -> str:
        name = re.sub(r"[\W_]+", "_", hint, flags=re.ASCII).strip("_0123456789").upper() or "SECRET"
        names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        return next(each for each in names if variables.setdefault(each, masked) == masked)

    def placeholder(found: re.Match[str]) -> str:
        name = variable_for(found[0], "SCRIPT_SECRET")
        for_command[name.lower()] = {FROM_ENV: name}
        return f"{{{name.lower()}}}"

    def changed(path: DataPath, value: Any) -> Any:
        if not (isinstance(value, str) and MARK.search(value)):
            return value
        if path[0] == "script":
            return MARK.sub(placeholder, value)
        keys = [key for key in path[1:] if isinstance(key, str) and key != "value"]
        if not keys:
            # No variable can stand in an env's name, so there the mark stays, and is refused.
            return MARK.sub("secret", value) if path == ("name",) else value
        return {FROM_ENV: variable_for(value, keys[-1].rpartition(".")[2])}

    spec = with_leaves(spec, changed)
    return spec | {"params": spec["params"] | for_command}, variables


def with_full_path(spec_folder: str, reference: str) -> str:
    """Turn 'file.py:Name' into '/full/path/file.py:Name'. Any other reference stays as it is."""
    path = code_file(reference, Path(spec_folder))
    return f"{path}:{reference.rpartition(':')[2]}" if path else reference


def with_full_paths(results: Results, written: dict[str, Any]) -> dict[str, Any]:
    """Name every file that a spec refers to by its full path."""
    spec, full = results.spec, functools.partial(with_full_path, results.manifest.spec_folder)
    wrappers = map(wrapper_of, written["wrappers"])
    modules = {n: full(v) for n, v in written["params"].items() if n in MODULE_PARAMETERS and v}
    if played := written.get("self_play"):
        folder = SelfPlay(played["opponent"]).policy_path(Path(results.manifest.spec_folder))
        opponent = str(folder) if folder else full(played["opponent"])
        written = written | {"self_play": played | {"opponent": opponent}}
    return written | {
        "env": list(map(full, spec.envs)) if spec.envs[1:] else full(spec.envs[0]),
        "algorithm": full(written["algorithm"]),
        "score_ranges": {full(env): ends for env, ends in spec.score_ranges.items()},
        "wrappers": [dataclasses.replace(each, use=full(each.use)).written() for each in wrappers],
        "setup": spec.setup and full(spec.setup),
        "start_from": spec.start_from and f"{results.location}/{START}",
        "params": written["params"] | modules,
    }


def trainer_with_full_paths(results: Results, written: dict[str, Any]) -> dict[str, Any]:
    """Name the files of a user's script, trainer function or RLlib config by their full paths."""
    spec, folder = results.spec, Path(results.manifest.spec_folder)
    named = {key: getattr(spec, key) for key in ("trainer", "rllib_config", "setup")}
    written |= {key: with_full_path(str(folder), each) for key, each in named.items() if each}
    if spec.script:
        command, home = [], literally(str(folder))
        for argument in written["script"]["command"]:
            name = None if spec.script.cwd else file_beside(argument, folder)
            full = f"{argument.removesuffix(name)}{home}/{name}" if name else argument
            command.append(full.replace("{spec_folder}", home))
        written["script"] = written["script"] | {"command": command}
        if spec.script.cwd:
            written["script"]["cwd"] = str(folder / Path(spec.script.cwd).expanduser())
    return written


def as_yaml(written: Any) -> bytes:
    text, yaml = io.BytesIO(), YAML()
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(written, text)
    return text.getvalue()
