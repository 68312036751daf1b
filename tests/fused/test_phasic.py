"""Phasic policy gradient, and the options that come with its recipe."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtune.engines.fused.algorithms.ppg import PPG, augment
from packtune.engines.fused.algorithms.rewards import shaped_rewards
from packtune.engines.fused.episodes.hooks import AdaptiveGamma, RestoreBest
from packtune.engines.fused.members import Member
from packtune.engines.trainer import Allocation
from packtune.hyperparameters.algorithms.ppg import PPGParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.sweeps.preparation.preparing import prepare
from packtune.worker.jobs import Job, TrialSpec
from packtune.worker.measuring import Measuring
from tests.fused.each_number import numbers_of
from tests.helpers import fingerprints, learnt, probe, tiny, tiny_ppg, train, trainer_for

CNN = {"model": "impala_cnn", "cnn_channels": [4], "cnn_hidden": 16}
SPECS = {
    "shared": tiny_ppg(),
    "separate": tiny_ppg({"vf_share_layers": False}, env="Pendulum-v1"),
    "CNN": tiny_ppg(CNN, env=probe("Beacon")),
}


def test_the_schedule_of_skips_and_phases(tmp_path):
    params = {"skips": 2, "n_pi": 3, "num_retunes": 2}
    kept = [i for i in range(15) if PPGParams(params).keeps_batch(i)]
    assert kept == [2, 3, 4, 7, 8, 9]
    history = train(tiny_ppg(params, stop={"iterations": 15}), tmp_path).history
    assert list(history["iteration"][history["aux_loss"].notna()]) == [5, 10]


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.slow
def test_the_auxiliary_phase_lowers_both_value_errors_and_keeps_the_policy(spec):
    overrides = [
        "n_pi=3",
        "skips=0",
        "retune_epochs=12",
        "normalize_rewards=true",
        "aux_lr=5e-3",
        "value_lr=5e-3",
    ]
    trainer, errors = trainer_for(spec, overrides), []
    descent = trainer.algorithm.auxiliary_descent
    step = descent.step
    descent.step = lambda *given: errors.append(step(*given)) or errors[-1]
    for _ in range(3):
        (progress,) = trainer.iterate().values()
    _, first_kl, first_auxiliary, first_true = errors[0][0].tolist()
    last = progress.statistics
    assert len(errors) == 12 * 6
    assert abs(first_kl) < 1e-6 < last["aux_kl"] < 0.02
    assert last["aux_vf_loss"] < 0.7 * first_auxiliary
    assert last["aux_true_vf_loss"] < 0.7 * first_true


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_the_true_value_trains_its_own_weights_alone(spec):
    trainer = trainer_for(spec)
    model, weights = trainer.algorithm.net, trainer.state["weights"].requires_grad_()
    heads = model.forward(weights, trainer.state["observation"])

    def moved(output):
        return torch.autograd.grad(output.sum(), weights, retain_graph=True)[0][0] != 0

    own = model.value_weights()
    assert moved(heads.values)[own].any()
    assert not moved(heads.values)[~own].any()
    assert not (moved(heads.outputs) | moved(heads.auxiliary_values))[own].any()
    assert (moved(heads.outputs) & moved(heads.auxiliary_values)).any(), "they share features"


@pytest.mark.parametrize(
    ("optimizers", "steps", "rates"),
    [
        ("separate", {"": 6, "value_": 14, "aux_": 8}, {"": 1e-3, "value_": 0.02, "aux_": 0.03}),
        ("same_lr", {"": 6, "value_": 14, "aux_": 8}, dict.fromkeys(["", "value_", "aux_"], 1e-3)),
        ("single", {"": 14}, {"": 1e-3}),
    ],
)
def test_which_adam_takes_which_steps(optimizers, steps, rates):
    params = {"optimizers": optimizers, "value_lr": 0.02, "aux_lr": 0.03, "num_epochs": 1}
    trainer = trainer_for(tiny_ppg(params))
    for _ in range(3):
        trainer.iterate()
    corrections = {
        n[:-7]: each.item() for n, each in trainer.state.items() if n.endswith("weight1")
    }
    assert corrections == pytest.approx({name: 1 - 0.9**count for name, count in steps.items()})
    descents = trainer.algorithm.descent, trainer.algorithm.auxiliary_descent
    groups = [group for descent in descents for group in descent.optimiser.groups]
    assert {each.prefix: getattr(trainer.algorithm.params, each.rate) for each in groups} == rates


def test_each_adam_moves_its_weights_at_its_own_rate():
    """Adam's first step moves every weight that has a gradient by its rate."""
    trainer = trainer_for(tiny_ppg({"value_lr": 0.02, "num_epochs": 1, "updates_per_batch": 1}))
    before, own = trainer.state["weights"].clone(), trainer.algorithm.net.value_weights()
    trainer.iterate()
    moved = (trainer.state["weights"] - before)[0].abs()
    assert [moved[~own].max().item(), moved[own].max().item()] == pytest.approx([1e-3, 0.02], 1e-3)


