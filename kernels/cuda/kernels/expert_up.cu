// Decode: the hidden values of every expert. A block makes 32 of them, which is one group of int8: eight of its warps
// take the gate's rows, and eight those of any up matrix. Blocks along y take eight rows of the shared expert each, and
// then a job each.
//
// As activation.cuh; WIDTH; HIDDEN; USED; GATE and, if there is one, UP (types); UP_OFFSET;
// with a shared expert, SHARED_GATE, SHARED_UP likewise, and SHARED_HIDDEN.
#include "activation.cuh"
#include "matvec.cuh"
#include "routing.cuh"

#ifdef UP
constexpr bool HAS_UP = true;
#else
constexpr bool HAS_UP = false;
#define UP GATE
#define SHARED_UP SHARED_GATE
#endif

constexpr int THREADS = (1 + HAS_UP) * MATVEC_THREADS;

struct Args {
    const Job* jobs;
    Activations input;
    Activations routed; // a row for each pair
    Activations shared; // a row for each row
    const u8* shared_weights[2];
    int shared_rows;
};

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

template <class Gate, class Up, int OUTPUTS, class RowOf, class OutOf, class Ready>
DEVICE void run(const Args& args, const u8* gate_weights, const u8* up_weights, int count, RowOf row_of,
                const Activations& out, OutOf out_of, Ready ready) {
    if (32 * blockIdx.x >= OUTPUTS) return;
    // Shared memory has room for only half a window of float inputs.
    constexpr int TURN = Gate::FLOAT || Up::FLOAT ? MAX_WINDOW / 2 : MAX_WINDOW;
    const bool is_up = HAS_UP && threadIdx.x >= MATVEC_THREADS;
    NO_UNROLL for (int first = 0; first < MAX_WINDOW; first += TURN) {
        if (first > 0 && first >= count) break;
        if (first > 0) __syncthreads();
        const int rows = least(count - first, TURN);
        const auto input_of = [&](int i) { return row_of(first + i); };
        using GateProduct = Matvec<Gate, WIDTH, OUTPUTS, 2, 256, true>;
        const GateProduct gate = {shared_memory(), rows};
        const Matvec<Up, WIDTH, OUTPUTS, 2, 256, true> up = {gate.shared + rows * gate.SHARED_BYTES_FOR_A_ROW, rows};
        // Where the types agree, both halves share their instructions.
        if (SAME<Gate, Up> || !is_up) {
            const GateProduct own = {is_up ? up.shared : gate.shared, rows};
            own.add(is_up ? up_weights : gate_weights, blockIdx.x, args.input, input_of, ready);
        } else {
            up.add(up_weights, blockIdx.x, args.input, input_of, ready);
        }
        __syncthreads();
        if (warp_id() >= rows) continue;
        const float hidden[1] = {activation(gate.result(gate_weights, blockIdx.x, warp_id(), lane_id()),
                                            HAS_UP ? up.result(up_weights, blockIdx.x, warp_id(), lane_id()) : 1)};
        out.store(out_of(first + warp_id()), OUTPUTS, 32 * blockIdx.x + lane_id(), hidden);
    }
}

KERNEL(THREADS, HAS_UP ? 2 : 4) expert_up(const Args args) {
    // In this order, the next kernel may read the jobs and their weights as soon as it starts.
    const auto await = [] { await_earlier_kernels(), release_next_kernel(); };
    const int index = int(blockIdx.y) - ceil_div(args.shared_rows, MAX_WINDOW);
#ifdef SHARED_HIDDEN
    if (index < 0) {
        const int first = blockIdx.y * MAX_WINDOW, count = least(args.shared_rows - first, MAX_WINDOW);
        const auto row_of = [&](int i) { return first + i; };
        return run<SHARED_GATE, SHARED_UP, SHARED_HIDDEN>(args, args.shared_weights[0], args.shared_weights[1], count,
                                                          row_of, args.shared, row_of, await);
    }
#endif
    await();
    const Job job = load_job(args.jobs + index);
    if (job.count == 0) return;
    const auto pair_of = [&](int i) { return job.pair(i); };
    const auto row_of = [&](int i) { return job.pair(i) / USED; };
    run<GATE, UP, HIDDEN>(args, job.weights, job.weights + UP_OFFSET, job.count, row_of, args.routed, pair_of, [] {});
}
