// Decode: picks each row's experts, and makes the jobs (see jobs.glsl), so that an expert is read once for all the rows
// that chose it. One block.
//
// When TIERED, it has two turns. That for the hits also reports the routing to the host, with the rows if an expert is
// missing; ticket.comp then says so. That for the misses takes the host's orders, and brings the expert-to-slot table
// up to date.
//
// As router.glsl; WIDTH; TIERED.
#define ROUTED_ROWS MAX_DECODE_ROWS
#include "mailbox.glsl"
#include "router.glsl"

#define MISSES 2
#define EACH_PAIR NO_UNROLL for (int pair = THREAD; pair < arg_rows * USED; pair += THREADS)

shared Address sources[EXPERTS]; // where this turn's experts can be read, and null for the others
shared int counts[EXPERTS], first_jobs[EXPERTS], ranks[ROUTED_ROWS * USED], jobs, copies, cpu_experts;

// Until a turn for the misses says otherwise, they are the CPU's.
void report() {
    EACH_PAIR {
        u16(arg_report + REPORT_EXPERTS + 2 * pair) = uint16_t(picked[pair]);
        if (sources[picked[pair]] == NULL) atomicAdd(cpu_experts, 1);
    }
    barrier();
    NO_UNROLL for (int at = 16 * THREAD; cpu_experts > 0 && at < 4 * arg_rows * WIDTH; at += 16 * THREADS)
        u32x4(arg_host_input + at) = u32x4(arg_input + at);
}

void take_orders() {
    // There are at most as many orders as pairs. Reading them beside their count saves a trip over PCIe.
    EACH_PAIR {
        const Order order = load_order(arg_answer + ANSWER_ORDERS, pair);
        if (pair >= i32(arg_answer + ANSWER_COUNT)) break;
        sources[order.expert] = order.slot != NULL ? order.slot : order.host;
        if (order.host == NULL) atomicAdd(cpu_experts, 1);
        if (order.evicted != NULL) u64(order.evicted) = NULL;
        if (order.slot == NULL) continue;
        u64(arg_table + 8 * order.expert) = order.slot;
        store_order(arg_resolved + RESOLVED_ORDERS, atomicAdd(copies, 1), order);
    }
    barrier();
}

void main() {
    const bool of_misses = TIERED != 0 && arg_turn == MISSES;
    if (THREAD == 0) jobs = 0, copies = 0, cpu_experts = 0;
    // The last threads go first, since the first have a row to rank.
    NO_UNROLL for (int expert = THREADS - 1 - THREAD; expert < EXPERTS; expert += THREADS)
        counts[expert] = 0, sources[expert] = of_misses ? NULL : u64(arg_table + 8 * expert);
    pick(0, arg_rows);
    EACH_PAIR {
        ranks[pair] = atomicAdd(counts[picked[pair]], 1);
        f32(arg_weights + 4 * pair) = weight_of(pair);
    }
    barrier();
    EACH_PAIR {
        if (ranks[pair] == 0) first_jobs[picked[pair]] = atomicAdd(jobs, CEIL_DIV(counts[picked[pair]], MAX_WINDOW));
    }
#if TIERED
    if (of_misses)
        take_orders();
    else
        report();
    EACH_PAIR {
        const bool is_here = sources[picked[pair]] != NULL;
        if (!of_misses || is_here) u8(arg_resolved + RESOLVED_ON_CPU + pair) = uint8_t(is_here ? 0 : 1);
    }
    if (THREAD == 0)
        i32(arg_resolved + RESOLVED_COPIES) = copies, i32(arg_resolved + RESOLVED_CPU_EXPERTS) = cpu_experts;
#else
    barrier();
#endif
    EACH_PAIR {
        const int expert = picked[pair], rank = ranks[pair];
        const Address job = arg_jobs + 32 * (first_jobs[expert] + rank / MAX_WINDOW);
        u16(job + 16 + 2 * (rank % MAX_WINDOW)) = uint16_t(pair);
        if (rank % MAX_WINDOW == 0) {
            u64(job) = sources[expert];
            i32(job + 8) = sources[expert] != NULL ? min(counts[expert] - rank, MAX_WINDOW) : 0;
        }
        if (pair >= jobs) i32(arg_jobs + 32 * pair + 8) = 0;
    }
}
