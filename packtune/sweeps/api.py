"""The functions that `import sweeps` offers."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from packtune.analysis.storage import Location
from packtune.search_spaces.document import SpecSource
from packtune.sweeps.cluster import Where
from packtune.sweeps.driver import run_sweep
from packtune.sweeps.preparation import prepare

if TYPE_CHECKING:
    from packtune.analysis.sweep import Sweep


def run(
    spec: SpecSource,
    out: Location,
    *,
    overrides: Iterable[str] = (),
    cpus: int | None = None,
    simulate_gpus: int = 0,
    address: str | None = None,
    retry_failed: bool = False,
) -> "Sweep":
    """Run, resume or extend the sweep that `spec`, a path or a dict, describes.

    `overrides` are 'KEY=VALUE' texts, as for `--set`. A Ray that the program has started is used,
    and left running. Raises `BadInput` before anything starts, `SweepError` where the sweep cannot
    go on, and KeyboardInterrupt once it has stopped cleanly. A failed run or check raises nothing.
    """
    from packtune.analysis.sweep import load

    where = Where(cpus, simulate_gpus, address)
    run_sweep(prepare(spec, overrides), out, where, retry_failed)
    return load(out)
