"""The back ends, and the choice among them."""

from packtune.engines.compilers import NoCompiler
from packtune.engines.fused.backends.base import Backend, Workload
from packtune.engines.fused.backends.c.binding import CBackend
from packtune.engines.fused.backends.compiled import CompiledBackend

BACKENDS: list[type[Backend]] = [CBackend, CompiledBackend, Backend]
"""The first that suits a workload computes it."""


def choose_backend(workload: Workload) -> Backend:
    """Where a back end cannot be built, the next takes over and the report says so."""
    notes = []
    for backend in (each for each in BACKENDS if each.suits(workload)):
        try:
            chosen = backend(workload)
            break
        except NoCompiler as error:
            notes.append(f"it ran eagerly, which is slower: {error}")
    chosen.notes = notes
    return chosen
