// Small pieces that most kernels use. A kernel is one source file, specialised by macros that the launcher defines,
// and takes one struct, `Args`, which `strata_gpu::kernel::args` has too. Contraction is off: every FMA is written out.
#pragma once
#include "ptx.cuh"

#define KERNEL(threads, blocks_per_sm) extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// The launcher ends each source with a check of every number in `Args`: where it lies, and what it is.
template <class T> __device__ char (&kind_of(T* const&))[1];
__device__ char (&kind_of(const u64&))[2];
__device__ char (&kind_of(const int&))[3];
__device__ char (&kind_of(const u32&))[3];
__device__ char (&kind_of(const float&))[4];
#define CHECK_MEMBER(path, offset, kind)                                                                               \
    static_assert(__INTADDR__(&(*(Args*)0)path) == offset && sizeof(kind_of((*(Args*)0)path)) == kind,                 \
                  "the launcher has another Args" #path);

constexpr int MAX_WINDOW = 8;
constexpr int MAX_DECODE_ROWS = 64;
constexpr int STREAMS = 4;
constexpr float LOG2_E = 1.44269504f;

template <class T> __host__ __device__ constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> __host__ __device__ constexpr T most(T a, T b) { return a > b ? a : b; }
__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A buffer's rows are padded to 16 values.
__host__ __device__ constexpr int stride_of(int width) { return ceil_div(width, 16) * 16; }

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }

// In a tensor-core fragment, lanes come in eight quads of four.
DEVICE int quad_id() { return lane_id() / 4; }
DEVICE int in_quad() { return threadIdx.x % 4; }

DEVICE float negative_infinity() { return float_of(0xff800000); }

// For a factor that is known when compiling, and costs nothing where it is 1.
DEVICE float scaled(float x, float factor) { return factor == 1 ? x : x * factor; }

// Consecutive positions of one sequence.
struct Segment {
    int slot;
    int position;
    int first_row;
    int rows;
    int firm;   // rows that cannot be taken back
    int held;   // firm rows of the last segment, which recurrent states have yet to take
    int replay; // logged rows of the last segment that were accepted
};

// A decode batch. It lives in device memory, so that one graph serves every position.
struct Batch {
    Segment segments[MAX_DECODE_ROWS];
    u8 segment_of_row[MAX_DECODE_ROWS];
};

// Whose rows a kernel works on: those of a decode batch, or with no batch those of one chunk of a prompt.
struct Rows {
    const Batch* batch;
    Segment chunk;

    DEVICE Segment segment_of(int row) const { return batch ? batch->segments[batch->segment_of_row[row]] : chunk; }
};

// ---- Buffers hold f32. Attention multiplies f16.

struct f16 {
    u16 bits;
};

DEVICE float first_of(half2 pair) { return half_to_float(u16(pair)); }
DEVICE float second_of(half2 pair) { return half_to_float(u16(pair >> 16)); }
DEVICE void store_value(f16* to, float value) { to->bits = u16(make_half2(value, 0)); }

template <class T, int N> struct alignas(least(sizeof(T) * N, sizeof(uint4))) Packed {
    T items[N];
};

// Reads N consecutive values, an even number, with the widest loads.
template <int N> DEVICE void load_values(float (&values)[N], const float* from) {
    const auto packed = *reinterpret_cast<const Packed<float, N>*>(from);
    UNROLL for (int i = 0; i < N; i++)
        values[i] = packed.items[i];
}

template <int N> DEVICE void store_values(float* to, const float (&values)[N]) {
    Packed<float, N> packed;
    UNROLL for (int i = 0; i < N; i++)
        packed.items[i] = values[i];
    *reinterpret_cast<Packed<float, N>*>(to) = packed;
}

