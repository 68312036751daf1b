"""The functions that `import sweeps` offers."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from packtune.analysis.storage import Location
from packtune.search_spaces.document import SpecSource
from packtune.sweeps.cluster import Where
from packtune.sweeps.driver import run_sweep
from packtune.sweeps.preparation import prepare

if TYPE_CHECKING:
    import gymnasium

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


def export(folder: Location, output: Location, *, config_id: str | None = None) -> list[str]:
    """Write a sweep's best config, or the one named, into the folder `output`.

    It gets the config as a spec and as an RLlib script, the policy of its best seed, a video of
    that where the env gives images, and the sweep's Optuna study. Returns a remark on each thing
    that could not be carried over.
    """
    from packtune.sweeps.exporting import export_config

    return export_config(folder, output, config_id)


def load_policy(
    folder: Location, env: "gymnasium.Env[Any, Any] | gymnasium.vector.VectorEnv[Any, Any, Any]"
) -> Callable[[Any], Any]:
    """The policy that `export` wrote to `folder`, as a function from an observation of `env` to
    its greedy action. For a vector env, it takes the observation of one of its envs."""
    from packtune.sweeps.policies import exported_policy

    return exported_policy(folder, env)
