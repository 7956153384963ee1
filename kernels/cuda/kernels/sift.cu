// `strata_ops::sift`: a block takes a tile of a row of logits, and a thread 16 consecutive tokens. The sieve is read
// from the host's memory, and the results are written there.
//
// TILES.
#include "common.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, OWN = 16, TILE = THREADS * OWN;

struct Change {
    u32 token;
    float bias, divisor, penalty;
};

struct Scored {
    u32 token;
    float logit;
};

struct Tile {
    float largest, masses[2], probed;
    Scored drawn;
};

struct Args {
    const float* logits;
    const Change* changes;
    const u16* mask; // may be null
    Tile* tiles;
    Scored* best; // `count` for each tile; a logit of −∞ ends them
    int vocabulary;
    int count;
    u32 above_token;
    float above_logit;
    int has_above;
    float inverse_temperature; // 0 if there is no draw
    float share;
    u32 probe;
    int starts[TILES + 1]; // each tile's first change, and the end of the last's
};

// Keys order as tokens rank, with the best the largest.
DEVICE u64 key_of(u32 token, float logit) {
    const u32 bits = bits_of(logit + 0.f);
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~token;
}

DEVICE Scored scored_of(u64 key) {
    const u32 bits = key >> 32;
    return {~u32(key), float_of(bits >> 31 ? bits ^ 1u << 31 : ~bits)};
}

// Calls that follow one another need different `turn`s, of 0 and 1.
DEVICE u64 block_max(u64 key, int turn) {
    __shared__ u64 of_warps[2][WARPS];
    const u32 high = warp_max(key >> 32), low = warp_max(key >> 32 == high ? u32(key) : 0);
    if (lane_id() == 0) of_warps[turn][warp_id()] = u64(high) << 32 | low;
    __syncthreads();
    UNROLL for (int warp = 0; warp < WARPS; warp++)
        key = most(key, of_warps[turn][warp]);
    return key;
}

// The sum over the threads before this one, and over all.
DEVICE float sum_before(float value, float& total) {
    __shared__ float of_warps[WARPS];
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const float other = shuffle(value, (lane_id() - step) & 31);
        if (lane_id() >= step) value += other;
    }
    if (lane_id() == 31) of_warps[warp_id()] = value;
    const float in_warp = shuffle(value, (lane_id() - 1) & 31);
    __syncthreads();
    float before = lane_id() ? in_warp : 0;
    total = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        if (warp == warp_id()) before += total;
        total += of_warps[warp];
    }
    return before;
}

KERNEL(THREADS, 1) sift(const Args args) {
    __shared__ Packed<float, TILE> changed;
    __shared__ float partial[WARPS];
    const int first = blockIdx.x * TILE + OWN * threadIdx.x;
    const u32 allowed = args.mask ? load_fresh<u16>(args.mask + first / OWN) : ~0u;
    float x[OWN] = {};
    if (first < args.vocabulary) load_values(x, args.logits + first);
    const int start = args.starts[blockIdx.x], end = args.starts[blockIdx.x + 1];
    if (start < end) {
        store_values(changed.items + OWN * threadIdx.x, x);
        __syncthreads();
        for (int i = start + threadIdx.x; i < end; i += THREADS) {
            const uint4 words = load_fresh<uint4>(args.changes + i);
            const Change change = {words.x, float_of(words.y), float_of(words.z), float_of(words.w)};
            float& logit = changed.items[change.token % TILE];
            logit += change.bias;
            logit = (logit > 0 ? logit / change.divisor : logit * change.divisor) - change.penalty;
        }
        __syncthreads();
        load_values(x, changed.items + OWN * threadIdx.x);
    }
    Tile& tile = args.tiles[blockIdx.x];
    const u64 floor = args.has_above ? key_of(args.above_token, args.above_logit) : 0;
    UNROLL for (int i = 0; i < OWN; i++) {
        if (first + i >= args.vocabulary || !(allowed >> i & 1) || key_of(first + i, x[i]) <= floor)
            x[i] = negative_infinity();
        if (first + i == args.probe) tile.probed = x[i];
    }
    const auto best_below = [&](u64 ceiling) {
        u64 best = 0;
        UNROLL for (int i = 0; i < OWN; i++) {
            const u64 key = key_of(first + i, x[i]);
            if (key < ceiling) best = most(best, key);
        }
        return best;
    };

    u64 own = best_below(~0ull), top = block_max(own, 0);
    const float largest = fmaxf(scored_of(top).logit, -3.40282347e38f);
    int turn = 1;
    NO_UNROLL for (int place = 0; place < args.count; place++, turn ^= 1) {
        if (own == top) args.best[blockIdx.x * args.count + place] = scored_of(top), own = best_below(top);
        top = block_max(own, turn);
    }
    if (threadIdx.x == 0) tile.largest = largest;
    if (args.inverse_temperature == 0) return;

    float weights[OWN], plain = 0, tempered = 0, total;
    UNROLL for (int i = 0; i < OWN; i++) {
        plain += fast_exp2((x[i] - largest) * LOG2_E);
        tempered += weights[i] = fast_exp2((x[i] - largest) * args.inverse_temperature * LOG2_E);
    }
    plain = block_sum(plain, partial);
    // The draw is the last token with a weight that starts no later than the share of the total.
    float before = sum_before(tempered, total);
    u64 drawn = 0;
    UNROLL for (int i = 0; i < OWN; i++) {
        if (weights[i] > 0 && before <= args.share * total) drawn = u64(first + i) << 32 | bits_of(x[i]);
        before += weights[i];
    }
    drawn = block_max(drawn, turn);
    if (threadIdx.x == 0)
        tile.masses[0] = plain, tile.masses[1] = total, tile.drawn = {u32(drawn >> 32), float_of(u32(drawn))};
}
