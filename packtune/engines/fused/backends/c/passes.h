/* A net's passes and Adam for all runs, around a loss that is computed elsewhere. */

/* Each array is [runs, ...]. `heads` are the policy's outputs and then the value. An observation's
   entries have `entry` bytes. */
typedef struct {
    int64_t runs, samples, in_bfloat16, entry;
    const float *weights;
    const void *observations; /* [samples, features] */
    float *heads;             /* [outputs + 1, samples]: the heads, or the loss's slopes by them */
} Pass;

INLINE int64_t heads_of(const Net *net, int64_t tower) { return tower ? 1 : net->outputs + (net->towers == 1); }

/* Take in the block of a run's samples that begins at `start`. -> its part of `heads`. */
static float *begin_pass(const Net *net, Work *work, const Pass *p, int64_t run, int64_t start) {
    Matrix all = {p->observations, p->entry, net->features};
    Matrix block = moved_on(all, (run * p->samples + start) * net->features);
    take_in(net, work, block, net->features, 0, least(BLOCK, p->samples - start));
    return p->heads + run * (net->outputs + 1) * p->samples + start;
}

/* Write the heads of the towers from `first` to `last`. */
void evaluate(const Net *net, Row *scratch, const Pass *p, int64_t first, int64_t last) {
    Work work = work_in(net, scratch, p->in_bfloat16);
    for (int64_t run = 0; run < p->runs; run++) {
        for (int64_t start = 0; start < p->samples; start += BLOCK) {
            float *out = begin_pass(net, &work, p, run, start);
            for (int64_t tower = first; tower <= last; tower++) {
                forward(net, tower, p->weights + run * net->size, &work);
                for (int64_t h = 0; h < heads_of(net, tower); h++)
                    memcpy(out + (tower * net->outputs + h) * p->samples, work.heads[h], 4 * work.count);
            }
        }
    }
}

/* From the slopes in `heads`, add to any `gradient` [runs, size], and to the slopes of the last
   `inputs` features, [runs, inputs, samples]. It goes forwards again, as that stays in cache. */
void pull_back(const Net *net, Row *scratch, const Pass *p, float *gradient, int64_t inputs, float *input_slopes) {
    Work work = work_in(net, scratch, p->in_bfloat16);
    for (int64_t run = 0; run < p->runs; run++) {
        const float *weights = p->weights + run * net->size;
        for (int64_t start = 0; start < p->samples; start += BLOCK) {
            const float *slopes = begin_pass(net, &work, p, run, start);
            for (int64_t tower = 0; tower < net->towers; tower++) {
                forward(net, tower, weights, &work);
                for (int64_t h = 0; h < heads_of(net, tower); h++) {
                    work.head_slopes[h][work.vectors - 1] = splat(0);
                    memcpy(work.head_slopes[h], slopes + (tower * net->outputs + h) * p->samples, 4 * work.count);
                }
                backward(net, tower, weights, gradient ? gradient + run * net->size : 0, &work, inputs);
                for (int64_t k = 0; k < inputs; k++)
                    for (int64_t s = 0; s < work.count; s++)
                        input_slopes[(run * inputs + k) * p->samples + start + s] += ((float *)work.head_slopes[k - inputs])[s];
            }
        }
    }
}

/* One step of Adam for each run. */
void move_all(float *weights, const float *gradient, int64_t runs, int64_t size, const Adam *all, const void *rates) {
    unsigned mode = flush_denormals();
    for (int64_t run = 0; run < runs; run++) {
        Adam adam = adam_of(*all, run, size);
        move(weights + run * size, gradient + run * size, size, &adam, ((const Rates *)rates)[run]);
    }
    restore_denormals(mode);
}
