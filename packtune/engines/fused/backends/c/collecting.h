/* Exploring and storing for a whole stack, a step at a time. It follows `act` in dqn.py and
   twin_critics.py, and replay/transitions.py where n is 1. */

#include "actions.h"

/* As OUTCOME in envs/stepping/run_envs.py. */
typedef struct __attribute__((packed)) {
    double reward, score;
    uint8_t terminated, truncated;
} Outcome;

/* Each array is [runs, ...] or [runs, envs, ...]. The envs write `seen`, `final`, `mask` and
   `outcomes`. `final` is null unless they reset at once, and `mask` unless the net is masked.
   An observation's entries have `entry` bytes. */
typedef struct {
    int64_t algorithm, clip_rewards, runs, envs, steps, noises, capacity, rows, columns, entry;
    const Net *net;
    const float *weights, *bounds, *gamma, *reward_scale;
    const void *seen, *final;
    const uint8_t *mask;
    const Outcome *outcomes;
    const int64_t *slots;
    const float *noise; /* [steps, noises, envs], of the round under way */
    int64_t *stored;
    uint8_t *done;
    float *actions, *env_actions;
    void *acted_on, *observations; /* The second is of the buffers, as is `table`. */
    float *table;
    Row *scratch;
} Collecting;

/* The legal action of the highest rank: its noise where there is some, and else its Q. */
static int64_t ranked_first(const Row *q, int64_t lane, const float *noise, int64_t stride,
                            const uint8_t *mask, int64_t options) {
    int is_masked = allows_any(mask, options);
    int64_t best = -1;
    float top = 0;
    for (int64_t k = 0; k < options; k++) {
        float rank = noise[k * stride] < 0 ? ((const float *)q[k])[lane] : noise[k * stride];
        if ((!is_masked || mask[k]) && (best < 0 || rank > top)) best = k, top = rank;
    }
    return best;
}

static float explored(const Collecting *c, const Row *heads, int64_t lane, int64_t k, const float *noise) {
    int64_t axes = c->net->axes;
    if (c->noises > axes && !isnan(noise[(axes + k) * c->envs])) return noise[(axes + k) * c->envs];
    vec mean = splat(((const float *)heads[k])[lane]), unused;
    if (c->algorithm == TD3) return clamp(squashed(mean, &unused) + noise[k * c->envs], -1, 1)[0];
    vec log_std = clamp(splat(((const float *)heads[axes + k])[lane]), LOWEST_LOG_STD, HIGHEST_LOG_STD);
    return squashed(mean + exponential(log_std) * noise[k * c->envs], &unused)[0];
}

void explore(const Collecting *c, int64_t step) {
    const Net *net = c->net;
    int64_t features = net->features, axes = net->axes;
    Work work = work_in(net, c->scratch, 0);
    const Row *heads = work.heads;
    memcpy(c->acted_on, c->seen, c->entry * c->runs * c->envs * features);
    for (int64_t run = 0; run < c->runs; run++) {
        for (int64_t env = 0; env < c->envs; env++) {
            int64_t at = run * c->envs + env, lane = env % BLOCK;
            if (!lane) {
                Matrix block = moved_on((Matrix){c->seen, c->entry, features}, at * features);
                take_in(net, &work, block, features, 0, least(BLOCK, c->envs - env));
                forward(net, 0, c->weights + run * net->size, &work);
            }
            const float *noise = c->noise + (run * c->steps + step) * c->noises * c->envs + env;
            if (c->algorithm == DQN) {
                const uint8_t *mask = c->mask ? c->mask + at * net->outputs : 0;
                c->env_actions[at] = c->actions[at] = ranked_first(heads, lane, noise, c->envs, mask, net->outputs);
            }
            for (int64_t k = 0; k < axes; k++) {
                float action = c->actions[at * axes + k] = explored(c, heads, lane, k, noise);
                c->env_actions[at * axes + k] = within_box(c->bounds, axes, k, action);
            }
        }
    }
}

static void store_one(const Collecting *c, int64_t run, int64_t at, int is_final) {
    const Net *net = c->net;
    int64_t bytes = net->features * c->entry, entries = net->choices + net->axes;
    int64_t row = c->slots[run] * c->rows + c->stored[run]++ % c->capacity;
    char *pair = (char *)c->observations + row * 2 * bytes;
    float *table = c->table + row * c->columns;
    memcpy(pair, (const char *)c->acted_on + at * bytes, bytes);
    memcpy(pair + bytes, (const char *)(is_final ? c->final : c->seen) + at * bytes, bytes);
    memcpy(table, c->actions + at * entries, 4 * entries);
    float reward = c->outcomes[at].reward;
    table[entries] = (c->clip_rewards ? (reward > 0) - (reward < 0) : reward) * c->reward_scale[run];
    table[entries + 1] = c->outcomes[at].terminated ? 0 : c->gamma[run];
    if (!c->mask) return;
    const uint8_t *mask = c->mask + at * net->outputs;
    int is_masked = !is_final && allows_any(mask, net->outputs);
    for (int64_t k = 0; k < net->outputs; k++) table[entries + 2 + k] = !is_masked || mask[k];
}

/* Store the step that the envs have taken since `explore`, unless it was a reset. */
void store(const Collecting *c) {
    for (int64_t at = 0; at < c->runs * c->envs; at++) {
        int done = c->outcomes[at].terminated || c->outcomes[at].truncated;
        if (c->final || !c->done[at]) store_one(c, at / c->envs, at, c->final && done);
        c->done[at] = done;
    }
}
