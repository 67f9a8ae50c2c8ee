// Paged causal attention on tensor cores. Prefill and decode are this one source, built with
// different WARPS.
//
// Tiling: a warp owns 16 queries, each a (token, head) of one KV head, and a SLICE of their
// dimensions. A block walks tiles of TILE keys, as keys.cuh brings them. Tiles make splits of 256
// keys, and both lie at absolute positions. With SINKS, the sink is a split of its own before them.
// PARTS warps may share a slice: each scores a part of the keys, and sums a part of the dimensions.
//
// Order of summation: a score adds its slices in ascending order. Within a split, an online softmax
// runs over ascending tiles; then `merge` folds the splits in ascending order. A tile or split that a
// query cannot see leaves its sums exactly as they were. So it does not matter which queries share a
// block, nor whether one block walks all splits or, for a decoding sequence, several blocks take them and
// the last to finish merges.
//
// With SHARED_PREFIX, a block takes one split for several decoding sequences that have the same pages there, and so reads it
// once for all of them. It only leaves partial results, which the kernel for decoding then merges with the sequences' own.

constexpr u32 SPLIT = 256;
constexpr u32 PARTIAL_LEN = HEAD_DIM + 4;  // The output sums, the row's maximum and sum, and padding.
constexpr u32 PART_KEYS = TILE / PARTS, PART_DIMS = SLICE / PARTS;
constexpr u32 TEAM = SLICES * PARTS;  // The warps that have the same queries.
// A row's maximum before any key. It is finite, so that the difference of two maxima is never NaN.
constexpr float NO_MAX = -1e30f;

// Up to 64 consecutive tokens of one sequence. With SHARED_PREFIX it is up to 64 decoding spans from index `token` on,
// and the split that begins at `position`.
struct Span {
    u32 token, count, position, sequence;
    u32 partials;  // The sequence's first slot for partial results, or NONE to walk in one block.
    u32 first_new;  // The sequence's first position in this step.
    u32 shared_splits;  // In layers without a window, so many of its first splits are done with SHARED_PREFIX.
    u32 block_rest;  // The rows after its first token in that one's draft block, or in its image's tile.
};

struct Attention {
    const bf16* queries;  // [tokens, query_heads, HEAD_DIM], like out
    bf16* out;
    const bf16* pages;  // [pages, slot_heads, (key, value)] of blocks
    const Span* spans;
    const u32* span_count;
    const Span* decode_spans;
    const int* tables;  // [sequences, groups, 2] of where each table would start and does, then the tables
    float* partials;    // [slots, query_heads, PARTIAL_LEN]
    u32* arrivals;      // [spans, grid.y], zero between kernels
    const float* sink_logits;  // Or null. For each query head, the score of a key whose value is zero. The fold starts with it.
    u32 query_heads, kv_heads, slot_len, groups, group, window;
    float scale_log2;
    u32 sink, slot_heads;
    u32 overlaps;  // Whether the step has both a kernel for prompts and one for decoding. They then run side by side.
    u32 sees_block;  // Whether a query also sees the rest of its block.
    u32 first_key;   // No query sees an earlier position.
};

// A lane's share of two queries: rows lane / 4 and lane / 4 + 8 of the warp's sixteen. If HALVES is 1,
// the warp has at most eight queries, and only the first row is used.
struct Sums {
    float out[PART_DIMS / 8][4];
    float row_max[2], row_sum[2];
};

DEVICE void clear(Sums& sums) {
    sums = {};
    sums.row_max[0] = sums.row_max[1] = NO_MAX;
}

DEVICE float weight(float score, float row_max, float scale_log2) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"((score - row_max) * scale_log2));
    return result;
}

// Raises `row_max` to cover `other`, and gives the factors for the sums under each.
DEVICE float2 merge_maxima(float& row_max, float other, float scale_log2) {
    const float old = row_max;
    row_max = fmaxf(old, other);
    return make_float2(weight(old, row_max, scale_log2), weight(other, row_max, scale_log2));
}

DEVICE float merge(float sum, float other, float2 factors) {
    return fmaf(sum, factors.x, other * factors.y);
}

DEVICE u32 normalized(float first, float second, float row_sum) {
    const float inverse = __frcp_rn(row_sum);
    return pack(first * inverse, second * inverse);
}

