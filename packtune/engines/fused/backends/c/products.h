/* The matrix products of a layer, on a block of samples that stays in cache. */

#include "vectors.h"

/* BFLOAT16 and SPARSE are given to the compiler, which leaves out what a net does not need. */

#define BLOCK 128
#define LINE_FLOATS 16
/* The depth of a panel, which then fills half of the first cache. */
#define PANEL (4096 / (WIDE * LANES))

/* The rows of a product that are found at a time, so that their part of `left` fits the second. */
#define MOST_ROWS 256
#define THIN 8

/* One unit's value for each sample of a block. The spare line keeps rows off each other's sets of
   the cache. */
typedef vec Row[(BLOCK + LINE_FLOATS) / LANES];
#define ROW_FLOATS (BLOCK + LINE_FLOATS)

/* out = left x right, or with `adds` out += left x right.

   `left` is [rows, depth], with any strides. `right` is [depth, vectors]: the Rows that `taps`
   names or, if `is_turned`, their transpose. Row r of `out` is at places[r] * out_stride, or with no
   `places` at r * out_stride. `spare` has room for a copy of `left`.

   Images of a board and what follows a ReLU are mostly zeros. If `right` `is_sparse`, those are left
   out. With `gates`, so are the entries of `out` at whose place these Rows have only zeros, and
   with `has_idle_rows` those whose Row of `left` has. */
typedef struct {
    const float *left;
    int64_t rows, depth, row_stride, depth_stride;
    const Row *right;
    const int32_t *taps;
    int64_t vectors, is_turned;
    float *out;
    const int32_t *places;
    int64_t out_stride, adds;
    const float *bias;
    float *spare;
    int64_t in_bfloat16, is_sparse, has_idle_rows;
    const Row *gates;
} Product;

/* ---- bfloat16 is the upper half of a float. A lane holds two, for neighbours along the depth. */

#define ROUNDED(word) (((word) + 0x7fff + ((word) >> 16 & 1)) >> 16)

INLINE vec paired(vec low, vec high) { return (vec)(ROUNDED((words)low) | ROUNDED((words)high) << 16); }

INLINE held_vec plus_pairs(held_vec sum, held_vec a, held_vec b) {
#if defined(__AVX512BF16__) && LANES == 16
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    sum = plus_product(sum, (vec)((words)a & 0xffff0000), (vec)((words)b & 0xffff0000));
    return plus_product(sum, (vec)((words)a << 16), (vec)((words)b << 16));
#endif
}

typedef uint32_t __attribute__((may_alias)) Word;

/* Put `left` into pairs, in the order in which it lies. One of its strides is 1. */
static void pair_left(Product *p) {
    const Word *restrict from = (const Word *)p->left;
    Word *restrict to = (Word *)p->spare;
    int64_t rows = p->rows, whole = p->depth / 2, pairs = (p->depth + 1) / 2;
    if (p->depth_stride == 1) {
        for (int64_t r = 0; r < rows; r++, from += p->row_stride, to += pairs) {
            for (int64_t k = 0; k < whole; k++) to[k] = ROUNDED(from[2 * k]) | ROUNDED(from[2 * k + 1]) << 16;
            if (whole < pairs) to[whole] = ROUNDED(from[2 * whole]);
        }
        p->row_stride = pairs;
    } else {
        for (int64_t k = 0, next = p->depth_stride; k < whole; k++, from += 2 * next, to += rows)
            for (int64_t r = 0; r < rows; r++) to[r] = ROUNDED(from[r]) | ROUNDED(from[next + r]) << 16;
        for (int64_t r = 0; whole < pairs && r < rows; r++) to[r] = ROUNDED(from[r]);
        p->depth_stride = rows;
    }
    p->left = p->spare;
}

/* ---- A product goes panel by panel: some vectors of `right`, copied to lie side by side. */

/* It has `depth` rows from `start`, and vectors from `first`. Under SPARSE, `steps` has the place in
   a row of `left` that meets each, and `rows` lists the `count` rows of `out` that are to be found. */
typedef struct {
    vec *entries;
    int32_t *steps, *rows;
    int64_t start, depth, first, first_row, end_row, count;
    const float *left; /* Its part of `left` begins here, in row 0. */
    int64_t row_stride, depth_stride;
} Panel;

