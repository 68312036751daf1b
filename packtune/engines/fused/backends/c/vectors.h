/* The processor's widest vector of floats, through the extensions that GCC and Clang share. */

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

/* WIDE vectors times ROWS rows of sums, and their operands, fill the registers. */
#define ROWS 4
#if defined(__AVX512F__)
#define LANES 16
#define WIDE 4
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14, \
                       i + 16, i + 18, i + 20, i + 22, i + 24, i + 26, i + 28, i + 30
#elif defined(__AVX2__)
#define LANES 8
#define WIDE 2
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14
#else
#define LANES 4
#define WIDE 2
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6
#endif

#define HALF_LOG_TAU 0.918938533f

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t bits __attribute__((vector_size(4 * LANES)));

#ifdef __clang__
#define ALTERNATE(a, b, first) __builtin_shufflevector(a, b, EVERY_OTHER(first))
#else
#define ALTERNATE(a, b, first) __builtin_shuffle(a, b, (bits){EVERY_OTHER(first)})
#endif

INLINE vec splat(float x) { return x - (vec){0}; }

/* Keeps x in a register. GCC would load it again for each use, and loads are what runs short. */
INLINE vec held(vec x) {
#ifdef __x86_64__
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINE vec choose(bits where, vec yes, vec no) {
    return (vec)((where & (bits)yes) | (~where & (bits)no));
}

/* These keep a NaN in x, so that a run that diverges shows it. */
INLINE vec at_most(vec x, vec limit) { return choose(x > limit, limit, x); }
INLINE vec at_least(vec x, vec limit) { return choose(x < limit, limit, x); }
INLINE vec clamp(vec x, float low, float high) {
    return at_most(at_least(x, splat(low)), splat(high));
}

INLINE float total(vec x) {
    UNROLLED for (int left = LANES; left > 1; left /= 2) x = ALTERNATE(x, x, 0) + ALTERNATE(x, x, 1);
    return x[0];
}

/* Lane i of the result is the total of each[i]. Overwrites its argument. */
INLINE vec totals(vec each[LANES]) {
    UNROLLED for (int left = LANES / 2; left; left /= 2) {
        UNROLLED for (int i = 0; i < left; i++) {
            vec a = each[2 * i], b = each[2 * i + 1];
            each[i] = ALTERNATE(a, b, 0) + ALTERNATE(a, b, 1);
        }
    }
    return each[0];
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, where Taylor's series to r^7 is exact in float32. */
INLINE vec exponential(vec x) {
    const float round_off = 0x1.8p23f; /* Adding it leaves a whole number in the lowest bits. */
    x = clamp(x, -87, 88);
    vec shifted = x * 1.44269504f + round_off, n = shifted - round_off;
    vec r = x - n * 0.693145752f - n * 1.42860677e-6f, series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * r + terms[i];
    return series * (vec)((((bits)shifted + 127) & 0xff) << 23);
}

/* For x > 0: x = 2^n m with m within a factor sqrt(2) of 1, and ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE vec logarithm(vec x) {
    bits n = ((bits)x - (bits)splat(0.707106781f)) >> 23;
    vec m = (vec)((bits)x - (n << 23)), s = (m - 1) / (m + 1), series = splat(2.0f / 9);
    UNROLLED for (int odd = 7; odd > 0; odd -= 2) series = series * (s * s) + 2.0f / odd;
    return series * s + __builtin_convertvector(n, vec) * 0.693147181f;
}
