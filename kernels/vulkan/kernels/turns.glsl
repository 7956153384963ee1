// The angles of rotary positions: `Rope` in `strata_ops`.
//
// PAIRS; POSITIONS (the width of their stream, or 0 if pairs turn by the cell).

struct Turns {
    Address pairs; // the turn of each, and then the column of its position
    Address positions;
};

// The cosine and sine of a pair that makes `turn` / 2^64 turns for each position. Whole turns overflow away, so the
// angle is as exact at the last position as at the first. Vulkan's own sine has only 11 bits.
vec2 angle_at(uint64_t turn, int position) {
    const uint phase = uint(turn * uint64_t(int64_t(position)) >> 32), quarter = (phase + (1u << 29)) >> 30;
    const float x = float(int(phase - (quarter << 30))) * 1.4629180792671596e-9, s = x * x;
    const float sine = fma(x * s, fma(fma(fma(1.0 / 362880, s, -1.0 / 5040), s, 1.0 / 120), s, -1.0 / 6), x);
    const float cosine =
        fma(fma(fma(fma(fma(-1.0 / 3628800, s, 1.0 / 40320), s, -1.0 / 720), s, 1.0 / 24), s, -0.5), s, 1);
    const vec2 angle = quarter % 2 == 0 ? vec2(cosine, sine) : vec2(-sine, cosine);
    return quarter < 2 ? angle : -angle;
}

vec2 angle_of(Turns turns, int pair, int row, int cell) {
#if POSITIONS
    cell = int(f32(value_at(turns.positions, row, STRIDE_OF(POSITIONS), i32(turns.pairs + 8 * (PAIRS + pair)))));
#endif
    return angle_at(u64(turns.pairs + 8 * pair), cell);
}
