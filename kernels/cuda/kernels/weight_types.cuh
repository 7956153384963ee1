// How each weight type unpacks to small integers and scales. Every product is generic over these definitions.
//
// `unpack(block, j, t)` reads group j (32 values) of one row's block, by the byte offsets of the file's format. It
// gives two words of signed codes: word h holds values 16h + 4t to 16h + 4t + 3. A weight is scale[h] · code + bias[h].
// Which elements it reads may depend on j and t alone, and how many on nothing: see `Fetched`.
#pragma once
#include "codebooks.cuh"
#include "common.cuh"

struct Group {
    u32 codes[2];
    float scale[2];
    float bias[2];
};

// RUN is the number of values that share a scale.
template <int BLOCK_, int BYTES_, int RUN_ = 32, bool BIAS_ = false> struct Quantized {
    static constexpr int BLOCK = BLOCK_, BYTES = BYTES_, RUN = RUN_;
    static constexpr bool BIAS = BIAS_, FLOAT = false;
};

#define UNPACK template <class Block> static DEVICE Group unpack(Block& block, int j, int t)
#define HALVES UNROLL for (int h = 0; h < 2; h++)

constexpr u32 ONES = 0x01010101;

DEVICE u32 byte_of(u32 word, int index) { return (word >> 8 * index) & 255; }

// The exact product of an f16 with byte `index` of a word. A byte under the exponent 0x4b reads as 2²³ + byte.
DEVICE float times_byte(float d, u32 word, int index) {
    return fmaf(float_of(pick_bytes(word, 0x4b000000, 0x7650 + index)), d, -0x1p23f * d);
}

// The field of BITS bits at `shift` in each byte.
template <int BITS> DEVICE u32 fields(u32 word, int shift) { return (word >> shift) & ((1 << BITS) - 1) * ONES; }

// Takes OFFSET from each byte. The 128 that is added first keeps borrows within a byte.
template <int OFFSET> DEVICE u32 centred(u32 bytes) { return (bytes + (128 - OFFSET) * ONES) ^ 128 * ONES; }

// Bit i of the low four goes to byte i.
DEVICE u32 spread_bits(u32 bits) { return (bits & 15) * 0x00204081 & ONES; }

// Negates byte i, which is not zero, where bit i is set.
DEVICE u32 with_signs(u32 magnitudes, u32 bits) {
    const u32 negative = spread_bits(bits);
    return (magnitudes ^ negative * 255) + negative;
}

// Seven sign bits, and an eighth that makes their parity even.
DEVICE u32 eight_signs(u32 bits) { return (bits & 127) | (count_ones(bits & 127) & 1) << 7; }

DEVICE Group one_scale(u32 low, u32 high, float scale, float bias = 0) {
    return {{low, high}, {scale, scale}, {bias, bias}};
}

// Looks the eight nibbles of a word up in a table of 16 bytes. They select as they lie, and are sorted afterwards: the
// low ones into the first word of codes, and the high ones into the second.
template <u32 A, u32 B, u32 C, u32 D> DEVICE Group look_up(u32 nibbles, float scale) {
    const u32 within = nibbles & 0x77777777, which = 0x32103210 | (nibbles >> 1 & 0x44444444);
    u32 four[2];
    HALVES
        four[h] = pick_bytes(pick_bytes(A, B, within >> 16 * h), pick_bytes(C, D, within >> 16 * h), which >> 16 * h);
    return one_scale(pick_bytes(four[0], four[1], 0x6420), pick_bytes(four[0], four[1], 0x7531), scale);
}

DEVICE Group iq4_group(u32 q, float scale) { return look_up<0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535>(q, scale); }
DEVICE Group fp4_group(u32 q, float scale) { return look_up<0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc>(q, scale); }
DEVICE u32 grid_word(const u32* grid, u32 index) { return load_constant<u32>(grid + index); }

// ---- Types with one scale and no offset for a long block

struct Q1_0 : Quantized<128, 18> {
    UNPACK {
        const u32 signs = block.word(2 + 4 * j) >> 4 * t;
        return one_scale(centred<1>(2 * spread_bits(signs)), centred<1>(2 * spread_bits(signs >> 16)), block.half(0));
    }
};

// One digit in base 3 of each byte of a word.
DEVICE u32 digits(u32 word, int place) {
    constexpr u32 PAIR = 0x00ff00ff;
    const u32 power = pick_bytes(0x1b090301, 81, 0x5550 + place);
    const u32 even = (word & PAIR) * power & PAIR, odd = (word >> 8 & PAIR) * power & PAIR;
    return (even * 3 >> 8 & 0x00030003) | (odd * 3 & 0x03000300);
}

