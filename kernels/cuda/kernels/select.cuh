// The shape of one selection.
//
// HEADS; HEAD (its width); POOL (positions in a cell); SELECTED (the most cells that are kept).
#pragma once
#include "kv.cuh"

// Heads are the columns of a tensor-core product, eight to a tile. Those that fill up the last are zero.
constexpr int TILES = ceil_div(HEADS, 8), SLICES = HEAD / 32;

// One row's. Thread t of quad h holds columns 8t to 8t + 7 of each slice of 32, for head h of each tile.
struct Queries {
    Packed<f16, 8> fragments[TILES][SLICES][32];
    float weights[8 * TILES];
};

DEVICE int cells_at(int position) { return u32(position + 1) / POOL; }

// The scores of some rows, as "ranks": unsigned numbers that fall as the scores rise.
struct Ranks {
    u32* all;
    int stride; // a multiple of 32
    int first_row;

    DEVICE u32* of(int row) const { return all + u64(row - first_row) * stride; }
};

DEVICE u32 rank_of(float score) {
    const u32 bits = bits_of(score + 0.f); // −0 becomes 0
    return bits >> 31 ? bits : bits ^ 0x7fffffff;
}
