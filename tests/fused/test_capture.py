"""CUDA graphs, played on the CPU by a stand-in that is as strict about replay as they are."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packtune.engines.fused.device.capture import CapturedGraph
from packtune.errors import BadInput
from packtune.resources.bundles import engine_footprint
from packtune.resources.machines.nodes import Node
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import learnt, probe, render, tiny, tiny_ppg, tiny_replay, train, trainer_for


class Tape(TorchDispatchMode):
    """Recording leaves no trace and reads no value. A replay runs the same operations on the same
    memory, and none of the Python that was around them."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.operations, self.undo = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operation._schema.is_mutable:
            self.undo.append((args[0], args[0].clone()))
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Tape.replays += 1
        for operation, args, kwargs, result in self.operations:
            fresh = operation(*args, **kwargs)
            for held, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if held is not None and held.data_ptr() != new.data_ptr():
                    held.data.copy_(new)


@pytest.fixture(autouse=True)
def _tapes_for_graphs(monkeypatch):
    @contextlib.contextmanager
    def record(tape, capture_error_mode):
        try:
            with tape:
                yield
        finally:
            for tensor, before in reversed(tape.undo):
                tensor.data.copy_(before)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(torch.cuda, "graph", record)
    monkeypatch.setattr(Tape, "replays", 0)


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
    ("spec", "replays"),
    [
        (tiny(CHANGING | {"normalize_observations": True}, env="packtune/CartPole-v1"), 2 * 4),
        (
            tiny(
                CHANGING | {"precision": "fp16-mixed", "inference_precision": "bf16"},
                env=probe("Drift"),
            ),
            2 * 4,
        ),
        (tiny(CHANGING | {"terminal_on_life_loss": True}, env=probe("TwoLives")), 5 * 32 - 1 + 4),
        (tiny_ppg(CHANGING | CNN, env=probe("Beacon")), 2 * 4),
    ],
    ids=["whole rollout", "half precision", "step by step", "PPG"],
)
@pytest.mark.slow
@pytest.mark.long_except("step by step", "whole rollout", "half precision")
def test_captured_and_eager_results_are_equal(tmp_path, spec, replays):
    overrides = ["seeds=2", "stop.iterations=5"]
    eager = train(spec, tmp_path / "eager", overrides)
    captured = train(spec, tmp_path / "captured", [*overrides, "cuda_graphs=true"])
    assert Tape.replays == replays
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
def test_other_updates_are_captured_too(tmp_path, spec):
    overrides = ["seeds=2", "stop.iterations=4", "compile=eager"]
    eager = train(spec, tmp_path / "eager", overrides)
    captured = train(spec, tmp_path / "captured", [*overrides, "cuda_graphs=true"])
    assert (Tape.replays > 10, set(captured.runs["notes"])) == (True, {()})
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


def test_an_env_that_branches_trains_as_if_never_captured_and_the_report_says_so(tmp_path):
    spec = tiny({"compile": "eager"}, env=probe("Branching"))
    captured = train(spec, tmp_path / "captured", ["cuda_graphs=true"])
    assert learnt(captured).equals(learnt(train(spec, tmp_path / "eager")))
    assert b"sampling ran without a CUDA graph" in render(captured, "table")
    assert Tape.replays == 2, "the update is still captured"


def test_graphs_are_on_by_default_on_a_gpu_alone():
    params = prepare(tiny()).runs[0].params
    assert [params.captures_graphs(on_gpu) for on_gpu in (True, False)] == [True, False]


def test_graphs_end_with_their_engine():
    trainer = trainer_for(tiny({"cuda_graphs": True, "compile": "eager"}))
    for _ in range(2):
        trainer.iterate()
    graphs = [weakref.ref(each._graph) for each in trainer.algorithm.graphs.captured.values()]
    trainer.close()
    gc.collect()
    assert [graph() for graph in graphs] == [None, None]


def test_graphs_need_a_gpu_and_count_towards_its_memory():
    plain, captured = (prepare(tiny({"cuda_graphs": flag})) for flag in (False, True))
    assert engine_footprint(captured.runs[0]).tensors > engine_footprint(plain.runs[0]).tensors
    with pytest.raises(BadInput, match="cuda_graphs needs a GPU"):
        captured.plan([Node("node", 2, 0)])
