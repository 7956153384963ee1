// What happens to a row between two sublayers, a block to a row. A thread keeps its values in registers, through each
// of these steps whose macro is defined:
//
// USED: the experts' results are added to the input, which with OVERWRITE counts as zeros. As expert_sum.cuh.
// ADDED_WEIGHT (whether there is one): the row is normalised and added to a stream, which becomes the row.
// WEIGHTS (0 none, 1 one, or PARTS): the row is normalised into another buffer.
//
// WIDTH; THREADS. Blocks along y take one of PARTS parts each, of an input that has 1 or PARTS: INPUTS.
#include "quantized.cuh"
#ifdef USED
#include "expert_sum.cuh"
#else
constexpr bool OVERWRITE = false;
#endif

constexpr int ROUNDS = ceil_div(WIDTH, 4 * THREADS);

struct Args {
    float* input;
#ifdef USED
    ExpertSum sum;
#endif
#ifdef ADDED_WEIGHT
    struct {
        const float* norm;
        float* stream;
        float eps;
        float scale;
    } added;
#endif
#ifdef WEIGHTS
    struct {
        const float* norm;
        Activations out;
        int width;
        int column;
        float eps;
    } normed;
#endif
};

using Row = float[ROUNDS][4];

DEVICE int column_of(int round) { return 4 * (round * THREADS + threadIdx.x); }

DEVICE void load_row(Row& x, const float* from) {
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        if (column_of(i) < WIDTH) load_values(x[i], from + column_of(i));
    }
}

using Squares = float[ROUNDS * THREADS / 32];

DEVICE float norm_factor(const Row& x, float eps, Squares& squares) {
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        const float sum = warp_squares(x[i]);
        if (lane_id() == 0) squares[i * THREADS / 32 + warp_id()] = sum;
    }
    __syncthreads();
    return rms_factor<WIDTH>(squares, eps);
}

template <bool WEIGHED> DEVICE void normalize(float (&x)[4], float factor, const float (&weight)[4]) {
    UNROLL for (int k = 0; k < 4; k++)
        x[k] = WEIGHED ? x[k] * factor * weight[k] : x[k] * factor;
}

KERNEL(THREADS, 1) rms_norm(const Args args) {
    release_next_kernel();
    const int row = blockIdx.x, part = PARTS > 1 ? blockIdx.y : 0;
    float* input = args.input + (u64(row) * INPUTS + (INPUTS > 1 ? part : 0)) * WIDTH;
#ifdef ADDED_WEIGHT
    Row added_weight = {}, before = {};
    if (ADDED_WEIGHT) load_row(added_weight, args.added.norm);
#endif
#ifdef WEIGHTS
    Row weight = {};
    if (WEIGHTS > 0) load_row(weight, args.normed.norm + (WEIGHTS > 1 ? part : 0) * WIDTH);
#endif
    await_earlier_kernels();
    Row x = {};
    if (!OVERWRITE) load_row(x, input);
#ifdef ADDED_WEIGHT
    float* stream = args.added.stream + (u64(row) * PARTS + part) * WIDTH;
    load_row(before, stream);
#endif
#ifdef USED
    const bool on_cpu = args.sum.await_cpu();
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        if (column_of(i) >= WIDTH) break;
        args.sum.add(row, column_of(i), on_cpu, x[i]);
        store_values(input + column_of(i), x[i]);
    }
#endif
#ifdef ADDED_WEIGHT
    __shared__ Squares added_squares;
    const float added_factor = norm_factor(x, args.added.eps, added_squares);
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        if (column_of(i) >= WIDTH) break;
        normalize<ADDED_WEIGHT>(x[i], added_factor, added_weight[i]);
        UNROLL for (int k = 0; k < 4; k++)
            x[i][k] = args.added.scale * (before[i][k] + x[i][k]);
        store_values(stream + column_of(i), x[i]);
    }
#endif
#ifdef WEIGHTS
    __shared__ Squares squares;
    const float factor = norm_factor(x, args.normed.eps, squares);
    const int first = args.normed.column + part * (args.normed.width / PARTS);
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        normalize<(WEIGHTS > 0)>(x[i], factor, weight[i]);
        args.normed.out.store(row, args.normed.width, first + column_of(i), x[i], column_of(i) < WIDTH);
    }
#endif
}
