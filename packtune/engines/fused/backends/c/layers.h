/* A net as a list of layers, forwards and backwards. layers.py lays it out. */

#include "products.h"

enum { LINEAR, TANH, RELU, SILU, ELU, GELU };

/* A layer has `outs` units at each of its `pixels`, of which a dense one has one. Unit o at pixel p
   is the Row first + o * pixels + p. Each pixel reads the `depth` Rows that it has in `taps`, and a
   layer with no weights adds them up. Then come any layer norm, and the activation.

   Offsets count floats from the start of a run's weights, and are -1 for what a layer lacks.
   `stride` lies between two units' weights. From `kept` on are Rows for the way back: normalised
   values with the inverse deviation after them, and in their slopes the activation's derivatives.

   Going backwards, layers add to the slopes of what they read, which start at 0 if `is_cleared`.
   One that is the first to reach all the slopes of another layer `overwrites` them instead.
   One that `reads_zeros` looks for them. If it `reads_relu` alone, their slopes are not needed. */
typedef struct {
    int64_t outs, pixels, depth, first, kept, activation, is_cleared, overwrites, reads_zeros, reads_relu;
    int64_t weight_at, stride, bias_at, gain_at, shift_at;
    const int32_t *taps, *unit_rows; /* The second holds o * pixels, for each unit o. */
    float epsilon; /* Of the layer norm; 0 if there is none. */
} Layer;

typedef struct {
    int64_t count;
    const Layer *layers;
} Tower;

/* A lone tower has the policy's `outputs` and then the value. A second has the value alone.

   Of the `rows`, the first is 0, for padding. Then come the `features`, each times its entry of any
   `scales`, and the heads. `spare` floats hold any product's copy of an operand.
   An action has `choices`, each with its number of `options`, and then `axes`. */
typedef struct {
    int64_t size, features, rows, spare, towers, outputs, free_outputs, free_at;
    int64_t choices, axes, masked;
    const int64_t *options;
    const float *scales;
    Tower tower[2];
} Net;

/* Each Row's values for the `count` samples under way, and the loss's slopes by them. */
typedef struct {
    Row *value, *slope, *input, *heads, *head_slopes, *spare, *end;
    int64_t in_bfloat16, count, vectors;
} Work;

static int64_t work_rows(const Net *net) { return 2 * net->rows + net->spare / BLOCK + 2; }

int64_t work_bytes(const Net *net) { return work_rows(net) * sizeof(Row); }

/* `scratch` begins as zeros. */
static Work work_in(const Net *net, Row *scratch, int64_t in_bfloat16) {
    Row *slope = scratch + net->rows;
    return (Work){scratch, slope, scratch + 1, scratch + 1 + net->features, slope + 1 + net->features,
                  slope + net->rows, scratch + work_rows(net), in_bfloat16};
}

/* ---- Samples come in as rows of a matrix. */

/* A matrix of floats, or of bytes if `entry` is 1. `stride` counts entries. */
typedef struct {
    const void *start;
    int64_t entry, stride;
} Matrix;

INLINE Matrix moved_on(Matrix m, int64_t entries) {
    return (Matrix){(const char *)m.start + entries * m.entry, m.entry, m.stride};
}

typedef uint8_t octets __attribute__((vector_size(LANES), aligned(1), may_alias));

/* Turn picked rows of a matrix, or with no picks its first ones, into a Row for each of its first
   `columns`. The last is repeated to fill a vector. */
APART void gather(Row *into, Matrix m, int64_t columns, const int64_t *picks, int64_t count) {
    for (int64_t v = 0; v * LANES < count; v++) {
        const void *rows[LANES];
        for (int i = 0; i < LANES; i++) {
            int64_t row = least(v * LANES + i, count - 1);
            rows[i] = moved_on(m, (picks ? picks[row] : row) * m.stride).start;
        }
        for (int64_t next = 0; columns >= LANES && next < columns; next += LANES) {
            int64_t c = least(next, columns - LANES);
            vec square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                if (m.entry == 4) square[i] = *(const vec *)((const float *)rows[i] + c);
                else square[i] = __builtin_convertvector(*(const octets *)((const uint8_t *)rows[i] + c), vec);
            }
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) into[c + i][v] = square[i];
        }
        for (int64_t c = 0; columns < LANES && c < columns; c++) {
            UNROLLED for (int i = 0; i < LANES; i++)
                into[c][v][i] = m.entry == 4 ? ((const float *)rows[i])[c] : ((const uint8_t *)rows[i])[c];
        }
    }
}

