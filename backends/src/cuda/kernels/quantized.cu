// A linear over quantised weights, with its epilogue. With GROUPED, it runs all of a layer's experts at once.
//
// Tiling: a block has FEATURE_TILES tiles of 16 features and TOKEN_TILES tiles of 8 tokens. Its WARPS warps take turns at the
// groups of columns, each with DEPTH of them on their way into registers. The first weights are asked for before the previous
// kernel has ended.
//
// The tensor cores multiply the codes themselves: four bits, set into the mantissa of 128 or of 2048, are a bf16. A row of ones gives
// the sum of the inputs, which the bias multiplies and which takes that offset out again.
//
// Order of summation: within a group, one chain of mma.m16n8k16. A warp adds its groups in ascending order, and then the warps
// are added in ascending order. No tiling parameter changes it.

constexpr u32 WARPS = 8, THREADS = 32 * WARPS;
constexpr u32 FEATURES = 16 * FEATURE_TILES, TOKENS = 8 * TOKEN_TILES;
constexpr u32 STEPS = GROUP / 16, PLANES = BITS / 4;
constexpr u32 RECORD = record_words(BITS, GROUP);
constexpr float OFFSET = PLANES == 1 ? 128.0f : 128.0f + 2048.0f;
constexpr u32 ONES = 0x3f803f80u;
// The blocks that share a multiprocessor's registers.
constexpr u32 TOGETHER = TOKEN_TILES > 1 ? 1 : FEATURE_TILES * DEPTH <= 2 ? 3 : 2;

// One lane's share of one group.
struct Codes {
    u32 words[PLANES][STEPS];
    u32 scales[2];
};

struct Inputs {
    u32 pairs[2 * STEPS];
};

// Weights pass through once, and must not push the inputs out of L1.
template <u32 COUNT>
DEVICE void stream_words(u32 (&to)[COUNT], const u32* from) {
    if constexpr (COUNT == 4) {
        asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
    } else {
        asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
    }
}

DEVICE u32 as_bf16(u32 word, u32 index, u32 plane) {
    u32 pair;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(pair) : "r"(word >> 4 * index), "r"(plane == 0 ? 0x43004300u : 0x45004500u));
    return pair;
}

DEVICE void add_group(float (&sums)[FEATURE_TILES][TOKEN_TILES][4], const Codes (&codes)[FEATURE_TILES],
                      const Inputs (&inputs)[TOKEN_TILES]) {
    const u32 ones[4] = {ONES, ONES, ONES, ONES};
    float totals[TOKEN_TILES][4] = {};
#pragma unroll
    for (u32 i = 0; i < STEPS * TOKEN_TILES; i++) {
        const u32 step = i / TOKEN_TILES, tile = i % TOKEN_TILES;
        mma(totals[tile], ones, inputs[tile].pairs[2 * step], inputs[tile].pairs[2 * step + 1]);
    }
#pragma unroll
    for (u32 own = 0; own < FEATURE_TILES; own++) {
        float products[TOKEN_TILES][4] = {};
#pragma unroll
        for (u32 i = 0; i < STEPS * PLANES; i++) {
            const u32 step = i / PLANES, plane = i % PLANES, word = codes[own].words[plane][step];
            const u32 a[4] = {as_bf16(word, 0, plane), as_bf16(word, 1, plane), as_bf16(word, 2, plane), as_bf16(word, 3, plane)};
#pragma unroll
            for (u32 tile = 0; tile < TOKEN_TILES; tile++) {
                mma(products[tile], a, inputs[tile].pairs[2 * step], inputs[tile].pairs[2 * step + 1]);
            }
        }
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const float2 scale = unpack_scale(codes[own].scales[half]);
            const float bias = fmaf(-OFFSET, scale.x, scale.y);
#pragma unroll
            for (u32 i = 0; i < 2 * TOKEN_TILES; i++) {
                float& sum = sums[own][i / 2][2 * half + i % 2];
                sum += fmaf(scale.x, products[i / 2][2 * half + i % 2], bias * totals[i / 2][i % 2]);
            }
        }
    }
}

