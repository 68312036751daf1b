"""`packtune export`: writes one config as files that can be used without the sweep folder."""

import dataclasses
import io
import math
import tempfile
from pathlib import Path

import pandas as pd
from ruamel.yaml import YAML

from packtune.algorithms.common import AlgorithmParams
from packtune.analysis.checks import check
from packtune.analysis.sweep import Sweep, load
from packtune.envs.building import EnvBuilder, env_of
from packtune.envs.examining import examine, read_spaces
from packtune.errors import BadInput, describe_error, suggestion
from packtune.interop.policies import film
from packtune.interop.rllib_script import rllib_has, script_gaps, script_text
from packtune.search_spaces.axes import Axis
from packtune.search_spaces.configs import run_key
from packtune.search_spaces.spec import Search
from packtune.store.checksums import Damaged
from packtune.store.folder import REPAIR, Folder
from packtune.store.policies import EXPORTED_POLICY, StoredPolicy, read_policy
from packtune.store.storage import Location, Storage
from packtune.user_code import code_file, trying_user_code

SPEC, SCRIPT, VIDEO, STUDY = "spec.yaml", "rllib_config.py", "policy.gif", "study.db"
# The checks whose failure puts the choice of the winner in doubt.
_DOUBTS = ("runs", "code")


def export_config(location: Location, output: Location, config_id: str | None) -> list[str]:
    """Write the files of a config, by default the best. Returns remarks on what is left out."""
    sweep, folder, target = load(location), Folder(location), Storage(output)
    scored = list(sweep.configs["config_id"][sweep.configs["score"].notna()])
    if not scored:
        raise BadInput(f"no config in {sweep.location} has a score yet")
    if config_id is not None and config_id not in scored:
        raise BadInput(f"no config '{config_id}' has a score; {suggestion(config_id, scored)}")
    runs = sweep.runs[
        (sweep.runs["config_id"] == (config_id or scored[0])) & (sweep.runs["rerun"] == 0)
    ]
    best = runs[runs["error"].isna()].sort_values("score", ascending=False).iloc[0]
    spec, params = sweep._spec, _params_of(sweep, folder, best["run_id"])
    files = {SPEC: _spec_text(sweep, params, best["engine"])}
    if rllib_has(spec.algorithm):
        remarks, steps = script_gaps(spec, params), spec.stop.steps or int(best["steps"])
        files[SCRIPT] = script_text(best["config_id"], spec, params, steps).encode()
    else:
        remarks = [f"RLlib has no {spec.algorithm}, so there is no RLlib script"]
    if policy := _policy_of(folder, best):
        files |= _policy_files(sweep, params, policy, remarks)
    else:
        remarks.append(
            "there is no policy: the run has not finished, checkpoint_disk is too low, or its "
            "file was deleted"
        )
    remarks += [str(each) for each in check(sweep) if each.check in _DOUBTS and not each.passed]
    if sweep._spec.searched:
        files[STUDY] = _study(sweep, folder)
    if taken := sorted(files.keys() & target.sizes().keys()):
        raise BadInput(f"{target.location} already holds {', '.join(taken)}; choose another folder")
    for name, content in files.items():
        target.write(name, content)
    return remarks


def _policy_of(folder: Folder, run: pd.Series) -> StoredPolicy | None:
    """A run that is being extended still has the policy of its earlier stop, which is not taken."""
    if run["status"] != "finished":
        return None
    try:
        return read_policy(folder.storage, run_key(run["run_id"], 0), run["fingerprint"])
    except Damaged as damage:
        raise BadInput(f"{folder.location}: {damage}; {REPAIR}") from None


def _params_of(sweep: Sweep, folder: Folder, run_id: str) -> AlgorithmParams:
    record = folder.record(run_key(run_id, 0))
    assert record is not None
    return sweep._spec.params_class(record.params)


def _with_full_path(sweep: Sweep, reference: str) -> str:
    """A reference to a user's file by its full path, so that it works from the export's folder."""
    path = code_file(reference, Path(sweep._manifest.spec_folder))
    return f"{path}:{reference.rpartition(':')[2]}" if path else reference


def _policy_files(
    sweep: Sweep, params: AlgorithmParams, policy: StoredPolicy, remarks: list[str]
) -> dict[str, bytes]:
    """The policy file, and a video if it sees images. Adds to `remarks` if filming fails."""
    if params.model == "mlp":
        return {EXPORTED_POLICY: policy.encoded()}
    policy.params["model"] = _with_full_path(sweep, params.model)
    files = {EXPORTED_POLICY: policy.encoded()}
    spec = dataclasses.replace(sweep._spec, folder=Path(sweep._manifest.spec_folder))
    env = env_of(spec, params.env_config)
    try:
        with trying_user_code():
            facts = examine(EnvBuilder(env), spec.recovery.stall_seconds)
            if facts.image:
                builder = EnvBuilder(dataclasses.replace(env, facts=facts))
                files[VIDEO] = film(policy, builder, read_spaces(builder))
    except Exception as error:
        remarks.append(f"there is no video: {describe_error(error)}")
    return files


def _spec_text(sweep: Sweep, params: AlgorithmParams, engine: str) -> bytes:
    """A spec for this config alone, with every parameter spelt out."""
    spec, params = sweep._spec, params.replace(model=_with_full_path(sweep, params.model))
    written = dataclasses.replace(
        spec,
        env=_with_full_path(sweep, spec.env),
        wrappers=[
            dataclasses.replace(each, use=_with_full_path(sweep, each.use))
            for each in spec.wrappers
        ],
        setup=spec.setup and _with_full_path(sweep, spec.setup),
        preset=None,
        engine=engine,
        params={name: Axis("value", [getattr(params, name)]) for name in params.declared},
        env_config=params.env_config,
        rllib=params.rllib,
        exclude=[],
        search=Search(objective=spec.search.objective),
    ).written()
    text, yaml = io.BytesIO(), YAML()
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(written, text)
    return text.getvalue()


def _study(sweep: Sweep, folder: Folder) -> bytes:
    """The whole sweep as an Optuna study in SQLite."""
    from packtune.search_spaces.studies import ConfigResult, write_study

    runs = sweep.runs.sort_values("started").drop_duplicates("config_id")
    rows = sweep.configs.set_index("config_id")
    results = []
    for config_id, run_id in zip(runs["config_id"], runs["run_id"], strict=True):
        status, value, rung = rows.loc[config_id, ["status", "objective", "pruned_at"]]
        if status not in ("running", "skipped"):
            outcome = None if math.isnan(value) else value, None if math.isnan(rung) else int(rung)
            params = _params_of(sweep, folder, run_id).as_dict()
            results.append(ConfigResult(config_id, params, {}, *outcome))
    with tempfile.TemporaryDirectory() as scratch:
        write_study(sweep._spec, results, f"{scratch}/{STUDY}")
        return Path(scratch, STUDY).read_bytes()
