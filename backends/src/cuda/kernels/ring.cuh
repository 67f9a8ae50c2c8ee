// How quantized.cu's operands reach shared memory: chunks of LINES lines pass through a ring of STAGES buffers,
// which runs on from one tile of the output into the next.
//
// With BULK, which needs sm_90, TMA moves the weights, and the inputs too unless they are GATHERED. Else lanes copy 16 bytes each.

constexpr u32 SLABS = WARPGROUPS * GROUP_SLABS, CONSUMERS = 128 * WARPGROUPS;
constexpr u32 INPUT_WARPS = GATHERED && TOKENS >= 64 ? 2 : 1;
constexpr u32 PANEL_BYTES = TOKENS * LINE_BYTES;
constexpr u32 INPUT_STAGE_BYTES = LINES * PANEL_BYTES, SLAB_STAGE_BYTES = LINES * SLAB_LINE_BYTES;
constexpr u32 WEIGHT_STAGE_BYTES = SLABS * SLAB_STAGE_BYTES;

struct QuantizedLinear {
    const char* weight;         // Slabs of 64 features, for one expert after another.
    const char* input;          // [rows, cols], in FP8 with NATIVE_FP8 and else in bf16
    const float* input_scales;  // NATIVE_FP8: one for each row.
    const u32* count;           // Without GROUPED, how many rows there are.
    ExpertRows experts;
    u32 cols, padding;
};

// SLABS slabs of features for up to TOKENS tokens.
struct Tile {
    const char* weight;  // Of its expert.
    u32 first_slab, last_slab;  // The last is that of the matrix.
    u32 first;  // Its first token, or with GROUPED the index of its first member.
    u32 live, expert;
};

DEVICE u32 line_count(const QuantizedLinear& args) {
    return (args.cols + LINE_COLS - 1) / LINE_COLS;
}

// A slab past the end of the matrix repeats the last one.
DEVICE const char* slab_of(const QuantizedLinear& args, const Tile& tile, u32 slab) {
    return tile.weight + (u64)min(tile.first_slab + slab, tile.last_slab) * slab_bytes(line_count(args));
}

DEVICE u32 output_row(const QuantizedLinear& args, const Tile& tile, u32 token) {
    return GROUPED ? args.experts.members[tile.first + token] : tile.first + token;
}

DEVICE u32 input_row(const QuantizedLinear& args, u32 output_row) {
    return GROUPED ? output_row / args.experts.slots_per_input : output_row;
}

// Visits this block's tiles. Tiles with the same weights are neighbours, so they run at the same time.
template <typename Visit>
DEVICE void own_tiles(const QuantizedLinear& args, u32 features, Visit visit) {
    const u32 slabs = (features + 63) / 64, across = (slabs + SLABS - 1) / SLABS;
    const u32 count = GROUPED ? args.experts.tiles[0].live : *args.count, down = GROUPED ? count : (count + TOKENS - 1) / TOKENS;
#pragma unroll 1
    for (u32 index = blockIdx.x; index < across * down; index += gridDim.x) {
        if (GROUPED) {
            const ExpertTile tile = args.experts.tiles[1 + index / across];
            const char* weight = args.weight + (u64)tile.expert * slabs * slab_bytes(line_count(args));
            visit(Tile{weight, index % across * SLABS, slabs - 1, tile.first, tile.live, tile.expert});
        } else {
            const u32 first = index % down * TOKENS, first_slab = index / down * SLABS;
            visit(Tile{args.weight, first_slab, slabs - 1, first, min(count - first, TOKENS)});
        }
    }
}

__shared__ u64 filled[STAGES], drained[STAGES];

// A warp's place in the ring.
struct Cursor {
    u32 stage = 0, round = 0;

    __device__ void advance() {
        if (++stage == STAGES) stage = 0, round++;
    }

    // Waits until the stage may be written, and returns the barrier to signal when it has been.
    __device__ u32 await_room() const {
        if (round > 0) await_barrier(drained + stage, round - 1);
        return shared_address(filled + stage);
    }
};

DEVICE void open_ring() {
    if (threadIdx.x < STAGES) open_barriers(filled + threadIdx.x, drained + threadIdx.x, CONSUMERS, 1 + INPUT_WARPS);
    __syncthreads();
}

// Each lane arrives for its own reads, as racecheck cannot follow one that arrives for its whole warp.
DEVICE void leave_stage(u32 stage) {
    arrive(shared_address(drained + stage));
}

