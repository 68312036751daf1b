/* The processor's widest vector of floats, through the extensions that GCC and Clang share. */

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

/* WIDE vectors times ROWS rows of sums, and their operands, fill the registers. The tests set
   LANES, to try the widths of other processors. */
#define ROWS 6
#if !defined(LANES) && defined(__AVX512F__)
#define LANES 16
#elif !defined(LANES) && defined(__AVX2__)
#define LANES 8
#elif !defined(LANES)
#define LANES 4
#endif

#if defined(__aarch64__) && LANES == 4
#define NEON
#include <arm_neon.h>
#endif

/* AVX-512 and NEON have 32 registers, and the others 16. */
#if LANES == 16 || defined(NEON)
#define WIDE 4
#else
#define WIDE 2
#endif

#define FOUR_LANES(f, i, odd) f(i, odd), f((i + 1), odd), f((i + 2), odd), f((i + 3), odd)
#if LANES == 16
#define EACH_LANE(f, odd) \
    FOUR_LANES(f, 0, odd), FOUR_LANES(f, 4, odd), FOUR_LANES(f, 8, odd), FOUR_LANES(f, 12, odd)
#elif LANES == 8
#define EACH_LANE(f, odd) FOUR_LANES(f, 0, odd), FOUR_LANES(f, 4, odd)
#else
#define EACH_LANE(f, odd) FOUR_LANES(f, 0, odd)
#endif

#define HALF_LOG_TAU 0.918938533f

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
/* Given a count, an older Clang unrolls a loop before inlining shows its length, and never again. */
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float held_vec __attribute__((vector_size(4 * LANES))); /* For one that is not in memory */
typedef int32_t bits __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

/* The even or odd lanes of two vectors, within each four; and their even or odd fours. Each is one
   instruction, which the even lanes of whole vectors would not be. */
#define WITHIN_FOURS(i, odd) (i / 4 * 4 + i % 2 * 2 + odd + i % 4 / 2 * LANES)
#define WHOLE_FOURS(i, odd) ((i / 4 * 2 + odd) * 4 + i % 4)
#ifdef __clang__
#define PICKED(a, b, f, odd) __builtin_shufflevector(a, b, EACH_LANE(f, odd))
#else
#define PICKED(a, b, f, odd) __builtin_shuffle(a, b, (bits){EACH_LANE(f, odd)})
#endif

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE vec splat(float x) { return x - (vec){0}; }

/* Keeps x in a register, and its computation in its place. GCC would otherwise load it again for
   each use, or load all operands first and run out of registers. */
INLINE held_vec held(held_vec x) {
#if defined(__AVX512F__) || (defined(__AVX2__) && LANES <= 8) || (defined(__SSE2__) && LANES == 4)
    __asm__ volatile("" : "+v"(x));
#elif defined(NEON)
    __asm__ volatile("" : "+w"(x));
#endif
    return x;
}

