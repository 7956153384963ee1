// The shape of one attention operation.
//
// HEADS; KV_HEADS; HEAD (its width); GATED; HAS_VALUES (false if the keys serve as values); KeyEncoding and
// ValueEncoding; Storage (Pages or PageRing); ROTARY: the width of a rotary key that lies in the values' place, or 0.
#pragma once
#include "kv.cuh"

using Keys = KeyEncoding<HEAD>;
using Values = ValueEncoding<HEAD>;

template <int PARTS> struct Unquantized : KvF16<64> {};
template <> struct Unquantized<2> : KvF32<64> {};
using RotaryKeys = Unquantized<Keys::PARTS>;

// A query's rotary part follows it.
constexpr int QUERY_WIDTH = HEAD + ROTARY;

// Query heads for each KV head. They and a segment's rows together are the rows of a tensor-core product: "queries".
constexpr int SHARING = HEADS / KV_HEADS;
constexpr int Q_STRIDE = HEADS * HEAD * (GATED ? 2 : 1);

// The largest score before any key is seen. It is finite, so that a run of masked keys changes nothing.
constexpr float NO_SCORE = -1e30f;

DEVICE u8* key_head(const Storage& pages, u8* page, int head) {
    return page + pages.offsets[0] + head * Keys::HEAD_BYTES;
}
DEVICE u8* value_head(const Storage& pages, u8* page, int head) {
    return page + pages.offsets[1] + head * Values::HEAD_BYTES;
}

// Where a query lies among all heads of all rows.
DEVICE int query_index(const Segment& segment, int kv_head, int query) {
    return (segment.first_row + query / SHARING) * HEADS + kv_head * SHARING + query % SHARING;
}

// Two fragments of a warp's 16 queries, for a slice of 32 columns. Thread t of a quad holds columns 8t to 8t + 7 of
// each slice, in queries and keys alike.
DEVICE void load_query_slice(half2 (&low)[4], half2 (&high)[4], const f16* first, const f16* second, int column) {
    const uint4 a = *reinterpret_cast<const uint4*>(first + column + 8 * in_quad());
    const uint4 b = *reinterpret_cast<const uint4*>(second + column + 8 * in_quad());
    low[0] = a.x, low[1] = b.x, low[2] = a.y, low[3] = b.y;
    high[0] = a.z, high[1] = b.z, high[2] = a.w, high[3] = b.w;
}

// One head's attention over one piece.
struct alignas(16) Partial {
    float sums[HEAD];
    float largest; // score, as a whole power of two
    float mass;
};
