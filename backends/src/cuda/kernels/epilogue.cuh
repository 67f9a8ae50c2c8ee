// The epilogues of a linear. The fused kernel and the one that follows cuBLASLt both call
// finish_pair, so they round at the same points.

enum EpilogueKind : u32 { QKV, RESIDUAL, GATE, WIDE, NARROW };

struct Epilogue {
    void* out;            // [tokens, width]: f32 for RESIDUAL and WIDE, else bf16
    bf16* pages;          // QKV: [pages, slot_heads, (key, value), 16, head_dim]
    const u32* slots;     // QKV: [tokens, groups] from this group on, each page * 16 + offset
    const float2* cos_sin;  // QKV: [tokens, head_dim / 2] of (cos, sin)
    const float* biases;  // For experts: [experts, features], or null
    u32 kind, features, width;
    u32 kv_heads, head_dim, slot_len, groups, slot_heads;
    float2 activation;    // GATE: its coefficients
    float limit;          // GATE with biases: gates and ups are clamped to it
    u32 padding;
};

DEVICE float2 expert_bias(const Epilogue& e, u32 expert, u32 feature) {
    return e.biases ? *(const float2*)(e.biases + expert * e.features + feature) : float2{};
}

// As `MoeBiases` in ops.rs. It comes before any rounding, and a NaN stays one.
DEVICE float2 with_bias(const Epilogue& e, float2 pair, float2 bias) {
    if (!e.biases) return pair;
    const float first = __fadd_rn(pair.x, bias.x), second = __fadd_rn(pair.y, bias.y);
    if (e.kind != GATE) return make_float2(first, second);
    return make_float2(first > e.limit ? e.limit : first, (fabsf(second) > e.limit ? copysignf(e.limit, second) : second) + 1.0f);
}

// Stores that take no branch, so that the compiler can interleave the epilogues of many pairs.
DEVICE void store_if(bool wanted, void* to, bf16 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2; }" :: "r"((u32)wanted), "l"(to), "h"(value));
}

DEVICE void store_if(bool wanted, void* to, u32 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }" :: "r"((u32)wanted), "l"(to), "r"(value));
}

DEVICE void store_if(bool wanted, void* to, float2 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }"
                 :: "r"((u32)wanted), "l"(to), "f"(value.x), "f"(value.y));
}

// What a pair's epilogue reads. It is fetched apart, so that several pairs share one wait.
struct Fetched {
    float2 pair;  // QKV: the turn. RESIDUAL: the sums so far.
    u32 slot;
};

// QKV: the layer group whose page holds a feature.
DEVICE u32 group_of(const Epilogue& e, u32 feature) {
    if (e.slot_heads >= e.kv_heads || feature < e.width) return 0;
    return (feature - e.width) / e.head_dim % e.kv_heads / e.slot_heads;
}

DEVICE Fetched fetch(const Epilogue& e, u32 token, u32 feature) {
    if (e.kind == QKV) {
        return {(e.cos_sin + feature % e.head_dim / 2)[(u64)token * (e.head_dim / 2)], e.slots[token * e.groups + group_of(e, feature)]};
    }
    if (e.kind == RESIDUAL) return {*(float2*)((float*)e.out + feature + (u64)token * e.width)};
    return {};
}

DEVICE float2 rotate(float2 pair, float2 turn) {
    return make_float2(pair.x * turn.x - pair.y * turn.y, pair.y * turn.x + pair.x * turn.y);
}

// Where one feature of QKV goes, for token 0 or for slot 0.
struct QkvColumn {
    bf16* start;
    bool is_query, is_value;
};

DEVICE QkvColumn qkv_column(const Epilogue& e, u32 feature) {
    if (feature < e.width) return {(bf16*)e.out + feature, true, false};
    const u32 kv_width = e.kv_heads * e.head_dim;
    const bool is_value = feature >= e.width + kv_width;
    u32 head = (feature - e.width - is_value * kv_width) / e.head_dim;
    if (e.slot_heads < e.kv_heads) head %= e.slot_heads;
    return {e.pages + (head * 2 + is_value) * PAGE_TOKENS * e.head_dim + feature % e.head_dim, false, is_value};
}

