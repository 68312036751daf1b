"""VMAS steps on the training device, in one simulator wherever each run keeps its own bits."""

import functools
import pickle
import sys

import numpy as np
import pytest
import torch
import vmas
from ruamel.yaml import YAML
from torch.overrides import TorchFunctionMode

from benchmarks.stand_in_card import Card
from packtune.cli.first_spec import first_spec
from packtune.engines.fused.agents.sampler import AgentSampler
from packtune.engines.fused.agents.simulators import SeparateEnvs, SharedEnvs
from packtune.engines.fused.device.transfers import Download
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.run_envs import FINAL
from packtune.envs.vmas.rows import PROBED, RowSimulator, fields_of, settled
from packtune.envs.vmas.sharing import why_not_shared
from packtune.envs.vmas.simulator import Generators
from packtune.errors import BadInput
from packtune.hyperparameters.groups.agents import AgentParams
from packtune.search_spaces.schema.sections import FinalEvaluation
from packtune.store.runs.checkpoints import UNTRUSTED
from packtune.sweeps.preparation.preparing import prepare
from tests.agents.test_teams import (
    CENTRAL,
    LSTM,
    NORMALISED,
    assert_same_alone_stacked_and_resumed,
    long,
    own,
    spec_of,
    started,
    trace,
)
from tests.helpers import train
from tests.simulators.vmas_scenarios import Drift

pytestmark = pytest.mark.slow
SCENARIOS = "tests.simulators.vmas_scenarios"


def drift(params=None, habit=None, settings=None, **keys):
    settings = {"max_steps": 4, "habit": habit} | (settings or {})
    return spec_of(f"{SCENARIOS}:Drift", params or {}, env_config=settings, **keys)


@functools.cache
def two_runs(habit=None):
    return prepare(drift({"compile": "eager"}, habit, seeds=2, metrics={"total": "max"})).runs


def builder(scenario, **settings):
    return lambda count: vmas.make_env(scenario(), count, terminated_truncated=True, **settings)


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        (None, None),
        ("no noise", None),
        ("noise", "a step draws random numbers"),
        ("rare draw", "a step draws random numbers"),
        ("Python's draw", "a step draws random numbers"),
        ("rare event", "a step joins the values of all envs (vmas_scenarios.py:"),
        ("branch", "a step reads a tensor's values (vmas_scenarios.py:"),
        ("counts in Python", "a step changes scenario.calls, which is one value for all envs"),
        ("neighbour", "an env's step depends on other envs"),
        ("closure", "an env's step depends on other envs, or on more than tensors"),
        ("one goal for all", "a reset changes scenario.goal"),
        ("counts episodes", "scenario.level depends on the episode before"),
        ("levels up", "scenario.level depends on the episode before"),
    ],
)
def test_the_trial_finds_what_would_tie_a_run_to_its_neighbours(habit, reason):
    found = why_not_shared(builder(Drift, habit=habit))
    assert found is None if reason is None else found.startswith(reason)


@pytest.mark.parametrize(
    ("params", "habit"),
    [
        (NORMALISED | CENTRAL, None),
        long(LSTM | {"evaluation_interval": 2}, None),
        long(NORMALISED | {"agents": "each"}, "noise"),
    ],
)
def test_a_run_has_the_same_bits_alone_stacked_and_resumed(params, habit):
    assert_same_alone_stacked_and_resumed(drift(params, habit, metrics={"age": "max"}))


def test_a_setting_from_a_range_is_tried_at_its_own_value():
    params = {"compile": "eager", "env_config.noise": {"uniform": [0.0, 1.0]}}
    keys = {"search": {"samples": 2, "objective": "metrics.age"}, "metrics": {"age": "max"}}
    run, *_ = prepare(drift(params, "no noise", **keys)).runs
    assert (run.env.settings["noise"] > 0, run.env.facts.why_apart) == (True, None)
    with started([run]) as stack:
        assert isinstance(stack.sampler.envs, SeparateEnvs)


