"""Refuses a spec whose configs would be compared unfairly: on other rewards, or other budgets."""

import math
from collections.abc import Callable, Iterator, Sequence

from packtune.analysis.objectives.registry import incomparable_returns, is_log_scaled, objective_of
from packtune.analysis.ranking.no_winner import UNEQUAL_STEPS
from packtune.envs.inspection.reward_checks import rewards_differ
from packtune.hyperparameters.groups.off_policy import ReplayParams
from packtune.search_spaces.configs import Config
from packtune.search_spaces.reading.document import Remark
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE
from packtune.search_spaces.schema.spec import Spec
from packtune.user_code import trying_user_code

_FORMS = 6


def unequal_terms(spec: Spec, configs: Sequence[Config]) -> Iterator[Remark]:
    """Yield an error for each unfair comparison. A folder with the first defaults is exempt."""
    if not spec.has_first_defaults:
        possible = [config for config in configs if not config.refusals]
        yield from _reward_faults(spec, possible)
        yield from _budget_faults(spec, possible)


def _reward_faults(spec: Spec, configs: Sequence[Config]) -> Iterator[Remark]:
    is_named, reward = spec.search.objective, spec.stop.reward
    if incomparable := incomparable_returns(spec):
        if _have_different_rewards(spec, configs):
            yield ("search", "objective"), incomparable.replace("may not be", "are not")
        elif not is_named:
            alike = f"say so with search: {{objective: {spec.objective}}}"
            yield ("search", "objective"), f"{incomparable} If all have the same reward, {alike}"
    if spec.checks.objective is not None and is_log_scaled(spec, objective_of(spec)):
        yield ("checks", "objective"), "with a list of envs it is normalised, so give score_ranges"
    if reward is None:
        return
    as_check = f"move the reward from stop to checks: {{reward: {reward:g}}}"
    if spec.objective in ("score", EVALUATION_SCORE):
        named = next(iter(spec.search.objectives), spec.objective)
        message = (
            f"runs that stop at a reward all end near it, so {named} would rank their "
            f"overshoot. Leave out the objective to rank by the steps to it, or {as_check}"
        )
        yield ("search", "objective"), message
    adds_noise = any(isinstance(config.params, ReplayParams) for config in configs)
    if not is_named and adds_noise and (names := " and ".join(spec.varied_exploration)):
        message = (
            f"training returns include exploration, which differs with {names}. To compare greedy "
            f"policies, {as_check}. To race with that noise, set "
            "search: {objective: steps_to_target}"
        )
        yield ("stop", "reward"), message


def _have_different_rewards(spec: Spec, configs: Sequence[Config]) -> bool:
    """Whether a few of the searched variants of the env give different rewards when played."""
    if not spec.trainer_kind.builds_envs:
        return False
    is_of_training = {"score", "auc", "steps_to_target"} & set(spec.objectives)
    common = spec.evaluation.env_config if spec.evaluation and not is_of_training else {}
    envs = (config.env.with_settings(common) for config in configs)
    forms = list({repr((env.settings, env.wrappers)): env for env in envs}.values())
    with trying_user_code():
        return bool(forms[1:]) and rewards_differ(forms[:_FORMS], spec.recovery.stall_seconds)


def _budget_faults(spec: Spec, configs: Sequence[Config]) -> Iterator[Remark]:
    steps, iterations = spec.stop.steps, spec.stop.iterations
    if not spec.trainer_kind.knows_workload:
        if iterations and not steps and (names := " and ".join(spec.varied_batch_sizes)):
            message = f"the size of an iteration differs with {names}; give stop.steps in its place"
            yield ("stop", "iterations"), message
    elif iterations and (
        ends := _unequal(configs, lambda n: min(steps or math.inf, iterations * n))
    ):
        message = (
            f"it gives the configs {ends[0]:,} to {ends[1]:,} steps, since their iterations differ "
            f"in size; in its place write stop: {{steps: {ends[1]}}}"
        )
        yield ("stop", "iterations"), message
    elif steps and (spec.needs_evaluation or spec.ranks_by_tournament):
        yield from _overshoot_faults(steps, configs)


def _overshoot_faults(steps: int, configs: Sequence[Config]) -> Iterator[Remark]:
    """Refuse a budget that the configs overshoot by very different amounts before evaluation.

    A training curve can be read at any step, but a policy is evaluated only where it has ended.
    """
    if ends := _unequal(configs, lambda batch: math.ceil(steps / batch) * batch):
        largest = max(each.params.batch_rows for config in configs for each in config.on_each_env)
        message = (
            f"a run ends with a whole iteration, so policies would be evaluated after {ends[0]:,} "
            f"to {ends[1]:,} steps; raise it to {5 * largest:,} or more"
        )
        yield ("stop", "steps"), message


def _unequal(configs: Sequence[Config], steps: Callable[[int], float]) -> tuple[int, int] | None:
    """The fewest and the most steps that configs get on one env, if those are far apart.

    `steps` gives them for the size of a config's iteration.
    """
    for on_one_env in zip(*(config.on_each_env for config in configs), strict=True):
        found = [steps(each.params.batch_rows) for each in on_one_env]
        if max(found) > UNEQUAL_STEPS * min(found):
            return int(min(found)), int(max(found))
    return None
