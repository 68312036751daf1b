"""The parts of gpu_check.py on the size and the memory of CUDA graphs, and on the host's work."""

import os

import pynvml
from gpu_bench import BRIEF, Bench, notes, speeds

from packtune.hyperparameters.values import GIB, MIB
from packtune.resources.bundles import CUDA_CONTEXT

OFF_POLICY_ENVS = {"DQN": "packtune/CartPole-v1"} | dict.fromkeys(
    ("SAC", "TD3"), "packtune/Pendulum-v1"
)
OFF_POLICY = {"fcnet_hiddens": [64, 64], "num_envs_per_env_runner": 4, "train_batch_size": 64}
OFF_POLICY |= {"train_frequency": 1, "steps_per_iteration": 128, "replay_capacity": 4096}
OFF_POLICY |= {"num_steps_sampled_before_learning_starts": 64}
# Before rounds were recorded, a step took about 200.
MOST_LAUNCHES_A_STEP = 20


def a_long_rollout_is_recorded_in_bounded_pieces(bench: Bench) -> dict:
    """Whole, it would be a graph of some 200,000 kernels."""
    from packtune.engines.fused.device.capture import MOST_KERNELS

    steps = 2048 if bench.is_real else 256
    params = BRIEF | {"train_batch_size": 8 * steps, "minibatch_size": 8 * steps}
    with bench.trainer(params, env="packtune/CartPole-v1") as trainer:
        uncapped = _memory_beside_torchs() if bench.is_real else None  # Tracing would add to it.
        work = bench.host_work(trainer)
        largest = max(each.kernels for each in trainer.algorithm.graphs.captured.values())
        assert trainer.notes == [], trainer.notes
    assert (uncapped or 0) <= CUDA_CONTEXT, uncapped
    largest = largest if bench.is_real else bench.stand_in.largest_graph
    assert 0 < largest <= MOST_KERNELS, largest
    assert 0 < work.launches < 4 * steps, work
    facts = {"kernels_of_the_largest_graph": largest, "launches_a_step": work.launches / steps}
    return facts | {"bytes_beside_torchs": uncapped}


def _memory_beside_torchs() -> int | None:
    """What this process holds of its card outside torch's cap. In a container NVML may not say."""
    import torch

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    used = {
        each.pid: each.usedGpuMemory for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    }
    return used[os.getpid()] - torch.cuda.memory_reserved() if used.get(os.getpid()) else None


def a_failed_recording_gives_its_memory_back(bench: Bench) -> dict:
    """Each takes 1 GiB and then reads a value, which CUDA forbids there. Other graphs must work."""
    import torch

    from packtune.engines.fused.device.recording import NotRecorded, record

    device, size = ("cuda", GIB) if bench.is_real else ("cpu", MIB)
    with bench.card():
        total, faults = torch.ones(8, 8, device=device), []
        (total @ total + torch.rand(1, device=device)).sum().item()
        earlier = record(lambda: total @ total)
        before, stream = torch.cuda.memory_reserved(), torch.cuda.current_stream()
        pools = None if bench.is_real else +bench.stand_in.pools
        for _ in range(3):
            try:
                record(lambda: (total @ total, total.new_ones(size // 4).sum().item()))
            except NotRecorded as fault:
                faults.append(str(fault))
        kept = torch.cuda.memory_reserved() - before
        assert (len(faults), torch.cuda.current_stream()) == (3, stream)
        assert kept <= 64 * MIB if bench.is_real else +bench.stand_in.pools == pools, kept
        total *= 2
        for graph, product in (earlier, record(lambda: total @ total)):
            graph.replay()
            assert (product + 0 * torch.rand(1, device=device)).sum().item() == 2048
    return {"bytes_kept": kept, "fault": faults[0][:200]}


def a_round_is_a_few_replays(bench: Bench, algorithm: str) -> dict:
    keys = {"algorithm": algorithm, "env": OFF_POLICY_ENVS[algorithm], "seeds": 4}
    with bench.trainer(OFF_POLICY, **keys) as trainer:
        work = bench.host_work(trainer)
        assert trainer.notes == [], trainer.notes
    steps = OFF_POLICY["steps_per_iteration"] / OFF_POLICY["num_envs_per_env_runner"]
    assert work.launches / steps <= MOST_LAUNCHES_A_STEP, work
    return {"launches_a_step": work.launches / steps}


def recorded_rounds_give_the_eager_results(bench: Bench, algorithm: str, env: str) -> dict:
    """Also after a resume, and with a buffer that wraps."""
    params = OFF_POLICY | {"replay_capacity": 500, "cuda_graphs": {"grid": [False, "auto"]}}
    params |= {"n_step": 3} if algorithm == "DQN" else {}
    keys = {"algorithm": algorithm, "env": env, "seeds": 2, "packing": {"max_trials": 2}}
    bench.sweep("rounds", params | {"cuda_graphs": {"grid": ["auto"]}}, **keys)
    runs = bench.sweep("rounds", params, stop={"iterations": 7}, **keys)
    assert notes(runs) == [], notes(runs)
    assert (runs.groupby("seed")["fingerprint"].nunique() == 1).all()
    return {"steps_per_second": speeds(runs.astype({"cuda_graphs": str}), "cuda_graphs")}