@pytest.mark.long
@pytest.mark.usefixtures("gpu_path")
def test_so_it_has_on_the_path_of_a_gpu():
    assert_same_alone_stacked_and_resumed(drift(NORMALISED | {"compile": "eager"}), padded_size=4)


@pytest.mark.parametrize(
    "params", [long(CENTRAL | LSTM), long({"agents": "each", "normalize_rewards": True})]
)
def test_a_team_learns_as_it_does_from_the_same_envs_on_the_host(monkeypatch, params):
    (run,) = prepare(drift(params, "noise", metrics={"age": "max"})).runs
    with started([run]) as stack:
        assert isinstance(stack.sampler.envs, SeparateEnvs)
        found = trace(stack, run.key, 3)
    monkeypatch.setattr(AgentParams, "plays_in_lockstep", lambda *_: False)
    with started([run]) as stack:
        assert isinstance(stack.sampler, AgentSampler)
        assert trace(stack, run.key, 3) == found


def test_each_episode_has_a_new_start_and_a_time_limit_gives_the_last_observation():
    with started(two_runs()) as stack:
        assert (type(stack.sampler.envs), stack.notes) == (SharedEnvs, [])
        played = [stack.sampler.collect(stack.members, stack.state) for _ in range(4)]
    rollouts = [groups[0] for groups, _ in played]
    seen, finals, done, terminated = (
        torch.cat(each, dim=1)
        for each in zip(
            *(
                (r.observations[:, 1:], r.info[FINAL][:, 1:], r.done, r.terminated)
                for r in rollouts
            ),
            strict=True,
        )
    )
    cut, starts = done & ~terminated, seen[done]
    assert min(cut.sum(), terminated.sum()) > 5
    assert (finals[cut][:, 2] == 4).all()
    assert (finals[:, :, ::2][terminated[:, :, ::2]][:, 0] > 0.28).all()
    assert (starts[:, 2] == 0).all()
    assert len(starts[:, 0].unique()) == len(starts)
    assert torch.equal(seen[~done], finals[~done])
    totals = torch.cat([steps.info[METRICS][..., 0] for _, steps in played], dim=1)
    assert (totals.diff(dim=1) == 1).all(), "what no reset writes goes on across episodes"


