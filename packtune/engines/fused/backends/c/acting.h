/* One step of the policy for a whole stack: normalising, the forward pass, sampling and scaling.
   It follows normalisers.py and nets/distributions.py. */

#include "layers.h"

#include "actions.h"

#define LOG_STD_LIMIT 20
#define ILLEGAL -3e4f
#define NORMALISED_LIMIT 10
#define MOMENTS_EPSILON 1e-8

/* The arrays of one batch, whose first axis is the run. `mask` and `moments` may be null.
   The last four are written. An observation's entries have `entry` bytes. */
typedef struct {
    int64_t runs, envs, steps, entry, keeps_value;
    const float *weights, *noise, *bounds;
    const void *seen;     /* [envs, features], as the envs' latest step left it */
    const uint8_t *mask;  /* [envs, options] */
    double *moments;      /* [3, features] */
    void *observations;   /* [steps + 1, envs, features] */
    float *outputs;       /* [outputs, steps, envs], and the value if it `keeps_value` */
    float *actions;       /* [choices + axes, steps, envs] */
    float *env_actions;   /* [envs, choices + axes] */
} Acting;

static void normalise(double *moments, const float *seen, float *out, int64_t envs, int64_t features) {
    double *count = moments, *mean = count + features, *variance = mean + features;
    for (int64_t f = 0; f < features; f++) {
        double added_mean = 0, squares = 0, total = count[f] + envs;
        for (int64_t e = 0; e < envs; e++) added_mean += seen[e * features + f];
        added_mean /= envs;
        for (int64_t e = 0; e < envs; e++) {
            double centred = seen[e * features + f] - added_mean;
            squares += centred * centred;
        }
        double shift = added_mean - mean[f], part = envs / total;
        variance[f] = (variance[f] * count[f] + squares + shift * shift * count[f] * part) / total;
        mean[f] += shift * part;
        count[f] = total;
        double scale = 1 / sqrt(variance[f] + MOMENTS_EPSILON);
        for (int64_t e = 0; e < envs; e++) {
            double x = (seen[e * features + f] - mean[f]) * scale;
            x = x > NORMALISED_LIMIT ? NORMALISED_LIMIT : x;
            out[e * features + f] = x < -NORMALISED_LIMIT ? -NORMALISED_LIMIT : x;
        }
    }
}

/* The legal option with the largest logit + noise. A mask that allows nothing forbids nothing. */
static int64_t pick(float *logits, int64_t stride, const float *noise, int64_t noise_stride,
                    const uint8_t *legal, int64_t options) {
    int any = allows_any(legal, options);
    int64_t best = -1;
    float top = 0;
    for (int64_t k = 0; k < options; k++) {
        float score = logits[k * stride] + noise[k * noise_stride];
        if (any && !legal[k]) logits[k * stride] = ILLEGAL;
        else if (best < 0 || score > top) best = k, top = score;
    }
    return best;
}

/* Sample one env's action from its outputs, which are already in the batch. */
static void sample(const Net *net, const Acting *a, int64_t run, int64_t step, int64_t env) {
    int64_t stride = a->steps * a->envs, at = step * a->envs + env, axes = net->axes;
    int64_t entries = net->choices + axes, options = net->outputs + net->free_outputs - 2 * axes;
    float *output = a->outputs + run * (options + 2 * axes + a->keeps_value) * stride + at;
    float *action = a->actions + run * entries * stride + at;
    float *for_env = a->env_actions + (run * a->envs + env) * entries;
    const float *noise = a->noise + (run * a->steps + step) * (options + axes) * a->envs + env;
    const uint8_t *legal = a->mask ? a->mask + (run * a->envs + env) * options : 0;
    for (int64_t c = 0; c < net->choices; c++, action += stride) {
        int64_t count = net->options[c];
        *for_env++ = *action = pick(output, stride, noise, a->envs, legal, count);
        output += count * stride, noise += count * a->envs, legal = legal ? legal + count : 0;
    }
    for (int64_t k = 0; k < axes; k++) {
        vec log_std = clamp(splat(output[(axes + k) * stride]), -LOG_STD_LIMIT, LOG_STD_LIMIT);
        float x = action[k * stride] = output[k * stride] + exponential(log_std)[0] * noise[k * a->envs];
        for_env[k] = within_box(a->bounds, axes, k, x);
    }
}

/* A slow env has pushed the weights out of the cache, and `multiply_one` reads them in an order that
   the processor does not foresee. */
static void fetch(const Tower *tower, const float *weights) {
    for (const Layer *layer = tower->layers; layer < tower->layers + tower->count; layer++)
        for (int64_t at = 0; layer->weight_at >= 0 && at < layer->outs * layer->stride; at += LINE_FLOATS)
            __builtin_prefetch(weights + layer->weight_at + at, 0, 2);
}

void act(const Net *net, Row *scratch, const Acting *a, int64_t step) {
    Work work = work_in(net, scratch, 0);
    int64_t features = net->features, bytes = a->envs * features * a->entry, stride = a->steps * a->envs;
    int64_t outputs = net->outputs + net->free_outputs;
    for (int64_t run = 0; run < a->runs; run++) {
        const float *own = a->weights + run * net->size;
        void *kept = (char *)a->observations + (run * (a->steps + 1) + step) * bytes;
        const void *seen = (const char *)a->seen + run * bytes;
        if (a->moments) normalise(a->moments + run * 3 * features, seen, kept, a->envs, features);
        else memcpy(kept, seen, bytes);
        float *out = a->outputs + run * (outputs + a->keeps_value) * stride + step * a->envs;
        if (a->envs == 1) fetch(net->tower, own);
        for (int64_t start = 0; start < a->envs; start += BLOCK) {
            Matrix block = moved_on((Matrix){kept, a->entry, features}, start * features);
            take_in(net, &work, block, features, 0, least(BLOCK, a->envs - start));
            forward(net, 0, own, &work);
            for (int64_t h = 0; h < net->outputs; h++) memcpy(out + h * stride + start, work.heads[h], 4 * work.count);
            if (a->keeps_value) memcpy(out + outputs * stride + start, work.heads[net->outputs], 4 * work.count);
        }
        for (int64_t env = 0; env < a->envs; env++) {
            for (int64_t h = 0; h < net->free_outputs; h++)
                out[(net->outputs + h) * stride + env] = own[net->free_at + h];
            sample(net, a, run, step, env);
        }
    }
}
