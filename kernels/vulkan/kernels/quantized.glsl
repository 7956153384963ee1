// Activations as int8, which products with quantized weights take. The kernel that makes an activation writes this form
// beside the floats.
//
// A span has 256 codes, and then for each of its groups the scale, and scale · Σ codes of the whole and of each half.

#define SPAN 256
#define SPAN_GROUPS 8
#define SPAN_BYTES 384

// A buffer that a product may read. Each form is null if nothing reads it.
struct Activations {
    Address values;
    Address spans;
};

#define ACTIVATIONS(a) Activations(a##_values, a##_spans)

Address span_at(Address spans, int row, int width, int span) {
    return item_at(spans, row * CEIL_DIV(width, SPAN) + span, SPAN_BYTES);
}

// Eight threads call it together, with a group's values. Those that are not `real` store nothing. The int8 form is
// `strata_ops::exact::quantize`.
void store_activations(Activations to, int row, int width, int column, vec4 x, bool real) {
    if (real && to.values != NULL) f32x4(value_at(to.values, row, STRIDE_OF(width), column)) = x;
    if (to.spans == NULL) return;
    // Magnitudes are compared as integers, so that a NaN wins and reaches the result.
    const uvec4 bits = floatBitsToUint(x) & 0x7fffffffu;
    const float largest = uintBitsToFloat(eight_max(max(max(bits.x, bits.y), max(bits.z, bits.w))));
    const float inverse = largest > 1e-30 ? divide(127, largest) : 0, scale = divide(largest, 127);
    const ivec4 codes = nearest_int(x * inverse);
    int own = codes.x + codes.y + codes.z + codes.w;
    own += subgroupShuffleXor(own, 1);
    own += subgroupShuffleXor(own, 2);
    const int other = subgroupShuffleXor(own, 4);
    if (!real) return;
    const Address span = span_at(to.spans, row, width, column / SPAN);
    u32(span + column % SPAN) = pack_bytes(codes);
    if (column % 32 == 0) f32x4(span + (SPAN + column % SPAN / 2)) = vec4(scale, scale * vec3(own + other, own, other));
}