DEVICE void finish_qkv(const Epilogue& e, u32 token, const QkvColumn& column, float2 pair, Fetched fetched, bool is_live = true) {
    const float2 turned = rotate(pair, fetched.pair);
    const u32 outer = column.is_query ? token : fetched.slot / PAGE_TOKENS;
    const u32 inner = column.is_query ? 0 : fetched.slot % PAGE_TOKENS * e.head_dim;
    bf16* to = column.start + (u64)outer * (column.is_query ? e.width : e.slot_len) + inner;
    store_if(is_live, to, pack(column.is_value ? pair.x : turned.x, column.is_value ? pair.y : turned.y));
}

DEVICE float gate(float2 pair, float2 activation) {
    const float inner = pair.x * fmaf(activation.y * pair.x, pair.x, activation.x);
    float power, sigmoid;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(inner * -1.442695f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.0f + power));
    return pair.x * sigmoid * pair.y;
}

DEVICE void finish_wide(const Epilogue& e, u32 token, u32 feature, float2 pair, bool is_live = true) {
    store_if(is_live, (float*)e.out + feature + (u64)token * e.width, pair);
}

// Takes outputs `feature` and `feature + 1` of one token.
DEVICE void finish_pair(const Epilogue& e, u32 token, u32 feature, float2 pair, Fetched fetched, bool is_live = true) {
    const u64 row = (u64)token * e.width;
    if (e.kind == WIDE) return finish_wide(e, token, feature, pair, is_live);
    // cuBLASLt hands over bf16.
    pair = unpack(pack(pair.x, pair.y));
    if (e.kind == QKV) {
        finish_qkv(e, token, qkv_column(e, feature), pair, fetched, is_live);
    } else if (e.kind == RESIDUAL) {
        finish_wide(e, token, feature, make_float2(fetched.pair.x + pair.x, fetched.pair.y + pair.y), is_live);
    } else if (e.kind == NARROW) {
        store_if(is_live, (bf16*)e.out + feature + row, pack(pair.x, pair.y));
    } else {
        store_if(is_live, (bf16*)e.out + feature / 2 + row, (bf16)pack(gate(pair, e.activation), 0.0f));
    }
}

// The same for eight outputs that are already in bf16, of any kind but WIDE.
DEVICE void finish_eight(const Epilogue& e, u32 token, u32 feature, uint4 eight) {
    const float2 pairs[4] = {unpack(eight.x), unpack(eight.y), unpack(eight.z), unpack(eight.w)};
    const u64 row = (u64)token * e.width;
    // The largest outputs are written as whole vectors, with finish_pair's arithmetic.
    if (e.kind == NARROW) {
        *(uint4*)((bf16*)e.out + row + feature) = eight;
    } else if (e.kind == GATE) {
        *(uint2*)((bf16*)e.out + row + feature / 2) =
            make_uint2(pack(gate(pairs[0], e.activation), gate(pairs[1], e.activation)),
                       pack(gate(pairs[2], e.activation), gate(pairs[3], e.activation)));
    } else if (e.kind == RESIDUAL) {
        float4* sums = (float4*)((float*)e.out + row + feature);
        const float4 a = sums[0], b = sums[1];
        sums[0] = make_float4(a.x + pairs[0].x, a.y + pairs[0].y, a.z + pairs[1].x, a.w + pairs[1].y);
        sums[1] = make_float4(b.x + pairs[2].x, b.y + pairs[2].y, b.z + pairs[3].x, b.w + pairs[3].y);
    } else {
        Fetched fetched[4];
#pragma unroll
        for (u32 i = 0; i < 4; i++) fetched[i] = fetch(e, token, feature + 2 * i);
#pragma unroll
        for (u32 i = 0; i < 4; i++) finish_qkv(e, token, qkv_column(e, feature + 2 * i), pairs[i], fetched[i]);
    }
}
