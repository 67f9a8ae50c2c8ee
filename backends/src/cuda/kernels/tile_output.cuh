// The epilogue of one of quantized.cu's tiles, straight from the registers that hold its sums.

// For each slab a lane has one pair of features, for two tokens out of every eight.
typedef float Sums[GROUP_SLABS][TOKENS / 2];

constexpr u32 LANE_TOKENS = TOKENS / 4, HELD = (TOKENS + 31) / 32;
// So many of a lane's tokens share one wait for what the epilogue reads.
constexpr u32 BATCH = LANE_TOKENS % 16 == 0 ? 16 : LANE_TOKENS % 8 == 0 ? 8 : LANE_TOKENS;
// A small tile has registers to spare, so those reads can hide behind its sums.
constexpr bool FETCHES_EARLY = GROUP_SLABS * TOKENS <= 32;

// What is read before the sums are begun. Of the arrays of HELD, lane l has the entries for tokens l, l + 32 and so on.
struct TileOutput {
    u32 first_feature;  // Of this lane.
    float2 weight_scales[GROUP_SLABS], biases[GROUP_SLABS];
    u32 rows[HELD];
    float input_scales[HELD];
    u32 slots[GROUP_SLABS][HELD];
    float2 fetched[GROUP_SLABS][BATCH];
};

// A lane's tokens lie this far past its first.
DEVICE constexpr int token_offset(u32 index) {
    return index / 2 * 8 + index % 2;
}

DEVICE u32 first_own_token() {
    return threadIdx.x % 4 * 2;
}

template <typename T>
DEVICE T of_own_token(const T (&held)[HELD], u32 index) {
    return __shfl_sync(WHOLE_WARP, held[index / 8], first_own_token() + token_offset(index % 8));
}

// Only QKV and RESIDUAL read anything here, and they are never GROUPED.
DEVICE void fetch_batch(float2 (&to)[BATCH], const Epilogue& epilogue, const Tile& tile, u32 feature, u32 first) {
    const u32 own = tile.first + first_own_token(), last = tile.first + tile.live - 1;
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) to[i] = fetch(epilogue, min(own + token_offset(first + i), last), feature).pair;
}

// This waits for the previous kernel.
DEVICE TileOutput prepare_output(const QuantizedLinear& args, const Epilogue& epilogue, const Tile& tile, u32 first_slab) {
    TileOutput output;
    output.first_feature = 64 * (tile.first_slab + first_slab) + threadIdx.x % 128 / 4 * 2;
    auto feature = [&](u32 slab) { return min(output.first_feature + 64 * slab, (epilogue.features - 1) & ~1); };
#pragma unroll
    for (u32 i = 0; i < HELD; i++) output.rows[i] = output_row(args, tile, min(32 * i + threadIdx.x % 32, tile.live - 1));
#pragma unroll
    for (u32 slab = 0; slab < GROUP_SLABS; slab++) {
        output.weight_scales[slab] = output_scales(slab_of(args, tile, first_slab + slab), line_count(args));
        if (GROUPED) output.biases[slab] = expert_bias(epilogue, tile.expert, feature(slab));
#pragma unroll
        for (u32 i = 0; i < HELD; i++) {
            // A warp's 16 features lie in one head, and so in one group.
            if (EPILOGUE == QKV) output.slots[slab][i] = epilogue.slots[output.rows[i] * epilogue.groups + group_of(epilogue, feature(slab))];
        }
    }
    await_inputs();
#pragma unroll
    for (u32 i = 0; i < HELD; i++) output.input_scales[i] = NATIVE_FP8 ? args.input_scales[input_row(args, output.rows[i])] : 1.0f;
#pragma unroll
    for (u32 slab = 0; slab < GROUP_SLABS; slab++) {
        if (FETCHES_EARLY) fetch_batch(output.fetched[slab], epilogue, tile, feature(slab), 0);
    }
    return output;
}

DEVICE void finish_output(const Epilogue& epilogue, const Tile& tile, const TileOutput& output, const Sums& sums) {
#pragma unroll
    for (u32 slab = 0; slab < GROUP_SLABS; slab++) {
        const u32 feature = min(output.first_feature + 64 * slab, (epilogue.features - 1) & ~1);
        const int live = output.first_feature + 64 * slab < epilogue.features ? tile.live - first_own_token() : 0;
        const QkvColumn column = EPILOGUE == QKV ? qkv_column(epilogue, feature) : QkvColumn{};
        float2 fetched[BATCH];
#pragma unroll
        for (u32 i = 0; i < LANE_TOKENS; i++) {
            if (GROUPED && i % 8 == 0 && 4 * i >= tile.live) break;
            if (!FETCHES_EARLY && i % BATCH == 0) fetch_batch(fetched, epilogue, tile, feature, i);
            const float2 operand = FETCHES_EARLY ? output.fetched[slab][i % BATCH] : fetched[i % BATCH];
            const float* four = sums[slab] + i / 2 * 4 + i % 2;
            float2 pair = make_float2(four[0] * output.weight_scales[slab].x, four[2] * output.weight_scales[slab].y);
            if (NATIVE_FP8) {
                const float scale = of_own_token(output.input_scales, i);
                pair = make_float2(pair.x * scale, pair.y * scale);
            }
            if (GROUPED) pair = with_bias(epilogue, pair, output.biases[slab]);
            const u32 row = GROUPED ? of_own_token(output.rows, i) : tile.first + first_own_token() + token_offset(i);
            const u32 slot = EPILOGUE == QKV ? of_own_token(output.slots[slab], i) : 0;
            const bool is_live = token_offset(i) < live;
            if (EPILOGUE == QKV) {
                finish_qkv(epilogue, row, column, unpack(pack(pair.x, pair.y)), {operand, slot}, is_live);
            } else {
                finish_pair(epilogue, row, feature, pair, {operand}, is_live);
            }
        }
    }
}
