// How each weight type unpacks to small integers and scales. Every product is generic over these definitions.
//
// A thread takes group j (32 values) of four neighbouring rows of a tile (see `strata_ops::tile`), a row to each
// component of a vector. Elements are named by their byte offsets in the file's block. Word i of the signed codes holds
// values 4i to 4i + 3, and a weight in half h of the group is scale[h] · code + bias[h].
//
// USES_<type> for each type of the launch; QUANTIZED_TYPES and FLOAT_TYPES, their numbers; and as functions of a type,
// IS_FLOAT, HAS_BIAS, HAS_HALVES (a scale for each 16 values), BLOCK_GROUPS and BLOCK_BYTES.

#define TILE_ROWS 16
#define ONES 0x01010101u

POINTER(ToConstantU32, restrict readonly, uint, 4);
POINTER(ToConstantU32x2, restrict readonly, uvec2, 8);
POINTER(ToConstantU32x4, restrict readonly, uvec4, 16);

// The size of some columns of a tile.
uint tile_bytes(int type, int columns) {
    return IS_FLOAT(type) ? columns * BLOCK_BYTES(type) * TILE_ROWS
                          : columns / (32 * BLOCK_GROUPS(type)) * BLOCK_BYTES(type) * TILE_ROWS;
}

// Applies the affine map that follows a matrix's tiles to four of its results, from `first` on.
vec4 apply_affine(vec4 sums, int type, Address matrix, int outputs, int columns, int first) {
    const Address map = item_at(matrix, CEIL_DIV(outputs, TILE_ROWS), int(tile_bytes(type, columns)));
    return fma(sums, f32x4(map), f32x4(item_at(map + 16, first, 4)));
}

// ---- Floats: one column of two neighbouring rows, and of four.

vec2 widen(int type, uint pair) {
#if defined(USES_F16) && defined(USES_BF16)
    return type == F16 ? unpackHalf2x16(pair) : uintBitsToFloat(uvec2(pair << 16, pair & 0xffff0000u));
#elif defined(USES_F16)
    return unpackHalf2x16(pair);
#else
    return uintBitsToFloat(uvec2(pair << 16, pair & 0xffff0000u));
#endif
}

#ifdef USES_F32
#define IS_F32(type) (FLOAT_TYPES == 1 || type == F32)
#else
#define IS_F32(type) false
#endif

#if QUANTIZED_TYPES > 0

struct Group {
    uvec4 codes[8];
    vec4 scale[2];
    vec4 bias[2];
};

// The sixteen blocks at one place of a tile, and which four rows of them are wanted.
struct Block {
    Address start;
    uint quad;
};

// `base` may differ among threads, whereas `offset` is a constant.
uvec4 word(Block b, uint base, uint offset) {
    return ToConstantU32x4(b.start + (16 * base + 16 * b.quad) + 16 * offset).value;
}

uvec4 short_word(Block b, uint offset) {
    const uvec2 pairs = ToConstantU32x2(b.start + 8 * b.quad + 16 * offset).value;
    return uvec4(pairs.x & 0xffffu, pairs.x >> 16, pairs.y & 0xffffu, pairs.y >> 16);
}

vec4 half_word(Block b, uint offset) { return from_halves(ToConstantU32x2(b.start + 8 * b.quad + 16 * offset).value); }

vec4 halves_of(uvec4 bits) { return from_halves(bits.xz | bits.yw << 16); }
uvec4 byte_of(uvec4 words, uint index) { return words >> 8 * index & 255u; }
// The field of `bits` bits at `shift` in each byte.
uvec4 fields(uvec4 words, uint shift, uint bits) { return words >> shift & ((1u << bits) - 1) * ONES; }
// Takes `offset` from each byte. The 128 that is added first keeps borrows within a byte.
uvec4 centred(uvec4 bytes, uint offset) { return (bytes + (128 - offset) * ONES) ^ 128 * ONES; }
// Bit i of the low four goes to byte i.
uvec4 spread_bits(uvec4 bits) { return (bits & 15u) * 0x00204081u & ONES; }

// Negates byte i, which is not zero, where bit i is set.
uvec4 with_signs(uvec4 magnitudes, uvec4 bits) {
    const uvec4 negative = spread_bits(bits);
    return (magnitudes ^ negative * 255) + negative;
}

