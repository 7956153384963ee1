// The shape of one attention operation.
//
// As heads.glsl; HEADS; KV_HEADS; GATED; HAS_VALUES (false if the keys serve as values); KeyEncoding and ValueEncoding;
// Storage (Pages or PageRing); ROTARY: the width of a rotary key that lies in the values' place, or 0.
#include "heads.glsl"
#include "kv.glsl"

// Query heads for each KV head. They and a segment's rows together are the "queries" of a KV head.
#define SHARING (HEADS / KV_HEADS)
#define Q_PITCH (HEAD * (1 + GATED)) // from one head to the next

// A rotary key is never quantized. A query's rotary part follows it.
#define RotaryEncoding (KeyEncoding == KV_F32 ? KV_F32 : KV_F16)
Cell rotary_cell(Address plane, int cell) {
    return Cell(item_at(plane, cell, ROTARY * (KeyEncoding == KV_F32 ? 4 : 2)), NULL);
}

#ifdef arg_pages_offsets
Address page_at(int slot, int index) {
#if Storage == Pages
    return TABLE_PAGE(arg_pages, slot, index);
#else
    return RING_PAGE(arg_pages, slot, index);
#endif
}
#endif