class HostReads(TorchFunctionMode):
    """Keeps the dtype and the shape of each tensor that packtune's own code takes to the host."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        is_read = name in ("cpu", "numpy", "__array__", "tolist", "item", "__bool__", "__float__")
        if is_read and sys._getframe(1).f_globals["__name__"].startswith("packtune."):
            self.found.add((args[0].dtype, args[0].dim()))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("habit", "read"),
    [(None, {(torch.bool, 1)}), long("noise", {(torch.int64, 1)})],
)
def test_the_host_learns_only_where_episodes_have_ended(habit, read):
    """A tensor that was made without its device would be on `meta`, and fail."""
    with started(two_runs(habit)) as stack:
        stack.iterate()
        with torch.device("meta"), HostReads() as reads:
            stack.sampler.collect(stack.members, stack.state)
        assert [member.failure for member in stack.members] == [None, None]
    assert reads.found == read


def test_an_iteration_copies_back_only_its_episodes_and_each_groups_returns_add_up(monkeypatch):
    runs, axes, download = prepare(drift(seeds=2)).runs, set(), Download.__init__

    def noted(self, *tensors):
        axes.update(each.dim() for each in tensors)
        download(self, *tensors)

    with started(runs) as stack:
        monkeypatch.setattr(Download, "__init__", noted)
        results = [stack.iterate()[runs[1].key] for _ in range(3)]
    assert axes == {1, 2}, "whatever has an axis for the steps has three"
    for each in results:
        assert len(each.episodes) > 2
        assert each.metrics["left"] + each.metrics["boss"] == pytest.approx(each.episodes["return"])


@pytest.mark.long
def test_an_episode_that_began_under_other_metrics_gives_no_groups_return():
    (before,), (after,) = (prepare(drift(metrics={name: "max"})).runs for name in ("age", "total"))
    with started([before]) as stack:
        stack.iterate()
        saved = stack.save(before.key)
    with started([after], {after.key: saved}) as stack:
        first, second = (stack.iterate()[after.key].metrics["boss"] for _ in range(2))
    assert np.isnan(first).sum() == 3
    assert np.isfinite(second).all()


def test_the_simulator_is_built_on_the_training_device():
    class Built(Exception):
        pass

    def build(count, device):
        raise Built(device)

    with started(two_runs("noise")[:1]) as stack:
        stack._source.kind.build = build
        with pytest.raises(Built, match="meta"):
            stack._source.lockstep_envs(3, torch.device("meta"))._opened(0)


def test_a_gpus_generator_is_seeded_for_each_call_from_the_runs_own(monkeypatch):
    seeds, card = [], torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "manual_seed", seeds.append)
    first, other = Generators(1), Generators(2)
    with first.in_use(card), first.in_use(torch.device("cpu")):
        resumed = pickle.loads(pickle.dumps(first))
    for each in (other, first, resumed):
        with each.in_use(card):
            pass
    assert (len(seeds), len(set(seeds)), seeds[2]) == (4, 3, seeds[3])


@pytest.mark.long
@pytest.mark.parametrize(
    "spec",
    [
        drift(NORMALISED | CENTRAL | {"compile": "eager"}),
        drift(LSTM | {"compile": "eager", "agents": "shared"}),
        spec_of(own("Unlike"), {"compile": "eager"}),
    ],
    ids=["VMAS", "LSTM", "PettingZoo"],
)
def test_a_team_has_the_same_bits_with_cuda_graphs(spec):
    found = []
    for graphs in (False, True):
        runs = prepare(spec | {"seeds": 2}, [f"cuda_graphs={graphs}"]).runs
        with Card().in_place() as card, started(runs) as stack:
            found.append(trace(stack, runs[0].key, 4))
            assert (stack.notes, card.replays > 2) == ([], graphs)
    assert found[0] == found[1]


@pytest.mark.parametrize(("agents", "groups"), [("shared", 1), long("each", 3)])
def test_a_step_of_the_policies_is_one_replay_and_a_few_copies(agents, groups):
    """Against a rollout that is longer by 8 steps, and without what the env launches."""

    def launches(steps):
        params = {"agents": agents, "cuda_graphs": True, "train_batch_size": 3 * steps}
        runs = prepare(drift(NORMALISED | {"compile": "eager"} | params)).runs
        with Card().in_place() as card, started(runs) as stack:
            step, collect = stack.sampler.envs.step, stack.sampler.collect

            def uncounted(actions):
                before, result = (card.launches, card.waits), step(actions)
                card.launches, card.waits = before
                return result

            stack.sampler.envs.step = uncounted
            collect(stack.members, stack.state)
            with card.counting():
                collect(stack.members, stack.state)
        assert card.waits == 0
        return card.launches

    assert 0 < (launches(11) - launches(3)) / 8 <= 6 + 3 * groups


@pytest.mark.long
def test_a_policy_keeps_to_the_mask_in_its_observation():
    (run,) = prepare(drift({"agents": "shared"}, "mask", {"continuous_actions": False})).runs
    with started([run]) as stack:
        (rollout,), _ = stack.sampler.collect(stack.members, stack.state)
    assert rollout.actions.unflatten(3, (-1, 3)).flatten(0, 3).unique(dim=0).tolist() == [[2, 3, 4]]


def test_a_shared_simulator_is_saved_as_data_and_only_for_the_same_state():
    first, second = two_runs()
    with started([first]) as stack:
        stack.iterate()
        saved = stack.save(first.key) | {UNTRUSTED: True}
    with started([first], {first.key: saved}) as stack:
        assert stack.inexact == {}
    renamed = saved | {"envs": saved["envs"].replace(b"'age'", b"'era'")}
    with started([second, first], {first.key: renamed}) as stack:
        assert "state now has other parts" in stack.inexact[first.key]
        assert stack.iterate()[first.key].steps == 21


@pytest.mark.long
def test_a_run_with_its_own_simulator_fails_alone_and_the_record_says_why_it_has_one():
    first, second = runs = two_runs("fails")
    with started(runs) as stack:
        stack.members[0].envs.env.scenario.total += 1000
        results = stack.iterate()
        assert "each run had a simulator of its own, which is slower: a step" in stack.notes[0]
    assert "ValueError: too old" in results[first.key].error
    assert results[second.key].steps == 21


@pytest.mark.long
def test_an_error_in_a_shared_simulator_fails_all_its_runs(tmp_path):
    runs = train(drift(habit="asserts", seeds=2, stop={"iterations": 3}), tmp_path).runs
    assert runs["status"].tolist() == ["failed"] * 2
    assert runs["error"].str.contains("AssertionError: too old").all()


@pytest.mark.long
def test_an_evaluation_with_other_settings_is_tried_anew():
    settings, scores = FinalEvaluation(episodes=3, env_config={"habit": "noise"}), []
    for runs in (two_runs(), two_runs()[1:]):
        with started(runs) as stack:
            scores.append(stack.evaluate([run.key for run in runs], settings)[runs[-1].key].score)
    assert scores[0] == scores[1]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        long(drift({"num_env_processes": 2}), "steps in the process that trains"),
        (drift(settings={"device": "cuda"}), "env_config.device is the device that trains"),
        long(spec_of(f"{SCENARIOS}:elsewhere", {}), "built on meta, and not on cpu"),
    ],
)
def test_what_would_move_the_simulator_is_refused(spec, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec)


@pytest.mark.long
@pytest.mark.usefixtures("gpu_path")
def test_a_function_without_a_device_steps_on_the_cpu_and_says_so():
    with started(
        prepare(spec_of(f"{SCENARIOS}:without_device", {"compile": "eager"})).runs
    ) as stack:
        assert "the env stepped on the CPU, as its function takes no device" in stack.notes


@pytest.mark.long
@pytest.mark.parametrize("name", ["balance", "navigation", "transport", "give_way", "simple_tag"])
def test_rows_go_on_as_in_vmas_itself(name):
    """VMAS's own collision test is kept from skipping a pair, as a large batch would keep it."""
    build = builder(lambda: name)
    assert why_not_shared(build) is None
    ours = RowSimulator(env := settled(build, PROBED), fields_of(env))
    theirs = RowSimulator(settled(build, PROBED), ours.fields)
    del theirs.env.world.collides
    for entity in theirs.env.world.entities:
        entity.shape.circumscribed_radius = lambda: 99
    theirs.write(rows := ours.read())
    for _ in range(40):
        actions = torch.column_stack(ours.env.get_random_actions())
        rows, step = ours.step(rows, actions)
        assert all(map(torch.equal, step, theirs.reader.step(actions)))


