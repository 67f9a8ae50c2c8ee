// The small operations, which work on each token's row alone.
//
// Order of summation (norm): each of 256 threads sums every 256th group of four values in
// ascending order, and the threads' sums meet in a fixed tree.

constexpr u32 THREADS = 256;
constexpr u32 SECTIONS = 9;

struct Sections {
    u32 starts[SECTIONS];  // In units of 16 bytes.
};

// Copies the live part of each section of the step's inputs from host memory. As a kernel it can
// be part of a graph, whatever the lengths. Grid: (any, SECTIONS).
extern "C" __global__ void __launch_bounds__(THREADS)
stage(const uint4* host, uint4* device, const u32* lengths, Sections sections) {
    const u32 start = sections.starts[blockIdx.y], length = lengths[blockIdx.y];
    for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < length; i += gridDim.x * THREADS) {
        device[start + i] = host[start + i];
    }
}

// residual: [tokens, cols]. Grid: (tokens).
extern "C" __global__ void __launch_bounds__(THREADS)
embed(Table table, const Token* tokens, const u32* count, const u32* last_sampled,
      float2* residual, float scale) {
    release_next_kernel();
    await_inputs();
    if (blockIdx.x >= *count) return;
    const Token token = tokens[blockIdx.x];
    const u32 id = token.id == NONE ? last_sampled[token.slot] : token.id;
    const u32 cols = table.cols, *row = table.words + (u64)id * (cols / 2);
    if (token.image_row) {
        for (u32 pair = threadIdx.x; pair < cols / 2; pair += THREADS) {
            residual[(u64)blockIdx.x * (cols / 2) + pair] = unpack(token.image_row[pair]);
        }
        return;
    }
#pragma unroll 4
    for (u32 pair = threadIdx.x; pair < cols / 2; pair += THREADS) {
        const float2 values = table.bits == 16 ? unpack(row[pair])
                                               : make_float2(weight_at(table, id, 2 * pair), weight_at(table, id, 2 * pair + 1));
        residual[(u64)blockIdx.x * (cols / 2) + pair] = make_float2(values.x * scale, values.y * scale);
    }
}

// cos_sin: [tokens, pairs] of (cos, sin). Grid: (tokens), with a thread for each pair.
extern "C" __global__ void
rope_cos_sin(const float* frequencies, const Token* tokens, const u32* count, float2* cos_sin) {
    release_next_kernel();
    await_inputs();
    if (blockIdx.x >= *count) return;
    float2 turn;
    sincosf((float)tokens[blockIdx.x].position * frequencies[threadIdx.x], &turn.y, &turn.x);
    cos_sin[blockIdx.x * blockDim.x + threadIdx.x] = turn;
}

// Rows in FP8, each with the scale that takes its largest value to 448. They are padded with zeros to a multiple of 128 columns.
struct Fp8Rows {
    u32* codes;
    float* scales;
};

// Visits this thread's share of a row of `groups` groups of four values in bf16, and of its padding. The thread has its first
// groups in `kept`, and reads the rest from `row`.
template <u32 KEPT, typename Visit>
DEVICE void own_groups(const uint2 (&kept)[KEPT], const uint2* row, u32 groups, u32 padded, Visit visit) {
#pragma unroll
    for (u32 i = 0, group = threadIdx.x; i < KEPT; i++, group += THREADS) {
        if (group < padded) visit(group, unpack(kept[i].x), unpack(kept[i].y));
    }
    for (u32 group = KEPT * THREADS + threadIdx.x; group < padded; group += THREADS) {
        const uint2 four = group < groups ? row[group] : uint2{};
        visit(group, unpack(four.x), unpack(four.y));
    }
}

template <u32 KEPT>
DEVICE void quantize_row(const uint2 (&kept)[KEPT], const uint2* row, u32 groups, Fp8Rows to) {
    const u32 padded = (groups + 31) / 32 * 32;
    float largest = 1e-30f;
    own_groups(kept, row, groups, padded, [&](u32, float2 a, float2 b) {
        largest = fmaxf(largest, fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(b.x), fabsf(b.y))));
    });
    largest = across_block<THREADS / 32>(largest, Max());
    if (threadIdx.x == 0) to.scales[blockIdx.x] = largest / 448.0f;
    const float factor = 448.0f / largest;
    own_groups(kept, row, groups, padded, [&](u32 group, float2 a, float2 b) {
        to.codes[(u64)blockIdx.x * padded + group] = pack_fp8(a.x * factor, a.y * factor) | pack_fp8(b.x * factor, b.y * factor) << 16;
    });
}

