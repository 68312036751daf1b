"""What a trial costs in time and GPU memory, by the size of its stack: measured or estimated."""

from dataclasses import dataclass

from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.hyperparameters.values import MIB
from packtune.resources.bundles import engine_footprint
from packtune.search_spaces.configs import Run

START_SECONDS = {"cpu": 5.0, "gpu": 20.0}
"""A trial's time until its first iteration. A GPU must also set up CUDA, kernels and graphs."""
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

    `load` is the part of the time that one trial keeps the card busy, and `steps` are those of one
    run in an iteration. Both are 0 where unknown.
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
    env_step = _EMULATOR_SECONDS / params.num_env_threads if env.threaded else _ENV_SECONDS
    host = steps * overhead.step
    host_per_run = samples * (overhead.sample + (0 if env.is_torch else env_step))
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
    return TrialCost(_WORKSPACES, tensors, host + card, host_per_run + card_per_run, load)
