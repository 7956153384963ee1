// Prompts: picks each row's experts, a warp to a row, and lists the pairs by expert. Their order within a list varies
// from run to run, and changes no result.
//
// As router.cuh.
#include "router.cuh"

struct Args {
    const float* logits;
    float* weights;
    int* counts; // zero at the start
    int* pairs;  // `rows` places for each expert
    int rows;
    Router router;
};

KERNEL(256, 1) prompt_route(const Args args) {
    const int row = blockIdx.x * 8 + warp_id();
    if (row >= args.rows) return;
    const Pick pick = args.router.pick(row, args.logits + row * stride_of(EXPERTS));
    if (lane_id() >= USED) return;
    const int pair = row * USED + lane_id();
    args.weights[pair] = pick.weight;
    args.pairs[pick.expert * args.rows + atomic_add(args.counts + pick.expert, 1)] = pair;
}
