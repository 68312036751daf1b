"""Takes a population's exchange within a trial that holds all of it, as a copy of rows."""

import copy
from collections.abc import Mapping

from packtune.engines.trainer import Trainer
from packtune.store.generations import Generation
from packtune.worker.bookkeeping import ActiveRun, Ended
from packtune.worker.saving import RunSaver


def is_whole_population_paused(active: Mapping[str, ActiveRun], ended: Ended) -> bool:
    if not ended or any(ended.values()):
        return False
    job = active[next(iter(ended))].job
    return bool(job.population and job.pause_after and len(ended) == job.population.runs)


def exchange(
    active: Mapping[str, ActiveRun], generation: Generation, trainer: Trainer, saver: RunSaver
) -> Generation:
    """Take the runs from this generation into the next one, which is stored and returned."""
    runs = list(active.values())
    population = runs[0].job.population
    assert population
    generation = population.following(generation, [each.record for each in runs])
    saver.wait()
    generation.write(saver.folder)
    by_identity = {
        (each.record.config_id, each.record.env, each.record.seed): each for each in runs
    }
    for each in runs:
        each.job = each.job.in_generation(generation)
        run, record = each.job.run, each.record
        if (change := run.config.schedule[-1]).generation == generation.index and change.parent:
            parent = by_identity[change.parent, record.env, record.seed]
            trainer.copy_run(parent.record.key, run)
            vars(record).update(vars(copy.deepcopy(parent.record)))
            record.assign_to(run)
            each.scoreboard = copy.deepcopy(parent.scoreboard)
            saver.start_afresh(record)
    return generation
