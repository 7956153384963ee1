// Carries out a layer's orders, by copying experts from pinned RAM to their slots. The whole grid takes one expert at a
// time, with enough reads in flight to fill PCIe.
#include "mailbox.glsl"

#define BATCH 4

void main() {
    const int copies = i32(arg_resolved + RESOLVED_COPIES), step = 16 * THREADS * int(gl_NumWorkGroups.x);
    for (int i = 0; i < copies; i++) {
        const Order order = load_order(arg_resolved + RESOLVED_ORDERS, i);
        for (int first = 16 * (BLOCK_X * THREADS + THREAD); first < arg_bytes; first += BATCH * step) {
            uvec4 incoming[BATCH];
            UNROLL for (int j = 0; j < BATCH; j++) {
                if (first + j * step < arg_bytes) incoming[j] = u32x4(order.host + (first + j * step));
            }
            UNROLL for (int j = 0; j < BATCH; j++) {
                const int at = first + j * step;
                if (at >= arg_bytes) break;
                if (order.swap != 0) u32x4(order.host + at) = u32x4(order.slot + at);
                u32x4(order.slot + at) = incoming[j];
            }
        }
    }
}
