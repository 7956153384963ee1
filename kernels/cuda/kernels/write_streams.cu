// Adds a sublayer's result to the parallel residual streams. Blocks along x take a row each, and a thread four values
// of every stream.
//
// WIDTH (of one stream); THREADS; MIXES (their width); BIASED; SINKHORN.
// If USED is defined, the experts' results are first added to the result, as in rms_norm.cu.
#include "common.cuh"
#ifdef USED
#include "expert_sum.cuh"
#else
constexpr bool OVERWRITE = false;
#endif

struct Args {
    float* result;
#ifdef USED
    ExpertSum sum;
#endif
    float* streams;
    const float* mixes; // from the operation's column on
    const float* bias;  // likewise
    float scale;
    float matrix_scale;
    int rounds;
    float eps;

    DEVICE float mix(int row, int index, float times) const {
        return fmaf(times, mixes[row * stride_of(MIXES) + index], BIASED ? bias[index] : 0);
    }
};

using Square = float[STREAMS][STREAMS];

// Divides each row, or each column, by its sum + eps.
template <bool COLUMNS> DEVICE void balance(Square& m, float eps) {
    UNROLL for (int i = 0; i < STREAMS; i++) {
        const auto at = [&](int j) -> float& { return COLUMNS ? m[j][i] : m[i][j]; };
        const float factor = fast_divide(1, (at(0) + at(1)) + (at(2) + at(3)) + eps);
        UNROLL for (int j = 0; j < STREAMS; j++)
            at(j) *= factor;
    }
}

// One thread does it all: its rounds follow one another, and a shuffle would take longer than a round's arithmetic.
DEVICE void sinkhorn(const Args& args, int row, Square& out) {
    Square m;
    UNROLL for (int s = 0; s < STREAMS; s++) {
        UNROLL for (int d = 0; d < STREAMS; d++)
            m[s][d] = args.mix(row, STREAMS * (s + 1) + d, args.matrix_scale);
        const float top = fmaxf(fmaxf(m[s][0], m[s][1]), fmaxf(m[s][2], m[s][3]));
        UNROLL for (int d = 0; d < STREAMS; d++)
            m[s][d] = fast_exp2(LOG2_E * (m[s][d] - top));
    }
    balance<false>(m, 0);
    UNROLL for (int i = 0; i < STREAMS * STREAMS; i++)
        m[i / STREAMS][i % STREAMS] += args.eps;
    balance<true>(m, args.eps);
    NO_UNROLL for (int round = 1; round < args.rounds; round++)
        balance<false>(m, args.eps), balance<true>(m, args.eps);
    UNROLL for (int i = 0; i < STREAMS * STREAMS; i++)
        out[i / STREAMS][i % STREAMS] = m[i / STREAMS][i % STREAMS];
}

KERNEL(THREADS, 1) write_streams(const Args args) {
    __shared__ Square matrix;
    release_next_kernel();
    const int row = blockIdx.x, column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    float *result = args.result + u64(row) * WIDTH + column,
          *streams = args.streams + u64(row) * STREAMS * WIDTH + column;
    if (BIASED && threadIdx.x == 0) prefetch_l2(args.bias);
    await_earlier_kernels();

    float x[STREAMS][4] = {}, y[4] = {}, mixes[STREAMS];
    UNROLL for (int s = 0; s < STREAMS; s++) {
        if (column < WIDTH) load_values(x[s], streams + s * WIDTH);
        mixes[s] = args.mix(row, s, args.scale);
    }
    if (column < WIDTH && !OVERWRITE) load_values(y, result);
    if (SINKHORN && threadIdx.x == 0) sinkhorn(args, row, matrix);
#ifdef USED
    const bool on_cpu = args.sum.await_cpu();
    if (column < WIDTH) {
        args.sum.add(row, column, on_cpu, y);
        store_values(result, y);
    }
#endif
    if (SINKHORN) __syncthreads();
    if (column >= WIDTH) return;
    UNROLL for (int d = 0; d < STREAMS; d++) {
        const float weight = 2 * sigmoid(mixes[d]);
        float out[4];
        UNROLL for (int k = 0; k < 4; k++) {
            float kept = SINKHORN ? 0 : x[d][k];
            UNROLL for (int s = 0; SINKHORN && s < STREAMS; s++)
                kept = fmaf(matrix[s][d], x[s][k], kept);
            out[k] = fmaf(weight, y[k], kept);
        }
        store_values(streams + d * WIDTH, out);
    }
}
