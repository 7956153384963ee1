// Small pieces that every kernel uses. A kernel is one source file, specialised by macros that the launcher defines.
// Its arguments are those of the CUDA kernel of the same name: member `a.b` is `arg_a_b`, and `a[i].b` is `arg_a_b(i)`.
// Contraction is off: every FMA is written out.
//
// THREADS; SUBGROUP, which is 8 to 64; FUSED: whether `fma` rounds once; DOTS: whether there are integer dot products;
// UNROLLS.

#define NO_UNROLL [[dont_unroll]]
#if UNROLLS
#define UNROLL [[unroll]]
#define PARTLY_UNROLL [[partial_count(4)]]
#else
#define UNROLL NO_UNROLL
#define PARTLY_UNROLL NO_UNROLL
#endif

layout(local_size_x = THREADS) in;

// Threads are numbered by subgroup, so that any aligned eight of them can shuffle.
#define THREAD int(gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID & 1023u)
#define BLOCK_X (int(gl_WorkGroupID.x) + first_block.x)
#define BLOCK_Y (int(gl_WorkGroupID.y) + first_block.y)
#define BLOCK_Z int(gl_WorkGroupID.z)

#define MAX_WINDOW 8
#define MAX_DECODE_ROWS 64
#define STREAMS 4
#define LOG2_E 1.44269504
#define NEGATIVE_INFINITY uintBitsToFloat(0xff800000u)
#define NEGATIVE_ZERO uintBitsToFloat(0x80000000u)

#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
// A buffer's rows are padded to 16 values.
#define STRIDE_OF(width) (CEIL_DIV(width, 16) * 16)

// ---- Memory is reached by address: `f32(address)` is the value there, to read or to write.

#define Address uint64_t
#define NULL 0ul

#define POINTER(Name, qualifier, type, bytes)                                                                          \
    layout(buffer_reference, std430, buffer_reference_align = bytes) qualifier buffer Name { type value; }
POINTER(ToU8, , uint8_t, 1);
POINTER(ToU16, , uint16_t, 2);
POINTER(ToI32, , int, 4);
POINTER(ToU32, , uint, 4);
POINTER(ToU32x2, , uvec2, 8);
POINTER(ToU32x4, , uvec4, 16);
POINTER(ToU64, , uint64_t, 8);
POINTER(ToU64x2, , u64vec2, 16);
POINTER(ToF32, , float, 4);
POINTER(ToF32x2, , vec2, 8);
POINTER(ToF32x4, , vec4, 16);
#define u8(address) ToU8(address).value
#define u16(address) ToU16(address).value
#define i32(address) ToI32(address).value
#define u32(address) ToU32(address).value
#define u32x2(address) ToU32x2(address).value
#define u32x4(address) ToU32x4(address).value
#define u64(address) ToU64(address).value
#define u64x2(address) ToU64x2(address).value
#define f32(address) ToF32(address).value
#define f32x2(address) ToF32x2(address).value
#define f32x4(address) ToF32x4(address).value

// The address of item `index`, which is not negative, in an array of items of `bytes` bytes.
Address item_at(Address start, int index, int bytes) { return start + uint64_t(uint(index)) * uint(bytes); }

// That of a value in rows of f32.
Address value_at(Address start, int row, int stride, int column) {
    return item_at(start, row, 4 * stride) + uint(4 * column);
}

// ---- Batches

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

#define SEGMENT(s) Segment(s##_slot, s##_position, s##_first_row, s##_rows, s##_firm, s##_held, s##_replay)

// A decode batch has room for a segment for each row, and then the number of each row's segment.
Segment batch_segment(Address batch, int index) {
    const Address at = batch + 28 * index;
    return Segment(i32(at), i32(at + 4), i32(at + 8), i32(at + 12), i32(at + 16), i32(at + 20), i32(at + 24));
}

#ifdef arg_rows_batch
// The rows are those of a decode batch or, with none, those of one chunk of a prompt.
Segment segment_at(int index) {
    return arg_rows_batch != NULL ? batch_segment(arg_rows_batch, index) : SEGMENT(arg_rows_chunk);
}

Segment segment_of(int row) {
    return segment_at(arg_rows_batch != NULL ? int(u8(arg_rows_batch + 28 * MAX_DECODE_ROWS + row)) : 0);
}
#endif

// ---- Numbers. Vulkan lets a division, a root and a conversion to f16 be inexact.

// These two round correctly where `fma` is fused, and no value on the way is subnormal.
float divide(float a, float b) {
#if FUSED
    const float rough = 1 / b, inverse = fma(fma(-b, rough, 1), rough, rough), first = a * inverse;
    const float second = fma(fma(-b, first, a), inverse, first), third = fma(fma(-b, second, a), inverse, second);
    return a == 0 || isnan(third) ? a * rough : third;
#else
    return a / b;
#endif
}

