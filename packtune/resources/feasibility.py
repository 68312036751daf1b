"""Configs that a given cluster can never train."""

from packtune.resources.bundles import CUDA_CONTEXT, ONE, Bill
from packtune.resources.footprint import buffer_bytes
from packtune.resources.occupancy import Occupancy
from packtune.resources.sizing import has_real_gpus, memory_cap, smallest_card
from packtune.search_spaces.configs import Config
from packtune.search_spaces.env_facts import EnvFacts
from packtune.search_spaces.rules import Refusal
from packtune.search_spaces.values import format_size

# The first CUDA compute capability with each mode in hardware.
_CAPABILITY = {"tf32": 8.0, "bf16-mixed": 8.0, "bf16": 8.0}
_NO_GPU = "; to try a plan without one, pass --simulate-gpus N"


def mode_fault(mode: str, on_gpu: bool, capability: float | None) -> str | None:
    """Why a device cannot compute in a precision mode."""
    if mode == "tf32" and not on_gpu:
        return "tf32 exists only on a GPU, and this would compute on the CPU"
    if on_gpu and capability and capability < _CAPABILITY.get(mode, 0):
        return f"{mode} needs compute capability {_CAPABILITY[mode]}; the card has {capability}"
    return None


def obstacle(
    config: Config, env: EnvFacts, share: int, bill: Bill, empty: Occupancy
) -> Refusal | None:
    """`bill` is that of a trial with a single run."""
    nodes = empty.nodes
    params, card, real = config.params, smallest_card(nodes), has_real_gpus(nodes)
    no_gpu = not any(node.gpus for node in nodes)
    learner_key = "gpu_memory" if params["gpu_memory"] else "num_gpus"
    if params["gpu_memory"] and share > ONE and not no_gpu:
        return Refusal(
            ("gpu_memory",),
            f"{params['gpu_memory']} + {format_size(CUDA_CONTEXT)} of CUDA context is more than "
            f"a card's {format_size(card)}",
        )
    if not empty.fits(bill):
        keys = {
            "GPU": (learner_key,) * bool(share) + ("num_gpus_per_env_runner",),
            "CPU": (
                "num_env_runners",
                "num_learners",
                "num_env_threads",
                "num_cpus_for_main_process",
            ),
            "memory": ("replay_capacity", "n_pi", "train_batch_size", "num_env_runners"),
        }[resource := empty.lacking(bill)]
        advice = _NO_GPU if resource == "GPU" and no_gpu else ""
        if resource == "memory" and (buffer := buffer_bytes(params, env)):
            advice = (
                f"; PPG's buffer of n_pi batches takes {format_size(buffer)}, and as much again "
                "while a checkpoint is written"
            )
        return Refusal(keys, f"a trial can never be placed: it {empty.shortfall(bill)}{advice}")
    if env.needs_gpu and not any(bundle.gpus for bundle in bill):
        return Refusal(("num_gpus", "env"), f"the env needs a GPU, and there is none{_NO_GPU}")
    for bundle in bill:
        if real and bundle.gpus and memory_cap(bundle.gpus, card) <= 0:
            return Refusal(
                ("num_gpus_per_env_runner" if "runner" in bundle.role else learner_key,),
                f"{bundle.gpus / ONE:g} of a {format_size(card)} card is "
                f"{format_size(bundle.gpus * card / ONE)}, and a CUDA context alone takes "
                f"{format_size(CUDA_CONTEXT)}",
            )
    capability = min((node.capability for node in nodes if node.capability), default=None)
    acts_on_gpu = share if config.engine == "fused" else params["num_gpus_per_env_runner"]
    modes = {"precision": share, "aux_precision": share, "inference_precision": acts_on_gpu}
    for name, holds in modes.items():
        if fault := mode_fault(params.get(name, "fp32"), bool(holds) and real, capability):
            return Refusal((name,), fault)
    if params.get("cuda_graphs") and not (share and real):
        return Refusal(("cuda_graphs",), "cuda_graphs needs a GPU; this would compute on the CPU")
    return None
