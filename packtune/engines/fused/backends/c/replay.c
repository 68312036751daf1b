/* The updates of algorithms/dqn.py, sac.py and td3.py, for one run at a time. */

#include "layers.h"

#include "adam.h"

#define LOWEST_LOG_STD -20
#define HIGHEST_LOG_STD 2
#define ALPHA_SIZE 64

enum { DQN, SAC, TD3 };
enum { CRITIC_LOSS, MEAN_Q, ACTOR_LOSS, ENTROPY, ALPHA, STATISTICS };

/* A net's weights, their target and their Adam, for all runs or for one. */
typedef struct {
    float *weights, *target, *mean, *square, *weight1, *weight2;
} Trained;

/* One run's hyperparameters. Python fills each field from the parameter of that name, or with 0. */
typedef struct {
    float lr, actor_lr, critic_lr, alpha_lr, adam_epsilon, grad_clip, tau;
    float target_entropy, target_noise, target_noise_clip;
} ReplayNumbers;

/* As `Round` in updates.py. `policy` is the net that acts, and DQN has no other. A row has
   `goal_count` other goals, as in `OtherGoals`; without hindsight replay that is 0. */
typedef struct {
    int64_t algorithm, tune_alpha, double_q, dueling, huber, moves_targets;
    int64_t runs, updates, size, columns, noises, entry, in_bfloat16;
    int64_t goal_count, goal_size, goal_first;
    const Net *policy_net, *critic_net;
    Trained policy, critics, alpha;
    const void *observations;
    const float *table, *noise, *other_goals;
    const int64_t *spans, *drawn, *waiting;
    const uint8_t *learning, *moves_actor;
    const ReplayNumbers *numbers;
    Row *scratch;
    float *gradient, *statistics;
} Round;

/* One update of one run. The rows hold the block of its samples that is under way. */
typedef struct {
    const Round *round;
    const ReplayNumbers *numbers;
    Trained policy, critics;
    const int64_t *span, *whole, *waiting;
    const float *noise;
    float alpha;
    Work acting, critic[2];
    Row *table, *drawn, *weight, *wanted, *log_prob, *flat, *is_other, *other;
    int64_t count, vectors, picks[BLOCK];
    vec sums[STATISTICS];
} Update;

int64_t round_scratch_bytes(const Round *r) {
    int64_t rows = work_rows(r->policy_net) + 2 * work_rows(r->critic_net);
    rows += 1 + r->goal_size + 2;
    return (rows + r->columns + r->noises + 3 + r->policy_net->axes) * sizeof(Row);
}

/* Give a net the block's observations, or their next ones. */
static void take_seen(const Update *u, const Net *net, Work *work, int next) {
    int64_t features = u->round->policy_net->features;
    Matrix pairs = {u->round->observations, u->round->entry, 2 * features};
    take_in(net, work, moved_on(pairs, next * features), features, u->picks, u->count);
    for (int64_t k = 0; k < u->round->goal_size; k++) {
        int64_t feature = u->round->goal_first + k;
        float scale = net->scales ? net->scales[feature] : 1;
        for (int v = 0; v < u->vectors; v++)
            work->input[feature][v] = choose((*u->is_other)[v] > 0, u->other[k][v] * scale, work->input[feature][v]);
    }
}

/* Choose each sample's goal as `Round.goal_picks` does, and put its reward and discount in the table. */
static void pick_goals(Update *u, int64_t start) {
    const Round *r = u->round;
    int64_t picks[BLOCK], width = r->goal_size + 2, reward = r->policy_net->choices + r->policy_net->axes;
    float *is_other = (float *)u->is_other;
    for (int s = 0; s < u->count; s++) {
        int64_t since = u->picks[s] - u->span[0] - u->waiting[0];
        uint32_t goal = (uint32_t)(u->whole[start + s] >> 32) % (uint32_t)(r->goal_count + 1);
        is_other[s] = goal && since + (since < 0 ? u->span[1] : 0) >= u->waiting[1];
        picks[s] = u->picks[s] * r->goal_count + (goal ? goal - 1 : 0);
    }
    for (int s = u->count; s < u->vectors * LANES; s++) is_other[s] = 0;
    gather(u->other, (Matrix){r->other_goals, 4, width}, width, picks, u->count);
    for (int k = 0; k < 2; k++)
        for (int v = 0; v < u->vectors; v++)
            u->table[reward + k][v] = choose((*u->is_other)[v] > 0, u->other[r->goal_size + k][v], u->table[reward + k][v]);
}

