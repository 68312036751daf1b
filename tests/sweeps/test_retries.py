from packtune.cluster.requests import TrialRequest
from packtune.resources.machines.nodes import Node
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.scheduling.requests import RequestBuilder
from packtune.sweeps.scheduling.retries import retries
from packtune.sweeps.scheduling.trial_queue import TrialQueue
from packtune.worker.jobs import Job, TrialFault
from tests.helpers import tiny

MEMORY, DEATH = TrialFault("memory", "out of memory"), TrialFault("death", "died")


def jobs(count, **params):
    prepared = prepare(tiny(params, seeds=count))
    return [Job(run, prepared.spec.stop) for run in prepared.runs]


def sizes(found):
    return [(len(retry.jobs), retry.share) for retry in found]


def test_out_of_memory_halves_the_stack_then_doubles_the_share_then_fails():
    assert sizes(retries(jobs(5), 2500, MEMORY, 3)) == [(3, 2500), (2, 2500)]
    (again,) = retries(jobs(1), 6000, MEMORY, 3)
    assert again.share == 10000
    assert again.jobs[0].notes == ("ran out of memory; retried with num_gpus 0.6 -> 1",)
    assert retries(again.jobs, again.share, MEMORY, 3) == []


def test_an_eviction_halves_a_stack_and_retries_a_lone_run_with_its_share():
    eviction = TrialFault("eviction", "the node ran out of memory")
    assert sizes(retries(jobs(4), 2500, eviction, 1)) == [(2, 2500), (2, 2500)]
    (again,) = retries(jobs(1), 2500, eviction, 1)
    assert again.share == 2500
    assert retries(again.jobs, again.share, eviction, 1) == []


def test_a_runners_share_grows_too_and_the_run_keeps_its_id():
    (job,) = jobs(1, num_env_runners=1, num_gpus_per_env_runner=0.1)
    run = retries([job], 0, MEMORY, 3)[0].jobs[0].run
    assert (run.params.num_gpus_per_env_runner, run.key) == (0.2, job.run.key)


def test_repeated_deaths_isolate_a_run_and_then_end_it():
    trial, seen = jobs(4), []
    while found := retries(trial, 0, DEATH, 2):
        trial = found[0].jobs
        seen.append(len(trial))
    assert seen == [4, 2, 1, 1]


def test_an_ordinary_error_is_not_retried():
    assert retries(jobs(2), 0, TrialFault("error", "ValueError"), 3) == []


def test_a_waiting_trial_says_why_and_the_cards_that_ray_chose_count():
    node = Node("node", cpus=8, gpus=2)
    planner, plan = prepare(tiny()).plan([node])
    queue = TrialQueue([node])
    for share in (4000, 4000, 7000):
        queue.add(TrialRequest(None, planner.trial(plan.trials[0].runs, share).bundles))
    assert all([queue.admit("first"), queue.admit("second")])
    queue.correct("second", [{"node": "node", "cards": [1]}])
    assert queue.admit("third") is None
    assert queue.waits() == [
        "1 waiting; each needs 0.7 main = 0.7 GPUs; free on each card: 0.6, 0.6"
    ]
    queue.release("first")
    assert queue.admit("third")


def test_on_a_real_gpu_a_retried_or_resumed_stack_keeps_its_size():
    prepared = prepare(tiny({"num_gpus": 0.5}, seeds=16))
    planner, _ = prepared.plan([Node("node", cpus=8, gpus=1)])
    builder = RequestBuilder(prepared, planner, "folder", lambda env: env)
    (request, _), _ = builder.for_training([Job(run, prepared.spec.stop) for run in prepared.runs])
    (again,) = builder.for_retrying(request, request.trial_spec.jobs[:5], DEATH)
    (resumed,), _ = builder.for_training(again.trial_spec.jobs)
    assert [
        (len(t.trial_spec.jobs), t.trial_spec.allocation.padded_size) for t in (again, resumed)
    ] == [(5, 8)] * 2
