// Attention's sums are scaled by whole powers of two, so that it does not matter when a change of scale is made.

// The largest score before any key is seen. It is finite, so that a run of masked keys changes nothing.
#define NO_SCORE -1e30

// Of a whole number up to 0.
float power_of_two(float x) { return intBitsToFloat(int(max(x, -127) + 127) << 23); }

// Adds a part's mass to the whole's. Both are a largest score and a mass. It gives what the sums of the whole and of
// the part are to be multiplied by.
vec2 add_mass(inout vec2 whole, vec2 part) {
    const float both = max(whole.x, part.x);
    const vec2 factors = vec2(power_of_two(whole.x - both), power_of_two(part.x - both));
    whole = vec2(both, fma(part.y, factors.y, whole.y * factors.x));
    return factors;
}