float root(float x) {
    const float rough = sqrt(x);
#if FUSED
    const float slope = 0.5 / rough, first = fma(fma(-rough, rough, x), slope, rough);
    return isnan(first) ? rough : fma(fma(-first, first, x), divide(0.5, first), first);
#else
    return rough;
#endif
}

// The nearest integer, ties to even, of a number below 2²². Adding 1.5 · 2²³ leaves it in the last bits. Not every
// driver's `roundEven` gets the ties right.
int nearest_int(float x) { return floatBitsToInt(x + 12582912.0) - 0x4b400000; }
ivec4 nearest_int(vec4 x) { return floatBitsToInt(x + 12582912.0) - 0x4b400000; }

// The nearest value that an f16 holds. What is too large stays at the largest.
float nearest_half(float x) {
    const uint bits = floatBitsToUint(abs(x) > 65504 ? 65504 : abs(x));
    const uint normal = (bits + 0xfffu + (bits >> 13 & 1u)) & ~0x1fffu;
    const float size =
        bits < 0x38800000u ? nearest_int(abs(x) * 16777216.0) * (1 / 16777216.0) : uintBitsToFloat(normal);
    return isnan(x) ? x : uintBitsToFloat(floatBitsToUint(size) | (floatBitsToUint(x) & 0x80000000u));
}

uint to_halves(vec2 x) { return packHalf2x16(vec2(nearest_half(x.x), nearest_half(x.y))); }
uvec2 to_halves(vec4 x) { return uvec2(to_halves(x.xy), to_halves(x.zw)); }
vec4 from_halves(uvec2 x) { return vec4(unpackHalf2x16(x.x), unpackHalf2x16(x.y)); }

vec4 signed_bytes(uint word) {
    const int w = int(word);
    return vec4(bitfieldExtract(w, 0, 8), bitfieldExtract(w, 8, 8), bitfieldExtract(w, 16, 8), w >> 24);
}

uint pack_bytes(ivec4 codes) {
    const uvec4 bytes = uvec4(codes & 255);
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

float add_products(vec4 a, vec4 b, float sum) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// A key that orders as the float does.
uint key_of(float x) {
    const uint bits = floatBitsToUint(x == 0 ? 0 : x);
    return bits >> 31 != 0 ? ~bits : bits | 1u << 31;
}

float float_of_key(uint key) { return uintBitsToFloat(key >> 31 != 0 ? key ^ 1u << 31 : ~key); }

// ---- The functions of `strata_ops::exact`, bit for bit.

float exact_exp(float x) {
    x = x < -87 ? -87 : x > 87 ? 87 : x;
    const float n = nearest_int(x * LOG2_E), r = fma(n, 2.1219444e-4, fma(n, -0.6933594, x));
    float power = fma(fma(fma(1.0 / 5040, r, 1.0 / 720), r, 1.0 / 120), r, 1.0 / 24);
    power = fma(fma(fma(fma(power, r, 1.0 / 6), r, 0.5), r, 1), r, 1);
    return power * intBitsToFloat((int(n) + 127) << 23);
}

float exact_sigmoid(float x) { return divide(1, 1 + exact_exp(-x)); }

float exact_softplus(float x) {
    const float t = exact_exp(-abs(x)), s = divide(t, 2 + t), square = s * s;
    float sum = fma(fma(fma(1.0 / 13, square, 1.0 / 11), square, 1.0 / 9), square, 1.0 / 7);
    sum = fma(fma(fma(sum, square, 0.2), square, 1.0 / 3), square, 1);
    return fma(s + s, sum, x > 0 ? x : 0);
}

// ---- Their quick forms, for what the CPU never has to match.

vec4 sigmoid(vec4 x) { return 1 / (1 + exp2(-LOG2_E * x)); }
float sigmoid(float x) { return sigmoid(vec4(x)).x; }
vec4 silu(vec4 x) { return x * sigmoid(x); }

// ---- The sum and the maximum over an aligned eight of threads, all of which call it and get it.

#define OVER_EIGHT(type, name, join)                                                                                   \
    type name(type x) {                                                                                                \
        UNROLL for (uint mask = 1; mask < 8; mask *= 2) {                                                              \
            const type y = subgroupShuffleXor(x, mask);                                                                \
            x = join;                                                                                                  \
        }                                                                                                              \
        return x;                                                                                                      \
    }
OVER_EIGHT(float, eight_sum, x + y)
OVER_EIGHT(vec2, eight_sum, x + y)
OVER_EIGHT(float, eight_max, max(x, y))
OVER_EIGHT(uint, eight_max, max(x, y))
