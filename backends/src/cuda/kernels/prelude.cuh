// Types and instructions that all kernels share. No CUDA header is needed, so NVRTC alone compiles
// them. They are built with --fmad=false: an operation is fused only where fmaf says so.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned short bf16;

#define DEVICE static __device__ __forceinline__

constexpr u32 PAGE_TOKENS = 16;
constexpr u32 NONE = 0xffffffffu;
constexpr u32 WHOLE_WARP = 0xffffffffu;
#define offsetof(type, field) ((u64)__INTADDR__(&((type*)0)->field))
#define INFINITY __int_as_float(0x7f800000)

// The step's inputs, as inputs.rs writes them.
struct Token {
    u32 id;    // NONE stands for the token in `slot`.
    u32 slot;  // An index into the sampled tokens, like `result_slot`, where a token sampled after this one goes.
    u32 result_slot;
    u32 position;
    u32 block_offset;  // In a draft block, the rows before it.
    u32 state_row;     // Its row among the states that are kept for a drafter, or NONE.
    u32 sequence, padding;
    const u32* image_row;  // Pairs of bf16 in host memory, which take the place of its embedding, or null.
};

struct Penalties {
    float repetition, presence, frequency;
};

struct LogitAdjustment {
    u32 token, in_prompt, generated;
    float bias;
};

struct SampleRequest {
    u64 noise_key;
    LogitAdjustment* adjustments;  // In host memory.
    u32 adjustment_count;
    u32 token;
    u32 top_k, top_logprobs;
    float temperature, top_p, min_p;
    Penalties penalties;
    const u32* mask;  // In host memory, or null.
};

// Some of one expert's tokens: `live` slots, listed from index `first` of the members.
struct ExpertTile {
    u32 expert, first, live;
};

// The rows of a linear over experts: route.cu's tiles, whose slots are the rows of the output.
struct ExpertRows {
    const ExpertTile* tiles;
    const u32* members;
    u32 slots_per_input;
    u32 follows_routing;  // If not, an earlier kernel has waited for the routing before releasing this one.
};

// The same as model/kv/quant.rs's sizes.
DEVICE constexpr u32 scale_group(u32 bits) {
    return bits == 4 ? 32 : 64;
}

DEVICE constexpr u32 code_bytes(u32 head_dim, u32 bits) {
    return PAGE_TOKENS * head_dim * bits / 8;
}

DEVICE constexpr u32 block_bytes(u32 head_dim, u32 bits) {
    return code_bytes(head_dim, bits) + (bits == 16 ? 0 : head_dim / scale_group(bits) * PAGE_TOKENS * 4);
}

// From sm_90 on, a kernel may start while earlier ones still run. Until await_inputs it may read
// only weights, the step's inputs and the KV of earlier steps, and may write nothing. Some thread
// of every kernel must call it, so that a kernel's end implies the end of all before it.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// Two values in E4M3. Only Hopper's kernels call this.
DEVICE u32 pack_fp8(float first, float second) {
    unsigned short pair = 0;
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
#endif
    return pair;
}

DEVICE float2 unpack(u32 pair) {
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

// Quantised weights lie in slabs of 64 rows. For each line of `cols` columns a slab has four records, one for each 16 rows.
// A record has the codes, and then a word of scales for each group and row. If a whole row shares a scale, those end the slab.
// Rows 2i and 2i+1 of a record are rows i and i+8 of an mma, which puts both outputs of a pair in one lane.
// The codes are pieces of [32 lanes, 4] words. Over its pieces, a lane has its words in the order of the steps that use them:
//   4 bits:  a word for each step. Its low half has, from the bottom, columns c and c+8 of both rows; its high half c+1 and c+9.
//   5 and 6 bits:  the same for the low four bits, and after that piece [1 or 2, 32 lanes] words. Nibble n of those has
//            the high bits of nibble n in each step's word, with the first step's lowest.
//   8 bits:  a word for columns c and c+1 of both rows, and one for c+8 and c+9.
//   FP8 for wgmma, in lines of 128:  the four registers of that instruction's A operand.
// Lane l has i = l / 4 and c = l % 4 * 2.
DEVICE constexpr u32 record_bytes(u32 cols, u32 bits, u32 group) {
    return 2 * cols * bits + (group == 0 ? 0 : (cols + group - 1) / group * 64);
}

// A word of scales is an f32 for FP8, and else a scale and a bias. If those are in bf16, the scale is the factor for a code
// that is read as a subnormal bf16. To keep that factor finite, they give the weight divided by this.
constexpr float WEIGHT_SHRINK = 0x1p22f;

// As `Levels` in affine.rs, though no `Table` is in FP4. Without a bias, a word of scales has one for each half of the group.
enum Levels : u32 { ASYMMETRIC, SYMMETRIC, NONLINEAR, FP4 };

// The nonlinear codes for the indices in the lowest nibble of both halves.
DEVICE u32 look_up_nonlinear(u32 indices) {
    const u32 selectors = __byte_perm(indices, 0, 0x4420) & 0x0707, is_upper = (indices >> 3 & 0x00010001u) * 0xff;
    const u32 lower = __byte_perm(0x3f2d1801u, 0x766a5d4fu, selectors), upper = __byte_perm(0xa6998d81u, 0xf1d9c5b5u, selectors);
    return (lower & (is_upper ^ 0x00ff00ffu)) | (upper & is_upper);
}

// The scale and the bias, from f16.
DEVICE float2 unpack_scale(u32 word) {
    float2 pair;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y) : "r"(word));
    return pair;
}