/* Load the block that begins at `start`, but for its observations. -> whether there is one. */
static int begin_block(Update *u, int64_t start) {
    const Round *r = u->round;
    if (start >= r->size) return 0;
    u->count = least(BLOCK, r->size - start);
    for (int s = 0; s < u->count; s++) u->picks[s] = u->span[0] + u->whole[start + s] % u->span[1];
    u->vectors = (u->count + LANES - 1) / LANES;
    gather(u->table, (Matrix){r->table, 4, r->columns}, r->columns, u->picks, u->count);
    if (r->goal_count) pick_goals(u, start);
    for (int s = 0; s < u->vectors * LANES; s++) ((float *)u->weight)[s] = s < u->count ? 1.0f / r->size : 0;
    for (int64_t k = 0; k < r->noises; k++) {
        u->drawn[k][u->vectors - 1] = splat(0);
        memcpy(u->drawn[k], u->noise + k * r->size + start, 4 * u->count);
    }
    return 1;
}

#define EACH_BLOCK(u) for (int64_t start = 0; begin_block(u, start); start += BLOCK)
#define EACH_VECTOR(u) for (int v = 0; v < (u)->vectors; v++)

static void descend(const Update *u, Trained net, int64_t size, float lr, float grad_clip) {
    Adam adam = {net.mean, net.square, net.weight1, net.weight2};
    move(net.weights, u->round->gradient, size, &adam, (Rates){lr, u->numbers->adam_epsilon, 0, grad_clip});
}

static void move_target(Trained net, int64_t size, float tau) {
    float *restrict target = net.target;
    for (int64_t i = 0; i < size; i++) target[i] = target[i] * (1 - tau) + net.weights[i] * tau;
}

/* ---- DQN. The table holds the action, the reward, the discount and any mask. */

/* Q of each action, in the place of the net's outputs. */
static Row *q_values(const Update *u, const float *weights, Work *work) {
    const Net *net = u->round->policy_net;
    forward(net, 0, weights, work);
    Row *q = work->heads;
    for (int v = 0; u->round->dueling && v < u->vectors; v++) {
        vec sum = splat(0);
        for (int64_t k = 0; k < net->outputs; k++) sum += q[k][v];
        vec shift = q[net->outputs][v] - sum / (float)net->outputs;
        for (int64_t k = 0; k < net->outputs; k++) q[k][v] += shift;
    }
    return q;
}

static void find_q_targets(Update *u) {
    const Net *net = u->round->policy_net;
    take_seen(u, net, &u->acting, 1);
    if (u->round->double_q) take_seen(u, net, u->critic, 1);
    const Row *later = q_values(u, u->policy.target, &u->acting);
    const Row *ranks = u->round->double_q ? q_values(u, u->policy.weights, u->critic) : later;
    EACH_VECTOR(u) {
        vec top = splat(-INFINITY), value = later[0][v];
        for (int64_t k = 0; k < net->outputs; k++) {
            bits is_best = ranks[k][v] > top;
            if (net->masked) is_best &= u->table[3 + k][v] > 0;
            top = choose(is_best, ranks[k][v], top), value = choose(is_best, later[k][v], value);
        }
        (*u->wanted)[v] = u->table[1][v] + u->table[2][v] * value;
    }
}

static void train_q(Update *u) {
    const Round *r = u->round;
    const Net *net = r->policy_net;
    int64_t actions = net->outputs;
    /* The squared error is twice a Huber loss that has no limit. */
    float limit = r->huber ? 1 : INFINITY, factor = r->huber ? 1 : 2;
    memset(r->gradient, 0, 4 * net->size);
    EACH_BLOCK(u) {
        find_q_targets(u);
        take_seen(u, net, &u->acting, 0);
        Row *q = q_values(u, u->policy.weights, &u->acting), *slope = u->acting.head_slopes;
        EACH_VECTOR(u) {
            vec action = u->table[0][v], weight = (*u->weight)[v], taken = splat(0);
            for (int64_t k = 0; k < actions; k++) taken = choose(action == (float)k, q[k][v], taken);
            vec error = taken - (*u->wanted)[v], within = clamp(error, -limit, limit);
            u->sums[CRITIC_LOSS] += factor * weight * within * (error - 0.5f * within);
            u->sums[MEAN_Q] += weight * taken;
            vec pull = factor * weight * within;
            slope[actions][v] = r->dueling ? pull : splat(0);
            vec of_mean = pull * (r->dueling ? 1.0f / actions : 0);
            for (int64_t k = 0; k < actions; k++) slope[k][v] = choose(action == (float)k, pull, splat(0)) - of_mean;
        }
        backward(net, 0, u->policy.weights, r->gradient, &u->acting, 0);
    }
    descend(u, u->policy, net->size, u->numbers->lr, u->numbers->grad_clip);
}

/* ---- SAC and TD3. The table holds the action's axes, the reward and the discount. Both critics
   read one input: the observation, and then the action. */

