// The operations that only drafters have. This follows sample.cu in one source. No token that a session gets depends on these sums.

constexpr u32 ROW_THREADS = 256, STATE_RING = 16;

// The pointers to the kernels are to those of one side. With a gain, the input is normalised and the output is bf16.
// Without one, the result is added to the residual stream.
struct BlockConv {
    const float *input, *gain, *kernels, *base;
    void* out;
    u32 width, input_stride, kernel_stride, size, group;
    float eps;
};

// Grid: (tokens).
extern "C" __global__ void __launch_bounds__(ROW_THREADS) block_conv(BlockConv args, const Token* tokens, const u32* count) {
    constexpr u32 MAX_SIZE = 4;
    release_next_kernel();
    await_inputs();
    const u64 row = blockIdx.x;
    if (row >= *count) return;
    const u32 size = min(args.size, tokens[row].block_offset + 1);
    float scales[MAX_SIZE];
#pragma unroll
    for (u32 back = 0; back < MAX_SIZE; back++) {
        scales[back] = 1.0f;
        if (back >= size || !args.gain) continue;
        const float* input = args.input + (row - back) * args.input_stride;
        float squares = 0.0f;
        for (u32 i = threadIdx.x; i < args.width; i += ROW_THREADS) squares = fmaf(input[i], input[i], squares);
        scales[back] = rsqrtf(across_block<ROW_THREADS / 32>(squares, Sum()) / args.width + args.eps);
    }
    for (u32 i = threadIdx.x; i < args.width; i += ROW_THREADS) {
        float sum = 0.0f;
#pragma unroll
        for (u32 back = 0; back < MAX_SIZE; back++) {
            if (back >= size) continue;
            const u32 at = back * args.width + i;
            const float kernel = args.base[at] + args.kernels[row * args.kernel_stride + at / args.group];
            sum = fmaf(kernel, args.input[(row - back) * args.input_stride + i] * scales[back], sum);
        }
        if (args.gain) ((bf16*)args.out)[row * args.width + i] = (bf16)pack(sum * args.gain[i], 0.0f);
        else ((float*)args.out)[row * args.width + i] += sum;
    }
}

// Saves each token's row in its stream's ring of states, or else loads the row before that. Grid: (tokens).
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
copy_state(float* rows, float* states, const Token* tokens, const u32* count, u32 width, u32 stride, u32 saves) {
    release_next_kernel();
    await_inputs();
    if (blockIdx.x >= *count) return;
    const u32 own = tokens[blockIdx.x].state_row;
    if (own == NONE) return;
    rows += (u64)blockIdx.x * stride;
    states += (u64)(saves ? own : own / STATE_RING * STATE_RING + (own - 1) % STATE_RING) * width;
    for (u32 i = threadIdx.x; i < width; i += ROW_THREADS) {
        if (saves) states[i] = rows[i];
        else rows[i] = states[i];
    }
}

// The offsets are null if the head covers all tokens, and the rank is 0 if there is no selector.
struct PickDrafts {
    const float *token_offsets, *projected;
    const u32 *predecessors, *successors;  // [vocab, rank] in bf16
    u32 rank, projected_stride, candidates, first_row, vocab, padding;
};

// Replaces each sample by one of its row's likeliest tokens, with a warp for each of those. The block of a
// sequence's first sample walks all of its rows. Grid: (samples).
extern "C" __global__ void __launch_bounds__(32 * MAX_TOP_LOGPROBS)
pick_drafts(PickDrafts args, const SampleRequest* samples, const Token* tokens, const u32* count, u32* last_sampled, Outcome* outcomes) {
    __shared__ u64 ranks[MAX_TOP_LOGPROBS];
    await_inputs();
    auto starts_block = [&](u32 index) { return tokens[samples[index].token].block_offset == args.first_row; };
    if (blockIdx.x >= *count || !starts_block(blockIdx.x)) return;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    u32 before = tokens[samples[blockIdx.x].token - args.first_row].id;
    for (u32 index = blockIdx.x; index < *count && (index == blockIdx.x || !starts_block(index)); index++) {
        const SampleRequest& sample = samples[index];
        Outcome& outcome = outcomes[index];
        if (!outcome.finite) {
            before = 0;
            continue;
        }
        Logprob own = {};
        if (warp < outcome.top_count) own = outcome.top[warp];
        if (args.token_offsets) own.token = min(__float2uint_rz(own.token + args.token_offsets[own.token]), args.vocab - 1);
        float sum = 0.0f;
        for (u32 pair = lane; pair < args.rank / 2; pair += 32) {
            const float2 a = unpack(args.predecessors[(u64)before * (args.rank / 2) + pair]);
            const float2 b = unpack(args.successors[(u64)own.token * (args.rank / 2) + pair]);
            const float2 c = ((const float2*)(args.projected + (u64)sample.token * args.projected_stride))[pair];
            sum += a.x * b.x * c.x + a.y * b.y * c.y;
        }
        // This is the sampler's race, in logarithms.
        const float noise = sample.temperature * logf(-log1pf(-uniform_noise(sample, own.token)));
        const u64 own_rank = rank(own.logprob + across_lanes(sum, Sum()) - noise, own.token);
        if (lane == 0) ranks[warp] = own_rank;
        __syncthreads();
        const u64 best = across_lanes(lane < args.candidates ? ranks[lane] : 0, Max());
        before = token_of(best);
        if (lane == 0 && warp < outcome.top_count) outcome.top[warp] = own;
        if (lane == 0 && warp < args.candidates && own_rank == best) {
            outcome.chosen = own;
            last_sampled[tokens[sample.token].result_slot] = before;
        }
        __syncthreads();
    }
}