// Seven sign bits, and an eighth that makes their parity even.
uvec4 eight_signs(uvec4 bits) { return (bits & 127u) | uvec4(bitCount(bits & 127u) & 1) << 7; }

// The launcher's table has the grids of the IQ types, with two words for an entry of eight values, and the codes of
// each two nibbles of the types that look them up.
uvec4 look_up(uint table, uvec4 index) {
    const uvec4 at = 4 * (table + index);
    return uvec4(ToConstantU32(arg_codebooks + at.x).value, ToConstantU32(arg_codebooks + at.y).value,
                 ToConstantU32(arg_codebooks + at.z).value, ToConstantU32(arg_codebooks + at.w).value);
}

// The codes of a word's low nibbles, and of its high ones. An entry has the first in byte 0 and the second in byte 2.
void look_up_nibbles(uint table, uvec4 q, out uvec4 low, out uvec4 high) {
    const uvec4 first = look_up(table, byte_of(q, 0)) | look_up(table, byte_of(q, 1)) << 8;
    const uvec4 second = look_up(table, byte_of(q, 2)) | look_up(table, byte_of(q, 3)) << 8;
    low = (first & 0xffffu) | second << 16, high = first >> 16 | (second & 0xffff0000u);
}

vec4 odd_scale(vec4 d, uvec4 n) { return d * vec4(2 * n + 1); }

#define UNPACK(type) void unpack_##type(inout Group g, Block b, uint j)
#define WORDS UNROLL for (uint i = 0; i < 8; i++)
#define HALVES UNROLL for (uint h = 0; h < 2; h++)
// Of the types whose low nibbles are the first half of a group.
#define NIBBLES(offset) fields(word(b, 0, offset + i % 4 * 4), i / 4 * 4, 4)

// ---- Types with one scale and no offset for a long block

#ifdef USES_Q1_0
UNPACK(Q1_0) {
    WORDS g.codes[i] = centred(2 * spread_bits(word(b, 4 * j, 2) >> 4 * i), 1);
    g.scale[0] = half_word(b, 0);
}
#endif

#ifdef USES_TQ1_0
// One digit in base 3 of each byte of a word.
uvec4 digits(uvec4 words, uint place) {
    const uint pair = 0x00ff00ffu, power = place == 4 ? 81 : 0x1b090301u >> 8 * place & 255u;
    const uvec4 even = (words & pair) * power & pair, odd = (words >> 8 & pair) * power & pair;
    return (even * 3 >> 8 & 0x00030003u) | (odd * 3 & 0x03000300u);
}

UNPACK(TQ1_0) {
    WORDS {
        const bool is_last = j == 7 && i >= 4;
        const uvec4 q = word(b, j < 5 ? 4 * i : is_last ? 48 : 32 + i % 4 * 4, 0);
        g.codes[i] = centred(digits(q, j < 5 ? j : is_last ? i % 4 : 2 * (j - 5) + i / 4), 1);
    }
    g.scale[0] = half_word(b, 52);
}
#endif

#ifdef USES_TQ2_0
UNPACK(TQ2_0) {
    WORDS g.codes[i] = centred(fields(word(b, j / 4 * 32, 4 * i), j % 4 * 2, 2), 1);
    g.scale[0] = half_word(b, 64);
}
#endif

// ---- Blocks of 32 and 64

#ifdef USES_Q8_0
UNPACK(Q8_0) {
    WORDS g.codes[i] = word(b, 0, 2 + 4 * i);
    g.scale[0] = half_word(b, 0);
}
#endif

#ifdef USES_Q4_0
UNPACK(Q4_0) {
    WORDS g.codes[i] = centred(NIBBLES(2), 8);
    g.scale[0] = half_word(b, 0);
}
#endif

#ifdef USES_Q4_1
UNPACK(Q4_1) {
    WORDS g.codes[i] = NIBBLES(4);
    g.scale[0] = half_word(b, 0), g.bias[0] = half_word(b, 2);
}
#endif

