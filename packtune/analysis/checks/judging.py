"""Judges a stored sweep against its spec's checks."""

import numpy as np
import pandas as pd

from packtune.analysis.checks.code_versions import judge_code
from packtune.analysis.checks.completeness import judge_files, judge_runs
from packtune.analysis.checks.reruns import judge_reruns
from packtune.analysis.checks.verdicts import Verdict
from packtune.analysis.display import plural
from packtune.analysis.measures import BROKEN
from packtune.analysis.objectives.registry import fitness_sign, objective_title
from packtune.analysis.ranking.counted_runs import counted_runs
from packtune.analysis.ranking.no_winner import why_no_target_is_met
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import iqm
from packtune.search_spaces.schema.sections import RewardCheck
from packtune.store.runs.scores import has_enough_episodes


def judge(results: Results) -> list[Verdict]:
    """The verdicts that `packtune.check` returns."""
    spec, running, verdicts = results.spec, results.is_running, [judge_runs(results)]
    if spec.checks.reward:
        reward = _judge_reward(results, spec.checks.reward)
        verdicts.append(_undecided(reward) if running else reward)
    if spec.checks.objective is not None:
        reached = _judge_objective(results, spec.checks.objective)
        verdicts.append(_undecided(reached) if running else reached)
    if spec.checks.reruns:
        numbers = range(1, spec.checks.reruns + 1)
        reruns = judge_reruns(results.runs, results.history, numbers)
        verdicts.append(_undecided(reruns) if running and reruns.outcome != "fail" else reruns)
    return verdicts + [each for each in (judge_files(results), judge_code(results)) if each]


def _undecided(verdict: Verdict) -> Verdict:
    return Verdict(verdict.check, "running", f"so far, {verdict.detail}")


def _judge_objective(results: Results, target: float) -> Verdict:
    """The verdict `objective`: whether rank 1 reaches the target, on held-out seeds if any."""
    spec, sign = results.spec, fitness_sign(results.spec)
    goal = f"the target is {'at least' if sign > 0 else 'at most'} {target:g}"
    column = "confirmed_objective" if spec.held_out_seeds else "objective"
    if not len(results.configs) or np.isnan(fitness := results.configs[column][0]):
        lack = "is not confirmed yet" if spec.held_out_seeds else "has no value"
        return Verdict("objective", "fail", f"the best config {lack}; {goal}")
    seeds = " on held-out seeds" if spec.held_out_seeds else ""
    if reason := why_no_target_is_met(spec, results.configs.iloc[0]):
        return Verdict("objective", "fail", f"{reason}; {goal}")
    result = f"has {objective_title(spec)} {sign * fitness:.6g}{seeds}"
    detail = f"the best config, {results.configs['config_id'][0]}, {result}; {goal}"
    return Verdict("objective", "pass" if fitness >= sign * target else "fail", detail)


def _judge_reward(results: Results, reward: RewardCheck) -> Verdict:
    """The verdict `reward`: whether the best config, or each, reaches the target on every env."""
    configs = results.configs[~results.configs["status"].isin(["skipped", "pruned"])]
    if (configs["status"] != "paused").any():
        configs = configs[configs["status"] != "paused"]
    judged = list(configs["config_id"][: 1 if reward.configs == "best" else None])
    runs = counted_runs(results.spec, results.runs)
    runs = runs[(runs["rerun"] == 0) & runs["config_id"].isin(judged)]
    confirmed = runs["config_id"].isin(configs["config_id"][configs["confirmed_seeds"] > 0])
    runs = runs[runs["held_out"] == confirmed]
    scores = _eligible_scores(results, runs, reward.within_steps)
    by_config = scores.groupby([runs["config_id"], runs["env"]]).agg(lambda each: float(iqm(each)))
    within = f" within {reward.within_steps:,} steps" if reward.within_steps else ""
    goal = f"the target is {reward.target:g}{within}"
    if not judged:
        return Verdict("reward", "fail", f"no config was trained; {goal}")
    for _, config in configs[configs["config_id"].isin(judged)].iterrows():
        if reason := why_no_target_is_met(results.spec, config):
            return Verdict("reward", "fail", f"{reason}; {goal}")
    (config_id, env), score = by_config.idxmin(), by_config.min()
    seeds = scores[(runs["config_id"] == config_id) & (runs["env"] == env)]
    which = "the best config" if reward.configs == "best" else f"the worst of {len(judged)} configs"
    held_out = bool(runs["held_out"][seeds.index].all())
    if results.spec.held_out_seeds and reward.configs == "best" and not held_out:
        return Verdict("reward", "fail", f"the best config is not confirmed yet; {goal}")
    if np.isfinite(score):
        kind = "held-out seed" if held_out else "seed"
        result = f"scores {score:.6g} over {plural(len(seeds), kind)}"
    else:
        result = (
            f"has no score in {int(np.isinf(seeds).sum())} of {plural(len(seeds), 'seed')}, "
            "which broke or finished too few episodes"
        )
    where = f" on {env}, its worst env" if results.spec.envs[1:] else ""
    detail = f"{which}, {config_id}, {result}{where}; {goal}"
    return Verdict("reward", "pass" if score >= reward.target else "fail", detail)


def _eligible_scores(results: Results, runs: pd.DataFrame, within: int | None) -> pd.Series:
    """The score that the reward check counts for each run.

    That is its last, or its best within a step budget. Where that rests on too few episodes, or on
    none, it is -inf. A run that broke counts as its config's worst score, if that config may win.
    """
    stop, history = results.spec.stop, results.history
    scores = runs["compared_score"]
    if stop.waits_for_full_window:
        scores = scores.where(runs["episodes"] >= stop.window)
    if within:
        progress = (history[name] for name in ("episodes", "steps", "iteration", "seconds"))
        has_enough = has_enough_episodes(stop.extended_to(within), *progress)
        early = history[(history["steps"] <= within) & has_enough & (history["rerun"] == 0)]
        scores = runs["run_id"].map(early.groupby("run_id")["score"].max()).astype(float)
    lowest = runs["lowest_score"].groupby([runs["config_id"], runs["env"]]).transform("min")
    return scores.mask(runs["status"].isin(BROKEN), lowest).fillna(-np.inf)
