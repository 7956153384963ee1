// Prompts: cuts each expert's list of pairs into jobs, and clears the counts for the next chunk. One block.

shared int jobs;

void main() {
    if (THREAD == 0) jobs = 0;
    barrier();
    for (int expert = THREAD; expert < arg_experts; expert += THREADS) {
        const int count = i32(arg_counts + 4 * expert);
        i32(arg_counts + 4 * expert) = 0;
        i32(arg_host_counts + 4 * expert) = count;
        int job = atomicAdd(jobs, CEIL_DIV(count, arg_job_rows));
        for (int done = 0; done < count; done += arg_job_rows)
            u32x4(arg_jobs + 16 * job++) = uvec4(expert, expert * arg_rows + done, min(count - done, arg_job_rows), 0);
    }
    barrier();
    for (int job = jobs + THREAD; job < arg_max_jobs; job += THREADS) u32x4(arg_jobs + 16 * job) = uvec4(0);
}
