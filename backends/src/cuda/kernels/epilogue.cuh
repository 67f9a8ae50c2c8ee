// The epilogues of a linear. The fused kernel and the one that follows cuBLASLt both call
// finish_pair, so they round at the same points.

enum EpilogueKind : u32 { QKV, RESIDUAL, GATE, WIDE, NARROW };

struct Epilogue {
    void* out;            // [tokens, width]: f32 for RESIDUAL and WIDE, else bf16
    bf16* pages;          // QKV: [pages, slot_heads, (key, value), 16, head_dim]
    const u32* slots;     // QKV: [tokens, groups] from this group on, each page * 16 + offset
    const float2* cos_sin;  // QKV: [tokens, head_dim / 2] of (cos, sin)
    u32 kind, features, width;
    u32 kv_heads, head_dim, slot_len, groups, slot_heads;
    float2 activation;    // GATE: its coefficients
};

// What a pair's epilogue reads. It is fetched apart, so that several pairs share one wait.
struct Fetched {
    float2 pair;  // QKV: the turn. RESIDUAL: the sums so far.
    u32 slot;
};

DEVICE Fetched fetch(const Epilogue& e, u32 token, u32 feature) {
    if (e.kind == QKV) {
        u32 group = 0;
        if (e.slot_heads < e.kv_heads && feature >= e.width) {
            group = (feature - e.width) / e.head_dim % e.kv_heads / e.slot_heads;
        }
        return {e.cos_sin[(token * e.head_dim + feature % e.head_dim) / 2], e.slots[token * e.groups + group]};
    }
    if (e.kind == RESIDUAL) return {*(float2*)((float*)e.out + (u64)token * e.width + feature)};
    return {};
}

DEVICE float2 rotate(float2 pair, float2 turn) {
    return make_float2(pair.x * turn.x - pair.y * turn.y, pair.y * turn.x + pair.x * turn.y);
}

DEVICE void finish_qkv(const Epilogue& e, u32 token, u32 feature, float2 pair, Fetched fetched) {
    const u32 at = feature % e.head_dim, kv_width = e.kv_heads * e.head_dim, slot = fetched.slot;
    const bool is_value = feature >= e.width + kv_width;
    if (!is_value) pair = rotate(pair, fetched.pair);
    bf16* to = (bf16*)e.out + (u64)token * e.width + feature;
    if (feature >= e.width) {
        u32 head = (feature - e.width) % kv_width / e.head_dim;
        if (e.slot_heads < e.kv_heads) head %= e.slot_heads;
        const u32 line = (head * 2 + is_value) * PAGE_TOKENS + slot % PAGE_TOKENS;
        to = e.pages + (u64)(slot / PAGE_TOKENS) * e.slot_len + line * e.head_dim + at;
    }
    *(u32*)to = pack(pair.x, pair.y);
}

DEVICE float gate(float2 pair, float2 activation) {
    const float inner = pair.x * fmaf(activation.y * pair.x, pair.x, activation.x);
    return __fdividef(pair.x, 1.0f + __expf(-inner)) * pair.y;
}

DEVICE void finish_wide(const Epilogue& e, u32 token, u32 feature, float2 pair) {
    *(float2*)((float*)e.out + (u64)token * e.width + feature) = pair;
}

// Takes outputs `feature` and `feature + 1` of one token.
DEVICE void finish_pair(const Epilogue& e, u32 token, u32 feature, float2 pair, Fetched fetched) {
    const u64 row = (u64)token * e.width;
    if (e.kind == WIDE) return finish_wide(e, token, feature, pair);
    // cuBLASLt hands over bf16.
    pair = unpack(pack(pair.x, pair.y));
    if (e.kind == QKV) {
        finish_qkv(e, token, feature, pair, fetched);
    } else if (e.kind == RESIDUAL) {
        *(float2*)((float*)e.out + row + feature) = make_float2(fetched.pair.x + pair.x, fetched.pair.y + pair.y);
    } else if (e.kind == NARROW) {
        *(u32*)((bf16*)e.out + row + feature) = pack(pair.x, pair.y);
    } else {
        ((bf16*)e.out)[row + feature / 2] = (bf16)pack(gate(pair, e.activation), 0.0f);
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
        for (u32 i = 0; i < 4; i++) finish_qkv(e, token, feature + 2 * i, pairs[i], fetched[i]);
    }
}