// The arguments and the grid are those of linear.cu, with weights as prelude.cuh describes them.
extern "C" __global__ void __launch_bounds__(THREADS, TOGETHER)
linear(const u32* weight, const bf16* input, Rows rows, u32 cols, Epilogue epilogue) {
    // The padding puts a warp's writes in different banks.
    __shared__ __align__(8) float partials[WARPS][8][FEATURES + 4];
    BlockTile block_tile;
    if (!take_block_tile<FEATURES, TOKENS>(block_tile, rows)) return;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, groups = cols / GROUP;
    weight += ((u64)block_tile.expert * epilogue.features + block_tile.first_feature) / 16 * groups * RECORD;

    Codes codes[DEPTH][FEATURE_TILES];
    auto load_codes = [&](Codes (&to)[FEATURE_TILES], u32 group) {
#pragma unroll
        for (u32 own = 0; own < FEATURE_TILES; own++) {
            const u32* record = weight + (own * groups + group) * RECORD;
#pragma unroll
            for (u32 plane = 0; plane < PLANES; plane++) {
                stream_words(to[own].words[plane], record + (plane * 32 + lane) * STEPS);
            }
            stream_words(to[own].scales, record + RECORD - 16 + lane / 4 * 2);
        }
    };
#pragma unroll
    for (u32 slot = 0, group = warp; slot < DEPTH; slot++, group += WARPS) {
        if (group < groups) load_codes(codes[slot], group);
    }
#if __CUDA_ARCH__ >= 900
    // The rest of a short row can wait in L2.
    const u32 rest = (groups - min(groups, DEPTH * WARPS)) * RECORD * 4;
    if (FEATURE_TILES == 1 && threadIdx.x == 0 && rest > 0 && rest <= 64 << 10) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(weight + DEPTH * WARPS * RECORD), "r"(rest));
    }
#endif
    const u32 live = live_tokens(block_tile, rows);
    await_inputs();
    if (live == 0) return;

    // A lane has a quarter of each group's columns, for one token of each tile. Absent tokens are zeros.
    Inputs inputs[DEPTH][TOKEN_TILES] = {};
    const bf16* lines[TOKEN_TILES];
#pragma unroll
    for (u32 tile = 0, token = lane / 4; tile < TOKEN_TILES; tile++, token += 8) {
        lines[tile] = token < live ? input + (u64)input_row(block_tile, rows, token) * cols + lane % 4 * (GROUP / 4) : nullptr;
    }
    auto load_inputs = [&](Inputs (&to)[TOKEN_TILES], u32 group) {
#pragma unroll
        for (u32 i = 0; i < TOKEN_TILES * STEPS / 2; i++) {
            const u32 tile = i / (STEPS / 2), part = i % (STEPS / 2);
            if (!lines[tile]) continue;
            const uint4 eight = ((const uint4*)(lines[tile] + group * GROUP))[part];
            u32* pairs = to[tile].pairs + 4 * part;
            pairs[0] = eight.x, pairs[1] = eight.y, pairs[2] = eight.z, pairs[3] = eight.w;
        }
    };
#pragma unroll
    for (u32 slot = 0, group = warp; slot < DEPTH; slot++, group += WARPS) {
        if (group < groups) load_inputs(inputs[slot], group);
    }

    // In the end a thread has one pair of features for one token of each tile.
    const u32 own_token = threadIdx.x / (FEATURES / 2), own_pair = threadIdx.x % (FEATURES / 2) * 2;
    const u32 feature = block_tile.first_feature + own_pair;
    auto is_live = [&](u32 tile) { return own_token < 8 && 8 * tile + own_token < live && feature < epilogue.features; };
    Fetched fetched = {};
    if (is_live(0)) fetched = fetch(epilogue, output_row(block_tile, own_token), feature);

    float sums[FEATURE_TILES][TOKEN_TILES][4] = {};
    for (u32 first = warp; first < groups; first += DEPTH * WARPS) {
#pragma unroll
        for (u32 slot = 0; slot < DEPTH; slot++) {
            const u32 group = first + slot * WARPS, next = group + DEPTH * WARPS;
            if (group < groups) add_group(sums, codes[slot], inputs[slot]);
            if (next < groups) load_codes(codes[slot], next), load_inputs(inputs[slot], next);
        }
    }

#pragma unroll
    for (u32 tile = 0; tile < TOKEN_TILES; tile++) {
        if (tile > 0) __syncthreads();
#pragma unroll
        for (u32 i = 0; i < 4 * FEATURE_TILES; i++) {
            partials[warp][lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i / 4][tile][i % 4];
        }
        __syncthreads();
        if (!is_live(tile)) continue;
        const u32 row = output_row(block_tile, 8 * tile + own_token);
        if (tile > 0) fetched = fetch(epilogue, row, feature);
        float2 pair = make_float2(0.0f, 0.0f);
#pragma unroll
        for (u32 other = 0; other < WARPS; other++) {
            const float2 partial = *(const float2*)&partials[other][own_token][own_pair];
            pair.x += partial.x, pair.y += partial.y;
        }
        finish_pair(epilogue, row, feature, pair, fetched);
    }
}
