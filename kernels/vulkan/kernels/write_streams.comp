// Adds a sublayer's result to the parallel residual streams. Blocks along x take a row each, and a thread four values
// of every stream.
//
// WIDTH (of one stream); MIXES (their width); BIASED; SINKHORN.
// If USED is defined, the experts' results are first added to the result, as in rms_norm.comp.
#ifdef USED
#include "expert_sum.glsl"
#else
#define OVERWRITE 0
#endif

#define EACH_STREAM UNROLL for (int s = 0; s < STREAMS; s++)

vec4 mixes_at(int row, int first, float times) {
    vec4 x;
    EACH_STREAM {
        const float bias = BIASED != 0 ? f32(arg_bias + 4 * (first + s)) : 0;
        x[s] = fma(times, f32(value_at(arg_mixes, row, STRIDE_OF(MIXES), first + s)), bias);
    }
    return x;
}

vec4 matrix[STREAMS];

void balance_rows(float eps) {
    EACH_STREAM matrix[s] *= 1 / ((matrix[s].x + matrix[s].y) + (matrix[s].z + matrix[s].w) + eps);
}

void balance_columns(float eps) {
    const vec4 factors = 1 / ((matrix[0] + matrix[1]) + (matrix[2] + matrix[3]) + eps);
    EACH_STREAM matrix[s] *= factors;
}

// Every thread works it out, since its rounds follow one another.
void sinkhorn(int row) {
    EACH_STREAM {
        const vec4 x = mixes_at(row, STREAMS * (s + 1), arg_matrix_scale);
        matrix[s] = exp2(LOG2_E * (x - max(max(x.x, x.y), max(x.z, x.w))));
    }
    balance_rows(0);
    EACH_STREAM matrix[s] += arg_eps;
    balance_columns(arg_eps);
    NO_UNROLL for (int turn = 1; turn < arg_rounds; turn++)
        balance_rows(arg_eps), balance_columns(arg_eps);
}

void main() {
    const int row = BLOCK_X, column = 4 * (BLOCK_Y * THREADS + THREAD);
    if (column >= WIDTH) return;
    const Address result = value_at(arg_result, row, WIDTH, column),
                  streams = value_at(arg_streams, row * STREAMS, WIDTH, column);
    vec4 x[STREAMS], y = OVERWRITE != 0 ? vec4(0) : f32x4(result);
    EACH_STREAM x[s] = f32x4(streams + 4 * s * WIDTH);
    const vec4 weights = 2 * sigmoid(mixes_at(row, 0, arg_scale));
    if (SINKHORN != 0) sinkhorn(row);
#ifdef USED
    f32x4(result) = y = add_experts(row, column, y);
#endif
    UNROLL for (int d = 0; d < STREAMS; d++) {
        vec4 kept = SINKHORN != 0 ? vec4(0) : x[d];
        EACH_STREAM
            if (SINKHORN != 0) kept = fma(vec4(matrix[s][d]), x[s], kept);
        f32x4(streams + 4 * d * WIDTH) = fma(vec4(weights[d]), y, kept);
    }
}
