// Prompts: several products with one input, none of which fills the card. Blocks along x take the parts in turn.
//
// A product is listed once for each shape of block that it may take, and the launch says which part has blocks. So one
// kernel serves every number of rows.
//
// As matmul.cuh; PARTS; EACH_PART(X) calls X(index, the arguments of `Matmul`); RESIDENT: blocks for an SM.
#include "matmul.cuh"

struct Args {
    const f16* input;
    int rows;
    float scale;
    struct {
        void* out;
        const u8* weights[2];
        u32 blocks;
    } parts[PARTS];
};

// Runs the part if `block` is one of its blocks, and otherwise takes those off.
template <class Product> DEVICE bool run_part(const Args& args, int index, int* out_rows, u32& block) {
    const auto& part = args.parts[index];
    if (block >= part.blocks) return block -= part.blocks, false;
    const Product product = {args.input, part.out, args.scale, out_rows};
    const int count = product.take_rows(args.rows, block / Product::ACROSS);
    product.run(part.weights[0], part.weights[1], block % Product::ACROSS, count);
    return true;
}

KERNEL(THREADS, RESIDENT) matmul_parts(const Args args) {
    __shared__ int out_rows[64];
    u32 block = blockIdx.x;
#define RUN_PART(index, ...)                                                                                           \
    if (run_part<Matmul<__VA_ARGS__>>(args, index, out_rows, block)) return;
    EACH_PART(RUN_PART)
}
