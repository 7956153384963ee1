// The largest of the block's keys, whose first word counts the most. Calls that follow one another need different
// `turn`s, of 0 and 1.

shared uvec2 largest_of_subgroups[2][THREADS / SUBGROUP];

bool is_less(uvec2 a, uvec2 b) { return a.x < b.x || (a.x == b.x && a.y < b.y); }

uvec2 block_max(uvec2 key, int turn) {
    const uint high = subgroupMax(key.x), low = subgroupMax(key.x == high ? key.y : 0);
    if (gl_SubgroupInvocationID == 0) largest_of_subgroups[turn][gl_SubgroupID] = uvec2(high, low);
    barrier();
    UNROLL for (int i = 0; i < THREADS / SUBGROUP; i++)
        key = is_less(key, largest_of_subgroups[turn][i]) ? largest_of_subgroups[turn][i] : key;
    return key;
}

// Keys order as tokens rank, with the best the largest.
uvec2 token_key(uint token, float logit) { return uvec2(key_of(logit), ~token); }
