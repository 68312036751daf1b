"""`packtune export`: writes one config as files that can be used without the sweep folder."""

import dataclasses
import functools
import io
import math
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
from ruamel.yaml import YAML

from packtune.algorithms.common import AlgorithmParams
from packtune.algorithms.registry import ALGORITHMS
from packtune.analysis.checks import check
from packtune.analysis.config_specs import ConfigSpecs
from packtune.analysis.objectives.registry import objective_of
from packtune.analysis.sweep import Sweep, load
from packtune.envs.building import EnvBuilder, env_of
from packtune.envs.examining import examine, read_spaces
from packtune.errors import BadInput, describe_error, not_one_of, suggestion
from packtune.interop.policies import film
from packtune.interop.rllib_script import rllib_has, script_gaps, script_text
from packtune.search_spaces.configs import run_key
from packtune.search_spaces.spec import Spec
from packtune.search_spaces.wrappers import wrapper_of
from packtune.store.checksums import Damaged
from packtune.store.folder import REPAIR, Folder
from packtune.store.layout import START
from packtune.store.policies import EXPORTED_POLICY, StoredPolicy, read_policy
from packtune.store.storage import Location, Storage
from packtune.user_code import code_file, trying_user_code

SPEC, SCRIPT, VIDEO, STUDY = "spec.yaml", "rllib_config.py", "policy.gif", "study.db"
SCHEDULE = "schedule.yaml"
# The checks whose failure puts the choice of the winner in doubt.
_DOUBTS = ("runs", "code")


def export_config(
    location: Location, output: Location, config_id: str | None, env: str | None = None
) -> list[str]:
    """Write the files of a config, by default the best. Returns remarks on what is left out."""
    sweep, folder, target = load(location), Folder(location), Storage(output)
    configs = sweep.configs
    scored = list(configs["config_id"][configs[["score", "objective"]].notna().any(axis=1)])
    if not scored:
        raise BadInput(f"no config in {sweep.location} has a score yet")
    if config_id is not None and config_id not in scored:
        raise BadInput(f"no config '{config_id}' has a score; {suggestion(config_id, scored)}")
    best = _best_run(sweep, config_id or scored[0], env)
    written, params = ConfigSpecs(sweep).of(best["config_id"]), _params_of(folder, best)
    files = {SPEC: _yaml(_with_full_paths(sweep, written))}
    spec = sweep._spec.part(
        params.algorithm, best["env"], list(map(wrapper_of, written["wrappers"]))
    )
    if rllib_has(spec.algorithm):
        remarks, steps = script_gaps(spec, params), written["stop"]["steps"] or int(best["steps"])
        files[SCRIPT] = script_text(best["config_id"], spec, params, steps).encode()
    else:
        remarks = [f"RLlib has no {spec.algorithm}, so there is no RLlib script"]
    if sweep._spec.envs[1:] and not env:
        remarks.append(f"the policy and the script are those of {best['env']}; --env picks another")
    if best["schedule"]:
        files[SCHEDULE] = _yaml(list(best["schedule"]))
        remarks.append(f"{SPEC} has the values with which it ended, and {SCHEDULE} all of them")
    if policy := _policy_of(folder, best):
        files |= _policy_files(sweep, spec, params, policy, remarks)
    else:
        remarks.append(
            "there is no policy: the run has not finished, checkpoint_disk is too low, or its "
            "file was deleted"
        )
    remarks += [str(each) for each in check(sweep) if each.check in _DOUBTS and not each.passed]
    if sweep._spec.searched:
        files[STUDY] = _study(sweep)
    if taken := sorted(files.keys() & target.sizes().keys()):
        raise BadInput(f"{target.location} already holds {', '.join(taken)}; choose another folder")
    for name, content in files.items():
        target.write(name, content)
    return remarks


