"""A user's losses: what they are given, that they keep a run's bits, and their errors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import packtune
from packtune.engines.base import start_trainer
from packtune.engines.fused.algorithms.own_losses import calling
from packtune.engines.fused.algorithms.own_losses.ppo_batch import real_rows
from packtune.engines.fused.algorithms.ppo import PPO
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.nets.base import Heads
from packtune.engines.fused.nets.distributions import ILLEGAL
from packtune.engines.fused.numbers import numbers_class
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.extending import own_algorithms
from tests.fused.each_number import numbers_of
from tests.helpers import tiny, tiny_replay, train, trainer_for, written

CPU, META = torch.device("cpu"), torch.device("meta")
ODD = {"train_batch_size": 99, "minibatch_size": 33, "num_envs_per_env_runner": 3, "num_epochs": 1}
WEIGHTS = {"weight": {"grid": [0.3, 0, 0.2, 0.1, 0.5]}}


def built_in(name):
    return next((each for each in ("DQN", "SAC", "TD3") if name.endswith(each)), "PPO")


def usual(name, params=None, **keys):
    base = built_in(name)
    return tiny(params, **keys) if base == "PPO" else tiny_replay(base, params, **keys)


def own(name, params=None, **keys):
    return usual(name, params, **keys) | {"algorithm": f"{own_algorithms.__name__}:{name}"}


def started(runs, saved=None):
    return start_trainer(runs, Allocation(), saved or {}, StallWatch(60))


def trained(trainer, iterations):
    """Each run's weights and losses."""
    for _ in range(iterations):
        results = trainer.iterate()
    return {
        key: (each.weights.tobytes(), {n: x for n, x in each.statistics.items() if "loss" in n})
        for key, each in results.items()
    }


def test_a_reset_becomes_a_repeat_of_the_real_step_before_it():
    rows, has_samples = real_rows(torch.tensor([[0.0, 1, 0, 0, 1, 0], [1] * 6, [0] * 6]))
    assert rows[:2].tolist() == [[4, 1, 1, 1, 4, 4], [0, 1, 2, 3, 4, 5]]
    assert has_samples.tolist() == [1, 1, 0]


def test_a_term_and_its_gradient_are_those_worked_out_by_hand():
    """The second sample is a reset, an action of the third is masked, and the last run has none."""
    spec = own("SmallLogits", {"weight": {"grid": [3, 0.5, 1]}, "action_mask": True})
    trainer = trainer_for(spec | {"env": written("Menu")})
    logits = torch.zeros(3, 6, 3)
    logits[:, 0], logits[:, 1] = torch.tensor([1.0, 1e6, 2]), torch.tensor([0.0, 1e6, -3])
    table = torch.ones(3, 17, 3)
    table[:, 7, 2], table[:, -1, 1], table[2, -1] = ILLEGAL, 0, 0
    heads = Heads(logits.requires_grad_(), torch.zeros(3, 3, requires_grad=True))

    term = trainer.algorithm.backend.workload.extra_loss
    loss, statistics = term(heads, table, numbers_of(trainer.members, CPU))

    mean = (1 + 1 + 4 + 9) / 18
    assert loss.tolist() == statistics[:, 0].tolist() == pytest.approx([3 * mean, mean / 2, 0])
    (gradient,) = torch.autograd.grad(loss.sum(), logits)
    by_hand = torch.tensor([[2.0 * 2 * 1, 0, 2 * 2], [0, 0, 2 * -3]]) / 18
    torch.testing.assert_close(
        gradient[:, :2], torch.stack([3 * by_hand, by_hand / 2, 0 * by_hand])
    )


@pytest.mark.parametrize(
    ("name", "params", "keys"),
    [
        ("RewrittenPPO", {}, {"env": "packtune/Pendulum-v1"}),
        ("RewrittenPPO", {"free_log_std": True}, {"env": "Pendulum-v1"}),
        ("RewrittenPPO", {"use_lstm": True, "lstm_cell_size": 8}, {"env": "Acrobot-v1"}),
        ("RewrittenDQN", {"double_q": False, "n_step": 2}, {}),
        ("RewrittenSAC", {"initial_alpha": 0.5, "actor_lr": 0.01}, {}),
        ("RewrittenTD3", {}, {}),
    ],
)
def test_a_loss_written_from_the_batch_trains_as_the_usual_one(name, params, keys):
    """No episode of these ends in a reset step, of which the batch would hold a repeat."""
    params = params | {"compile": "eager", "adam_epsilon": 1e-3}
    params |= {"entropy_coeff": 0.1, "clip_param": 0.01} if name == "RewrittenPPO" else {}
    theirs, ours = (trainer_for(make(name, params, seeds=2, **keys)) for make in (own, usual))
    first = ours.state["weights"].clone()
    found, expected = (list(trained(each, 3).values()) for each in (theirs, ours))

    for (_, losses), (_, usual_losses) in zip(found, expected, strict=True):
        assert losses == pytest.approx(usual_losses, rel=1e-3, abs=1e-6)
    moved = (ours.state["weights"] - first).abs().max()
    assert (theirs.state["weights"] - ours.state["weights"]).abs().max() < moved / 1000


