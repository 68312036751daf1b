/* What follows a layer's product, forwards and backwards: its layer norm and its activation. */

#include "net.h"

/* Where the derivative does not follow from the value, it is left in `derivative`. */
INLINE vec activated(const int activation, float leak, vec x, vec *derivative) {
    if (activation == LINEAR) return x;
    if (activation == TANH) return hyperbolic_tangents(&x, 1), x;
    if (activation == RELU) return at_least(x, splat(0));
    if (activation == LEAKY_RELU) return choose(x > 0, x, leak * x);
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

INLINE void activate_row(const int activation, float leak, vec *row, vec *derivatives, int64_t vectors) {
    int64_t v = 0;
    for (; activation == TANH && v + 4 <= vectors; v += 4) hyperbolic_tangents(row + v, 4);
    for (; v < vectors; v++) row[v] = activated(activation, leak, row[v], derivatives + v);
}

INLINE vec through_activation(const int activation, float leak, vec slope, vec value, const vec *derivative) {
    if (activation == LINEAR) return slope;
    if (activation == TANH) return slope * (1 - value * value);
    if (activation == RELU) return (vec)((value > 0) & (bits)slope);
    if (activation == LEAKY_RELU) return choose(value > 0, slope, leak * slope);
    if (activation == ELU) return slope * at_most(value + 1, splat(1));
    return slope * *derivative;
}

/* The compiler makes a copy of `function` for each activation. */
#define WITH_ACTIVATION(layer, function, ...)                   \
    switch (layer->activation) {                                \
    case LINEAR: function(LINEAR, __VA_ARGS__); break;          \
    case TANH: function(TANH, __VA_ARGS__); break;              \
    case RELU: function(RELU, __VA_ARGS__); break;              \
    case SILU: function(SILU, __VA_ARGS__); break;              \
    case ELU: function(ELU, __VA_ARGS__); break;                \
    case GELU: function(GELU, __VA_ARGS__); break;              \
    case LEAKY_RELU: function(LEAKY_RELU, __VA_ARGS__); break;  \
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
    const float leak = layer->leak;
    const int64_t units = layer->outs * layer->pixels, vectors = work->vectors;
    Row *value = work->value + layer->first, *raw = work->value + layer->kept;
    Row *derivative = work->slope + layer->kept, mean;
    if (!layer->epsilon) {
        for (int64_t u = 0; u < units; u++) activate_row(activation, leak, value[u], derivative[u], vectors);
        return;
    }
    vec *inverse = raw[units];
    find_moments(raw, units, vectors, layer->epsilon, mean, inverse);
    for (int64_t u = 0; u < units; u++) {
        float gain = weight_or(weights, layer->gain_at, u, 1), shift = weight_or(weights, layer->shift_at, u, 0);
        for (int64_t v = 0; v < vectors; v++) {
            vec normal = raw[u][v] = (raw[u][v] - mean[v]) * inverse[v];
            value[u][v] = normal * gain + shift;
        }
        activate_row(activation, leak, value[u], derivative[u], vectors);
    }
}

/* Takes the slopes back through the activation and the layer norm's gain. Leaves each sample's sums
   of them in `plain`, and of them times the normalised values in `weighted`. */
INLINE void back_to_normal(const int activation, const Layer *layer, const float *weights, float *gradient,
                           const Work *work, vec *plain, vec *weighted) {
    const float leak = layer->leak;
    const int64_t units = layer->outs * layer->pixels, vectors = work->vectors;
    const Row *value = work->value + layer->first, *normal = work->value + layer->kept;
    Row *slope = work->slope + layer->first, *derivative = work->slope + layer->kept;
    for (int64_t u = 0; u < units; u++) {
        float gain = weight_or(weights, layer->gain_at, u, 1);
        vec by_gain = splat(0), by_shift = splat(0);
        for (int64_t v = 0; v < vectors; v++) {
            vec x = normal[u][v], pull = through_activation(activation, leak, slope[u][v], value[u][v], derivative[u] + v);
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
    const float leak = layer->leak;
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
                sum += slope[u][v] = through_activation(activation, leak, slope[u][v], value[u][v], derivative[u] + v);
        }
        if (gradient && layer->bias_at >= 0) gradient[layer->bias_at + o] += total(sum);
    }
}
