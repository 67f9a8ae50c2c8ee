// A linear with its epilogue on Hopper's wgmma, fed by TMA.
//
// Tiling: a block has FEATURES features and TOKENS tokens, with a consumer warpgroup for every 64 of those. Chunks of
// LINES x 64 columns pass through STAGES buffers. One more warp requests the weights, starting before the previous kernel
// has ended, and another the inputs. The CLUSTER blocks of a cluster have the same tokens; each requests its share of
// them for all. With GROUPED, it runs all of a layer's experts at once, and that warp gathers the inputs itself.
//
// Order of summation: that of linear.cu.

constexpr u32 LINE_COLS = 64, CHUNK = LINES * LINE_COLS;
constexpr u32 CONSUMERS = (TOKENS + 63) / 64 * 128, THREADS = CONSUMERS + 64;
// The inputs come first, so that an instruction that has fewer than its 64 tokens reads on into the weights.
// Rows of a product never mix.
constexpr u32 INPUT_BYTES = TOKENS * LINE_BYTES, PANEL_BYTES = INPUT_BYTES + FEATURES * LINE_BYTES;
constexpr u32 STAGE_BYTES = LINES * PANEL_BYTES;
// The features of one instruction.
constexpr u32 PIECE = FEATURES % 64 == 0 ? 64 : FEATURES % 32 == 0 ? 32 : 16, PIECES = FEATURES / PIECE;

__shared__ u64 filled[STAGES], drained[STAGES];

// sums[64 x N] += inputs[64 x 16] * weights[N x 16]. Each warp has 16 tokens, laid out as in mma.
template <u32 N>
DEVICE void multiply(float (&sums)[N / 2], u64 inputs, u64 weights) {
    if constexpr (N == 16) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {" PLACES_8 "}, %8, %9, 1, 1, 1, 0, 0;"
                     : SUMS_8(0) : "l"(inputs), "l"(weights));
    } else if constexpr (N == 32) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" PLACES_16 "}, %16, %17, 1, 1, 1, 0, 0;"
                     : SUMS_16(0) : "l"(inputs), "l"(weights));
    } else {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" PLACES_32 "}, %32, %33, 1, 1, 1, 0, 0;"
                     : SUMS_32(0) : "l"(inputs), "l"(weights));
    }
}

DEVICE void meet_cluster() {
    if constexpr (CLUSTER == 1) __syncthreads();
    else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE void arrive_in_block(u32 barrier, u32 rank) {
    asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far]; }"
                 :: "r"(barrier), "r"(rank) : "memory");
}

DEVICE void request_box(u32 to, const TensorMap& map, u32 col, u32 row, u32 barrier, u64 policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 :: "r"(to), "l"(&map), "r"(col), "r"(row), "r"(barrier), "l"(policy) : "memory");
}

// The box reaches the same place in every block of the cluster.
DEVICE void request_box_for_cluster(u32 to, const TensorMap& map, u32 col, u32 row, u32 barrier) {
    if constexpr (CLUSTER == 1) {
        request_box(to, map, col, row, barrier, evict_normal());
    } else {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                     "[%0], [%1, {%2, %3}], [%4], %5;"
                     :: "r"(to), "l"(&map), "r"(col), "r"(row), "r"(barrier), "h"((unsigned short)((1 << CLUSTER) - 1))
                     : "memory");
    }
}

// One thread requests a box of `map` for each panel: rows from `row` on, to `lines` within the panel.
template <bool WEIGHTS>
DEVICE void request_chunks(const TensorMap& map, u32 lines, u32 row, u32 chunks) {
    const u64 policy = gridDim.y == 1 ? evict_first() : evict_normal();
    for (u32 chunk = 0; chunk < chunks; chunk++) {
        const u32 stage = chunk % STAGES, barrier = shared_address(filled + stage);
        if (chunk >= STAGES) await_barrier(drained + stage, chunk / STAGES - 1);
        expect_bytes(barrier, LINES * (WEIGHTS ? FEATURES : TOKENS) * LINE_BYTES);
#pragma unroll
        for (u32 line = 0; line < LINES; line++) {
            const u32 to = lines + stage * STAGE_BYTES + line * PANEL_BYTES, col = chunk * CHUNK + line * LINE_COLS;
            if (WEIGHTS) request_box(to, map, col, row, barrier, policy);
            else request_box_for_cluster(to, map, col, row, barrier);
        }
    }
}