INLINE void fill(const Product *p, Panel panel, const int wide) {
    const Row *right = p->right;
    const int32_t *taps = p->taps;
    if (!p->is_turned) {
        for (int64_t k = 0; k < panel.depth; k++) {
            const vec *row = right[taps[panel.start + k]] + panel.first;
            UNROLLED for (int c = 0; c < wide; c++) panel.entries[k * wide + c] = row[c];
        }
        return;
    }
    for (int c = 0; c < wide; c++) {
        const vec *rows[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = right[taps[(panel.first + c) * LANES + i]] + panel.start / LANES;
        for (int64_t v = 0; v * LANES < panel.depth; v++) {
            vec square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = rows[i][v];
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) panel.entries[(v * LANES + i) * wide + c] = square[i];
        }
    }
}

INLINE Panel in_pairs(Panel panel, const int wide) {
    vec *entries = panel.entries;
    for (int c = 0; panel.depth % 2 && c < wide; c++) entries[panel.depth * wide + c] = splat(0);
    panel.depth = (panel.depth + 1) / 2;
    for (int64_t k = 0; k < panel.depth; k++) {
        UNROLLED for (int c = 0; c < wide; c++)
            entries[k * wide + c] = paired(entries[2 * k * wide + c], entries[(2 * k + 1) * wide + c]);
    }
    return panel;
}

INLINE int has_any(const vec *entries, const int wide) {
    words all = {0};
    for (int c = 0; c < wide; c++) all |= (words)entries[c];
    return any_bit(all);
}

INLINE Panel without_zeros(Panel panel, const int wide) {
    int64_t kept = 0;
    for (int64_t k = 0; k < panel.depth; k++) {
        int is_kept = has_any(panel.entries + k * wide, wide);
        UNROLLED for (int c = 0; c < wide; c++) panel.entries[kept * wide + c] = panel.entries[k * wide + c];
        panel.steps[kept] = k * panel.depth_stride, kept += is_kept;
    }
    panel.depth = kept;
    return panel;
}

INLINE int64_t list_open_rows(const Product *p, Panel panel, const int wide) {
    int64_t count = 0;
    for (int64_t row = panel.first_row; row < panel.end_row; row++)
        panel.rows[count] = row, count += has_any(p->gates[p->places[row]] + panel.first, wide);
    return count;
}

#ifdef NEON
#include "neon.h"
#endif

/* Entries `row` to `end` of the `rows` of a panel, in tiles that stay in registers. */
INLINE void multiply_tiles(const Product *p, const Panel *panel, int64_t row, int64_t end, const int rows,
                           const int wide, const int pairs) {
    const int64_t row_stride = panel->row_stride, depth_stride = panel->depth_stride, out_stride = p->out_stride;
    const int64_t adds = p->adds || panel->start;
    const float *corner = panel->left, *bias = panel->start ? 0 : p->bias;
    const int32_t *places = p->places;
    const vec *last = panel->entries + panel->depth * wide;
    float *first = p->out + panel->first * LANES;
    for (; row < end; row += rows) {
        held_vec sums[ROWS][WIDE];
        const Word *left[ROWS];
        int64_t own[ROWS], at = 0;
        UNROLLED for (int r = 0; r < rows; r++) {
            own[r] = SPARSE ? panel->rows[row + r] : panel->first_row + row + r;
            left[r] = (const Word *)corner + own[r] * row_stride;
            UNROLLED for (int c = 0; c < wide; c++) sums[r][c] = splat(bias ? bias[own[r]] : 0);
        }
        const int32_t *step = panel->steps;
        for (const vec *entry = panel->entries; entry < last; entry += wide, at += depth_stride) {
#ifdef NEON
            if (SPARSE) at = *step++;
            add_by_lanes(sums, left, at, entry, rows, wide, pairs);
#else
            held_vec right[WIDE];
            UNROLLED for (int c = 0; c < wide; c++) right[c] = held(entry[c]);
            if (SPARSE) at = *step++;
            UNROLLED for (int r = 0; r < rows; r++) {
                held_vec factor = held((vec)((words){0} + left[r][at]));
                UNROLLED for (int c = 0; c < wide; c++)
                    sums[r][c] = pairs ? plus_pairs(sums[r][c], factor, right[c]) : plus_product(sums[r][c], factor, right[c]);
            }
#endif
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            vec *out = (vec *)(first + (places ? places[own[r]] : own[r]) * out_stride);
            UNROLLED for (int c = 0; c < wide; c++) {
                if (adds) out[c] += sums[r][c];
                else out[c] = sums[r][c];
            }
        }
    }
}

