// Prompts: one product that fills the card. Blocks along x take tiles of weights, and blocks along y runs of rows.
//
// As matmul.cuh; EACH_PART(X) calls X(0, the arguments of `Matmul`).
// PAIRS_PER_ROW: if defined, blocks along y take a job each; a pair's input is row pair / PAIRS_PER_ROW.
#include "matmul.cuh"
#include "routing.cuh"

struct Args {
    const f16* input;
    void* out;
    u64 weights[2]; // addresses; with jobs, offsets in the expert
    int rows;
    float scale;
    const PromptJob* jobs;
    const int* pairs;
    const u8* const* experts;
};

#define PRODUCT(index, ...) using Product = Matmul<__VA_ARGS__>;
EACH_PART(PRODUCT)

KERNEL(THREADS, Product::ROWS > 64 ? 256 / THREADS : 384 / THREADS) matmul(const Args args) {
    __shared__ int out_rows[Product::ROWS];
    const Product product = {args.input, args.out, args.scale, out_rows};
#ifdef PAIRS_PER_ROW
    const PromptJob job = args.jobs[blockIdx.y];
    if (job.count == 0) return;
    const int count = job.count;
    const u8* base = args.experts[job.expert];
    for (int i = threadIdx.x; i < Product::ROWS; i += THREADS)
        out_rows[i] = args.pairs[job.first + least(i, count - 1)];
#else
    constexpr int PAIRS_PER_ROW = 1;
    const int count = product.take_rows(args.rows, blockIdx.y);
    const u8* base = nullptr;
#endif
    product.run<PAIRS_PER_ROW>(base + args.weights[0], base + args.weights[1], blockIdx.x, count);
}
