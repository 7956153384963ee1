// Decode: the activation and the down product of every expert. Blocks along y take eight rows of the shared expert
// each, and then a job each.
//
// WIDTH; HIDDEN; DOWN (a type); DOWN_OFFSET; WARP_TILES; with a shared expert, SHARED_DOWN and SHARED_HIDDEN.
#include "matvec.cuh"
#include "routing.cuh"

struct Part {
    const float* gate;
    const float* up;
    float* out;
};

struct Args {
    const Job* jobs;
    Part routed; // a row for each pair
    Part shared; // a row for each row
    const u8* shared_weights;
    int shared_rows;
};

template <class W, int COLUMNS, class Row> DEVICE void run(const Part& part, const u8* weights, int count, Row row) {
    using Product = Matvec<W, COLUMNS, WIDTH, WARP_TILES>;
    if (int(blockIdx.x) >= Product::BLOCKS) return;
    const auto input = [&](int i, int column, float(&x)[8]) {
        float up[8];
        load_values(x, part.gate + row(i) * COLUMNS + column);
        load_values(up, part.up + row(i) * COLUMNS + column);
        UNROLL for (int k = 0; k < 8; k++) x[k] = exact_swiglu(x[k], up[k]);
    };
    const auto output = [&](int i, int column, float sum) { part.out[row(i) * WIDTH + column] = sum; };
    Product::run(weights, blockIdx.x, count, input, output);
}

KERNEL(MATVEC_THREADS, 3) expert_down(const Args args) {
    release_next_kernel();
    const int job = int(blockIdx.y) - ceil_div(args.shared_rows, MAX_WINDOW);
#ifdef SHARED_DOWN
    if (job < 0) {
        const int first = blockIdx.y * MAX_WINDOW, count = least(args.shared_rows - first, MAX_WINDOW);
        return run<SHARED_DOWN, SHARED_HIDDEN>(args.shared, args.shared_weights, count, [&](int i) { return first + i; });
    }
#endif
    const ulonglong2 head = load_fresh<ulonglong2>(args.jobs + job), pairs = load_fresh<ulonglong2>(args.jobs[job].pairs);
    const int count = int(head.y);
    if (count == 0) return await_earlier_kernels();
    const auto pair = [&](int i) { return int((i < 4 ? pairs.x : pairs.y) >> i % 4 * 16 & 0xffff); };
    run<DOWN, HIDDEN>(args.routed, (const u8*)head.x + DOWN_OFFSET, count, pair);
}
