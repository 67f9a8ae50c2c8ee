// Turns records of quantised weights, which prelude.cuh describes, into the A operands of tensor cores.
//
// A line is 128 bytes of each input row. A record holds the weights that 16 features have for one line, and is
// multiplied in four steps. GROUP is the number of columns that share a word of scales, or 0 if a whole row does.

// Only wgmma multiplies FP8 itself. Everything else is widened to bf16.
constexpr bool NATIVE_FP8 = FP8 && WGMMA;
constexpr u32 INPUT_SIZE = NATIVE_FP8 ? 1 : 2, LINE_COLS = LINE_BYTES / INPUT_SIZE;
constexpr u32 CODE_BYTES = 16 * LINE_COLS * BITS / 8, RECORD_BYTES = record_bytes(LINE_COLS, BITS, GROUP);
constexpr int SCALE_SETS = (RECORD_BYTES - CODE_BYTES) / 64;
// The sums of each line are scaled on their own, and then added.
constexpr bool BLOCK_SCALES = FP8 && GROUP > 0;

constexpr int HIGH_BITS = BITS % 4, LOW_BITS = BITS - HIGH_BITS;

// One lane's share of a record.
struct Codes {
    const uint4* pieces;
    u32 words[BITS];  // Unused with NATIVE_FP8, whose words are read when a step needs them.
    uint2 scales[2];
};

DEVICE Codes load_codes(const char* record) {
    const u32 lane = threadIdx.x % 32;
    Codes codes = {(const uint4*)record + lane};
#pragma unroll
    for (int i = 0; i < (NATIVE_FP8 ? 0 : LOW_BITS); i += 4) {
        const uint4 piece = codes.pieces[8 * i];
        codes.words[i] = piece.x, codes.words[i + 1] = piece.y, codes.words[i + 2] = piece.z, codes.words[i + 3] = piece.w;
    }
#pragma unroll
    for (int i = 0; i < HIGH_BITS; i++) codes.words[4 + i] = ((const u32*)record)[128 + 32 * i + lane];
#pragma unroll
    for (int set = 0; set < SCALE_SETS; set++) codes.scales[set] = ((const uint2*)(record + CODE_BYTES))[8 * set + lane / 4];
    return codes;
}

// This is volatile, so that it cannot move above the wait that frees a wgmma's operand.
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 result;
    asm volatile("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

template <bool HIGH>
DEVICE u32 both_halves(u32 word) {
    u32 pair;
    if (HIGH) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(pair) : "r"(word));
    else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(pair) : "r"(word));
    return pair;
}

// Two integer codes as weights. Read as a bf16, a code in the low byte is itself times 2^-133, so it needs no conversion.
// `place` is 16 for a code in the upper four bits of that byte, and else 1.
DEVICE u32 dequantize(u32 codes, u32 scale, float place, u32 step_index) {
    if (!F16_SCALES) return fma_pairs(codes, both_halves<false>(scale), both_halves<true>(scale));
    // An f16 scale is the sum of two bf16. Codes are counted from their middle, which keeps the inner sum and its rounding small.
    constexpr float MIDDLE = LEVELS == NONLINEAR ? 128 : 1 << (BITS - 1);
    const float2 affine = unpack_scale(scale);
    const bool is_second_half = LEVELS != ASYMMETRIC && (GROUP == 64 ? step_index / 2 : step_index % 2);
    const float step = (is_second_half ? affine.y : affine.x) * 64.0f;
    const float centre = LEVELS == ASYMMETRIC ? fmaf(affine.x, MIDDLE, affine.y) : 0.0f;
    const u32 high = pack(step, step), rest = pack(step - unpack(high).y, centre);
    const u32 centred = fma_pairs(codes, pack(0x1p127f / place, 0x1p127f / place), pack(-MIDDLE / 64, -MIDDLE / 64));
    return fma_pairs(centred, high, fma_pairs(centred, both_halves<false>(rest), both_halves<true>(rest)));
}

// The E4M3 values in the high bytes of both halves. Their bits, moved into a bf16, give them times 2^-120.
DEVICE u32 widen_fp8(u32 word) {
    return fma_pairs((word & 0x80008000u) | (word >> 4 & 0x07f007f0u), 0x7b807b80u, 0);
}

// Two E2M1 values as weights. `spread` copies each one's sign to the top of a bf16, and its other bits to where they mean the
// value times 2^-126. A word of scales holds the factors for those, for the line's two halves.
DEVICE u32 widen_fp4(u32 codes, u32 spread, u32 scale, u32 step) {
    return fma_pairs(codes * spread & 0x81c081c0u, step < 2 ? both_halves<false>(scale) : both_halves<true>(scale), 0);
}

DEVICE void to_operand(u32 (&operand)[4], const Codes& codes, u32 step) {
    if (NATIVE_FP8) {
        const uint4 piece = codes.pieces[32 * step];
        operand[0] = piece.x, operand[1] = piece.y, operand[2] = piece.z, operand[3] = piece.w;
        return;
    }
    const uint2 scales = codes.scales[SCALE_SETS == 2 ? step / 2 : 0];
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
        const u32 word = LOW_BITS == 4 ? codes.words[step] >> 8 * i : codes.words[(2 * step + i) % BITS];
        if (FP8) {
            operand[2 * i] = widen_fp8(word << 8);
            operand[2 * i + 1] = widen_fp8(word);
        } else if (LEVELS == FP4) {
            operand[2 * i] = widen_fp4(word & 0x000f000fu, 0x1040, scales.x, step);
            operand[2 * i + 1] = widen_fp4(word & 0x00f000f0u, 0x104, scales.y, step);
        } else if (LEVELS == NONLINEAR) {
            operand[2 * i] = dequantize(look_up_nonlinear(word), scales.x, 1.0f, step);
            operand[2 * i + 1] = dequantize(look_up_nonlinear(word >> 4), scales.y, 1.0f, step);
        } else if (HIGH_BITS > 0) {
            constexpr u32 MASK = 0x00100010u * ((1 << HIGH_BITS) - 1);
            const u32 high = codes.words[(4 + step * HIGH_BITS / 4) % BITS] >> (8 * i + step * HIGH_BITS % 4);
            operand[2 * i] = dequantize((word & 0x000f000fu) | (high << 4 & MASK), scales.x, 1.0f, step);
            operand[2 * i + 1] = dequantize((word >> 4 & 0x000f000fu) | (high & MASK), scales.y, 1.0f, step);
        } else if (BITS == 4) {
            operand[2 * i] = dequantize(word & 0x000f000fu, scales.x, 1.0f, step);
            operand[2 * i + 1] = dequantize(word & 0x00f000f0u, scales.y, 16.0f, step);
        } else {
            operand[2 * i] = dequantize(word & 0x00ff00ffu, scales.x, 1.0f, step);
            operand[2 * i + 1] = dequantize(__byte_perm(word, 0, 0x4341), scales.y, 1.0f, step);
        }
    }
}

constexpr u32 SLAB_LINE_BYTES = 4 * RECORD_BYTES;

DEVICE u32 slab_bytes(u32 lines) {
    return lines * SLAB_LINE_BYTES + (GROUP == 0 ? 256 : 0);
}

// What the sums of this lane's two features are multiplied by in the end.
DEVICE float2 output_scales(const char* slab, u32 lines) {
    if (GROUP == 0) return ((const float2*)(slab + lines * SLAB_LINE_BYTES))[threadIdx.x % 128 / 4];
    const float scale = FP8 || F16_SCALES ? 1.0f : WEIGHT_SHRINK;
    return make_float2(scale, scale);
}
