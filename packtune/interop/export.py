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

from packtune.analysis.checks.judging import judge
from packtune.analysis.objectives.registry import objective_of
from packtune.analysis.results.config_specs import ConfigSpecs
from packtune.analysis.results.loading import Results, load_results
from packtune.envs.inspection.catalog import env_of, examine
from packtune.envs.kinds.registry import kind_of
from packtune.errors import BadInput, describe_error, not_one_of, suggestion
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.registry import params_class
from packtune.interop.exported_secrets import with_variables
from packtune.interop.policies import film, loaded_policy
from packtune.interop.rllib_script import rllib_has, script_gaps, script_text
from packtune.search_spaces.configs import RunEnv, run_key
from packtune.search_spaces.schema.commands import file_beside, literally
from packtune.search_spaces.schema.spec import Spec
from packtune.search_spaces.schema.wrappers import wrapper_of
from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import START, policy_name, work_folder
from packtune.store.files.storage import Location, Storage
from packtune.store.folder import REPAIR, Folder
from packtune.store.runs.policies import EXPORTED_POLICY, StoredPolicy, read_policy
from packtune.store.runs.work_folders import FILES
from packtune.store.stored_secrets import with_secrets
from packtune.sweeps.resume.consent import code_in_spec, is_own, not_yours, runs_code
from packtune.user_code import code_file, trying_user_code

SPEC, SCRIPT, VIDEO, STUDY = "spec.yaml", "rllib_config.py", "policy.gif", "study.db"
SCHEDULE, ONNX = "schedule.yaml", "policy.onnx"
# The checks whose failure puts the choice of the winner in doubt.
_DOUBTS = ("runs", "code")


def export_config(
    location: Location,
    output: Location,
    config_id: str | None,
    env: str | None = None,
    onnx: bool = True,
    trust: bool = False,
) -> list[str]:
    """Write the files of a config, by default the best. Returns remarks on what is left out."""
    results, target = load_results(location), Storage(output)
    configs = results.configs
    scored = list(configs["config_id"][configs[["score", "objective"]].notna().any(axis=1)])
    if not scored:
        raise BadInput(f"no config in {results.location} has a score yet")
    if config_id is not None and config_id not in scored:
        raise BadInput(f"no config '{config_id}' has a score; {suggestion(config_id, scored)}")
    if config_id is None and results.why_no_winner:
        raise BadInput(
            f"{results.location} has no winner: {results.why_no_winner}",
            f"To export a config all the same, name it, as in --config {scored[0]}",
        )
    best = _best_run(results, config_id or scored[0], env)
    written, variables = with_variables(ConfigSpecs(results).of(best["config_id"]))
    if not results.spec.trainer_kind.has_policy:
        files, remarks = _files_of_own_trainer(results, best, written)
    else:
        files, remarks = _files_of_algorithm(results, best, written, env, onnx, trust)
    remarks += [
        f"{SPEC} has no secret; to run it, set the variable {name} to what {each} stands for"
        for name, each in variables.items()
    ]
    remarks += [str(each) for each in judge(results) if each.check in _DOUBTS and not each.passed]
    if results.spec.searched:
        files[STUDY] = _study(results)
    if taken := sorted(files.keys() & target.sizes().keys()):
        raise BadInput(f"{target.location} already holds {', '.join(taken)}; choose another folder")
    for name, content in files.items():
        target.write(name, content)
    return remarks


def _files_of_own_trainer(
    results: Results, best: pd.Series, written: dict[str, Any]
) -> tuple[dict[str, bytes], list[str]]:
    """The spec names the trainer's files by their full paths."""
    spec, folder = results.spec, Path(results.manifest.spec_folder)
    named = {key: getattr(spec, key) for key in ("trainer", "rllib_config", "setup")}
    written |= {key: _with_full_path(results, each) for key, each in named.items() if each}
    if spec.script:
        command, home = [], literally(str(folder))
        for argument in written["script"]["command"]:
            name = None if spec.script.cwd else file_beside(argument, folder)
            full = f"{argument.removesuffix(name)}{home}/{name}" if name else argument
            command.append(full.replace("{spec_folder}", home))
        written["script"] = written["script"] | {"command": command}
        if spec.script.cwd:
            written["script"]["cwd"] = str(folder / Path(spec.script.cwd).expanduser())
    own = f"{results.location}/{work_folder(run_key(best['run_id'], 0))}/{FILES}"
    remarks = [f"the policy is your trainer's own; its best run worked in {own}"]
    if spec.script and not spec.script.cwd and "-m" in spec.script.command:
        remarks.append(f"if the command's module lies in {folder}, run {SPEC} from a copy there")
    return {SPEC: _yaml(written)}, remarks


