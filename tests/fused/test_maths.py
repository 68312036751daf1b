import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtune.engines.fused import normalisers
from packtune.engines.fused.algorithms.advantages import advantages, standardised
from packtune.engines.fused.algorithms.ppo import adapted_kl_coeff
from packtune.engines.fused.backends.optimiser import AdamGroup, Optimiser
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.distributions import Categorical
from packtune.engines.fused.numbers import numbers_class
from packtune.engines.precision import FIRST_SCALE, STEPS_TO_GROW
from packtune.engines.rllib.envs import EpisodeTally
from packtune.hyperparameters.algorithms.ppo import PPOParams
from packtune.sweeps.preparation.preparing import prepare
from tests.fused.each_number import numbers_of
from tests.helpers import tiny

SEEDS = st.integers(0, 2**31)


def column(*values):
    return torch.tensor(values)[None, :, None]


def state_for(optimiser, weights):
    state = optimiser.initial_state(weights.shape[1])
    return {"weights": weights} | {
        n: torch.tensor(v).repeat(len(weights), 1) for n, v in state.items()
    }


def numbers(**given):
    kind = numbers_class(PPOParams)
    return kind(*(column(*given.get(name, [0.0, 0.0]))[0] for name in kind._fields))


def value_at(member, name):
    return getattr(numbers_of([member], torch.device("cpu")), name).item()


@pytest.mark.parametrize(("terminated", "expected"), [(True, [1.0, 0.0]), (False, [2.0, 4.0])])
def test_only_a_truncation_bootstraps_and_nothing_crosses_a_reset(terminated, expected):
    """The episode ends at step 1, whose error is 2 + 0.5 x 8 - 2 = 4, or 0 if it terminated."""
    half = torch.tensor([[0.5]])
    found = advantages(
        rewards=column(1.0, 2.0, 0.0, 100.0),
        values=column(1.0, 2.0, 8.0, 50.0, 70.0),
        terminated=column(False, terminated, False, False),
        done=column(False, True, False, False),
        gamma=half,
        lambda_=half,
    )
    assert found[0, :2, 0].tolist() == expected


@given(SEEDS, st.floats(0, 1))
def test_with_lambda_1_advantage_plus_value_is_the_discounted_return(seed, gamma):
    rewards, values = np.random.default_rng(seed).normal(size=(2, 7))
    never = column(*[False] * 6)
    found = advantages(
        column(*rewards[:6]), column(*values), never, never, column(gamma)[0], column(1.0)[0]
    )
    expected = sum(gamma**t * rewards[t] for t in range(6)) + gamma**6 * values[6]
    assert found[0, 0, 0].item() + values[0] == pytest.approx(expected, abs=1e-5)


def test_standardising_ignores_reset_steps():
    found = standardised(torch.tensor([[1.0, 3.0, 900.0]]), torch.tensor([[1.0, 1.0, 0.0]]))
    assert found.tolist() == [[-1, 1, 0]]


@given(SEEDS)
def test_each_run_has_torchs_adam_and_clipping_at_its_own_rate_limit_epsilon_and_decay(seed):
    torch.manual_seed(seed)
    rates, limits = [0.1, 0.003], [0.5, float("inf")]
    epsilons, decays = [1e-8, 0.1], [0.3, 0.0]
    own = numbers(lr=rates, grad_clip=limits, adam_epsilon=epsilons, weight_decay=decays)
    weights, optimiser = torch.randn(2, 64), Optimiser([AdamGroup()])
    state = state_for(optimiser, weights)
    references = [torch.nn.Parameter(row.clone()) for row in weights]
    optimisers = [
        torch.optim.Adam([p], lr, eps=eps, weight_decay=decay)
        for p, lr, eps, decay in zip(references, rates, epsilons, decays, strict=True)
    ]
    for gradient in torch.randn(5, 2, 64):
        optimiser.step(state, gradient, own)
        for run, parameter in enumerate(references):
            parameter.grad = gradient[run].clone()
            torch.nn.utils.clip_grad_norm_([parameter], min(limits[run], 1e9))
            optimisers[run].step()
    torch.testing.assert_close(weights, torch.stack(references).detach(), atol=1e-4, rtol=0)


