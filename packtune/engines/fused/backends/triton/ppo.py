"""The loss of algorithms/ppo.py with its gradient, and the Adam of optimiser.py, in one kernel.

The losses work on a chunk of samples at once. `Row` points at each sample's row of the table of
`Targets`, and `End` just past it. `Heads` and `Slopes` point at each sample of the first head.
"""

import triton
import triton.language as tl

from packtune.engines.fused.backends import optimiser
from packtune.engines.fused.backends.triton.language import loop
from packtune.engines.fused.backends.triton.layers import (
    CHUNK,
    FIRST_LAYER,
    FREE_AT,
    FREE_OUTPUTS,
    MIDDLE,
    OUTPUTS,
    ROWS,
    TOWER_SIZE,
    TOWERS,
    aligned,
    backward,
    first_head_row,
    forward,
    load_inputs,
)
from packtune.engines.fused.nets import distributions

NUMBERS = (
    *("lr", "adam_epsilon", "weight_decay", "grad_clip"),
    *("clip_param", "vf_clip_param", "vf_loss_coeff", "entropy_coeff", "kl_coeff"),
    "vf_change_limit",
)
"""The parameters in a run's row of `Numbers`."""
LR, EPSILON, DECAY, GRAD_CLIP, CLIP, VF_CLIP, VF_COEFF, ENTROPY_COEFF, KL_COEFF, VF_REACH = (
    tl.constexpr(index) for index in range(len(NUMBERS))
)
ROW_OF_NUMBERS = tl.constexpr(len(NUMBERS))
STATISTICS = tl.constexpr(5)
# The table's last columns, counted back from its end.
OLD_VALUE, OLD_LOG_PROB, ADVANTAGE, VALUE_TARGET, WEIGHT = map(tl.constexpr, range(-5, 0))
BETA1, BETA2 = tl.constexpr(optimiser.BETA1), tl.constexpr(optimiser.BETA2)
LOG_STD_LIMIT = tl.constexpr(distributions.LOG_STD_LIMIT)
HALF_LOG_TAU = tl.constexpr(distributions.HALF_LOG_TAU)
# The weights that Adam moves at a time.
STRETCH = tl.constexpr(1024)


@triton.jit
def _at_most(x, limit):
    """min(x, limit). Unlike `tl.minimum` it keeps a NaN, by which a diverged run is known."""
    return tl.where(x > limit, limit, x)


@triton.jit
def _clamp(x, low, high):
    return _at_most(tl.where(x < low, low, x), high)


@triton.jit
def _surrogate(Numbers, End, log_prob):
    """The clipped objective's loss, and its slope by the log probability."""
    advantage, clip = tl.load(End + ADVANTAGE), tl.load(Numbers + CLIP)
    ratio = tl.exp(log_prob - tl.load(End + OLD_LOG_PROB))
    gain, limit = advantage * ratio, advantage * _clamp(ratio, 1 - clip, 1 + clip)
    return -_at_most(gain, limit), tl.where(gain > limit, 0.0, -gain)


@triton.jit
def _store_slope(At, slope, weight):
    """Store weight x slope, or 0 for padding, whose stale heads may not be finite."""
    tl.store(At, tl.where(weight == 0, 0.0, weight * slope))


@triton.jit
def _categorical_loss(Numbers, Row, End, Heads, Slopes, weight, choices):
    """A Discrete policy's loss, entropy and KL. `Row` has the one-hot action, then old log p."""
    top = tl.load(Heads)
    for k in loop(1, choices, 1):
        top = tl.maximum(top, tl.load(Heads + k * CHUNK))
    mass = tl.zeros((CHUNK,), tl.float32)
    log_prob, entropy, kl = mass, mass, mass
    for k in loop(0, choices, 1):
        mass += tl.exp(tl.load(Heads + k * CHUNK) - top)
    log_mass = tl.log(mass)
    for k in loop(0, choices, 1):
        log_p, old = tl.load(Heads + k * CHUNK) - top - log_mass, tl.load(Row + choices + k)
        log_prob += tl.load(Row + k) * log_p
        entropy -= tl.exp(log_p) * log_p
        kl += tl.exp(old) * (old - log_p)
    loss, pull = _surrogate(Numbers, End, log_prob)
    for k in loop(0, choices, 1):
        log_p = tl.load(Heads + k * CHUNK) - top - log_mass
        p, old_p = tl.exp(log_p), tl.exp(tl.load(Row + choices + k))
        slope = pull * (tl.load(Row + k) - p) + tl.load(Numbers + KL_COEFF) * (p - old_p)
        slope += tl.load(Numbers + ENTROPY_COEFF) * p * (log_p + entropy)
        _store_slope(Slopes + k * CHUNK, slope, weight)
    return loss, entropy, kl


