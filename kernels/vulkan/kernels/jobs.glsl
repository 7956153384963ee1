// The work of a block of a decode step's experts. Blocks along y take eight rows of the shared expert each, and then a
// job each. A job is one expert's weights, a count, and up to eight of the pairs that chose it, in 16 bits each. A pair
// is one choice of one row: row · USED + rank.

#define JOB_BYTES 32

bool is_shared;
Address job_weights;
int job_count;
uvec4 job_pairs;

void find_job() {
    const int index = BLOCK_Y - CEIL_DIV(arg_shared_rows, MAX_WINDOW);
#ifdef SHARED_HIDDEN
    is_shared = index < 0;
#else
    is_shared = false;
#endif
    job_weights = NULL, job_pairs = uvec4(0), job_count = min(arg_shared_rows - BLOCK_Y * MAX_WINDOW, MAX_WINDOW);
    if (is_shared) return;
    const uvec4 head = u32x4(arg_jobs + JOB_BYTES * index);
    job_weights = packUint2x32(head.xy), job_count = int(head.z), job_pairs = u32x4(arg_jobs + JOB_BYTES * index + 16);
}

// A row of the shared expert, or a pair.
int job_row(int i) {
    const uint both = i < 4 ? (i < 2 ? job_pairs.x : job_pairs.y) : (i < 6 ? job_pairs.z : job_pairs.w);
    return is_shared ? BLOCK_Y * MAX_WINDOW + i : int(both >> i % 2 * 16 & 0xffffu);
}

#ifdef SHARED_HIDDEN
#define OF_JOB(routed, of_shared) (is_shared ? of_shared : routed)
#else
#define OF_JOB(routed, of_shared) (routed)
#endif
