// Decode: an RMS norm, and then a few float products with its result, as a router has them. Every block works the norm
// out for itself, which is quicker than waiting for another kernel, and each stores a share of it. Blocks take the
// matrices in turn along x, and share out the rows along y.
//
// WIDTH (whole spans); PARTS; EACH_PART(X) calls X(index, type, outputs, depth).
// Shared memory: that of the product, and then the rows, as [span][row].
#include "matvec.cuh"

constexpr int SPANS = WIDTH / SPAN, TURNS = ceil_div(SPANS, 8);

struct Args {
    const float* stream;
    const float* norm;
    Activations normed;
    float eps;
    int rows;
    int product_bytes;
    struct {
        const u8* weights;
        float* out;
    } parts[PARTS];
};

using Span = Packed<float, SPAN>;

// A warp takes every eighth span, in halves.
template <class Work> DEVICE void for_each_half(Work work) {
    UNROLL for (int i = 0; i < 2 * TURNS; i++) {
        const int span = i / 2 * 8 + warp_id();
        if (span < SPANS) work(i, span, i % 2 * 128 + 4 * lane_id());
    }
}

// A block's rows.
struct Share {
    int first;
    int rows;
    Span* spans;

    DEVICE float* at(int span, int row) const { return spans[span * rows + row].items; }
};

DEVICE void normalize(const Args& args, const Share& own) {
    __shared__ float squares[MAX_WINDOW][2 * SPANS];
    float weights[2 * TURNS][4];
    for_each_half([&](int i, int span, int at) { load_values(weights[i], args.norm + span * SPAN + at); });
    await_earlier_kernels();
    NO_UNROLL for (int row = 0; row < own.rows; row++) {
        for_each_half([&](int, int span, int at) {
            copy_async(own.at(span, row) + at, args.stream + (own.first + row) * WIDTH + span * SPAN + at);
        });
    }
    commit_copies();
    wait_copies<0>();
    NO_UNROLL for (int row = 0; row < own.rows; row++) {
        for_each_half([&](int i, int span, int at) {
            float x[4];
            load_values(x, own.at(span, row) + at);
            const float sum = warp_squares(x);
            if (lane_id() == 0) squares[row][2 * span + i % 2] = sum;
        });
    }
    __syncthreads();
    NO_UNROLL for (int row = 0; row < own.rows; row++) {
        const float factor = rms_factor<WIDTH>(squares[row], args.eps);
        for_each_half([&](int i, int span, int at) {
            float x[4], *place = own.at(span, row) + at;
            load_values(x, place);
            UNROLL for (int k = 0; k < 4; k++)
                x[k] = x[k] * factor * weights[i][k];
            store_values(place, x);
        });
    }
    __syncthreads();
}

template <class W, int OUTPUTS> DEVICE bool run_part(const Args& args, int index, const Share& own, int& block) {
    using Product = Matvec<W, WIDTH, OUTPUTS, 1, 1024>;
    if (block >= Product::BLOCKS) return block -= Product::BLOCKS, false;
    const auto output = [&](int row, int column, float sum) {
        args.parts[index].out[(own.first + row) * stride_of(OUTPUTS) + column] = sum;
    };
    const Product product = {shared_memory(), own.rows, own.spans};
    product.run(
        args.parts[index].weights, block, {}, [](int row) { return row; }, [&] { normalize(args, own); }, output);
    return true;
}

KERNEL(MATVEC_THREADS, 1) normed_project(const Args args) {
    release_next_kernel();
    const int each = ceil_div(args.rows, gridDim.y), first = blockIdx.y * each;
    const Share own = {first, least(args.rows - first, each),
                       reinterpret_cast<Span*>(shared_memory() + args.product_bytes)};
    int block = blockIdx.x;
#define RUN_PART(index, W, outputs, depth) run_part<W, outputs>(args, index, own, block) ||
    (void)(EACH_PART(RUN_PART) false);
    // The last warps store first, since the first have the results to write.
    NO_UNROLL for (int item = (7 - warp_id()) * gridDim.x + blockIdx.x; item < 2 * SPANS * own.rows;
                   item += 8 * gridDim.x) {
        const int row = item / (2 * SPANS), column = item % (2 * SPANS) * 128 + 4 * lane_id();
        float x[4];
        load_values(x, own.at(column / SPAN, row) + column % SPAN);
        args.normed.store(first + row, WIDTH, column, x);
    }
}
