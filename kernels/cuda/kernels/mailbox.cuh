// How a decode step resolves its misses with the host, through pinned RAM. `strata_gpu::mailbox` is the other side.
// Tickets count from 1, and the host clears every flag between steps.
#pragma once
#include "common.cuh"

constexpr int MAX_PAIRS = MAX_DECODE_ROWS * 16;

// One layer's routing. The host answers only if an expert is missing.
struct alignas(64) Report {
    u32 ticket;
    u16 experts[MAX_PAIRS];
};

// What to do about one missing expert.
struct alignas(16) Order {
    u8* host;     // its bytes in pinned RAM; null if the CPU computes it
    u8* slot;     // where to copy them; null to read them in place
    u8** evicted; // the table's entry for the slot's old expert, if any
    u32 expert;
    u32 swap; // whether the slot's old bytes take the place of the new ones in RAM
};

// The host's side of the exchange, for one layer at a time.
struct alignas(64) Answer {
    u32 ticket; // that of the orders
    u32 count;
    alignas(64) u32 computed;  // that of the results that the CPU has written
    alignas(64) u32 gave_up;   // that which a kernel waited for in vain
    alignas(64) u64 pcie_time; // of the last copies, in nanoseconds
    u64 pcie_experts;
    alignas(64) Order orders[MAX_PAIRS];
};

// The orders in device memory, for the kernels that follow.
struct Resolved {
    int failed; // set once a wait for the host has run out
    int copies;
    int cpu_experts;
    Order orders[MAX_PAIRS];
    u8 on_cpu[MAX_PAIRS];
};

// Waits for the host to set a flag, for PATIENCE nanoseconds at most. Once a wait has run out, the step is void and no
// later one waits.
DEVICE bool await_host(const u32* flag, u32 value, Resolved* resolved, Answer* answer) {
    if (load_fresh<int>(&resolved->failed)) return false;
    for (const u64 start = nanoseconds(); load_flag(flag) != value;) {
        if (nanoseconds() - start < PATIENCE) continue;
        resolved->failed = 1;
        store_flag(&answer->gave_up, value);
        return false;
    }
    return true;
}
