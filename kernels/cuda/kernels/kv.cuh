// How each KV encoding is written and read (see `strata_ops::kv`). Every attention kernel is generic over these.
//
// `store` takes a head from a warp, WIDTH / 32 consecutive values a lane. `load` takes eight consecutive values of a
// cell, and `unpack` turns them into f16 for the tensor cores: the values are the sum of PARTS such parts.
// `cells` is how many a page has room for, which is fewer in a pooled cache.
#pragma once
#include "common.cuh"

constexpr int PAGE_CELLS = 64;

// Where one cache's heads are, for every sequence.
struct Pages {
    u8* const* table; // a row of page addresses for each slot
    int per_slot;
    int offsets[2]; // of the keys and of the values in a page

    DEVICE u8* page(int slot, int index) const { return table[slot * per_slot + index]; }
};

// The pages of a window, which go round. They are in the sequence's state, or in a prompt's scratch.
struct PageRing {
    u8* start; // slot 0's
    u64 slot_bytes;
    int count;
    int page_bytes;
    int offsets[2];

    DEVICE u8* page(int slot, int index) const { return start + slot * slot_bytes + u64(index % count) * page_bytes; }
};

// Where the cells of a cache lie that has one for each N positions.
template <int N> struct Pooled {
    static constexpr int CELLS = ceil_div(PAGE_CELLS, N);

    static DEVICE int page(u32 cell) { return (cell * N + N - 1) / PAGE_CELLS; }
    static DEVICE int place(u32 cell) { return cell % CELLS; }
};

struct alignas(16) Eight {
    half2 pairs[4];

    DEVICE void store(u8* to) const { *reinterpret_cast<uint4*>(to) = {pairs[0], pairs[1], pairs[2], pairs[3]}; }
};

struct CodesAndScale {
    uint2 codes;
    u32 scale; // in a word of its own, since packing two would wait for their loads
};

template <int WIDTH, int BITS, int GROUP, class Loaded = CodesAndScale> struct Planes {
    using Fetched = Loaded;
    static constexpr int CELL_BYTES = WIDTH * BITS / 8, SCALES = GROUP ? WIDTH / most(GROUP, 1) : 0;
    static constexpr int HEAD_BYTES = PAGE_CELLS * (CELL_BYTES + 2 * SCALES), PER_LANE = WIDTH / 32;
    static constexpr int PARTS = BITS == 32 ? 2 : 1;
    static constexpr bool ROTATED = BITS == 4, IS_F16 = BITS == 16;

    static DEVICE int head_bytes(int cells) { return ceil_div(cells * (CELL_BYTES + 2 * SCALES), 16) * 16; }
    static DEVICE int scale_at(int cell, u32 column, int cells) {
        return cells * CELL_BYTES + 2 * (cell * SCALES + column / most(GROUP, 1));
    }
    // Four bits share a byte with those that lie 16 columns further on.
    static DEVICE u32 codes_at(int cell, u32 column) {
        return cell * CELL_BYTES + (BITS == 4 ? column / 32 * 16 + column % 16 : column * (BITS / 8));
    }

    struct Place {
        const u8* codes;
        const u8* scale;

        // So many cells, and slices of 32 columns, further on. Loads that differ by a constant then share the registers
        // with their address.
        DEVICE Place after(int cells, int slices = 0) const {
            return {opaque(codes) + codes_at(cells, 32 * slices), opaque(scale) + scale_at(cells, 32 * slices, 0)};
        }
    };

    static DEVICE Place place(const u8* head, int cell, u32 column, int cells = PAGE_CELLS) {
        return {head + codes_at(cell, column), head + scale_at(cell, column, cells)};
    }
    static DEVICE Fetched load(Place at) {
        if constexpr (GROUP)
            return {load_global<uint2>(at.codes), load_global<u16>(at.scale)};
        else
            return load_global<Fetched>(at.codes);
    }
    static DEVICE Fetched fetch(const u8* head, int cell, u32 column, int cells = PAGE_CELLS) {
        return load(place(head, cell, column, cells));
    }
};

