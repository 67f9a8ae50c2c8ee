// How linear.cu's rows reach shared memory: chunks of CHUNK columns pass through STAGES buffers.
// The producer warps call stream_rows, and the consumer warps await_chunk and leave_chunk.
// `from` gives the address of a row.
//
// With BULK, which needs sm_90, TMA moves a row's chunk in one request. Without it,
// threads copy 16 bytes each, which is faster for short chunks.

constexpr u32 FEATURES = 16 * FEATURE_WARPS;
constexpr u32 TOKENS = 8 * TOKEN_TILES * TOKEN_WARPS;
constexpr u32 CONSUMERS = 32 * FEATURE_WARPS * TOKEN_WARPS;
constexpr u32 COPYING = BULK ? 32 : 64;  // Threads for the weights, and as many for the inputs.
constexpr u32 THREADS = CONSUMERS + 2 * COPYING;
constexpr u32 LINE_BYTES = 2 * CHUNK + 16;  // The padding spreads eight lines over all banks.
constexpr u32 STAGE_BYTES = (FEATURES + TOKENS) * LINE_BYTES;

// Weight rows 2i and 2i+1 of each sixteen become lines i and i+8, which puts both outputs of a pair
// in one lane.
template <bool WEIGHTS>
DEVICE u32 line_offset(u32 row) {
    return (WEIGHTS ? row / 16 * 16 + row % 2 * 8 + row % 16 / 2 : row) * LINE_BYTES;
}

#if BULK

__shared__ u64 filled[STAGES], drained[STAGES];

DEVICE void open_stages() {
    if (threadIdx.x < STAGES) open_barriers(filled + threadIdx.x, drained + threadIdx.x, CONSUMERS);
    __syncthreads();
}

DEVICE void await_chunk(u32 chunk) {
    await_barrier(filled + chunk % STAGES, chunk / STAGES);
}

// Each lane arrives for its own reads. Racecheck cannot follow one that arrives for its whole warp.
DEVICE void leave_chunk(u32 chunk) {
    arrive(shared_address(drained + chunk % STAGES));
}

template <u32 ROWS, bool WEIGHTS, typename Row>
DEVICE void stream_rows(u32 lines, Row from, u32 live, u32 cols) {
    const u64 policy = WEIGHTS ? evict_first() : evict_last();
    const u32 lane = threadIdx.x % 32, rows = min(live, ROWS);
    // Lanes that make requests side by side take turns, at several times the cost of one lane's requests in a row.
    if (WEIGHTS && !is_elected()) return;
    for (u32 chunk = 0, col = 0; col < cols; chunk++, col += CHUNK) {
        const u32 stage = chunk % STAGES, bytes = 2 * min(cols - col, CHUNK);
        const u32 barrier = shared_address(filled + stage);
        auto request = [&](u32 row) {
            request_bytes(lines + stage * STAGE_BYTES + line_offset<WEIGHTS>(row), from(row) + col, bytes, barrier, policy);
        };
        if (chunk >= STAGES) await_barrier(drained + stage, chunk / STAGES - 1);
        if (WEIGHTS) {
            expect_bytes(barrier, ROWS * bytes);
#pragma unroll
            for (u32 row = 0; row < ROWS; row++) request(row);
        } else {
            if (lane == 0) expect_bytes(barrier, rows * bytes);
            __syncwarp();
            for (u32 row = lane; row < rows; row += 32) request(row);
        }
    }
}

#else

DEVICE void open_stages() {}

// Each role has its own loop, so this is a barrier that warps may reach in different places.
DEVICE void await_chunk(u32) {
    asm volatile("barrier.sync 1, %0;" :: "n"(THREADS) : "memory");
}

DEVICE void leave_chunk(u32) {}

template <u32 ROWS, bool WEIGHTS, typename Row>
DEVICE void stream_rows(u32 lines, Row from, u32 live, u32 cols) {
    constexpr u32 ACROSS = CHUNK / 8, DOWN = COPYING / ACROSS;
    const u32 thread = (threadIdx.x - CONSUMERS) % COPYING, chunks = (cols + CHUNK - 1) / CHUNK;
    for (u32 chunk = 0; chunk < chunks + STAGES - 1; chunk++) {
        if (chunk >= STAGES - 1) {
            await_copies<STAGES - 2>();
            await_chunk(chunk - (STAGES - 1));
        }
        const u32 col = chunk * CHUNK + thread % ACROSS * 8;
        const u32 to = lines + chunk % STAGES * STAGE_BYTES + thread % ACROSS * 16;
        if (col < cols) {
#pragma unroll
            for (u32 first = 0; first < ROWS; first += DOWN) {
                const u32 row = first + thread / ACROSS;
                if (row < live) copy_async(to + line_offset<WEIGHTS>(row), from(row) + col);
            }
        }
        commit_copies();
    }
}

#endif