def gradients_of_each_phase(params):
    """What Adam is given in the one step of each phase. Its first mean is a tenth of that."""
    one_step = {"updates_per_batch": 1, "num_epochs": 1, "skips": 0, "n_pi": 1, "retune_epochs": 1}
    trainer = trainer_for(tiny_ppg(one_step | {"aux_minibatch_size": 128} | params))
    descent, value_means = trainer.algorithm.auxiliary_descent, []
    step = descent.step
    descent.step = lambda *given: (
        value_means.append(trainer.state["value_mean"].clone()) or step(*given)
    )
    (result,) = trainer.iterate().values()
    state, (first,) = trainer.state, value_means
    means = state["mean"] + first, state["aux_mean"] + state["value_mean"] - 0.9 * first
    return (
        [10 * each[0] for each in means],
        result.statistics,
        trainer.algorithm.net.value_weights(),
    )


def test_gradient_clipping_is_applied_in_both_phases():
    free, clipped = (gradients_of_each_phase({"grad_clip": limit})[0] for limit in (None, 0.01))
    assert min(each.norm().item() for each in free) > 1
    assert [each.norm().item() for each in clipped] == pytest.approx([0.01, 0.01], rel=1e-3)


def test_value_clipping_is_applied_in_both_phases():
    """Every error is above so low a cap, so each loss equals it and no value head learns."""
    losses = ("vf_loss", "aux_vf_loss", "aux_true_vf_loss")
    gradients, statistics, of_value = gradients_of_each_phase({"vf_clip_param": 1e-6})
    assert [statistics[name] for name in losses] == pytest.approx([1e-6] * 3)
    assert not any(each[of_value].any() for each in gradients)
    gradients, statistics, _ = gradients_of_each_phase({"vf_clip_param": None})
    assert min(statistics[name] for name in losses) > 1
    assert all(each[of_value].any() for each in gradients)


def test_precision_is_switched_for_each_phase():
    trainer = trainer_for(tiny_ppg({"aux_precision": "fp16-mixed"}))
    for _ in range(3):
        trainer.iterate()
    phases = trainer.algorithm.descent, trainer.algorithm.auxiliary_descent
    assert [each.computed_in for each in phases] == [torch.float32, torch.float16]
    assert trainer.state["scale"].item() == 1 < trainer.state["aux_scale"].item()


def test_measuring_a_shape_includes_its_auxiliary_phase(monkeypatch):
    phases, retune = [], PPG._retune
    monkeypatch.setattr(PPG, "_retune", lambda *given: phases.append(1) or retune(*given))
    prepared = prepare(tiny_ppg({"n_pi": 16}))
    job = Job(prepared.runs[0], prepared.spec.stop)
    measuring = Measuring(TrialSpec((job,), Allocation(), "", prepared.spec.recovery, 0))
    while not measuring.done:
        measuring.advance(0)
    assert len(phases) == 3


def test_minibatches_of_whole_rollouts_and_their_accumulation():
    spec = tiny_ppg({"aux_sampling": "rollouts", "aux_minibatch_size": 32, "aux_accumulation": 2})
    steps = trainer_for(spec).algorithm.auxiliary_minibatches(Member(prepare(spec).runs[0]))
    assert sorted(np.concatenate(steps)) == list(range(256))
    assert [len(rows) for rows in steps] == [64] * 4
    assert all((np.diff(rows.reshape(2, 32)) == 4).all() for rows in steps), "one env, in order"


@pytest.mark.parametrize("shape", [(16, 16, 3), (3, 16, 16)])
def test_a_third_is_cropped_and_a_third_is_cut_out(shape):
    images = np.full((900, 768), 7, np.uint8)
    augment(images, EnvFacts(768, "discrete", 2, shape=shape, uint8=True), np.random.default_rng(0))
    changed = (images != 7).any(axis=1)
    cropped = changed & np.isin(images, (0, 7)).all(axis=1)
    # One crop in nine is the middle one, which changes nothing.
    assert [cropped.mean(), (changed & ~cropped).mean()] == pytest.approx([8 / 27, 1 / 3], abs=0.04)
    assert (images == 7).mean(axis=1).min() >= 1 - (3 / 8) ** 2


@pytest.mark.parametrize(
    ("params", "returns", "rewards"),
    [
        ({}, [0, 1, 0, 1], [0, 2, 0, 0, 2]),
        ({"reset_returns": False}, [0, 1, 0.5, 1.25], [0, 2.083, 0, 0, 2.083]),
        ({"normalized_reward_limit": 1.5, "reward_scale": 3}, [0, 1, 0, 1], [0, 4.5, 0, 0, 4.5]),
    ],
)
def test_the_reward_normaliser(params, returns, rewards):
    """Two episodes with the rewards 0 and 1 and a reset between them, at gamma 0.5."""
    shape = {"num_envs_per_env_runner": 1, "train_batch_size": 5, "normalize_rewards": True}
    spec = tiny_ppg(
        shape | {"gamma": 0.5} | params, env=probe("Corridor"), env_config={"length": 2}
    )
    trainer, members = trainer_for(spec), [Member(prepare(spec).runs[0])]
    rollout = trainer.sampler.collect(trainer.members, trainer.state)
    found = shaped_rewards(
        trainer.algorithm.params, trainer.state, rollout, numbers_of(members, torch.device("cpu"))
    )
    assert trainer.state["reward_moments"][0, 2].item() == pytest.approx(np.var(returns), 1e-3)
    assert found.flatten().tolist() == pytest.approx(rewards, 1e-3)