struct TQ1_0 : Quantized<256, 54> {
    UNPACK {
        u32 codes[2];
        HALVES {
            const bool is_last = j == 7 && h == 1;
            const u32 word = block.word(j < 5 ? 16 * h + 4 * t : is_last ? 48 : 32 + 4 * t);
            codes[h] = centred<1>(digits(word, j < 5 ? j : is_last ? t : 2 * (j - 5) + h));
        }
        return one_scale(codes[0], codes[1], block.half(52));
    }
};

struct TQ2_0 : Quantized<256, 66> {
    UNPACK {
        u32 codes[2];
        HALVES codes[h] = centred<1>(fields<2>(block.word(j / 4 * 32 + 16 * h + 4 * t), j % 4 * 2));
        return one_scale(codes[0], codes[1], block.half(64));
    }
};

// ---- Blocks of 32 and 64

struct Q8_0 : Quantized<32, 34> {
    UNPACK {
        const u32 low = block.word(2 + 4 * t), high = block.word(18 + 4 * t);
        return one_scale(low, high, block.half(0));
    }
};

struct Q4_0 : Quantized<32, 18> {
    UNPACK {
        const u32 q = block.word(2 + 4 * t);
        return one_scale(centred<8>(fields<4>(q, 0)), centred<8>(fields<4>(q, 4)), block.half(0));
    }
};

struct Q4_1 : Quantized<32, 20, 32, true> {
    UNPACK {
        const u32 q = block.word(4 + 4 * t);
        const float d = block.half(0);
        return one_scale(fields<4>(q, 0), fields<4>(q, 4), d, block.half(2));
    }
};

DEVICE u32 five_bits(u32 q, u32 fifth, int h, int t) {
    return fields<4>(q, 4 * h) | spread_bits(fifth >> (16 * h + 4 * t)) << 4;
}

struct Q5_0 : Quantized<32, 22> {
    UNPACK {
        const u32 fifth = block.word(2), q = block.word(6 + 4 * t);
        return one_scale(centred<16>(five_bits(q, fifth, 0, t)), centred<16>(five_bits(q, fifth, 1, t)), block.half(0));
    }
};

struct Q5_1 : Quantized<32, 24, 32, true> {
    UNPACK {
        const u32 fifth = block.word(4), q = block.word(8 + 4 * t);
        const float d = block.half(0);
        return one_scale(five_bits(q, fifth, 0, t), five_bits(q, fifth, 1, t), d, block.half(2));
    }
};

struct Q2_0 : Quantized<64, 18> {
    UNPACK {
        u32 codes[2];
        HALVES {
            const u32 q = byte_of(block.word(2 + 8 * j + 4 * h), t), nibbles = q | q << 12;
            codes[h] = centred<1>(fields<2>(nibbles | nibbles << 6, 0));
        }
        return one_scale(codes[0], codes[1], block.half(0));
    }
};

struct IQ4_NL : Quantized<32, 18> {
    UNPACK {
        const u32 q = block.word(2 + 4 * t);
        return iq4_group(q, block.half(0));
    }
};

struct MXFP4 : Quantized<32, 17> {
    UNPACK {
        const u32 e = block.byte(0), q = block.word(1 + 4 * t);
        const float scale = float_of(e < 2 ? 0x00200000 << e : (e - 1) << 23);
        return fp4_group(q, scale);
    }
};

struct NVFP4 : Quantized<64, 36, 16> {
    UNPACK {
        const u32 scales = block.word(0);
        Group group = {};
        HALVES {
            group.codes[h] = fp4_group(block.word(4 + 16 * j + 8 * h + 4 * (t % 2)) >> t / 2 * 4, 0).codes[0];
            // An E4M3 number's bits, placed in an f16, read as 1/256 of its value. The table's integers are doubled.
            const u32 e4m3 = byte_of(scales, 2 * j + h);
            group.scale[h] = e4m3 == 127 ? 0 : half_to_float(u16((e4m3 & 127) << 7)) * 128;
        }
        return group;
    }
};

// ---- The K types

struct Q2_K : Quantized<256, 84, 16, true> {
    UNPACK {
        const u32 scales = block.word(j / 2 * 4);
        const float d = block.half(80), minimum = block.half(82);
        Group group;
        HALVES {
            group.codes[h] = fields<2>(block.word(16 + j / 4 * 32 + 16 * h + 4 * t), j % 4 * 2);
            const u32 pair = byte_of(scales, j % 2 * 2 + h);
            group.scale[h] = d * float(pair & 15);
            group.bias[h] = -minimum * float(pair >> 4);
        }
        return group;
    }
};

