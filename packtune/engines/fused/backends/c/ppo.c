/* The policy, and the loss of algorithms/ppo.py with its gradient, for one run at a time. So a
   run's bits cannot depend on its stack. */

#include "acting.h"
#include "adam.h"
#include "passes.h"

/* One run's hyperparameters. Python fills each field from the parameter of that name. */
typedef struct {
    float lr, adam_epsilon, weight_decay, grad_clip;
    float clip_param, vf_clip_param, vf_change_limit, vf_loss_coeff, entropy_coeff, kl_coeff;
} Numbers;

/* All runs' steps: one for each row of `order`, on the rows of `observations` that it
   names. Each array but `gradient` is [runs, ...]. An observation's entries have `entry` bytes.

   The table's rows are those that `table_order` names. With one minibatch, `more_slopes` may give
   those of a further term of the loss. */
typedef struct {
    int64_t runs, minibatches, size, in_bfloat16, entry, observed, rows, columns;
    const void *observations;  /* [observed, features] */
    const float *table;        /* [rows, columns], of Targets */
    const int32_t *order, *table_order; /* [minibatches, size] */
    const float *more_slopes;  /* [outputs + 1, size], by the policy's heads and the value */
    const float *more_free;    /* [free_outputs] */
    const Numbers *numbers;
    Adam adam;
    float *weights, *gradient, *statistics;
} Descent;

enum { TOTAL_LOSS, POLICY_LOSS, VF_LOSS, ENTROPY, KL, STATISTICS };
/* The table's last columns, counted back from its end. */
enum { OLD_VALUE = -5, OLD_LOG_PROB, ADVANTAGE, VALUE_TARGET, WEIGHT };

/* The bytes of scratch that the functions of this kernel need. */
int64_t scratch_bytes(const Net *net) {
    return (work_rows(net) + 2 * (net->outputs + net->free_outputs) - OLD_VALUE) * sizeof(Row);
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

static void add_slopes(const Work *work, const float *more, int64_t heads, int64_t size) {
    for (int64_t h = 0; h < heads; h++)
        for (int64_t s = 0; s < work->count; s++) ((float *)work->head_slopes[h])[s] += more[h * size + s];
}

/* The loss's gradient and its STATISTICS, on one minibatch of one run. */
static void differentiate(const Net *net, Work *work, const Descent *d, int64_t run, int64_t minibatch) {
    int64_t at = (run * d->minibatches + minibatch) * d->size;
    const int32_t *order = d->order + at, *table_order = d->table_order + at;
    const float *weights = d->weights + run * net->size, *table = d->table + run * d->rows * d->columns;
    const float *free = net->free_outputs ? weights + net->free_at : 0;
    const Numbers *numbers = d->numbers + run;
    Matrix seen = moved_on((Matrix){d->observations, d->entry, net->features}, run * d->observed * net->features);
    vec sums[STATISTICS] = {0};
    Samples s = {numbers, work->heads, work->head_slopes, work->end, work->end + d->columns, sums, 0};
    int64_t shared = net->towers == 1, picks[BLOCK], table_picks[BLOCK];
    float count = 0;
    for (int64_t i = 0; i < d->size; i++) count += table[(table_order[i] + 1) * d->columns + WEIGHT];
    memset(d->gradient, 0, 4 * net->size);
    for (int64_t k = 0; d->more_free && k < net->free_outputs; k++)
        d->gradient[net->free_at + k] = d->more_free[run * net->free_outputs + k];
    for (int64_t next = 0; next < d->size;) {
        int64_t start = next, block = 0;
        /* A sample of weight 0 adds nothing. */
        for (; next < d->size && block < BLOCK; next++) {
            picks[block] = order[next], table_picks[block] = table_order[next];
            block += d->more_slopes || table[(table_order[next] + 1) * d->columns + WEIGHT];
        }
        if (!block) break;
        take_in(net, work, seen, net->features, picks, block);
        gather(s.table, (Matrix){table, 4, d->columns}, d->columns, table_picks, block);
        memset((float *)s.end[WEIGHT] + block, 0, 4 * (work->vectors * LANES - block));
        for (int v = 0; v < work->vectors; v++) s.end[WEIGHT][v] /= count < 1 ? 1 : count;
        for (int64_t tower = 0; tower < net->towers; tower++) {
            int64_t heads = heads_of(net, tower), first = run * (net->outputs + 1) + tower * net->outputs;
            forward(net, tower, weights, work);
            for (s.v = 0; s.v < work->vectors; s.v++) {
                if (tower || shared) value_loss(s, heads - 1);
                if (!tower) policy_loss(s, net, free, d->gradient + net->free_at);
            }
            if (d->more_slopes) add_slopes(work, d->more_slopes + first * d->size + start, heads, d->size);
            backward(net, tower, weights, d->gradient, work, 0);
        }
    }
    sums[TOTAL_LOSS] = sums[POLICY_LOSS] + numbers->vf_loss_coeff * sums[VF_LOSS] -
                       numbers->entropy_coeff * sums[ENTROPY] + numbers->kl_coeff * sums[KL];
    for (int i = 0; i < STATISTICS; i++) d->statistics[run * STATISTICS + i] = total(sums[i]);
}

/* Leaves the last minibatch's statistics. */
void descend(const Net *net, Row *scratch, const Descent *d) {
    Work work = work_in(net, scratch, d->in_bfloat16);
    unsigned mode = flush_denormals();
    for (int64_t run = 0; run < d->runs; run++) {
        const Numbers *n = d->numbers + run;
        Adam adam = adam_of(d->adam, run, net->size);
        for (int64_t i = 0; i < d->minibatches; i++) {
            differentiate(net, &work, d, run, i);
            move(d->weights + run * net->size, d->gradient, net->size, &adam,
                 (Rates){n->lr, n->adam_epsilon, n->weight_decay, n->grad_clip});
        }
    }
    restore_denormals(mode);
}
