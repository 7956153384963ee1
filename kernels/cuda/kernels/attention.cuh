// The shape of one attention operation.
//
// HEADS; KV_HEADS; HEAD (its width); GATED; HAS_VALUES (false if the keys serve as values); KeyEncoding and
// ValueEncoding; Storage (Pages or PageRing); Local (a type).
#pragma once
#include "kv.cuh"

using Keys = KeyEncoding<HEAD>;
using Values = ValueEncoding<HEAD>;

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

// Decode splits the keys into pieces at fixed positions, so that a row's result does not depend on the batch. The first
// 2 · 2^BITS pieces are a page each; after that, each doubling of the context adds 2^BITS.
template <int BITS = 6> DEVICE int piece_of_page(int page) {
    const int shift = floor_log2(most(page, 1 << BITS)) - BITS;
    return (1 << BITS) * shift + (page >> shift);
}

template <int BITS = 6> DEVICE int first_page_of(int piece) {
    const int shift = most(piece / (1 << BITS) - 1, 0);
    return (piece - (1 << BITS) * shift) << shift;
}

// One head's attention over one piece.
struct alignas(16) Partial {
    float sums[HEAD];
    float largest; // score, in powers of two
    float mass;
};
