// Normalises and turns the queries of a selection. A block takes a tile of one row's heads, and a warp a head.
//
// As select.cuh and heads.cuh.
#include "heads.cuh"
#include "select.cuh"

constexpr int N = HEAD / 32;

struct Args {
    Rows rows;
    Preparation query;
    const float* q;
    const float* weights; // may be null
    Queries* queries;
};

KERNEL(256, 1) select_queries(const Args args) {
    __shared__ Packed<float, HEAD> room[8];
    release_next_kernel();
    const int row = blockIdx.x, head = 8 * blockIdx.y + warp_id(), column = N * lane_id();
    const Segment segment = args.rows.segment_of(row);
    await_earlier_kernels();

    float x[N] = {}, weight = 0;
    if (head < HEADS) {
        load_values(x, args.q + (u64(row) * HEADS + head) * HEAD + column);
        weight = args.weights ? args.weights[u64(row) * stride_of(HEADS) + head] : 1;
        args.query.apply(x, room[warp_id()].items, row, segment.position + row - segment.first_row);
    }
    Queries& queries = args.queries[row];
    store_values(queries.fragments[blockIdx.y][column / 32][4 * warp_id() + column % 32 / 8].items + column % 8, x);
    if (lane_id() == 0) queries.weights[head] = weight;
}
