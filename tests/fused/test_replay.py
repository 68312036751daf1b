"""What a replay buffer holds, how it grows, and how it is saved."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import analysis
from packtune.engines.fused.backends.updates import Round
from packtune.engines.fused.replay.buffers import Replay, Transitions
from packtune.engines.fused.replay.transitions import SingleSteps, transitions
from packtune.engines.fused.sampling.in_kernel import ReplayKernelSampler
from packtune.engines.fused.sampling.in_torch import StepSampler
from packtune.store.files.storage import Storage
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import fingerprints, tiny_replay, train, trainer_for, training_for

ENDS = st.lists(st.sampled_from(["", "", "terminated", "truncated"]), min_size=4, max_size=12)


@given(ends=ENDS, n=st.integers(1, 4))
def test_a_transition_sums_n_rewards_and_bootstraps_unless_it_terminated(ends, n):
    """Step t sees t, pays t + 1, and leads to t + 1/2."""
    times = torch.arange(len(ends)).float()[None, :, None]
    terminated, ended = (
        torch.tensor([[[f(e)] for e in ends]]) for f in ("terminated".__eq__, bool)
    )
    seen = times[..., None]
    steps = SingleSteps(
        seen, seen + 0.5, -seen, seen[..., :0], times + 1, terminated, ended, ~ended
    )
    found, real = transitions(steps, torch.tensor([[0.5]]), n)
    assert real[0].tolist() == [not each for each in ends[: len(ends) - n + 1]]
    for t in range(len(ends) - n + 1):
        last = next((k for k in range(t, t + n) if ends[k]), t + n - 1)
        reward = sum((k + 1) * 0.5 ** (k - t) for k in range(t, last + 1))
        discount = 0 if ends[last] == "terminated" else 0.5 ** (last + 1 - t)
        assert found.observations[0, t, :, 0].tolist() == [t, last + 0.5]
        assert found.table[0, t].tolist() == [-t, reward, discount]


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_the_buffer_holds_no_reset_step_and_each_episodes_own_last_observation(mode, n):
    params = {"n_step": n, "gamma": 0.5, "replay_capacity": 999, "steps_per_iteration": 60}
    env = {"env": "tests.replay_envs:Counts"}
    if mode:
        env = {"env": "tests.replay_envs:counters", "env_config": {"mode": mode}}
    trainer = trainer_for(tiny_replay("DQN", params, **env))
    (result,) = trainer.iterate().values()
    count, stored = trainer.members[0].stored, trainer.algorithm.replay.stored
    assert result.steps - 2 * (n - 1) <= count <= result.steps
    rows = torch.cat([stored.observations[0, :count, :, 0], stored.table[0, :count, 1:]], dim=1)
    # The observation, the next one, the reward and the discount. Nothing reads one that terminates.
    rows[rows[:, 3] == 0, 1] = 12
    expected = {
        1: {(0, 1, 1, 0.5), (1, 2, 1, 0.5), (2, 3, 1, 0.5), (10, 11, 1, 0.5), (11, 12, 1, 0)},
        2: {(0, 2, 1.5, 0.25), (1, 3, 1.5, 0.25), (2, 3, 1, 0.5), (10, 12, 1.5, 0), (11, 12, 1, 0)},
    }
    assert set(map(tuple, rows.tolist())) == expected[n]


@pytest.mark.parametrize(
    ("algorithm", "env", "params"),
    [
        ("DQN", "Taxi-v3", {"action_mask": True, "clip_rewards": True, "reward_scale": 0.3}),
        ("DQN", "CartPole-v1", {"num_envs_per_env_runner": 260, "steps_per_iteration": 1500}),
        ("SAC", "Reacher-v5", {"steps_per_iteration": 60, "gamma": 0.7}),
        ("TD3", "Pendulum-v1", {"exploration_noise": 2, "reward_scale": 2}),
    ],
)
def test_the_kernel_explores_and_stores_as_torch_does(algorithm, env, params):
    kernel, eager = (
        trainer_for(tiny_replay(algorithm, params | {"compile": mode}, env=env, seeds=2))
        for mode in ("auto", "eager")
    )
    assert [type(each.sampler) for each in (kernel, eager)] == [ReplayKernelSampler, StepSampler]
    for _ in range(3):
        ours, theirs = (
            [(each.steps, len(each.episodes)) for each in trainer.iterate().values()]
            for trainer in (kernel, eager)
        )
        assert ours == theirs
    stored = [each.algorithm.replay.stored for each in (kernel, eager)]
    torch.testing.assert_close(*stored, rtol=1e-3, atol=1e-3)


@given(capacity=st.integers(1, 3000), counts=st.lists(st.integers(1, 900), min_size=1, max_size=6))
def test_a_ring_keeps_each_runs_latest_steps_and_grows_as_it_fills(capacity, counts):
    def empty():
        return Replay(capacity, Transitions(torch.empty(3, 0, 2, 1), torch.empty(3, 0, 1)))

    replay, members = empty(), [SimpleNamespace(slot=slot, stored=0) for slot in (2, 0)]
    given_so_far, drawn = [[], []], np.random.default_rng(0)
    for count in counts:
        values, real = drawn.random((2, count, 1), np.float32), drawn.random((2, count)) < 0.8
        table = torch.from_numpy(values)
        replay.add(members, Transitions(table[:, :, None].expand(-1, -1, 2, -1), table), real)
        for kept, own, is_real in zip(given_so_far, values, real, strict=True):
            kept += own[is_real, 0].tolist()
    assert replay.rows <= min(capacity, 2 * max(1024, *map(len, given_so_far)) + 1)
    numbers = torch.arange(3000).expand(2, 1, -1)
    picks = Round(replay.stored, replay.spans(members), numbers, None, None, ()).picks()
    for member, kept, rows in zip(members, given_so_far, picks, strict=True):
        if kept:
            assert set(replay.stored.table.flatten()[rows[0]].tolist()) == set(kept[-capacity:])
            (other := empty()).restore(SimpleNamespace(slot=1), replay.saved(member))
            assert torch.equal(
                other.stored.table[1], replay.stored.table[member.slot, : other.rows]
            )


def parts_in(out):
    return sorted(out.glob("checkpoints/*.replay/*"), key=lambda p: int(p.name.split("-")[0]))


def test_a_checkpoint_writes_only_what_the_buffer_gained(tmp_path, monkeypatch):
    written, write = [], Storage.write

    def noting(self, name, content, flush=True):
        written.append((name, len(content)))
        write(self, name, content, flush)

    monkeypatch.setattr(Storage, "write", noting)
    spec = tiny_replay("SAC", {"replay_capacity": 240}, recovery={"checkpoint_seconds": 0})
    train(spec, tmp_path, ["stop.iterations=10"])
    train(spec, tmp_path, ["stop.iterations=15"])
    sizes = [size for name, size in written if ".replay/" in name]
    assert (len(sizes), max(sizes) - min(sizes) < 8) == (15, True)
    ranges = [tuple(map(int, part.name.split("-")[:2])) for part in parts_in(tmp_path)]
    assert ranges == [(first, first + 24) for first in range(120, 360, 24)]


@pytest.mark.parametrize("survives", [0, 1])
def test_a_kill_while_saving_leaves_the_checkpoint_before(tmp_path, monkeypatch, survives):
    spec, write, calls = tiny_replay("DQN", stop={"iterations": 7}), Storage.write, []
    train(spec, tmp_path / "killed", ["stop.iterations=3"])

    def dying(self, name, content, flush=True):
        calls.extend([name] * name.startswith("checkpoints/"))
        if len(calls) > survives:
            raise KeyboardInterrupt
        write(self, name, content, flush)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Storage, "write", dying)
        train(spec, tmp_path / "killed", ["stop.iterations=6"])
    resumed = train(spec, tmp_path / "killed")
    assert resumed.runs["resumed"].item() == "exactly"
    assert fingerprints(resumed) == fingerprints(train(spec, tmp_path / "whole"))
    assert len(parts_in(tmp_path / "killed")) == 1


@pytest.mark.parametrize("damage", ["cut", "deleted"])
def test_a_damaged_part_is_named_and_its_run_starts_over(tmp_path, damage):
    spec, out = tiny_replay("TD3"), tmp_path / "damaged"
    train(spec, out, ["stop.iterations=2"])
    (part,) = parts_in(out)
    part.write_bytes(part.read_bytes()[:-9]) if damage == "cut" else part.unlink()
    again = train(spec, out)
    (note,) = again.runs["notes"].item()
    assert (part.name in note, note.endswith("so it started over")) == (True, True)
    assert fingerprints(again) == fingerprints(train(spec, tmp_path / "whole"))


def test_a_buffer_past_the_disk_allowance_is_warned_of_and_not_written(tmp_path):
    spec = tiny_replay("SAC", {"replay_capacity": 10**6}, recovery={"checkpoint_disk": "1MiB"})
    assert "the replay buffer takes up to" in prepare(spec).warnings[0]
    training = training_for(spec, tmp_path)
    object.__setattr__(training._trial_spec, "allowance", 2000)
    training.advance(float("inf"))
    assert "its checkpoint was not kept" in analysis.load(tmp_path).runs["notes"].item()[-1]
    assert not list(tmp_path.glob("checkpoints/*"))