@triton.jit
def _gaussian_axis(Row, Heads, Free, k, axes, is_free):
    """The terms of one axis. Its log deviation is a head, or else one of the `Free` weights."""
    raw = tl.load(tl.where(is_free, Free + k, Heads + (axes + k) * CHUNK))
    mean, log_std = tl.load(Heads + k * CHUNK), _clamp(raw, -LOG_STD_LIMIT, LOG_STD_LIMIT)
    inverse, narrowing = tl.exp(-log_std), tl.load(Row + 2 * axes + k) - log_std
    distance = (tl.load(Row + k) - mean) * inverse
    shift = (tl.load(Row + axes + k) - mean) * inverse
    spread = tl.exp(2 * narrowing) + shift * shift - 1
    return log_std, raw == log_std, inverse, distance, shift, spread, narrowing


@triton.jit
def _gaussian_loss(Numbers, Row, End, Heads, Slopes, weight, axes, Free, FreeGradient, is_free):
    """A Box policy's loss, entropy and KL. `Row` has actions, old means, old log deviations."""
    log_prob = tl.zeros((CHUNK,), tl.float32)
    entropy, kl = log_prob, log_prob
    for k in loop(0, axes, 1):
        log_std, _, _, distance, _, spread, narrowing = _gaussian_axis(
            Row, Heads, Free, k, axes, is_free
        )
        log_prob -= 0.5 * distance * distance + log_std + HALF_LOG_TAU
        entropy += log_std + (0.5 + HALF_LOG_TAU)
        kl += 0.5 * spread - narrowing
    loss, pull = _surrogate(Numbers, End, log_prob)
    kl_coeff, entropy_coeff = tl.load(Numbers + KL_COEFF), tl.load(Numbers + ENTROPY_COEFF)
    for k in loop(0, axes, 1):
        _, is_within, inverse, distance, shift, spread, _ = _gaussian_axis(
            Row, Heads, Free, k, axes, is_free
        )
        _store_slope(Slopes + k * CHUNK, inverse * (pull * distance - kl_coeff * shift), weight)
        widening = pull * (distance * distance - 1) - entropy_coeff - kl_coeff * spread
        widening = tl.where(is_within & (weight != 0), weight * widening, 0.0)
        if is_free:
            tl.store(FreeGradient + k, tl.load(FreeGradient + k) + tl.sum(widening))
        else:
            tl.store(Slopes + (axes + k) * CHUNK, widening)
    return loss, entropy, kl


@triton.jit
def _value_loss(Numbers, End, Head, Slope, weight):
    value, target, cap = tl.load(Head), tl.load(End + VALUE_TARGET), tl.load(Numbers + VF_CLIP)
    old, reach = tl.load(End + OLD_VALUE), tl.load(Numbers + VF_REACH)
    held = _clamp(value, old - reach, old + reach) - target
    is_held = tl.abs(held) > tl.abs(value - target)
    error = tl.where(is_held, held, value - target)
    slope = tl.where(is_held | (error * error > cap), 0.0, 2 * tl.load(Numbers + VF_COEFF) * error)
    _store_slope(Slope, slope, weight)
    return _at_most(error * error, cap)


@triton.jit
def _weighted_sum(values, weight):
    return tl.sum(tl.where(weight == 0, 0.0, weight * values))


@triton.jit
def _differentiate(
    Net, Weights, Gradient, Values, Observations, Table, columns, Picks, size, Numbers, Statistics,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, IS_GAUSSIAN: tl.constexpr,
):  # fmt: skip
    """Add the loss's gradient on the `size` rows that `Picks` names, and store its statistics."""
    towers, outputs = tl.load(Net + TOWERS), tl.load(Net + OUTPUTS)
    sample, to_slopes = tl.arange(0, CHUNK), tl.load(Net + ROWS) * CHUNK
    Slopes, Heads = Values + to_slopes, Values + first_head_row(Net) * CHUNK + sample
    counts = tl.zeros((CHUNK,), tl.float32)
    for first in loop(0, size, CHUNK, disable_licm=True):
        rows = tl.load(Picks + first + sample, first + sample < size, 0).to(tl.int64)
        counts += tl.load(Table + (rows + 1) * columns + WEIGHT, first + sample < size, 0.0)
    count = tl.maximum(tl.sum(counts), 1.0)
    policy_loss, vf_loss, entropy, kl = 0.0, 0.0, 0.0, 0.0
    for first in loop(0, size, CHUNK, disable_licm=True):
        samples = tl.minimum(size - first, CHUNK)
        rows = tl.load(Picks + first + sample, sample < samples, 0)
        load_inputs(Net, Values, Observations, rows, sample < samples, CHUNK)
        for tower in loop(0, towers, 1, disable_licm=True):
            at = tower * aligned(tl.load(Net + TOWER_SIZE))
            heads = tl.where(tower == 0, outputs + 2 - towers, 1)
            forward(
                Net, Weights + at, Values, Slopes, heads, samples,
                ACTIVATION, PRECISION, True, MIDDLE,
            )  # fmt: skip
            Row = Table + rows.to(tl.int64) * columns
            End = Row + columns
            weight = tl.load(End + WEIGHT, sample < samples, 0.0) / count
            if tower == towers - 1:
                Value = Heads + (heads - 1) * CHUNK
                errors = _value_loss(Numbers, End, Value, Value + to_slopes, weight)
                vf_loss += _weighted_sum(errors, weight)
            if tower == 0:
                if IS_GAUSSIAN:
                    free, free_at = tl.load(Net + FREE_OUTPUTS), tl.load(Net + FREE_AT)
                    losses, entropies, kls = _gaussian_loss(
                        Numbers, Row, End, Heads, Heads + to_slopes, weight,
                        (outputs + free) // 2, Weights + free_at, Gradient + free_at, free > 0,
                    )  # fmt: skip
                else:
                    losses, entropies, kls = _categorical_loss(
                        Numbers, Row, End, Heads, Heads + to_slopes, weight, outputs
                    )
                policy_loss += _weighted_sum(losses, weight)
                entropy += _weighted_sum(entropies, weight)
                kl += _weighted_sum(kls, weight)
            tl.debug_barrier()
            backward(
                Net, Weights + at, Gradient + at, Values, Slopes, heads, samples,
                ACTIVATION, PRECISION,
            )  # fmt: skip
    total = policy_loss + tl.load(Numbers + VF_COEFF) * vf_loss + tl.load(Numbers + KL_COEFF) * kl
    tl.store(Statistics, total - tl.load(Numbers + ENTROPY_COEFF) * entropy)
    tl.store(Statistics + 1, policy_loss)
    tl.store(Statistics + 2, vf_loss)
    tl.store(Statistics + 3, entropy)
    tl.store(Statistics + 4, kl)