/* Each size of tile is a function of its own. Within a larger one, GCC keeps some sums in memory. */
#define TILES(rows, wide)                                                                               \
    APART void tiles_##rows##_##wide(const Product *p, const Panel *panel, int64_t row, int64_t end) {  \
        if (BFLOAT16 && p->in_bfloat16) multiply_tiles(p, panel, row, end, rows, wide, 1);              \
        else multiply_tiles(p, panel, row, end, rows, wide, 0);                                         \
    }

/* Two tiles of 4 keep the processor busier than one of 6 and one of 2. */
#define PANELS(wide)                                                                                    \
    TILES(6, wide) TILES(4, wide) TILES(1, wide)                                                        \
    APART void panel_##wide(const Product *p, Panel panel) {                                            \
        fill(p, panel, wide);                                                                           \
        if (BFLOAT16 && p->in_bfloat16) panel = in_pairs(panel, wide);                                  \
        if (SPARSE && p->is_sparse) panel = without_zeros(panel, wide);                                 \
        int64_t count = SPARSE && p->gates ? list_open_rows(p, panel, wide) : panel.count;              \
        int64_t sixes = count / 6 * 6, rest = count - sixes;                                            \
        if (sixes && (rest == 2 || rest == 3)) sixes -= 6;                                              \
        int64_t fours = count - (count - sixes) % 4;                                                    \
        tiles_6_##wide(p, &panel, 0, sixes);                                                            \
        tiles_4_##wide(p, &panel, sixes, fours);                                                        \
        tiles_1_##wide(p, &panel, fours, count);                                                        \
    }

PANELS(1)
PANELS(2)
#if WIDE == 4
PANELS(4)
#endif

/* Lines that lie a multiple of 1 kB apart compete for a few sets of each cache. So where `left` has
   such a stride and is used often, a panel's part of it is copied to an odd one. */
static void spread_left(const Product *p, Panel *panel) {
    int by_rows = p->depth_stride == 1;
    int64_t rows = panel->end_row - panel->first_row, apart = by_rows ? p->row_stride : p->depth_stride;
    if (apart % 256 || p->vectors < 4 * WIDE || (BFLOAT16 && p->in_bfloat16) || (by_rows && apart == panel->depth)) return;
    int64_t lines = by_rows ? rows : panel->depth, length = by_rows ? panel->depth : rows;
    int64_t stride = ((length + LINE_FLOATS - 1) / LINE_FLOATS | 1) * LINE_FLOATS;
    const float *from = panel->left + panel->first_row * p->row_stride;
    for (int64_t line = 0; line < lines; line++) memcpy(p->spare + line * stride, from + line * apart, 4 * length);
    panel->row_stride = by_rows ? stride : 1, panel->depth_stride = by_rows ? 1 : stride;
    panel->left = p->spare - panel->first_row * panel->row_stride;
}

/* Some vectors of a product with few rows or little depth, for which a panel would not pay. */
INLINE void multiply_thin(const Product p, int64_t first) {
    for (int64_t row = 0; row < p.rows; row++) {
        held_vec sums[THIN];
        UNROLLED for (int c = 0; c < THIN; c++) sums[c] = splat(p.bias ? p.bias[row] : 0);
        for (int64_t k = 0; k < p.depth; k++) {
            const vec *right = p.right[p.taps[k]] + first;
            float factor = p.left[row * p.row_stride + k * p.depth_stride];
            UNROLLED for (int c = 0; c < THIN; c++) sums[c] += factor * right[c];
        }
        vec *out = (vec *)(p.out + (p.places ? p.places[row] : row) * p.out_stride) + first;
        for (int c = 0; p.adds && c < THIN; c++) sums[c] += out[c];
        UNROLLED for (int c = 0; c < THIN; c++) out[c] = sums[c];
    }
}

