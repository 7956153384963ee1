// Decode: one input times several matrices, each of its own type. Blocks along x take the matrices in turn, and blocks
// along y take eight rows each.
//
// WIDTH; PARTS; EACH_PART(X) calls X(index, type, outputs, depth); ADD: add to the outputs; RESIDENT: blocks for an SM.
// PAIRED: `Matvec`'s IN_PAIRS.
// CAP, if defined, bounds the results softly. As groups.cuh.
#include "groups.cuh"
#include "matvec.cuh"

struct Args {
    Activations input;
    int rows;
    float scale;
    struct {
        const u8* weights;
        float* out;
    } parts[PARTS];
};

DEVICE float capped(float x) {
#ifdef CAP
    x = CAP * tanhf(x / CAP);
#endif
    return x;
}

// Runs the part if `block` is one of its blocks, and otherwise takes those off.
template <class W, int OUTPUTS, int DEPTH> DEVICE bool run_part(const Args& args, int index, int& block) {
    using Product = Matvec<W, WIDTH, OUTPUTS, DEPTH, RESIDENT == 1 ? 1024 : 256, false, PITCH, PAIRED>;
    if (block >= Product::BLOCKS) return block -= Product::BLOCKS, false;
    const int first_row = blockIdx.y * MAX_WINDOW;
    const Product product = {shared_memory(), least(args.rows - first_row, MAX_WINDOW)};
    const auto out = [&](int row, int column) -> float& {
        return args.parts[index].out[group_row(first_row + row) * stride_of(OUTPUTS) + column];
    };
    // What a thread first adds to is loaded beside the input.
    const int own_row = threadIdx.x / Product::BLOCK_OUTPUTS;
    const int own_column = block * Product::BLOCK_OUTPUTS + threadIdx.x % Product::BLOCK_OUTPUTS;
    float own = 0;
    const auto ready = [&] {
        await_earlier_kernels();
        if (ADD && own_row < product.rows && own_column < OUTPUTS) own = out(own_row, own_column);
    };
    const auto output = [&](int row, int column, float sum) {
        if (ADD) {
            out(row, column) = fmaf(args.scale, sum, row == own_row && column == own_column ? own : out(row, column));
        } else {
            out(row, column) = capped(args.scale * sum);
        }
    };
    const auto row_of = [&](int row) { return group_row(first_row + row); };
    product.run(args.parts[index].weights + group_offset<W>(), block, args.input, row_of, ready, output);
    return true;
}

KERNEL(MATVEC_THREADS, RESIDENT) project(const Args args) {
    release_next_kernel();
    int block = blockIdx.x;
#define RUN_PART(index, W, outputs, depth)                                                                             \
    if (run_part<W, outputs, depth>(args, index, block)) return;
    EACH_PART(RUN_PART)
}
