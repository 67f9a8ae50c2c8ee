// A linear with its epilogue, for few tokens, where reading the weights is all that takes time.
// With GROUPED, it runs all of a layer's experts at once.
//
// Tiling: a block has FEATURE_WARPS x TOKEN_WARPS consumer warps, each with 16 features and
// TOKEN_TILES tiles of 8 tokens. Further warps only copy, as stages.cuh describes, and those that
// copy weights start before the previous kernel has ended.
//
// Order of summation: one chain of mma.m16n8k16 over ascending columns, starting from zero. No
// tiling parameter changes it.

// Adds 32 columns, or only the first 16 of them.
DEVICE void add_columns(float (&sums)[TOKEN_TILES][4], u32 weights, u32 inputs, bool both) {
    u32 first[4], second[4];
    load_matrices(first, weights);
    load_matrices(second, weights + 32);
#pragma unroll
    for (u32 tile = 0; tile < TOKEN_TILES; tile++) {
        u32 input[4];
        load_matrices(input, inputs + tile * 8 * LINE_BYTES);
        mma(sums[tile], first, input[0], input[1]);
        if (both) mma(sums[tile], second, input[2], input[3]);
    }
}

// weight: [padded features, cols], or one such for each expert; input: [rows, cols].
// Grid: (token tiles, feature tiles), or with GROUPED the reverse, so that absent tiles come last.
extern "C" __global__ void __launch_bounds__(THREADS)
linear(const bf16* weight, const bf16* input, Rows rows, u32 cols, Epilogue epilogue) {
    extern __shared__ __align__(16) char stages[];
    BlockTile block_tile;
    if (!take_block_tile<FEATURES, TOKENS>(block_tile, rows)) return;
    const u32 first_feature = block_tile.first_feature;
    weight += (u64)block_tile.expert * epilogue.features * cols;
    auto out_row = [&](u32 token) { return output_row(block_tile, token); };
#if GROUPED
    auto in_row = [&](u32 token) { return input + (u64)input_row(block_tile, rows, token) * cols; };
#else
    auto in_row = [&](u32 token) { return input + (u64)block_tile.tokens * cols + (u64)token * cols; };
#endif
    open_stages();
    const u32 base = shared_address(stages);
    if (threadIdx.x >= CONSUMERS + COPYING) {
        weight += (u64)first_feature * cols;
        stream_rows<FEATURES, true>(base, [&](u32 row) { return weight + (u64)row * cols; }, FEATURES, cols);
        return;
    }
    // Lines of absent tokens keep whatever they held: columns of an mma never mix.
    const u32 live = live_tokens(block_tile, rows);
    await_inputs();
    if (threadIdx.x >= CONSUMERS) {
        stream_rows<TOKENS, false>(base + FEATURES * LINE_BYTES, in_row, live, cols);
        return;
    }

    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 feature = warp % FEATURE_WARPS * 16, token = warp / FEATURE_WARPS * TOKEN_TILES * 8;
    const u32 weights = base + (feature + lane % 16) * LINE_BYTES + lane / 16 * 16;
    const u32 inputs = base + (FEATURES + token + lane % 8) * LINE_BYTES + lane / 8 * 16;

    // A lane has one pair of features for each of two tokens in every tile.
    const u32 own_feature = first_feature + feature + lane / 4 * 2;
    auto own_token = [&](u32 i) { return token + i / 2 * 8 + lane % 4 * 2 + i % 2; };
    auto is_live = [&](u32 i) { return own_token(i) < live && own_feature < epilogue.features; };
    Fetched fetched[2 * TOKEN_TILES];
    auto fetch_operands = [&] {
#pragma unroll
        for (u32 i = 0; i < 2 * TOKEN_TILES; i++) {
            if (is_live(i)) fetched[i] = fetch(epilogue, out_row(own_token(i)), own_feature);
        }
    };
    // With one tile of tokens there are registers to spare, and the loads hide behind the sum.
    if (BULK) fetch_operands();

    const float2 bias = GROUPED && own_feature < epilogue.features ? expert_bias(epilogue, block_tile.expert, own_feature) : float2{};

    float sums[TOKEN_TILES][4] = {};
    for (u32 chunk = 0, col = 0; col < cols; chunk++, col += CHUNK) {
        await_chunk(chunk);
        const u32 at = chunk % STAGES * STAGE_BYTES;
        if (col + CHUNK <= cols) {
#pragma unroll
            for (u32 done = 0; done < CHUNK; done += 32) {
                add_columns(sums, weights + at + 2 * done, inputs + at + 2 * done, true);
            }
        } else {
            for (u32 done = 0; col + done < cols; done += 32) {
                const bool both = col + done + 16 < cols;
                add_columns(sums, weights + at + 2 * done, inputs + at + 2 * done, both);
            }
        }
        leave_chunk(chunk);
    }

    if (!BULK) fetch_operands();
#pragma unroll
    for (u32 i = 0; i < 2 * TOKEN_TILES; i++) {
        float2 pair = make_float2(sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
        if (GROUPED) pair = with_bias(epilogue, pair, bias);
        if (is_live(i)) finish_pair(epilogue, out_row(own_token(i)), own_feature, pair, fetched[i]);
    }
}