def test_gradients_are_unscaled_before_clipping_and_an_overflow_skips_one_run():
    weights, optimiser = torch.zeros(2, 64), Optimiser([AdamGroup()], scaled=True)
    state = state_for(optimiser, weights)
    adam = AdamGroup().adam(state)
    state["streak"][0] = STEPS_TO_GROW - 1
    gradient = torch.full((2, 64), FIRST_SCALE)
    gradient[1, 3] = torch.inf
    optimiser.step(state, gradient, numbers(lr=[1.0, 1.0], grad_clip=[4.0, 4.0]))
    # The true gradient has norm 8, so clipping halves it; Adam's mean is a tenth of that.
    torch.testing.assert_close(adam.mean[0], torch.full((64,), 0.05))
    assert not any(each[1].any() for each in (weights, adam.mean, adam.square, adam.weight1))
    assert state["scale"][:, 0].tolist() == [2 * FIRST_SCALE, FIRST_SCALE / 2]


def test_the_kl_coefficient_follows_rllibs_rule():
    found = adapted_kl_coeff(torch.ones(3), torch.tensor([0.021, 0.01, 0.004]), torch.tensor(0.01))
    assert found.tolist() == [1.5, 1, 0.5]


def test_a_schedule_falls_to_its_final_value_and_stays():
    spec = tiny({"lr": 1.0, "lr_schedule": "linear", "final_lr": 0.2}, stop={"steps": 100})
    run = prepare(spec).runs[0]
    rates = [value_at(Member(run, steps=at), "lr") for at in (0, 50, 100, 900)]
    assert rates == pytest.approx([1, 0.6, 0.2, 0.2])


def test_an_exponential_schedule_counts_iterations():
    run = prepare(tiny({"lr": 1.0, "lr_schedule": "exponential", "lr_decay": 0.5})).runs[0]
    assert [value_at(Member(run, iterations=at), "lr") for at in (0, 1, 3)] == [1, 0.5, 0.125]


def test_sampled_actions_follow_the_softmax():
    distribution, noise = (
        Categorical(3),
        np.random.default_rng(0).random((1, 3, 40_000), np.float32),
    )
    logits = column(0.1, 0.2, 0.7).log()
    actions = distribution.sample(logits, distribution.shape_noise(torch.from_numpy(noise)))
    np.testing.assert_allclose(actions.flatten().bincount() / 40_000, [0.1, 0.2, 0.7], atol=0.01)


@given(SEEDS, st.integers(1, 5))
def test_running_moments_equal_those_of_all_samples(seed, pieces):
    samples = np.random.default_rng(seed).normal(5, 3, size=(1, 2, 20 * pieces))
    moments = torch.tensor(normalisers.initial_moments(2))[None]
    for piece in torch.tensor(samples).chunk(pieces, dim=2):
        normalisers.add_to_moments(moments, piece)
    np.testing.assert_allclose(moments[0, 1:], [samples[0].mean(1), samples[0].var(1)], rtol=1e-3)


def test_rewards_are_divided_by_the_deviation_of_the_discounted_return():
    """With gamma 0.5 the returns are 2, 5, a reset, and 8: their variance is 6."""
    moments, returns = torch.tensor(normalisers.initial_moments(1))[None], torch.zeros(1, 1)
    rewards, done = column(2.0, 4.0, 0.0, 8.0), column(False, True, False, False)
    real = column(True, True, False, True)
    found = normalisers.normalised_rewards(moments, returns, rewards, done, real, column(0.5)[0])
    torch.testing.assert_close(found, rewards / 6**0.5, rtol=1e-3, atol=0)
    assert returns.item() == 8


def test_episodes_span_batches_and_leave_out_the_reset_step():
    tally = EpisodeTally(1, 1)

    def add(*steps):
        return tally.add(*(np.array(each)[:, None, None] for each in zip(*steps, strict=True)))

    assert add((1.0, False, True), (2.0, True, True), (9.0, False, False), (4.0, False, True)) == [
        [(3.0, 2)]
    ]
    assert add((0.5, True, True)) == [[(4.5, 2)]]
