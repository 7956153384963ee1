// Activations as int8, which products with quantized weights take. The kernel that makes an activation writes
// this form beside the floats, so that it is worked out once and not in every block of the product.
#pragma once
#include "common.cuh"

constexpr int SPAN = 256;
constexpr int SPAN_GROUPS = SPAN / 32;

struct alignas(16) QuantizedSpan {
    u32 codes[SPAN_GROUPS][8];
    float scales[SPAN_GROUPS];
    float sums[SPAN_GROUPS]; // scale · Σ codes
    float half_sums[2 * SPAN_GROUPS];
};

// `strata_ops::exact::quantize`, by a whole warp in which each lane has N consecutive values of a row. `row` is null in
// the lanes that lie beyond its end.
template <int N> DEVICE void store_quantized(QuantizedSpan* row, u32 column, const float (&x)[N]) {
    // Magnitudes are compared as integers, so that a NaN wins and reaches the result.
    u32 bits = 0;
    UNROLL for (int i = 0; i < N; i++)
        bits = most(bits, bits_of(x[i]) & 0x7fffffff);
    if (N == 1) bits = warp_max(bits);
    UNROLL for (int mask = 1; N > 1 && mask < 32 / N; mask *= 2)
        bits = most(bits, shuffle_xor(bits, mask));
    const float largest = float_of(bits), inverse = largest > 1e-30f ? 127 / largest : 0, scale = largest / 127;
    Packed<signed char, N> codes;
    int half_sum = 0;
    UNROLL for (int i = 0; i < N; i++)
        half_sum += codes.items[i] = round_to_int(x[i] * inverse);
    UNROLL for (int mask = 1; mask < 16 / N; mask *= 2)
        half_sum += shuffle_xor(half_sum, mask);
    const int sum = half_sum + shuffle_xor(half_sum, 16 / N);
    if (!row) return;
    QuantizedSpan& span = row[column / SPAN];
    const u32 group = column % SPAN / 32, k = column % 32;
    *reinterpret_cast<Packed<signed char, N>*>(reinterpret_cast<u8*>(span.codes[group]) + k) = codes;
    if (k % 16 == 0) span.half_sums[2 * group + k / 16] = scale * float(half_sum);
    if (k == 0) span.scales[group] = scale, span.sums[group] = scale * float(sum);
}

// A buffer that a product may read. Each form is null if nothing reads it.
struct Activations {
    float* values;
    QuantizedSpan* spans;

    // A whole warp calls it, and the lanes that are not `real` store nothing.
    template <int N> DEVICE void store(int row, int width, int column, const float (&x)[N], bool real = true) const {
        if (real && values) store_values(values + u64(row) * stride_of(width) + column, x);
        if (spans) store_quantized(real ? spans + u64(row) * ceil_div(width, SPAN) : nullptr, column, x);
    }
};
