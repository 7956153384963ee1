// The instructions of sm_90a. A warpgroup is four warps, which multiply 64 rows together, and go on meanwhile.
#pragma once
#include "common.cuh"

constexpr int WARPGROUP = 128;

// An operand in shared memory: a `swizzled` tile that starts at a multiple of 1,024 bytes, from some row and chunk on.
template <int TILE_ROWS> struct Operand {
    u64 descriptor;

    // Eights of rows are 1,024 bytes apart, and the swizzle is that of 128 bytes.
    static DEVICE Operand of(const u8* tile) { return {0x4000004000400000ull + (shared_address(tile) >> 4)}; }
    DEVICE u64 at(u32 row, u32 chunk) const { return descriptor + ((chunk / 8 * TILE_ROWS + row) * 8 + chunk % 8); }
};

#define FOUR(d, n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define SIXTEEN(d, n) FOUR(d, n), FOUR(d, n + 1), FOUR(d, n + 2), FOUR(d, n + 3)

// Starts d = a · bᵀ over 16 columns, for 64 rows of b. Each warp has its 16 rows of d as `mma_f16` would.
DEVICE void start_product(float (&d)[8][4], u64 a, u64 b, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,"
                 "%27,%28,%29,%30,%31}, %32, %33, adds, 1, 1, 0, 0; }"
                 : SIXTEEN(d, 0), SIXTEEN(d, 4)
                 : "l"(a), "l"(b), "r"(int(adds)));
}

// Starts d = a · b over 16 rows of b, for 32 of its columns.
DEVICE void start_product(float (&d)[4][4], const half2 (&a)[4], u64 b, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %21, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, adds, 1, 1, 1; }"
                 : SIXTEEN(d, 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)));
}

// Products are started between these two.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed groups are unfinished, so that `d` can be read.
template <int PENDING, int N> DEVICE void wait_products(float (&d)[N][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    UNROLL for (int n = 0; n < N; n++)
        asm volatile("" : FOUR(d, n));
}

// Lets products see what this thread has stored in shared memory, once it has synchronised with them.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A barrier in shared memory, at which some threads arrive and others wait.
struct Barrier {
    u64 state;

    DEVICE void expect(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    // Until all have arrived in a round, which must be the current one or the last. Round −1 is over from the start.
    DEVICE void await(int round) {
        asm volatile("{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; "
                     "@!over bra AGAIN; }" ::"r"(shared_address(this)),
                     "r"(round & 1)
                     : "memory");
    }
};

// `__syncthreads` for the first N threads.
template <int N> DEVICE void sync_first() { asm volatile("bar.sync 1, %0;" ::"n"(N) : "memory"); }

// A warpgroup gives registers up or takes those of another, until each of its threads has N.
template <int N> DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }
