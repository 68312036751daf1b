"""An MLP's forward and backward pass for one run, as functions for the kernels.

A net's shape is data and not code, so one compiled kernel serves every shape. The passes work in
a program's own scratch memory, which has a row of `CHUNK` samples for each input and each unit.
The rows of the activations come first, and those of the loss's slopes follow in the same order.

One thread reads what another wrote, so a barrier follows each layer.
"""

import triton
import triton.language as tl

from packtune.engines.fused.backends.triton import shapes
from packtune.engines.fused.backends.triton.language import IS_INTERPRETED, loop

CHUNK = tl.constexpr(shapes.CHUNK)
# The sides of a product's tiles. Larger ones would spill registers on an A100.
WIDE, MIDDLE, NARROW = tl.constexpr(64), tl.constexpr(32), tl.constexpr(16)
# The entries of `shapes.net_table`.
LAYERS, TOWERS, OUTPUTS, FREE_OUTPUTS, TOWER_SIZE, FREE_AT, ROWS, FIRST_LAYER = (
    tl.constexpr(index) for index in range(8)
)


@triton.jit
def aligned(count):
    """Tell the compiler that `count` is a multiple of 16, so that it loads whole vectors."""
    return count // 16 * 16


@triton.jit
def layer_of(Net, index, IS_FIRST: tl.constexpr):
    """A layer's inputs and units, where its weights and biases start, and its two first rows."""
    entry = Net + FIRST_LAYER + 5 * index
    inputs = tl.load(entry)
    if not IS_FIRST:
        inputs = aligned(inputs)
    input_row = tl.load(entry + 4)
    weight_at, bias_at = aligned(tl.load(entry + 2)), aligned(tl.load(entry + 3))
    return inputs, tl.load(entry + 1), weight_at, bias_at, input_row, input_row + inputs


@triton.jit
def _add_product(total, left, right, PRECISION: tl.constexpr):
    if PRECISION == "bf16":
        left, right = left.to(tl.bfloat16), right.to(tl.bfloat16)
        if IS_INTERPRETED:  # It can round to bfloat16, and cannot multiply in it.
            left, right = left.to(tl.float32), right.to(tl.float32)
        total = tl.dot(left, right, total)
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def _activate(x, SlopeAt, mask, ACTIVATION: tl.constexpr, TRAINS: tl.constexpr):
    """Apply the activation. SiLU's derivative does not follow from its value, so it is stored."""
    if ACTIVATION == "tanh":
        x = 2 / (1 + tl.exp(-2 * x)) - 1
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "silu":
        gate = 1 / (1 + tl.exp(-x))
        if TRAINS:
            tl.store(SlopeAt, gate * (1 + x * (1 - gate)), mask)
        x = x * gate
    return x


@triton.jit
def _derivative(ValueAt, SlopeAt, mask, ACTIVATION: tl.constexpr):
    if ACTIVATION == "tanh":
        value = tl.load(ValueAt, mask, 0.0)
        derivative = 1 - value * value
    elif ACTIVATION == "relu":
        derivative = (tl.load(ValueAt, mask, 0.0) > 0).to(tl.float32)
    else:
        derivative = tl.load(SlopeAt, mask, 0.0)
    return derivative


@triton.jit
def _forward_layer(
    Net, index, Weights, Values, Slopes, heads, samples,
    IS_FIRST: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    TRAINS: tl.constexpr, SAMPLES: tl.constexpr,
):  # fmt: skip
    """values[unit] = activation(sum of weight[unit, input] values[input] + bias[unit])

    The last layer has no activation, and computes only its first `heads` units.
    """
    UNITS: tl.constexpr = NARROW if ACTIVATION == "none" else WIDE
    INPUTS: tl.constexpr = NARROW if IS_FIRST else MIDDLE
    inputs, units, weight_at, bias_at, input_row, row = layer_of(Net, index, IS_FIRST)
    if ACTIVATION == "none":
        units = heads
    for first_unit in loop(0, units, UNITS):
        unit = first_unit + tl.arange(0, UNITS)[:, None]
        for first_sample in loop(0, samples, SAMPLES):
            sample = first_sample + tl.arange(0, SAMPLES)[None, :]
            total = tl.zeros((UNITS, SAMPLES), tl.float32)
            for first_input in loop(0, inputs, INPUTS):
                across = first_input + tl.arange(0, INPUTS)[None, :]
                down = first_input + tl.arange(0, INPUTS)[:, None]
                in_layer = (unit < units) & (across < inputs)
                weight = tl.load(Weights + weight_at + unit * inputs + across, in_layer, 0.0)
                seen = tl.load(Values + (input_row + down) * CHUNK + sample, down < inputs, 0.0)
                total = _add_product(total, weight, seen, PRECISION)
            total += tl.load(Weights + bias_at + unit, unit < units, 0.0)
            at = (row + unit) * CHUNK + sample
            total = _activate(total, Slopes + at, unit < units, ACTIVATION, TRAINS)
            tl.store(Values + at, total, unit < units)
    tl.debug_barrier()


