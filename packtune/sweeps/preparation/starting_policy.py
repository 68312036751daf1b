"""Reads and checks the policy that a spec's `start_from` names, and keeps a copy with its sweep."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace

from packtune.analysis.display import printable
from packtune.engines.agent_policies import agent_policies, has_groups
from packtune.engines.registry import ENGINES
from packtune.envs.kinds.registry import kind_of
from packtune.errors import BadInput, describe_error
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.parameter import MODEL_PREFIX
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.search_spaces.configs import Config, RunEnv, digest
from packtune.search_spaces.parts import StartingPolicy
from packtune.search_spaces.reading.document import Document
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.layout import MANIFEST, START
from packtune.store.files.storage import Storage
from packtune.store.folder import Folder
from packtune.store.runs.policies import EXPORTED_POLICY, StoredPolicy, read_exported_policy
from packtune.user_code import load_attribute, reference_to, trying_user_code


def read_starting_policy(
    spec: Spec, document: Document, folder: Folder | None = None, prefers_copy: bool = False
) -> StoredPolicy | None:
    """Load the policy of `start_from`, if the spec has one. Errors go to `document`.

    The copy in `folder` is used if the export is gone, or with `prefers_copy`.
    """
    if not spec.start_location:
        return None
    try:
        policy = _found(spec.start_location, folder, prefers_copy)
        return _with_the_specs_model(policy, spec)
    except BadInput as error:
        document.add_problem(("start_from",), str(error))
        return None


def _found(location: str, folder: Folder | None, prefers_copy: bool) -> StoredPolicy:
    export = Storage(location)
    if folder and (prefers_copy or not export.exists(EXPORTED_POLICY)):
        with contextlib.suppress(BadInput):
            return read_exported_policy(f"{folder.location}/{START}")
    if export.exists(MANIFEST) and not export.exists(EXPORTED_POLICY):
        raise BadInput("that is a sweep folder; name what `packtune export` writes from it")
    return read_exported_policy(location)


def _with_the_specs_model(policy: StoredPolicy, spec: Spec) -> StoredPolicy:
    """Replace a policy's own model class by the spec's, since only code that it names may run."""
    if not (model := policy.own_model):
        return policy
    if not (named := spec.user_modules("model")):
        raise BadInput(
            f"its model is code, {printable(model)}, which runs only if your spec names it. "
            f"If you trust that code, add under params: model: {json.dumps(model)}"
        )
    return replace(policy, params=policy.params | {"model": named[0]})


def keep_starting_policy(policy: StoredPolicy | None, folder: Folder) -> None:
    """Copy the policy of `start_from` into the sweep folder, where the trials read it."""
    if policy:
        folder.storage.write(f"{START}/{EXPORTED_POLICY}", policy.masked().encoded())


def starting_policy_of(policy: StoredPolicy) -> StartingPolicy:
    """Reduce a loaded policy to what configs need: its hash, and the parameters they inherit."""
    kind, content = ALGORITHMS[policy.algorithm], hashlib.sha256()
    for name in sorted(policy.weights):
        content.update(policy.weights[name].tobytes())
    values = kind(policy.params).as_dict()
    inherited = {name: values[name] for name in kind.policy_parameters if name in kind.declared}
    inherited |= {name: each for name, each in values.items() if name.startswith(MODEL_PREFIX)}
    return StartingPolicy(digest(content.hexdigest()), policy.algorithm, policy.engine, inherited)


def _load(policy: StoredPolicy, params: AlgorithmParams, env: RunEnv) -> None:
    engine, kind = ENGINES[policy.engine], kind_of(env)
    if has_groups(ALGORITHMS[policy.algorithm](policy.params)) != bool(env.facts.agents):
        trained, now = (
            ("a single agent", "several") if env.facts.agents else ("several agents", "one")
        )
        raise BadInput(f"the policy was trained for {trained}, and this env has {now}")
    if "model" in params.own_modules:
        model = load_attribute(params.model, env.folder, env.objects)
        params = params.replace(model=reference_to(model))
    if env.facts.agents:
        agent_policies(engine, params, policy.weights, env.facts, [*kind.agent_spaces().values()])
    else:
        engine.load_policy(params, policy.weights, *kind.spaces())


def fit_faults(policy: StoredPolicy, config: Config) -> Iterator[str]:
    """Yield an error for each env of this config that the policy's weights do not fit."""
    for each in config.on_each_env:
        try:
            with trying_user_code():
                _load(policy, each.params, each.env)
        except BadInput as error:
            yield f"on {each.env.reference}, {error}"
        except Exception as error:
            yield f"on {each.env.reference}, building its net raised {describe_error(error)}"