// One warp copies the rows of an expert's tokens, swizzled as TMA would.
DEVICE void gather_chunks(const bf16* input, const BlockTile& block_tile, const Rows& rows, u32 lines, u32 cols, u32 chunks) {
    const u32 lane = threadIdx.x % 32, live = live_tokens(block_tile, rows);
    u32 starts[TOKENS / 4];  // In pieces of 16 bytes.
#pragma unroll
    for (u32 i = 0; i < TOKENS / 4; i++) starts[i] = input_row(block_tile, rows, min(4 * i + lane / 8, live - 1)) * (cols / 8);
    for (u32 chunk = 0; chunk < chunks; chunk++) {
        const u32 stage = chunk % STAGES, barrier = shared_address(filled + stage), piece = chunk * 8 + lane % 8;
        const bool present = piece < cols / 8;
        if (chunk >= STAGES) await_barrier(drained + stage, chunk / STAGES - 1);
#pragma unroll
        for (u32 i = 0; i < TOKENS / 4; i++) {
            const u32 token = 4 * i + lane / 8, to = lines + stage * STAGE_BYTES + token * LINE_BYTES + (lane ^ token) % 8 * 16;
            if (token < live) copy_async(to, (const uint4*)input + starts[i] + (present ? piece : 0), present);
        }
        arrive_after_copies(barrier);
    }
    await_all_copies();
}

// Tells every block of the cluster that this warp is done with the chunk.
DEVICE void leave_chunk(u32 chunk) {
    const u32 lane = threadIdx.x % 32, barrier = shared_address(drained + chunk % STAGES);
    if (lane >= CLUSTER) return;
    if (CLUSTER == 1) arrive(barrier);
    else arrive_in_block(barrier, lane);
}

DEVICE void add_chunks(float (&sums)[PIECES][PIECE / 2], u32 base, u32 chunks) {
    pin(sums);
    for (u32 chunk = 0; chunk < chunks; chunk++) {
        await_barrier(filled + chunk % STAGES, chunk / STAGES);
        if (GROUPED) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        const u32 stage = base + chunk % STAGES * STAGE_BYTES;
        const u64 inputs = describe(stage + threadIdx.x / 128 * 64 * LINE_BYTES), weights = describe(stage + INPUT_BYTES);
        begin_products();
#pragma unroll
        for (u32 i = 0; i < CHUNK / 16 * PIECES; i++) {
            const u32 step = i / PIECES, piece = i % PIECES, at = step / 4 * PANEL_BYTES + step % 4 * 32;
            multiply<PIECE>(sums[piece], inputs + at / 16, weights + (at + piece * PIECE * LINE_BYTES) / 16);
        }
        commit_products();
        await_products<1>();
        if (chunk > 0 && chunk - 1 + STAGES < chunks) leave_chunk(chunk - 1);
    }
    await_products<0>();
    pin(sums);
}

