// Adds a block's outputs to the residual stream, and normalises the result for the linears that follow.
//
// Tiling: a block takes one token. Each thread keeps every 512th group of four values in registers.
//
// Order of summation: a token's experts from the best down. For a norm, each thread's ascending
// groups, and then a fixed tree.

constexpr u32 THREADS = 512, GROUPS = HIDDEN / 4, KEPT = (GROUPS + THREADS - 1) / THREADS;
constexpr u32 MAX_NORMED_OUTPUTS = 3;

// With a null gain there is none.
struct Norm {
    const float4* gain;
    float eps;
    u32 padding;
};

struct AddNorm {
    float4* residual;
    const float4* dense;  // [tokens, HIDDEN padded to 64], or null
    const float4* bias;   // Or null.
    const uint2* routed;   // [tokens, TOP_K, HIDDEN] in bf16, or null
    const float* weights;  // [tokens, TOP_K]
    const float* scale;    // Or null.
    const u32* count;
    Norm dense_norm, routed_norm, sum_norm, next[MAX_NORMED_OUTPUTS];
    uint2* normed[MAX_NORMED_OUTPUTS];
};

struct Row {
    float4 groups[KEPT];
};

#define EACH_GROUP _Pragma("unroll") for (u32 i = 0, group = threadIdx.x; i < KEPT; i++, group += THREADS) if (group < GROUPS)

DEVICE Row load(const float4* from) {
    Row row = {};
    EACH_GROUP if (from) row.groups[i] = from[group];
    return row;
}

DEVICE float4 add(float4 a, float4 b, float factor = 1.0f) {
    return make_float4(fmaf(b.x, factor, a.x), fmaf(b.y, factor, a.y), fmaf(b.z, factor, a.z), fmaf(b.w, factor, a.w));
}

DEVICE float mean_square(const Row& row) {
    float sum = 0.0f;
    EACH_GROUP {
        const float4 v = row.groups[i];
        sum += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
    }
    return across_block<THREADS / 32>(sum, Sum()) / HIDDEN;
}

DEVICE float4 scaled(float4 v, float scale, float4 g) {
    return make_float4(v.x * scale * g.x, v.y * scale * g.y, v.z * scale * g.z, v.w * scale * g.w);
}

DEVICE void normalize(Row& row, const Norm& norm, const Row& gain) {
    if (!norm.gain) return;
    const float scale = rsqrtf(mean_square(row) + norm.eps);
    EACH_GROUP row.groups[i] = scaled(row.groups[i], scale, gain.groups[i]);
}

// Grid: (tokens).
extern "C" __global__ void __launch_bounds__(THREADS) add_norm(const __grid_constant__ AddNorm args) {
    release_next_kernel();
    const u64 token = blockIdx.x;
    if (token >= *args.count) return;
    const Row dense_norm = load(args.dense_norm.gain), routed_norm = load(args.routed_norm.gain), sum_norm = load(args.sum_norm.gain);
    Row next[MAX_NORMED_OUTPUTS];
#pragma unroll
    for (u32 n = 0; n < MAX_NORMED_OUTPUTS; n++) next[n] = load(args.next[n].gain);
    const Row bias = load(args.bias);
    const float scale = args.scale ? *args.scale : 1.0f;
    await_inputs();

    Row residual = load(args.residual + token * GROUPS), routed = {};
    Row sum = load(args.dense ? args.dense + token * ((GROUPS + 15) / 16 * 16) : nullptr);
    EACH_GROUP sum.groups[i] = add(sum.groups[i], bias.groups[i]);
    if (args.routed) {
#pragma unroll
        for (u64 slot = token * TOP_K, rank = 0; rank < TOP_K; slot++, rank++) {
            EACH_GROUP {
                const uint2 four = args.routed[slot * GROUPS + group];
                const float2 a = unpack(four.x), b = unpack(four.y);
                routed.groups[i] = add(routed.groups[i], make_float4(a.x, a.y, b.x, b.y), args.weights[slot]);
            }
        }
    }
    normalize(sum, args.dense_norm, dense_norm);
    normalize(routed, args.routed_norm, routed_norm);
    EACH_GROUP sum.groups[i] = add(sum.groups[i], routed.groups[i]);
    normalize(sum, args.sum_norm, sum_norm);
    EACH_GROUP {
        residual.groups[i] = add({}, add(residual.groups[i], sum.groups[i]), scale);
        args.residual[token * GROUPS + group] = residual.groups[i];
    }

    const float mean = mean_square(residual);
#pragma unroll
    for (u32 n = 0; n < MAX_NORMED_OUTPUTS; n++) {
        if (!args.next[n].gain) break;
        EACH_GROUP {
            const float4 v = scaled(residual.groups[i], rsqrtf(mean + args.next[n].eps), next[n].groups[i]);
            args.normed[n][token * GROUPS + group] = make_uint2(pack(v.x, v.y), pack(v.z, v.w));
        }
    }
}
