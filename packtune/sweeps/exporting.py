"""A sweep's winner as files that stand on their own."""

import contextlib
import dataclasses
import io
import math
import pprint
import tempfile
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from packtune.analysis.folder import Folder
from packtune.analysis.storage import Location, Storage
from packtune.analysis.sweep import Sweep, load
from packtune.errors import BadInput, cause, nearest
from packtune.search_spaces.axes import Axis
from packtune.search_spaces.configs import Config, run_key
from packtune.search_spaces.parameters import (
    ENV_PREFIX,
    PARAMETERS,
    RLLIB_ALGORITHMS,
    RLLIB_PREFIX,
    section,
)
from packtune.search_spaces.spec import Search
from packtune.sweeps.checkpoints import EXPORTED_POLICY, policy_name
from packtune.sweeps.embedded_ray import no_implicit_start
from packtune.sweeps.engines.rllib.translation import inexpressible, model_config, rllib_settings
from packtune.sweeps.envs.source import ENV_CLASSES, EnvSource, facts_of, spaces_of
from packtune.sweeps.user_code import code_file

SPEC, SCRIPT, VIDEO, STUDY = "spec.yaml", "rllib_config.py", "policy.gif", "study.db"
_SCRIPT = '''\
"""Config {config_id} as an RLlib AlgorithmConfig. Run this file to train it."""

from math import inf

from ray.rllib.algorithms.{module} import {algorithm}Config
from ray.rllib.connectors.env_to_module import FlattenObservations
{gaps}
config = (
    {algorithm}Config()
    .environment({env!r}, env_config={env_config!r})
    .env_runners(env_to_module_connector=lambda env, spaces, device: FlattenObservations())
    .update_from_dict(
{settings}
    )
    .rl_module(model_config={model!r})
)

if __name__ == "__main__":
    algorithm, steps = config.build_algo(), 0
    while steps < {steps}:
        sampled = algorithm.train()["env_runners"]
        steps = sampled["num_env_steps_sampled_lifetime"]
        print(steps, sampled.get("episode_return_mean"))
'''


def export_config(location: Location, output: Location, config_id: str | None) -> list[str]:
    """-> a remark on each thing that could not be carried over."""
    sweep, folder, target = load(location), Folder(location), Storage(output)
    scored = list(sweep.configs["config_id"][sweep.configs["score"].notna()])
    if not scored:
        raise BadInput(f"no config in {sweep.location} has a score yet")
    if config_id is not None and config_id not in scored:
        raise BadInput(f"no config '{config_id}' has a score; {nearest(config_id, scored)}")
    runs = sweep.runs[
        (sweep.runs["config_id"] == (config_id or scored[0])) & (sweep.runs["rerun"] == 0)
    ]
    best = runs[runs["error"].isna()].sort_values("score", ascending=False).iloc[0]
    config = _config_of(sweep, folder, best["run_id"])
    files = {SPEC: _spec_text(sweep, config)}
    if config.algorithm in RLLIB_ALGORITHMS:
        remarks = _rllib_gaps(sweep, config)
        files[SCRIPT] = _script_text(sweep, config, int(best["steps"]), remarks)
    else:
        remarks = [f"RLlib has no {config.algorithm}, so there is no RLlib script"]
    if policy := folder.storage.read(policy_name(run_key(best["run_id"], 0))):
        files |= _policy_files(sweep, config, policy, remarks)
    else:
        remarks.append(
            "there is no policy: the run has not finished, or checkpoint_disk is too low"
        )
    if sweep._spec.searched:
        files[STUDY] = _study(sweep, folder)
    if taken := sorted(files.keys() & target.sizes().keys()):
        raise BadInput(f"{target.location} already holds {', '.join(taken)}; choose another folder")
    for name, content in files.items():
        target.write(name, content)
    return remarks


def _config_of(sweep: Sweep, folder: Folder, run_id: str) -> Config:
    record = folder.record(run_key(run_id, 0))
    assert record is not None
    return Config(record.config_id, sweep._spec.algorithm, record.engine, record.params)


