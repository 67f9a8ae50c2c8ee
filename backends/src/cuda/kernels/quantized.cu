// A linear over quantised weights, with its epilogue, for any number of tokens. With GROUPED, it runs all of a layer's experts at once.
//
// Tiling: a block takes one tile after another. Each of its WARPGROUPS has GROUP_SLABS slabs of 64 features, for all TOKENS tokens
// of the tile. A warp converts its 16 rows of each slab in registers, as records.cuh describes, and multiplies them with mma or, with
// WGMMA, together with its warpgroup. Further warps only copy, as ring.cuh describes.
//
// Order of summation: one chain of tensor core steps over ascending columns, starting from zero. With BLOCK_SCALES each line has a
// chain of its own, and these are scaled and added in ascending order. No tiling parameter changes it, and in bf16 mma and wgmma agree.

// Half a line's weights.
typedef u32 Operands[GROUP_SLABS][2][4];

// Where the sums leave too few registers for all warps alike, a whole warpgroup of producers hands over most of its own.
constexpr u32 THREADS = CONSUMERS + (CONSUMER_REGISTERS > 0 ? 128 : 32 + 32 * INPUT_WARPS);

#if WGMMA

// The tokens of one instruction: the largest power of two, up to 128, that divides them all.
constexpr u32 PIECE = (TOKENS | 128) & -(TOKENS | 128);

#if FP8
#define INSTRUCTION(tokens, operands) "wgmma.mma_async.sync.aligned.m64n" #tokens "k32.f32.e4m3.e4m3 " operands ", 1, 1;"
#else
#define INSTRUCTION(tokens, operands) "wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32.bf16.bf16 " operands ", 1, 1, 0;"
#endif

#define MULTIPLY(tokens, count, others) \
    if constexpr (PIECE == tokens) asm volatile(INSTRUCTION(tokens, "{" PLACES_##count "}, " others) : SUMS_##count(0) \
        : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(inputs), "n"(ADDS ? 1 : 0))

// Adds one step of PIECE tokens to `sums`, or without ADDS starts them with it.
template <bool ADDS>
DEVICE void multiply(float* sums, const u32 (&weights)[4], u64 inputs) {
    MULTIPLY(8, 4, "{%4, %5, %6, %7}, %8, %9");
    MULTIPLY(16, 8, "{%8, %9, %10, %11}, %12, %13");
    MULTIPLY(32, 16, "{%16, %17, %18, %19}, %20, %21");
    MULTIPLY(64, 32, "{%32, %33, %34, %35}, %36, %37");
    MULTIPLY(128, 64, "{%64, %65, %66, %67}, %68, %69");
}

// Returns when the half before this one has been added, so that its operands may be replaced while this one runs.
DEVICE void add_half_line(Sums& sums, const Operands& weights, u32 panel, u32 half) {
    const u64 inputs = describe(panel) + 4 * half;
    begin_products();
#pragma unroll
    for (u32 step = 0; step < 2; step++) {
#pragma unroll
        for (u32 i = 0; i < GROUP_SLABS * (TOKENS / PIECE); i++) {
            const u32 slab = i % GROUP_SLABS, token = i / GROUP_SLABS * PIECE;
            const u64 piece = inputs + (token * LINE_BYTES + 32 * step) / 16;
            if (BLOCK_SCALES && half == 0 && step == 0) multiply<false>(sums[slab] + token / 2, weights[slab][step], piece);
            else multiply<true>(sums[slab] + token / 2, weights[slab][step], piece);
        }
    }
    commit_products();
    await_products<1>();
}

DEVICE void await_sums(Sums& sums) {
    await_products<0>();
    pin(sums);
}

#else

DEVICE void add_half_line(Sums& sums, const Operands& weights, u32 panel, u32 half) {
    const u32 lane = threadIdx.x % 32, own = panel + lane % 8 * LINE_BYTES + ((4 * half + lane / 8) ^ lane % 8) * 16;
#pragma unroll
    for (u32 token = 0; token < TOKENS; token += 8) {
        u32 inputs[4];
        load_matrices(inputs, own + token * LINE_BYTES);
#pragma unroll
        for (u32 i = 0; i < 2 * GROUP_SLABS; i++) {
            const u32 slab = i % GROUP_SLABS, step = i / GROUP_SLABS;
            float(&four)[4] = *(float(*)[4])(sums[slab] + token / 2);
            if (BLOCK_SCALES && half == 0 && step == 0) four[0] = four[1] = four[2] = four[3] = 0.0f;
            mma(four, weights[slab][step], inputs[2 * step], inputs[2 * step + 1]);
        }
    }
}

DEVICE void await_sums(Sums&) {}

#endif

struct Line {
    Codes codes[GROUP_SLABS];
};

DEVICE Line load_line(const char* records) {
    Line line;
#pragma unroll
    for (u32 slab = 0; slab < GROUP_SLABS; slab++) line.codes[slab] = load_codes(records + slab * SLAB_STAGE_BYTES);
    return line;
}

// Calls `halfway` when all earlier lines have been added.
template <typename Halfway>
DEVICE void add_line(Sums& sums, Sums& line_sums, const Line& line, u32 panel, Halfway halfway) {
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        Operands weights;
#pragma unroll
        for (u32 i = 0; i < 2 * GROUP_SLABS; i++) to_operand(weights[i / 2][i % 2], line.codes[i / 2], 2 * half + i % 2);
        add_half_line(BLOCK_SCALES ? line_sums : sums, weights, panel, half);
        if (half == 0) halfway();
    }
    if (!BLOCK_SCALES) return;
    await_sums(line_sums);
#pragma unroll
    for (u32 i = 0; i < GROUP_SLABS * TOKENS / 2; i++) {
        const u32 slab = i / (TOKENS / 2), at = i % (TOKENS / 2);
        const uint2 scales = line.codes[slab].scales[0];
        sums[slab][at] = fmaf(line_sums[slab][at], __uint_as_float(at % 4 < 2 ? scales.x : scales.y), sums[slab][at]);
    }
}

