// The addition of the experts' results to a stream, which the kernel that next reads the stream does in passing.
//
// WIDTH; USED; SHARED (0 none, 1 plain, 2 weighed); TIERED.

vec4 add_experts(int row, int column, vec4 x) {
    const bool any_on_cpu = TIERED != 0 && i32(arg_sum_resolved + RESOLVED_CPU_EXPERTS) != 0;
    vec4 sum = vec4(0);
    UNROLL for (int i = 0; i < USED; i++) {
        const int pair = row * USED + i;
        const bool on_cpu = any_on_cpu && uint(u8(arg_sum_resolved + RESOLVED_ON_CPU + pair)) != 0;
        const vec4 result = f32x4(value_at(on_cpu ? arg_sum_host_results : arg_sum_routed, pair, WIDTH, column));
        sum = fma(vec4(f32(item_at(arg_sum_weights, pair, 4))), result, sum);
    }
#if SHARED
    const float weight = SHARED == 2 ? exact_sigmoid(f32(value_at(arg_sum_shared_logits, row, STRIDE_OF(1), 0))) : 1;
    sum = fma(vec4(weight), f32x4(value_at(arg_sum_shared, row, WIDTH, column)), sum);
#endif
    return fma(vec4(arg_sum_scale), sum, x);
}