def _located(sweep: Sweep, reference: str) -> str:
    """A user's file is named by its full path."""
    path = code_file(reference, Path(sweep._manifest.spec_folder))
    return f"{path}:{reference.rpartition(':')[2]}" if path else reference


def _policy_files(
    sweep: Sweep, config: Config, policy: bytes, remarks: list[str]
) -> dict[str, bytes]:
    """The policy, and its video where it looks at images."""
    model = config.params.get("model", "mlp")
    if model == "mlp":
        return {EXPORTED_POLICY: policy}
    from packtune.sweeps.policies import film, with_model

    files = {EXPORTED_POLICY: with_model(policy, _located(sweep, model))}
    source = EnvSource.find(sweep._spec.env, Path(sweep._manifest.spec_folder))
    try:
        with no_implicit_start(), contextlib.closing(source.vector(config.env_config, 1)) as envs:
            if facts_of(*spaces_of(envs)).image:
                files[VIDEO] = film(files[EXPORTED_POLICY], envs)
    except Exception as error:
        remarks.append(f"there is no video: {cause(error)}")
    return files


def _spec_text(sweep: Sweep, config: Config) -> bytes:
    """Every parameter is spelt out."""
    spec, params = sweep._spec, dict(config.params)
    if "model" in params:
        params["model"] = _located(sweep, params["model"])
    written = dataclasses.replace(
        spec,
        env=_located(sweep, spec.env),
        setup=spec.setup and _located(sweep, spec.setup),
        engine=config.engine,  # type: ignore[arg-type]
        params={n: Axis("value", [v]) for n, v in params.items() if n in PARAMETERS},
        env_config=section(config.params, ENV_PREFIX),
        rllib=section(config.params, RLLIB_PREFIX),
        exclude=[],
        search=Search(objective=spec.search.objective),
    ).written()
    text, yaml = io.BytesIO(), YAML()
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(written, text)
    return text.getvalue()


def _rllib_gaps(sweep: Sweep, config: Config) -> list[str]:
    gaps = [f"RLlib has no setting for {gap}" for gap in inexpressible(config)]
    if ":" in sweep._spec.env or sweep._spec.env in ENV_CLASSES:
        gaps.append(f"RLlib must be given the env {sweep._spec.env!r}: register it under that name")
    return gaps


def _script_text(sweep: Sweep, config: Config, steps: int, gaps: list[str]) -> bytes:
    """All that a user wrote goes in through repr, so it stays data."""
    algorithm = config.algorithm
    settings: dict[str, Any] = rllib_settings(algorithm, config.params)
    listed = pprint.pformat(settings, width=88).replace("\n", "\n        ")
    script = _SCRIPT.format(
        config_id=config.config_id,
        module=algorithm.lower(),
        algorithm=algorithm,
        gaps="".join(f"\n# {gap}." for gap in gaps) + "\n" * bool(gaps),
        env=sweep._spec.env,
        env_config=config.env_config,
        settings=" " * 8 + listed,
        model=model_config(config.params),
        steps=sweep._spec.stop.steps or steps,
    )
    uses_inf = repr(math.inf) in listed + repr(config.env_config)
    return (script if uses_inf else script.replace("from math import inf\n\n", "", 1)).encode()


def _study(sweep: Sweep, folder: Folder) -> bytes:
    from packtune.search_spaces.studies import Told, write_study

    runs = sweep.runs.sort_values("started").drop_duplicates("config_id")
    rows = sweep.configs.set_index("config_id")
    told = []
    for config_id, run_id in zip(runs["config_id"], runs["run_id"], strict=True):
        status, value, rung = rows.loc[config_id, ["status", "objective", "pruned_at"]]
        if status not in ("running", "skipped"):
            outcome = None if math.isnan(value) else value, None if math.isnan(rung) else int(rung)
            told.append(Told(_config_of(sweep, folder, run_id), {}, *outcome))
    with tempfile.TemporaryDirectory() as scratch:
        write_study(sweep._spec, told, f"{scratch}/{STUDY}")
        return Path(scratch, STUDY).read_bytes()
