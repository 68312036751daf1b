"""Finds the configs that a given cluster can never train, and explains why."""

from collections.abc import Sequence

from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.hyperparameters.parameter import Refusal
from packtune.hyperparameters.values import format_size
from packtune.resources.bundles import CUDA_CONTEXT, ONE, Bundles, memory_cap
from packtune.resources.machines.nodes import Node, has_real_gpus, smallest_card
from packtune.resources.occupancy import Occupancy
from packtune.search_spaces.configs import Run

# The first CUDA compute capability that supports each mode in hardware.
_CAPABILITY = {"tf32": 8.0, "bf16-mixed": 8.0, "bf16": 8.0}
_CPU_KEYS = (
    "num_env_runners",
    "num_learners",
    "num_env_threads",
    "num_cpus_for_main_process",
    "num_cpus",
)
_NO_GPU = "; to try a plan without one, pass --simulate-gpus N"


def mode_fault(mode: str, on_gpu: bool, capability: float | None) -> str | None:
    """Why a device cannot compute in a precision mode, or None if it can."""
    if mode == "tf32" and not on_gpu:
        return "tf32 exists only on a GPU, and this would compute on the CPU"
    if on_gpu and capability and capability < _CAPABILITY.get(mode, 0):
        return f"{mode} needs compute capability {_CAPABILITY[mode]}; the card has {capability}"
    return None


def placement_refusal(run: Run, share: int, bundles: Bundles, empty: Occupancy) -> Refusal | None:
    """Why this cluster can never train `run`, even alone in a trial; None if it can.

    `bundles` are those of that trial, and `empty` is the cluster with nothing running.
    """
    nodes, params = empty.nodes, run.params
    card, real = smallest_card(nodes), has_real_gpus(nodes)
    if params.gpu_memory and share > ONE and any(node.gpus for node in nodes):
        return Refusal(
            ("gpu_memory",),
            f"{params.gpu_memory} + {format_size(CUDA_CONTEXT)} of CUDA context is more than "
            f"a card's {format_size(card)}",
        )
    if not empty.fits(bundles):
        return _does_not_fit_refusal(run, share, bundles, empty)
    if run.env.facts.needs_gpu and not any(bundle.gpus for bundle in bundles):
        return Refusal(("num_gpus", "env"), f"the env needs a GPU, and there is none{_NO_GPU}")
    for bundle in bundles:
        if real and bundle.gpus and memory_cap(bundle.gpus, card) <= 0:
            return Refusal(
                ("num_gpus_per_env_runner" if "runner" in bundle.role else _share_key(run),),
                f"{bundle.gpus / ONE:g} of a {format_size(card)} card is "
                f"{format_size(bundle.gpus * card / ONE)}, and a CUDA context alone takes "
                f"{format_size(CUDA_CONTEXT)}",
            )
    return _device_refusal(run, share, nodes)


def _share_key(run: Run) -> str:
    return "gpu_memory" if run.params.gpu_memory else "num_gpus"


def _does_not_fit_refusal(run: Run, share: int, bundles: Bundles, empty: Occupancy) -> Refusal:
    """The refusal for bundles that do not fit an empty cluster, with the spec keys to blame."""
    resource, advice = empty.lacking(bundles), ""
    keys: tuple[str, ...]
    if resource == "GPU":
        runners = ("num_gpus_per_env_runner",)
        keys = (_share_key(run), *runners) if share else runners
        if not any(node.gpus for node in empty.nodes):
            advice = _NO_GPU
    elif resource == "CPU":
        keys = _CPU_KEYS
    else:
        keys, buffer = run.params.memory_parameters, run.params.host_buffer(run.env.facts)
        if buffer.size:
            advice = (
                f"; {buffer.name} takes {format_size(buffer.size)}, and as much again while a "
                "checkpoint is written"
            )
    return Refusal(keys, f"a trial can never be placed: it {empty.shortfall(bundles)}{advice}")


def _device_refusal(run: Run, share: int, nodes: Sequence[Node]) -> Refusal | None:
    """Why the device that the run would get cannot compute as its parameters ask."""
    params, real = run.params, has_real_gpus(nodes)
    capability = min((node.capability for node in nodes if node.capability), default=None)
    learns_on_gpu = real and share > 0
    acts_on_gpu = real and run.config.engine.acts_on_gpu(params, share > 0)
    modes = [(name, mode, learns_on_gpu) for name, mode in params.learner_precisions.items()]
    modes.append(("inference_precision", params.inference_precision, acts_on_gpu))
    for name, mode, on_gpu in modes:
        if fault := mode_fault(mode, on_gpu, capability):
            return Refusal((name,), fault)
    if isinstance(params, StackableParams) and params.cuda_graphs is True and not learns_on_gpu:
        return Refusal(("cuda_graphs",), "cuda_graphs needs a GPU; this would compute on the CPU")
    return None
