// Chooses each token's experts, and cuts each expert's tokens into tiles for linear.cu.
//
// Tiling: a block takes one token, with a thread for each expert. The last block to end makes the tiles.
//
// Order of summation: the softmax adds its terms from the best down. Atomics decide only which tile
// a token lands in, which changes none of its bits.

constexpr u32 THREADS = (EXPERTS + 31) / 32 * 32;

struct Route {
    const float* scores;  // [tokens, EXPERTS padded to 64]
    const float* biases;  // One for each expert, or null.
    const float* scales;  // One for each expert, or null.
    const u32* count;
    float* weights;  // [tokens, TOP_K]. An index into this is a slot.
    u32* members;    // [EXPERTS, max_tokens] of slots
    u32* tallies;    // One for each expert and one of ended blocks, zero between kernels.
    ExpertTile* tiles;     // The first's `live` counts the others.
    const u32* earlier_experts;  // Or null. The experts that run here are added, in `experts`.
    u32* experts;
    u32 max_tokens, tile_tokens, renormalize, padding;
};

// Grid: (tokens).
extern "C" __global__ void __launch_bounds__(THREADS) route(const __grid_constant__ Route args) {
    __shared__ u32 keys[THREADS];
    __shared__ float sorted[THREADS];
    release_next_kernel();
    const u32 token = blockIdx.x, expert = threadIdx.x, count = *args.count;
    if (token >= count) return;
    const bool is_real = expert < EXPERTS;
    const float scale = args.scales && is_real ? args.scales[expert] : 1.0f;
    const float bias = args.biases && is_real ? args.biases[expert] : 0.0f;
    await_inputs();

    // Ranking by bits gives every expert a place of its own, even among NaN.
    const float score = is_real ? args.scores[token * ((EXPERTS + 63) / 64 * 64) + expert] + bias : 0.0f;
    const u32 bits = __float_as_uint(score), key = bits >> 31 ? ~bits : bits | 0x80000000u;
    keys[expert] = key;
    __syncthreads();
    u32 rank = 0;
#pragma unroll
    for (u32 other = 0; other < EXPERTS; other++) rank += keys[other] > key || (keys[other] == key && other < expert);
    if (is_real) sorted[rank] = score;
    __syncthreads();
    if (is_real && rank < TOP_K) {
        const u32 slot = token * TOP_K + rank;
        args.members[expert * args.max_tokens + atomicAdd(args.tallies + expert, 1)] = slot;
        float total = 0.0f;
        for (u32 i = 0; i < (args.renormalize ? TOP_K : EXPERTS); i++) total += __expf(sorted[i] - sorted[0]);
        args.weights[slot] = __expf(score - sorted[0]) / total * scale;
    }
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(args.tallies + EXPERTS, count - 1) == count - 1)) return;
    __threadfence();

    const u32 members = is_real ? atomicExch(args.tallies + expert, 0) : 0;
    keys[expert] = (members + args.tile_tokens - 1) / args.tile_tokens;
    const u32 running = __syncthreads_count(members > 0);
    u32 tile = 1;
#pragma unroll
    for (u32 other = 0; other < EXPERTS; other++) tile += other < expert ? keys[other] : 0;
    for (u32 done = 0; done < members; done += args.tile_tokens) {
        args.tiles[tile++] = {expert, expert * args.max_tokens + done, min(members - done, args.tile_tokens)};
    }
    if (expert == EXPERTS - 1) {
        args.tiles[0].live = tile - 1;
        *args.experts = running + (args.earlier_experts ? *args.earlier_experts : 0);
    }
}
