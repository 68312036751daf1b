"""Chooses each config's engine under `engine: auto`, by a rule that has a version.

A config's id hashes the engine that was chosen, while the folder stores `auto`. If the choice
changed, a stored sweep would no longer find its own runs. So a folder keeps the version under which
it began, and a released rule never changes, whatever the engines learn to support later. To route
differently, add a rule.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from packtune.engines.base import Engine, Unsupported
from packtune.engines.registry import ENGINES
from packtune.errors import BadInput
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import SMALL_KERNEL, EnvFacts
from packtune.hyperparameters.parameter import Refusal


class RoutingRule(NamedTuple):
    """One version of the rule behind `engine: auto`.

    `choose` returns the name of a config's engine. `deciding_facts` picks the env facts on which
    that choice and the default model rest. It gets those of the config's own env, and those of the
    env with each searched setting at its first value.
    """

    choose: Callable[[AlgorithmParams, EnvFacts | None], str]
    deciding_facts: Callable[[EnvFacts, EnvFacts], EnvFacts] = lambda own, first: own
    mlp_beside: tuple[str, ...] = ()
    """Settings beside which an image within a Dict or Tuple gets an MLP by default, and no CNN."""
    has_small_cnn: bool = False
    """Whether small images get `small_cnn` by default, unless the spec has a setting of MLPs."""


def _sets_what_only_rllib_has(params: AlgorithmParams) -> bool:
    is_distributed = params.remote_runners or params.num_learners
    return bool(is_distributed or params.rllib or params.rollout_fragment_length)


def _rule_1(params: AlgorithmParams, env: EnvFacts | None) -> str:
    if params.algorithm == "PPO":
        has_other_actions = env and env.actions not in ("discrete", "continuous")
        return "rllib" if _sets_what_only_rllib_has(params) or has_other_actions else "fused"
    if params.algorithm in ("APPO", "IMPALA", "DQN", "SAC"):
        return "rllib"
    able = (name for name, engine in ENGINES.items() if engine.trains(params.algorithm))
    return next(able, "fused")


def _rule_2(params: AlgorithmParams, env: EnvFacts | None) -> str:
    """As rule 1, except that the actions of a Gymnasium env no longer matter."""
    return _rule_1(params, env if env and env.is_torch else None)


def _rule_3(params: AlgorithmParams, env: EnvFacts | None) -> str:
    """As rule 2, except that DQN and SAC are fused unless they need RLlib."""
    if env and env.simulation and ENGINES["fused"].trains(params.algorithm):
        return "fused"  # No released rule has met a simulator, and RLlib cannot step one.
    if params.algorithm not in ("DQN", "SAC"):
        return _rule_2(params, env)
    has_other_actions = params.algorithm == "SAC" and env and not env.has_bounded_box
    return "rllib" if _sets_what_only_rllib_has(params) or has_other_actions else "fused"


_MLP_BESIDE = ("normalize_observations", "rllib.model_config")
# Given at any value, so that all configs of a sweep over one of them have the same model.
_OF_MLPS = (*_MLP_BESIDE, "fcnet_hiddens", "fcnet_activation", "weight_init", "use_lstm")
ROUTING_RULES = {
    1: RoutingRule(_rule_1, lambda own, first: replace(first, image_parts=())),
    2: RoutingRule(_rule_2, mlp_beside=_MLP_BESIDE),
    3: RoutingRule(_rule_3, mlp_beside=_MLP_BESIDE),
    4: RoutingRule(_rule_3),
    5: RoutingRule(_rule_3, has_small_cnn=True),
}


class Router:
    """Chooses the engine of each config of a sweep, and refuses what that engine cannot do.

    `wanted` is the spec's `engine`. `version` is the folder's rule; None takes the latest.
    """

    def __init__(self, wanted: str, version: int | None = None) -> None:
        self._wanted, self.version = wanted, version or max(ROUTING_RULES)
        if self.version not in ROUTING_RULES:
            raise BadInput(
                f"the sweep chooses its engines by rule {self.version}, which this packtune does "
                "not have: upgrade packtune"
            )
        self._rule = ROUTING_RULES[self.version]

    def deciding_facts(self, own: EnvFacts, first: EnvFacts) -> EnvFacts:
        return self._rule.deciding_facts(own, first)

    def facts_for_model(self, env: EnvFacts, given: Mapping[str, Any]) -> EnvFacts:
        if env.agents:
            agents = (each._replace(facts=self._of_agent(each.facts, given)) for each in env.agents)
            return replace(env, agents=tuple(agents))
        if env.has_grids and (not self._rule.has_small_cnn or given.keys() & _OF_MLPS):
            return env.seeing((env.observation_size,))
        return replace(env, image_parts=()) if any(map(given.get, self._rule.mlp_beside)) else env

    def _of_agent(self, own: EnvFacts, given: Mapping[str, Any]) -> EnvFacts:
        """A kernel would span a board such as tic-tac-toe's, and leave one value a channel."""
        is_tiny = any(each.image and max(each.image[1:]) <= SMALL_KERNEL for each in own.images)
        return own.seeing((own.observation_size,)) if is_tiny else self.facts_for_model(own, given)

    def choose(self, params: AlgorithmParams, env: EnvFacts | None) -> Engine:
        return ENGINES[self._rule.choose(params, env) if self._wanted == "auto" else self._wanted]

    def unsupported(
        self, engine: str, params: AlgorithmParams, env: EnvFacts | None
    ) -> list[Refusal]:
        gaps = _gaps(ENGINES[engine], params, env)
        return [Refusal((gap.key,), self._reason(gap, engine, params, env)) for gap in gaps]

    def _reason(
        self, gap: Unsupported, chosen: str, params: AlgorithmParams, env: EnvFacts | None
    ) -> str:
        """Word a refusal: which other engine has the feature, and why `auto` did not choose it."""
        for name, engine in ENGINES.items():
            lacking = _gaps(engine, params, env)
            if not {gap.key, "algorithm"} & {each.key for each in lacking}:
                reason = f"{gap.description} needs the {name} engine"
                if lacking and self._wanted == "auto":
                    reason += f", and {lacking[0].description} needs the {chosen} engine"
                return reason
        if gap.key == "algorithm":
            return f"no engine trains {params.algorithm}"
        return f"no engine that trains {params.algorithm} supports {gap.description}"


def _gaps(engine: Engine, params: AlgorithmParams, env: EnvFacts | None) -> list[Unsupported]:
    if not engine.trains(params.algorithm):
        return [Unsupported("algorithm", params.algorithm)]
    return list(engine.unsupported(params, env))
