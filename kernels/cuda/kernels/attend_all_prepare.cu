// Normalises a row's queries, keys and values, and turns the first two, and stores all as f16. A block takes a row, and
// a thread two neighbouring pairs at a time.
//
// As heads.cuh; HEADS; SECTIONS; NORMED.
#include "heads.cuh"

constexpr int THREADS = 256, HEAD = 2 * PAIRS, APART = PAIRS / SECTIONS;

struct Args {
    const float* q;
    const float* k;
    const float* v;
    const float* q_norm; // each may be null
    const float* k_norm;
    const float* v_norm;
    f16* out;
    Turns turns;
    float eps;
};

KERNEL(THREADS, 1) attend_all_prepare(const Args args) {
    __shared__ float2 angles[PAIRS];
    __shared__ float factors[3 * HEADS];
    const auto head_at = [&](int head) {
        const float* part = head < HEADS ? args.q : head < 2 * HEADS ? args.k : args.v;
        return part + (u64(blockIdx.x) * HEADS + head % HEADS) * HEAD;
    };
    if (threadIdx.x < PAIRS) angles[threadIdx.x] = args.turns.angle(threadIdx.x, blockIdx.x, 0);
    for (int head = threadIdx.x; head < 3 * HEADS; head += THREADS) {
        float squares = 0;
        for (int at = 0; NORMED && at < HEAD; at++) squares = fmaf(head_at(head)[at], head_at(head)[at], squares);
        factors[head] = NORMED ? 1 / sqrtf(squares / HEAD + args.eps) : 1;
    }
    __syncthreads();
    for (int item = threadIdx.x; item < 3 * HEADS * PAIRS / 2; item += THREADS) {
        const int head = item / (PAIRS / 2), pair = 2 * (item % (PAIRS / 2)), at = pair + pair / APART * APART;
        const float* norm = head < HEADS ? args.q_norm : head < 2 * HEADS ? args.k_norm : args.v_norm;
        float x[2][2], weights[2][2] = {{1, 1}, {1, 1}};
        UNROLL for (int side = 0; side < 2; side++) {
            load_values(x[side], head_at(head) + at + side * APART);
            if (norm) load_values(weights[side], norm + at + side * APART);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            const float2 angle = head < 2 * HEADS ? angles[pair + i] : float2{1, 0};
            const float a = x[0][i] * factors[head] * weights[0][i], b = x[1][i] * factors[head] * weights[1][i];
            x[0][i] = fmaf(a, angle.x, -b * angle.y);
            x[1][i] = fmaf(b, angle.x, a * angle.y);
        }
        UNROLL for (int side = 0; side < 2; side++)
            store_values(args.out + (u64(blockIdx.x) * 3 * HEADS + head) * HEAD + at + side * APART, x[side]);
    }
}
