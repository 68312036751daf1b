/* A step along the depth of a tile of products.h, on Arm. NEON multiplies a vector by one lane of
   another, so a factor need not be copied to all lanes first. */

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define HAS_BFDOT 1
#else
#define HAS_BFDOT 0
#endif

#define HALF(pair, is_low) ((is_low) ? (pair) << 16 : (pair) & 0xffff0000)

/* sum + a b, where `a` is one float or, with `pairs`, one pair. */
INLINE held_vec plus_multiple(held_vec sum, Word a, held_vec b, const int pairs) {
    float factor;
    memcpy(&factor, &a, sizeof a);
    if (!pairs) __asm__ volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(b), "w"(factor));
#if HAS_BFDOT
    else __asm__ volatile("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(b), "w"(factor));
#endif
    return sum;
}

INLINE void add_by_lanes(held_vec sums[ROWS][WIDE], const Word *left[ROWS], int64_t at, const vec *entry,
                         const int rows, const int wide, const int pairs) {
    /* Without BFDOT the halves of the pairs take turns, since both would not fit the registers. */
    const int halves = pairs && !HAS_BFDOT;
    UNROLLED for (int turn = 0; turn <= halves; turn++) {
        held_vec right[WIDE];
        UNROLLED for (int c = 0; c < wide; c++) right[c] = held(halves ? (vec)HALF((words)entry[c], turn) : entry[c]);
        UNROLLED for (int r = 0; r < rows; r++) {
            Word factor = halves ? HALF(left[r][at], turn) : left[r][at];
            UNROLLED for (int c = 0; c < wide; c++) sums[r][c] = plus_multiple(sums[r][c], factor, right[c], pairs && !halves);
        }
        if (halves) __asm__ volatile("" : : : "memory"); /* The next turn must load them again. */
    }
}
