// Works out what `strata_ops::exact` rests on, for the launcher to compare with the CPU's bits. A thread replaces four
// numbers by an FMA, a quotient, a root and a widened f16.

void main() {
    const Address at = arg_values + 16 * (BLOCK_X * THREADS + THREAD);
    const vec4 x = f32x4(at);
    f32x4(at) = vec4(fma(x.x, x.y, x.z), divide(x.x, x.y), root(abs(x.x)), unpackHalf2x16(floatBitsToUint(x.w)).x);
}
