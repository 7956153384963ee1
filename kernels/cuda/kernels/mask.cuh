// Which cells a row sees (see `strata_ops::AttentionMask`), and how its sums become its result.
//
// A row sees a range of "entries" in each of two lists: that of its own cache, and that of a pooled one. An entry is
// the number of a cell, unless a selection stands between.
//
// As attention.cuh and heads.cuh. Each of these is 0 if there is none: WINDOW; BLOCK (positions in a selected block);
// POOL (positions in a cell of the pooled cache); SELECTED (the width of the selection).
#pragma once
#include "attention.cuh"
#include "heads.cuh"
#include "quantized.cuh"

// Fewer pieces than in dense attention: with so many heads, a piece's sums are larger than its cells.
constexpr int PIECE_BITS = 4;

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

// Decode cuts each list into pieces at fixed entries. Those of a window are its pages.
DEVICE int piece_of(bool pooled, int entry) {
    return WINDOW && !pooled ? entry / PAGE_CELLS : piece_of_page<PIECE_BITS>(entry / PAGE_CELLS);
}

DEVICE int first_entry_of(bool pooled, int piece) {
    return PAGE_CELLS * (WINDOW && !pooled ? piece : first_page_of<PIECE_BITS>(piece));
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

struct Results {
    const Local* q;
    Output<Local> out;
    const float* sinks; // may be null
    const u64* turns;

    // A warp counts in the sink, undoes the rotation and the turn, and applies the gate. `whole` is in shared memory.
    DEVICE void finish(Partial& whole, int row, int head, int position) const {
        constexpr int N = HEAD / 32, RUN = least(N, 4);
        const float sink = sinks ? fast_exp2(fmaf(sinks[head], LOG2_E, -whole.largest)) : 0;
        const float inverse = 1 / (whole.mass + sink);
        if (Values::ROTATED) {
            float x[N];
            load_values(x, whole.sums + N * lane_id());
            hadamard<HAS_VALUES ? 64 / N : 32>(x);
            store_values(whole.sums + N * lane_id(), x);
            sync_warp();
        }
        if (!HAS_VALUES) turn_head(whole.sums, {turns}, 0, -position);
        UNROLL for (int first = 0; first < HEAD; first += 32 * RUN) {
            const int column = first + RUN * lane_id();
            float x[RUN], gate[RUN];
            load_values(x, whole.sums + column);
            if (GATED) load_values(gate, q + u64(row) * Q_STRIDE + (2 * head + 1) * HEAD + column);
            UNROLL for (int i = 0; i < RUN; i++)
                x[i] = x[i] * inverse * (GATED ? sigmoid(gate[i]) : 1);
            out.store(row, HEADS * HEAD, head * HEAD + column, x);
        }
    }
};
