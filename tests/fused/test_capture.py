"""CUDA graphs, played on the CPU by a stand-in that is as strict about replay as they are."""

import gc
import weakref
from pathlib import Path

import pytest
import torch

from benchmarks.stand_in_card import DEFAULT_STREAM, Card
from packtune.engines.fused.device.capture import CapturedGraph, Graphs
from packtune.errors import BadInput
from packtune.resources.bundles import engine_footprint
from packtune.resources.machines.nodes import Node
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import learnt, probe, render, tiny, tiny_ppg, tiny_replay, train, trainer_for


@pytest.fixture(autouse=True)
def card():
    with Card().in_place() as card:
        yield card


def test_a_replay_sees_new_tensors_and_no_new_python():
    factor, total = [2], torch.zeros(1)
    replayed = CapturedGraph(lambda x: total.add_(x) * factor[0], {"total": total}, "it", [])
    results = [replayed(torch.ones(1)), replayed(torch.ones(1))]
    factor[0] = 100
    assert [each.item() for each in (*results, replayed(torch.tensor([3.0])))] == [2, 4, 10]


CHANGING = {
    "lr_schedule": "exponential",
    "lr_decay": 0.5,
    "adaptive_gamma": True,
    "compile": "eager",
}
CHANGING |= {"normalize_rewards": True, "restore_best": True, "evaluation_interval": 2}
CNN = {"model": "impala_cnn", "cnn_channels": [4], "cnn_hidden": 8, "max_minibatch_size": 40}


@pytest.mark.parametrize(
    "spec",
    [
        tiny(CHANGING | {"normalize_observations": True}, env="packtune/CartPole-v1"),
        tiny(
            CHANGING | {"precision": "fp16-mixed", "inference_precision": "bf16"},
            env=probe("Drift"),
        ),
        tiny(CHANGING | {"terminal_on_life_loss": True}, env=probe("TwoLives")),
        tiny_ppg(CHANGING | CNN, env=probe("Beacon")),
    ],
    ids=["whole rollout", "half precision", "step by step", "PPG"],
)
@pytest.mark.slow
@pytest.mark.long_except("step by step", "whole rollout", "half precision")
def test_captured_and_eager_results_are_equal(tmp_path, card, spec):
    overrides = ["seeds=2", "stop.iterations=5"]
    eager = train(spec, tmp_path / "eager", overrides)
    captured = train(spec, tmp_path / "captured", [*overrides, "cuda_graphs=true"])
    assert (card.replays > 40, set(captured.runs["notes"])) == (True, {()})
    assert learnt(captured).equals(learnt(eager))


@pytest.mark.parametrize(
    "spec",
    [
        tiny_replay("DQN", {"n_step": 2, "lr_schedule": "exponential", "lr_decay": 0.5}),
        tiny_replay("SAC", {"precision": "fp16-mixed"}, env="packtune/Pendulum-v1"),
        tiny_replay("TD3"),
        tiny({"advantage_scope": "minibatch", "vf_change_limit": 0.01}),
    ],
    ids=["DQN", "SAC", "TD3", "PPO's variants"],
)
@pytest.mark.slow
@pytest.mark.long_except("DQN", "SAC")
def test_other_updates_are_captured_too(tmp_path, card, spec):
    overrides = ["seeds=2", "stop.iterations=4", "compile=eager"]
    eager = train(spec, tmp_path / "eager", overrides)
    captured = train(spec, tmp_path / "captured", [*overrides, "cuda_graphs=true"])
    assert (card.replays > 10, set(captured.runs["notes"])) == (True, {()})
    assert learnt(captured).equals(learnt(eager))


def test_the_warm_up_sees_the_very_tensors_that_are_recorded():
    """Compiled code checks their strides, and would compile again during the recording."""
    seen = []
    replayed = CapturedGraph(lambda x: seen.append(x) or x + 1, {}, "it", [])
    for column in torch.zeros(3, 2).unbind(1):
        replayed(column)
    assert seen[0] is seen[1] is seen[2]


