// Which cells a row sees (see `strata_ops::AttentionMask`), and how its sums become its result.
//
// A row sees a range of "entries" in each of two lists: that of its own cache, and that of a pooled one. An entry is
// the number of a cell, unless a selection stands between.
//
// As attention.cuh and heads.cuh. Each of these is 0 if there is none: WINDOW; BLOCK (positions in a selected block);
// POOL (positions in a cell of the pooled cache); SELECTED (the width of the selection).
// KEYS (the entries in a step); SINGLES and PIECE_BITS, as in `piece_of`.
#pragma once
#include "attention.cuh"
#include "heads.cuh"
#include "quantized.cuh"

struct Range {
    int first;
    int last; // -1 if it is empty
};

// How many of the whole groups up to a position are seen.
DEVICE int seen_groups(int position, int size) {
    const int whole = u32(position + 1) / size;
    return SELECTED ? least(whole, SELECTED) : whole;
}

DEVICE Range seen(bool pooled, int position) {
    constexpr int SIZE = most(BLOCK, 1);
    if (pooled) return {0, POOL ? seen_groups(position, most(POOL, 1)) - 1 : -1};
    if (BLOCK) return {0, seen_groups(position, SIZE) * SIZE + (position + 1) % SIZE - 1};
    return {WINDOW ? most(position + 1 - WINDOW, 0) : 0, position};
}

// Each list is cut into pieces at fixed entries, which decode takes side by side. The pieces of a window are a step
// each, and so are the first SINGLES of any list. Then they have eight steps, until each doubling of the list adds
// 2^PIECE_BITS of them.
constexpr int SINGLES_BEYOND_EIGHTS = SINGLES - SINGLES / 8;

DEVICE int piece_of(bool pooled, u32 entry) {
    const int step = entry / KEYS;
    if ((WINDOW && !pooled) || step < SINGLES) return step;
    const int doublings = most(floor_log2(step) - 3 - PIECE_BITS, 0);
    return SINGLES_BEYOND_EIGHTS + (doublings << PIECE_BITS) + (step >> (3 + doublings));
}

DEVICE int first_entry_of(bool pooled, int piece) {
    if ((WINDOW && !pooled) || piece < SINGLES) return KEYS * piece;
    const int index = piece - SINGLES_BEYOND_EIGHTS, doublings = most((index >> PIECE_BITS) - 1, 0);
    return KEYS * ((index - (doublings << PIECE_BITS)) << (3 + doublings));
}

DEVICE int count_pieces(bool pooled, Range range) {
    return range.last < 0 ? 0 : piece_of(pooled, range.last) - piece_of(pooled, range.first) + 1;
}

// For each head of each row, room for the pieces of its own cache and then for the pooled ones.
struct Partials {
    Partial* all;
    int own;
    int both;

    DEVICE Partial& at(int query, bool pooled, int index) const {
        return all[u64(query) * both + pooled * own + index];
    }
};

// What a lane multiplies its share of COLUMNS results by.
template <int COLUMNS> struct Gates {
    static constexpr int RUN = least(COLUMNS / 32, 4), RUNS = COLUMNS / 32 / RUN;
    float items[RUNS][RUN];

    static DEVICE int column(int run) { return RUN * (32 * run + lane_id()); }
};

struct Results {
    const float* q;
    Activations out;
    const float* sinks; // may be null
    const u64* turns;

    template <int COLUMNS> DEVICE Gates<COLUMNS> gates(int row, int head, int first_column) const {
        Gates<COLUMNS> gates = {};
        const float* from = q + u64(row) * Q_STRIDE + (2 * head + 1) * HEAD + first_column;
        UNROLL for (int run = 0; GATED && run < gates.RUNS; run++)
            load_values(gates.items[run], from + gates.column(run));
        return gates;
    }

    // A warp counts in the sink, undoes the rotation and the turn, and applies the gate. `sums` is in shared memory.
    template <int COLUMNS>
    DEVICE void finish(float* sums, float largest, float mass, const Gates<COLUMNS>& gates, int row, int head,
                       int first_column, int position) const {
        constexpr int N = COLUMNS / 32;
        const float inverse = 1 / (mass + (sinks ? fast_exp2(fmaf(sinks[head], LOG2_E, -largest)) : 0));
        if (Values::ROTATED) {
            float x[N];
            load_values(x, sums + N * lane_id());
            hadamard<HAS_VALUES ? 64 / N : 32>(x);
            store_values(sums + N * lane_id(), x);
            sync_warp();
        }
        if (!HAS_VALUES && !ROTARY) turn_head(sums, {turns}, 0, -position);
        UNROLL for (int run = 0; run < gates.RUNS; run++) {
            float x[Gates<COLUMNS>::RUN];
            load_values(x, sums + gates.column(run));
            UNROLL for (int i = 0; i < gates.RUN; i++)
                x[i] = x[i] * inverse * (GATED ? sigmoid(gates.items[run][i]) : 1);
            out.store(row, HEADS * HEAD, head * HEAD + first_column + gates.column(run), x);
        }
    }
};