@triton.jit
def _move(Weights, Gradient, Mean, Square, size, weight1, weight2, Numbers):
    """One step of Adam, after clipping and decay. It leaves the gradient at 0."""
    limit, scale = tl.load(Numbers + GRAD_CLIP), 1.0
    if limit != float("inf"):
        squares = tl.zeros((STRETCH,), tl.float32)
        for first in loop(0, size, STRETCH):
            at = first + tl.arange(0, STRETCH)
            slope = tl.load(Gradient + at, at < size, 0.0)
            squares += slope * slope
        scale = _at_most(limit / (tl.sqrt(tl.sum(squares)) + 1e-6), 1.0)
    root, decay = tl.sqrt(weight2), tl.load(Numbers + DECAY)
    rate, epsilon = tl.load(Numbers + LR) * root / weight1, tl.load(Numbers + EPSILON) * root
    for first in loop(0, size, STRETCH):
        at = first + tl.arange(0, STRETCH)
        weights, mean = tl.load(Weights + at, at < size, 0.0), tl.load(Mean + at, at < size, 0.0)
        slope = scale * tl.load(Gradient + at, at < size, 0.0) + decay * weights
        mean += (1 - BETA1) * (slope - mean)
        square = BETA2 * tl.load(Square + at, at < size, 0.0) + (1 - BETA2) * slope * slope
        tl.store(Weights + at, weights - rate * mean / (tl.sqrt(square) + epsilon), at < size)
        tl.store(Mean + at, mean, at < size)
        tl.store(Square + at, square, at < size)
        tl.store(Gradient + at, 0.0, at < size)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["seen_rows", "table_rows", "columns", "minibatches", "size"])
def descend(
    Net, Weights, Mean, Square, Weight1, Weight2, Gradient, Scratch,
    Observations, seen_rows, Table, table_rows, columns, Order, minibatches, size,
    Numbers, Statistics,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, IS_GAUSSIAN: tl.constexpr,
    WGMMA: tl.constexpr,
):  # fmt: skip
    """For the run of each program: a step for each minibatch of Order [runs, minibatches, size].

    `Gradient` must start as zeros. `Statistics` gets those of the last minibatch. `WGMMA` is as in
    `binding.form`.
    """
    run = tl.program_id(0).to(tl.int64)
    length = tl.load(Net + TOWERS) * aligned(tl.load(Net + TOWER_SIZE))
    Weights, Gradient = Weights + run * length, Gradient + run * length
    Mean, Square = Mean + run * length, Square + run * length
    Values = Scratch + run * 2 * tl.load(Net + ROWS) * CHUNK
    Observations += run * seen_rows * tl.load(Net + FIRST_LAYER)
    Table += run * table_rows * columns
    Numbers, Statistics = Numbers + run * ROW_OF_NUMBERS, Statistics + run * STATISTICS
    weight1, weight2 = tl.load(Weight1 + run), tl.load(Weight2 + run)
    for minibatch in loop(0, minibatches, 1, disable_licm=True):
        Picks = Order + (run * minibatches + minibatch) * size
        _differentiate(
            Net, Weights, Gradient, Values, Observations, Table, columns, Picks, size,
            Numbers, Statistics, ACTIVATION, PRECISION, IS_GAUSSIAN,
        )  # fmt: skip
        weight1, weight2 = weight1 * BETA1 + (1 - BETA1), weight2 * BETA2 + (1 - BETA2)
        _move(Weights, Gradient, Mean, Square, length, weight1, weight2, Numbers)
    tl.store(Weight1 + run, weight1)
    tl.store(Weight2 + run, weight2)