template <int N> DEVICE void store_values(f16* to, const float (&values)[N]) {
    Packed<half2, N / 2> packed;
    UNROLL for (int i = 0; i < N / 2; i++)
        packed.items[i] = make_half2(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Packed<half2, N / 2>*>(to) = packed;
}

// Bytes 0 and 1, or 2 and 3, of a word, less ZERO, as f16. A byte under the exponent 0x64 reads as 1024 + byte.
template <int ZERO> DEVICE half2 bytes_to_half2(u32 bytes, int pair) {
    return half2_sub(pick_bytes(bytes, 0x64646464, pair ? 0x4342 : 0x4140), (0x6400 + ZERO) * 0x10001u);
}

// ---- Sums and maxima over aligned runs of LANES lanes. Every lane gets the result.

template <int LANES = 32> DEVICE float lanes_sum(float value) {
    UNROLL for (int mask = 1; mask < LANES; mask *= 2)
        value += shuffle_xor(value, mask);
    return value;
}

template <int LANES = 32> DEVICE float lanes_max(float value) {
    UNROLL for (int mask = 1; mask < LANES; mask *= 2)
        value = fmaxf(value, shuffle_xor(value, mask));
    return value;
}

// The sum over a block of N warps. Nothing else may use `partial`.
template <int N> DEVICE float block_sum(float value, float (&partial)[N]) {
    value = lanes_sum(value);
    if (lane_id() == 0) partial[warp_id()] = value;
    __syncthreads();
    float sum = 0;
    UNROLL for (int i = 0; i < N; i++)
        sum += partial[i];
    return sum;
}

// The sum of the squares of N values in each lane of a warp.
template <int N> DEVICE float warp_squares(const float (&values)[N]) {
    float sum = 0;
    UNROLL for (int i = 0; i < N; i++)
        sum = fmaf(values[i], values[i], sum);
    return lanes_sum(sum);
}

// What an RMS norm multiplies a row by, given the `warp_squares` of each 128 of its values.
template <int ROW> DEVICE float rms_factor(const float* squares, float eps) {
    float sum = 0;
    UNROLL for (int i = 0; i < ceil_div(ROW, 128); i++)
        sum += squares[i];
    return 1 / sqrtf(sum / ROW + eps);
}

// Multiplies by the Hadamard matrix each run of LANES lanes that hold N values each.
template <int LANES, int N> DEVICE void hadamard(float (&values)[N]) {
    UNROLL for (int step = 1; step < N; step *= 2) {
        UNROLL for (int i = 0; i < N; i++) {
            if (i & step) continue;
            const float a = values[i], b = values[i + step];
            values[i] = a + b;
            values[i + step] = a - b;
        }
    }
    UNROLL for (int mask = 1; mask < LANES; mask *= 2) {
        UNROLL for (int i = 0; i < N; i++) {
            const float other = shuffle_xor(values[i], mask);
            values[i] = lane_id() & mask ? other - values[i] : values[i] + other;
        }
    }
    UNROLL for (int i = 0; i < N; i++)
        values[i] *= 1 / sqrtf(float(LANES * N));
}

// A place in a tile in shared memory, whose rows are cut into chunks of 16 bytes. Each eight chunks of all rows lie
// together, and are shuffled within a row, so that one chunk of eight rows lies in different banks.
template <int TILE_ROWS> DEVICE u8* swizzled(u8* tile, u32 row, u32 chunk) {
    return tile + (chunk / 8 * TILE_ROWS + row) * 128 + (chunk % 8 ^ row % 8) * 16;
}

// Asks L2 for a range, shared among `threads` threads.
DEVICE void prefetch_range(const void* start, int bytes, int thread, int threads) {
    NO_UNROLL for (int at = thread * 128; at < bytes; at += threads * 128)
        prefetch_l2(static_cast<const u8*>(start) + at);
}

// ---- The functions of `strata_ops::exact`, bit for bit.

DEVICE float exact_exp(float x) {
    x = x < -87.f ? -87.f : x > 87.f ? 87.f : x;
    const float n = rintf(x * LOG2_E);
    const float r = fmaf(n, 2.1219444e-4f, fmaf(n, -0.6933594f, x));
    const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
    float power = 1.f / 5040;
    UNROLL for (int i = 0; i < 7; i++)
        power = fmaf(power, r, taylor[i]);
    return power * float_of(u32(round_to_int(n) + 127) << 23);
}

DEVICE float exact_sigmoid(float x) { return 1 / (1 + exact_exp(-x)); }

DEVICE float exact_softplus(float x) {
    const float t = exact_exp(-fabsf(x)), s = t / (2 + t);
    const float series[] = {1.f / 11, 1.f / 9, 1.f / 7, 0.2f, 1.f / 3, 1.f};
    float sum = 1.f / 13;
    UNROLL for (int i = 0; i < 6; i++)
        sum = fmaf(sum, s * s, series[i]);
    return fmaf(s + s, sum, x > 0 ? x : 0);
}

// ---- Their quick forms, for what the CPU never has to match.

DEVICE float sigmoid(float x) { return fast_divide(1, 1 + fast_exp2(-LOG2_E * x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