APART void multiply(Product p) {
    if ((p.rows <= 2 || p.depth <= 4) && p.vectors >= THIN - 1 && !p.is_turned && !p.in_bfloat16) {
        /* A Row has room for whole groups of THIN vectors. What lies past `vectors` is not used. */
        for (int64_t first = 0; first < p.vectors; first += THIN) multiply_thin(p, first);
        return;
    }
    vec entries[2 * PANEL * WIDE] __attribute__((aligned(64)));
    int32_t steps[2 * PANEL * WIDE], rows[MOST_ROWS];
    /* With one vector each weight is used once, and is read fastest in long stretches. */
    int64_t pairs = BFLOAT16 && p.in_bfloat16, most = p.vectors == 1 ? 2 * PANEL * WIDE : PANEL << pairs;
    const Product given = p;
    if (pairs) pair_left(&p);
    for (int64_t first = 0; first < p.rows; first += MOST_ROWS) {
        int64_t end = least(first + MOST_ROWS, p.rows);
        int64_t count = SPARSE ? 0 : end - first;
        for (int64_t row = first; SPARSE && row < end; row++) {
            const vec *own = (const vec *)(given.left + row * given.row_stride);
            rows[count] = row, count += !p.has_idle_rows || has_any(own, p.depth / LANES);
        }
        for (int64_t start = 0; start < p.depth; start += most) {
            Panel panel = {entries, steps, rows, start, least(most, p.depth - start), 0, first, end, count,
                           p.left + (start >> pairs) * p.depth_stride, p.row_stride, p.depth_stride};
            spread_left(&p, &panel);
            for (int64_t k = 0; SPARSE && k < panel.depth; k++) steps[k] = k * panel.depth_stride;
#if WIDE == 4
            for (; panel.first + 4 <= p.vectors; panel.first += 4) panel_4(&p, panel);
#endif
            for (; panel.first + 2 <= p.vectors; panel.first += 2) panel_2(&p, panel);
            if (panel.first < p.vectors) panel_1(&p, panel);
        }
    }
}

/* For one sample, which would fill one lane of each vector: this takes a vector of a row of `left`
   instead. Past a row's end that meets inputs of 0. */
static void multiply_one(Product p) {
    float *input = p.spare;
    for (int64_t k = 0; k < p.depth; k++) input[k] = p.right[p.taps[k]][0][0];
    *(vec *)(input + p.depth) = splat(0);
    for (int64_t row = 0; row < p.rows; row += LANES) {
        vec sums[LANES] = {0};
        for (int64_t k = 0; k < p.depth; k += LANES) {
            UNROLLED for (int r = 0; r < LANES; r++)
                sums[r] += *(vec *)(p.left + least(row + r, p.rows - 1) * p.row_stride + k) * *(vec *)(input + k);
        }
        vec results = totals(sums);
        for (int64_t r = row; r < least(row + LANES, p.rows); r++)
            *(vec *)(p.out + r * p.out_stride) = splat(results[r - row] + (p.bias ? p.bias[r] : 0));
    }
}

/* out[r][k] += the sum over `vectors` of left[r] right[taps[k]], for k below `depth`, where the rows
   of `left` are Rows too. It suits a result too thin to be worth turning `right`. */
INLINE void add_dots_in(Product p, const int rows) {
    const int columns = LANES / rows;
    for (int64_t k = 0; k < p.depth; k += columns) {
        const vec *right[LANES], *left[4];
        UNROLLED for (int c = 0; c < columns; c++) right[c] = p.right[p.taps[least(k + c, p.depth - 1)]];
        for (int64_t row = 0; row < p.rows; row += rows) {
            vec sums[LANES] = {0};
            UNROLLED for (int r = 0; r < rows; r++) left[r] = (const vec *)(p.left + least(row + r, p.rows - 1) * p.row_stride);
            for (int64_t v = 0; v < p.vectors; v++) {
                UNROLLED for (int c = 0; c < columns; c++) {
                    vec seen = held(right[c][v]);
                    UNROLLED for (int r = 0; r < rows; r++) sums[r * columns + c] += held(left[r][v]) * seen;
                }
            }
            float results[LANES], *corner = p.out + row * p.out_stride + k;
            *(vec *)results = totals(sums);
            int is_whole = row + rows <= p.rows && k + columns <= p.depth;
            UNROLLED for (int r = 0; is_whole && r < rows; r++) {
                UNROLLED for (int c = 0; c < columns; c++) corner[r * p.out_stride + c] += results[r * columns + c];
            }
            for (int r = 0; !is_whole && r < least(rows, p.rows - row); r++)
                for (int c = 0; c < least(columns, p.depth - k); c++) corner[r * p.out_stride + c] += results[r * columns + c];
        }
    }
}

APART void add_dots(Product p) {
    if (p.rows < 3) add_dots_in(p, 1);
    else add_dots_in(p, LANES > 8 ? 4 : 2);
}