def batches_of(spec, method="extra_loss"):
    """Every field of the first batch that a run's loss gets."""
    batches = []

    def record(self, batch):
        batches.append({name: getattr(batch, name).detach() for name in dir(batch)})
        return 0

    base = getattr(packtune, spec.get("algorithm", "PPO"))
    trainer = trainer_for(spec | {"algorithm": type("Recording", (base,), {method: record})})
    batches.clear()
    trained(trainer, 2)
    return batches[0]


def test_the_batch_of_a_masked_env_holds_its_steps_and_no_resets():
    batch = batches_of(tiny({"action_mask": True, "gamma": 0}, env=written("Menu")))
    taken = batch["actions"][:, None]
    assert batch["action_mask"].sum(1).tolist() == [2] * 64
    assert batch["logits"].abs().max() < 10
    assert torch.equal(batch["probs"] > 0, batch["action_mask"])
    torch.testing.assert_close(batch["probs"].gather(1, taken)[:, 0].log(), batch["log_probs"])
    # An action earns the price that was shown for it.
    torch.testing.assert_close(batch["observations"].gather(1, taken)[:, 0], batch["returns"])


def test_mixed_actions_are_their_choices_and_then_their_axes():
    batch = batches_of(tiny(env=written("Combination")))
    *choices, lever = batch["actions"].unbind(1)
    parts = zip(batch["logits"][:, :9].split([3, 4, 2], 1), choices, strict=True)
    expected = sum(-functional.cross_entropy(x, y.long(), reduction="none") for x, y in parts)
    normal = torch.distributions.Normal(batch["means"][:, 0], batch["log_stds"][:, 0].exp())
    torch.testing.assert_close(expected + normal.log_prob(lever), batch["log_probs"])


def test_an_lstms_memory_is_no_part_of_the_observations():
    assert batches_of(tiny({"use_lstm": True, "lstm_cell_size": 8}))["observations"].shape == (
        60,
        4,
    )


def test_the_batches_of_an_actor_and_of_its_critics_hold_the_same_transitions():
    actor, critics = (batches_of(tiny_replay("SAC"), m) for m in ("loss", "critic_loss"))
    assert torch.equal(actor["old_actions"], critics["actions"])
    assert not torch.equal(actor["actions"], critics["actions"])
    assert critics["discounts"].tolist() == pytest.approx([0.99] * 32)
    cos, sin, speed = critics["observations"].unbind(1)
    torque = 2 * critics["actions"][:, 0]
    cost = torch.atan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    torch.testing.assert_close(critics["rewards"], -cost)
    torch.testing.assert_close(
        critics["next_observations"][:, 2], (speed + 0.75 * sin + 0.15 * torque).clamp(-8, 8)
    )


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("name", "params", "note"),
    [
        ("SmallLogits", ODD, None),
        ("Tails", {}, None),
        ("Tails", ODD, "unless that gets a multiple of 64 values"),
        ("Branches", ODD, "an `if`"),
        ("Projects", ODD, "matrix product"),
        ("Reweighted", ODD | {"max_minibatch_size": 20}, None),
        ("ConservativeDQN", {"train_batch_size": 33}, None),
        ("InPlaceDQN", {"train_batch_size": 33}, None),
        ("CloningSAC", {}, None),
        long("CloningTD3", {"train_batch_size": 33}, "sigmoid"),
        long("Tails", ODD | {"compile": "eager"}, "sigmoid"),
        long("Reweighted", ODD | {"use_lstm": True, "lstm_cell_size": 5, "max_seq_len": 7}, None),
        long("Validates", ODD | {"precision": "bf16-mixed"}, None),
        long("Validates", ODD | {"precision": "fp16-mixed"}, None),
        long("SmallLogits", {"compile": "torch"}, None),
    ],
)
def test_a_run_has_the_same_bits_alone_stacked_and_resumed(name, params, note):
    schedules = {"weight": {"linear": {"to": 0.5}, "steps": 400}}
    runs = prepare(own(name, params | WEIGHTS, schedules=schedules)).runs
    stack = started(runs)
    trained(stack, 2)
    resumed = started(runs[:1:-1], {run.key: stack.save(run.key) for run in runs})
    together = trained(stack, 2)

    assert len({weights for weights, _ in together.values()}) == len(runs)
    assert [note in each for each in stack.notes] == ([True] if note else [])
    for run in runs[1:3]:
        assert trained(started([run]), 4).items() <= together.items()
    assert trained(resumed, 2).items() <= together.items()


