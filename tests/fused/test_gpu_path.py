"""A GPU's code, run on the CPU: its streams, its tallies, its samplers and its look-ahead."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from packtune.engines.fused.algorithms.base import Rollout
from packtune.engines.fused.device import cpu_or_gpu
from packtune.engines.fused.draws import CountedDraws, split_mix
from packtune.engines.fused.envs.host_envs import HostEnvs
from packtune.engines.fused.episodes.summaries import Summariser
from packtune.engines.fused.members import Member
from packtune.engines.fused.reductions import IN_TORCH
from packtune.engines.fused.sampling.beside_gpu import CpuSampler, HalvedSampler
from packtune.engines.fused.sampling.in_torch import DeviceSampler, StepSampler
from packtune.engines.rllib.envs import EpisodeTally
from packtune.engines.seeding import Stream
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import fingerprints, learnt, probe, tiny, train, trainer_for

pytestmark = pytest.mark.usefixtures("gpu_path")
DRAWS = CountedDraws(torch.device("cpu"))
EAGER = {"compile": "eager"}
SCALED = {"normalize_observations": True, "normalize_rewards": True}
PONG = tiny(
    {"train_batch_size": 12, "minibatch_size": 12, "num_epochs": 1, "num_envs_per_env_runner": 3},
    env="ALE/Pong-v5",
)
PONG["params"] |= {"cnn_channels": [2, 2, 2], "cnn_hidden": 4}
del PONG["params"]["fcnet_hiddens"]


def members(seeds):
    return [Member(run) for run in prepare(tiny(seeds=seeds)).runs]


def test_the_streams_are_splitmix64():
    """The first outputs of the reference implementation for this seed."""
    bits = split_mix(torch.tensor(1234567), torch.arange(3)).numpy().view(np.uint64)
    assert bits.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize("kind", ["uniform", "normal", "shuffled"])
def test_a_draw_depends_on_the_seed_the_stream_and_the_iteration_alone(kind):
    draw, (first, second, third) = getattr(DRAWS, kind), members([5, 6, 7])
    together = draw([first, second, third], Stream.ACTIONS, 2, 50)
    assert torch.equal(draw([second], Stream.ACTIONS, 2, 50)[0], together[1])
    others = [together[0], draw([second], Stream.SHUFFLE, 2, 50)[0]]
    second.iterations += 1
    others.append(draw([second], Stream.ACTIONS, 2, 50)[0])
    assert all((each == together[1]).float().mean() < 0.1 for each in others)


def test_the_draws_have_their_distributions_and_neighbouring_seeds_are_unrelated():
    runs = members(4)
    uniform, normal = (f(runs, Stream.ACTIONS, 5000).numpy() for f in (DRAWS.uniform, DRAWS.normal))
    assert 0 <= uniform.min() <= uniform.max() < 1
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.01
    assert stats.kstest(normal.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(normal) - np.eye(4)).max() < 0.05
    orders = DRAWS.shuffled(runs, Stream.SHUFFLE, 600, 3).flatten(0, 1)
    found, counts = orders.unique(dim=0, return_counts=True)
    assert found.sort().values.tolist() == [[0, 1, 2]] * 6
    assert stats.chisquare(counts).pvalue > 0.01


@given(st.integers(0, 1000), st.lists(st.sampled_from([0, 0.02, 0.5, 1]), min_size=1, max_size=4))
def test_the_summariser_counts_the_episodes_that_a_plain_tally_does(seed, end_rates):
    """A rate of 1 after one of 0 gives more episodes than were copied back on a guess."""
    random, shape = torch.Generator().manual_seed(seed), (3, 20, 4)
    summariser, tally = Summariser(IN_TORCH, (), 4), EpisodeTally(3, 4)
    state = {n: torch.tensor(np.stack([x] * 3)) for n, x in summariser.initial_state().items()}
    for rate in end_rates:
        real = torch.rand(shape, generator=random) < 0.9
        done = (torch.rand(shape, generator=random) < rate) & real
        rewards = torch.randint(-8, 8, shape, generator=random) / 4 * real
        rollout = Rollout(None, None, None, rewards, done, done, real, {}, rewards)
        found = summariser.begin(state, rollout.outcomes, torch.zeros(3, 1), torch.ones(3, 2))()
        expected = tally.add(*(each.numpy().swapaxes(0, 1) for each in (rewards, done, real)))
        assert [each.tolist() for each in np.split(found.episodes, found.bounds[1:-1])] == expected
        assert found.steps.tolist() == real.sum(dim=(1, 2)).tolist()
        assert state["episode_returns"].tolist() == tally.returns.tolist()
        assert state["episode_lengths"].tolist() == tally.lengths.tolist()


def test_the_digest_of_weights_shows_one_bit_a_swap_and_what_is_not_finite():
    weights = torch.arange(1.0, 101).repeat(5, 1)
    weights[2].view(torch.int32)[77] ^= 1
    weights[3, :2] = torch.tensor([2, 1])
    weights[4, 50] = torch.inf
    digests = cpu_or_gpu.GpuDevice().weights_to_hash(weights)
    assert [torch.equal(digests[0], each) for each in digests] == [True, True, False, False, False]
    assert digests.isfinite().all(dim=1).tolist() == [True] * 4 + [False]


def test_a_stack_that_works_ahead_learns_and_saves_the_same(tmp_path, monkeypatch):
    """Its runs end at different iterations, and go on from the checkpoints of those."""
    more = {"lr_schedule": "exponential", "adaptive_gamma": True, "restore_best": True}
    spec = tiny(EAGER | SCALED | more | {"evaluation_interval": 2}, env="packtune/CartPole-v1")
    spec |= {"seeds": 4, "stop": {"steps": 490}}

    def in_two_launches(out):
        assert train(spec, out).runs["iterations"].nunique() > 1
        return train(spec, out, ["stop={iterations: 7}"])

    assert not trainer_for(spec).works_ahead
    plain = in_two_launches(tmp_path / "plain")
    monkeypatch.setattr(cpu_or_gpu, "AHEAD_FROM", 4)
    assert trainer_for(spec).works_ahead
    assert learnt(in_two_launches(tmp_path / "ahead")).equals(learnt(plain))
    assert learnt(train(spec, tmp_path / "whole", ["stop={iterations: 7}"])).equals(learnt(plain))
    for policy in (tmp_path / "plain").rglob("*.safetensors"):
        twin = tmp_path / "ahead" / policy.relative_to(tmp_path / "plain")
        assert twin.read_bytes()[-200:] == policy.read_bytes()[-200:]


def test_envs_on_the_host_are_never_stepped_ahead(monkeypatch):
    monkeypatch.setattr(cpu_or_gpu, "AHEAD_FROM", 1)
    assert not trainer_for(tiny(EAGER)).works_ahead


def test_a_run_that_moves_between_cpu_and_gpu_streams_says_so(tmp_path, monkeypatch):
    train(tiny(EAGER), tmp_path)
    monkeypatch.delenv("PACKTUNE_GPU_PATH")
    assert train(tiny(EAGER), tmp_path, ["stop.iterations=4"]).runs["resumed"].item() == "inexactly"


@pytest.mark.parametrize(
    ("spec", "sampler"),
    [
        (tiny(EAGER), CpuSampler),
        (tiny(EAGER | {"fcnet_hiddens": [512, 512]}), StepSampler),
        (tiny(EAGER | {"inference_precision": "bf16"}), StepSampler),
        (tiny(EAGER, env="packtune/CartPole-v1"), DeviceSampler),
    ],
    ids=["small net", "large net", "half precision", "torch env"],
)
def test_a_small_net_acts_on_the_cpu_beside_host_envs(spec, sampler):
    assert type(trainer_for(spec).sampler) is sampler


def test_acting_on_the_cpu_collects_what_acting_on_the_device_does(monkeypatch):
    spec = tiny(EAGER | SCALED, env=probe("HitTheMark"), seeds=2)
    on_cpu = trainer_for(spec)
    monkeypatch.setattr("packtune.hyperparameters.groups.stackable._SMALL_STEP", 0)
    on_device = trainer_for(spec)
    assert type(on_cpu.sampler) is not type(on_device.sampler)
    for _ in range(3):
        on_cpu.iterate(), on_device.iterate()
    torch.testing.assert_close(on_cpu.state, on_device.state)


@pytest.mark.slow
def test_atari_steps_in_halves_whose_actions_are_chosen_a_turn_early(monkeypatch):
    trainer, events = trainer_for(PONG), []
    assert type(trainer.sampler) is HalvedSampler
    step, act = HostEnvs.step, trainer.algorithm.act
    monkeypatch.setattr(
        HostEnvs, "step", lambda e, n, a: events.append(f"step {a.shape[1]}") or step(e, n, a)
    )
    trainer.algorithm.act = lambda n, seen, *more: (
        events.append(f"act {seen.observation.shape[1]}") or act(n, seen, *more)
    )
    rollout = trainer.sampler.collect(trainer.members, trainer.state)
    assert events[:6] == ["act 1", "act 2", "step 1", "act 1", "step 2", "act 2"]
    assert (rollout.observations.dtype, rollout.rewards.shape) == (torch.uint8, (1, 4, 3))
    assert torch.equal(rollout.observations[:, -1], trainer.state["observation"])
    trainer.close()


@pytest.mark.slow
@pytest.mark.long
def test_atari_in_halves_resumes_exactly(tmp_path):
    train(PONG, tmp_path / "resumed", ["stop.iterations=2"])
    resumed, whole = (train(PONG, tmp_path / name) for name in ("resumed", "whole"))
    assert fingerprints(resumed) == fingerprints(whole)
    assert resumed.runs[["steps", "resumed"]].to_numpy().tolist() == [[36, "exactly"]]