@pytest.mark.long
def test_an_envs_forces_do_not_depend_on_whether_bodies_touch_in_another():
    """A ball lies just beyond the end of a line, within the distance at which they repel."""
    env = settled(builder(lambda: "wheel"), PROBED)
    simulator, line, agent = RowSimulator(env, fields_of(env)), env.scenario.line, env.agents[0]
    line.set_rot(torch.zeros(1), None)
    line.set_ang_vel(torch.zeros(1), None)
    beyond = torch.tensor([line.shape.length / 2 + agent.shape.radius + 0.003, 0])
    agent.set_pos(beyond, None)
    apart = simulator.read()
    agent.set_pos(beyond / 2, 1)
    idle = torch.zeros(PROBED, sum(simulator.reader.action_sizes))
    steps = [simulator.step(rows, idle)[1] for rows in (simulator.read(), apart)]
    assert torch.equal(steps[0].observations[0], steps[1].observations[0])
    assert agent.state.vel[0, 0] > 0


@pytest.mark.long
@pytest.mark.very_long
def test_balance_learns_from_the_spec_that_init_writes(tmp_path):
    """Random play earns about -30."""
    spec = YAML(typ="safe", pure=True).load(first_spec("vmas/balance", "PPO"))
    sweep = train(spec, tmp_path, ["seeds=1"])
    assert set(sweep.runs["notes"]) == {()}
    assert sweep.runs["score"].min() > 10
