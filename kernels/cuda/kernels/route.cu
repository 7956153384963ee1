// Decode: picks each row's experts, a warp to a row, and makes the jobs, so that an expert is read once for all the
// rows that chose it. One block.
//
// When TIERED, it also reports the routing to the host. If an expert is missing it sends the rows too, takes the
// orders, and brings the expert-to-slot table up to date. A whole step does that in one turn, and waits in between. A
// cut step has a turn for the hits, and one for the misses once the orders are there.
//
// As router.cuh; WIDTH; TIERED.
#include "mailbox.cuh"
#include "router.cuh"
#include "routing.cuh"

constexpr int THREADS = 256;
constexpr int PAIRS = MAX_DECODE_ROWS * USED;

enum Turn { WHOLE, HITS, MISSES };

struct Args {
    const float* logits;
    u8** table; // this layer's slots, by expert; null for a miss
    float* weights;
    Job* jobs;
    int rows;
    u32 ticket;
    int turn;
    const float* input;
    float* host_input;
    Report* report;
    Answer* answer;
    Resolved* resolved;
    Router router;
};

// Reports the routing, and counts the pairs whose experts are missing.
DEVICE void report(const Args& args, const u16* experts, const u8* const* sources, int& missing) {
    NO_UNROLL for (int pair = threadIdx.x; pair < args.rows * USED; pair += THREADS) {
        args.report->experts[pair] = experts[pair];
        if (!sources[experts[pair]]) atomic_add(&missing, 1);
    }
    __syncthreads();
    NO_UNROLL for (int at = 4 * threadIdx.x; missing && at < args.rows * WIDTH; at += 4 * THREADS) {
        float x[4];
        load_values(x, args.input + at);
        store_values(args.host_input + at, x);
    }
    __syncthreads();
    if (threadIdx.x == 0) store_flag(&args.report->ticket, args.ticket);
}

// Leaves in `sources` where this turn's experts can be read, and null for the others.
DEVICE void resolve(const Args& args, const u16* experts, const u8** sources) {
    __shared__ int missing, orders, copies, cpu_experts;
    const int pairs = args.rows * USED;
    if (threadIdx.x == 0) missing = copies = cpu_experts = 0, orders = args.turn == MISSES ? pairs : 0;
    __syncthreads();
    if (args.turn != MISSES) report(args, experts, sources, missing);
    if (threadIdx.x == 0 && missing) {
        // Until a turn for the misses says otherwise, they are the CPU's.
        if (args.turn == HITS)
            cpu_experts = missing;
        else if (await_host(&args.answer->ticket, args.ticket, args.resolved, args.answer))
            orders = missing;
    }
    __syncthreads();
    // There are at most as many orders as missing pairs. Reading them beside their count saves a trip over PCIe.
    NO_UNROLL for (int i = threadIdx.x; i < orders; i += THREADS) {
        const ulonglong2* from = reinterpret_cast<const ulonglong2*>(args.answer->orders + i);
        const ulonglong2 a = load_fresh<ulonglong2>(from), b = load_fresh<ulonglong2>(from + 1);
        if (i >= load_fresh<int>(&args.answer->count)) break;
        const Order order = {(u8*)a.x, (u8*)a.y, (u8**)b.x, u32(b.y), u32(b.y >> 32)};
        sources[order.expert] = order.slot ? order.slot : order.host;
        if (!order.host) atomic_add(&cpu_experts, 1);
        if (order.evicted) *order.evicted = nullptr;
        if (order.slot) {
            args.table[order.expert] = order.slot;
            args.resolved->orders[atomic_add(&copies, 1)] = order;
        }
    }
    __syncthreads();
    NO_UNROLL for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
        if (args.turn != MISSES || sources[experts[pair]]) args.resolved->on_cpu[pair] = !sources[experts[pair]];
    }
    if (threadIdx.x == 0) args.resolved->copies = copies, args.resolved->cpu_experts = cpu_experts;
}

KERNEL(THREADS, 1) route(const Args args) {
    __shared__ const u8* sources[EXPERTS];
    __shared__ int counts[EXPERTS], jobs;
    __shared__ u16 experts[PAIRS], ranks[PAIRS], job_of[EXPERTS][MAX_DECODE_ROWS / MAX_WINDOW];
    release_next_kernel();
    args.router.prefetch(THREADS);
    if (threadIdx.x == 0) jobs = 0;
    NO_UNROLL for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
        counts[expert] = 0;
        if (!TIERED) sources[expert] = args.table[expert];
    }
    __syncthreads();
    await_earlier_kernels();
    NO_UNROLL for (int expert = threadIdx.x; TIERED && expert < EXPERTS; expert += THREADS)
        sources[expert] = args.turn == MISSES ? nullptr : args.table[expert];

    NO_UNROLL for (int row = warp_id(); row < args.rows; row += THREADS / 32) {
        const Pick pick = args.router.pick(row, args.logits + row * stride_of(EXPERTS));
        if (lane_id() >= USED) continue;
        const int pair = row * USED + lane_id(), rank = atomic_add(&counts[pick.expert], 1);
        args.weights[pair] = pick.weight;
        experts[pair] = pick.expert;
        ranks[pair] = rank;
        if (rank % MAX_WINDOW == 0) job_of[pick.expert][rank / MAX_WINDOW] = atomic_add(&jobs, 1);
    }
    __syncthreads();
    if (TIERED) resolve(args, experts, sources);

    NO_UNROLL for (int pair = threadIdx.x; pair < args.rows * USED; pair += THREADS) {
        const int expert = experts[pair], rank = ranks[pair];
        Job& job = args.jobs[job_of[expert][rank / MAX_WINDOW]];
        reinterpret_cast<u16*>(&job.pairs)[rank % MAX_WINDOW] = pair;
        if (rank % MAX_WINDOW == 0) {
            job.weights = sources[expert];
            job.count = sources[expert] ? least(counts[expert] - rank, MAX_WINDOW) : 0;
        }
        if (pair >= jobs) args.jobs[pair].count = 0;
    }
}
