/* The policy, the loss of algorithms/ppo.py with its gradient, and the Adam of optimiser.py, for
   one run at a time. So a run's bits cannot depend on its stack. */

#include "layers.h"

#define BETA1 0.9
#define BETA2 0.999
#define LOG_STD_LIMIT 20
#define HALF_LOG_TAU 0.918938533f

typedef struct {
    float lr, adam_epsilon, weight_decay, grad_clip;
    float clip_param, vf_clip_param, vf_loss_coeff, entropy_coeff, kl_coeff;
} Numbers;

/* A run's observations [rows, features] and its table of Targets [rows, columns]. */
typedef struct {
    const float *observations, *table;
    int64_t columns;
} Batch;

enum { TOTAL_LOSS, POLICY_LOSS, VF_LOSS, ENTROPY, KL, STATISTICS };
/* The table's last columns, counted back from its end. */
enum { OLD_LOG_PROB = -4, ADVANTAGE, VALUE_TARGET, WEIGHT };

/* The bytes of scratch that the functions below need. */
int64_t scratch_bytes(const Net *net) {
    int64_t rows = 2 * (net->outputs + net->free_outputs) - OLD_LOG_PROB;
    for (int l = 0; l <= net->layers; l++) rows += 2 * padded(net->width[l]);
    return rows * sizeof(Row);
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

/* For each run: the heads `first` to `heads` of a tower, as [heads - first, samples]. */
void evaluate(const Net *net, Row *scratch, const float *weights, int64_t runs, int64_t tower,
              int64_t first, int64_t heads, const float *observations, int64_t samples, float *out) {
    Work work = work_in(net, scratch);
    for (int64_t run = 0; run < runs; run++, out += (heads - first) * samples) {
        for (int64_t start = 0; start < samples; start += BLOCK) {
            int count = least(BLOCK, samples - start);
            const float *seen = observations + (run * samples + start) * net->width[0];
            int vectors = gather(work.value[0], seen, net->width[0], 0, count);
            const float *own = weights + (run * net->towers + tower) * net->tower_size;
            forward(net, own, heads, &work, vectors);
            for (int64_t h = first; h < heads; h++)
                memcpy(out + (h - first) * samples + start, work.value[net->layers][h], 4 * count);
        }
    }
}

/* What the loss of one vector of samples reads and writes. */
typedef struct {
    const Numbers *numbers;
    Row *head, *slope, *table, *end;
    vec *sums;
    int v;
} Samples;

/* Adds up the policy's terms. -> the loss's slope by the log probability. */
INLINE vec surrogate(Samples s, vec log_prob, vec entropy, vec kl) {
    vec advantage = s.end[ADVANTAGE][s.v], weight = s.end[WEIGHT][s.v];
    vec ratio = exponential(log_prob - s.end[OLD_LOG_PROB][s.v]), gain = advantage * ratio;
    vec limit = advantage * clamp(ratio, 1 - s.numbers->clip_param, 1 + s.numbers->clip_param);
    s.sums[POLICY_LOSS] -= weight * at_most(gain, limit);
    s.sums[ENTROPY] += weight * entropy;
    s.sums[KL] += weight * kl;
    return choose(gain > limit, splat(0), -gain);
}

/* The table starts with one-hot actions and the old log probabilities. */
INLINE void categorical_loss(Samples s, int64_t choices) {
    Row *action = s.table, *old = s.table + choices;
    int v = s.v;
    vec top = s.head[0][v], mass = splat(0), log_prob = mass, entropy = mass, kl = mass;
    for (int64_t k = 1; k < choices; k++) top = at_least(top, s.head[k][v]);
    for (int64_t k = 0; k < choices; k++) mass += s.slope[k][v] = exponential(s.head[k][v] - top);
    vec log_mass = logarithm(mass);
    for (int64_t k = 0; k < choices; k++) {
        vec log_p = s.head[k][v] = s.head[k][v] - top - log_mass, p = s.slope[k][v] /= mass;
        vec old_p = exponential(old[k][v]);
        log_prob += action[k][v] * log_p;
        entropy -= p * log_p;
        kl += old_p * (old[k][v] - log_p);
        old[k][v] = old_p;
    }
    vec pull = surrogate(s, log_prob, entropy, kl);
    for (int64_t k = 0; k < choices; k++) {
        vec p = s.slope[k][v], slope = pull * (action[k][v] - p);
        slope += s.numbers->entropy_coeff * p * (s.head[k][v] + entropy);
        s.slope[k][v] = s.end[WEIGHT][v] * (slope + s.numbers->kl_coeff * (p - old[k][v]));
    }
}

/* The table starts with the actions, the old means and the old log deviations. The new ones are
   heads, or else the weights `free`. The first pass sums over the axes, the second has the slopes. */
INLINE void gaussian_loss(Samples s, int64_t axes, const float *free, float *free_gradient) {
    int v = s.v;
    vec log_prob = splat(0), entropy = log_prob, kl = log_prob, pull = log_prob;
    for (int pass = 0; pass < 2; pass++) {
        for (int64_t k = 0; k < axes; k++) {
            vec raw = free ? splat(free[k]) : s.head[axes + k][v], mean = s.head[k][v];
            vec log_std = clamp(raw, -LOG_STD_LIMIT, LOG_STD_LIMIT), inverse = exponential(-log_std);
            vec distance = (s.table[k][v] - mean) * inverse;
            vec shift = (s.table[axes + k][v] - mean) * inverse;
            vec narrowing = s.table[2 * axes + k][v] - log_std;
            vec spread = exponential(2 * narrowing) + shift * shift - 1;
            if (!pass) {
                log_prob -= 0.5f * distance * distance + log_std + HALF_LOG_TAU;
                entropy += log_std + (0.5f + HALF_LOG_TAU);
                kl += 0.5f * spread - narrowing;
                continue;
            }
            vec weight = s.end[WEIGHT][v], widen = pull * (distance * distance - 1);
            s.slope[k][v] = weight * inverse * (pull * distance - s.numbers->kl_coeff * shift);
            widen -= s.numbers->entropy_coeff + s.numbers->kl_coeff * spread;
            widen = choose(raw == log_std, weight * widen, splat(0));
            if (free) free_gradient[k] += total(widen);
            else s.slope[axes + k][v] = widen;
        }
        if (!pass) pull = surrogate(s, log_prob, entropy, kl);
    }
}

INLINE void value_loss(Samples s, int64_t head) {
    vec error = s.head[head][s.v] - s.end[VALUE_TARGET][s.v], weight = s.end[WEIGHT][s.v];
    vec limit = splat(s.numbers->vf_clip_param), slope = 2 * s.numbers->vf_loss_coeff * error;
    s.sums[VF_LOSS] += weight * at_most(error * error, limit);
    s.slope[head][s.v] = choose(error * error > limit, splat(0), weight * slope);
}

/* The loss's gradient and its STATISTICS, on the `size` rows that `picks` names. */
static void differentiate(const Net *net, Row *scratch, const float *weights, const Batch *batch,
                          const int32_t *picks, int64_t size, const Numbers *numbers,
                          float *gradient, float *statistics) {
    Work work = work_in(net, scratch);
    vec sums[STATISTICS] = {0};
    Samples s = {numbers, work.value[net->layers], work.slope[net->layers], work.table,
                 work.table + batch->columns, sums, 0};
    const float *free = net->free_outputs ? weights + net->free_at : 0;
    int64_t axes = (net->outputs + net->free_outputs) / 2, shared = net->towers == 1;
    float count = 0;
    for (int64_t i = 0; i < size; i++) count += batch->table[(picks[i] + 1) * batch->columns + WEIGHT];
    memset(gradient, 0, 4 * net->towers * net->tower_size);
    for (int64_t start = 0; start < size; start += BLOCK) {
        int block = least(BLOCK, size - start);
        int vectors = gather(work.value[0], batch->observations, net->width[0], picks + start, block);
        gather(work.table, batch->table, batch->columns, picks + start, block);
        memset((float *)s.end[WEIGHT] + block, 0, 4 * (vectors * LANES - block));
        for (int v = 0; v < vectors; v++) s.end[WEIGHT][v] /= count < 1 ? 1 : count;
        for (int64_t tower = 0; tower < net->towers; tower++) {
            int64_t heads = tower ? 1 : net->outputs + shared, at = tower * net->tower_size;
            forward(net, weights + at, heads, &work, vectors);
            for (s.v = 0; s.v < vectors; s.v++) {
                if (tower || shared) value_loss(s, heads - 1);
                if (!tower && net->gaussian) gaussian_loss(s, axes, free, gradient + net->free_at);
                if (!tower && !net->gaussian) categorical_loss(s, net->outputs);
            }
            backward(net, weights + at, gradient + at, heads, &work, vectors);
        }
    }
    sums[TOTAL_LOSS] = sums[POLICY_LOSS] + numbers->vf_loss_coeff * sums[VF_LOSS] -
                       numbers->entropy_coeff * sums[ENTROPY] + numbers->kl_coeff * sums[KL];
    for (int i = 0; i < STATISTICS; i++) statistics[i] = total(sums[i]);
}

typedef struct {
    float *mean, *square, *weight1, *weight2;
} Adam;

static void move(float *restrict weights, const float *restrict gradient, int64_t size,
                 const Adam *adam, const Numbers n) {
    float *restrict mean = adam->mean, *restrict square = adam->square, scale = 1;
    if (!isinf(n.grad_clip)) {
        vec norm = splat(0);
        for (int64_t i = 0; i < size / LANES; i++) norm += ((vec *)gradient)[i] * ((vec *)gradient)[i];
        scale = n.grad_clip / (sqrtf(total(norm)) + 1e-6f);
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

/* A step for each row of `order` [minibatches, size]. Leaves the last one's statistics. */
void descend(const Net *net, Row *scratch, float *weights, const Batch *batch, const int32_t *order,
             int64_t size, const Numbers *numbers, float *gradient, float *statistics,
             int64_t minibatches, const Adam *adam) {
    for (int64_t i = 0; i < minibatches; i++) {
        differentiate(net, scratch, weights, batch, order + i * size, size, numbers, gradient,
                      statistics);
        move(weights, gradient, net->towers * net->tower_size, adam, *numbers);
    }
}