DEVICE u32 first_visible(u32 position, const Attention& args) {
    return max(position + 1 - min(position + 1, args.window), SINKS ? args.sink : args.first_key);
}

// One block's queries, and the keys past the sink that any of them sees.
struct Walk {
    const Attention& args;
    Keys keys;
    char* shared;
    u32 first_key, end_key;
    u32 positions[2];
    u32 block_last;     // Every query sees at least as far as this key.
    u32 last_position;  // Of the whole warp.
    u32 slice, part;    // The first dimension that the warp scores, and the first that it sums.
    u64 offsets[2];     // Of the head, in the queries and the output.
    bool live[2];
};

// After the stages come the decoded tile, if KV is quantised, and then the warps' partial scores.
constexpr u32 DECODED = STAGES * STAGE_BYTES, EXCHANGE = DECODED + (BITS == 16 ? 0 : TILE_BYTES);

// Gives each warp of a team the whole scores of the tile.
DEVICE void pool_scores(const Walk& walk, const float (&own)[PART_KEYS / 8][4], float (&scores)[TILE / 8][4]) {
    const u32 warp = threadIdx.x / 32, team = warp / TEAM;
    float4* pool = (float4*)(walk.shared + EXCHANGE) + threadIdx.x % 32;
#pragma unroll
    for (u32 i = 0; i < PART_KEYS / 8; i++) {
        pool[(warp * (PART_KEYS / 8) + i) * 32] = make_float4(own[i][0], own[i][1], own[i][2], own[i][3]);
    }
    asm volatile("barrier.sync %0, %1;" :: "r"(WARPS == 1 ? 1 : 1 + team), "n"(32 * TEAM) : "memory");
#pragma unroll
    for (u32 i = 0; i < TILE / 8; i++) {
        auto of = [&](u32 slice) { return pool[((team * SLICES + slice) * (TILE / 8) + i) * 32]; };
        float4 sum = of(0);
#pragma unroll
        for (u32 slice = 1; slice < SLICES; slice++) {
            const float4 more = of(slice);
            sum = make_float4(sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w);
        }
        scores[i][0] = sum.x, scores[i][1] = sum.y, scores[i][2] = sum.z, scores[i][3] = sum.w;
    }
}

DEVICE void add_tile(const Walk& walk, const u32 (&queries)[SLICE / 16][4], u32 first, bool is_sink, u32 tile,
                     Sums& sums) {
    const u32 lane = threadIdx.x % 32, own_keys = threadIdx.x / 32 % PARTS * PART_KEYS;
    float own[PART_KEYS / 8][4] = {}, scores[TILE / 8][4];
    const u32 keys = tile + 2 * walk.slice + (own_keys + lane % 8 + lane / 16 * 8) * LINE_BYTES + lane / 8 % 2 * 16;
#pragma unroll
    for (u32 dim = 0; dim < SLICE / 16; dim++) {
#pragma unroll
        for (u32 key = 0; key < PART_KEYS / 16; key++) {
            u32 loaded[4];
            load_matrices(loaded, keys + key * 16 * LINE_BYTES + dim * 32);
            mma(own[2 * key], queries[dim], loaded[0], loaded[1]);
            mma(own[2 * key + 1], queries[dim], loaded[2], loaded[3]);
        }
    }
    if constexpr (TEAM > 1) {
        pool_scores(walk, own, scores);
    } else {
#pragma unroll
        for (u32 i = 0; i < TILE / 2; i++) scores[i / 4][i % 4] = own[i / 4][i % 4];
    }

    u32 weights[TILE / 16][4] = {};
#pragma unroll
    for (u32 half = 0; half < HALVES; half++) {
        const u32 position = walk.positions[half], furthest = max(position, walk.block_last);
        const u32 last = is_sink ? min(furthest, walk.args.sink - 1) : furthest;
        const u32 oldest = is_sink ? 0 : first_visible(position, walk.args);
        if (first < oldest || first + TILE - 1 > last) {
#pragma unroll
            for (u32 i = 0; i < TILE / 4; i++) {
                const u32 key = first + i / 2 * 8 + lane % 4 * 2 + i % 2;
                if (key < oldest || key > last) scores[i / 2][2 * half + i % 2] = -INFINITY;
            }
        }
        float row_max = NO_MAX;
#pragma unroll
        for (u32 i = 0; i < TILE / 4; i++) row_max = fmaxf(row_max, scores[i / 2][2 * half + i % 2]);
        const float scale = walk.args.scale_log2;
        const float shrink = merge_maxima(sums.row_max[half], across_lanes<4>(row_max, Max()), scale).x;
        float row_sum = 0.0f;
#pragma unroll
        for (u32 i = 0; i < TILE / 8; i++) {
            const float a = weight(scores[i][2 * half], sums.row_max[half], scale);
            const float b = weight(scores[i][2 * half + 1], sums.row_max[half], scale);
            weights[i / 2][i % 2 * 2 + half] = pack(a, b);
            row_sum += a + b;
        }
        sums.row_sum[half] = fmaf(sums.row_sum[half], shrink, row_sum);
#pragma unroll
        for (u32 i = 0; i < PART_DIMS / 4; i++) sums.out[i / 2][2 * half + i % 2] *= shrink;
    }

    const u32 values = tile + 2 * walk.part + (TILE + lane % 16) * LINE_BYTES + lane / 16 * 16;
#pragma unroll
    for (u32 key = 0; key < TILE / 16; key++) {
#pragma unroll
        for (u32 dim = 0; dim < PART_DIMS / 16; dim++) {
            u32 loaded[4];
            load_matrices_transposed(loaded, values + key * 16 * LINE_BYTES + dim * 32);
            mma(sums.out[2 * dim], weights[key], loaded[0], loaded[1]);
            mma(sums.out[2 * dim + 1], weights[key], loaded[2], loaded[3]);
        }
    }
}