def followed_by(hook, **params):
    params = SimpleNamespace(**params)
    return SimpleNamespace(params=params, experience=hook.initial_experience(params))


def test_gamma_moves_towards_the_horizon_of_the_best_episodes():
    """The 80th percentile of 10, 20, ..., 60 is 50, so the target is 1 - 1 / 150."""
    episodes = [(3.0, 999), *[(5.0, length) for length in range(10, 70, 10)], (4.0, 999)]
    hook, moved = AdaptiveGamma(), pytest.approx(0.98 * 0.9 + 0.02 * (1 - 1 / 150))
    for max_return, gamma in [(5.0, moved), (None, moved), (6.0, 0.9)]:
        member = followed_by(hook, gamma=0.9, max_return=max_return)
        hook.after_iteration(member, episodes, {}, 0)
        assert member.experience["gamma"] == gamma


@given(st.lists(st.lists(st.integers(-5, 5), max_size=120), max_size=6))
def test_the_best_score_is_the_highest_mean_of_a_full_window(iterations):
    hook, seen, means = RestoreBest(), [], []
    member = followed_by(hook)
    for returns in iterations:
        hook.before_iteration([member], {}, {})
        hook.after_iteration(member, [(each, 1) for each in returns], {}, 0)
        seen += returns
        means += [sum(seen[-100:]) / 100] * (len(seen) >= 100)
    assert member.experience["best_score"] == max(means, default=None)


def test_the_adapted_gamma_is_the_one_that_trains(tmp_path):
    spec = tiny_ppg(
        {"gamma": 0.9, "adaptive_gamma": {"grid": [False, True]}},
        env=probe("Corridor"),
        env_config={"length": 2},
    )
    history = train(spec, tmp_path).history
    first = 0.98 * 0.9 + 0.02 * 5 / 6
    assert list(history["discount"].dropna()) == pytest.approx(
        [0.9, first, 0.98 * first + 0.02 * 5 / 6]
    )
    assert list(history.groupby("iteration")["weights_hash"].nunique()) == [1, 2, 2]


def test_the_weights_that_played_best_are_the_finished_runs_policy(tmp_path):
    def finished(name, iterations, restore):
        params = {"restore_best": restore, "lr": 0.01, "train_batch_size": 256}
        spec = tiny(params, env=probe("Fading"), env_config={"good": 4 * 32})
        sweep = train(spec, tmp_path / name, [f"stop.iterations={iterations}"])
        policy = safetensors.numpy.load_file(next((tmp_path / name / "policies").iterdir()))
        return sweep.history, {name: each.tolist() for name, each in policy.items()}

    history, restored = finished("restored", 8, True)
    assert history["score"].idxmax() == 3
    assert history["best_score"].iloc[-1] == history["score"].max() > history["score"].iloc[-1]
    assert restored == finished("third", 3, False)[1] != finished("last", 8, False)[1]


@pytest.mark.parametrize(
    "spec",
    [
        tiny_ppg({"optimizers": "single", "aux_precision": "fp16-mixed"}),
        tiny_ppg(CNN | {"augment": True, "aux_sampling": "rollouts"}, env=probe("Beacon")),
    ],
    ids=["MLP", "CNN"],
)
@pytest.mark.slow
@pytest.mark.long_except("MLP")
def test_a_checkpoint_taken_mid_buffer_resumes_exactly(tmp_path, spec):
    stateful = [f"{name}=true" for name in ("normalize_rewards", "adaptive_gamma", "restore_best")]
    stateful += ["lr_schedule=exponential", "train_batch_size=256"]
    whole = train(spec, tmp_path / "whole", [*stateful, "seeds=2", "stop.iterations=7"])
    train(spec, tmp_path / "cut", [*stateful, "seeds=[2]", "stop.iterations=5"])
    (checkpoint,) = (tmp_path / "cut" / "checkpoints").iterdir()
    assert len(pickle.loads(checkpoint.read_bytes())["engine"]["buffer"]) == 1
    resumed = train(spec, tmp_path / "cut", [*stateful, "seeds=2", "stop.iterations=7"])
    assert learnt(resumed).equals(learnt(whole))
    for policy in (tmp_path / "whole" / "policies").iterdir():
        assert policy.read_bytes() == (tmp_path / "cut" / "policies" / policy.name).read_bytes()


def test_a_run_is_the_same_in_any_stack(tmp_path):
    spec = tiny_ppg({"aux_minibatch_size": 50, "aux_accumulation": 2, "max_minibatch_size": 30})
    five = fingerprints(train(spec, tmp_path / "five", ["seeds=5"]))
    assert fingerprints(train(spec, tmp_path / "one", ["seeds=[4]"])).items() < five.items()
