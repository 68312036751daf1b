"""`objective: [score, cost]` sets the first objective against the modelled time of a run."""

import numpy as np

from packtune.analysis.objectives.base import Objective, Runs
from packtune.search_spaces.schema.spec import Spec


class Cost(Objective):
    """The modelled seconds of a run. A config's value is their mean, as in its column `cost`."""

    label = "cost"
    column = "cost"
    direction = "min"
    is_reversible = False
    differs_by_env = False

    def fitness(self, spec: Spec, runs: Runs) -> np.ndarray:
        """A run that broke has a cost like any other, and an unknown one stays unknown."""
        return -self.values(spec, runs)

    def aggregate(self, fitness: np.ndarray) -> np.ndarray:
        return np.asarray(fitness.mean(axis=-1))

    def spec_fault(self, spec: Spec) -> str | None:
        if not spec.trainer_kind.knows_workload:
            return (
                "packtune has no model of your trainer's cost; report its time or size as a "
                "metric, as in search: {objective: [score, metrics.seconds], direction: [max, min]}"
            )
        if not self.is_second:
            return (
                "by cost the cheapest config would win, whatever it learnt; name it second, as in "
                f"[{spec.second_objective or 'score'}, cost]"
            )
        return None