// `records` is where the warp's first record lies in the first stage.
DEVICE void add_lines(Sums& sums, Cursor& cursor, const char* records, u32 panels, u32 lines) {
    Sums line_sums = {};
    if (WGMMA) pin(sums);
    // A wgmma may still read the previous stage when the next one is begun.
    u32 previous = NONE;
#pragma unroll 1
    for (u32 first = 0; first < lines; first += LINES, cursor.advance()) {
        await_barrier(filled + cursor.stage, cursor.round);
        if (WGMMA && GATHERED) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        const char* record = records + cursor.stage * WEIGHT_STAGE_BYTES;
        const u32 panel = panels + cursor.stage * INPUT_STAGE_BYTES;
        if (WGMMA || first + LINES <= lines) {
            Line next = load_line(record);
#pragma unroll
            for (u32 index = 0; index < LINES; index++) {
                if (WGMMA && index > 0 && first + index == lines) break;
                const Line line = next;
                if (index + 1 < LINES) next = load_line(record + (index + 1) * SLAB_LINE_BYTES);
                add_line(sums, line_sums, line, panel + index * PANEL_BYTES, [&] {
                    if (WGMMA && index == 0 && previous != NONE) leave_stage(previous);
                });
            }
        } else {
#pragma unroll 1
            for (u32 index = 0; first + index < lines; index++) {
                add_line(sums, line_sums, load_line(record + index * SLAB_LINE_BYTES), panel + index * PANEL_BYTES, [] {});
            }
        }
        if (WGMMA) previous = cursor.stage;
        else leave_stage(cursor.stage);
    }
    await_sums(sums);
    if (WGMMA) leave_stage(previous);
}

DEVICE void compute_tiles(const QuantizedLinear& args, Epilogue epilogue, const char* weight_ring, u32 input_ring) {
    epilogue.kind = EPILOGUE;
    const u32 first_slab = threadIdx.x / 128 * GROUP_SLABS, lines = line_count(args);
    const char* records = weight_ring + first_slab * SLAB_STAGE_BYTES + threadIdx.x % 128 / 32 * RECORD_BYTES;
    Cursor cursor;
    own_tiles(args, epilogue.features, [&](const Tile& tile) {
        const TileOutput output = prepare_output(args, epilogue, tile, first_slab);
        Sums sums = {};
        add_lines(sums, cursor, records, input_ring, lines);
        finish_output(epilogue, tile, output, sums);
    });
    await_inputs();
}

// Grid: (any), best as many blocks as run at once.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
linear(const __grid_constant__ TensorMap input_map, const __grid_constant__ QuantizedLinear args, const __grid_constant__ Epilogue epilogue) {
    extern __shared__ __align__(16) char memory[];
    if (GROUPED && args.experts.follows_routing) await_inputs();
    release_next_kernel();
    open_ring();
    const char* inputs = memory + -shared_address(memory) % (8 * LINE_BYTES);
    const char* weights = inputs + STAGES * INPUT_STAGE_BYTES;
    // The shuffle tells the compiler that the warp does not diverge here.
    const u32 first_thread = __shfl_sync(WHOLE_WARP, threadIdx.x, 0);
    if (first_thread < CONSUMERS) {
        if constexpr (CONSUMER_REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(CONSUMER_REGISTERS));
        compute_tiles(args, epilogue, weights, shared_address(inputs));
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (first_thread == CONSUMERS) {
            if (!BULK || is_elected()) stream_weights(args, epilogue.features, shared_address(weights));
        } else if (first_thread <= CONSUMERS + 32 * INPUT_WARPS) {
            if constexpr (GATHERED) gather_inputs(args, epilogue.features, shared_address(inputs), threadIdx.x - CONSUMERS - 32);
            else if (is_elected()) request_inputs(args, input_map, epilogue.features, shared_address(inputs));
        }
    }
}
