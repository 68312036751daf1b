/* What acting.h and collecting.h both do with actions. */

INLINE int allows_any(const uint8_t *mask, int64_t options) {
    int any = 0;
    for (int64_t k = 0; mask && k < options; k++) any |= mask[k];
    return any;
}

/* `for_env` of nets/distributions.py. `bounds` holds the axes' low, high, centre and radius. */
INLINE float within_box(const float *bounds, int64_t axes, int64_t k, float x) {
    const float *low = bounds, *high = low + axes, *centre = high + axes, *radius = centre + axes;
    /* A diverging run may sample NaN. Its loss will show that, so its env is spared it. */
    x = (isnan(x) ? 0 : fminf(fmaxf(x, -FLT_MAX), FLT_MAX)) * radius[k] + centre[k];
    return x < low[k] ? low[k] : x > high[k] ? high[k] : x;
}
