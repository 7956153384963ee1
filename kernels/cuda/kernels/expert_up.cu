// Decode: the gate and up products of the routed experts. Blocks along y take a job each.
//
// WIDTH; HIDDEN; USED; GATE and UP (types); UP_OFFSET; DOWN_OFFSET; DOWN_BYTES; WARP_TILES.
#include "matvec.cuh"
#include "routing.cuh"

struct Args {
    const Job* jobs;
    const float* input;
    float* gate; // a row for each pair
    float* up;
};

template <class W> DEVICE void run(const Args& args, const Job* job, const u8* weights, int count, int block, float* out) {
    const auto input = [&](int i, int column, float(&x)[8]) { load_values(x, args.input + job->pairs[i] / USED * WIDTH + column); };
    const auto output = [&](int i, int column, float sum) { out[job->pairs[i] * HIDDEN + column] = sum; };
    Matvec<W, WIDTH, HIDDEN, WARP_TILES>::run(weights, block, count, input, output);
}

KERNEL(MATVEC_THREADS, 4) expert_up(const Args args) {
    // In this order, the next kernel may read the jobs and their weights as soon as it starts.
    await_earlier_kernels();
    release_next_kernel();
    const Job* job = args.jobs + blockIdx.y;
    const u8* weights = job->weights;
    const int count = job->count, gate_blocks = gridDim.x / 2, block = blockIdx.x;
    if (count == 0) return;
    if (job->in_vram) prefetch_range(weights + DOWN_OFFSET, DOWN_BYTES, block * MATVEC_THREADS + threadIdx.x, gridDim.x * MATVEC_THREADS);
    if (block < gate_blocks)
        run<GATE>(args, job, weights, count, block, args.gate);
    else
        run<UP>(args, job, weights + UP_OFFSET, count, block - gate_blocks, args.up);
}