// Walks the sink, or else the keys from `begin` to `end`, and hands each split's sums to `keep`.
template <typename Keep>
DEVICE void walk_keys(const Walk& walk, bool is_sink, u32 begin, u32 end, Keep keep) {
    const u32 first_key = is_sink ? 0 : max(begin, walk.first_key), stages = shared_address(walk.shared);
    begin = first_key / TILE * TILE;
    end = min(is_sink ? walk.args.sink : end, walk.end_key);
#pragma unroll 1
    for (u32 stage = 0; stage < STAGES; stage++) {
        const u32 first = begin + stage * TILE;
        if (first < end) load_tile(walk.keys, first_key, end, first, stages + stage * STAGE_BYTES);
        commit_copies();
    }
    if (!walk.keys.are_ready) await_inputs();
    u32 queries[SLICE / 16][4];
#pragma unroll
    for (u32 i = 0; i < SLICE / 4; i++) {
        const bf16* pair = walk.args.queries + walk.offsets[i % 2] + walk.slice + i / 2 * 8 + threadIdx.x % 4 * 2;
        queries[i / 4][i % 4] = *(const u32*)pair;
    }

    Sums sums;
    clear(sums);
#pragma unroll 1
    for (u32 first = begin, stage = 0; first < end; first += TILE, stage = (stage + 1) % STAGES) {
        const u32 buffer = stages + stage * STAGE_BYTES;
        await_copies<STAGES - 1>();
        if (BITS < 16) decode_tile(walk.shared + stage * STAGE_BYTES, walk.shared + DECODED);
        __syncthreads();
        if (first <= walk.last_position) add_tile(walk, queries, first, is_sink, BITS < 16 ? stages + DECODED : buffer, sums);
        __syncthreads();
        if (first + STAGES * TILE < end) load_tile(walk.keys, first_key, end, first + STAGES * TILE, buffer);
        commit_copies();
        if ((first + TILE) % SPLIT == 0 || first + TILE >= end) {
#pragma unroll
            for (u32 half = 0; half < HALVES; half++) sums.row_sum[half] = across_lanes<4>(sums.row_sum[half], Sum());
            keep(sums);
            clear(sums);
        }
    }
}

