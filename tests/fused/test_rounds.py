"""A GPU's rounds of DQN, SAC and TD3, held to the bits of the rounds that the host counts."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.stand_in_card import Card
from packtune.engines.base import start_trainer
from packtune.engines.fused.algorithms.dqn import DQN
from packtune.engines.fused.device.transfers import PhaseClock
from packtune.engines.fused.envs.registry import choose_env_source
from packtune.engines.fused.replay.buffers import Replay, Transitions
from packtune.engines.fused.rounds.learning import RoundLearning
from packtune.engines.fused.rounds.samplers import CpuRoundSampler, HalvedRoundSampler, RoundSampler
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.stalls import StallWatch
from packtune.sweeps.preparation.preparing import prepare
from tests.fused.each_number import numbers_of
from tests.helpers import EXAMPLES, learnt, probe, tiny_replay, train, trainer_for

pytestmark = pytest.mark.usefixtures("gpu_path")
CARTPOLE, PENDULUM = "packtune/CartPole-v1", "packtune/Pendulum-v1"
BITS = f"{EXAMPLES / 'goals' / 'bit_flipping.py'}:BitFlipping"
DECAYING = {"lr_schedule": "exponential", "lr_decay": 0.5, "tau": {"grid": [0.3, 1.0]}}
CROWDED = {"replay_capacity": 5, "num_envs_per_env_runner": 8, "steps_per_iteration": 96}
ATARI = {"num_envs_per_env_runner": 3, "cnn_channels": [2, 2, 2], "cnn_hidden": 4}
PONG = tiny_replay("DQN", ATARI | {"train_batch_size": 4}, env="ALE/Pong-v5")
del PONG["params"]["fcnet_hiddens"]
TOLLS = {"env": "tests.metric_envs:tolls", "env_config": {"mode": "SameStep"}, "metrics": ["cost"]}
CASES = {
    "DQN": (tiny_replay("DQN", DECAYING | {"n_step": 3}, env=CARTPOLE), RoundSampler),
    "TD3 on the host": (tiny_replay("TD3", {"gradient_steps": 3}), RoundSampler),
    "hindsight": (tiny_replay("DQN", {"her": True}, env=BITS), RoundSampler),
    "SAC": (tiny_replay("SAC", {"precision": "fp16-mixed"}, env=PENDULUM), RoundSampler),
    "small buffer": (tiny_replay("DQN", CROWDED, env=CARTPOLE), RoundSampler),
    "lives": (
        tiny_replay("DQN", {"terminal_on_life_loss": True}, env=probe("TwoLives")),
        RoundSampler,
    ),
    "masks": (tiny_replay("DQN", {"action_mask": True, "n_step": 2}, env="Taxi-v3"), RoundSampler),
    "finals and metrics": (tiny_replay("DQN", {"n_step": 2}, **TOLLS), RoundSampler),
    "long rounds": (tiny_replay("SAC", {"train_frequency": 16}), CpuRoundSampler),
    "long, hindsight": (
        tiny_replay("DQN", {"her": True, "train_frequency": 16}, env=BITS),
        CpuRoundSampler,
    ),
    "Atari": (PONG, HalvedRoundSampler),
}


@pytest.fixture(autouse=True)
def card():
    with Card().in_place() as card:
        yield card


def results(trainer, iterations=4):
    """All that the runs report, hold and store. A buffer's rows beyond its steps are left out."""
    found = []
    for _ in range(iterations):
        table = trainer.iterate()
        columns = {n: x for n, x in table.statistics.items() if not n.endswith("_seconds")}
        found.append([table.steps, table.episodes["return"].copy(), columns, table.occasional])
        found[-1].append(table.metrics)
    counts, replay = [each.stored for each in trainer.members], trainer.algorithm.replay
    rows = [x[run, :count] for x in replay.tensors.values() for run, count in enumerate(counts)]
    found += [dict(trainer.state), counts, rows]
    assert trainer.notes == []
    trainer.close()
    return found


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(("spec", "sampler"), CASES.values(), ids=CASES)
@pytest.mark.long_except("DQN", "TD3 on the host", "hindsight")
def test_recorded_rounds_equal_those_that_the_host_counts(card, monkeypatch, spec, sampler):
    if sampler is RoundSampler:  # Acting on the CPU would round differently.
        monkeypatch.setattr("packtune.hyperparameters.groups.stackable._SMALL_STEP", 0)
    recorded = trainer_for(spec, ["seeds=2", "cuda_graphs=true"])
    assert type(recorded.sampler) is sampler
    found = results(recorded)
    assert card.replays > 5
    assert found[3][3], "it has begun to learn"
    monkeypatch.setattr(type(recorded.algorithm), "has_usual_rounds", lambda _: False)
    plain = trainer_for(spec, ["seeds=2"])
    assert type(plain.sampler) is not sampler
    assert_same(found, results(plain))


