// The work of a block of attention_prompt.cu: 128 queries of one KV head, 16 to a warp.
//
// As flash.cuh.
#pragma once
#include "flash.cuh"

constexpr int QUERIES = 128;

struct Block {
    const Segment& segment;
    const Pages& pages;
    const f16* queries;
    // The blocks with the most keys start first.
    int kv_head = blockIdx.x, first_query = (gridDim.y - 1 - blockIdx.y) * QUERIES;
    int last_query = least(first_query + QUERIES, (segment.rows * SHARING)) - 1;
    int last = position_of(last_query);

    DEVICE int position_of(int query) const { return segment.position + least(query, last_query) / SHARING; }
    DEVICE int index_of(int query) const { return query_index(segment, kv_head, least(query, last_query)); }
    DEVICE int warp_query() const { return first_query + 16 * warp_id(); }
    DEVICE const f16* own_query(int i) const { return queries + u64(index_of(warp_query() + i)) * HEAD; }

    // That of a cell. After the last comes the last again.
    DEVICE u8* page(int cell) const { return pages.page(segment.slot, least(cell, last) / KEYS); }
};
