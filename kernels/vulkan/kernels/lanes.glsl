// Sums and exchanges among aligned runs of threads, whose length is a power of two. A run may be longer than a
// subgroup, so the whole block must call these together.

shared float of_subgroups[THREADS / SUBGROUP];

float lanes_join(float value, const int lanes, const bool adds) {
    UNROLL for (int mask = 1; mask < LEAST(lanes, SUBGROUP); mask *= 2) {
        const float other = subgroupShuffleXor(value, mask);
        value = adds ? value + other : max(value, other);
    }
    if (lanes <= SUBGROUP) return value;
    barrier();
    if (gl_SubgroupInvocationID == 0) of_subgroups[gl_SubgroupID] = value;
    barrier();
    const int first = THREAD / lanes * (lanes / SUBGROUP);
    value = of_subgroups[first];
    UNROLL for (int i = 1; i < lanes / SUBGROUP; i++)
        value = adds ? value + of_subgroups[first + i] : max(value, of_subgroups[first + i]);
    return value;
}

float lanes_sum(float value, const int lanes) { return lanes_join(value, lanes, true); }
float lanes_max(float value, const int lanes) { return lanes_join(value, lanes, false); }

// What an RMS norm multiplies `width` values by, of which each of `lanes` threads has summed some squares.
float rms_factor(float squares, const int lanes, int width, float eps) {
    return inversesqrt(lanes_sum(squares, lanes) / width + eps);
}
