// Adds the bias to a row's queries, keys and values, and turns the first two, and stores all as f16. A block takes a
// row, and a thread two neighbouring pairs at a time.
//
// As heads.cuh; HEADS.
#include "heads.cuh"

constexpr int THREADS = 256, HEAD = 2 * PAIRS;

struct Args {
    const float* qkv;
    f16* out;
    const float* bias; // may be null
    Turns turns;
};

KERNEL(THREADS, 1) attend_all_prepare(const Args args) {
    __shared__ float2 angles[PAIRS];
    if (threadIdx.x < PAIRS) angles[threadIdx.x] = args.turns.angle(threadIdx.x, blockIdx.x, 0);
    __syncthreads();
    const u64 row = u64(blockIdx.x) * 3 * HEADS * HEAD;
    for (int item = threadIdx.x; item < 3 * HEADS * PAIRS / 2; item += THREADS) {
        const int head = item / (PAIRS / 2), pair = 2 * (item % (PAIRS / 2)), at = head * HEAD + pair;
        float x[2][2], bias[2][2] = {};
        UNROLL for (int side = 0; side < 2; side++) {
            load_values(x[side], args.qkv + row + at + side * PAIRS);
            if (args.bias) load_values(bias[side], args.bias + at + side * PAIRS);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            const float2 angle = head < 2 * HEADS ? angles[pair + i] : float2{1, 0};
            const float a = x[0][i] + bias[0][i], b = x[1][i] + bias[1][i];
            x[0][i] = fmaf(a, angle.x, -b * angle.y);
            x[1][i] = fmaf(b, angle.x, a * angle.y);
        }
        UNROLL for (int side = 0; side < 2; side++)
            store_values(args.out + row + at + side * PAIRS, x[side]);
    }
}
