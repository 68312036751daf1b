"""How often the report's claims on parameters are right, in sweeps whose truth is known.

    python benchmarks/parameter_claims.py [SWEEPS]

The real `method: auto`, with pruning, and a random search each try seven parameters of PPO on
made-up results. In one world all is noise. In the other `lr` has a sharp peak, `gamma` is best
beyond the top of its range, `clip_param` rises to a plateau, and the other four do nothing.
"""

import sys
import tempfile
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from packtune.analysis.model.beliefs import predictions
from packtune.analysis.results.effects import LITTLE, YES, effects_among
from packtune.search_spaces.expansion import draw
from packtune.store.folder import Folder
from packtune.store.manifest import Manifest
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.auto.method import AutoSearch

SIZES, NOISE, STEPS = (16, 48, 150), 40, np.arange(5) * 25_000
# The usual margin: 5% of a gain of 500.
MARGIN = 25
# What each parameter loses at a position in its range.
LOSSES = {
    "lr": lambda x: 250 * (1 - np.exp(-(((x - 0.4) / 0.2) ** 2))),
    "gamma": lambda x: 200 * (1 - x),
    "clip_param": lambda x: 400 * max(0.5 - x, 0),
}
SPEC = {
    "env": "CartPole-v1",
    "preset": "fast",
    "search": {"space": "builtin", "samples": 1000, "objective": "score"},
    "seeds": 5,
    "stop": {"steps": int(STEPS[-1])},
}


def loss(spec, name, value):
    return LOSSES[name](spec.params[name].quantile(value)) if name in LOSSES else 0


def curve(spec, values, is_noise, random):
    lost = 0 if is_noise else sum(loss(spec, name, values[name]) for name in LOSSES)
    end = 700 - lost + random.normal(0, NOISE)
    return np.arange(1, 5) / 4 * end + np.r_[random.normal(0, NOISE / 2, 3), 0]


def auto_runs(prepared, is_noise, random):
    """The first runs of a search, with made-up records in place of trials, and its spec."""
    spec, done, rounds = prepared.spec, [], []
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Manifest(spec.written(), scratch, 0, prepared.routing)
        (folder := Folder(scratch)).write_manifest(manifest)
        ledger = Ledger(folder, spec, manifest=manifest)
        method = AutoSearch(prepared, ledger)
        while len(done) < SIZES[-1]:
            while jobs := method.jobs({job.run.key for each in rounds for job in each}):
                rounds.append(jobs)
            for job in rounds.pop(0):
                scores = curve(spec, job.run.config.as_dict(), is_noise, random)
                missed = job.cutoffs.missed_at(STEPS[:-1], STEPS[1:], scores) if job.cutoffs else []
                rows = next((row for row, at in enumerate(missed, 1) if at), 4)
                history = {"steps": STEPS[1 : rows + 1].tolist(), "score": scores[:rows].tolist()}
                history |= {name: list(range(rows)) for name in ("seconds", "episodes")}
                facts = {"history": history, "iterations": rows, "steps": int(STEPS[rows])}
                facts |= {"status": "pruned", "pruned_at": facts["steps"]} if rows < 4 else {}
                ledger.settle(job.run, **{"status": "finished"} | facts)
                done.append(job.run)
        values = pd.DataFrame(run.config.as_dict() for run in done)[spec.searched]
        runs = pd.DataFrame(ledger.columns(done)).join(values).assign(algorithm="PPO")
    return replace(spec, first_guess=method.first_guess), runs


def random_runs(prepared, is_noise, random):
    spec = prepared.spec
    samples = [draw(spec, index) for index in range(SIZES[-1])]
    scores = [curve(spec, each, is_noise, random)[-1] for each in samples]
    runs = pd.DataFrame(samples).assign(compared_score=scores, lowest_score=0, auc=0, seed=1)
    facts = {"status": "finished", "ended_early": False, "algorithm": "PPO"}
    return spec, runs.assign(config_id=runs.index.map("c{}".format), **facts)


def claims(spec, runs, is_noise):
    """Yield each claim with whether it was made, or with its figure."""
    winner = runs["config_id"][runs["compared_score"].idxmax()]
    if spec.first_guess:
        winner = predictions(spec, runs)["belief"].idxmax()
    found = effects_among(spec, runs, winner, MARGIN)
    matter = {name for name, each in found.of.items() if each.matters == YES}
    edges = {(name, each.edge) for name, each in found.of.items() if each.edge}
    if is_noise:
        yield "all is noise: some parameter matters", bool(matter)
        yield "all is noise: an edge note", bool(edges)
        return
    yield "one of the four idle parameters matters", bool(matter - LOSSES.keys())
    yield "a false edge note", bool(edges - {("gamma", 1)})
    yield "a real effect is called little", any(found.of[n].matters == LITTLE for n in LOSSES)
    yield from ((f"{name} is found to matter", name in matter) for name in LOSSES)
    yield "gamma's edge is found", ("gamma", 1) in edges
    for name in (name for name in LOSSES if found.of[name].good):
        tried, good = found.of[name].values, found.of[name].good
        least, losses = min(loss(spec, name, x) for x in tried), [loss(spec, name, x) for x in good]
        lost = max(losses) - loss(spec, name, found.best[name])
        yield "a good range holds the best value tried", min(losses) == least
        yield "a good range loses at most the margin", lost <= MARGIN
        yield "a good range loses at most twice that", lost <= 2 * MARGIN


def main(sweeps: int) -> None:
    base, table = prepare(SPEC), defaultdict(lambda: defaultdict(list))
    for method, search in (("random", random_runs), ("auto", auto_runs)):
        for is_noise, seed in np.ndindex(2, sweeps):
            spec = replace(base.spec, search=base.spec.search.model_copy(update={"seed": seed}))
            prepared = replace(base, spec=spec, space=replace(base.space, spec=spec))
            spec, runs = search(prepared, is_noise, np.random.default_rng([seed, is_noise]))
            for size in SIZES:
                for claim, is_made in claims(spec, runs[:size], is_noise):
                    table[claim][f"{method}, {size}"].append(is_made)
    titles = [f"{method}, {size}" for method in ("random", "auto") for size in SIZES]
    print(f"| claim | {' | '.join(titles)} |\n{'|---' * (len(titles) + 1)}|")
    for claim, made in table.items():
        cells = (f"{np.mean(made[each]):.0%}" if made[each] else "-" for each in titles)
        print(f"| {claim} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
