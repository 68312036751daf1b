"""Reads another tool's file, and hands it to that tool's translator."""

from pathlib import Path

import gymnasium as gym

from packtune.engines.routing import Router
from packtune.envs.kinds.emulators import EmulatorKind
from packtune.errors import BadInput
from packtune.hyperparameters.groups.masks import ACTION_MASK, MaskParams
from packtune.interop.importing import rllib_experiments, wandb_sweeps, zoo
from packtune.interop.importing.draft import Draft, Request
from packtune.search_spaces.reading.document import read_document
from packtune.search_spaces.reading.other_tools import RLLIB, WANDB, ZOO, kind_of_file
from packtune.search_spaces.reading.validation import load_spec
from packtune.search_spaces.schema.spec import Spec

TRANSLATORS = {
    WANDB: wandb_sweeps.translate,
    ZOO: zoo.translate,
    RLLIB: rllib_experiments.translate,
}
# All three tools read YAML 1.1 with PyYAML, in which these are flags unless they are quoted.
_FLAG_WORDS = {
    case(word): word in ("yes", "on")
    for word in ("yes", "no", "on", "off")
    for case in (str.lower, str.title, str.upper)
}


def import_file(path: str, env: str | None, algorithm: str | None) -> tuple[str, list[str]]:
    """Translate a file. Returns the spec's text, and a line on each thing that is lost.

    Neither the file's env nor its code is loaded, so `plan` may still find them missing.
    """
    document = read_document(path, _FLAG_WORDS)
    document.raise_problems()
    if (kind := kind_of_file(document.data)) is None:
        raise BadInput(
            f"{path} is not {WANDB} (which has 'parameters' and 'method'), {ZOO} ('policy' or "
            f"'n_timesteps') or {RLLIB} ('run', with 'env' or 'config')"
        )
    try:
        draft = TRANSLATORS[kind](document.data, Request(Path(path).stem, env, algorithm))
        _leave_out_refused_values(draft)
        _settle_masks(draft, load_spec(draft.data()))
    except BadInput as error:
        raise BadInput(*(f"{path}: {problem}" for problem in error.problems)) from None
    return draft.text(kind), draft.gaps


def _leave_out_refused_values(draft: Draft) -> None:
    """Drop each parameter whose value fails validation, and list it, so that the rest imports."""
    try:
        load_spec(draft.data())
    except BadInput as error:
        for problem in error.problems if "algorithm" in draft.spec else ():
            key, _, reason = problem.removeprefix("spec: ").partition(": ")
            if key.startswith("params.") and (name := key.removeprefix("params.")) in draft.params:
                draft.left_out(name, draft.params.pop(name), reason)


def _settle_masks(draft: Draft, spec: Spec) -> None:
    """Add `action_mask: false` where the env may have a mask that the engine cannot apply.

    The spec would otherwise be refused, and the original tool ignored the mask too. `spec` is the
    draft, validated.
    """
    kind = spec.params_class
    if not issubclass(kind, MaskParams) or ACTION_MASK in spec.params:
        return
    router = Router(spec.engine)
    options = [{}, *({name: each} for name, axis in spec.params.items() for each in axis.values)]
    is_fused = all(router.choose(kind(each), None).name == "fused" for each in options)
    if not (is_fused and kind.supports_masks) and any(map(_may_have_mask, spec.envs)):
        draft.params[ACTION_MASK] = False


def _may_have_mask(env: str) -> bool:
    """Guess from an env's name, without loading it. Of Gymnasium's own, only Taxi has a mask."""
    entry = str(gym.registry[env].entry_point) if env in gym.registry else ""
    is_known = EmulatorKind.owns_name(env) or entry.startswith(("gymnasium.", "packtune."))
    return not is_known or "Taxi" in entry
