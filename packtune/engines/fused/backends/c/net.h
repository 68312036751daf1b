/* A net as a list of layers, which layers.py lays out, and the samples that it is given. */

#include "products.h"

enum { LINEAR, TANH, RELU, SILU, ELU, GELU, LEAKY_RELU };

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
    float leak;    /* A leaky ReLU's slope below 0, which is positive. */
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