template <u32 KEPT>
DEVICE void quantize_stored_row(const uint2* row, u32 groups, Fp8Rows to) {
    uint2 kept[KEPT] = {};
#pragma unroll
    for (u32 i = 0, group = threadIdx.x; i < KEPT; i++, group += THREADS) {
        if (group < groups) kept[i] = row[group];
    }
    quantize_row(kept, row, groups, to);
}

// values: [count * rows_per_token, cols] in bf16. Grid: (rows).
extern "C" __global__ void __launch_bounds__(THREADS)
to_fp8(const uint2* values, const u32* count, u32 rows_per_token, u32 cols, Fp8Rows to) {
    release_next_kernel();
    if (blockIdx.x >= *count * rows_per_token) return;
    await_inputs();
    const u32 groups = cols / 4;
    if (groups <= 4 * THREADS) quantize_stored_row<4>(values + (u64)blockIdx.x * groups, groups, to);
    else quantize_stored_row<16>(values + (u64)blockIdx.x * groups, groups, to);
}

// RMS norm of each token, or with `samples` of each token that samples. Unless `fp8` is null, it also gets the result.
// Unless `tap` is null, it gets the input in bf16, in rows of `tap_cols`.
// Grid: (rows of out).
extern "C" __global__ void __launch_bounds__(THREADS)
rms_norm(const float4* residual, const float4* gain, const SampleRequest* samples, const u32* count,
         uint2* out, u32 cols, float eps, Fp8Rows fp8, uint2* tap, u32 tap_cols) {
    // This many groups stay in registers, with their gains fetched before the wait.
    constexpr u32 KEPT = 4;
    release_next_kernel();
    if (blockIdx.x >= *count) return;
    const u32 groups = cols / 4;
    residual += (u64)(samples ? samples[blockIdx.x].token : blockIdx.x) * groups;
    out += (u64)blockIdx.x * groups;
    float4 gains[KEPT] = {}, values[KEPT] = {};
#pragma unroll
    for (u32 i = 0, group = threadIdx.x; i < KEPT; i++, group += THREADS) {
        if (group < groups) gains[i] = gain[group];
    }
    await_inputs();

    float sum = 0.0f;
    auto add = [&](float4 v) { sum += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w); };
#pragma unroll
    for (u32 i = 0, group = threadIdx.x; i < KEPT; i++, group += THREADS) {
        if (group < groups) values[i] = residual[group];
    }
#pragma unroll
    for (u32 i = 0; i < KEPT; i++) add(values[i]);
    for (u32 group = KEPT * THREADS + threadIdx.x; group < groups; group += THREADS) {
        add(residual[group]);
    }
    const float scale = rsqrtf(across_block<THREADS / 32>(sum, Sum()) / cols + eps);

    auto scaled = [&](float4 v, float4 g) {
        return make_uint2(pack(v.x * scale * g.x, v.y * scale * g.y),
                          pack(v.z * scale * g.z, v.w * scale * g.w));
    };
    uint2 normed[KEPT] = {};
#pragma unroll
    for (u32 i = 0, group = threadIdx.x; i < KEPT; i++, group += THREADS) {
        if (group < groups) out[group] = normed[i] = scaled(values[i], gains[i]);
    }
    for (u32 group = KEPT * THREADS + threadIdx.x; group < groups; group += THREADS) {
        out[group] = scaled(residual[group], gain[group]);
    }
    if (fp8.codes) quantize_row(normed, out, groups, fp8);
    for (u32 group = threadIdx.x; tap && group < groups; group += THREADS) {
        const float4 v = residual[group];
        tap[(u64)blockIdx.x * (tap_cols / 4) + group] = make_uint2(pack(v.x, v.y), pack(v.z, v.w));
    }
}

