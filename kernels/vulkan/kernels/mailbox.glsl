// The offsets in the structs of `strata_gpu::mailbox` come from the launcher. No kernel waits for the host.

POINTER(ToHostU32, coherent, uint, 4);

#define ORDER_BYTES 32

// What to do about one missing expert.
struct Order {
    Address host;    // its bytes in pinned RAM; null if the CPU computes it
    Address slot;    // where to copy them; null to read them in place
    Address evicted; // the table's entry for the slot's old expert, if any
    uint expert;
    uint swap; // whether the slot's old bytes take the place of the new ones in RAM
};

// Addresses are loaded whole: with subgroups of 16, lavapipe crashes on a `packUint2x32` that differs by thread.
Order load_order(Address orders, int index) {
    const u64vec2 a = u64x2(orders + ORDER_BYTES * index), b = u64x2(orders + ORDER_BYTES * index + 16);
    return Order(a.x, a.y, b.x, uint(b.y), uint(b.y >> 32));
}

void store_order(Address orders, int index, Order order) {
    u64x2(orders + ORDER_BYTES * index) = u64vec2(order.host, order.slot);
    u64x2(orders + ORDER_BYTES * index + 16) = u64vec2(order.evicted, order.expert | uint64_t(order.swap) << 32);
}
