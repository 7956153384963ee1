// Prompts: one input times several matrices. Blocks along x take the matrices in turn.
//
// As matmul.cuh; MATRICES; EACH_PART(X) calls X(index, type) for each type that they have.
// PAIRS_PER_ROW: if defined, blocks along y take a job each, and a pair's input is row pair / PAIRS_PER_ROW.
#include "matmul_float.cuh"
#include "matmul_int8.cuh"
#include "routing.cuh"

struct Matrix {
    float* out;
    u64 weights; // an address; with jobs, an offset in the expert
    int outputs;
    int kind;   // its place among the types
    int across; // the blocks that share some rows
};

struct Args {
    Activations input;
    int rows;
    float scale;
    const PromptJob* jobs;
    const int* pairs;
    const u8* const* experts; // null where the CPU has the expert
    Matrix matrices[MATRICES];
};

template <class W> DEVICE void run(const Task& task, int block) {
    if constexpr (W::FLOAT) {
        FloatMatmul<W>::run(task, block);
    } else {
#ifdef PAIRS_PER_ROW
        // Each expert's last job is short.
        if (task.count <= ROWS / 2) return Int8Matmul<W, ROWS / 2>::run(task, block);
#endif
        Int8Matmul<W>::run(task, block);
    }
}

KERNEL(THREADS, RESIDENT) matmul(const Args args) {
    __shared__ int rows[ROWS];
    const int runs = ceil_div(args.rows, ROWS);
    int block = blockIdx.x;
    Matrix matrix = args.matrices[0];
    UNROLL for (int i = 1; i < MATRICES; i++) {
        if (block < matrix.across * runs) break;
        block -= matrix.across * runs, matrix = args.matrices[i];
    }
#ifdef PAIRS_PER_ROW
    const PromptJob job = args.jobs[blockIdx.y];
    if (job.count == 0) return;
    const int count = job.count;
    const u8* base = args.experts[job.expert];
    if (threadIdx.x < ROWS) rows[threadIdx.x] = args.pairs[job.first + least<int>(threadIdx.x, count - 1)];
    if (!base) return;
#else
    // The blocks that run together cover a few runs of rows and a few tiles, so that a small L2 holds both.
    constexpr int BAND = 8;
    const int first_run = block / (BAND * matrix.across) * BAND, band = least(runs - first_run, BAND);
    block -= first_run * matrix.across;
    const int first_row = (first_run + block % band) * ROWS, count = least(args.rows - first_row, ROWS);
    block /= band;
    const u8* base = nullptr;
    if (threadIdx.x < ROWS) rows[threadIdx.x] = group_row(first_row + least<int>(threadIdx.x, count - 1));
#endif
    const Task task = {args.input, rows,           count,         base + matrix.weights,
                       matrix.out, matrix.outputs, matrix.across, args.scale};
#define RUN_TYPE(index, W)                                                                                             \
    if (PARTS == 1 || matrix.kind == index) return run<W>(task, block);
    EACH_PART(RUN_TYPE)
}