/* Begin a block: give the net the first `columns` of its features. */
static void take_in(const Net *net, Work *work, Matrix m, int64_t columns, const int64_t *picks, int64_t count) {
    work->count = count, work->vectors = (count + LANES - 1) / LANES;
    gather(work->input, m, columns, picks, count);
    for (int64_t c = 0; net->scales && c < columns; c++)
        for (int64_t v = 0; v < work->vectors; v++) work->input[c][v] *= net->scales[c];
}

/* ---- What follows a layer's product. */

/* Where the derivative does not follow from the value, it is left in `derivative`. */
INLINE vec activated(const int activation, vec x, vec *derivative) {
    if (activation == LINEAR) return x;
    if (activation == TANH) return hyperbolic_tangent(x);
    if (activation == RELU) return at_least(x, splat(0));
    if (activation == ELU) return choose(x > 0, x, exponential(x) - 1);
    if (activation == SILU) {
        vec gate = 1 / (1 + exponential(-x));
        *derivative = gate * (1 + x * (1 - gate));
        return x * gate;
    }
    /* The normal distribution's tail, by Abramowitz and Stegun's 26.2.17. */
    vec t = 1 / (1 + 0.2316419f * at_least(x, -x)), density = exponential(-0.5f * x * x - HALF_LOG_TAU);
    vec series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    vec tail = density * t * series, below = choose(x > 0, 1 - tail, tail);
    *derivative = below + x * density;
    return x * below;
}

INLINE vec through_activation(const int activation, vec slope, vec value, const vec *derivative) {
    if (activation == LINEAR) return slope;
    if (activation == TANH) return slope * (1 - value * value);
    if (activation == RELU) return (vec)((value > 0) & (bits)slope);
    if (activation == ELU) return slope * at_most(value + 1, splat(1));
    return slope * *derivative;
}

/* The compiler makes a copy of `function` for each activation. */
#define WITH_ACTIVATION(layer, function, ...)                \
    switch (layer->activation) {                             \
    case LINEAR: function(LINEAR, __VA_ARGS__); break;       \
    case TANH: function(TANH, __VA_ARGS__); break;           \
    case RELU: function(RELU, __VA_ARGS__); break;           \
    case SILU: function(SILU, __VA_ARGS__); break;           \
    case ELU: function(ELU, __VA_ARGS__); break;             \
    default: function(GELU, __VA_ARGS__);                    \
    }

INLINE float weight_or(const float *weights, int64_t at, int64_t unit, float otherwise) {
    return at < 0 ? otherwise : weights[at + unit];
}

/* Each sample's mean over the units, and its inverse deviation. */
APART void find_moments(const Row *raw, int64_t units, int64_t vectors, float epsilon, vec *mean, vec *inverse) {
    for (int64_t first = 0; first < vectors; first += 4) {
        int64_t at[4];
        vec sums[4] = {0}, squares[4] = {0};
        UNROLLED for (int c = 0; c < 4; c++) at[c] = least(first + c, vectors - 1);
        for (int64_t u = 0; u < units; u++) {
            UNROLLED for (int c = 0; c < 4; c++) sums[c] += raw[u][at[c]];
        }
        UNROLLED for (int c = 0; c < 4; c++) mean[at[c]] = sums[c] /= (float)units;
        for (int64_t u = 0; u < units; u++) {
            UNROLLED for (int c = 0; c < 4; c++) squares[c] += (raw[u][at[c]] - sums[c]) * (raw[u][at[c]] - sums[c]);
        }
        UNROLLED for (int c = 0; c < 4; c++) inverse[at[c]] = squares[c] / (float)units + epsilon;
    }
    for (int64_t s = 0; s < vectors * LANES; s++) ((float *)inverse)[s] = 1 / sqrtf(((float *)inverse)[s]);
}

