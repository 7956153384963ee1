// Ends products whose columns were cut into slices, by adding the slices' sums in order. A block takes one row of one
// product, and a thread four values.
//
// SLICES; PARTS_0(i), the outputs of each. ACTIVATED, if defined, is the part that then goes on as in activate.comp.
#ifdef ACTIVATED
#include "activation.glsl"
#endif
#include "quantized.glsl"

void main() {
    const int row = BLOCK_X, part = BLOCK_Y, column = 4 * THREAD, outputs = PARTS_0(part);
    vec4 x = vec4(0);
    if (column < outputs) {
        UNROLL for (int slice = 0; slice < SLICES; slice++)
            x += f32x4(value_at(arg_parts_sums(part), row * SLICES + slice, STRIDE_OF(outputs), column));
        f32x4(value_at(arg_parts_out(part), row, STRIDE_OF(outputs), column)) = x;
    }
#ifdef ACTIVATED
    if (part == ACTIVATED)
        store_activations(ACTIVATIONS(arg_activated), row, outputs, column, activation(x * SCALE, vec4(1)),
                          column < outputs);
#endif
}