/* sum + a b. Left to itself, GCC moves the sums of a full tile about between registers and memory. */
INLINE held_vec plus_product(held_vec sum, held_vec a, held_vec b) {
#if defined(__FMA__) && (LANES <= 8 || defined(__AVX512F__))
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

INLINE int any_bit(words x) {
#if defined(__AVX2__) && LANES == 8
    typedef long long quads __attribute__((vector_size(32)));
    return !__builtin_ia32_ptestz256((quads)x, (quads)x);
#elif defined(__AVX512F__) && LANES == 16
    uint16_t lanes;
    __asm__("vptestmd %1, %1, %0" : "=k"(lanes) : "v"(x));
    return lanes != 0;
#elif defined(NEON)
    return vmaxvq_u32((uint32x4_t)x) != 0;
#else
    uint32_t any = 0;
    UNROLLED for (int i = 0; i < LANES; i++) any |= x[i];
    return any != 0;
#endif
}

INLINE vec choose(bits where, vec yes, vec no) {
    return (vec)((where & (bits)yes) | (~where & (bits)no));
}

/* These keep a NaN in x, so that a run that diverges shows it. */
#if defined(__AVX2__) && LANES == 8
INLINE vec at_most(vec x, vec limit) { return __builtin_ia32_minps256(limit, x); }
INLINE vec at_least(vec x, vec limit) { return __builtin_ia32_maxps256(limit, x); }
#elif defined(NEON)
INLINE vec at_most(vec x, vec limit) { return vminq_f32(x, limit); }
INLINE vec at_least(vec x, vec limit) { return vmaxq_f32(x, limit); }
#else
INLINE vec at_most(vec x, vec limit) { return choose(x > limit, limit, x); }
INLINE vec at_least(vec x, vec limit) { return choose(x < limit, limit, x); }
#endif
INLINE vec clamp(vec x, float low, float high) {
    return at_most(at_least(x, splat(low)), splat(high));
}

/* One round of adding neighbours, when `left` lanes are still to be added up. */
INLINE vec halved_sums(vec a, vec b, const int left) {
    if (left > LANES / 4) return PICKED(a, b, WITHIN_FOURS, 0) + PICKED(a, b, WITHIN_FOURS, 1);
    return PICKED(a, b, WHOLE_FOURS, 0) + PICKED(a, b, WHOLE_FOURS, 1);
}

INLINE float total(vec x) {
    UNROLLED for (int left = LANES; left > 1; left /= 2) x = halved_sums(x, x, left);
    return x[0];
}

/* Lane i of the result is the total of each[i]. Overwrites its argument. */
INLINE vec totals(vec each[LANES]) {
    UNROLLED for (int left = LANES; left > 1; left /= 2) {
        UNROLLED for (int i = 0; i < left / 2; i++) each[i] = halved_sums(each[2 * i], each[2 * i + 1], left);
    }
    return each[0];
}

/* Dealing out the even and odd entries of n vectors of n transposes them, if done log2(n) times.
   This does so within the fours, and then with the fours. */
INLINE void transpose(vec square[LANES]) {
    vec dealt[LANES];
    UNROLLED for (int turn = 0; turn < 2; turn++) {
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            dealt[i / 2 * 4 + i % 2] = PICKED(square[2 * i], square[2 * i + 1], WITHIN_FOURS, 0);
            dealt[i / 2 * 4 + i % 2 + 2] = PICKED(square[2 * i], square[2 * i + 1], WITHIN_FOURS, 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = dealt[i];
    }
    UNROLLED for (int fours = LANES / 4; fours > 1; fours /= 2) {
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            vec a = square[i / 4 * 8 + i % 4], b = square[i / 4 * 8 + i % 4 + 4];
            dealt[i] = PICKED(a, b, WHOLE_FOURS, 0), dealt[i + LANES / 2] = PICKED(a, b, WHOLE_FOURS, 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = dealt[i];
    }
}

/* Adding this to a float leaves the nearest whole number in its lowest bits. */
#define ROUND_OFF 0x1.8p23f

/* e^x = 2^n e^r with |r| <= ln(2) / 2, where Taylor's series to r^7 is exact in float32. */
INLINE vec exponential(vec x) {
    x = clamp(x, -87, 88);
    vec shifted = x * 1.44269504f + ROUND_OFF, n = shifted - ROUND_OFF;
    vec r = x - n * 0.693145752f - n * 1.42860677e-6f, series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * r + terms[i];
    return series * (vec)((((bits)shifted + 127) & 0xff) << 23);
}

/* With x = n ln(2) / 2 + r, e^2x = 2^n (1 + t) / (1 - t), where t = tanh r. So near 0, Padé's
   t = r (15 + r^2) / (15 + 6 r^2) is exact in float32, and it all takes one division. */
INLINE void hyperbolic_tangents(vec *x, const int count) {
    vec shifted[4], r[4], up[4], down[4];
    /* Each step waits for the last, so several vectors take them together. */
    UNROLLED for (int i = 0; i < count; i++) r[i] = clamp(x[i], -10, 10);
    UNROLLED for (int i = 0; i < count; i++) shifted[i] = held(r[i] * 2.88539008f + ROUND_OFF);
    UNROLLED for (int i = 0; i < count; i++) r[i] = held(r[i] - (shifted[i] - ROUND_OFF) * 0.346573590f);
    UNROLLED for (int i = 0; i < count; i++) {
        vec square = r[i] * r[i];
        up[i] = held(15 + 6 * square), down[i] = held(15 + square);
    }
    UNROLLED for (int i = 0; i < count; i++) {
        vec even = up[i], odd = r[i] * down[i];
        up[i] = held((vec)((words)(even + odd) + ((words)shifted[i] << 23))), down[i] = held(even - odd);
    }
    UNROLLED for (int i = 0; i < count; i++) x[i] = (up[i] - down[i]) / (up[i] + down[i]);
}

/* For x > 0: x = 2^n m with m within a factor sqrt(2) of 1, and ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE vec logarithm(vec x) {
    bits n = ((bits)x - (bits)splat(0.707106781f)) >> 23;
    vec m = (vec)((words)x - ((words)n << 23)), s = (m - 1) / (m + 1), series = splat(2.0f / 9);
    UNROLLED for (int odd = 7; odd > 0; odd -= 2) series = series * (s * s) + 2.0f / odd;
    return series * s + __builtin_convertvector(n, vec) * 0.693147181f;
}
