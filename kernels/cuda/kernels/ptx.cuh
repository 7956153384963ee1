// Every instruction that plain C++ cannot spell, but for those of warpgroup.cuh. No other file holds inline PTX or a
// warp intrinsic.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
// Two f16 values; the first is in the low bits.
using half2 = u32;

#define DEVICE __device__ __forceinline__

DEVICE u8* shared_memory() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return dynamic_shared;
}

// ---- Bits and numbers

DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE int round_to_int(float x) { return __float2int_rn(x); }
DEVICE int count_ones(u32 x) { return __popc(x); }
DEVICE int floor_log2(u32 x) { return 31 - __clz(x); }
DEVICE void sin_cos_pi(float x, float& sine, float& cosine) { sincospif(x, &sine, &cosine); }

// Byte i of the result is the byte of (a, b) that nibble i of `selector` names: 0 to 3 in a, 4 to 7 in b.
DEVICE u32 pick_bytes(u32 a, u32 b, u32 selector) { return __byte_perm(a, b, selector); }

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }

DEVICE float half_to_float(u16 bits) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(bits));
    return y;
}

// Rounds to nearest, and holds what is too large at the largest finite value.
DEVICE half2 make_half2(float first, float second) {
    half2 y;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(second), "f"(first));
    return y;
}

DEVICE half2 half2_sub(half2 a, half2 b) {
    half2 y;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
    return y;
}

DEVICE half2 half2_mul(half2 a, half2 b) {
    half2 y;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
    return y;
}

// ---- Warps. All 32 lanes take part.

DEVICE void sync_warp() { __syncwarp(); }
template <class T> DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
template <class T> DEVICE T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }
DEVICE bool warp_any(bool value) { return __any_sync(~0u, value); }

// ---- Tensor cores: c += a · b, with PTX's fragment layouts.

DEVICE void mma_f16(float (&c)[4], const half2 (&a)[4], half2 b0, half2 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// These two start every sum at `c`.
DEVICE void mma_s8_k32(int (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, int c) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "r"(c));
}

DEVICE void mma_s8_k16(int (&d)[4], u32 a0, u32 a1, u32 b, int c) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(a0), "r"(a1), "r"(b), "r"(c));
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Four 8 x 8 matrices of f16 from shared memory. Lane l gives the address of row l mod 8 of matrix l div 8.
DEVICE void load_matrices(half2 (&m)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices_transposed(half2 (&m)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// ---- Memory

// The same value, of which the compiler then knows nothing. It keeps an address from being taken apart.
DEVICE const u8* opaque(const u8* address) {
    asm("" : "+l"(address));
    return address;
}

// An ordinary load, of an address that the compiler could not tell from one of shared memory.
template <class T> DEVICE T load_global(const void* address) {
    __builtin_assume(__isGlobal(address));
    return *static_cast<const T*>(address);
}

// Reads global memory that no running kernel writes.
template <class T> DEVICE T load_constant(const void* address) { return __ldg(static_cast<const T*>(address)); }

// Reads what is read once in a step. It leaves L2 first, and so spares the activations and the kernels' code. It is not
// a constant load, which the assembler would move behind the waits that it is meant to overlap.
template <class T> DEVICE T load_once(const void* address) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    T x;
    if constexpr (sizeof(T) == 8)
        asm("ld.global.L1::no_allocate.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
            : "=r"(x.x), "=r"(x.y)
            : "l"(address), "l"(policy));
    else if constexpr (sizeof(T) == 4)
        asm("ld.global.L1::no_allocate.L2::cache_hint.u32 %0, [%1], %2;" : "=r"(x) : "l"(address), "l"(policy));
    else
        asm("ld.global.L1::no_allocate.L2::cache_hint.u16 %0, [%1], %2;" : "=h"(x) : "l"(address), "l"(policy));
    return x;
}

// Reads global memory past the SM's cache: what the host, or a kernel that ended meanwhile, has written.
template <class T> DEVICE T load_fresh(const void* address) { return __ldcv(static_cast<const T*>(address)); }

// Only a hint. The assemblers of CUDA 12.8 and 12.9 crash on some loops that have it, for sm_120.
DEVICE void prefetch_l2(const void* address) {
#if __CUDA_ARCH__ < 1200 || __CUDACC_VER_MAJOR__ >= 13
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Starts a copy of 16 bytes from global to shared memory.
DEVICE void copy_async(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// The same for four bytes.
DEVICE void copy_word_async(void* to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING> DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

DEVICE int atomic_add(int* counter, int value) { return atomicAdd(counter, value); }

// ---- Flags in the host's memory

DEVICE u32 load_flag(const u32* flag) {
    u32 value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

DEVICE void store_flag(u32* flag, u32 value) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

DEVICE u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// ---- Programmatic dependent launch. Before sm_90 a kernel starts when the last has ended, and these do nothing.

// Lets the next kernel start, once every block of this one has said so.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits until all earlier kernels have ended. Before it a kernel writes no global memory, and reads only what no
// earlier kernel of the same graph writes. At least one block of every kernel must call it.
// The batch may be used early, and so may what kernels before an `expert_up` wrote or no other kernel touches.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
