// Decode: merges a head's pieces, undoes the values' rotation and applies the gate. A block takes 64 columns of one
// head of one row. Each run of 16 threads takes every 16th piece, and the runs are then merged in order.
//
// As attention.cuh.
#include "attention.cuh"
#include "quantized.cuh"

constexpr int RUNS = 16;

struct Args {
    Rows rows;
    const Partial* partials;
    const float* q;
    Activations out;
    int pieces;
};

KERNEL(16 * RUNS, 1) attention_merge(const Args args) {
    __shared__ Packed<float, 64> run_sums[RUNS];
    __shared__ float run_largest[RUNS], run_mass[RUNS];
    release_next_kernel();
    const int row = blockIdx.y, head = blockIdx.x / (HEAD / 64), first_column = blockIdx.x % (HEAD / 64) * 64;
    const Segment segment = args.rows.segment_of(row);
    const int count = piece_of_page((segment.position + row - segment.first_row) / PAGE_CELLS) + 1;
    const Partial* partials = args.partials + u64(row * HEADS + head) * args.pieces;
    const int run = threadIdx.x / 16, column = threadIdx.x % 16 * 4;
    await_earlier_kernels();

    float gate[2], sums[4] = {}, largest = NO_SCORE, mass = 0;
    if (GATED) load_values(gate, args.q + row * Q_STRIDE + (2 * head + 1) * HEAD + first_column + 2 * lane_id());
    _Pragma("unroll 4") for (int piece = run; piece < count; piece += RUNS) {
        const Partial& partial = partials[piece];
        float x[4];
        load_values(x, partial.sums + first_column + column);
        const float top = fmaxf(largest, partial.largest);
        const float fade = fast_exp2(largest - top), weight = fast_exp2(partial.largest - top);
        UNROLL for (int i = 0; i < 4; i++)
            sums[i] = fmaf(x[i], weight, sums[i] * fade);
        mass = fmaf(partial.mass, weight, mass * fade);
        largest = top;
    }
    store_values(run_sums[run].items + column, sums);
    if (column == 0) run_largest[run] = largest, run_mass[run] = mass;
    __syncthreads();
    if (warp_id() > 0) return;

    const float top = lanes_max<RUNS>(run_largest[lane_id() % RUNS]);
    float x[2] = {}, total = 0;
    UNROLL for (int i = 0; i < RUNS; i++) {
        const float weight = fast_exp2(run_largest[i] - top);
        total = fmaf(run_mass[i], weight, total);
        UNROLL for (int k = 0; k < 2; k++)
            x[k] = fmaf(run_sums[i].items[2 * lane_id() + k], weight, x[k]);
    }
    if (Values::ROTATED) hadamard<32>(x);
    UNROLL for (int k = 0; k < 2; k++)
        x[k] = x[k] / total * (GATED ? sigmoid(gate[k]) : 1);
    args.out.store(row, HEADS * HEAD, head * HEAD + first_column + 2 * lane_id(), x);
}
