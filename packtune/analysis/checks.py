"""Judges a stored sweep against its spec's checks."""

import numpy as np
import pandas as pd

from packtune.analysis.display import plural
from packtune.analysis.measures import BROKEN
from packtune.analysis.reruns import judge_reruns
from packtune.analysis.statistics import iqm
from packtune.analysis.sweep import Sweep
from packtune.analysis.verdicts import Verdict
from packtune.search_spaces.spec import RewardCheck


def check(sweep: Sweep) -> list[Verdict]:
    """Run a sweep's checks.

    Returns a verdict on whether its runs completed, then one for each check that the spec sets.
    """
    spec, verdicts = sweep._spec, [_judge_runs(sweep)]
    if spec.checks.reward:
        verdicts.append(_judge_reward(sweep, spec.checks.reward))
    if spec.checks.reruns:
        numbers = range(1, spec.checks.reruns + 1)
        verdicts.append(judge_reruns(spec.algorithm, sweep.runs, sweep.history, numbers))
    return verdicts


def _judge_runs(sweep: Sweep) -> Verdict:
    originals = sweep.runs[sweep.runs["rerun"] == 0]
    counts = dict(originals["status"].value_counts())
    unstarted = sweep._manifest.planned_runs - (~originals["held_out"]).sum()
    if unstarted > 0 and not sweep.complete:
        counts["not started"] = unstarted
    detail = ", ".join(f"{count} {status}" for status, count in counts.items())
    failed = sweep.runs[sweep.runs["status"] == "failed"]
    if len(failed):
        first = failed.iloc[0]
        return Verdict("runs", "fail", f"{detail}; run {first['run_id']}: {first['error']}")
    if not sweep.complete:
        return Verdict("runs", "fail", f"{detail}; the sweep is running or was interrupted")
    return Verdict("runs", "pass", detail)


def _judge_reward(sweep: Sweep, reward: RewardCheck) -> Verdict:
    configs = sweep.configs[~sweep.configs["status"].isin(["skipped", "pruned"])]
    judged = list(configs["config_id"][: 1 if reward.configs == "best" else None])
    runs = sweep.runs[(sweep.runs["rerun"] == 0) & sweep.runs["config_id"].isin(judged)]
    confirmed = runs["config_id"].isin(configs["config_id"][configs["confirmed_seeds"] > 0])
    runs = runs[runs["held_out"] == confirmed]
    scores = _eligible_scores(sweep, runs, reward.within_steps)
    by_config = scores.groupby(runs["config_id"]).agg(lambda seeds: float(iqm(seeds)))
    within = f" within {reward.within_steps:,} steps" if reward.within_steps else ""
    goal = f"the target is {reward.target:g}{within}"
    if not judged:
        return Verdict("reward", "fail", f"no config was trained; {goal}")
    config_id, score = by_config.idxmin(), by_config.min()
    seeds = scores[runs["config_id"] == config_id]
    which = "the best config" if reward.configs == "best" else f"the worst of {len(judged)} configs"
    held_out = bool(runs["held_out"][seeds.index].all())
    if sweep._spec.held_out_seeds and reward.configs == "best" and not held_out:
        return Verdict("reward", "fail", f"the best config is not confirmed yet; {goal}")
    if np.isfinite(score):
        result = (
            f"scores {score:.6g} over {plural(len(seeds), 'held-out seed' if held_out else 'seed')}"
        )
    else:
        result = (
            f"has no score in {int(np.isinf(seeds).sum())} of {plural(len(seeds), 'seed')}, "
            f"which broke or finished fewer than {sweep._spec.stop.window} episodes (stop.window)"
        )
    detail = f"{which}, {config_id}, {result}; {goal}"
    return Verdict("reward", "pass" if score >= reward.target else "fail", detail)


def _eligible_scores(sweep: Sweep, runs: pd.DataFrame, within: int | None) -> pd.Series:
    """The score that the reward check counts for each run.

    That is its last, or its best within a step budget; -inf if it broke or has no full window.
    """
    window, history = sweep._spec.stop.window, sweep.history
    scores = runs["score"].where(runs["episodes"] >= window)
    if within:
        eligible = (history["steps"] <= within) & (history["episodes"] >= window)
        early = history[eligible & (history["rerun"] == 0)]
        scores = runs["run_id"].map(early.groupby("run_id")["score"].max()).astype(float)
    return scores.mask(runs["status"].isin(BROKEN)).fillna(-np.inf)