struct Q3_K : Quantized<256, 110, 16> {
    UNPACK {
        const u32 low = block.word(96 + j / 2 % 2 * 4), high = block.word(104);
        const u32 scales = fields<4>(low, j / 4 * 4) | fields<2>(high, j / 2 * 2) << 4;
        const float d = block.half(108);
        Group group = {};
        HALVES {
            const u32 third = block.word(16 * h + 4 * t), q = block.word(32 + j / 4 * 32 + 16 * h + 4 * t);
            group.codes[h] = centred<4>(fields<2>(q, j % 4 * 2) | fields<1>(third, j) << 2);
            group.scale[h] = d * float(int(byte_of(scales, j % 2 * 2 + h)) - 32);
        }
        return group;
    }
};

// The header of Q4_K and Q5_K: two f16, then eight 6-bit scales and as many minima.
template <class Block> DEVICE Group with_k_header(Block& block, int j, u32 low, u32 high) {
    const float d = block.half(0), minimum = block.half(2);
    const u32 a = block.word(4), b = block.word(8), c = block.word(12);
    const u32 scales = j < 4 ? fields<6>(a, 0) : fields<4>(c, 0) | fields<2>(a, 6) << 4;
    const u32 minima = j < 4 ? fields<6>(b, 0) : fields<4>(c, 4) | fields<2>(b, 6) << 4;
    return one_scale(low, high, times_byte(d, scales, j % 4), times_byte(-minimum, minima, j % 4));
}

struct Q4_K : Quantized<256, 144, 32, true> {
    UNPACK {
        u32 codes[2];
        HALVES codes[h] = fields<4>(block.word(16 + j / 2 * 32 + 16 * h + 4 * t), j % 2 * 4);
        return with_k_header(block, j, codes[0], codes[1]);
    }
};

struct Q5_K : Quantized<256, 176, 32, true> {
    UNPACK {
        u32 codes[2];
        HALVES {
            const u32 fifth = block.word(16 + 16 * h + 4 * t), q = block.word(48 + j / 2 * 32 + 16 * h + 4 * t);
            codes[h] = fields<4>(q, j % 2 * 4) | fields<1>(fifth, j) << 4;
        }
        return with_k_header(block, j, codes[0], codes[1]);
    }
};

struct Q6_K : Quantized<256, 210, 16> {
    UNPACK {
        const u32 scales = block.word(192 + j / 2 * 4);
        const float d = block.half(208);
        Group group = {};
        HALVES {
            const u32 low = block.word(j / 4 * 64 + j % 2 * 32 + 16 * h + 4 * t);
            const u32 high = block.word(128 + j / 4 * 32 + 16 * h + 4 * t);
            group.codes[h] = centred<32>(fields<4>(low, j / 2 % 2 * 4) | fields<2>(high, j % 4 * 2) << 4);
            group.scale[h] = d * float((signed char)byte_of(scales, j % 2 * 2 + h));
        }
        return group;
    }
};

// ---- The IQ types. A grid entry of eight values is two words; this thread's is in octet 2h + t / 2 of the group.

struct IQ4_XS : Quantized<256, 136> {
    UNPACK {
        const u32 high = block.short_word(2), low = block.word(4), q = block.word(8 + 16 * j + 4 * t);
        const int scale = int((low >> 4 * j & 15) | (high >> 2 * j & 3) << 4) - 32;
        return iq4_group(q, block.half(0) * float(scale));
    }
};

DEVICE float odd_scale(float d, u32 n) { return d * float(2 * n + 1); }

struct IQ2_XXS : Quantized<256, 66> {
    UNPACK {
        const u32 entries = block.word(2 + 8 * j), signs = block.word(6 + 8 * j);
        u32 codes[2];
        HALVES {
            const int octet = 2 * h + t / 2;
            const u32 magnitudes = grid_word(IQ2_XXS_GRID, 2 * byte_of(entries, octet) + t % 2);
            codes[h] = with_signs(magnitudes, eight_signs(signs >> 7 * octet) >> t % 2 * 4);
        }
        return one_scale(codes[0], codes[1], odd_scale(block.half(0) * 0.125f, signs >> 28));
    }
};

struct IQ2_XS : Quantized<256, 74, 16> {
    UNPACK {
        const float d = block.half(0) * 0.125f;
        const u32 scales = byte_of(block.word(66 + j / 4 * 4), j % 4);
        Group group = {};
        HALVES {
            const u32 entry = block.word(2 + 8 * j + 4 * h) >> t / 2 * 16;
            const u32 magnitudes = grid_word(IQ2_XS_GRID, 2 * (entry & 511) + t % 2);
            group.codes[h] = with_signs(magnitudes, eight_signs(entry >> 9) >> t % 2 * 4);
            group.scale[h] = odd_scale(d, scales >> 4 * h & 15);
        }
        return group;
    }
};