// One warp runs this, or with BULK one thread. It does not wait for the previous kernel.
DEVICE void stream_weights(const QuantizedLinear& args, u32 features, u32 ring) {
    const u32 lines = line_count(args);
    const u64 policy = (GROUPED ? TOKENS <= 32 : *args.count <= TOKENS) ? evict_first() : evict_normal();
    Cursor cursor;
    own_tiles(args, features, [&](const Tile& tile) {
        for (u32 line = 0; line < lines; line += LINES, cursor.advance()) {
            const u32 to = ring + cursor.stage * WEIGHT_STAGE_BYTES, bytes = min(lines - line, LINES) * SLAB_LINE_BYTES;
            auto from = [&](u32 slab) { return slab_of(args, tile, slab) + line * SLAB_LINE_BYTES; };
            if constexpr (BULK) {
                // While the full ring waits for earlier kernels, what follows it can come into L2.
                if (PREFETCHED_LINES > 0 && cursor.round == 1 && cursor.stage == 0) {
                    for (u32 slab = 0; slab < SLABS; slab++) {
                        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                                     :: "l"(from(slab)), "r"(min(lines - line, PREFETCHED_LINES) * SLAB_LINE_BYTES));
                    }
                }
                const u32 barrier = cursor.await_room();
                expect_bytes(barrier, SLABS * bytes);
#pragma unroll
                for (u32 slab = 0; slab < SLABS; slab++) request_bytes(to + slab * SLAB_STAGE_BYTES, from(slab), bytes, barrier, policy);
            } else {
                const u32 barrier = cursor.await_room();
                for (u32 slab = 0; slab < SLABS; slab++) {
                    for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 512) copy_async(to + slab * SLAB_STAGE_BYTES + at, from(slab) + at);
                }
                arrive_after_copies(barrier);
            }
        }
    });
    if (!BULK) await_all_copies();
}

// INPUT_WARPS warps copy the live rows, swizzled as TMA would. Lines of absent tokens keep whatever they held, as tokens never mix.
DEVICE void gather_inputs(const QuantizedLinear& args, u32 features, u32 ring, u32 thread) {
    constexpr u32 DOWN = 4 * INPUT_WARPS;
    const u32 lines = line_count(args), pieces = args.cols * INPUT_SIZE / 16;
    Cursor cursor;
    own_tiles(args, features, [&](const Tile& tile) {
        u32 starts[TOKENS / DOWN];  // In pieces of 16 bytes.
#pragma unroll
        for (u32 i = 0; i < TOKENS / DOWN; i++) {
            starts[i] = input_row(args, output_row(args, tile, min(DOWN * i + thread / 8, tile.live - 1))) * pieces;
        }
        await_inputs();
        for (u32 first = 0; first < lines; first += LINES, cursor.advance()) {
            const u32 barrier = cursor.await_room();
#pragma unroll
            for (u32 line = 0; line < LINES; line++) {
                const u32 piece = (first + line) * 8 + thread % 8, panel = ring + (cursor.stage * LINES + line) * PANEL_BYTES;
                const bool present = piece < pieces;
#pragma unroll
                for (u32 i = 0; i < TOKENS / DOWN; i++) {
                    const u32 token = DOWN * i + thread / 8, to = panel + token * LINE_BYTES + (thread ^ token) % 8 * 16;
                    if (token < tile.live) copy_async(to, (const uint4*)args.input + starts[i] + (present ? piece : 0), present);
                }
            }
            arrive_after_copies(barrier);
        }
    });
    await_all_copies();
}

// One thread runs this. A box of `map` is a whole chunk.
DEVICE void request_inputs(const QuantizedLinear& args, const TensorMap& map, u32 features, u32 ring) {
    const u32 lines = line_count(args);
    asm volatile("prefetch.tensormap [%0];" :: "l"(&map));
    Cursor cursor;
    own_tiles(args, features, [&](const Tile& tile) {
        await_inputs();
        for (u32 line = 0; line < lines; line += LINES, cursor.advance()) {
            const u32 barrier = cursor.await_room();
            expect_bytes(barrier, INPUT_STAGE_BYTES);
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2, %3}], [%4];"
                         :: "r"(ring + cursor.stage * INPUT_STAGE_BYTES), "l"(&map), "r"(tile.first), "r"(line), "r"(barrier) : "memory");
        }
    });
}
