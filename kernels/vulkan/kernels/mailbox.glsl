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

Order load_order(Address orders, int index) {
    const uvec4 a = u32x4(orders + ORDER_BYTES * index), b = u32x4(orders + ORDER_BYTES * index + 16);
    return Order(packUint2x32(a.xy), packUint2x32(a.zw), packUint2x32(b.xy), b.z, b.w);
}

void store_order(Address orders, int index, Order order) {
    u32x4(orders + ORDER_BYTES * index) = uvec4(unpackUint2x32(order.host), unpackUint2x32(order.slot));
    u32x4(orders + ORDER_BYTES * index + 16) = uvec4(unpackUint2x32(order.evicted), order.expert, order.swap);
}
