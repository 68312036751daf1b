"""The rules of population-based training (Jaderberg et al. 2017), for the driver and for trials.

A member is a config with all its seeds. One that is replaced becomes an exact copy of another, envs
and random streams included, and then takes new values. So each run equals one that has followed
its final schedule from the start, which is how it is rerun, confirmed or made again if it is lost.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from packtune.analysis.measures import BROKEN, result_table
from packtune.analysis.objectives.fitness import config_fitness, undecided_configs
from packtune.search_spaces.configs import Change, Config
from packtune.search_spaces.mutation import mutated, uniform
from packtune.search_spaces.schema.spec import Spec
from packtune.store.folder import Folder
from packtune.store.generations import Generation, read_generations
from packtune.store.runs.records import RunRecord

REPLACED = 0.25
"""The part of a population that is replaced, and the part that it copies from."""


def iterations_apart(spec: Spec, config: Config) -> int:
    """Exchanges go by iterations, since the runs of a stack take them together."""
    return math.ceil((spec.search.interval or 1) / config.params.batch_rows)


def exchanges(spec: Spec, config: Config) -> int:
    """Resets only lower a run's steps, so none has stopped before the last exchange."""
    apart = max(iterations_apart(spec, c) * c.params.batch_rows for c in config.on_each_env)
    return max(math.ceil((spec.stop.steps or 0) / apart) - 1, 0)


@dataclass(frozen=True)
class Population:
    """`first` is the generation before any exchange, and `last` the index of the final one."""

    spec: Spec
    first: Generation
    last: int

    @staticmethod
    def of(spec: Spec, members: Sequence[Config]) -> "Population":
        def start(config: Config) -> dict[str, object]:
            values = config.as_dict()
            return {
                "generation": 0,
                "parent": None,
                "values": {n: values[n] for n in sorted(spec.searched)},
            }

        first = Generation(0, {each.config_id: [start(each)] for each in members})
        return Population(spec, first, exchanges(spec, members[0]))

    @property
    def runs(self) -> int:
        return len(self.first.schedules) * self.spec.runs_of_a_config

    def latest(self, folder: Folder) -> Generation:
        whole = (each for each in read_generations(folder) if isinstance(each, Generation))
        return next(
            (g for g in whole if g.schedules.keys() == self.first.schedules.keys()), self.first
        )

    def scheduled(self, config: Config, generation: Generation) -> Config:
        def on_one_env(each: Config) -> Config:
            apart, changes = iterations_apart(self.spec, each), generation.schedules[each.config_id]
            schedule = (Change(iteration=c["generation"] * apart, **c) for c in changes)
            return replace(each, schedule=tuple(schedule))

        return config.changed(on_one_env)

    def pause_after(self, config: Config, generation: Generation) -> int | None:
        if generation.index >= self.last:
            return None
        return (generation.index + 1) * iterations_apart(self.spec, config)

    def following(self, generation: Generation, records: Sequence[RunRecord]) -> Generation:
        """The next generation, from the records of all runs at their pause.

        The worst members each copy one of the best that is strictly better. So does any member
        with a broken run. One that has no result yet is left as it is.
        """
        table = result_table(self.spec, sorted(records, key=lambda r: (r.config_id, r.key)))
        utilities = config_fitness(self.spec, table)
        utilities |= dict.fromkeys(undecided_configs(self.spec, table))
        broken = {each.config_id for each in records if each.status in BROKEN}
        sound = {n: each for n, each in utilities.items() if each is not None and n not in broken}
        index, schedules = generation.index + 1, dict(generation.schedules)
        for member, parent in self._copies(sound, broken, index).items():
            inherited = generation.schedules[parent]
            key = self.spec.search.seed, index, member
            values = mutated(self.spec.params, inherited[-1]["values"], *key)
            schedules[member] = [
                *inherited,
                {"generation": index, "parent": parent, "values": values},
            ]
        return Generation(index, schedules, utilities)

    def _copies(self, sound: Mapping[str, float], broken: set[str], index: int) -> dict[str, str]:
        """Whom each member that is replaced copies."""
        ranked = sorted(sound, key=lambda member: (-sound[member], member))
        count, copies = max(int(REPLACED * len(self.first.schedules)), 1), {}
        best, rest = ranked[:count], ranked[count:]
        worst = rest[::-1][: max(count - len(broken), 0)]
        for member in [*sorted(broken), *worst]:
            if better := [each for each in best if sound[each] > sound.get(member, -math.inf)]:
                draw = uniform(self.spec.search.seed, index, member, "parent")
                copies[member] = better[int(draw * len(better))]
        return copies
