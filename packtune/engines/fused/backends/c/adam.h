/* The Adam of optimiser.py, with its clipping and decay, for one run. */

/* A dead or saturated unit's moments decay into denormal numbers, at which some processors are ten
   times slower. An update takes them as zero. */
#ifdef __SSE__
#include <xmmintrin.h>
static unsigned flush_denormals(void) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | 0x8040);
    return before;
}
static void restore_denormals(unsigned mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
static void restore_denormals(unsigned mode) { __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)mode) : "memory"); }
static unsigned flush_denormals(void) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr" : "=r"(before));
    restore_denormals(before | 1 << 24);
    return before;
}
#else
static unsigned flush_denormals(void) { return 0; }
static void restore_denormals(unsigned mode) { (void)mode; }
#endif

#define BETA1 0.9
#define BETA2 0.999

typedef struct {
    float lr, adam_epsilon, weight_decay, grad_clip;
} Rates;

typedef struct {
    float *mean, *square, *weight1, *weight2;
} Adam;

INLINE Adam adam_of(Adam all, int64_t run, int64_t size) {
    return (Adam){all.mean + run * size, all.square + run * size, all.weight1 + run, all.weight2 + run};
}

static void move(float *restrict weights, const float *restrict gradient, int64_t size,
                 const Adam *adam, const Rates n) {
    float *restrict mean = adam->mean, *restrict square = adam->square, scale = 1;
    if (!isinf(n.grad_clip)) {
        vec sums[4] = {0}; /* A net's size is a multiple of 64. */
        for (const vec *next = (const vec *)gradient; next < (const vec *)(gradient + size); next += 4) {
            UNROLLED for (int c = 0; c < 4; c++) sums[c] += next[c] * next[c];
        }
        scale = n.grad_clip / (sqrtf(total(sums[0] + sums[1] + sums[2] + sums[3])) + 1e-6f);
        scale = scale > 1 ? 1 : scale;
    }
    *adam->weight1 = *adam->weight1 * (float)BETA1 + (float)(1 - BETA1);
    *adam->weight2 = *adam->weight2 * (float)BETA2 + (float)(1 - BETA2);
    float root = sqrtf(*adam->weight2), rate = n.lr * root / *adam->weight1;
    for (int64_t i = 0; i < size; i++) {
        float slope = scale * gradient[i] + n.weight_decay * weights[i];
        mean[i] += (float)(1 - BETA1) * (slope - mean[i]);
        square[i] = (float)BETA2 * square[i] + (float)(1 - BETA2) * slope * slope;
        weights[i] -= rate * mean[i] / (sqrtf(square[i]) + n.adam_epsilon * root);
    }
}