#ifdef USES_Q5_0
UNPACK(Q5_0) {
    WORDS g.codes[i] = centred(NIBBLES(6) | spread_bits(word(b, 0, 2) >> 4 * i) << 4, 16);
    g.scale[0] = half_word(b, 0);
}
#endif

#ifdef USES_Q5_1
UNPACK(Q5_1) {
    WORDS g.codes[i] = NIBBLES(8) | spread_bits(word(b, 0, 4) >> 4 * i) << 4;
    g.scale[0] = half_word(b, 0), g.bias[0] = half_word(b, 2);
}
#endif

#ifdef USES_Q2_0
UNPACK(Q2_0) {
    WORDS {
        const uvec4 q = byte_of(word(b, 8 * j, 2 + i / 4 * 4), i % 4), nibbles = q | q << 12;
        g.codes[i] = centred(fields(nibbles | nibbles << 6, 0, 2), 1);
    }
    g.scale[0] = half_word(b, 0);
}
#endif

#ifdef USES_IQ4_NL
UNPACK(IQ4_NL) {
    UNROLL for (uint i = 0; i < 4; i++)
        look_up_nibbles(IQ4_CODES, word(b, 0, 2 + 4 * i), g.codes[i], g.codes[4 + i]);
    g.scale[0] = half_word(b, 0);
}
#endif

#ifdef USES_MXFP4
UNPACK(MXFP4) {
    UNROLL for (uint i = 0; i < 4; i++)
        look_up_nibbles(FP4_CODES, word(b, 0, 1 + 4 * i), g.codes[i], g.codes[4 + i]);
    const uvec4 e = uvec4(ToConstantU32(b.start + 4 * b.quad).value) >> uvec4(0, 8, 16, 24) & 255u;
    g.scale[0] = uintBitsToFloat(mix((e - 1) << 23, uvec4(0x00200000) << (e & 1u), lessThan(e, uvec4(2))));
}
#endif

#ifdef USES_NVFP4
UNPACK(NVFP4) {
    UNROLL for (uint i = 0; i < 4; i++)
        look_up_nibbles(FP4_CODES, word(b, 16 * j, 4 + 4 * i), g.codes[i / 2 * 4 + i % 2],
                        g.codes[i / 2 * 4 + i % 2 + 2]);
    HALVES {
        // An E4M3 number's bits, placed in an f16, read as 1/256 of its value. The table's integers are doubled.
        const uvec4 e4m3 = byte_of(word(b, 0, 0), 2 * j + h);
        g.scale[h] = mix(halves_of((e4m3 & 127u) << 7) * 128, vec4(0), equal(e4m3, uvec4(127)));
    }
}
#endif

// ---- The K types

#ifdef USES_Q2_K
UNPACK(Q2_K) {
    WORDS g.codes[i] = fields(word(b, j / 4 * 32, 16 + 4 * i), j % 4 * 2, 2);
    HALVES {
        const uvec4 pair = byte_of(word(b, j / 2 * 4, 0), j % 2 * 2 + h);
        g.scale[h] = half_word(b, 80) * vec4(pair & 15u), g.bias[h] = -half_word(b, 82) * vec4(pair >> 4);
    }
}
#endif

#ifdef USES_Q3_K
UNPACK(Q3_K) {
    WORDS {
        const uvec4 low = fields(word(b, j / 4 * 32, 32 + 4 * i), j % 4 * 2, 2);
        g.codes[i] = centred(low | fields(word(b, 0, 4 * i), j, 1) << 2, 4);
    }
    const uvec4 scales = fields(word(b, j / 2 % 2 * 4, 96), j / 4 * 4, 4) | fields(word(b, 0, 104), j / 2 * 2, 2) << 4;
    HALVES g.scale[h] = half_word(b, 108) * vec4(ivec4(byte_of(scales, j % 2 * 2 + h)) - 32);
}
#endif

// The header of Q4_K and Q5_K: two f16, then eight 6-bit scales and as many minima.
void read_k_header(inout Group g, Block b, uint j) {
    const uvec4 first = byte_of(word(b, 0, 4), j % 4), second = byte_of(word(b, 0, 8), j % 4);
    const uvec4 third = byte_of(word(b, 0, 12), j % 4);
    g.scale[0] = half_word(b, 0) * vec4(mix((third & 15u) | first >> 6 << 4, first & 63u, bvec4(j < 4)));
    g.bias[0] = -half_word(b, 2) * vec4(mix(third >> 4 | second >> 6 << 4, second & 63u, bvec4(j < 4)));
}