@triton.jit
def forward(
    Net, Weights, Values, Slopes, heads, samples,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, TRAINS: tl.constexpr, SAMPLES: tl.constexpr,
):  # fmt: skip
    """Pass the inputs in `Values` through one tower, in tiles of `SAMPLES`."""
    last = tl.load(Net + LAYERS) - 1
    _forward_layer(
        Net, 0, Weights, Values, Slopes, heads, samples,
        True, ACTIVATION, PRECISION, TRAINS, SAMPLES,
    )  # fmt: skip
    for index in loop(1, last, 1, disable_licm=True):
        _forward_layer(
            Net, index, Weights, Values, Slopes, heads, samples,
            False, ACTIVATION, PRECISION, TRAINS, SAMPLES,
        )  # fmt: skip
    _forward_layer(
        Net, last, Weights, Values, Slopes, heads, samples,
        False, "none", PRECISION, TRAINS, SAMPLES,
    )  # fmt: skip


@triton.jit
def _add_gradient(
    Net, index, Gradient, Values, Slopes, heads, samples,
    IS_FIRST: tl.constexpr, IS_LAST: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """gradient[unit, input] += the sum over the samples of slopes[unit] values[input]"""
    UNITS: tl.constexpr = NARROW if IS_LAST else WIDE
    INPUTS: tl.constexpr = NARROW if IS_FIRST else MIDDLE
    inputs, units, weight_at, bias_at, input_row, row = layer_of(Net, index, IS_FIRST)
    if IS_LAST:
        units = heads
    for first_unit in loop(0, units, UNITS):
        unit = first_unit + tl.arange(0, UNITS)
        is_unit = unit[:, None] < units
        for first_input in loop(0, inputs, INPUTS):
            across = first_input + tl.arange(0, INPUTS)[None, :]
            total, of_bias = tl.zeros((UNITS, INPUTS), tl.float32), tl.zeros((UNITS,), tl.float32)
            for first_sample in loop(0, samples, MIDDLE):
                sample = first_sample + tl.arange(0, MIDDLE)
                SlopeAt = Slopes + (row + unit[:, None]) * CHUNK + sample[None, :]
                slope = tl.load(SlopeAt, is_unit, 0.0)
                SeenAt = Values + (input_row + across) * CHUNK + sample[:, None]
                total = _add_product(total, slope, tl.load(SeenAt, across < inputs, 0.0), PRECISION)
                of_bias += tl.sum(slope, 1)
            At = Gradient + weight_at + unit[:, None] * inputs + across
            in_layer = is_unit & (across < inputs)
            tl.store(At, tl.load(At, in_layer, 0.0) + total, in_layer)
            BiasAt, is_due = Gradient + bias_at + unit, (unit < units) & (first_input == 0)
            tl.store(BiasAt, tl.load(BiasAt, is_due, 0.0) + of_bias, is_due)


@triton.jit
def _pass_back(
    Net, index, Weights, Values, Slopes, heads, samples,
    IS_LAST: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """slopes[input] = activation'(input) x the sum of weight[unit, input] slopes[unit]"""
    UNITS: tl.constexpr = NARROW if IS_LAST else MIDDLE
    inputs, units, weight_at, _, input_row, row = layer_of(Net, index, False)
    if IS_LAST:
        units = heads
    for first_input in loop(0, inputs, WIDE):
        down = first_input + tl.arange(0, WIDE)[:, None]
        for first_sample in loop(0, samples, MIDDLE):
            sample = first_sample + tl.arange(0, MIDDLE)[None, :]
            total = tl.zeros((WIDE, MIDDLE), tl.float32)
            for first_unit in loop(0, units, UNITS):
                across = first_unit + tl.arange(0, UNITS)[None, :]
                unit = first_unit + tl.arange(0, UNITS)[:, None]
                in_layer = (down < inputs) & (across < units)
                weight = tl.load(Weights + weight_at + across * inputs + down, in_layer, 0.0)
                slope = tl.load(Slopes + (row + unit) * CHUNK + sample, unit < units, 0.0)
                total = _add_product(total, weight, slope, PRECISION)
            at = (input_row + down) * CHUNK + sample
            total *= _derivative(Values + at, Slopes + at, down < inputs, ACTIVATION)
            tl.store(Slopes + at, total, down < inputs)
    tl.debug_barrier()


@triton.jit
def backward(
    Net, Weights, Gradient, Values, Slopes, heads, samples,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Add one tower's gradient, from the slopes of its heads. They must be 0 past `samples`."""
    last = tl.load(Net + LAYERS) - 1
    _add_gradient(Net, last, Gradient, Values, Slopes, heads, samples, False, True, PRECISION)
    _pass_back(Net, last, Weights, Values, Slopes, heads, samples, True, ACTIVATION, PRECISION)
    for above in loop(1, last, 1, disable_licm=True):
        index = last - above
        _add_gradient(Net, index, Gradient, Values, Slopes, heads, samples, False, False, PRECISION)
        _pass_back(
            Net, index, Weights, Values, Slopes, heads, samples, False, ACTIVATION, PRECISION
        )
    _add_gradient(Net, 0, Gradient, Values, Slopes, heads, samples, True, False, PRECISION)
    tl.debug_barrier()


@triton.jit
def load_inputs(Net, Values, Observations, rows, is_sample, SAMPLES: tl.constexpr):
    """Copy these rows [SAMPLES] of the observations into the scratch, and 0 for the others."""
    features = tl.load(Net + FIRST_LAYER)
    for first in loop(0, features, NARROW):
        feature = first + tl.arange(0, NARROW)[:, None]
        wanted = (feature < features) & is_sample[None, :]
        seen = tl.load(Observations + rows[None, :].to(tl.int64) * features + feature, wanted, 0.0)
        At = Values + feature * CHUNK + tl.arange(0, SAMPLES)[None, :]
        tl.store(At, seen, feature < features)
    tl.debug_barrier()


@triton.jit
def first_head_row(Net):
    return layer_of(Net, tl.load(Net + LAYERS) - 1, False)[5]


@triton.jit(do_not_specialize=["samples", "tower", "first_head", "heads"])
def evaluate(
    Net, Weights, Observations, Out, Scratch, samples, tower, first_head, heads,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, SAMPLES: tl.constexpr, WGMMA: tl.constexpr,
):  # fmt: skip
    """Out [runs, heads - first_head, samples] gets those heads of one tower.

    The grid is (runs, lanes). A run's lanes take turns at its blocks of `SAMPLES`. `WGMMA` is as in
    `binding.form`.
    """
    run, lane, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    Weights += (run * tl.load(Net + TOWERS) + tower) * aligned(tl.load(Net + TOWER_SIZE))
    Observations += run * samples * tl.load(Net + FIRST_LAYER)
    Out += run * (heads - first_head) * samples
    Values = Scratch + (run * lanes + lane) * tl.load(Net + ROWS) * CHUNK
    Heads = Values + first_head_row(Net) * CHUNK + tl.arange(0, SAMPLES)
    for first in loop(lane * SAMPLES, samples, lanes * SAMPLES):
        rows = first + tl.arange(0, SAMPLES)
        load_inputs(Net, Values, Observations, rows, rows < samples, SAMPLES)
        forward(Net, Weights, Values, Values, heads, SAMPLES, ACTIVATION, PRECISION, False, SAMPLES)
        for head in loop(first_head, heads, 1):
            found = tl.load(Heads + head * CHUNK)
            tl.store(Out + (head - first_head) * samples + rows, found, rows < samples)