template <int WIDTH> struct KvF32 : Planes<WIDTH, 32, 0, Packed<float, 8>> {
    static DEVICE void store(u8* head, int cell, const float (&x)[WIDTH / 32], int = 0) {
        store_values(reinterpret_cast<float*>(head) + cell * WIDTH + lane_id() * (WIDTH / 32), x);
    }
    // The second part is what rounding took from the first.
    static DEVICE Eight unpack(const Packed<float, 8>& x, u32, int part) {
        Eight y;
        UNROLL for (int i = 0; i < 4; i++) {
            const float a = x.items[2 * i], b = x.items[2 * i + 1];
            const half2 rounded = make_half2(a, b);
            y.pairs[i] = part ? make_half2(a - first_of(rounded), b - second_of(rounded)) : rounded;
        }
        return y;
    }
};

template <int WIDTH> struct KvF16 : Planes<WIDTH, 16, 0, uint4> {
    static DEVICE void store(u8* head, int cell, const float (&x)[WIDTH / 32], int = 0) {
        store_values(reinterpret_cast<f16*>(head) + cell * WIDTH + lane_id() * (WIDTH / 32), x);
    }
    static DEVICE Eight unpack(const uint4& x, u32, int) { return {{x.x, x.y, x.z, x.w}}; }
};

template <int ZERO> DEVICE Eight scaled_bytes(u32 low, u32 high, u32 scale) {
    Eight x;
    UNROLL for (int i = 0; i < 4; i++)
        x.pairs[i] = half2_mul(bytes_to_half2<ZERO>(i < 2 ? low : high, i % 2), scale * 0x10001u);
    return x;
}

template <int WIDTH, int GROUP> struct KvBytes : Planes<WIDTH, 8, GROUP> {
    using Base = Planes<WIDTH, 8, GROUP>;

    static DEVICE void store(u8* head, int cell, const float (&x)[WIDTH / 32], int cells = PAGE_CELLS) {
        constexpr int N = Base::PER_LANE;
        float largest = 0;
        UNROLL for (int i = 0; i < N; i++)
            largest = fmaxf(largest, fabsf(x[i]));
        const float d = lanes_max<GROUP / N>(largest) / 127, inverse = d ? 1 / d : 0;
        Packed<signed char, N> codes;
        UNROLL for (int i = 0; i < N; i++)
            codes.items[i] = int(roundf(x[i] * inverse));
        const int column = N * lane_id();
        *reinterpret_cast<Packed<signed char, N>*>(head + cell * WIDTH + column) = codes;
        if (column % GROUP == 0) store_value(reinterpret_cast<f16*>(head + Base::scale_at(cell, column, cells)), d);
    }
    static DEVICE Eight unpack(const CodesAndScale& x, u32, int) {
        return scaled_bytes<128>(x.codes.x ^ 0x80808080, x.codes.y ^ 0x80808080, x.scale);
    }
};

template <int WIDTH> using KvQ8_0 = KvBytes<WIDTH, 32>;
template <int WIDTH> using KvInt8 = KvBytes<WIDTH, 64>;

template <int WIDTH> struct KvQ4_0 : Planes<WIDTH, 4, 32> {
    using Base = Planes<WIDTH, 4, 32>;

    static DEVICE void store(u8* head, int cell, const float (&x)[WIDTH / 32], int cells = PAGE_CELLS) {
        constexpr int N = Base::PER_LANE;
        float extreme = x[0];
        UNROLL for (int i = 1; i < N; i++)
            extreme = fabsf(x[i]) > fabsf(extreme) ? x[i] : extreme;
        UNROLL for (int mask = 1; mask < 32 / N; mask *= 2) {
            const float other = shuffle_xor(extreme, mask);
            if (lane_id() & mask ? fabsf(other) >= fabsf(extreme) : fabsf(other) > fabsf(extreme)) extreme = other;
        }
        const float d = extreme / -8, inverse = d ? 1 / d : 0;
        Packed<u8, N> bytes;
        UNROLL for (int i = 0; i < N; i++) {
            const int code = least(int(x[i] * inverse + 8.5f), 15);
            bytes.items[i] = code | shuffle_xor(code, 16 / N) << 4;
        }
        const int column = N * lane_id();
        if (column % 32 < 16) *reinterpret_cast<Packed<u8, N>*>(head + Base::codes_at(cell, column)) = bytes;
        if (column % 32 == 0) store_value(reinterpret_cast<f16*>(head + Base::scale_at(cell, column, cells)), d);
    }
    static DEVICE Eight unpack(const CodesAndScale& x, u32 column, int) {
        const int shift = column % 32 / 16 * 4;
        return scaled_bytes<8>(x.codes.x >> shift & 0x0f0f0f0f, x.codes.y >> shift & 0x0f0f0f0f, x.scale);
    }
};