def branches(total, calls):
    return total + 1 if total.item() > 2 else total + 2


def counts_in_python(total, calls):
    calls.append(None)
    return total + len(calls)


@pytest.mark.parametrize(
    ("function", "cause"), [(branches, "not permitted"), (counts_in_python, "other results")]
)
def test_what_cannot_be_captured_runs_eagerly_with_a_note(function, cause):
    state, notes, calls = {"total": torch.zeros(1)}, [], []
    graph = CapturedGraph(lambda x: function(state["total"].add_(x), calls), state, "it", notes)
    results = [graph(torch.ones(1)).item() for _ in range(4)]
    assert (results[:2], state["total"].item()) == ([3, 4] if function is branches else [2, 4], 4)
    assert len(notes) == 1
    assert notes[0].startswith("it ran without a CUDA graph")
    assert cause in notes[0]


def test_an_env_that_branches_trains_as_if_never_captured_and_the_report_says_so(tmp_path, card):
    spec = tiny({"compile": "eager"}, env=probe("Branching"))
    captured = train(spec, tmp_path / "captured", ["cuda_graphs=true"])
    assert learnt(captured).equals(learnt(train(spec, tmp_path / "eager")))
    assert b"sampling ran without a CUDA graph" in render(captured, "table")
    assert b"update ran without" not in render(captured, "table")
    assert card.replays


def test_graphs_are_on_by_default_on_a_gpu_alone():
    params = prepare(tiny()).runs[0].params
    assert [params.captures_graphs(on_gpu) for on_gpu in (True, False)] == [True, False]


def test_graphs_end_with_their_engine(card):
    trainer = trainer_for(tiny({"cuda_graphs": True, "compile": "eager"}))
    for _ in range(2):
        trainer.iterate()
    graphs = [weakref.ref(each._graph) for each in trainer.algorithm.graphs.captured.values()]
    trainer.close()
    gc.collect()
    assert {graph() for graph in graphs} == {None}
    assert list(card.pools.values()) == [0] * len(graphs)


def test_graphs_need_a_gpu_and_count_towards_its_memory():
    plain, captured = (prepare(tiny({"cuda_graphs": flag})) for flag in (False, True))
    assert engine_footprint(captured.runs[0]).tensors > engine_footprint(plain.runs[0]).tensors
    with pytest.raises(BadInput, match="cuda_graphs needs a GPU"):
        captured.plan([Node("node", 2, 0)])


LONG = {"num_envs_per_env_runner": 1, "minibatch_size": 16, "num_epochs": 1, "compile": "eager"}


def trained(spec, graphs):
    trainer = trainer_for(spec, [f"cuda_graphs={graphs}"])
    for _ in range(2):
        trainer.iterate()
    state, notes = dict(trainer.state), trainer.notes
    trainer.close()
    return state, notes


@pytest.mark.parametrize(
    "spec",
    [
        tiny(LONG | {"normalize_rewards": True, "normalize_observations": True}),
        tiny(LONG | {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}),
        tiny_ppg({"num_envs_per_env_runner": 1, "compile": "eager", "skips": 0, "n_pi": 1}),
    ],
    ids=["PPO", "LSTM", "PPG"],
)
@pytest.mark.slow
@pytest.mark.long_except("PPO")
@pytest.mark.usefixtures("gpu_path")
def test_a_longer_batch_makes_no_graph_larger_and_its_pieces_give_the_same_bits(card, spec):
    largest = []
    for steps in (64, 288):
        spec = spec | {"env": "packtune/CartPole-v1"}
        spec["params"] = spec["params"] | {"train_batch_size": steps}
        state, notes = trained(spec, graphs=True)
        largest.append(card.largest_graph)
    assert (largest[1], notes) == (largest[0], [])
    torch.testing.assert_close(state, trained(spec, graphs=False)[0], rtol=0, atol=0)


