// How each KV encoding is written and read (see `strata_ops::kv`), for heads of HEAD values. `cells` is how many a page
// has room for, which is fewer in a pooled cache.
#include "lanes.glsl"

#define PAGE_CELLS 64
#define KV_F32 0
#define KV_F16 1
#define KV_Q8_0 2
#define KV_INT8 3
#define KV_Q4_0 4

#define CELL_BYTES(encoding)                                                                                           \
    (encoding == KV_F32 ? 4 * HEAD : encoding == KV_F16 ? 2 * HEAD : encoding == KV_Q4_0 ? HEAD / 2 : HEAD)
#define SCALED_VALUES(encoding) (encoding == KV_INT8 ? 64 : 32)
#define SCALE_BYTES(encoding) (encoding <= KV_F16 ? 0 : 2 * HEAD / SCALED_VALUES(encoding))
#define IS_ROTATED(encoding) (encoding == KV_Q4_0)

// The two kinds of storage: a table with a row of pages for each slot, and the pages of a window, which go round.
#define Pages 0
#define PageRing 1
#define TABLE_PAGE(a, slot, index) u64(item_at(a##_table, (slot) * a##_per_slot + (index), 8))
#define RING_PAGE(a, slot, index) item_at(a##_start + (slot) * a##_slot_bytes, (index) % a##_count, a##_page_bytes)

// Where the cells lie of a cache that has one for each `size` positions.
#define POOLED_CELLS(size) CEIL_DIV(PAGE_CELLS, size)
#define POOLED_PAGE(size, cell) (((cell) * (size) + (size) - 1) / PAGE_CELLS)

// One head of one cell.
struct Cell {
    Address codes;
    Address scales;
};

// `heads` is where the cache's keys or values start in a page.
Cell cell_at(const int encoding, Address heads, int head, int cell, int cells) {
    const Address start =
        heads + uint(head * (CEIL_DIV(cells * (CELL_BYTES(encoding) + SCALE_BYTES(encoding)), 16) * 16));
    return Cell(start + uint(cell * CELL_BYTES(encoding)),
                start + uint(cells * CELL_BYTES(encoding) + cell * SCALE_BYTES(encoding)));
}

// ---- Writing. A thread has four values of a head, and the whole block encodes together.

struct Encoded {
    uvec4 words;
    float scale;
};

Encoded encode(const int encoding, vec4 x) {
    if (encoding == KV_F32) return Encoded(floatBitsToUint(x), 0);
    if (encoding == KV_F16) return Encoded(to_halves(x).xyxy, 0);
    if (encoding != KV_Q4_0) {
        const float largest = max(max(abs(x.x), abs(x.y)), max(abs(x.z), abs(x.w)));
        const float d = divide(lanes_max(largest, SCALED_VALUES(encoding) / 4), 127);
        const vec4 y = x * (d != 0 ? divide(1, d) : 0), whole = trunc(y);
        return Encoded(uvec4(pack_bytes(ivec4(whole) + ivec4(2 * (y - whole)))), d);
    }
    // The first of the largest values sets the scale.
    float extreme = x.x;
    UNROLL for (int i = 1; i < 4; i++)
        extreme = abs(x[i]) > abs(extreme) ? x[i] : extreme;
    UNROLL for (int mask = 1; mask < 8; mask *= 2) {
        const float other = subgroupShuffleXor(extreme, mask);
        if ((THREAD & mask) != 0 ? abs(other) >= abs(extreme) : abs(other) > abs(extreme)) extreme = other;
    }
    const float d = extreme * -0.125;
    const uint codes = pack_bytes(min(ivec4(x * (d != 0 ? divide(1, d) : 0) + 8.5), 15));
    return Encoded(uvec4(codes | subgroupShuffleXor(codes, 4) << 4), d);
}

void store_cell(const int encoding, Cell cell, int column, Encoded x) {
    if (encoding == KV_F32)
        u32x4(cell.codes + 4 * column) = x.words;
    else if (encoding == KV_F16)
        u32x2(cell.codes + 2 * column) = x.words.xy;
    else if (encoding != KV_Q4_0)
        u32(cell.codes + column) = x.words.x;
    else if (column % 32 < 16)
        u32(cell.codes + (column / 32 * 16 + column % 16)) = x.words.x;
    if (encoding > KV_F16 && column % SCALED_VALUES(encoding) == 0)
        u16(cell.scales + column / SCALED_VALUES(encoding) * 2) = uint16_t(to_halves(vec2(x.scale, 0)));
}

// ---- Reading, eight values at a time. They are loaded long before they are unpacked.

#define Fetched uvec4[2]
#define Eight vec4[2]

Fetched fetch_eight(const int encoding, Cell cell, uint column) {
    if (encoding == KV_F32) return Fetched(u32x4(cell.codes + 4 * column), u32x4(cell.codes + 4 * column + 16));
    if (encoding == KV_F16) return Fetched(u32x4(cell.codes + 2 * column), uvec4(0));
    const uvec2 codes = u32x2(cell.codes + (encoding == KV_Q4_0 ? column / 32 * 16 + column % 16 : column));
    return Fetched(uvec4(codes, uint(u16(cell.scales + column / SCALED_VALUES(encoding) * 2)), 0), uvec4(0));
}

Eight unpack_eight(const int encoding, Fetched x, uint column) {
    if (encoding == KV_F32) return Eight(uintBitsToFloat(x[0]), uintBitsToFloat(x[1]));
    if (encoding == KV_F16) return Eight(from_halves(x[0].xy), from_halves(x[0].zw));
    const float d = unpackHalf2x16(x[0].z).x;
    if (encoding != KV_Q4_0) return Eight(signed_bytes(x[0].x) * d, signed_bytes(x[0].y) * d);
    const uvec2 nibbles = x[0].xy >> column % 32 / 16 * 4 & 0x0f0f0f0fu;
    return Eight((signed_bytes(nibbles.x) - 8) * d, (signed_bytes(nibbles.y) - 8) * d);
}
