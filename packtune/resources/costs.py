"""What a trial costs in time and GPU memory, by the size of its stack: measured or estimated."""

from dataclasses import dataclass

from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.hyperparameters.values import MIB
from packtune.resources.bundles import engine_footprint
from packtune.resources.jax_share import JAX_PART, shares_with_jax
from packtune.resources.run_time import TimeModel
from packtune.search_spaces.configs import Run

START_SECONDS = {"cpu": 5.0, "gpu": 20.0}
"""A trial's time until its first iteration. A GPU must also set up CUDA, kernels and graphs."""
TIMED_ITERATIONS = 2
"""The fewest that a measurement times, so that one may still compile."""
LOAD_LAG_SECONDS, LOAD_SECONDS = 2.0, 1.0
"""A card's load is read for the second of these, once the first has passed. NVML reports its last
finished sample, and one takes up to a second."""
# A stack is sized to this fraction of its memory cap, since the allocator fragments.
_USABLE_FRACTION = 0.8
# What torch's matrix libraries take from the allocator before any run does.
_WORKSPACES = 96 * MIB

# The estimates need only be right to a factor of a few: where more matters, there is time to
# measure. Those of a core are rounded from docs/internals/performance.md, and those of a card
# are guesses.
_CORE_PRODUCTS, _CARD_PRODUCTS = 25e9, 2.5e12
_CARD_SECONDS_A_STEP, _CARD_SECONDS_AN_UPDATE = 100e-6, 300e-6
_HOST_SECONDS_A_RUN = 30e-6
_ENV_SECONDS, _EMULATOR_SECONDS = 2e-6, 300e-6
_TYPICAL_STACK = 16
# JAX's memory is a guess too: its libraries' scratch, and so many copies of each env's state for a
# step's intermediate arrays. A state that is hidden in an env counts as so many observations.
_JAX_WORKSPACES, _STATES_A_STEP, _OBSERVATIONS_A_STATE = 256 * MIB, 16, 32


@dataclass(frozen=True)
class Measurement:
    """The time and peak GPU memory of one iteration of `stack` runs, each of `steps` env steps."""

    stack: int
    seconds: float
    peak_memory: int
    steps: int = 0


@dataclass(frozen=True)
class TrialCost:
    """A linear model of a trial's time per iteration and its GPU memory, by stack size.

    `load` is the part of the time that one trial keeps the card busy: 0 with no card, and 1 where
    it is unknown. `steps` are those of one run in an iteration, or 0 where unknown.
    """

    memory: float
    memory_per_run: float
    seconds: float = 1.0
    seconds_per_run: float = 1.0
    load: float = 0.0
    steps: int = 0

    @staticmethod
    def fit(small: Measurement, large: Measurement, load: float) -> "TrialCost":
        """Fit the model through the measurements of a small and a large stack."""
        extra = max(large.stack - small.stack, 1)
        memory = max(large.peak_memory - small.peak_memory, 0) / extra
        seconds = max(large.seconds - small.seconds, 0) / extra
        return TrialCost(
            memory=max(small.peak_memory - memory * small.stack, 0),
            memory_per_run=memory,
            seconds=max(small.seconds - seconds * small.stack, 1e-9),
            seconds_per_run=seconds,
            load=load,
            steps=large.steps,
        )

    def iteration_seconds(self, stack: float) -> float:
        return self.seconds + self.seconds_per_run * stack

    def at_work(self, trials: float, cards: int) -> float:
        """How many of these trials make progress at a time, if they take turns on the cards."""
        return min(trials, cards / self.load) if self.load else trials

    def stack_within(self, cap: float) -> int:
        """The largest stack that fits `cap` bytes of GPU memory, with room for fragmentation."""
        return int((cap * _USABLE_FRACTION - self.memory) / max(self.memory_per_run, 1))


def estimated_cost(run: Run, on_gpu: bool) -> TrialCost:
    """Estimate a cost from the sizes of the net and the batch, taking the env to be quick."""
    params, env, overhead = run.params, run.env.facts, run.config.engine.overhead
    steps, samples, policies = params.rollout_length, params.batch_rows, params.policies(env)
    updates = sum(own.updates for own, _ in policies)
    # A backward pass has twice the products of a forward one.
    products = sum(
        own.net_size(facts).products * (own.batch_rows + 3 * own.updates * own.minibatch_rows)
        for own, facts in policies
    )
    host = steps * overhead.step
    host_per_run = samples * (overhead.sample + _host_env_seconds(run, on_gpu))
    host_per_run += updates * overhead.update + _HOST_SECONDS_A_RUN
    tensors = engine_footprint(run).tensors
    if not on_gpu:
        return TrialCost(_WORKSPACES, tensors, host, host_per_run + products / _CORE_PRODUCTS)
    card, card_per_run = updates * _CARD_SECONDS_AN_UPDATE, products / _CARD_PRODUCTS
    if env.is_torch and run.config.stacks:
        host, card = 0, card + steps * _CARD_SECONDS_A_STEP
    if isinstance(params, StackableParams) and params.cuda_graphs == "auto":
        tensors *= 2  # A CUDA graph keeps a second copy of them.
    stack = _TYPICAL_STACK if run.config.stacks else 1
    busy = card + stack * card_per_run
    load = busy / (busy + host + stack * host_per_run)
    return TrialCost(*_memory(run, tensors), host + card, host_per_run + card_per_run, load)


def _host_env_seconds(run: Run, on_gpu: bool) -> float:
    """The host's time for a step of one env. A batched one takes none where a card steps it."""
    env = run.env.facts
    if env.is_torch or (on_gpu and (env.is_jax or env.simulation)):
        return 0
    if env.is_jax:
        return TimeModel.guessed(run.config).timing.seconds
    return _EMULATOR_SECONDS / run.params.num_env_threads if env.threaded else _ENV_SECONDS


def _memory(run: Run, tensors: int) -> tuple[float, float]:
    """What a share must allow for a trial and for each run, if torch needs `tensors` for each."""
    if not shares_with_jax(run):
        return _WORKSPACES, tensors
    params, env = run.params, run.env.facts
    observation = 4 * env.observation_size
    state = env.state_bytes or _OBSERVATIONS_A_STATE * observation
    # It may also hold a batch's observations, before and after each step.
    of_jax = _STATES_A_STEP * state * params.num_envs_per_env_runner
    of_jax += 2 * observation * params.batch_rows
    return _JAX_WORKSPACES / JAX_PART, max(of_jax / JAX_PART, tensors / (1 - JAX_PART))
