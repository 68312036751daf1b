"""The rules of population-based training (Jaderberg et al. 2017): who copies whom, and how.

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
from packtune.search_spaces.expansion import uniform
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.spec import Spec
from packtune.store.decisions import Generation
from packtune.store.folder import Folder
from packtune.store.runs.records import RunRecord
from packtune.worker.jobs import Continuation, Job

REPLACED = 0.25
"""The part of a population that is replaced, and the part that it copies from."""
RESAMPLED = 0.25
"""The chance that a copied value is drawn afresh."""
STEP = 0.1
"""How far any other copied value moves, as a part of its range on that range's own scale."""
_TRIES = 8


@dataclass(frozen=True)
class Population:
    """A population in one generation. It is the `PauseHook` of its members' jobs.

    Members train for `interval` steps between exchanges. `last` is the final generation's index.
    """

    spec: Spec
    interval: int
    generation: Generation
    last: int

    @staticmethod
    def at_start(spec: Spec, interval: int, members: Sequence[Config]) -> "Population":
        def start(config: Config) -> dict[str, object]:
            values = config.as_dict()
            searched = {name: values[name] for name in sorted(spec.searched)}
            return {"generation": 0, "parent": None, "values": searched}

        first = Generation(0, {each.config_id: [start(each)] for each in members})
        # Resets only lower a run's steps, so none has stopped before the last exchange.
        on_envs = members[0].on_each_env
        steps = max(_iterations(interval, each) * each.params.batch_rows for each in on_envs)
        exchanges = max(math.ceil((spec.stop.steps or 0) / steps) - 1, 0)
        return Population(spec, interval, first, exchanges)

    @property
    def is_in_last_generation(self) -> bool:
        return self.generation.index >= self.last

    def latest(self, folder: Folder) -> "Population":
        """This population in the latest generation that the folder holds of it."""
        members = self.generation.schedules.keys()
        whole = (each for each in Generation.read_all(folder) if isinstance(each, Generation))
        latest = next((g for g in whole if g.schedules.keys() == members), self.generation)
        return replace(self, generation=latest)

    def scheduled(self, config: Config) -> Config:
        """A member's config, with the values that it has had in each generation so far."""

        def on_one_env(each: Config) -> Config:
            apart = _iterations(self.interval, each)
            changes = self.generation.schedules[each.config_id]
            schedule = (Change(iteration=c["generation"] * apart, **c) for c in changes)
            return replace(each, schedule=tuple(schedule))

        return config.changed(on_one_env)

    def job(self, job: Job) -> Job:
        """A member's job for this generation: with its schedule, and up to the next exchange."""
        run = replace(job.run, config=self.scheduled(job.run.config))
        end = (self.generation.index + 1) * _iterations(self.interval, run.config)
        pause = None if self.is_in_last_generation else end
        return replace(job, run=run, pause_after=pause, on_pause=self)

    def up_to_date(self, jobs: Sequence[Job], folder: Folder) -> list[Job]:
        return list(map(self.latest(folder).job, jobs))

    def can_decide(self, jobs: Sequence[Job]) -> bool:
        everyone = len(self.generation.schedules) * self.spec.runs_of_a_config
        return len(jobs) == everyone and not self.is_in_last_generation

    def decide(
        self, jobs: Sequence[Job], records: Sequence[RunRecord], folder: Folder
    ) -> list[Continuation]:
        following = self.following(records)
        following.generation.write(folder)
        jobs = list(map(following.job, jobs))
        parents, index = parent_keys(jobs), following.generation.index
        replaced = {j.run.key for j in jobs if j.run.config.schedule[-1].generation == index}
        return [
            Continuation(j, parents[j.run.key] if j.run.key in replaced else None) for j in jobs
        ]

    def following(self, records: Sequence[RunRecord]) -> "Population":
        """The population after an exchange, given the records of all its runs at their pause.

        The worst members each copy one of the best that is strictly better. So does any member
        with a broken run. One that has no result yet is left as it is.
        """
        table = result_table(self.spec, sorted(records, key=lambda r: (r.config_id, r.key)))
        fitness = config_fitness(self.spec, table)
        fitness |= dict.fromkeys(undecided_configs(self.spec, table))
        broken = {each.config_id for each in records if each.status in BROKEN}
        sound = {n: each for n, each in fitness.items() if each is not None and n not in broken}
        index, schedules = self.generation.index + 1, dict(self.generation.schedules)
        for member, parent in self._copies(sound, broken, index).items():
            inherited = self.generation.schedules[parent]
            key = self.spec.search.seed, index, member
            values = mutated(self.spec.params, inherited[-1]["values"], *key)
            schedules[member] = [
                *inherited,
                {"generation": index, "parent": parent, "values": values},
            ]
        return replace(self, generation=Generation(index, schedules, fitness))

    def _copies(self, sound: Mapping[str, float], broken: set[str], index: int) -> dict[str, str]:
        """Choose the members to replace. Returns the id of each one's parent, by its own."""
        ranked = sorted(sound, key=lambda member: (-sound[member], member))
        count, copies = max(int(REPLACED * len(self.generation.schedules)), 1), {}
        best, rest = ranked[:count], ranked[count:]
        worst = rest[::-1][: max(count - len(broken), 0)]
        for member in [*sorted(broken), *worst]:
            if better := [each for each in best if sound[each] > sound.get(member, -math.inf)]:
                draw = uniform(self.spec.search.seed, index, member, "parent")
                copies[member] = better[int(draw * len(better))]
        return copies


def _iterations(interval: int, config: Config) -> int:
    """The interval in whole iterations, since the runs of a stack take those together."""
    return math.ceil(interval / config.params.batch_rows)


def parent_keys(jobs: Sequence[Job]) -> dict[str, str]:
    """For each run of a whole population that has ever copied another, the last one's key."""
    runs = [job.run for job in jobs]
    keys = {(run.config.config_id, run.env.reference, run.seed): run.key for run in runs}
    return {
        run.key: keys[parent, run.env.reference, run.seed]
        for run in runs
        if (parent := run.config.schedule[-1].parent)
    }


def mutated(
    axes: Mapping[str, Axis], values: Mapping[str, float], *key: object
) -> dict[str, float]:
    """Vary the values that a member has copied. The key is the only source of randomness."""
    for attempt in range(_TRIES):
        new = {n: _moved(axes[n], values[n], *key, attempt, n) for n in sorted(values)}
        if new != values:
            break
    return new


def _moved(axis: Axis, value: float, *key: object) -> float:
    if uniform(*key, "resample") < RESAMPLED:
        return float(axis.at(uniform(*key, "value")))
    step = 1 / len(axis.values) if axis.form == "choice" else STEP
    quantile = axis.quantile(value) + (step if uniform(*key, "direction") < 0.5 else -step)
    return float(axis.at(min(max(quantile, 0), 1 - 1e-12)))