// The outputs pass through shared memory, so that a thread has eight neighbours.
DEVICE void finish_block(const float (&sums)[PIECES][PIECE / 2], u32* pairs, const Epilogue& epilogue, const BlockTile& block_tile,
                         u32 live) {
    constexpr u32 STRIDE = FEATURES / 2 + 4;
    const u32 first_feature = block_tile.first_feature;
    auto sync_consumers = [] { asm volatile("barrier.sync 1, %0;" :: "n"(CONSUMERS) : "memory"); };
    sync_consumers();
#pragma unroll
    for (u32 i = 0; i < FEATURES / 4; i++) {
        const u32 token = threadIdx.x / 32 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4, pair = i / 2 * 4 + threadIdx.x % 4;
        const float* two = &sums[i / (PIECE / 4)][i % (PIECE / 4) * 2];
        if (token >= live) continue;
        if (epilogue.kind != WIDE) {
            float2 values = make_float2(two[0], two[1]);
            if (GROUPED && first_feature + 2 * pair < epilogue.features) {
                values = with_bias(epilogue, values, expert_bias(epilogue, block_tile.expert, first_feature + 2 * pair));
            }
            pairs[token * STRIDE + pair] = pack(values.x, values.y);
        } else if (first_feature + 2 * pair < epilogue.features) {
            finish_wide(epilogue, output_row(block_tile, token), first_feature + 2 * pair, make_float2(two[0], two[1]));
        }
    }
    if (epilogue.kind == WIDE) return;
    sync_consumers();
    for (u32 i = threadIdx.x; i < live * (FEATURES / 8); i += CONSUMERS) {
        const u32 token = i / (FEATURES / 8), feature = i % (FEATURES / 8) * 8;
        if (first_feature + feature >= epilogue.features) continue;
        finish_eight(epilogue, output_row(block_tile, token), first_feature + feature, *(const uint4*)(pairs + token * STRIDE + feature / 2));
    }
}

#if GROUPED
static_assert(LINES == 1 && CLUSTER == 1, "gather_chunks fills one panel of one block");
typedef const bf16* Input;
#else
typedef TensorMap Input;
#endif

// The boxes of `weight` have FEATURES rows, and any of `input` TOKENS / CLUSTER. Grid: (feature tiles, token tiles).
extern "C" __global__ void __launch_bounds__(THREADS, 1 + GROUPED)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
linear(const __grid_constant__ TensorMap weight, const __grid_constant__ Input input, Rows rows, u32 cols, Epilogue epilogue) {
    extern __shared__ __align__(16) char memory[];
    BlockTile block_tile;
    if (!take_block_tile<FEATURES, TOKENS, true>(block_tile, rows)) return;
    // The swizzle repeats every eight lines.
    const u32 skipped = -shared_address(memory) % (8 * LINE_BYTES), base = shared_address(memory) + skipped;
    const u32 chunks = (cols + CHUNK - 1) / CHUNK;
    // An expert's last tile may leave a warpgroup nothing to sum.
    const u32 busy = GROUPED ? (live_tokens(block_tile, rows) + 63) / 64 * 128 : CONSUMERS;
    if (threadIdx.x < STAGES) open_barriers(filled + threadIdx.x, drained + threadIdx.x, CLUSTER * busy / 32);
    meet_cluster();

    // The shuffle tells the compiler that the warp does not diverge here.
    const u32 first_thread = __shfl_sync(WHOLE_WARP, threadIdx.x, 0);
    if (first_thread < CONSUMERS) {
        const u32 live = min(live_tokens(block_tile, rows), TOKENS);
        await_inputs();
        float sums[PIECES][PIECE / 2] = {};
        add_chunks(sums, base, first_thread < busy ? chunks : 0);
        finish_block(sums, (u32*)(memory + skipped), epilogue, block_tile, live);
    } else if (threadIdx.x == CONSUMERS) {
        request_chunks<true>(weight, base + INPUT_BYTES, block_tile.expert * epilogue.features + block_tile.first_feature, chunks);
    } else if (first_thread == CONSUMERS + 32) {
#if GROUPED
        await_inputs();
        gather_chunks(input, block_tile, rows, base, cols, chunks);
#else
        if (threadIdx.x == first_thread) {
            const u32 own = blockIdx.x % CLUSTER * (TOKENS / CLUSTER);
            asm volatile("prefetch.tensormap [%0];" :: "l"(&input));
            await_inputs();
            request_chunks<false>(input, base + own * LINE_BYTES, block_tile.tokens + own, chunks);
        }
#endif
    }
    // A block's memory must outlast what others do to it, and what it does to theirs.
    __syncwarp();
    if (CLUSTER > 1) meet_cluster();
}
