// Decode: carries out a layer's orders, by copying experts from pinned RAM to their slots. The whole grid takes one
// expert at a time, with enough reads in flight to fill PCIe.
#include "mailbox.cuh"

constexpr int THREADS = 256;
constexpr int BATCH = 4;

struct Args {
    const Resolved* resolved;
    Answer* answer;
    int bytes;
};

KERNEL(THREADS, 1) fetch(const Args args) {
    release_next_kernel();
    await_earlier_kernels();
    const int copies = args.resolved->copies, words = args.bytes / 16, threads = gridDim.x * THREADS;
    const u64 start = nanoseconds();
    for (int i = 0; i < copies; i++) {
        const Order order = args.resolved->orders[i];
        uint4 *host = reinterpret_cast<uint4*>(order.host), *slot = reinterpret_cast<uint4*>(order.slot);
        for (int first = blockIdx.x * THREADS + threadIdx.x; first < words; first += BATCH * threads) {
            uint4 incoming[BATCH];
            UNROLL for (int j = 0; j < BATCH; j++) {
                if (first + j * threads < words) incoming[j] = load_fresh<uint4>(host + first + j * threads);
            }
            UNROLL for (int j = 0; j < BATCH; j++) {
                const int at = first + j * threads;
                if (at >= words) break;
                if (order.swap) host[at] = slot[at];
                slot[at] = incoming[j];
            }
        }
    }
    if (copies && blockIdx.x == 0 && threadIdx.x == 0) {
        args.answer->pcie_time = nanoseconds() - start;
        args.answer->pcie_experts = copies;
    }
}