@pytest.mark.usefixtures("gpu_path")
def test_an_env_of_many_kernels_gets_shorter_pieces(card, monkeypatch):
    for module in ("device.capture", "sampling.in_torch"):
        monkeypatch.setattr(f"packtune.engines.fused.{module}.MOST_KERNELS", 400)
    spec = tiny({"compile": "eager", "num_epochs": 1}, env="packtune/CartPole-v1")
    with card.counting():
        state, notes = trained(spec, graphs=True)
    assert (200 < card.largest_graph < 450, notes) == (True, [])
    torch.testing.assert_close(state, trained(spec, graphs=False)[0], rtol=0, atol=0)


def test_what_has_too_many_kernels_and_no_pieces_is_not_recorded(card, monkeypatch):
    monkeypatch.setattr("packtune.engines.fused.device.capture.MOST_KERNELS", 20)
    graph = CapturedGraph(lambda x: sum([x] * 30), {}, "it", notes := [])
    with card.counting():
        assert [graph(torch.ones(1)).item() for _ in range(3)] == [30] * 3
    assert (card.largest_graph, "has about 30 kernels" in notes[0]) == (0, True)


def test_a_graph_within_another_is_part_of_that_one(card):
    graphs = Graphs(True, notes := [])

    def outer(x):
        return graphs.of(torch.neg, {}, "inner")(x) + 1

    results = [graphs.of(outer, {}, "outer")(torch.tensor([x])).item() for x in (1, 2, 3)]
    assert (results, list(graphs.captured), notes) == ([0, -1, -2], [("outer", None)], [])


def runs_out_of_memory(total, calls):
    calls.append(None)
    if len(calls) == 3:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return total + 1


def copies_from_the_host(total, calls):
    return total + torch.tensor([1.0])


@pytest.mark.parametrize("version", [(2, 11), (2, 12), (2, 13), (2, 14)])
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (branches, "a wait for the GPU"),
        (copies_from_the_host, "a copy from the host"),
        (runs_out_of_memory, "too little GPU memory"),
        (counts_in_python, "other results"),
    ],
)
def test_a_failed_recording_releases_its_pool_once_and_leaves_torch_usable(
    card, version, function, cause
):
    card.version, calls, notes = version, [], []
    graph = CapturedGraph(lambda x: function(x, calls), {}, "it", notes)
    for _ in range(2):
        graph(torch.ones(1))
    assert cause in notes[0]
    assert (set(card.pools.values()), card.filling) == ({0}, set())
    assert (card.stream, card.generator_records, gc.isenabled()) == (DEFAULT_STREAM, False, True)


def test_torch_declares_the_private_calls_that_release_a_pool():
    """A build for CPUs lacks them, but has their declarations."""
    declared = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    for name in ("beginAllocateToPool", "endAllocateToPool", "releasePool"):
        assert f"def _cuda_{name}(device: _int, mempool_id: " in declared


def test_the_stand_in_refuses_a_replay_on_memory_that_has_been_freed():
    table = {"factor": torch.ones(1)}
    graph = CapturedGraph(lambda x: x * table["factor"], {}, "it", [])
    assert [graph(torch.ones(1)).item() for _ in range(3)] == [1] * 3
    table["factor"] = torch.ones(1)
    with pytest.raises(AssertionError, match="freed memory"):
        graph(torch.ones(1))


@pytest.mark.long
@pytest.mark.usefixtures("gpu_path")
def test_an_update_in_tritons_kernels_is_one_graph(card):
    brief = {"train_batch_size": 16, "minibatch_size": 8, "num_epochs": 1, "vf_share_layers": True}
    spec = tiny(brief | {"num_envs_per_env_runner": 8}, env="packtune/CartPole-v1")
    plain, recorded = (trainer_for(spec, [f"cuda_graphs={flag}"]) for flag in (False, True))
    with card.with_triton():
        for _ in range(3):
            plain.iterate(), recorded.iterate()
    assert (recorded.algorithm.backend.name, recorded.notes, card.replays) == ("triton", [], 2 * 2)
    torch.testing.assert_close(recorded.state, plain.state, rtol=0, atol=0)