def test_the_check_of_bits_can_fail(monkeypatch):
    """Batched regardless, functions that round by their place tell a run of its stack."""
    monkeypatch.setattr(calling, "why_bits_differ", lambda *_: None)
    assert not is_same_alone(lambda self, batch: batch.x.sigmoid().square().sum(), 7, 3, 0)


def is_same_alone(term, samples, outputs, seed, runs=19):
    """Whether a term's value and gradient in a stack are those of plain torch, run by run."""
    params = type("Own", (packtune.PPO,), {"extra_loss": term})()
    loss = calling.OwnLoss(params, "extra_loss", StackSetup(None, None, None, CPU))
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(runs, samples, outputs, generator=generator, requires_grad=True)
    gamma = torch.rand(runs, 1, generator=generator)
    numbers = numbers_class(type(params))(*[gamma] * len(params.float_numbers()))
    found = loss.of_stack(lambda: {"x": x.clone}, numbers, x[:, :, 0])
    each_run = (
        term(params.replace(gamma=own[0]), calling.Batch({"x": row.clone()}, {}))
        for row, own in zip(x, gamma, strict=True)
    )
    expected = torch.stack(list(each_run))
    gradients = (torch.autograd.grad(each.sum(), x)[0] for each in (found, expected))
    return torch.equal(found, expected) and torch.equal(*gradients)


FUNCTIONS = [
    *(torch.sigmoid, torch.tanh, torch.exp, torch.square, torch.sin, torch.relu),
    *(functional.softplus, functional.silu, functional.gelu, functional.logsigmoid),
    *(lambda x: x.abs() ** 1.5, lambda x: x.log_softmax(-1), lambda x: x - x.mean(0)),
]
REDUCTIONS = [torch.mean, torch.norm, lambda x: x.sum(1).amax(), lambda x: (x.T @ x).mean()]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    *(st.sampled_from(each) for each in (FUNCTIONS, REDUCTIONS, [torch.neg, torch.sigmoid])),
    st.sampled_from([1, 7, 33, 64, 100]),
    st.integers(1, 5),
    st.integers(0, 99),
)
def test_any_term_has_the_bits_of_plain_torch(inner, reduce, outer, samples, outputs, seed):
    def term(self, batch):
        return outer(reduce(inner(self.gamma * batch.x)) / samples)

    assert is_same_alone(term, samples, outputs, seed)


@pytest.mark.parametrize("name", ["SmallLogits", "ConservativeDQN", "CloningTD3"])
def test_a_term_of_0_changes_nothing_and_the_total_includes_a_term(name):
    eager = {"compile": "eager"}
    plain = trained(trainer_for(usual(name, eager)), 3)
    found = trained(trainer_for(own(name, eager | {"weight": {"grid": [0, 100]}})), 3)
    ((weights, losses),), ((same, with_0), (other, with_term)) = plain.values(), found.values()
    assert weights == same != other
    assert with_0 == dict.fromkeys(with_0, 0) | losses
    total = {"SmallLogits": "total_loss", "ConservativeDQN": "critic_loss"}.get(name, "actor_loss")
    assert with_term["extra_loss"] > 1
    assert with_term[total] - with_term["extra_loss"] == pytest.approx(losses[total], abs=0.5)


@pytest.mark.parametrize("name", ["Tails", "Reweighted", "ConservativeDQN", "CloningSAC"])
def test_the_kernel_trains_a_users_loss_as_torch_does(name):
    params = {"adam_epsilon": 1e-3, "weight": 2}
    kernel, eager = (trainer_for(own(name, params | {"compile": x})) for x in ("auto", "eager"))
    first = eager.state["weights"].clone()
    ((_, found),), ((_, expected),) = (trained(each, 3).values() for each in (kernel, eager))
    assert kernel.algorithm.backend.name == "kernel"
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-6)
    moved = (eager.state["weights"] - first).abs().max()
    assert (kernel.state["weights"] - eager.state["weights"]).abs().max() < moved / 1000


