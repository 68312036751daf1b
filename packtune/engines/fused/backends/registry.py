"""The back ends, and the choice among them."""

from packtune.engines.compilers import NoCompiler
from packtune.engines.fused.backends.base import Backend, Unsuited, Workload
from packtune.engines.fused.backends.c.binding import CBackend
from packtune.engines.fused.backends.c.replay import CReplayBackend
from packtune.engines.fused.backends.compiled import CompiledBackend
from packtune.engines.fused.backends.descent import Loss
from packtune.engines.fused.backends.triton.backend import TritonBackend, TritonWithoutWgmma

BACKENDS: list[type[Backend]] = [
    CBackend,
    CReplayBackend,
    TritonBackend,
    TritonWithoutWgmma,
    CompiledBackend,
    Backend,
]
"""The first that suits a workload computes it."""


def choose_backend(workload: Workload, loss: Loss | None = None) -> Backend:
    """Build the first back end that suits. If that fails, try the next, and tell the report."""
    faults = []
    for backend in (each for each in BACKENDS if each.suits(workload)):
        try:
            chosen = backend(workload)
            if loss:
                chosen.verify(loss)
            break
        except (NoCompiler, Unsuited) as error:
            faults.append(str(error))
    instead = "on torch's kernels" if workload.setup.on_gpu_path else "eagerly"
    if isinstance(chosen, TritonBackend):
        instead = f"on {chosen.compiler}"
    for fault in dict.fromkeys(faults):
        workload.setup.notes.append(f"it ran {instead}, which is slower: {fault}")
    return chosen