@given(st.integers(1, 9), st.integers(1, 12), st.integers(0, 1000))
def test_storing_on_the_device_equals_storing_by_the_hosts_counts(capacity, count, seed):
    random, slots = torch.Generator().manual_seed(seed), torch.tensor([[2], [0]])
    blank = Transitions(torch.zeros(3, 0, 2, 1), torch.zeros(3, 0, 1))
    on_host, on_device = Replay(capacity, blank), Replay(capacity, blank)
    on_device.make_room(capacity)
    members, stored = [SimpleNamespace(slot=slot, stored=0) for slot in (2, 0)], 0 * slots
    for rate in (0.7, 0, 1, 0.4):
        steps = Transitions(*(torch.rand(2, count, *x.shape[2:], generator=random) for x in blank))
        real = torch.rand(2, count, generator=random) < rate
        on_host.make_room(capacity)
        on_host.add(members, steps, real.numpy())
        on_device.add_on_device(slots, stored, steps, real)
        assert stored[:, 0].tolist() == [each.stored for each in members]
        assert all(map(torch.equal, on_host.stored, on_device.stored))


def test_a_run_in_its_warm_up_and_one_that_learns_leave_each_other_alone():
    runs = prepare(tiny_replay("DQN", {"cuda_graphs": True}, env=CARTPOLE, seeds=2)).runs

    def started(runs, saved):
        return start_trainer(runs, Allocation(padded_size=2), saved, StallWatch(60))

    def after(trainer, iterations):
        for _ in range(iterations):
            trainer.iterate()
        return trainer

    early = after(started(runs[:1], {}), 3)
    mixed = after(started(runs, {runs[0].key: early.save(runs[0].key)}), 2)
    alone = after(started(runs[:1], {}), 5), after(started(runs[1:], {}), 2)
    for row, trainer in enumerate(alone):
        assert_same(
            *({n: x[r] for n, x in t.state.items()} for t, r in [(mixed, row), (trainer, 0)])
        )


def test_graphs_outlive_a_failed_env_a_dropped_run_and_a_copied_one(monkeypatch):
    monkeypatch.setattr("packtune.hyperparameters.groups.stackable._SMALL_STEP", 0)
    faulty = {
        "env": probe("Faulty"),
        "env_config": {"fault": "raises", "at": 20, "victim": 3},
        "seeds": 3,
    }

    def survivors(graphs):
        trainer = trainer_for(tiny_replay("DQN", {"cuda_graphs": graphs}, **faulty))
        first, second, victim = (each.run for each in trainer.members)
        assert [list(trainer.iterate().failures) for _ in range(2)] == [[], [2]]
        trainer.drop([victim.key])
        trainer.copy_run(first.key, second)
        for _ in range(2):
            trainer.iterate()
        return {name: each[:2] for name, each in trainer.state.items()}

    recorded = survivors(graphs=True)
    monkeypatch.setattr(DQN, "has_usual_rounds", lambda _: False)
    assert_same(recorded, survivors(graphs=False))


@pytest.mark.parametrize("name", ["DQN", "TD3 on the host", "hindsight"])
@pytest.mark.long
def test_rounds_resume_exactly_with_graphs_on_or_off(tmp_path, name):
    spec, on = CASES[name][0] | {"seeds": 2}, "cuda_graphs=true"
    train(spec, tmp_path / "resumed", [on, "stop.iterations=2"])
    resumed = train(spec, tmp_path / "resumed", [on])
    assert set(resumed.runs["resumed"]) == {"exactly"}
    assert learnt(resumed).equals(learnt(train(spec, tmp_path / "whole")))


@pytest.mark.parametrize("method", ["draw_noise", "update", "learn"])
def test_a_subclass_with_rounds_of_its_own_is_obeyed(monkeypatch, method):
    calls = []

    def own(self, *arguments):
        calls.append(method)
        return getattr(DQN, method)(self, *arguments)

    subclass = type("Own", (DQN,), {method: own})
    engine = "packtune.engines.fused.engine.FusedEngine._implementation"
    monkeypatch.setattr(engine, lambda *_: subclass)
    trainer_for(tiny_replay("DQN", env=CARTPOLE)).iterate()
    assert len(calls) == 4


@pytest.mark.parametrize(("algorithm", "env"), [("DQN", CARTPOLE), ("TD3", PENDULUM)])
@pytest.mark.slow
@pytest.mark.long_except(f"DQN-{CARTPOLE}")
def test_rounds_run_on_the_meta_device(monkeypatch, algorithm, env):
    """A meta tensor holds no data: reading one raises, and so does mixing it with a CPU tensor."""
    brief = {"train_frequency": 2, "steps_per_iteration": 4, "n_step": 2}
    spec = tiny_replay(algorithm, brief | {"num_steps_sampled_before_learning_starts": 0}, env=env)
    on_cpu, meta = trainer_for(spec), torch.device("meta")
    learner = type(on_cpu.algorithm)(
        [on_cpu.algorithm.params], replace(on_cpu.algorithm.setup, device=meta)
    )
    source = choose_env_source(on_cpu.members[0].run, 1, StallWatch(60))
    state = {name: each.to(meta) for name, each in on_cpu.state.items()}
    monkeypatch.setattr(RoundLearning, "finish", lambda self: self._statistics)
    given = on_cpu.members, state, numbers_of(on_cpu.members, meta), PhaseClock(meta)
    statistics, outcomes = RoundSampler(learner, source).iterate(*given)
    assert (statistics.device, outcomes.rewards.device) == (meta, meta)
