// Pools the group that ends at a row into its cell, and saves the row in the ring. A block takes a row, and a thread a
// channel.
//
// As heads.cuh; HEAD; Encoding; POOL (positions in a group); OVERLAP; SCORED; VALUE_NORM; RING_ROWS; RING_STRIDE.
#include "heads.cuh"
#include "kv.cuh"

using Cell = Encoding<HEAD>;
using Cells = Pooled<POOL>;

constexpr int WIDE = HEAD * (1 + OVERLAP), REACH = POOL * (1 + OVERLAP), N = HEAD / 32;

struct Args {
    Rows rows;
    Pages pages;
    Preparation key;
    const float* inputs[2]; // values and scores
    const float* score_bias;
    const float* norm_weight;
    const float* norm_bias;
    u8* ring; // slot 0's
    u64 slot_bytes;
    float norm_eps;
    int first_row; // block b takes the row first_row + b · row_step
    int row_step;
    int pools;
    int saves;
};

KERNEL(HEAD, 1) pool(const Args args) {
    __shared__ float2 moments[REACH]; // the mean of a position's values, and the factor that normalises them
    __shared__ Packed<float, HEAD> pooled;
    release_next_kernel();
    const int row = args.first_row + blockIdx.x * args.row_step;
    const Segment segment = args.rows.segment_of(row);
    const int position = segment.position + row - segment.first_row;
    float* ring = reinterpret_cast<float*>(args.ring + segment.slot * args.slot_bytes);
    const auto in_ring = [&](int side, int at, int column) {
        return ring + at % RING_ROWS * RING_STRIDE + side * WIDE + column;
    };
    const auto input = [&](int side, int at, int column) {
        if (at < segment.position) return *in_ring(side, at, column);
        return args.inputs[side][u64(row + at - position) * WIDE + column];
    };
    await_earlier_kernels();

    UNROLL for (int i = 0; i < (1 + SCORED) * (1 + OVERLAP); i++) {
        const int side = i / (1 + OVERLAP), column = i % (1 + OVERLAP) * HEAD + threadIdx.x;
        if (args.saves) *in_ring(side, position, column) = input(side, position, column);
    }
    if (!args.pools || (position + 1) % POOL) return;

    const int start = position + 1 - POOL, first = most(position + 1 - REACH, 0);
    if (VALUE_NORM) {
        for (int at = first + warp_id(); at <= position; at += HEAD / 32) {
            float x[WIDE / 32], sum = 0;
            UNROLL for (int i = 0; i < WIDE / 32; i++)
                sum += x[i] = input(0, at, 32 * i + lane_id());
            const float mean = lanes_sum(sum) / WIDE;
            UNROLL for (int i = 0; i < WIDE / 32; i++)
                x[i] -= mean;
            const float factor = 1 / sqrtf(warp_squares(x) / WIDE + args.norm_eps);
            if (lane_id() == 0) moments[at - first] = {mean, factor};
        }
        __syncthreads();
    }

    // A run's loads are in flight together.
    constexpr int RUN = least(POOL, 16);
    float sum = 0, mass = 0, largest = -1e30f;
    NO_UNROLL for (int run = first; run <= position; run += RUN) {
        const int column = (OVERLAP && run >= start ? HEAD : 0) + threadIdx.x;
        float x[RUN], scores[RUN] = {}, top = largest;
        UNROLL for (int i = 0; i < RUN; i++) {
            x[i] = input(0, run + i, column);
            if (SCORED) scores[i] = input(1, run + i, column);
        }
        UNROLL for (int i = 0; i < RUN; i++) {
            if (SCORED) scores[i] += args.score_bias[(run % POOL + i) * WIDE + column];
            top = fmaxf(top, scores[i]);
        }
        const float fade = fast_exp2((largest - top) * LOG2_E);
        sum *= fade, mass *= fade, largest = top;
        UNROLL for (int i = 0; i < RUN; i++) {
            if (VALUE_NORM) {
                const float2 moment = moments[run + i - first];
                x[i] = fmaf((x[i] - moment.x) * moment.y, args.norm_weight[column], args.norm_bias[column]);
            }
            const float weight = fast_exp2((scores[i] - top) * LOG2_E);
            sum = fmaf(x[i], weight, sum), mass += weight;
        }
    }
    pooled.items[threadIdx.x] = sum / mass;
    __syncthreads();
    if (warp_id() > 0) return;

    float x[N];
    load_values(x, pooled.items + N * lane_id());
    args.key.apply(x, pooled.items, row, start);
    if (Cell::ROTATED) hadamard<32>(x);
    u8* head = args.pages.page(segment.slot, position / PAGE_CELLS) + args.pages.offsets[0];
    Cell::store(head, Cells::place(position / POOL), x, Cells::CELLS);
}
