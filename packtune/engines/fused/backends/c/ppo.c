/* The policy, and the loss of algorithms/ppo.py with its gradient, for one run at a time. So a
   run's bits cannot depend on its stack. */

#include "acting.h"
#include "adam.h"

/* One run's hyperparameters. Python fills each field from the parameter of that name. */
typedef struct {
    float lr, adam_epsilon, weight_decay, grad_clip;
    float clip_param, vf_clip_param, vf_change_limit, vf_loss_coeff, entropy_coeff, kl_coeff;
} Numbers;

/* A run's observations [rows, features] and its table of Targets [rows, columns]. */
typedef struct {
    const float *observations, *table;
    int64_t columns;
} Batch;

enum { TOTAL_LOSS, POLICY_LOSS, VF_LOSS, ENTROPY, KL, STATISTICS };
/* The table's last columns, counted back from its end. */
enum { OLD_VALUE = -5, OLD_LOG_PROB, ADVANTAGE, VALUE_TARGET, WEIGHT };

/* The bytes of scratch that the functions below need. */
int64_t scratch_bytes(const Net *net) {
    return (work_rows(net) + 2 * (net->outputs + net->free_outputs) - OLD_VALUE) * sizeof(Row);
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

/* `accumulate` of reductions.py, on [runs, steps, columns]. With `as_floats`, each product and
   each sum is rounded to float32. */
void accumulate(const double *values, const double *decays, double *out, int64_t runs, int64_t steps,
                int64_t columns, int64_t backwards, int64_t as_floats) {
    int64_t move = backwards ? -columns : columns;
    for (int64_t run = 0; run < runs; run++) {
        int64_t at = (run * steps + (backwards ? steps - 1 : 0)) * columns;
        for (int64_t step = 0; step < steps; step++, at += move) {
            for (int64_t i = at; i < at + columns; i++) {
                double carried = decays[i] * (step ? out[i - move] : 0);
                out[i] = as_floats ? (float)(values[i] + (float)carried) : values[i] + carried;
            }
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

/* Sums over the parts of an action. `pull` is the loss's slope by the log probability. */
typedef struct {
    vec log_prob, entropy, kl, pull;
} Terms;

/* Adds up the policy's terms. -> their `pull`. */
INLINE vec surrogate(Samples s, Terms t) {
    vec advantage = s.end[ADVANTAGE][s.v], weight = s.end[WEIGHT][s.v];
    vec ratio = exponential(t.log_prob - s.end[OLD_LOG_PROB][s.v]), gain = advantage * ratio;
    vec limit = advantage * clamp(ratio, 1 - s.numbers->clip_param, 1 + s.numbers->clip_param);
    s.sums[POLICY_LOSS] -= weight * at_most(gain, limit);
    s.sums[ENTROPY] += weight * t.entropy;
    s.sums[KL] += weight * t.kl;
    return choose(gain > limit, splat(0), -gain);
}

/* One part of an action: its heads and their slopes, the action, and the old canonical outputs. */
typedef struct {
    Row *head, *slope, *action, *old;
} Part;

INLINE Part part_after(Part p, int64_t rows) {
    return (Part){p.head + rows, p.slope + rows, p.action + rows, p.old + rows};
}

/* Leaves log probabilities in `head`, probabilities in `slope`, and the old ones in `old`. An
   illegal option shows in its old log probability. */
INLINE void choice_terms(Part c, int v, int64_t options, const int masked, Terms *t) {
    vec zero = splat(0), mass = zero;
    for (int64_t k = 0; masked && k < options; k++)
        c.head[k][v] = choose(c.old[k][v] < ILLEGAL / 2, splat(ILLEGAL), c.head[k][v]);
    vec top = c.head[0][v];
    for (int64_t k = 1; k < options; k++) top = at_least(top, c.head[k][v]);
    for (int64_t k = 0; k < options; k++) {
        vec odds = exponential(c.head[k][v] - top);
        mass += c.slope[k][v] = masked ? choose(c.old[k][v] < ILLEGAL / 2, zero, odds) : odds;
    }
    vec log_mass = logarithm(mass);
    for (int64_t k = 0; k < options; k++) {
        vec log_p = c.head[k][v] = c.head[k][v] - top - log_mass, p = c.slope[k][v] /= mass;
        vec old_p = exponential(c.old[k][v]);
        if (masked) old_p = choose(c.old[k][v] < ILLEGAL / 2, zero, old_p);
        t->log_prob += c.action[k][v] * log_p;
        t->entropy -= p * log_p;
        t->kl += old_p * (c.old[k][v] - log_p);
        c.old[k][v] = old_p;
    }
}

INLINE void choice_slopes(Samples s, Part c, int64_t options, vec pull) {
    int v = s.v;
    vec entropy = splat(0);
    for (int64_t k = 0; k < options; k++) entropy -= c.slope[k][v] * c.head[k][v];
    for (int64_t k = 0; k < options; k++) {
        vec p = c.slope[k][v], slope = pull * (c.action[k][v] - p);
        slope += s.numbers->entropy_coeff * p * (c.head[k][v] + entropy);
        c.slope[k][v] = s.end[WEIGHT][v] * (slope + s.numbers->kl_coeff * (p - c.old[k][v]));
    }
}

/* Adds the axes' terms or, with `slopes`, finds those. The new log deviations are heads, or else
   the weights `free`. */
INLINE void axes_pass(Samples s, Part g, int64_t axes, const float *free, float *free_gradient,
                      const int slopes, Terms *t) {
    int v = s.v;
    for (int64_t k = 0; k < axes; k++) {
        vec raw = free ? splat(free[k]) : g.head[axes + k][v], mean = g.head[k][v];
        vec log_std = clamp(raw, -LOG_STD_LIMIT, LOG_STD_LIMIT), inverse = exponential(-log_std);
        vec distance = (g.action[k][v] - mean) * inverse;
        vec shift = (g.old[k][v] - mean) * inverse;
        vec narrowing = g.old[axes + k][v] - log_std;
        vec spread = exponential(2 * narrowing) + shift * shift - 1;
        if (!slopes) {
            t->log_prob -= 0.5f * distance * distance + log_std + HALF_LOG_TAU;
            t->entropy += log_std + (0.5f + HALF_LOG_TAU);
            t->kl += 0.5f * spread - narrowing;
            continue;
        }
        vec weight = s.end[WEIGHT][v], widen = t->pull * (distance * distance - 1);
        g.slope[k][v] = weight * inverse * (t->pull * distance - s.numbers->kl_coeff * shift);
        widen -= s.numbers->entropy_coeff + s.numbers->kl_coeff * spread;
        widen = choose(raw == log_std, weight * widen, splat(0));
        if (free) free_gradient[k] += total(widen);
        else g.slope[axes + k][v] = widen;
    }
}

/* The table starts with the actions, one-hot for a choice, and then the old canonical outputs. */
INLINE void policy_loss(Samples s, const Net *net, const float *free, float *free_gradient) {
    Part first = {s.head, s.slope, s.table, s.table + net->outputs + net->free_outputs - net->axes};
    Part part = first;
    Terms t = {0};
    for (int64_t c = 0; c < net->choices; part = part_after(part, net->options[c++])) {
        if (net->masked) choice_terms(part, s.v, net->options[c], 1, &t);
        else choice_terms(part, s.v, net->options[c], 0, &t);
    }
    axes_pass(s, part, net->axes, free, free_gradient, 0, &t);
    t.pull = surrogate(s, t);
    axes_pass(s, part, net->axes, free, free_gradient, 1, &t);
    for (int64_t c = 0; c < net->choices; first = part_after(first, net->options[c++]))
        choice_slopes(s, first, net->options[c], t.pull);
}

INLINE void value_loss(Samples s, int64_t head) {
    vec error = s.head[head][s.v] - s.end[VALUE_TARGET][s.v], weight = s.end[WEIGHT][s.v];
    vec old = s.end[OLD_VALUE][s.v], reach = splat(s.numbers->vf_change_limit);
    vec held = at_most(at_least(s.head[head][s.v], old - reach), old + reach) - s.end[VALUE_TARGET][s.v];
    bits is_held = held * held > error * error;
    vec limit = splat(s.numbers->vf_clip_param), slope = 2 * s.numbers->vf_loss_coeff * error;
    error = choose(is_held, held, error);
    s.sums[VF_LOSS] += weight * at_most(error * error, limit);
    s.slope[head][s.v] = choose(is_held | (error * error > limit), splat(0), weight * slope);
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
    int64_t shared = net->towers == 1;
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
                if (!tower) policy_loss(s, net, free, gradient + net->free_at);
            }
            backward(net, weights + at, gradient + at, heads, &work, vectors);
        }
    }
    sums[TOTAL_LOSS] = sums[POLICY_LOSS] + numbers->vf_loss_coeff * sums[VF_LOSS] -
                       numbers->entropy_coeff * sums[ENTROPY] + numbers->kl_coeff * sums[KL];
    for (int i = 0; i < STATISTICS; i++) statistics[i] = total(sums[i]);
}

/* A step for each row of `order` [minibatches, size]. Leaves the last one's statistics. */
void descend(const Net *net, Row *scratch, float *weights, const Batch *batch, const int32_t *order,
             int64_t size, const Numbers *numbers, float *gradient, float *statistics,
             int64_t minibatches, const Adam *adam) {
    Rates rates = {numbers->lr, numbers->adam_epsilon, numbers->weight_decay, numbers->grad_clip};
    unsigned mode = flush_denormals();
    for (int64_t i = 0; i < minibatches; i++) {
        differentiate(net, scratch, weights, batch, order + i * size, size, numbers, gradient,
                      statistics);
        move(weights, gradient, net->towers * net->tower_size, adam, rates);
    }
    restore_denormals(mode);
}
