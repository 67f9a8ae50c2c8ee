// Applies the bias, the norm and RoPE to whole heads, and stores keys and values in
// BITS bits as model/kv/quant.rs defines it.
//
// Tiling: a warp takes one head of one token, in runs of 64 dimensions with a pair to each lane.
//
// Order of summation (norm): each lane's ascending runs, then a fixed tree.

constexpr u32 RUNS = (HEAD_DIM + 63) / 64, HEADS_IN_BLOCK = 4;

struct QkNormRope {
    const float* projected;  // [tokens, stride]
    const float* bias;       // Null if there is none.
    const u32* count;
    const Token* tokens;
    u32 stride, heads, norms_values;
    float eps;
    float query_beta;  // See QueryScaling. The period is 0 if there is none.
    u32 query_period;
};

// One launch can serve several layers of one shape, whose heads follow each other in the projection.
struct RopeLayers {
    const float* gains[8];  // Of queries and then keys, or null.
    bf16* pages[8];
    const u32* slots[8];
};

// Multiplies a warp's 64 values by the orthonormal Hadamard matrix.
DEVICE float2 hadamard(float2 pair) {
    pair = make_float2(pair.x + pair.y, pair.x - pair.y);
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
        pair.x = fmaf(sign, pair.x, __shfl_xor_sync(WHOLE_WARP, pair.x, distance));
        pair.y = fmaf(sign, pair.y, __shfl_xor_sync(WHOLE_WARP, pair.y, distance));
    }
    return make_float2(pair.x * 0.125f, pair.y * 0.125f);
}

// At 4 bits, byte i of a word holds values i and i + 4 of eight.
DEVICE void store_codes(char* block, u32 position, u32 at, float2 pair) {
    constexpr u32 GROUP = scale_group(BITS);
    constexpr float TOP = (1 << BITS) - 1;
    const float lowest = unpack(pack(-across_lanes<GROUP / 2>(-fminf(pair.x, pair.y), Max()), 0.0f)).x;
    const float highest = across_lanes<GROUP / 2>(fmaxf(pair.x, pair.y), Max());
    const u32 scale = pack(fmaxf((highest - lowest) / TOP, 1e-30f), lowest);
    auto code = [&](float value) { return (u32)fminf(fmaxf((value - lowest) / unpack(scale).x + 0.5f, 0.0f), TOP); };
    const u32 both = code(pair.x) | code(pair.y) << 8;
    char* to = block + (position * HEAD_DIM + at) * BITS / 8;
    if (BITS == 8) {
        *(unsigned short*)to = both;
    } else {
        const u32 word = across_lanes<4>(both << (at % 4 * 8 + at % 8 / 4 * 4), Sum());
        if (at % 8 == 0) *(u32*)to = word;
    }
    if (at % GROUP == 0) ((u32*)(block + code_bytes(HEAD_DIM, BITS)))[at / GROUP * PAGE_TOKENS + position] = scale;
}

// `e` is as for the fused epilogue. Grid: (tokens, heads / HEADS_IN_BLOCK, layers).
extern "C" __global__ void __launch_bounds__(32 * HEADS_IN_BLOCK)
qk_norm_rope(QkNormRope args, Epilogue e, const __grid_constant__ RopeLayers layers) {
    const float* layer_gains = layers.gains[blockIdx.z];
    args.projected += blockIdx.z * args.heads * HEAD_DIM;
    release_next_kernel();
    const u32 token = blockIdx.x, head = blockIdx.y * HEADS_IN_BLOCK + threadIdx.x / 32;
    if (token >= *args.count || head >= args.heads) return;
    const u32 queries = e.width / HEAD_DIM, kv_head = (head - queries) % e.kv_heads, first = threadIdx.x % 32 * 2;
    const bool is_query = head < queries, is_value = head >= queries + e.kv_heads;
    const u32 slot = is_query ? 0 : layers.slots[blockIdx.z][token * e.groups + kv_head / e.slot_heads];
    float2 pairs[RUNS] = {}, gains[RUNS], cos_sin[RUNS];
#pragma unroll
    for (u32 run = 0, at = first; run < RUNS; run++, at += 64) {
        gains[run] = make_float2(1.0f, 1.0f);
        if (at < HEAD_DIM && args.bias) pairs[run] = *(const float2*)(args.bias + head * HEAD_DIM + at);
        if (at < HEAD_DIM && layer_gains && !is_value) gains[run] = *(const float2*)(layer_gains + !is_query * HEAD_DIM + at);
    }
    await_inputs();
    float squares = 0.0f;
#pragma unroll
    for (u32 run = 0, at = first; run < RUNS; run++, at += 64) {
        if (at >= HEAD_DIM) continue;
        const float2 pair = *(const float2*)(args.projected + (u64)token * args.stride + head * HEAD_DIM + at);
        cos_sin[run] = e.cos_sin[(token * HEAD_DIM + at) / 2];
        pairs[run] = make_float2(pairs[run].x + pair.x, pairs[run].y + pair.y);
        squares += fmaf(pairs[run].x, pairs[run].x, pairs[run].y * pairs[run].y);
    }
    const bool is_normed = layer_gains && (!is_value || args.norms_values);
    float scale = is_normed ? rsqrtf(across_lanes(squares, Sum()) / HEAD_DIM + args.eps) : 1.0f;
    if (is_query && args.query_period) {
        scale *= fmaf(args.query_beta, logf((float)(1 + args.tokens[token].position / args.query_period)), 1.0f);
    }

    char* block = (char*)(layers.pages[blockIdx.z] + (u64)(slot / PAGE_TOKENS) * e.slot_len);
    block += (kv_head % e.slot_heads * 2 + is_value) * block_bytes(HEAD_DIM, BITS);
#pragma unroll
    for (u32 run = 0, at = first; run < RUNS; run++, at += 64) {
        if (at >= HEAD_DIM) continue;
        float2 pair = make_float2(pairs[run].x * scale * gains[run].x, pairs[run].y * scale * gains[run].y);
        if (!is_value) pair = rotate(pair, cos_sin[run]);
        if (!is_value && BITS < 16) pair = hadamard(pair);
        if (is_query) {
            *(u32*)((bf16*)e.out + (u64)token * e.width + head * HEAD_DIM + at) = pack(pair.x, pair.y);
        } else if (BITS == 16) {
            *(u32*)((bf16*)block + slot % PAGE_TOKENS * HEAD_DIM + at) = pack(pair.x, pair.y);
        } else {
            store_codes(block, slot % PAGE_TOKENS, at, pair);
        }
    }
}
