// Decode: the down product of every expert. Blocks along y take eight rows of the shared expert each, and then a job
// each.
//
// WIDTH; HIDDEN; DOWN (a type); DOWN_OFFSET; with a shared expert, SHARED_DOWN and SHARED_HIDDEN.
#include "matvec.cuh"
#include "routing.cuh"

struct Part {
    Activations hidden;
    float* out;
};

struct Args {
    const Job* jobs;
    Part routed; // a row for each pair
    Part shared; // a row for each row
    const u8* shared_weights;
    int shared_rows;
};

template <class W, int COLUMNS, class RowOf>
DEVICE void run(const Part& part, const u8* weights, int count, RowOf row_of) {
    const Matvec<W, COLUMNS, WIDTH, 1> product = {shared_memory(), count};
    if (int(blockIdx.x) >= product.BLOCKS) return;
    const auto output = [&](int i, int column, float sum) { part.out[row_of(i) * WIDTH + column] = sum; };
    product.run(weights, blockIdx.x, part.hidden, row_of, [] { await_earlier_kernels(); }, output);
}

KERNEL(MATVEC_THREADS, 4) expert_down(const Args args) {
    release_next_kernel();
    const int index = int(blockIdx.y) - ceil_div(args.shared_rows, MAX_WINDOW);
#ifdef SHARED_HIDDEN
    if (index < 0) {
        const int first = blockIdx.y * MAX_WINDOW, count = least(args.shared_rows - first, MAX_WINDOW);
        return run<SHARED_DOWN, SHARED_HIDDEN>(args.shared, args.shared_weights, count,
                                               [&](int i) { return first + i; });
    }
#endif
    const Job job = load_job(args.jobs + index);
    if (job.count > 0)
        return run<DOWN, HIDDEN>(args.routed, job.weights + DOWN_OFFSET, job.count, [&](int i) { return job.pair(i); });
    if (blockIdx.x + blockIdx.y == 0) await_earlier_kernels();
}
