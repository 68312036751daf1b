/* One tower of a StackedMlp, forwards and backwards, on a block of samples that stays in cache. */

#include "vectors.h"

#ifndef BLOCK
#define BLOCK 128
#endif
#define MAX_LAYERS 65

/* One unit's value for each sample of a block. The spare vector keeps rows off each other's sets
   of the cache. */
typedef vec Row[BLOCK / LANES + 1];

enum { TANH, RELU, SILU, LINEAR };

/* Layer l maps width[l] units to width[l + 1]. Offsets count floats from the start of a tower.
   An action has `choices`, each with its number of `options`, and then `axes`. */
typedef struct {
    int64_t layers, towers, outputs, free_outputs, tower_size, free_at;
    int64_t choices, axes, masked;
    const int64_t *options;
    int64_t width[MAX_LAYERS + 1], weight_at[MAX_LAYERS], bias_at[MAX_LAYERS];
} Net;

/* Each layer's values. Going backwards, `slope` holds the gradient before the activation. */
typedef struct {
    Row *value[MAX_LAYERS + 1], *slope[MAX_LAYERS + 1], *table;
} Work;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t padded(int64_t rows) { return (rows + ROWS - 1) / ROWS * ROWS; }

/* The rows of scratch that `work_in` lays out, before the table. */
static int64_t work_rows(const Net *net) {
    int64_t rows = 0;
    for (int l = 0; l <= net->layers; l++) rows += 2 * padded(net->width[l]);
    return rows;
}

static Work work_in(const Net *net, Row *scratch) {
    Work work;
    for (int l = 0; l <= net->layers; l++) {
        work.value[l] = scratch;
        work.slope[l] = scratch += padded(net->width[l]);
        scratch += padded(net->width[l]);
    }
    work.table = scratch;
    return work;
}

/* Turn picked rows of a matrix, or with no picks its first ones, into a Row for each column.
   The last is repeated to fill a vector. -> the vectors. */
static int gather(Row *into, const float *matrix, int64_t columns, const int32_t *picks, int count) {
    int vectors = (count + LANES - 1) / LANES;
    for (int s = 0; s < vectors * LANES; s++) {
        int64_t row = least(s, count - 1);
        const float *source = matrix + (picks ? picks[row] : row) * columns;
        for (int64_t c = 0; c < columns; c++) ((float *)into[c])[s] = source[c];
    }
    return vectors;
}

/* SiLU's derivative does not follow from its value, so it waits in `slope`. */
INLINE vec activated(int activation, vec x, vec *slope) {
    if (activation == TANH) return 1 - 2 / (exponential(x + x) + 1);
    if (activation == RELU) return at_least(x, splat(0));
    if (activation == LINEAR) return x;
    vec gate = 1 / (1 + exponential(-x));
    *slope = gate * (1 + x * (1 - gate));
    return x * gate;
}

INLINE vec through_activation(int activation, vec gradient, vec value, vec slope) {
    if (activation == TANH) return gradient * (1 - value * value);
    if (activation == RELU) return choose(value > 0, gradient, splat(0));
    return gradient * slope;
}

/* A matrix of weights, with any strides, times rows of samples. With a bias this is a layer; with
   none, the way back through one. */
typedef struct {
    const float *weights, *bias;
    int64_t rows, depth, row_stride, depth_stride;
    const Row *input;
    Row *value, *slope;
} Product;

