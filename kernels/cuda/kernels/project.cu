// Decode: one input times several matrices, each of its own type. Blocks along x take the matrices in turn, and blocks
// along y take eight rows each.
//
// WIDTH; PARTS; EACH_PART(X) calls X(index, type, outputs, depth); ADD: add to the outputs.
#include "matvec.cuh"

struct Args {
    const float* input;
    int rows;
    float scale;
    struct {
        const u8* weights;
        float* out;
    } parts[PARTS];
};

// Runs the part if `block` is one of its blocks, and otherwise takes those off.
template <class W, int OUTPUTS, int DEPTH> DEVICE bool run_part(const Args& args, int index, int& block) {
    using Product = Matvec<W, WIDTH, OUTPUTS, DEPTH>;
    if (block >= Product::BLOCKS) return block -= Product::BLOCKS, false;
    const int first_row = blockIdx.y * MAX_WINDOW;
    const auto input = [&](int row, int column, float(&x)[8]) { load_values(x, args.input + (first_row + row) * WIDTH + column); };
    const auto output = [&](int row, int column, float sum) {
        float& out = args.parts[index].out[(first_row + row) * stride_of(OUTPUTS) + column];
        out = ADD ? fmaf(args.scale, sum, out) : args.scale * sum;
    };
    Product::run(args.parts[index].weights, block, least(args.rows - first_row, MAX_WINDOW), input, output);
    return true;
}

KERNEL(MATVEC_THREADS, 3) project(const Args args) {
    release_next_kernel();
    int block = blockIdx.x;
#define RUN_PART(index, W, outputs, depth) if (run_part<W, outputs, depth>(args, index, block)) return;
    EACH_PART(RUN_PART)
}
