// Holds values within two limits. Blocks along x take a row each, and a thread four values.
//
// WIDTH.

void main() {
    const int column = 4 * (BLOCK_Y * THREADS + THREAD);
    if (column >= WIDTH) return;
    const vec4 x = f32x4(value_at(arg_input, BLOCK_X, WIDTH, column)), least = vec4(arg_least), most = vec4(arg_most);
    f32x4(value_at(arg_out, BLOCK_X, WIDTH, column)) =
        mix(mix(x, least, lessThan(x, least)), most, greaterThan(x, most));
}