DEVICE void attend_alone(const Walk& walk) {
    Sums all;
    clear(all);
    if (const float* logits = walk.args.sink_logits) {
#pragma unroll
        for (u32 half = 0; half < HALVES; half++) {
            all.row_max[half] = logits[(u32)(walk.offsets[half] / HEAD_DIM) % walk.args.query_heads];
            all.row_sum[half] = 1.0f;
        }
    }
    auto keep = [&](const Sums& split) {
#pragma unroll
        for (u32 half = 0; half < HALVES; half++) {
            const float2 factors = merge_maxima(all.row_max[half], split.row_max[half], walk.args.scale_log2);
            all.row_sum[half] = merge(all.row_sum[half], split.row_sum[half], factors);
#pragma unroll
            for (u32 i = 0; i < PART_DIMS / 4; i++) {
                float& sum = all.out[i / 2][2 * half + i % 2];
                sum = merge(sum, split.out[i / 2][2 * half + i % 2], factors);
            }
        }
    };
#pragma unroll 1
    for (u32 part = !SINKS; part < 2; part++) walk_keys(walk, SINKS && part == 0, 0, walk.end_key, keep);
#pragma unroll
    for (u32 i = 0; i < PART_DIMS / 4; i++) {
        const u32 half = i % 2;
        const float* pair = all.out[i / 2] + 2 * half;
        bf16* to = walk.args.out + walk.offsets[half] + walk.part + i / 2 * 8 + threadIdx.x % 4 * 2;
        if (walk.live[half]) *(u32*)to = normalized(pair[0], pair[1], all.row_sum[half]);
    }
}

// Folds the partial results of `heads` heads from `first_head` on, four dimensions to a lane.
DEVICE void merge_partials(const Attention& args, const float* partials, u32 splits, u32 first_head, u32 heads,
                           bf16* out) {
    for (u32 piece = threadIdx.x; piece < heads * (HEAD_DIM / 4); piece += THREADS) {
        float row_max = NO_MAX, row_sum = 0.0f;
        if (args.sink_logits) {
            row_max = args.sink_logits[first_head + piece / (HEAD_DIM / 4)];
            row_sum = 1.0f;
        }
        float4 sum = {};
#pragma unroll 8
        for (u32 split = 0; split < splits; split++) {
            const u32 head = split * args.query_heads + piece / (HEAD_DIM / 4);
            const float* partial = partials + (u64)head * PARTIAL_LEN;
            const float4 other = __ldcg((const float4*)partial + piece % (HEAD_DIM / 4));
            const float2 max_and_sum = __ldcg((const float2*)(partial + HEAD_DIM));
            const float2 factors = merge_maxima(row_max, max_and_sum.x, args.scale_log2);
            row_sum = merge(row_sum, max_and_sum.y, factors);
            sum = make_float4(merge(sum.x, other.x, factors), merge(sum.y, other.y, factors),
                              merge(sum.z, other.z, factors), merge(sum.w, other.w, factors));
        }
        ((uint2*)out)[piece] = make_uint2(normalized(sum.x, sum.y, row_sum), normalized(sum.z, sum.w, row_sum));
    }
}

DEVICE void store_partial(const Walk& walk, const Sums& sums, u32 half, float* partial) {
    float2* to = (float2*)partial;
#pragma unroll
    for (u32 i = 0; i < PART_DIMS / 8; i++) {
        const float* pair = sums.out[i] + 2 * half;
        to[walk.part / 2 + i * 4 + threadIdx.x % 4] = make_float2(pair[0], pair[1]);
    }
    if (threadIdx.x % 4 == 0 && walk.part == 0) to[HEAD_DIM / 2] = make_float2(sums.row_max[half], sums.row_sum[half]);
}

// `heads` counts from the first head of the first slot of partial results.
DEVICE void attend_to_shared_split(const Walk& walk, const u32 (&heads)[2]) {
    walk_keys(walk, false, walk.first_key, walk.end_key, [&](const Sums& sums) {
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            if (walk.live[half]) store_partial(walk, sums, half, walk.args.partials + (u64)heads[half] * PARTIAL_LEN);
        }
    });
}

// Takes every gridDim.x-th split of a single token's own keys, for `heads` heads from `first_head` on.
DEVICE void attend_in_splits(const Walk& walk, const Span& span, u32 first_head, u32 heads) {
    const Attention& args = walk.args;
    const u32 first_split = walk.first_key / SPLIT, splits = (walk.end_key - 1) / SPLIT + 1 - first_split + SINKS;
    const u32 done = args.window == NONE ? span.shared_splits : 0;
    if (done + blockIdx.x >= splits) return;
    float* partials = args.partials + ((u64)span.partials * args.query_heads + first_head) * PARTIAL_LEN;
    for (u32 split = done + blockIdx.x; split < splits; split += gridDim.x) {
        const u32 begin = (first_split + split - SINKS) * SPLIT;
        walk_keys(walk, SINKS && split == 0, begin, begin + SPLIT, [&](const Sums& sums) {
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
                const u32 head = split * args.query_heads + threadIdx.x % 32 / 4 + half * 8;
                if (walk.live[half]) store_partial(walk, sums, half, partials + (u64)head * PARTIAL_LEN);
            }
        });
    }
    __threadfence();
    __syncthreads();
    const u32 others = min(splits - done, gridDim.x) - 1;
    u32* arrivals = args.arrivals + blockIdx.z * gridDim.y + blockIdx.y;
    // The last arrival wraps the counter back to zero.
    if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(arrivals, others) == others)) return;
    __threadfence();
    const u64 offset = ((u64)span.token * args.query_heads + first_head) * HEAD_DIM;
    merge_partials(args, partials, splits, first_head, heads, args.out + offset);
}

