"""Tries a user's torch modules, losses and opponent on their envs, before anything starts."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from packtune.engines.base import Engine
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.hyperparameters.parameter import Refusal
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.own_algorithms import OwnAlgorithm
from packtune.search_spaces.schema.spec import Spec
from packtune.user_code import trying_user_code

# A search may sample hundreds of shapes. A fault in one that is not tried fails its runs.
_MOST_SHAPES = 32


def own_code_faults(configs: Sequence[Config]) -> list[Refusal]:
    """The errors in the user's code for these configs, whose envs must have been examined."""
    by_shape = defaultdict(list)
    for each in (each for config in configs if not config.refusals for each in config.on_each_env):
        if each.params.own_modules or isinstance(each.params, OwnAlgorithm):
            by_shape[each.shape, each.env.reference, repr(each.env.wrappers)].append(each)
    faults: dict[Refusal, Refusal] = {}
    with trying_user_code():
        for alike in itertools.islice(by_shape.values(), _MOST_SHAPES):
            where = f"on {alike[0].env.reference}, " if alike[0].is_on_several else ""
            for fault in _faults(alike):
                faults.setdefault(fault, replace(fault, reason=where + fault.reason))
    return list(faults.values())


def opponent_refusals(spec: Spec, configs: Sequence[Config]) -> list[Refusal]:
    """The errors in the opponent of `self_play`, which is tried on each form of the env."""
    if not spec.self_play or not spec.self_play.as_params.references:
        return []
    possible = (each for config in configs if not config.refusals for each in config.on_each_env)
    by_env = {repr((c.env.reference, c.env.wrappers, c.env.facts)): c for c in possible}
    faults = []
    with trying_user_code():
        for config in itertools.islice(by_env.values(), _MOST_SHAPES):
            assert isinstance(config.engine, Engine)
            where = f"on {config.env.reference}, " if config.is_on_several else ""
            run, stall_seconds = Run(config, config.env, seed=0), spec.recovery.stall_seconds
            faults += [where + each for each in config.engine.opponent_faults(run, stall_seconds)]
    return [Refusal(("self_play.opponent",), each) for each in dict.fromkeys(faults)]


def _faults(alike: Sequence[Config]) -> Iterator[Refusal]:
    """Try configs of one shape. A coefficient of 0 may hide a loss's fault, so it takes three."""
    params, env, engine = alike[0].params, alike[0].env, alike[0].engine
    assert isinstance(engine, Engine)
    if params.own_modules:
        from packtune.engines.encoders import UserCode
        from packtune.engines.module_checks import model_faults

        assert isinstance(params, StackableParams)
        code, precisions = UserCode(env.folder, env.objects), engine.weight_precisions(params)
        for own, facts in params.policies(env.facts):
            # Under a central value, `model` sees no state, and `critic` does.
            alone = facts.without_state
            for seen, skipped in [(alone, "critic"), (facts, "model")] if alone else [(facts, "")]:
                faults = model_faults(own, seen, code, precisions)
                yield from (Refusal((key,), text) for key, text in faults if key != skipped)
    places = sorted({0, len(alike) // 2, len(alike) - 1})
    yield from engine.own_code_faults([alike[place] for place in places])