def _best_run(sweep: Sweep, config_id: str, env: str | None) -> pd.Series:
    """The config's best seed by the objective, on this env or the first."""
    spec, runs = sweep._spec, sweep._frames.ranked
    if env is not None and env not in spec.envs:
        raise BadInput(f"--env: {not_one_of(env, spec.envs)}")
    is_own = (runs["config_id"] == config_id) & (runs["env"] == (env or spec.envs[0]))
    runs = runs[is_own & (runs["rerun"] == 0)]
    keys = {
        "broken": runs["error"].notna(),
        "budget": -runs["extended_to"].fillna(0),
        "utility": -objective_of(spec).utilities(spec, runs),
        "score": -runs["score"],
    }
    return runs.loc[pd.DataFrame(keys).sort_values(list(keys)).index[0]]


def _policy_of(folder: Folder, run: pd.Series) -> StoredPolicy | None:
    """A run that is being extended still has the policy of its earlier stop, which is not taken."""
    if run["status"] not in ("finished", "paused"):
        return None
    try:
        # A run that broke in its extension counts as finished, with the policy of its first stop.
        fingerprint = run["fingerprint"] if pd.isna(run["error"]) else None
        return read_policy(folder.storage, run_key(run["run_id"], 0), fingerprint)
    except Damaged as damage:
        if run["status"] == "paused":
            return None  # Its trial was killed, and left the policy of an earlier pause.
        raise BadInput(f"{folder.location}: {damage}; {REPAIR}") from None


def _params_of(folder: Folder, run: pd.Series) -> AlgorithmParams:
    record = folder.record(run_key(run["run_id"], 0))
    assert record is not None
    return ALGORITHMS[run["algorithm"]](record.params)


def _with_full_path(sweep: Sweep, reference: str) -> str:
    """A reference to a user's file by its full path, so that it works from the export's folder."""
    path = code_file(reference, Path(sweep._manifest.spec_folder))
    return f"{path}:{reference.rpartition(':')[2]}" if path else reference


def _policy_files(
    sweep: Sweep, part: Spec, params: AlgorithmParams, policy: StoredPolicy, remarks: list[str]
) -> dict[str, bytes]:
    """The policy file, and a video if it sees images. Adds to `remarks` if filming fails."""
    if params.model == "mlp":
        return {EXPORTED_POLICY: policy.encoded()}
    policy.params["model"] = _with_full_path(sweep, params.model)
    files = {EXPORTED_POLICY: policy.encoded()}
    spec = dataclasses.replace(part, folder=Path(sweep._manifest.spec_folder))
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


def _with_full_paths(sweep: Sweep, written: dict[str, Any]) -> dict[str, Any]:
    spec, full = sweep._spec, functools.partial(_with_full_path, sweep)
    wrappers = map(wrapper_of, written["wrappers"])
    model = {"model": full(written["params"]["model"])} if "model" in written["params"] else {}
    return written | {
        "env": list(map(full, spec.envs)) if spec.envs[1:] else full(spec.envs[0]),
        "score_ranges": {full(env): ends for env, ends in spec.score_ranges.items()},
        "wrappers": [dataclasses.replace(each, use=full(each.use)).written() for each in wrappers],
        "setup": spec.setup and full(spec.setup),
        "start_from": spec.start_from and f"{sweep.location}/{START}",
        "params": written["params"] | model,
    }


def _yaml(written: Any) -> bytes:
    text, yaml = io.BytesIO(), YAML()
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(written, text)
    return text.getvalue()


def _study(sweep: Sweep) -> bytes:
    """The whole sweep as an Optuna study in SQLite, with every config at the spec's budget."""
    from packtune.search_spaces.studies import ConfigResult, write_study

    rows, results = sweep._configs_at_budget.set_index("config_id"), []
    for config_id in sweep.runs.sort_values("started")["config_id"].drop_duplicates():
        config = rows.loc[config_id]
        if config["status"] not in ("running", "paused", "skipped"):
            value, rung = config["objective"], config["pruned_at"]
            outcome = None if math.isnan(value) else value, None if math.isnan(rung) else int(rung)
            values = {
                "algorithm": config["algorithm"],
                **ALGORITHMS[config["algorithm"]].defaults(),
            }
            values |= next(iter(sweep._frames.settings[config_id].values()))
            results.append(ConfigResult(config_id, values, {}, *outcome))
    with tempfile.TemporaryDirectory() as scratch:
        write_study(sweep._spec, results, f"{scratch}/{STUDY}")
        return Path(scratch, STUDY).read_bytes()