// A matrix that is read one weight at a time. `bits` is 16 for bf16.
struct Table {
    const u32* words;
    u32 cols;
    unsigned char bits, group, has_f16_scales, levels;
};

DEVICE float weight_at(const Table& table, u32 row, u32 col) {
    if (table.bits == 16) return unpack(((const bf16*)table.words)[(u64)row * table.cols + col]).x;
    const u32 bits = table.bits, len = record_bytes(64, bits, table.group) / 4;
    const u32* record = table.words + (((u64)(row / 64) * ((table.cols + 63) / 64) + col / 64) * 4 + row % 64 / 16) * len;
    const u32 high_bits = bits % 4, low_bits = bits - high_bits;
    const u32 lane = row % 16 / 2 * 4 + col % 8 / 2, word = col % 64 / (64 / low_bits);
    const u32 shift = col % 2 * 16 + row % 2 * low_bits + (low_bits == 4 ? col & 8 : 0);
    u32 stored = record[word / 4 * 128 + 4 * lane + word % 4] >> shift & ((1 << low_bits) - 1);
    if (high_bits) stored |= (record[128 + word * high_bits / 4 * 32 + lane] >> (shift + word * high_bits % 4) & ((1 << high_bits) - 1)) << 4;
    const float code = table.levels == NONLINEAR ? look_up_nonlinear(stored) & 0xff : stored;
    const u32 scale = record[32 * bits + col % 64 / table.group * 16 + row % 16];
    if (table.levels != ASYMMETRIC) {
        const float2 halves = unpack_scale(scale);
        return (code - (table.levels == NONLINEAR ? 128 : 1 << (bits - 1))) * (2 * col / table.group % 2 ? halves.y : halves.x);
    }
    if (table.has_f16_scales) return fmaf(code, unpack_scale(scale).x, unpack_scale(scale).y);
    const float unit = (bits == 4 && row % 2 ? 16.0f : 1.0f) * 0x1p-111f;
    return fmaf(code * unit, unpack(scale).x, unpack(scale).y * WEIGHT_SHRINK);
}

DEVICE u32 shared_address(const void* pointer) {
    return (u32)__cvta_generic_to_shared(pointer);
}

// Starts copying 16 bytes, or zeroing them without a read when `present` is false.
DEVICE void copy_async(u32 to, const void* from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// L2 policies. What a step reads once must not push out what all its blocks read.
DEVICE u64 evict_first() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

DEVICE u64 evict_normal() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

DEVICE u64 evict_last() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

DEVICE void copy_async_once(u32 to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
                 :: "r"(to), "l"(from), "r"(present ? 16 : 0), "l"(evict_first()) : "memory");
}

DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int STILL_PENDING>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(STILL_PENDING) : "memory");
}

// Loads four 8x8 matrices; lanes 8i to 8i+7 give the rows of matrix i.
DEVICE void load_matrices(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

DEVICE void load_matrices_transposed(u32 (&to)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

// sum[16x8] += a[16x16] * b[16x8]. Lane l holds columns 2(l%4) and 2(l%4)+1 of rows l/4 and l/4+8.
DEVICE void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Combines a value across LANES neighbouring lanes in a fixed tree. All of them get the result.
template <int LANES = 32, typename T, typename Combine>
DEVICE T across_lanes(T value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
        value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    }
    return value;
}

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <typename T>
    __device__ T operator()(T a, T b) const { return max(a, b); }
};

// The same across a block of BLOCK_WARPS warps, a power of two.
template <int BLOCK_WARPS, typename T, typename Combine>
DEVICE T across_block(T value, Combine combine) {
    __shared__ T of_warp[BLOCK_WARPS];
    value = across_lanes(value, combine);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = across_lanes<BLOCK_WARPS>(of_warp[threadIdx.x % BLOCK_WARPS], combine);
    __syncthreads();
    return value;
}

// The same as sampling.rs's functions of these names.
DEVICE u64 mix(u64 x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
    return x ^ (x >> 31);
}

DEVICE u64 hash(u64 key, u64 counter) {
    return mix(key + (counter + 1) * 0x9e3779b97f4a7c15ull);
}
