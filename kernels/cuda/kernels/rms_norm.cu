// What happens to a stream between two sublayers, a block to a row: the experts' results are added (if USED is
// defined), and the row is normalised into another buffer (if Out is defined). A thread keeps its values in registers.
//
// WIDTH; THREADS; Out (a type); USED, with Result (a type), SHARED (0 none, 1 plain, 2 weighed) and TIERED.
#include "mailbox.cuh"
#include "quantized.cuh"

constexpr int ROUNDS = ceil_div(WIDTH, 4 * THREADS);

struct Args {
    float* stream;
#ifdef USED
    const float* weights;
    const Result* routed;
    const Result* shared;
    const float* shared_logits;
    float scale;
    u32 ticket;
    Answer* answer;
    Settled* settled;
    const float* host_results;
#endif
#ifdef Out
    const float* norm;
    Output<Out> out;
    int out_width;
    int out_column;
    float eps;
#endif
};

DEVICE int column_of(int round) { return 4 * (round * THREADS + threadIdx.x); }

#ifdef USED
DEVICE void add_experts(const Args& args, int row, int column, bool on_cpu, float (&x)[4]) {
    float results[USED + 1][4], weights[USED + 1];
    UNROLL for (int i = 0; i < USED; i++) {
        const int pair = row * USED + i;
        weights[i] = args.weights[pair];
        if (TIERED && on_cpu && args.settled->on_cpu[pair]) {
            const float4 y = load_fresh<float4>(args.host_results + pair * WIDTH + column);
            results[i][0] = y.x, results[i][1] = y.y, results[i][2] = y.z, results[i][3] = y.w;
        } else {
            load_values(results[i], args.routed + u64(pair) * WIDTH + column);
        }
    }
    if (SHARED) load_values(results[USED], args.shared + row * WIDTH + column);
    weights[USED] = SHARED == 2 ? exact_sigmoid(args.shared_logits[row * stride_of(1)]) : 1;
    UNROLL for (int k = 0; k < 4; k++) {
        float sum = 0;
        UNROLL for (int i = 0; i < USED + (SHARED > 0); i++) sum = fmaf(weights[i], results[i][k], sum);
        x[k] = fmaf(args.scale, sum, x[k]);
    }
}
#endif

KERNEL(THREADS, 1) rms_norm(const Args args) {
    release_next_kernel();
    const int row = blockIdx.x;
    float* stream = args.stream + u64(row) * WIDTH;
#ifdef Out
    float weight[ROUNDS][4] = {};
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        if (column_of(i) < WIDTH) load_values(weight[i], args.norm + column_of(i));
    }
#endif
    await_earlier_kernels();
    float x[ROUNDS][4] = {};
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        if (column_of(i) < WIDTH) load_values(x[i], stream + column_of(i));
    }
#ifdef USED
    const bool on_cpu = TIERED && args.settled->cpu_experts;
    if (on_cpu) {
        if (threadIdx.x == 0) await_host(&args.answer->computed, args.ticket, args.settled, args.answer);
        __syncthreads();
    }
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        if (column_of(i) >= WIDTH) break;
        add_experts(args, row, column_of(i), on_cpu, x[i]);
        store_values(stream + column_of(i), x[i]);
    }
#endif
#ifdef Out
    __shared__ float partial[THREADS / 32];
    float squares = 0;
    UNROLL for (int i = 0; i < 4 * ROUNDS; i++) squares = fmaf(x[i / 4][i % 4], x[i / 4][i % 4], squares);
    squares = lanes_sum(squares);
    if (lane_id() == 0) partial[warp_id()] = squares;
    __syncthreads();
    squares = 0;
    UNROLL for (int i = 0; i < THREADS / 32; i++) squares += partial[i];
    const float factor = 1 / sqrtf(squares / WIDTH + args.eps);
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        UNROLL for (int k = 0; k < 4; k++) x[i][k] = x[i][k] * factor * weight[i][k];
        args.out.store(row, args.out_width, args.out_column + column_of(i), x[i], column_of(i) < WIDTH);
    }
#endif
}