/* As in twin_critics.py. */
INLINE vec squashed(vec x, vec *slope) {
    vec growth = exponential(2 * clamp(x, -20, 20)), gap = 2 / (growth + 1);
    *slope = gap * growth * gap;
    return 1 - gap;
}

static Row *critics_actions(const Update *u) { return u->critic->input + u->round->policy_net->features; }

/* Give the critics this or the next observation with the actor's action. It leaves tanh's
   slopes in `flat`, and for SAC the action's `log_prob`. */
static void act_for_critics(Update *u, const float *weights, int next) {
    const Net *net = u->round->policy_net;
    int64_t axes = net->axes;
    take_seen(u, net, &u->acting, next);
    take_seen(u, u->round->critic_net, u->critic, next);
    forward(net, 0, weights, &u->acting);
    Row *head = u->acting.heads, *action = critics_actions(u);
    float limit = u->numbers->target_noise_clip;
    EACH_VECTOR(u) {
        vec log_prob = splat(0);
        for (int64_t k = 0; k < axes; k++) {
            if (u->round->algorithm == TD3) {
                vec noise = next ? clamp(u->drawn[k][v] * u->numbers->target_noise, -limit, limit) : splat(0);
                action[k][v] = clamp(squashed(head[k][v], &u->flat[k][v]) + noise, -1, 1);
                continue;
            }
            vec noise = u->drawn[next ? k : axes + k][v];
            vec log_std = clamp(head[axes + k][v], LOWEST_LOG_STD, HIGHEST_LOG_STD);
            action[k][v] = squashed(head[k][v] + exponential(log_std) * noise, &u->flat[k][v]);
            log_prob -= 0.5f * noise * noise + log_std + HALF_LOG_TAU + logarithm(u->flat[k][v] + 1e-6f);
        }
        (*u->log_prob)[v] = log_prob;
    }
}

static vec *critic_value(Update *u, const float *weights, int which, Work *work) {
    forward(u->round->critic_net, which, weights, work);
    return *work->heads;
}

static void train_critics(Update *u) {
    const Round *r = u->round;
    const Net *net = r->critic_net;
    int64_t axes = net->axes;
    float factor = r->algorithm == SAC ? 0.5f : 1;
    vec *wanted = *u->wanted, *slope = *u->critic->head_slopes;
    memset(r->gradient, 0, 4 * net->size);
    EACH_BLOCK(u) {
        act_for_critics(u, r->algorithm == SAC ? u->policy.weights : u->policy.target, 1);
        memcpy(wanted, critic_value(u, u->critics.target, 0, u->critic), sizeof(Row));
        vec *second = critic_value(u, u->critics.target, 1, u->critic);
        EACH_VECTOR(u) {
            vec later = at_most(wanted[v], second[v]) - u->alpha * (*u->log_prob)[v];
            wanted[v] = u->table[axes][v] + u->table[axes + 1][v] * later;
        }
        take_seen(u, net, u->critic, 0);
        memcpy(critics_actions(u), u->table, axes * sizeof(Row));
        for (int which = 0; which < 2; which++) {
            vec *q = critic_value(u, u->critics.weights, which, u->critic);
            EACH_VECTOR(u) {
                vec error = q[v] - wanted[v], weight = (*u->weight)[v];
                u->sums[CRITIC_LOSS] += factor * weight * error * error;
                if (!which) u->sums[MEAN_Q] += weight * q[v];
                slope[v] = 2 * factor * weight * error;
            }
            backward(net, which, u->critics.weights, r->gradient, u->critic, 0);
        }
    }
    descend(u, u->critics, net->size, u->numbers->critic_lr, u->numbers->grad_clip);
}

/* From the slope of a critic's head, add to those of the actions. Its weights get no gradient. */
static void add_action_slopes(Update *u, int which, Row *into) {
    const Net *net = u->round->critic_net;
    const Work *work = u->critic + which;
    backward(net, which, u->critics.weights, 0, work, net->axes);
    for (int64_t k = 0; k < net->axes; k++) EACH_VECTOR(u) into[k][v] += work->head_slopes[k - net->axes][v];
}

/* Turn the slopes of the actions into those of the actor's heads, in place. */
static void through_sampling(Update *u, Row *slope) {
    const Net *net = u->round->policy_net;
    const Row *head = u->acting.heads, *action = critics_actions(u);
    for (int64_t k = 0, axes = net->axes; k < axes; k++) {
        EACH_VECTOR(u) {
            vec a = action[k][v], flat = u->flat[k][v], pull = u->alpha * (*u->weight)[v];
            vec by_mean = slope[k][v] = flat * (slope[k][v] + pull * 2 * a / (flat + 1e-6f));
            if (u->round->algorithm == TD3) continue;
            vec raw = head[axes + k][v], log_std = clamp(raw, LOWEST_LOG_STD, HIGHEST_LOG_STD);
            vec by_log_std = by_mean * exponential(log_std) * u->drawn[axes + k][v] - pull;
            slope[axes + k][v] = choose(raw == log_std, by_log_std, splat(0));
        }
    }
}