def test_runs_that_differ_in_a_count_do_not_stack():
    class Counting(packtune.PPO):
        count: int = packtune.number(1, "Runs that differ in it do not stack.")

        def extra_loss(self, batch):
            return batch.values.pow(self.count).mean()

    runs = prepare(tiny({"count": {"grid": [1, 2]}}, algorithm=Counting)).runs
    assert runs[0].shape != runs[1].shape


def test_a_subclass_that_only_changes_a_default_keeps_the_kernel_and_its_bits():
    class Hasty(packtune.PPO):
        gamma = 0.5

    ours, theirs = (trainer_for(x) for x in (tiny({"gamma": 0.5}), tiny(algorithm=Hasty)))
    assert theirs.algorithm.backend.name == "kernel"
    assert list(trained(ours, 2).values()) == list(trained(theirs, 2).values())


def test_a_run_that_diverges_and_makes_the_loss_raise_harms_no_other(tmp_path):
    def runs(rates, name):
        spec = own("Validates", {"lr": {"grid": rates}, "fcnet_activation": "relu"})
        return train(spec, tmp_path / name).runs.set_index("lr")

    together, alone = runs([1e30, 1e-3], "together"), runs([1e-3], "alone")
    assert together["status"].to_dict() == {1e30: "diverged", 1e-3: "finished"}
    assert together.loc[1e-3, "fingerprint"] == alone.loc[1e-3, "fingerprint"]


def test_a_term_runs_on_the_meta_device():
    trainer = trainer_for(own("Reweighted", {"compile": "eager"}, seeds=2))
    setup, params = trainer.algorithm.setup, trainer.algorithm.params
    ppo = PPO([params] * 2, StackSetup(setup.env, setup.action_space, setup.folder, META, True))
    state = {name: each.to(META) for name, each in trainer.state.items()}
    seen, table = torch.empty(2, 33, 4, device=META), torch.empty(2, 9, 33, device=META)
    statistics = ppo.descent.step(state, seen, table, numbers_of(trainer.members, META), 33)
    assert (statistics.device, statistics.shape, ppo.setup.notes) == (META, (2, 6), [])


FAULTS = {
    "raises": r"extra_loss \(own_algorithms.py:\d+\) raised ZeroDivisionError.*\.py:\d+",
    "misspelt": "batch has no 'logit' here; did you mean 'logits'",
    "nothing": "must return a scalar tensor, and returned None",
    "vector": r"returned the shape \[\d+\]; end it with .mean",
    "detached": "has no gradient",
    "fixed": "has no gradient",
    "torch": "draws from torch's global random numbers",
    "numpy": "draws from numpy's global random numbers",
    "python": "draws from Python's global random numbers",
    "text": "weight_init differs between runs",
}


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *(("FaultyPPO", fault) for fault in FAULTS),
        *[("FaultyDQN", "vector"), ("FaultySAC", "detached"), ("FaultyTD3", "torch")],
    ],
)
def test_a_faulty_loss_is_refused_before_anything_starts(name, fault):
    with pytest.raises(BadInput, match=FAULTS[fault]):
        prepare(own(name, {"fault": fault}))


def test_a_loss_that_is_never_called_is_refused():
    class Misnamed(packtune.DQN):
        def extra_critic_loss(self, batch):
            return batch.values.mean()

    with pytest.raises(BadInput, match="only in SAC and TD3; name it extra_loss"):
        prepare(tiny_replay("DQN") | {"algorithm": Misnamed})


@pytest.mark.long
def test_a_term_steers_what_is_learnt(tmp_path):
    """Pushing left is no way to balance a pole, and small logits do no harm."""
    params = {"weight": {"grid": [0, 100]}, "lr": 3e-3, "fcnet_hiddens": [32, 32], "lambda_": 0.95}
    params |= {"num_envs_per_env_runner": 16, "train_batch_size": 1024, "num_epochs": 6}
    params |= {"vf_clip_param": None, "minibatch_size": 128}
    keys = {"seeds": 2, "stop": {"steps": 40_000}}
    left = train(own("Imitates", params, **keys), tmp_path / "left").runs
    assert left[left["weight"] == 0]["score"].min() > 150
    assert left[left["weight"] == 100]["score"].max() < 12
    small = train(own("SmallLogits", params | {"weight": 0.01}, **keys), tmp_path / "small")
    assert small.runs["score"].min() > 150
    assert (small.history["extra_loss"] > 0).all()
