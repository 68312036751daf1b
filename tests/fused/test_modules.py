"""A user's modules in a stack, their keywords and critics, `layer_norm` and `small_cnn`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import packtune
from packtune.engines.fused.nets.base import HeadLayout
from packtune.engines.fused.nets.mlp import StackedMlp
from packtune.engines.fused.nets.module import ModuleCritics, ModuleNet
from packtune.errors import BadInput
from packtune.hyperparameters.algorithms.ppo import PPOParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.search_spaces.reading.validation import SpecReader
from packtune.sweeps.preparation.preparing import prepare, prepare_spec
from tests.helpers import (
    MODELS,
    fingerprints,
    learnt,
    probe,
    tiny,
    tiny_ppg,
    tiny_replay,
    train,
    trainer_for,
    written,
)
from tests.written_envs import Cards

long, CPU = pytest.mark.long, torch.device("cpu")
VECTOR = EnvFacts(5, "continuous", 2, shape=(5,))
GRID = VECTOR.seeing((7, 7, 3), uint8=True)
BATCHED = [
    ("Normed", VECTOR, {"width": 37, "activation": "GELU"}),
    ("Residual", VECTOR, {}),
    ("Convolving", GRID, {}),
    ("Attending", VECTOR, {}),
    pytest.param("Normed", VECTOR, {"width": 130, "activation": "Sigmoid"}, marks=long),
    pytest.param("Normed", VECTOR, {"width": 512}, marks=long),
    pytest.param("Recurring", VECTOR, {}, marks=long),
    pytest.param("Small", GRID, {}, marks=long),
    pytest.param("Attending", VECTOR, {"width": 32}, marks=long),
]


@pytest.fixture(autouse=True)
def _one_thread():
    """As in a trial. Threads would split a tensor at other places."""
    torch.set_num_threads(1)


def own(model, **keywords):
    return {"model": f"{MODELS}:{model}"} | {f"model_config.{k}": v for k, v in keywords.items()}


def without_mlp(spec):
    del spec["params"]["fcnet_hiddens"]
    return spec


def stack_of(model, env, keywords, runs=5):
    """A net, the weights of some runs, and its notes."""
    notes, generator = [], np.random.default_rng(0)
    net = ModuleNet(PPOParams(own(model, **keywords)), env, HeadLayout(3, 2), Path(), CPU, notes)
    weights = torch.tensor(np.array([net.initial(generator) for _ in range(runs)]))
    torch.manual_seed(0)
    return net, weights, notes


def observations(env, *shape):
    values = torch.randn(*shape, env.observation_size)
    return (100 * values).to(torch.uint8) if env.uint8 else values


def heads_and_gradients(forward, weights, seen, slopes):
    leaves = [each.clone().requires_grad_(each.is_floating_point()) for each in (weights, seen)]
    heads = forward(*leaves)[:2]
    wanted = [each for each in leaves if each.requires_grad]
    return [*heads, *torch.autograd.grad(heads, wanted, slopes)]


@pytest.mark.parametrize(("model", "env", "keywords"), BATCHED)
def test_batched_calls_give_the_modules_own_results_and_gradients(model, env, keywords):
    net, weights, notes = stack_of(model, env, keywords, runs=3)
    given = weights, observations(env, 3, 11), [torch.randn(3, 5, 11), torch.randn(3, 11)]

    def plainly(weights, seen):
        return list(map(torch.stack, zip(*map(net.of_one_run, weights, seen), strict=True)))

    wanted = heads_and_gradients(plainly, *given)
    torch.testing.assert_close(
        heads_and_gradients(net.forward, *given), wanted, atol=1e-4, rtol=1e-4
    )
    net._net.forward = None  # Once it is traced, the module's Python is not run again.
    torch.testing.assert_close(heads_and_gradients(net.forward, *given)[0], wanted[0])
    assert notes == []


@pytest.mark.parametrize(
    ("dtype", "samples"),
    [
        (torch.float32, 3),
        (torch.float32, 37),
        (torch.bfloat16, 17),
        *(pytest.param(torch.float32, count, marks=long) for count in (1, 64, 101)),
        *(pytest.param(torch.float16, count, marks=long) for count in (1, 37)),
    ],
)
@pytest.mark.parametrize(("model", "env", "keywords"), [*BATCHED, ("Branching", VECTOR, {})])
def test_a_runs_bits_are_the_same_alone_and_at_any_place(model, env, keywords, dtype, samples):
    net, weights, _ = stack_of(model, env, keywords)
    weights, seen = weights.to(dtype), observations(env, 5, samples)
    slopes = [torch.randn(5, 5, samples).to(dtype), torch.randn(5, samples).to(dtype)]

    def results(rows):
        own = weights[rows], seen[rows]
        learning = heads_and_gradients(net.forward, *own, [each[rows] for each in slopes])
        return [*learning, net.policy(own[0])(own[1]), net.values(*own)]

    whole = results(list(range(5)))
    for rows in ([0], [3], [4, 1], [1, 4, 2]):
        assert all(map(torch.equal, results(rows), (each[rows] for each in whole)))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("Branching", "reads a tensor's value in Python"),
        ("Masking", "shape of a tensor depends on its values"),
        ("Noisy", "draws random numbers"),
        ("Counting", "change from call to call"),
    ],
)
def test_a_module_that_cannot_be_batched_says_why(model, reason):
    net, weights, notes = stack_of(model, VECTOR, {}, runs=2)
    assert net.policy(weights)(observations(VECTOR, 2, 3)).shape == (2, 5, 3)
    (note,) = notes
    assert f":{model} was called run by run" in note
    assert reason in note


def test_it_is_batched_on_a_device_whose_values_cannot_be_read():
    notes, meta = [], torch.device("meta")
    net = ModuleNet(PPOParams(own("Attending")), VECTOR, HeadLayout(3), Path(), meta, notes)
    given = torch.empty(2, net.size), torch.empty(2, 9, 5)
    slopes = [torch.empty(2, 3, 9, device=meta), torch.empty(2, 9, device=meta)]
    *_, gradient, _ = heads_and_gradients(net.forward, *(x.to(meta) for x in given), slopes)
    assert (gradient.shape, gradient.device, notes) == (given[0].shape, meta, [])


def test_a_class_of_the_program_is_a_model_and_a_critic():
    class Local(nn.Linear):
        def __init__(self, shape, width):
            super().__init__(*shape, width)

    spec = tiny({"model": Local, "critic": Local, "model_config.width": 3, "compile": "eager"})
    module = trainer_for(without_mlp(spec)).algorithm.net._net
    assert (type(module.encoder.net), type(module.value_encoder.net)) == (Local, Local)


def test_a_bound_policy_follows_changes_to_its_weights():
    net, weights, _ = stack_of("Attending", VECTOR, {}, runs=2)
    policy, seen = net.policy(weights), observations(VECTOR, 2, 3)
    before = policy(seen)
    weights.mul_(2)
    assert torch.equal(policy(seen), net.policy(weights)(seen))
    assert not torch.equal(policy(seen), before)


ODD = {"num_envs_per_env_runner": 3, "train_batch_size": 51, "compile": "eager"}
SMALL_CNN = {"model": "small_cnn", "cnn_channels": [3, 2], "cnn_hidden": 7, "layer_norm": True}
NORMED_MLP = {"layer_norm": True, "fcnet_hiddens": [7, 16]}
JUDGE = {"critic": f"{MODELS}:Judge"}


@pytest.mark.parametrize(
    "spec",
    [
        without_mlp(tiny(ODD | own("Residual") | JUDGE | {"minibatch_size": 19})),
        without_mlp(tiny_replay("SAC", ODD | own("Normed", width=11))),
        tiny(ODD | NORMED_MLP | {"minibatch_size": 19}),
        *(
            pytest.param(spec, marks=long)
            for spec in (
                without_mlp(tiny(ODD | own("Branching") | {"minibatch_size": 19})),
                without_mlp(tiny(own("Attending") | {"precision": "bf16-mixed"})),
                without_mlp(tiny(own("Normed"), env="Pendulum-v1")),
                without_mlp(tiny_ppg(ODD | own("Convolving"), env=probe("Beacon"))),
                without_mlp(tiny_replay("DQN", ODD | SMALL_CNN, env=probe("Beacon"))),
                without_mlp(tiny_replay("DQN", ODD | own("Attending"))),
                without_mlp(tiny_replay("TD3", ODD | own("OfThree"))),
                without_mlp(tiny_replay("TD3", ODD | own("Branching", width=5))),
                tiny_replay("SAC", ODD | JUDGE),
                tiny_replay("TD3", ODD | NORMED_MLP),
                tiny(NORMED_MLP | {"use_lstm": True, "lstm_cell_size": 5}),
                tiny(NORMED_MLP | {"compile": "eager", "precision": "bf16-mixed"}),
            )
        ),
        pytest.param(
            without_mlp(tiny(own("Normed", width=7) | {"compile": "torch"})),
            marks=pytest.mark.very_long,
        ),
    ],
)
@pytest.mark.slow
def test_it_trains_to_the_same_bits_alone_stacked_and_resumed(tmp_path, spec):
    assert all(run.config.stacks for run in prepare(spec).runs)
    whole = train(spec | {"seeds": 3}, tmp_path / "whole")
    assert len(set(fingerprints(whole).values())) == 3
    assert whole.history["weights_hash"].nunique() > 6
    train(spec | {"seeds": [3], "stop": {"iterations": 2}}, tmp_path / "parts")
    assert learnt(train(spec | {"seeds": 3}, tmp_path / "parts")).equals(learnt(whole))


def test_layer_norm_is_torchs_over_the_real_units():
    net = StackedMlp(3, [5, 16], "relu", HeadLayout(2), layer_norm=True)
    weights = torch.from_numpy(net.orthogonal(np.random.default_rng(0)))[None]
    named = net.named_policy(weights)
    assert named["0.gain"].tolist() == [1] * 5
    torch.manual_seed(0)
    named = {name: torch.randn_like(each) for name, each in named.items()}
    net.set_named_policy(weights, named)
    hidden = seen = torch.randn(7, 3)
    for layer, width in enumerate([5, 16]):
        weight, bias, gain, shift = (
            named[f"{layer}.{name}"] for name in ("weight", "bias", "gain", "shift")
        )
        hidden = nn.functional.layer_norm(hidden @ weight.T + bias, [width], gain, shift).relu()
    heads = net.forward(weights.requires_grad_(), seen[None])
    torch.testing.assert_close(heads.outputs[0].T, hidden @ named["2.weight"].T + named["2.bias"])
    (gradient,) = torch.autograd.grad(heads.outputs.sum() + heads.values.sum(), weights)
    for part in net.norms(gradient)[0]:
        assert part[:, :5].any()
        assert not part[:, 5:].any()


def test_keywords_are_searched_and_go_to_the_modules_that_take_them():
    params = own("Normed", width={"grid": [3, 5]}, judge_width=2) | JUDGE
    spec = without_mlp(tiny(params | {"compile": "eager"}))
    assert len({run.shape for run in prepare(spec).runs}) == 2
    module = trainer_for(spec, ["model_config.width=5"]).algorithm.net._net
    assert (module.encoder.features, module.value_encoder.features) == (5, 2)


@pytest.mark.parametrize(("model", "joins_late"), [("Normed", False), ("OfThree", True)])
def test_q_depends_on_the_action_also_if_the_module_would_not_read_it(model, joins_late):
    net = ModuleCritics(PPOParams(own(model)), VECTOR, Path(), CPU)
    weights = torch.from_numpy(net.initial(np.random.default_rng(0)))[None]
    rows = torch.ones(1, 2, 7)
    rows[0, 1, -1] = -1
    first, second, *_ = net.forward(weights, rows)
    assert (net._net.first.join is not None) == joins_late
    assert len({*first.flatten().tolist(), *second.flatten().tolist()}) == 4


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_the_critic_sees_an_entry_that_the_policy_does_not(algorithm):
    params, env = own("SeesHand", width=8) | JUDGE, {"env": written("Cards")}
    spec = tiny(params, **env)
    if algorithm == "SAC":
        spec = tiny_replay("SAC", params, **env, env_config={"continuous": True})
    trainer = trainer_for(without_mlp(spec))
    for _ in range(2):
        trainer.iterate()
    nets, state = trainer.algorithm, trainer.state
    # The deck's card, the hand, and an action. The second row has another deck, the third a hand.
    rows = torch.tensor([[[1.0, 0, 1, 0, 0], [-1, 0, 1, 0, 0], [1, 1, 0, 0, 0]]])
    seen = rows[..., :4].contiguous()
    first, other_deck, other_hand = nets.net.policy(state["weights"])(seen)[0].T
    assert torch.equal(first, other_deck)
    assert not torch.equal(first, other_hand)
    if algorithm == "SAC":
        values = nets.critics.values(state["critic_weights"], rows)
    else:
        values = nets.net.values(state["weights"], seen)
    assert values[0, 0] != values[0, 1]


def test_a_module_that_observes_one_image_gets_it_as_an_image():
    spec = tiny(own("SeesCamera") | {"vf_share_layers": True}, env=written("Dashboard"))
    assert trainer_for(without_mlp(spec)).algorithm.net._net.encoder.features == 3 * 18 * 18


@pytest.mark.parametrize("params", [NORMED_MLP | {"free_log_std": True}, own("SeesHand", width=8)])
@pytest.mark.slow
@pytest.mark.long_except("params1")
def test_an_exported_policy_acts_as_trained_without_its_critic(tmp_path, params):
    (critic := tmp_path / "critic.py").write_text("from tests.probe_models import Judge\n")
    spec = tiny(params | {"critic": f"{critic}:Judge"}, env=written("Cards"))
    spec = (without_mlp(spec) if "model" in params else spec) | {"env_config": {"continuous": True}}
    train(spec, tmp_path / "out")
    trainer = trainer_for(spec)
    for _ in range(3):
        trainer.iterate()
    packtune.export(tmp_path / "out", tmp_path / "best", onnx=False)
    critic.unlink()
    policy = packtune.load_policy(tmp_path / "best", env := Cards(True), model=params.get("model"))
    seen, _ = env.reset(seed=0)
    flat = torch.tensor([[[*seen["deck"], *seen["hand"]]]])
    mean = trainer.algorithm.net.policy(trainer.state["weights"])(flat)[0, 0]
    assert policy(seen) == pytest.approx(mean.numpy(), abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "rule", "net"),
    [
        ({}, 5, ("small_cnn", [16], 128)),
        ({"algorithm": "DQN", "preset": "fast"}, 5, ("small_cnn", [16], 128)),
        ({"params": {"cnn_hidden": 512}}, 5, ("small_cnn", [16], 512)),
        ({"params": {"model": "small_cnn"}}, 4, ("small_cnn", [16], 128)),
        ({}, 4, ("mlp", [32, 64, 64], 512)),
        ({"params": {"fcnet_hiddens": [8]}}, 5, ("mlp", [32, 64, 64], 512)),
        ({"params": {"use_lstm": {"grid": [False, True]}}}, 5, ("mlp", [32, 64, 64], 512)),
        ({"params": {"normalize_observations": True}}, 5, ("mlp", [32, 64, 64], 512)),
        ({"algorithm": "DQN", "engine": "rllib"}, 5, ("mlp", [32, 64, 64], 512)),
        ({"env_config": {"side": 18}}, 5, ("mlp", [32, 64, 64], 512)),
        ({"env_config": {"side": 2}}, 5, ("mlp", [32, 64, 64], 512)),
    ],
)
def test_small_images_get_minatars_net_from_rule_5(keys, rule, net):
    reader = SpecReader({"env": probe("Beacon"), "stop": {"steps": 1}} | keys)
    for config in prepare_spec(reader.spec, reader.document, routing=rule).configs:
        assert (config.params.model, config.params.cnn_channels, config.params.cnn_hidden) == net


@pytest.mark.parametrize(
    "spec",
    [
        tiny({"lr": 3e-3, "gamma": 0.5, "num_envs_per_env_runner": 16}, env=probe("Beacon")),
        tiny(own("Attending", width=8) | {"lr": 3e-3, "gamma": 0}, env=probe("MatchTheSign")),
    ],
    ids=["small_cnn", "transformer"],
)
@long
def test_it_learns(tmp_path, spec):
    solved = 1.9 if "Beacon" in spec["env"] else 0.95
    sweep = train(without_mlp(spec) | {"stop": {"steps": 12_000, "reward": solved}}, tmp_path)
    assert sweep.history["score"].iloc[0] < 0.8 * solved
    assert sweep.runs["score"].item() >= solved


@pytest.mark.parametrize(
    ("params", "keys", "message"),
    [
        (own("Normed", widht=3), {}, "'widht' is no keyword of .*did you mean 'width'"),
        (own("Small", width=3), {}, "'width' is no keyword of .*Small"),
        ({"model_config.width": 3}, {}, "for a module of your own, and the model is mlp"),
        (own("Attending", dropout=0.1), {}, "MultiheadAttention with dropout=0.1 acts differently"),
        (own("Averaging"), {}, "each call changes its buffer 'mean'"),
        (own("SeesHand"), {}, "the env's is no Dict"),
        (own("SeesCamera"), {"env": written("Cards")}, "has no entry 'camera'"),
        ({"critic": "mlp"}, {}, "expected file.py:Class"),
        ({"critic": f"{MODELS}:misfit"}, {}, "misfit, given the shape"),
        (JUDGE | {"vf_share_layers": True}, {}, "set vf_share_layers to false"),
        (JUDGE | {"use_lstm": True}, {}, "takes no critic"),
        (JUDGE, {"engine": "rllib"}, "needs the fused engine"),
        ({"layer_norm": True}, {"engine": "rllib"}, "needs the fused engine"),
        (SMALL_CNN | {"cnn_channels": [2] * 4}, {"env": probe("Beacon")}, "at least 9 x 9"),
    ],
)
def test_what_cannot_work_is_refused_at_once(params, keys, message):
    with pytest.raises(BadInput, match=message):
        prepare(without_mlp(tiny(params, **keys)))