INLINE void finish(const int activation, const Layer *layer, const float *weights, const Work *work) {
    const int64_t units = layer->outs * layer->pixels, vectors = work->vectors;
    Row *value = work->value + layer->first, *raw = work->value + layer->kept;
    Row *derivative = work->slope + layer->kept, mean;
    if (!layer->epsilon) {
        for (int64_t u = 0; u < units; u++)
            for (int64_t v = 0; v < vectors; v++) value[u][v] = activated(activation, value[u][v], derivative[u] + v);
        return;
    }
    vec *inverse = raw[units];
    find_moments(raw, units, vectors, layer->epsilon, mean, inverse);
    for (int64_t u = 0; u < units; u++) {
        float gain = weight_or(weights, layer->gain_at, u, 1), shift = weight_or(weights, layer->shift_at, u, 0);
        for (int64_t v = 0; v < vectors; v++) {
            vec normal = raw[u][v] = (raw[u][v] - mean[v]) * inverse[v];
            value[u][v] = activated(activation, normal * gain + shift, derivative[u] + v);
        }
    }
}

/* Takes the slopes back through the activation and the layer norm's gain. Leaves each sample's sums
   of them in `plain`, and of them times the normalised values in `weighted`. */
INLINE void back_to_normal(const int activation, const Layer *layer, const float *weights, float *gradient,
                           const Work *work, vec *plain, vec *weighted) {
    const int64_t units = layer->outs * layer->pixels, vectors = work->vectors;
    const Row *value = work->value + layer->first, *normal = work->value + layer->kept;
    Row *slope = work->slope + layer->first, *derivative = work->slope + layer->kept;
    for (int64_t u = 0; u < units; u++) {
        float gain = weight_or(weights, layer->gain_at, u, 1);
        vec by_gain = splat(0), by_shift = splat(0);
        for (int64_t v = 0; v < vectors; v++) {
            vec x = normal[u][v], pull = through_activation(activation, slope[u][v], value[u][v], derivative[u] + v);
            by_gain += pull * x, by_shift += pull;
            slope[u][v] = pull *= gain;
            plain[v] += pull, weighted[v] += pull * x;
        }
        if (gradient && layer->gain_at >= 0) gradient[layer->gain_at + u] += total(by_gain);
        if (gradient && layer->shift_at >= 0) gradient[layer->shift_at + u] += total(by_shift);
    }
}

/* Turns the slopes of a layer's values into those of its product, and adds to the gradient of all
   but its weights. */
INLINE void unfinish(const int activation, const Layer *layer, const float *weights, float *gradient,
                     const Work *work) {
    const int64_t units = layer->outs * layer->pixels, vectors = work->vectors, has_norm = layer->epsilon > 0;
    const Row *value = work->value + layer->first, *normal = work->value + layer->kept;
    Row *slope = work->slope + layer->first, *derivative = work->slope + layer->kept, plain, weighted;
    if (has_norm) {
        memset(plain, 0, sizeof plain), memset(weighted, 0, sizeof weighted);
        back_to_normal(activation, layer, weights, gradient, work, plain, weighted);
        for (int64_t v = 0; v < vectors; v++) plain[v] /= (float)units, weighted[v] /= (float)units;
    }
    for (int64_t o = 0, u = 0; o < layer->outs; o++) {
        vec sum = splat(0);
        for (int64_t end = u + layer->pixels; u < end; u++) {
            for (int64_t v = 0; has_norm && v < vectors; v++)
                sum += slope[u][v] = normal[units][v] * (slope[u][v] - plain[v] - normal[u][v] * weighted[v]);
            for (int64_t v = 0; !has_norm && v < vectors; v++)
                sum += slope[u][v] = through_activation(activation, slope[u][v], value[u][v], derivative[u] + v);
        }
        if (gradient && layer->bias_at >= 0) gradient[layer->bias_at + o] += total(sum);
    }
}

/* ---- A tower. */

#define IN(work) .spare = (float *)work->spare, .in_bfloat16 = work->in_bfloat16

INLINE int has_zero_slopes(const Layer *layer) { return layer->activation == RELU && !layer->epsilon; }

