"""A trainer as a user writes it. Stored records hold a hash of this file: do not edit it."""


def train(params, run):
    for steps in range(10, run.steps + 1, 10):
        run.report(steps=steps, score=params["slope"] * steps + run.seed, loss=1 / steps)
