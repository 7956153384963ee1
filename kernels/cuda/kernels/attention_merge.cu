// Decode: adds up the pieces of one head of one row, in order, and finishes the result. A warp takes 64 columns of 32
// pieces at a time. The warps load their pieces at once, and then take turns at the sums.
//
// As flash.cuh.
#include "flash.cuh"

// Keys that serve as values are turned back, which takes a whole head.
constexpr int COLUMNS = HAS_VALUES ? 64 : HEAD, WARPS = 8, ACROSS = COLUMNS / 64, TURNS = WARPS / ACROSS;

struct Args {
    Rows rows;
    Partials partials;
    Results results;
};

KERNEL(32 * WARPS, 1) attention_merge(const Args args) {
    __shared__ Packed<float, COLUMNS> sums;
    __shared__ float2 totals[ACROSS][32]; // each thread's own largest score and mass
    release_next_kernel();
    const int row = blockIdx.y, head = blockIdx.x / (HEAD / COLUMNS), first_column = blockIdx.x % (HEAD / COLUMNS) * 64;
    const Segment segment = args.rows.segment_of(row);
    const int position = segment.position + row - segment.first_row;
    const int own = count_pieces(false, seen(false, position)), both = own + count_pieces(true, seen(true, position));
    const auto partial = [&](int piece) -> const Partial& {
        const bool pooled = POOL && piece >= own;
        return args.partials.at(row * HEADS + head, pooled, pooled ? piece - own : piece);
    };
    const int turn = warp_id() / ACROSS, column = warp_id() % ACROSS * 64 + 2 * lane_id();
    float2& total = totals[warp_id() % ACROSS][lane_id()];
    await_earlier_kernels();

    Gates<COLUMNS> gates;
    if (warp_id() == 0) gates = args.results.gates<COLUMNS>(row, head, first_column);
    NO_UNROLL for (int round = 0; round < both; round += 32 * TURNS) {
        const int first = round + 32 * turn;
        float x[32][2] = {}, largest = NO_SCORE, mass = 0;
        if (first + lane_id() < both)
            largest = partial(first + lane_id()).largest, mass = partial(first + lane_id()).mass;
        UNROLL for (int i = 0; i < 32; i++) {
            if (i % 8 == 0 && first + i >= both) break;
            if (first + i < both) load_values(x[i], partial(first + i).sums + first_column + column);
        }
        const float top = lanes_max(largest);
        NO_UNROLL for (int due = round; due < least(both, round + 32 * TURNS); due += 32) {
            if (due == first) {
                float sum[2] = {};
                float2 before = {NO_SCORE, 0};
                if (first > 0) load_values(sum, sums.items + column), before = total;
                const float now = fmaxf(before.x, top), fade = power_of_two(before.x - now);
                const float own_factor = power_of_two(largest - now);
                sum[0] *= fade, sum[1] *= fade, before.y *= fade;
                UNROLL for (int i = 0; i < 32; i++) {
                    if (i % 8 == 0 && first + i >= both) break;
                    const float factor = shuffle(own_factor, i);
                    sum[0] = fmaf(x[i][0], factor, sum[0]), sum[1] = fmaf(x[i][1], factor, sum[1]);
                    before.y = fmaf(shuffle(mass, i), factor, before.y);
                }
                store_values(sums.items + column, sum);
                total = {now, before.y};
            }
            __syncthreads();
        }
    }
    if (warp_id() == 0) args.results.finish(sums.items, total.x, total.y, gates, row, head, first_column, position);
}
