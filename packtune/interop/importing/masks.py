"""Settles `action_mask` in an imported spec, which would be refused if RLlib met a mask."""

import gymnasium as gym

from packtune.engines.routing import Router
from packtune.envs.builtin.arcade import is_arcade
from packtune.hyperparameters.groups.masks import ACTION_MASK, MaskParams
from packtune.interop.importing.draft import Draft
from packtune.search_spaces.schema.spec import Spec


def settle_masks(draft: Draft, spec: Spec) -> None:
    """`spec` is the draft as it reads. The file's own tool ignores a mask too."""
    kind = spec.params_class
    if not issubclass(kind, MaskParams) or ACTION_MASK in spec.params:
        return
    router = Router(spec.engine)
    options = [{}, *({name: each} for name, axis in spec.params.items() for each in axis.values)]
    is_fused = all(router.choose(kind(each), None).name == "fused" for each in options)
    if not (is_fused and kind.keeps_to_masks) and any(map(_may_have_mask, spec.envs)):
        draft.params[ACTION_MASK] = False


def _may_have_mask(env: str) -> bool:
    """Told from its name, since an import loads no env. Of Gymnasium's own, only Taxi has one."""
    entry = str(gym.registry[env].entry_point) if env in gym.registry else ""
    is_known = is_arcade(env) or entry.startswith(("gymnasium.", "packtune."))
    return not is_known or "Taxi" in entry