// Rounds the residual stream to bf16. Grid: (tokens).
extern "C" __global__ void __launch_bounds__(THREADS)
to_bf16(const float2* residual, const u32* count, u32* out, u32 cols, u32 out_cols) {
    release_next_kernel();
    if (blockIdx.x >= *count) return;
    await_inputs();
    const u64 row = (u64)blockIdx.x * (cols / 2);
    for (u32 pair = threadIdx.x; pair < cols / 2; pair += THREADS) {
        out[(u64)blockIdx.x * (out_cols / 2) + pair] = pack(residual[row + pair].x, residual[row + pair].y);
    }
}

// This layer's columns begin at `first` of the table, and at the start of the projected values.
struct PerLayerEmbedding {
    Table table;
    const float *projected, *gates, *gain;
    bf16* out;
    u32 width, first;
    float eps, scale;
    float2 activation;
};

// Grid: (tokens).
extern "C" __global__ void __launch_bounds__(THREADS)
per_layer_embedding(PerLayerEmbedding args, const Token* tokens, const u32* count, const u32* last_sampled) {
    release_next_kernel();
    const u64 row = blockIdx.x;
    if (row >= *count) return;
    await_inputs();
    const u32 id = tokens[row].id == NONE ? last_sampled[tokens[row].slot] : tokens[row].id;
    const float* projected = args.projected + row * ((args.table.cols + 63) / 64 * 64);
    const float* gates = args.gates + row * ((args.width + 63) / 64 * 64);
    float sum = 0.0f;
    for (u32 i = threadIdx.x; i < args.width; i += THREADS) sum = fmaf(projected[i], projected[i], sum);
    const float scale = rsqrtf(across_block<THREADS / 32>(sum, Sum()) / args.width + args.eps);
    for (u32 i = threadIdx.x; i < args.width; i += THREADS) {
        const float input = projected[i] * scale * args.gain[i] + weight_at(args.table, id, args.first + i) * args.scale;
        args.out[row * args.width + i] = (bf16)pack(gate(make_float2(gates[i], input), args.activation), 0.0f);
    }
}

// Multiplies rows in bf16 by the sigmoid of their gates. With a `gate_step` of 0, one gate serves a whole row. Grid: (tokens, width / 2 / THREADS).
extern "C" __global__ void __launch_bounds__(THREADS)
sigmoid_gate(u32* values, const float* gates, const u32* count, u32 width, u32 gate_stride, u32 gate_step) {
    release_next_kernel();
    const u32 column = 2 * (blockIdx.y * THREADS + threadIdx.x);
    if (blockIdx.x >= *count || column >= width) return;
    await_inputs();
    gates += (u64)blockIdx.x * gate_stride + column * gate_step;
    u32& pair = values[((u64)blockIdx.x * width + column) / 2];
    pair = pack(unpack(pair).x / (1.0f + __expf(-gates[0])), unpack(pair).y / (1.0f + __expf(-gates[gate_step])));
}

// logits: [samples, width]. Grid: (width / 4 / THREADS, samples).
extern "C" __global__ void __launch_bounds__(THREADS)
softcap(float4* logits, const u32* count, u32 width, float cap) {
    release_next_kernel();
    await_inputs();
    const u32 group = blockIdx.x * THREADS + threadIdx.x;
    if (blockIdx.y >= *count || group >= width / 4) return;
    auto capped = [&](float logit) { return cap * tanhf(logit / cap); };
    float4& four = logits[(u64)blockIdx.y * (width / 4) + group];
    four = make_float4(capped(four.x), capped(four.y), capped(four.z), capped(four.w));
}

// The epilogue of a product that cuBLASLt computed, eight features to a thread.
// outputs: [tokens, stride]. Grid: (tokens, features / 8 / THREADS).
extern "C" __global__ void __launch_bounds__(THREADS)
finish(const uint4* outputs, const u32* count, u32 stride, Epilogue e) {
    release_next_kernel();
    const u32 token = blockIdx.x, feature = (blockIdx.y * THREADS + threadIdx.x) * 8;
    if (token >= *count || feature >= e.features) return;
    await_inputs();
    finish_eight(e, token, feature, outputs[((u64)token * stride + feature) / 8]);
}
