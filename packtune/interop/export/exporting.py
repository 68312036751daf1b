"""`packtune export`: writes one config as files that can be used without the sweep folder."""

import math
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from packtune.analysis.checks.judging import judge
from packtune.analysis.objectives.registry import fitness_sign
from packtune.analysis.results.config_specs import ConfigSpecs
from packtune.analysis.results.loading import Results, load_results
from packtune.errors import BadInput, not_one_of, suggestion
from packtune.hyperparameters.base import AlgorithmParams
from packtune.interop.export.policy_files import exported_policy, policy_files
from packtune.interop.export.rllib_script import rllib_script
from packtune.interop.export.spec_file import (
    SPEC,
    as_yaml,
    trainer_with_full_paths,
    with_full_paths,
    with_variables,
)
from packtune.search_spaces.configs import run_key
from packtune.search_spaces.schema.spec import Spec
from packtune.search_spaces.schema.wrappers import wrapper_of
from packtune.store.files.layout import policy_name, work_folder
from packtune.store.files.storage import Location, Storage
from packtune.store.folder import Folder
from packtune.store.runs.policies import EXPORTED_POLICY
from packtune.store.runs.work_folders import FILES

STUDY, SCHEDULE = "study.db", "schedule.yaml"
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
    best = _best_run(results, _chosen_config(results, config_id), env)
    config = ConfigSpecs(results).of(best["config_id"])
    written, variables = with_variables(config)
    if results.spec.trainer_kind.has_policy:
        folder = Folder(results.location)
        part, params = _as_trained(results.spec, folder, best, config["wrappers"])
        steps = written["stop"]["steps"] or int(best["steps"])
        files, remarks = rllib_script(best["config_id"], part, params, written["env_config"], steps)
        files[SPEC] = as_yaml(with_full_paths(results, written))
        if results.spec.envs[1:] and not env:
            remarks += [f"the policy and the script are those of {part.env}; --env picks another"]
        if best["schedule"]:
            files[SCHEDULE] = as_yaml(list(best["schedule"]))
            remarks.append(f"{SPEC} has the values with which it ended, and {SCHEDULE} all of them")
        files |= policy_files(folder, best, part, params, remarks, onnx=onnx, trust=trust)
    else:
        files = {SPEC: as_yaml(trainer_with_full_paths(results, written))}
        remarks = _trainer_remarks(results, best)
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


def export_winner(results: Results, output: Location) -> None:
    """Write just the winner's spec and policy, in place of any earlier winner's. It is quick."""
    target, folder, files = Storage(output), Folder(results.location), {}
    if not results.why_no_winner:
        best = _best_run(results, _chosen_config(results, None), None)
        config = ConfigSpecs(results).of(best["config_id"])
        files[SPEC] = as_yaml(with_full_paths(results, with_variables(config)[0]))
        _, params = _as_trained(results.spec, folder, best, config["wrappers"])
        if policy := exported_policy(folder, best, params):
            files[EXPORTED_POLICY] = policy.masked().encoded()
    for name in (SPEC, EXPORTED_POLICY):
        target.write(name, files[name]) if name in files else target.delete(name)


def _chosen_config(results: Results, config_id: str | None) -> str:
    """The config that was named, or else the winner. Raises BadInput if it has no result."""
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
    return config_id or str(scored[0])


def _best_run(results: Results, config_id: str, env: str | None) -> pd.Series:
    """The config's best run on `env` or the first env, preferring one whose policy was kept."""
    envs, runs = results.spec.envs, results.runs_best_first(config_id)
    if env is not None and env not in envs:
        raise BadInput(f"--env: {not_one_of(env, envs)}")
    runs, storage = runs[runs["env"] == (env or envs[0])], Storage(results.location)
    sound = (run for _, run in runs.iterrows() if run["status"] in ("finished", "paused"))
    kept = (run for run in sound if storage.exists(policy_name(run_key(run["run_id"], 0))))
    return next(kept, runs.iloc[0])


def _as_trained(
    spec: Spec, folder: Folder, run: pd.Series, wrappers: list[Any]
) -> tuple[Spec, AlgorithmParams]:
    """The spec cut down to one run's algorithm, env and wrappers, and that run's parameters."""
    folder.require_manifest()  # So that the records of an earlier format are masked.
    record = folder.record(run_key(run["run_id"], 0))
    assert record is not None
    params = spec.class_of(run["algorithm"])(record.params)
    return spec.part(params.algorithm, run["env"], list(map(wrapper_of, wrappers))), params


def _trainer_remarks(results: Results, run: pd.Series) -> list[str]:
    """Tell the user of a script or a trainer function where its files are."""
    script, folder = results.spec.script, Path(results.manifest.spec_folder)
    own = f"{results.location}/{work_folder(run_key(run['run_id'], 0))}/{FILES}"
    remarks = [f"the policy is your trainer's own; its best run worked in {own}"]
    if script and not script.cwd and "-m" in script.command:
        remarks.append(f"if the command's module lies in {folder}, run {SPEC} from a copy there")
    return remarks


def _study(results: Results) -> bytes:
    """The whole sweep as an Optuna study in SQLite, with every config at the spec's budget."""
    from packtune.sweeps.searches.studies import ConfigResult, write_study

    rows, trials = results.configs_at_budget.set_index("config_id"), []
    for config_id in results.runs.sort_values("started")["config_id"].drop_duplicates():
        config = rows.loc[config_id]
        if config["status"] not in ("running", "paused", "skipped"):
            value, rung = config["objective"], config["pruned_at"]
            outcome = None if math.isnan(value) else value, None if math.isnan(rung) else int(rung)
            algorithm = config["algorithm"]
            values = {"algorithm": algorithm, **results.spec.class_of(algorithm).defaults()}
            values |= next(iter(results.frames.settings[config_id].values()))
            facts = {"rank": rows.index.get_loc(config_id) + 1, "seeds": int(config["seeds"])}
            trials.append(ConfigResult(config_id, values, {}, *outcome, facts))
    with tempfile.TemporaryDirectory() as scratch:
        write_study(results.spec, trials, fitness_sign(results.spec), f"{scratch}/{STUDY}")
        return Path(scratch, STUDY).read_bytes()