struct IQ2_S : Quantized<256, 82, 16> {
    UNPACK {
        const float d = block.half(0) * 0.125f;
        const u32 entries = block.word(2 + 4 * j), signs = block.word(34 + 4 * j);
        const u32 high = byte_of(block.word(66 + j / 4 * 4), j % 4),
                  scales = byte_of(block.word(74 + j / 4 * 4), j % 4);
        Group group = {};
        HALVES {
            const int octet = 2 * h + t / 2;
            const u32 entry = byte_of(entries, octet) | (high >> 2 * octet & 3) << 8;
            group.codes[h] = with_signs(grid_word(IQ2_S_GRID, 2 * entry + t % 2), signs >> (16 * h + 4 * t));
            group.scale[h] = odd_scale(d, scales >> 4 * h & 15);
        }
        return group;
    }
};

struct IQ3_XXS : Quantized<256, 98> {
    UNPACK {
        const u32 signs = block.word(66 + 4 * j);
        u32 codes[2];
        HALVES {
            const u32 magnitudes = grid_word(IQ3_XXS_GRID, byte_of(block.word(2 + 8 * j + 4 * h), t));
            codes[h] = with_signs(magnitudes, eight_signs(signs >> 7 * (2 * h + t / 2)) >> t % 2 * 4);
        }
        return one_scale(codes[0], codes[1], odd_scale(block.half(0) * 0.25f, signs >> 28));
    }
};

struct IQ3_S : Quantized<256, 110> {
    UNPACK {
        const u32 high = byte_of(block.word(66 + j / 4 * 4), j % 4), signs = block.word(74 + 4 * j);
        const u32 scales = block.word(106);
        u32 codes[2];
        HALVES {
            const u32 entry = byte_of(block.word(2 + 8 * j + 4 * h), t) | (high >> (4 * h + t) & 1) << 8;
            codes[h] = with_signs(grid_word(IQ3_S_GRID, entry), signs >> (16 * h + 4 * t));
        }
        return one_scale(codes[0], codes[1], odd_scale(block.half(0), scales >> 4 * j & 15));
    }
};

// 8 · grid ± 1, for four grid values in -1, 0 and 1.
DEVICE u32 iq1_codes(u32 entry, int t, bool minus) {
    const u32 eightfold = (grid_word(IQ1_GRID, 2 * entry + t % 2) << 3 & 0xf8 * ONES) ^ 128 * ONES;
    return (minus ? eightfold - ONES : eightfold + ONES) ^ 128 * ONES;
}

struct IQ1_S : Quantized<256, 50> {
    UNPACK {
        const u32 entries = block.word(2 + 4 * j), high = block.word(34 + j / 2 * 4) >> j % 2 * 16;
        u32 codes[2];
        HALVES {
            const int octet = 2 * h + t / 2;
            codes[h] = iq1_codes(byte_of(entries, octet) | (high >> 3 * octet & 7) << 8, t, high & 0x8000);
        }
        return one_scale(codes[0], codes[1], odd_scale(block.half(0) * 0.125f, high >> 12 & 7));
    }
};

struct IQ1_M : Quantized<256, 56, 16> {
    UNPACK {
        const u32 entries = block.word(4 * j), high = block.word(32 + j / 2 * 4) >> j % 2 * 16;
        const u32 a = block.word(48), b = block.word(52);
        // The f16 scale lies in the top nibbles of the four 16-bit words of small scales.
        const float d = half_to_float(u16((a >> 12 & 15) | a >> 28 << 4 | (b >> 4 & 0xf00) | b >> 28 << 12)) * 0.125f;
        const u32 scales = (j < 4 ? a : b) >> (j / 2 % 2 * 16 + j % 2 * 6);
        Group group = {};
        HALVES {
            const int octet = 2 * h + t / 2;
            const u32 nibble = high >> 4 * octet;
            group.codes[h] = iq1_codes(byte_of(entries, octet) | (nibble & 7) << 8, t, nibble & 8);
            group.scale[h] = odd_scale(d, scales >> 3 * h & 7);
        }
        return group;
    }
};

// ---- Floats. Their `unpack` gives the eight values themselves, from a block of 32.

struct Floats {
    float values[2][4];
};

template <class Type, int SIZE> struct FloatType {
    static constexpr int BLOCK = 32, BYTES = 32 * SIZE;
    static constexpr bool FLOAT = true;

    template <class Block> static DEVICE Floats unpack(Block& block, int, int t) {
        Floats group;
        UNROLL for (int i = 0; i < 8; i++)
            group.values[i / 4][i % 4] = Type::value(block, SIZE * (i / 4 * 16 + 4 * t + i % 4));
        return group;
    }
};

struct F32 : FloatType<F32, 4> {
    template <class Block> static DEVICE float value(Block& block, int at) { return float_of(block.word(at)); }
};

struct F16 : FloatType<F16, 2> {
    template <class Block> static DEVICE float value(Block& block, int at) { return block.half(at); }
};

struct BF16 : FloatType<BF16, 2> {
    template <class Block> static DEVICE float value(Block& block, int at) {
        return float_of(block.short_word(at) << 16);
    }
};