#ifdef USES_Q4_K
UNPACK(Q4_K) {
    WORDS g.codes[i] = fields(word(b, j / 2 * 32, 16 + 4 * i), j % 2 * 4, 4);
    read_k_header(g, b, j);
}
#endif

#ifdef USES_Q5_K
UNPACK(Q5_K) {
    WORDS
        g.codes[i] = fields(word(b, j / 2 * 32, 48 + 4 * i), j % 2 * 4, 4) | fields(word(b, 0, 16 + 4 * i), j, 1) << 4;
    read_k_header(g, b, j);
}
#endif

#ifdef USES_Q6_K
UNPACK(Q6_K) {
    WORDS {
        const uvec4 low = fields(word(b, j / 4 * 64 + j % 2 * 32, 4 * i), j / 2 % 2 * 4, 4);
        g.codes[i] = centred(low | fields(word(b, j / 4 * 32, 128 + 4 * i), j % 4 * 2, 2) << 4, 32);
    }
    const ivec4 scales = ivec4(word(b, j / 2 * 4, 192));
    HALVES g.scale[h] = half_word(b, 208) * vec4(bitfieldExtract(scales, int(j % 2 * 16 + 8 * h), 8));
}
#endif

// ---- The IQ types. Word i of the codes is a half of octet i / 2.

#ifdef USES_IQ4_XS
UNPACK(IQ4_XS) {
    UNROLL for (uint i = 0; i < 4; i++)
        look_up_nibbles(IQ4_CODES, word(b, 16 * j, 8 + 4 * i), g.codes[i], g.codes[4 + i]);
    const uvec4 scale = (word(b, 0, 4) >> 4 * j & 15u) | (short_word(b, 2) >> 2 * j & 3u) << 4;
    g.scale[0] = half_word(b, 0) * vec4(ivec4(scale) - 32);
}
#endif

#ifdef USES_IQ2_XXS
UNPACK(IQ2_XXS) {
    const uvec4 entries = word(b, 8 * j, 2), signs = word(b, 8 * j, 6);
    WORDS {
        const uvec4 magnitudes = look_up(IQ2_XXS_GRID, 2 * byte_of(entries, i / 2) + i % 2);
        g.codes[i] = with_signs(magnitudes, eight_signs(signs >> 7 * (i / 2)) >> i % 2 * 4);
    }
    g.scale[0] = odd_scale(half_word(b, 0) * 0.125, signs >> 28);
}
#endif

#ifdef USES_IQ2_XS
UNPACK(IQ2_XS) {
    WORDS {
        const uvec4 entry = word(b, 8 * j, 2 + i / 4 * 4) >> i / 2 % 2 * 16;
        g.codes[i] = with_signs(look_up(IQ2_XS_GRID, 2 * (entry & 511u) + i % 2), eight_signs(entry >> 9) >> i % 2 * 4);
    }
    HALVES g.scale[h] = odd_scale(half_word(b, 0) * 0.125, byte_of(word(b, j / 4 * 4, 66), j % 4) >> 4 * h & 15u);
}
#endif

#ifdef USES_IQ2_S
UNPACK(IQ2_S) {
    const uvec4 entries = word(b, 4 * j, 2), signs = word(b, 4 * j, 34), high = byte_of(word(b, j / 4 * 4, 66), j % 4);
    WORDS {
        const uvec4 entry = byte_of(entries, i / 2) | (high >> i / 2 * 2 & 3u) << 8;
        g.codes[i] = with_signs(look_up(IQ2_S_GRID, 2 * entry + i % 2), signs >> 4 * i);
    }
    HALVES g.scale[h] = odd_scale(half_word(b, 0) * 0.125, byte_of(word(b, j / 4 * 4, 74), j % 4) >> 4 * h & 15u);
}
#endif

