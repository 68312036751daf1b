"""Works out a trial's placement group bundles: what each of its processes reserves."""

import itertools
import math
from dataclasses import dataclass
from typing import Literal

from packtune.hyperparameters.values import MIB
from packtune.search_spaces.configs import Footprint, Run

# Ray counts resources in ten-thousandths. Counting in the same whole units avoids rounding.
ONE = 10_000
# Card memory that a process holds outside torch's allocator: CUDA context and library handles.
CUDA_CONTEXT = 768 * MIB
# Host memory that CUDA's libraries add to a process.
_CUDA_LIBRARIES = 1024 * MIB
_ENV_PROCESS_BYTES, _EMULATOR_BYTES = 96 * MIB, 4 * MIB
# Tune reuses an actor only for equal bundles, so memory is reserved in coarse steps.
MEMORY_STEP = 256 * MIB

# The prefix of the resource by which Ray marks a node with its cards' type.
ACCELERATOR = "accelerator_type:"

BundleRole = Literal["main", "env runner", "evaluation runner", "learner"]


@dataclass(frozen=True)
class Bundle:
    """What one process of a trial reserves.

    `cpus` and `gpus` are in units of 1 / ONE, `memory` in bytes.
    """

    role: BundleRole
    cpus: int
    gpus: int
    memory: int

    def for_ray(self, accelerator: str | None = None) -> dict[str, float]:
        """The bundle as a placement group takes it. `accelerator` ties its GPUs to a card type."""
        amounts = {"CPU": self.cpus / ONE, "GPU": self.gpus / ONE, "memory": self.memory}
        if accelerator and self.gpus:
            amounts[ACCELERATOR + accelerator] = 0.001
        return {name: amount for name, amount in amounts.items() if amount}


Bundles = tuple[Bundle, ...]


def units(amount: float) -> int:
    """Convert CPUs or GPUs to units of 1 / ONE. Rounds down, so that three thirds fit one card."""
    return math.floor(amount * ONE + 1e-6)


def memory_cap(share: int, card_memory: int) -> int:
    """Bytes that torch may allocate on a card under a share."""
    return min(share, ONE) * card_memory // ONE - CUDA_CONTEXT


def engine_footprint(run: Run) -> Footprint:
    return run.config.engine.footprint(run.params, run.env.facts)


def _host_bytes(run: Run) -> int:
    """The host memory that a run's buffer and emulators need, whichever device trains it.

    The buffer counts twice, since it is copied while a checkpoint is written.
    """
    env = run.env.facts
    emulators = run.params.num_envs_per_env_runner * _EMULATOR_BYTES if env.threaded else 0
    return 2 * run.params.host_buffer(env).size + emulators


def env_processes(run: Run, stack: int) -> int:
    """How many env processes a trial of `stack` runs starts: at most one for each env."""
    envs = 1 if run.env.facts.is_vector else run.params.num_envs_per_env_runner
    return min(run.params.num_env_processes, stack * envs)


def bundles_for(run: Run, share: int, stack: int, real_gpus: bool, node_cpus: float) -> Bundles:
    """The bundles of a trial that trains `stack` runs like this one, with `share` for each learner.

    They are in RLlib's order, on which its runners rely. `node_cpus` are the largest node's: env
    processes that ask for more get all of those, since they may only be waiting.
    """
    params, footprint = run.params, engine_footprint(run)

    def bundle(role: BundleRole, cpus: float, gpus: int, data: int = 0) -> Bundle:
        memory = footprint.process + data + (_CUDA_LIBRARIES if gpus and real_gpus else 0)
        return Bundle(role, units(cpus), gpus, math.ceil(memory / MEMORY_STEP) * MEMORY_STEP)

    def with_env_threads(cpus: float) -> float:
        """The CPUs of a process that steps envs: its own or its env threads', whichever is more.

        They do not add up, since the process waits while the threads work.
        """
        return max(cpus, params.num_env_threads) if params.num_env_threads > 1 else cpus

    on_card = share and real_gpus and params.model != "mlp"
    data = stack * (_host_bytes(run) + (0 if on_card else footprint.tensors))
    runner = with_env_threads(params.num_cpus_per_env_runner), units(params.num_gpus_per_env_runner)
    main_cpus = params.num_cpus_for_main_process
    if not params.num_env_runners:
        main_cpus = with_env_threads(main_cpus)
    if processes := env_processes(run, stack):
        main_cpus = max(main_cpus, min(processes * params.num_cpus_per_env_process, node_cpus))
        data += processes * _ENV_PROCESS_BYTES
    return (
        bundle("main", main_cpus, 0 if params.num_learners else share, data),
        *[bundle("env runner", *runner)] * params.num_env_runners,
        *[bundle("evaluation runner", *runner)] * params.evaluation_num_env_runners,
        *[bundle("learner", 1, share)] * params.num_learners,
    )


def itemise(bundles: Bundles, resource: str) -> str:
    """Add up one resource for a message, as in '0.4 main + 2 x 0.1 env runner = 0.6 GPUs'."""
    attribute, scale, unit = {
        "CPU": ("cpus", ONE, "CPUs"),
        "GPU": ("gpus", ONE, "GPUs"),
        "memory": ("memory", 1024 * MIB, "GiB"),
    }[resource]
    terms, total = [], 0.0
    for bundle, group in itertools.groupby(bundles):
        count, amount = len(list(group)), getattr(bundle, attribute) / scale
        if amount:
            terms.append(f"{f'{count} x ' if count > 1 else ''}{amount:g} {bundle.role}")
            total += count * amount
    return f"{' + '.join(terms)} = {total:g} {unit}"