static void forward(const Net *net, int64_t tower, const float *weights, const Work *work) {
    const Layer *layer = net->tower[tower].layers;
    for (const Layer *end = layer + net->tower[tower].count; layer < end; layer++) {
        Row *out = work->value + (layer->epsilon ? layer->kept : layer->first);
        for (int64_t pixel = 0; pixel < layer->pixels; pixel++) {
            const int32_t *taps = layer->taps + pixel * layer->depth;
            if (layer->weight_at < 0) {
                memcpy(out[pixel], work->value[*taps], work->vectors * sizeof(vec));
                for (int64_t k = 1; k < layer->depth; k++)
                    for (int64_t v = 0; v < work->vectors; v++) out[pixel][v] += work->value[taps[k]][v];
                continue;
            }
            Product p = {weights + layer->weight_at, layer->outs, layer->depth, layer->stride, 1,
                         work->value, taps, work->vectors, .out = (float *)out[pixel],
                         .out_stride = layer->pixels * ROW_FLOATS,
                         .bias = layer->bias_at < 0 ? 0 : weights + layer->bias_at, IN(work),
                         .is_sparse = layer->reads_zeros};
            if (work->count == 1 && !p.in_bfloat16) multiply_one(p);
            else multiply(p);
        }
        WITH_ACTIVATION(layer, finish, layer, weights, work);
    }
}

/* gradient[o][k] += the sum over one pixel's samples of slope[o] value[taps[k]]. */
APART void add_to_gradient(const Layer *layer, int64_t pixel, float *gradient, const Work *work) {
    int64_t turned = layer->outs < 12 ? 0 : layer->depth / LANES;
    Product p = {(float *)work->slope[layer->first + pixel], layer->outs, work->vectors * LANES,
                 layer->pixels * ROW_FLOATS, 1, work->value, layer->taps + pixel * layer->depth, turned,
                 .is_turned = 1, .out = gradient + layer->weight_at, .out_stride = layer->stride, .adds = 1,
                 IN(work), .is_sparse = layer->reads_zeros, .has_idle_rows = has_zero_slopes(layer)};
    if (turned) multiply(p);
    p.taps += turned * LANES, p.out += turned * LANES;
    p.depth = layer->depth - turned * LANES, p.vectors = work->vectors;
    add_dots(p);
}

/* Hand one pixel's slopes on to the Rows that it read, but for its first taps before Row `lowest`. */
APART void pass_back(const Layer *layer, int64_t pixel, const float *weights, const Work *work, int64_t lowest) {
    const int32_t *taps = layer->taps + pixel * layer->depth;
    int64_t k = 0;
    while (k < layer->depth && taps[k] < lowest) k++;
    for (; layer->weight_at < 0 && k < layer->depth; k++)
        for (int64_t v = 0; v < work->vectors; v++) work->slope[taps[k]][v] += work->slope[layer->first + pixel][v];
    if (k == layer->depth) return;
    multiply((Product){weights + layer->weight_at + k, layer->depth - k, layer->outs, 1, layer->stride,
                       work->slope + layer->first + pixel, layer->unit_rows, work->vectors,
                       .out = (float *)work->slope, .places = taps + k, .out_stride = ROW_FLOATS,
                       .adds = !layer->overwrites, IN(work), .is_sparse = has_zero_slopes(layer),
                       .gates = layer->reads_relu ? work->value : 0});
}

/* From the slopes of a tower's heads, add to any `gradient`, and find the slopes of the last
   `inputs` features. */
static void backward(const Net *net, int64_t tower, const float *weights, float *gradient, const Work *work,
                     int64_t inputs) {
    const Layer *layers = net->tower[tower].layers;
    int64_t lowest = 1 + net->features - inputs;
    memset(work->slope + lowest, 0, inputs * sizeof(Row));
    for (const Layer *layer = layers; layer < layers + net->tower[tower].count; layer++)
        if (layer->is_cleared) memset(work->slope + layer->first, 0, layer->outs * layer->pixels * sizeof(Row));
    for (int64_t l = net->tower[tower].count - 1; l >= 0; l--) {
        const Layer *layer = layers + l;
        WITH_ACTIVATION(layer, unfinish, layer, weights, gradient, work);
        for (int64_t pixel = 0; pixel < layer->pixels; pixel++) {
            if (gradient && layer->weight_at >= 0) add_to_gradient(layer, pixel, gradient, work);
            pass_back(layer, pixel, weights, work, lowest);
        }
    }
}