static void train_actor(Update *u) {
    const Round *r = u->round;
    const Net *net = r->policy_net;
    int critics = r->algorithm == SAC ? 2 : 1;
    Row *slope = u->acting.head_slopes;
    memset(r->gradient, 0, 4 * net->size);
    EACH_BLOCK(u) {
        act_for_critics(u, u->policy.weights, 0);
        vec *first = critic_value(u, u->critics.weights, 0, u->critic);
        vec *second = first;
        if (critics == 2) {
            memcpy(u->critic[1].input, u->critic->input, r->critic_net->features * sizeof(Row));
            u->critic[1].count = u->count, u->critic[1].vectors = u->vectors;
            second = critic_value(u, u->critics.weights, 1, u->critic + 1);
        }
        EACH_VECTOR(u) {
            vec weight = (*u->weight)[v], log_prob = (*u->log_prob)[v];
            u->sums[ACTOR_LOSS] += weight * (u->alpha * log_prob - at_most(first[v], second[v]));
            u->sums[ENTROPY] -= weight * log_prob;
            u->critic[0].head_slopes[0][v] = choose(first[v] > second[v], splat(0), -weight);
            u->critic[1].head_slopes[0][v] = choose(first[v] > second[v], -weight, splat(0));
        }
        memset(slope, 0, (net->outputs + 1) * sizeof(Row)); /* Its value is not used. */
        for (int which = 0; which < critics; which++) add_action_slopes(u, which, slope);
        through_sampling(u, slope);
        backward(net, 0, u->policy.weights, r->gradient, &u->acting, 0);
    }
    descend(u, u->policy, net->size, u->numbers->actor_lr, u->numbers->grad_clip);
}

static void train_alpha(Update *u, Trained alpha) {
    float wanted = u->numbers->target_entropy;
    float slope = total(u->sums[ENTROPY]) - (isinf(wanted) ? -u->round->policy_net->axes : wanted);
    for (int i = 0; i < ALPHA_SIZE; i++) u->round->gradient[i] = slope;
    descend(u, alpha, ALPHA_SIZE, u->numbers->alpha_lr, INFINITY);
}

/* ---- A round. */

static Trained of_run(Trained all, int64_t run, int64_t size) {
    if (!all.weights) return all;
    int64_t at = run * size;
    return (Trained){all.weights + at, all.target ? all.target + at : 0, all.mean + at,
                     all.square + at,  all.weight1 + run,                all.weight2 + run};
}

static void take_update(const Round *r, int64_t run, int64_t index) {
    int64_t number = run * r->updates + index, moves_actor = r->moves_actor[index];
    int64_t policy_size = r->policy_net->size, critics_size = r->critic_net->size;
    Trained alpha = of_run(r->alpha, run, ALPHA_SIZE);
    Update u = {r, r->numbers + run, of_run(r->policy, run, policy_size), of_run(r->critics, run, critics_size),
                r->spans + 2 * run, r->drawn + number * r->size, r->goal_count ? r->waiting + 2 * run : 0,
                r->noise + number * r->noises * r->size, alpha.weights ? expf(*alpha.weights) : 0};
    u.acting = work_in(r->policy_net, r->scratch, r->in_bfloat16);
    u.critic[0] = work_in(r->critic_net, u.acting.end, r->in_bfloat16);
    u.critic[1] = work_in(r->critic_net, u.critic[0].end, r->in_bfloat16);
    u.table = u.critic[1].end, u.drawn = u.table + r->columns;
    u.weight = u.drawn + r->noises, u.wanted = u.weight + 1, u.log_prob = u.wanted + 1;
    u.flat = u.log_prob + 1, u.is_other = u.flat + r->policy_net->axes, u.other = u.is_other + 1;

    if (r->algorithm == DQN) train_q(&u);
    else train_critics(&u);
    if (r->algorithm != DQN && moves_actor) train_actor(&u);
    if (r->tune_alpha) train_alpha(&u, alpha);
    if (r->moves_targets && moves_actor) {
        if (u.policy.target) move_target(u.policy, policy_size, u.numbers->tau);
        if (u.critics.target) move_target(u.critics, critics_size, u.numbers->tau);
    }
    for (int i = 0; i < STATISTICS; i++) r->statistics[run * STATISTICS + i] = i == ALPHA ? u.alpha : total(u.sums[i]);
}

void take_round(const Round *r) {
    unsigned mode = flush_denormals();
    for (int64_t run = 0; run < r->runs; run++)
        for (int64_t index = 0; r->learning[run] && index < r->updates; index++) take_update(r, run, index);
    restore_denormals(mode);
}

#include "collecting.h"