DEVICE void attend(const Attention& args, char* stages) {
    if (blockIdx.z >= *args.span_count) return;
    const Span span = args.spans[blockIdx.z];
    const u32 group = args.query_heads / args.kv_heads, kv_head = blockIdx.y % args.kv_heads;
    const u32 first_query = blockIdx.y / args.kv_heads * 16 * WARPS;
    const u32 end_query = min(first_query + 16 * WARPS, span.count * group);
    if (first_query >= end_query) return;

    Walk walk = {args};
    const int* starts = args.tables + 2 * (span.sequence * args.groups + args.group + kv_head / args.slot_heads);
    walk.keys = {(const char*)args.pages + kv_head % args.slot_heads * 2 * BLOCK_BYTES, args.tables + starts[0],
                 args.tables + starts[1], 2 * args.slot_len, WARPS == 1 || SHARED_PREFIX ? span.first_new : 0,
                 WARPS == 1 && args.overlaps};
    walk.shared = stages;
    walk.part = threadIdx.x / 32 % TEAM * PART_DIMS;
    walk.slice = walk.part / SLICE * SLICE;
    auto position_of = [&](u32 query) { return span.position + (SHARED_PREFIX ? SPLIT - 1 : query / group); };
    walk.first_key = SHARED_PREFIX ? span.position : first_visible(position_of(first_query), args);
    walk.block_last = !SHARED_PREFIX && args.sees_block ? span.position + span.block_rest : 0;
    walk.end_key = max(position_of(end_query - 1), walk.block_last) + 1;
    const u32 warp_query = first_query + threadIdx.x / 32 / TEAM * 16;
    walk.last_position = max(position_of(min(warp_query + 15, end_query - 1)), walk.block_last);
    u32 partial_heads[2];
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        // Spare rows repeat the block's last query, and are not stored.
        const u32 wanted = warp_query + threadIdx.x % 32 / 4 + half * 8, query = min(wanted, end_query - 1);
        const u32 head = kv_head * group + query % group;
        u64 token = span.token + query / group;
        if (SHARED_PREFIX) {
            const Span& member = args.decode_spans[token];
            partial_heads[half] = (member.partials + span.position / SPLIT) * args.query_heads + head;
            token = member.token;
        }
        walk.live[half] = half < HALVES && wanted < end_query;
        walk.positions[half] = position_of(query);
        walk.offsets[half] = (token * args.query_heads + head) * HEAD_DIM;
    }

    if (SHARED_PREFIX) {
        attend_to_shared_split(walk, partial_heads);
    } else if (WARPS == 1 && span.partials != NONE) {
        attend_in_splits(walk, span, kv_head * group + first_query, end_query - first_query);
    } else if (blockIdx.x == 0) {
        attend_alone(walk);
    }
}

// Grid: (blocks that share a decoding sequence's splits, kv_heads * blocks of queries in a span, spans).
extern "C" __global__ void __launch_bounds__(THREADS, PARTS > 1 ? 512 / THREADS : 1)
attention(const __grid_constant__ Attention args) {
    extern __shared__ __align__(16) char stages[];
    // Prompts are bound by arithmetic and decoding by memory, so they do well together. The kernel for prompts waits for the
    // inputs of both before it releases the other, which then waits only in its last block, so as not to end first.
    if (WARPS > 1 && !SHARED_PREFIX && args.overlaps) await_inputs();
    release_next_kernel();
    attend(args, stages);
    if (WARPS == 1 && blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1 && blockIdx.z == gridDim.z - 1) await_inputs();
}
