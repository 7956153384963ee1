// Reads a tile of 16 weight rows (see `strata_ops::tile`) as a tensor-core operand: quad g of a warp has rows 2g and
// 2g + 1, which stand for the operand's rows g and g + 8.
#pragma once
#include "weight_types.cuh"

constexpr int TILE_ROWS = 16;

template <class W> __host__ __device__ constexpr int tile_bytes(int columns) {
    return (W::FLOAT ? columns * (W::BYTES / W::BLOCK) : columns / W::BLOCK * W::BYTES) * TILE_ROWS;
}

// A type whose matrices have an affine map after their tiles.
template <class W> struct Affine : W {};
template <class W> constexpr bool IS_AFFINE = false;
template <class W> constexpr bool IS_AFFINE<Affine<W>> = true;

template <class W> struct AffineMap {
    const float* values; // the scale four times, and then the biases

    DEVICE AffineMap(const u8* matrix, int outputs, int columns)
        : values(reinterpret_cast<const float*>(matrix + u64(ceil_div(outputs, TILE_ROWS)) * tile_bytes<W>(columns))) {}

    DEVICE void prefetch(int output) const {
        if (IS_AFFINE<W>) prefetch_l2(values), prefetch_l2(values + 4 + output);
    }
    DEVICE float operator()(float sum, int output) const {
        return IS_AFFINE<W> ? fmaf(sum, values[0], values[4 + output]) : sum;
    }
};

// A thread's pair of rows, and its share of their columns. With float weights, which no tensor core takes, neighbours
// share their columns, and so their loads of the input.
template <class W> DEVICE int pair_id() { return W::FLOAT ? lane_id() % 8 : quad_id(); }
template <class W> DEVICE int share_id() { return W::FLOAT ? lane_id() / 8 : in_quad(); }

// One group of two rows, loaded but not yet unpacked, so that a kernel can start its loads long before it needs them.
//
// A type's one definition serves both halves of that. `fetch` runs it over a reader that loads and records each
// element, and drops the result; `unpack` runs it over a reader that plays the record back. After inlining the record
// is a few registers, and loads that neighbouring groups share are made once. With ONCE no other block reads the tile.
template <class W, bool ONCE> struct Fetched {
    uint2 record[10];

    // Lists what the first thread of a quad reads.
    struct Lister {
        int* next;

        DEVICE u32 word(int offset) { return *next++ = offset, 0; }
        DEVICE u32 short_word(int offset) { return word(offset); }
        DEVICE u32 byte(int offset) { return word(offset); }
        DEVICE float half(int offset) { return word(offset); }
    };

    struct Recorder {
        const u8* tile;
        const int* listed;
        u32 block;
        uint2* next;

        // Loads that differ by a constant then share the register with their address.
        template <class Pair> DEVICE Pair load(int offset) {
            const int first = *listed++;
            const u8* address = opaque(tile + (TILE_ROWS * (offset - first) + sizeof(Pair) * pair_id<W>())) +
                                TILE_ROWS * (block + first);
            return ONCE ? load_once<Pair>(address) : load_constant<Pair>(address);
        }
        DEVICE u32 word(int offset) { return *next++ = load<uint2>(offset), 0; }
        DEVICE u32 short_word(int offset) { return next++->x = load<u32>(offset), 0; }
        DEVICE u32 byte(int offset) { return next++->x = load<u16>(offset), 0; }
        DEVICE float half(int offset) { return short_word(offset); }
    };

    struct Player {
        const uint2* next;
        int row;

        DEVICE u32 word(int) { return row ? next++->y : next++->x; }
        DEVICE u32 short_word(int) { return next++->x >> 16 * row & 0xffff; }
        DEVICE u32 byte(int) { return byte_of(next++->x, row); }
        DEVICE float half(int offset) { return half_to_float(u16(short_word(offset))); }
    };

    DEVICE void fetch(const u8* tile, u32 group) {
        int offsets[10];
        Lister lister = {offsets};
        W::unpack(lister, group % (W::BLOCK / 32), 0);
        Recorder recorder = {tile, offsets, group / (W::BLOCK / 32) * W::BYTES, record};
        W::unpack(recorder, group % (W::BLOCK / 32), share_id<W>());
    }

    DEVICE auto unpack(u32 group, int row) const {
        Player player = {record, row};
        return W::unpack(player, group % (W::BLOCK / 32), share_id<W>());
    }
};