INLINE void multiply_columns(const Product p, int activation, int first, const int wide) {
    for (int64_t row = 0; row < p.rows; row += ROWS) {
        vec sums[ROWS][WIDE];
        const float *weights[ROWS];
        UNROLLED for (int r = 0; r < ROWS; r++) {
            int64_t real = least(row + r, p.rows - 1); /* Padding repeats the last row. */
            weights[r] = p.weights + real * p.row_stride;
            UNROLLED for (int c = 0; c < wide; c++) sums[r][c] = splat(p.bias ? p.bias[real] : 0);
        }
        for (int64_t k = 0; k < p.depth; k++) {
            vec input[WIDE];
            UNROLLED for (int c = 0; c < wide; c++) input[c] = held(p.input[k][first + c]);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                float weight = weights[r][k * p.depth_stride];
                UNROLLED for (int c = 0; c < wide; c++) sums[r][c] += weight * input[c];
            }
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            vec *value = p.value[row + r] + first, *slope = p.slope[row + r] + first;
            UNROLLED for (int c = 0; c < wide; c++) {
                if (p.bias) value[c] = activated(activation, sums[r][c], slope + c);
                else slope[c] = through_activation(activation, sums[r][c], value[c], slope[c]);
            }
        }
    }
}

INLINE void multiply_with(const Product p, const int activation, int vectors) {
    int first = 0;
    for (; first + WIDE <= vectors; first += WIDE) multiply_columns(p, activation, first, WIDE);
    for (; first < vectors; first++) multiply_columns(p, activation, first, 1);
}

/* ACTIVATION is given to the compiler, which then leaves out the others. */
static void forward(const Net *net, const float *tower, int64_t heads, Work *work, int vectors) {
    for (int l = 0; l < net->layers; l++) {
        int is_head = l == net->layers - 1;
        Product p = {tower + net->weight_at[l], tower + net->bias_at[l],
                     is_head ? heads : net->width[l + 1], net->width[l], net->width[l], 1,
                     work->value[l], work->value[l + 1], work->slope[l + 1]};
        if (!p.bias) __builtin_unreachable();
        if (is_head) multiply_with(p, LINEAR, vectors);
        else multiply_with(p, ACTIVATION, vectors);
    }
}

/* gradient[o][i] += the sum over samples of slope[o] input[i], a vector of results at a time. */
static void add_outer(float *gradient, const Row *slope, int64_t outs, const Row *input,
                      int64_t ins, int vectors) {
    enum { COLUMNS = LANES / ROWS };
    for (int64_t i = 0; i < ins; i += COLUMNS) {
        for (int64_t o = 0; o < outs; o += ROWS) {
            vec sums[LANES];
            UNROLLED for (int j = 0; j < LANES; j++) sums[j] = splat(0);
            for (int v = 0; v < vectors; v++) {
                vec seen[COLUMNS];
                UNROLLED for (int c = 0; c < COLUMNS; c++) seen[c] = held(input[i + c][v]);
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    vec pull = held(slope[o + r][v]);
                    UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r * COLUMNS + c] += pull * seen[c];
                }
            }
            float results[LANES];
            *(vec *)results = totals(sums);
            float *corner = gradient + o * ins + i;
            if (o + ROWS <= outs && i + COLUMNS <= ins) {
                for (int r = 0; r < ROWS; r++)
                    for (int c = 0; c < COLUMNS; c++) corner[r * ins + c] += results[r * COLUMNS + c];
                continue;
            }
            for (int r = 0; r < least(ROWS, outs - o); r++)
                for (int c = 0; c < least(COLUMNS, ins - i); c++)
                    corner[r * ins + c] += results[r * COLUMNS + c];
        }
    }
}

/* From the slopes of the heads, add to the tower's gradient. */
static void backward(const Net *net, const float *tower, float *gradient, int64_t heads,
                     Work *work, int vectors) {
    for (int l = net->layers - 1; l >= 0; l--) {
        int64_t outs = l == net->layers - 1 ? heads : net->width[l + 1], ins = net->width[l];
        const Row *slope = work->slope[l + 1];
        add_outer(gradient + net->weight_at[l], slope, outs, work->value[l], ins, vectors);
        for (int64_t o = 0; o < outs; o++) {
            vec sum = splat(0);
            for (int v = 0; v < vectors; v++) sum += slope[o][v];
            gradient[net->bias_at[l] + o] += total(sum);
        }
        Product p = {tower + net->weight_at[l], 0, ins, outs, 1, ins,
                     slope, work->value[l], work->slope[l]};
        if (l) multiply_with(p, ACTIVATION, vectors);
    }
}
