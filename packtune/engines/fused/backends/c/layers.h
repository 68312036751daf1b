/* One tower of a net, forwards and backwards, on a block of samples. */

#include "activations.h"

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