#ifdef USES_IQ3_XXS
UNPACK(IQ3_XXS) {
    const uvec4 signs = word(b, 4 * j, 66);
    WORDS {
        const uvec4 magnitudes = look_up(IQ3_XXS_GRID, byte_of(word(b, 8 * j, 2 + i / 4 * 4), i % 4));
        g.codes[i] = with_signs(magnitudes, eight_signs(signs >> 7 * (i / 2)) >> i % 2 * 4);
    }
    g.scale[0] = odd_scale(half_word(b, 0) * 0.25, signs >> 28);
}
#endif

#ifdef USES_IQ3_S
UNPACK(IQ3_S) {
    const uvec4 high = byte_of(word(b, j / 4 * 4, 66), j % 4), signs = word(b, 4 * j, 74);
    WORDS {
        const uvec4 entry = byte_of(word(b, 8 * j, 2 + i / 4 * 4), i % 4) | (high >> i & 1u) << 8;
        g.codes[i] = with_signs(look_up(IQ3_S_GRID, entry), signs >> 4 * i);
    }
    g.scale[0] = odd_scale(half_word(b, 0), word(b, 0, 106) >> 4 * j & 15u);
}
#endif

#if defined(USES_IQ1_S) || defined(USES_IQ1_M)
// 8 · grid ± 1, for four grid values in -1, 0 and 1. `minus` is 0 or 1.
uvec4 iq1_codes(uvec4 entry, uint i, uvec4 minus) {
    const uvec4 eightfold = (look_up(IQ1_GRID, 2 * entry + i % 2) << 3 & 0xf8u * ONES) ^ 128 * ONES;
    return (eightfold + ONES - 2 * ONES * minus) ^ 128 * ONES;
}
#endif

#ifdef USES_IQ1_S
UNPACK(IQ1_S) {
    const uvec4 entries = word(b, 4 * j, 2), high = word(b, j / 2 * 4, 34) >> j % 2 * 16;
    WORDS g.codes[i] = iq1_codes(byte_of(entries, i / 2) | (high >> i / 2 * 3 & 7u) << 8, i, high >> 15 & 1u);
    g.scale[0] = odd_scale(half_word(b, 0) * 0.125, high >> 12 & 7u);
}
#endif

#ifdef USES_IQ1_M
UNPACK(IQ1_M) {
    const uvec4 entries = word(b, 4 * j, 0), high = word(b, j / 2 * 4, 32) >> j % 2 * 16;
    WORDS {
        const uvec4 nibble = high >> i / 2 * 4;
        g.codes[i] = iq1_codes(byte_of(entries, i / 2) | (nibble & 7u) << 8, i, nibble >> 3 & 1u);
    }
    // The f16 scale lies in the top nibbles of the four 16-bit words of small scales.
    const uvec4 x = word(b, 0, 48), y = word(b, 0, 52), scales = (j < 4 ? x : y) >> (j / 2 % 2 * 16 + j % 2 * 6);
    const vec4 d = halves_of((x >> 12 & 15u) | x >> 28 << 4 | (y >> 4 & 0xf00u) | y >> 28 << 12) * 0.125;
    HALVES g.scale[h] = odd_scale(d, scales >> 3 * h & 7u);
}
#endif

// One group of a tile's rows 4 · quad to 4 · quad + 3. Only a type with halves sets the second scale.
Group unpack(int type, Address tile, uint group, uint quad) {
    Group g;
    WORDS g.codes[i] = uvec4(0);
    HALVES g.scale[h] = g.bias[h] = vec4(0);
#define TRY_TYPE(name, function)                                                                                       \
    if (QUANTIZED_TYPES == 1 || type == name)                                                                          \
        function(g, Block(tile + group / BLOCK_GROUPS(name) * BLOCK_BYTES(name) * TILE_ROWS, quad),                    \
                 group % BLOCK_GROUPS(name));
    EACH_QUANTIZED_TYPE(TRY_TYPE)
    return g;
}

// ---- Exact sums of products of codes. Without the instruction for it, they are made in f32.

#if DOTS
#define Dot int
Dot add_dot(uint a, uint b, Dot sum) { return sum + dotPacked4x8EXT(int(a), int(b)); }
#else
#define Dot float
Dot add_dot(uint a, uint b, Dot sum) { return add_products(signed_bytes(a), signed_bytes(b), sum); }
#endif

#endif