def _files_of_algorithm(
    results: Results,
    best: pd.Series,
    written: dict[str, Any],
    env: str | None,
    onnx: bool,
    trust: bool,
) -> tuple[dict[str, bytes], list[str]]:
    folder = Folder(results.location)
    folder.require_manifest()  # So that the records of an earlier format are masked.
    files, params = {SPEC: _yaml(_with_full_paths(results, written))}, _params_of(folder, best)
    wrappers = ConfigSpecs(results).of(best["config_id"])["wrappers"]
    spec = results.spec.part(params.algorithm, best["env"], list(map(wrapper_of, wrappers)))
    if rllib_has(spec.algorithm):
        remarks, steps = script_gaps(spec, params), written["stop"]["steps"] or int(best["steps"])
        files[SCRIPT] = script_text(
            best["config_id"], spec, params, written["env_config"], steps
        ).encode()
    else:
        remarks = [f"RLlib has no {spec.algorithm}, so there is no RLlib script"]
    if results.spec.envs[1:] and not env:
        remarks.append(f"the policy and the script are those of {best['env']}; --env picks another")
    if best["schedule"]:
        files[SCHEDULE] = _yaml(list(best["schedule"]))
        remarks.append(f"{SPEC} has the values with which it ended, and {SCHEDULE} all of them")
    if policy := _policy_of(folder, best):
        if policy.own_model:
            policy.params["model"] = _with_full_path(results, params.model)
        files[EXPORTED_POLICY] = policy.masked().encoded()
        try:
            run_env = _env_if_agreed(folder, spec, params, trust)
        except BadInput as error:
            remarks.append(f"there is no {ONNX} or video: {error}")
        else:
            files |= _played_files(run_env, spec.recovery.stall_seconds, policy, onnx, remarks)
    else:
        remarks.append(
            "there is no policy: the run has not finished, recovery.checkpoint_disk had no room "
            f"for it, or its file was deleted. `packtune run {SPEC}` trains it again"
        )
    return files, remarks


def _best_run(results: Results, config_id: str, env: str | None) -> pd.Series:
    """The config's best seed on this env or the first, of those that have kept a policy."""
    envs, runs = results.spec.envs, results.runs_best_first(config_id)
    if env is not None and env not in envs:
        raise BadInput(f"--env: {not_one_of(env, envs)}")
    runs, storage = runs[runs["env"] == (env or envs[0])], Storage(results.location)
    sound = (run for _, run in runs.iterrows() if run["status"] in ("finished", "paused"))
    kept = (run for run in sound if storage.exists(policy_name(run_key(run["run_id"], 0))))
    return next(kept, runs.iloc[0])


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
    return params_class(run["algorithm"])(record.params)


def _with_full_path(results: Results, reference: str) -> str:
    """A reference to a user's file by its full path, so that it works from the export's folder."""
    path = code_file(reference, Path(results.manifest.spec_folder))
    return f"{path}:{reference.rpartition(':')[2]}" if path else reference


