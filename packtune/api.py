"""The public functions that take a spec or write files. Importing this registers our env ids."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from packtune.cli.plan import PlanSummary, plan_sweep
from packtune.cluster.connection import RayOptions
from packtune.envs.torch_env import TorchEnv
from packtune.errors import BadInput
from packtune.process_state import interruptible
from packtune.search_spaces.reading.document import SpecSource
from packtune.search_spaces.reading.validation import SpecReader
from packtune.store.files.storage import Location
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.searches.registry import SEARCH_METHODS

if TYPE_CHECKING:
    import pandas as pd

    from packtune.analysis.sweep import Sweep
    from packtune.interop.policies import Policy

__all__ = ["TorchEnv", "expand", "export", "extend", "load_policy", "plan", "run", "tune"]


def tune(
    env: "str | Callable[..., Any]",
    *,
    seconds: float,
    out: Location | None = None,
    algorithm: str | type | None = None,
    wrappers: Iterable[Any] = (),
    overrides: Iterable[str] = (),
    cpus: int | None = None,
) -> "Sweep":
    """Find good settings for an env within `seconds`, with no spec.

    It writes its spec to `out`/spec.yaml, and the winner's spec and policy to `out`/best. By
    default `out` is results/ and the env's name. The same call goes on where it stopped, and one
    with more seconds searches further. `env`, `algorithm` and `wrappers` are as in a spec; by
    default the algorithm is PPO, but SAC or DQN for a goal env. The other arguments and the errors
    are those of `run`; too short a time to learn is `BadInput`.
    """
    with interruptible():
        from packtune.analysis.sweep import Sweep
        from packtune.cli.tuning.command import default_folder, tune_env

        out = out or default_folder(env, algorithm)
        wrappers, overrides = ([x] if isinstance(x, str) else [*x] for x in (wrappers, overrides))
        return Sweep(tune_env(env, seconds, out, algorithm, wrappers, overrides, cpus))


def run(
    spec: SpecSource,
    out: Location,
    *,
    overrides: Iterable[str] = (),
    cpus: int | None = None,
    simulate_gpus: int = 0,
    address: str | None = None,
    retry_failed: bool = False,
    accept_code_change: bool = False,
    trust: bool = False,
) -> "Sweep":
    """Run, resume or extend the sweep that `spec`, a path or a dict, describes.

    `overrides` are 'KEY=VALUE' texts, as for `--set`. A Ray that the program has started is used,
    and left running. Raises `BadInput` before anything starts, `SweepError` where the sweep cannot
    go on, and KeyboardInterrupt once it has stopped cleanly. A failed run or check raises nothing.
    With `trust`, what someone else has left in `out` is loaded though it may be code.
    """
    with interruptible():
        from packtune.analysis.sweep import load
        from packtune.cli.frontend import TERMINAL
        from packtune.sweeps.driver import run_sweep

        ray_options = RayOptions(cpus, simulate_gpus, address)
        reader = SpecReader(spec, overrides)
        run_sweep(reader, out, ray_options, TERMINAL, retry_failed, accept_code_change, trust=trust)
    return load(out)


def extend(
    folder: Location,
    *,
    top: int,
    steps: int,
    spec: SpecSource | None = None,
    cpus: int | None = None,
    simulate_gpus: int = 0,
    address: str | None = None,
    accept_code_change: bool = False,
    trust: bool = False,
) -> "Sweep":
    """Train the `top` best configs of a finished sweep on, until each run has `steps` in all.

    They then rank before the others. Pass the sweep's `spec` if its env or a wrapper is an object
    and not a name. The other arguments and the errors are those of `run`.
    """
    with interruptible():
        from packtune.analysis.sweep import load
        from packtune.cli.frontend import TERMINAL
        from packtune.sweeps.resume.extension import extend_sweep

        ray_options = RayOptions(cpus, simulate_gpus, address)
        extend_sweep(
            folder, top, steps, ray_options, TERMINAL, None, accept_code_change, spec, trust
        )
    return load(folder)


def expand(spec: SpecSource, *, overrides: Iterable[str] = ()) -> "pd.DataFrame":
    """List the configs that a new sweep of `spec` would train, a row for each. Starts no Ray.

    The columns are `config_id`, `engine`, `skipped`, `algorithm` and every parameter. `skipped`
    holds the reason where a config is impossible. Raises `BadInput` for a faulty spec, and for a
    search whose configs depend on its results, such as Optuna's.
    """
    from packtune.analysis.results.frames import config_frame

    prepared = prepare(spec, overrides)
    method = prepared.spec.search.method
    if SEARCH_METHODS[method].is_adaptive:
        raise BadInput(
            f"{method} chooses configs from the results so far, so they cannot be listed in "
            "advance; those of 'method: random' can"
        )
    if prepared.spec.search.is_open_ended:
        raise BadInput("search.seconds decides how many configs are drawn; give search.samples too")
    return config_frame(prepared.configs)


def plan(
    spec: SpecSource,
    *,
    overrides: Iterable[str] = (),
    gpus: int | None = None,
    cpus: int | None = None,
    nodes: int | None = None,
    memory: str | None = None,
    gpu_memory: str | None = None,
    simulate_gpus: int = 0,
) -> PlanSummary:
    """Work out a sweep's trials, and how many would run at once. Starts no Ray and trains nothing.

    It plans for `nodes` equal nodes as the other arguments describe them. With no description, it
    plans for where `run` would train: this machine, or a Ray that the program has started.

    Sizes are texts such as '80GiB'. The result has the keys of `packtune plan --json` as
    attributes, and prints as `packtune plan` does. Raises `BadInput` if nothing could be trained.
    """
    facts = {"gpus": gpus, "count": nodes, "memory": memory, "gpu_memory": gpu_memory}
    return plan_sweep(spec, overrides, RayOptions(cpus, simulate_gpus), (), **facts)


def export(
    folder: Location,
    output: Location,
    *,
    config_id: str | None = None,
    env: str | None = None,
    onnx: bool = True,
    trust: bool = False,
) -> list[str]:
    """Write a sweep's best config, or the one named, into the folder `output`.

    It gets the config as a spec and as an RLlib script, the policy of its best seed, a video of
    that where the env gives images, and the sweep's Optuna study. Returns a remark on each thing
    that could not be carried over. With a list of envs, the policy is that of `env`, or the first.
    With `onnx` it is also written as ONNX. That and the video build the env and the model, which
    for someone else's folder needs `trust`.
    """
    from packtune.interop.export.exporting import export_config

    return export_config(folder, output, config_id, env, onnx, trust)


def load_policy(
    folder: Location,
    env: Any,
    *,
    model: str | Callable[..., Any] | None = None,
) -> "Policy":
    """Load the policy that `export` wrote to `folder`, as a function from observation to action.

    The action is the greedy one. For a vector env, it takes the observation of one of its envs.
    Pass `action_mask=` to one that was trained with masks, unless the observation holds them. Call
    its `reset()` as each episode begins, which an LSTM needs. Raises `BadInput` where the policy
    does not fit `env`. For an env of PettingZoo or VMAS, also pass `agent=` with each observation.

    No code that the file names is run. For a policy with your own module, pass that as `model`:
    its class, or 'file.py:Class'.
    """
    from packtune.interop.policies import Policy, with_named_model
    from packtune.store.runs.policies import read_exported_policy

    return Policy(with_named_model(read_exported_policy(folder), model), env)
