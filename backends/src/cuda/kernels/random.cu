// Random values, and a comparison for checking that a cuBLASLt algorithm sums in linear.cu's order.

// The same weights as model/weights/random.rs generates: `live` groups of four, and then zeros.
extern "C" __global__ void random_init(uint2* fours, u64 live, u64 len, u64 key, float bound) {
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x) {
        const u64 bits = i < live ? hash(key, i) : 0;
        auto value = [&](u32 shift) { return bound * ((float)(short)(bits >> shift) * 0x1p-15f); };
        fours[i] = make_uint2(pack(value(0), value(16)), pack(value(32), value(48)));
    }
}

// Fills [rows, cols] with random values. With a `mirror` of 1 or -1, the second half of each row
// is the first times that. A mirrored weight times a negatively mirrored input is zero but for
// rounding, so the whole result depends on the order of summation and bf16 cannot hide it.
extern "C" __global__ void fill(bf16* values, u64 len, u32 cols, u32 seed, float mirror) {
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x) {
        const bool mirrored = mirror != 0.0f && i % cols >= cols / 2;
        const u64 bits = hash(mix(seed), mirrored ? i - cols / 2 : i);
        // Exponents vary, or short sums would be exact in any order.
        const float value = (float)(short)bits * 0x1p-15f / (float)(1u << (bits >> 61));
        values[i] = (bf16)pack(mirrored ? value * mirror : value, 0.0f);
    }
}

// Sets `differs` unless `got`, in f32 or rounded to bf16, has the bits of `expected`.
extern "C" __global__ void compare(const float* expected, const void* got, u64 len, u32 rounded,
                                   u32* differs) {
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x) {
        const bool same = rounded ? ((const bf16*)got)[i] == (bf16)pack(expected[i], 0.0f)
                                  : ((const u32*)got)[i] == __float_as_uint(expected[i]);
        if (!same) *differs = 1;
    }
}