def _env_if_agreed(folder: Folder, part: Spec, params: AlgorithmParams, trust: bool) -> RunEnv:
    """The env of a run. Raises BadInput where building it, or the model, runs code unasked.

    A record and a policy are not signed, so they may name only what the signed spec does.
    """
    manifest, wrappers = folder.require_manifest(), [each.written() for each in part.wrappers]
    is_signed, originals = is_own(folder, manifest), folder.originals(manifest)
    stored = {"env": part.env, "wrappers": wrappers, "env_config": params.env_config}
    typed = with_secrets(stored, originals) | {"model": params.model}
    agreed = code_in_spec(with_secrets(manifest.spec, originals)) if is_signed else []
    if not trust and (unasked := [name for name in code_in_spec(typed) if name not in agreed]):
        what = runs_code(folder, unasked)
        raise BadInput(f"the run {what}; pass --trust" if is_signed else not_yours(folder, what))
    home = Path(manifest.spec_folder) if trust or is_signed else Path.cwd()
    wrapped = list(map(wrapper_of, typed["wrappers"]))
    return env_of(dataclasses.replace(part, folder=home, wrappers=wrapped), typed["env_config"])


def _played_files(
    env: RunEnv, stall_seconds: float, policy: StoredPolicy, onnx: bool, remarks: list[str]
) -> dict[str, bytes]:
    """The policy's ONNX form, and a video if it sees images. Adds to `remarks`."""
    files: dict[str, bytes] = {}

    def traced() -> dict[str, bytes]:
        from packtune.interop.onnx_export import as_onnx

        in_fp32 = policy.params | {"inference_precision": "fp32"}
        spaces = kind_of(env).spaces()
        loaded = loaded_policy(dataclasses.replace(policy, params=in_fp32), *spaces)
        return {ONNX: as_onnx(loaded, *spaces)}

    def filmed() -> dict[str, bytes]:
        facts = examine(env, stall_seconds)
        kind = kind_of(dataclasses.replace(env, facts=facts))
        return {VIDEO: film(policy, kind)} if facts.image else {}

    wanted = {ONNX: traced} if onnx else {}
    sees_images = policy.params.get("model", "mlp") != "mlp"
    for name, make in (wanted | ({"video": filmed} if sees_images else {})).items():
        try:
            with trying_user_code():
                files |= make()
        except Exception as error:
            remarks.append(f"there is no {name}: {describe_error(error.__cause__ or error)}")
    return files


def _with_full_paths(results: Results, written: dict[str, Any]) -> dict[str, Any]:
    spec, full = results.spec, functools.partial(_with_full_path, results)
    wrappers = map(wrapper_of, written["wrappers"])
    model = {"model": full(written["params"]["model"])} if "model" in written["params"] else {}
    return written | {
        "env": list(map(full, spec.envs)) if spec.envs[1:] else full(spec.envs[0]),
        "score_ranges": {full(env): ends for env, ends in spec.score_ranges.items()},
        "wrappers": [dataclasses.replace(each, use=full(each.use)).written() for each in wrappers],
        "setup": spec.setup and full(spec.setup),
        "start_from": spec.start_from and f"{results.location}/{START}",
        "params": written["params"] | model,
    }


def _yaml(written: Any) -> bytes:
    text, yaml = io.BytesIO(), YAML()
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(written, text)
    return text.getvalue()


def _study(results: Results) -> bytes:
    """The whole sweep as an Optuna study in SQLite, with every config at the spec's budget."""
    from packtune.sweeps.searches.studies import ConfigResult, write_study

    rows, trials = results.configs_at_budget.set_index("config_id"), []
    for config_id in results.runs.sort_values("started")["config_id"].drop_duplicates():
        config = rows.loc[config_id]
        if config["status"] not in ("running", "paused", "skipped"):
            value, rung = config["objective"], config["pruned_at"]
            outcome = None if math.isnan(value) else value, None if math.isnan(rung) else int(rung)
            values = {
                "algorithm": config["algorithm"],
                **params_class(config["algorithm"]).defaults(),
            }
            values |= next(iter(results.frames.settings[config_id].values()))
            trials.append(ConfigResult(config_id, values, {}, *outcome))
    # Over several envs the objective is normalised, and its better end is always 1.
    sign = 1 if results.spec.envs[1:] else objective_of(results.spec).sign
    with tempfile.TemporaryDirectory() as scratch:
        write_study(results.spec, trials, sign, f"{scratch}/{STUDY}")
        return Path(scratch, STUDY).read_bytes()
