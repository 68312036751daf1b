"""The exported policy: its weights, its ONNX graph, and a video of it playing."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from packtune.engines.agent_policies import has_groups
from packtune.envs.inspection.catalog import env_of, examine
from packtune.envs.kinds.registry import kind_of
from packtune.envs.spaces.facts import facts_of
from packtune.envs.stepping.run_envs import EnvsWanted
from packtune.envs.videos import MAX_FRAMES, frame_of, gif
from packtune.errors import BadInput, describe_error
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.parameter import MODEL_PREFIX, with_prefix
from packtune.interop.export.agent_files import onnx_files_of_groups, video_of_agents
from packtune.interop.export.spec_file import SPEC, with_full_path
from packtune.interop.policies import loaded_policy
from packtune.search_spaces.configs import RunEnv, run_key
from packtune.search_spaces.schema.spec import Spec
from packtune.search_spaces.schema.wrappers import wrapper_of
from packtune.store.files.checksums import Damaged
from packtune.store.folder import REPAIR, Folder
from packtune.store.runs.policies import EXPORTED_POLICY, StoredPolicy, read_policy
from packtune.store.stored_secrets import with_secrets
from packtune.sweeps.resume.consent import code_in_spec, is_own, not_yours, runs_code
from packtune.user_code import trying_user_code

VIDEO, ONNX = "policy.gif", "policy.onnx"


def policy_files(
    folder: Folder,
    run: pd.Series,
    part: Spec,
    params: AlgorithmParams,
    remarks: list[str],
    *,
    onnx: bool,
    trust: bool,
) -> dict[str, bytes]:
    """Make the files of one run's policy. For each that cannot be made, `remarks` gets why."""
    if not (policy := exported_policy(folder, run, params)):
        remarks.append(
            "there is no policy: the run has not finished, recovery.checkpoint_disk had no room "
            f"for it, or its file was deleted. `packtune run {SPEC}` trains it again"
        )
        return {}
    files = {EXPORTED_POLICY: policy.masked().encoded()}
    try:
        keywords = with_prefix(policy.params, MODEL_PREFIX)
        env = _env_if_agreed(folder, part, params, keywords, trust)
    except BadInput as error:
        remarks.append(f"there is no {ONNX} or video: {error}")
        return files
    examined = functools.cache(
        lambda: dataclasses.replace(env, facts=examine(env, part.recovery.stall_seconds))
    )
    in_fp32 = dataclasses.replace(policy, params=policy.params | {"inference_precision": "fp32"})
    makers: dict[str, Callable[[], dict[str, bytes]]] = {ONNX: lambda: _onnx_file(in_fp32, env)}
    if has_groups(params):
        makers[ONNX] = lambda: onnx_files_of_groups(in_fp32, examined())
        makers["video"] = lambda: video_of_agents(policy, examined(), VIDEO)
    elif policy.params.get("model", "mlp") != "mlp":
        makers["video"] = lambda: _video_file(policy, examined())
    if not onnx:
        del makers[ONNX]
    for name, make in makers.items():
        try:
            with trying_user_code():
                files |= make()
        except Exception as error:
            remarks.append(f"there is no {name}: {describe_error(error.__cause__ or error)}")
    return files


def exported_policy(folder: Folder, run: pd.Series, params: AlgorithmParams) -> StoredPolicy | None:
    """A run's policy as it is exported, if it has one: any model of the user's by its full path."""
    if (policy := _stored_policy(folder, run)) and policy.own_model:
        policy.params["model"] = with_full_path(folder.require_manifest().spec_folder, params.model)
    return policy


def _stored_policy(folder: Folder, run: pd.Series) -> StoredPolicy | None:
    """Read the policy with which a run ended or paused. None if it has none, or an older one."""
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


def _env_if_agreed(
    folder: Folder, part: Spec, params: AlgorithmParams, keywords: dict[str, Any], trust: bool
) -> RunEnv:
    """The env of a run. Raises BadInput if building it, or the model, would run untrusted code.

    A record and a policy are not signed, so they may name only what the signed spec does.
    `keywords` are those that the policy's model would get.
    """
    manifest, wrappers = folder.require_manifest(), [each.written() for each in part.wrappers]
    is_signed, originals = is_own(folder, manifest), folder.originals(manifest)
    stored = {"env": part.env, "wrappers": wrappers, "env_config": params.env_config}
    typed = with_secrets(stored, originals) | {"model": params.model, "keywords": keywords}
    agreed = code_in_spec(with_secrets(manifest.spec, originals)) if is_signed else []
    if not trust and (unasked := [name for name in code_in_spec(typed) if name not in agreed]):
        what = runs_code(folder, unasked)
        raise BadInput(f"the run {what}; pass --trust" if is_signed else not_yours(folder, what))
    home = Path(manifest.spec_folder) if trust or is_signed else Path.cwd()
    wrapped = list(map(wrapper_of, typed["wrappers"]))
    return env_of(dataclasses.replace(part, folder=home, wrappers=wrapped), typed["env_config"])


def _onnx_file(policy: StoredPolicy, env: RunEnv) -> dict[str, bytes]:
    from packtune.interop.export.onnx_graph import as_onnx

    spaces = kind_of(env).spaces()
    return {ONNX: as_onnx(loaded_policy(policy, *spaces), *spaces)}


def _video_file(policy: StoredPolicy, env: RunEnv) -> dict[str, bytes]:
    """One greedy episode as a GIF of at most MAX_FRAMES frames, if the observations are images."""
    if not env.facts.image:
        return {}
    kind = kind_of(env)
    spaces = kind.spaces()
    loaded, facts = loaded_policy(policy, *spaces), facts_of(*spaces)
    wanted = EnvsWanted(1, facts.observation_size, info=loaded.info_defaults)
    envs, latest = kind.open(wanted, None, range(1)), wanted.blank()
    seen, outcome, info = latest.at(0)
    try:
        envs.reset(0, latest)
        frames = [frame_of(seen, facts)]
        while not (outcome["terminated"] or outcome["truncated"]) and len(frames) < MAX_FRAMES:
            envs.step(loaded.act(seen.copy(), dict(info))[None], latest)
            frames.append(frame_of(seen, facts))
    finally:
        envs.close()
    return {VIDEO: gif(frames)}
