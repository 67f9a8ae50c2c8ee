// Sampling, as sampling.rs defines it.
//
// Tiling: `summarize` reads each row of logits in chunks of 4,096, a block to a chunk. `sample_token` has
// one block for each row, and reads the row again only if the request is not plain greedy.
//
// Order of summation: fixed trees within a chunk and across chunks. Top-k and top-p add integers,
// so the order in which their atomics land does not matter.

constexpr u32 CHUNK = 4096, CHUNK_THREADS = 256;
constexpr u32 THREADS = 1024, WARPS = THREADS / 32;
constexpr u32 BINS = 2 * THREADS;
constexpr u32 MAX_TOP_LOGPROBS = 20;
constexpr float FORBIDDEN = -1e8f;

struct Summary {
    u64 best;  // A rank.
    u64 digest;
    float sum_exp;  // Of exp(logit - the chunk's best).
    u32 padding;
};

struct Logprob {
    u32 token;
    float logprob;
};

struct Outcome {
    u64 digest;
    u32 finite, top_count;
    Logprob chosen;
    Logprob top[MAX_TOP_LOGPROBS];
};

// An integer that is larger for a higher score, and among equal scores for a lower token.
DEVICE u64 rank(float score, u32 token) {
    const u32 bits = __float_as_uint(score + 0.0f);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~token;
}

DEVICE u32 token_of(u64 rank) {
    return ~(u32)rank;
}

DEVICE float score_of(u64 rank) {
    const u32 bits = rank >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

// logits: [samples, stride]. Grid: (chunks, samples).
extern "C" __global__ void __launch_bounds__(CHUNK_THREADS)
summarize(const float* logits, const u32* count, Summary* summaries, u32 vocab, u32 stride) {
    constexpr u32 EACH = CHUNK / CHUNK_THREADS;
    release_next_kernel();
    if (blockIdx.y >= *count) return;
    await_inputs();
    logits += (u64)blockIdx.y * stride;
    const u32 first = blockIdx.x * CHUNK + threadIdx.x;
    float values[EACH];
#pragma unroll
    for (u32 i = 0, token = first; i < EACH; i++, token += CHUNK_THREADS) {
        values[i] = token < vocab ? logits[token] : -INFINITY;
    }
    u64 best = 0, digest = 0;
#pragma unroll
    for (u32 i = 0, token = first; i < EACH; i++, token += CHUNK_THREADS) {
        best = max(best, rank(values[i], token));
        if (token < vocab) digest += mix((u64)token << 32 | __float_as_uint(values[i]));
    }
    best = across_block<CHUNK_THREADS / 32>(best, Max());
    digest = across_block<CHUNK_THREADS / 32>(digest, Sum());
    float sum_exp = 0.0f;
#pragma unroll
    for (u32 i = 0; i < EACH; i++) sum_exp += __expf(values[i] - score_of(best));
    sum_exp = across_block<CHUNK_THREADS / 32>(sum_exp, Sum());
    if (threadIdx.x == 0) summaries[blockIdx.y * gridDim.x + blockIdx.x] = {best, digest, sum_exp};
}

// One row of scores. It is padded to a multiple of four.
struct Scores {
    float* values;
    u32 vocab;

    template <typename Visit>
    __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll 4
        for (u32 token = threadIdx.x * 4; token < vocab; token += THREADS * 4) {
            const float4 four = *(const float4*)(values + token);
            visit(token, four.x);
            if (token + 1 < vocab) visit(token + 1, four.y);
            if (token + 2 < vocab) visit(token + 2, four.z);
            if (token + 3 < vocab) visit(token + 3, four.w);
        }
    }

    // The highest rank below `ceiling`.
    __device__ __forceinline__ u64 best_below(u64 ceiling) const {
        u64 best = 0;
        each([&](u32 token, float score) {
            if (rank(score, token) < ceiling) best = max(best, rank(score, token));
        });
        return across_block<WARPS>(best, Max());
    }
};

// How far a score lies below the best, after temperature.
struct Gap {
    float best, inverse_temperature;

    __device__ __forceinline__ float nats(float score) const { return (best - score) * inverse_temperature; }
    __device__ __forceinline__ float weight(float score) const { return __expf(-nats(score)); }
    // In steps of 2^-26, saturating. Fixed point spreads the tokens evenly over the bins.
    __device__ __forceinline__ u32 key(float score) const { return __float2uint_rz(nats(score) * 0x1p26f); }
};

DEVICE u64 sum_of_earlier_threads(u64 value) {
    __shared__ u64 of_warp[WARPS];
    u64 through = value;
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const u64 below = __shfl_up_sync(WHOLE_WARP, through, distance);
        if (threadIdx.x % 32 >= distance) through += below;
    }
    if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = through;
    __syncthreads();
    const u32 lane = threadIdx.x % 32;
    const u64 earlier_warps = across_lanes(lane < threadIdx.x / 32 ? of_warp[lane] : 0, Sum());
    __syncthreads();
    return earlier_warps + through - value;
}

// A radix selection among keys up to `limit`: the smallest key at which the tokens so far number
// `count`, or with no count, hold `share` of the weight.
static __device__ u32 cut(const Scores& scores, Gap gap, u32 limit, u32 count, float share) {
    __shared__ u32 low[BINS], high[BINS];
    __shared__ u32 found_bin;
    __shared__ u64 found_wanted;
    u64 wanted = count;
    u32 prefix = 0, decided = 0;
    for (u32 pass = 0; pass < 3; pass++) {
        const u32 shift = pass == 0 ? 21 : pass == 1 ? 10 : 0, digit = pass == 2 ? 1023 : 2047;
        const u32 mine = 2 * threadIdx.x;
        low[mine] = low[mine + 1] = high[mine] = high[mine + 1] = 0;
        if (threadIdx.x == 0) found_bin = NONE;
        __syncthreads();
        scores.each([&](u32, float score) {
            const u32 key = gap.key(score), bin = key >> shift & digit;
            if (key > limit || key == NONE || (key & decided) != prefix) return;
            const u32 amount = count ? 1 : __float2uint_rz(gap.weight(score) * 0x1p31f);
            if (amount && atomicAdd(low + bin, amount) + amount < amount) atomicAdd(high + bin, 1);
        });
        __syncthreads();
        const u64 first = (u64)high[mine] << 32 | low[mine];
        const u64 both = first + ((u64)high[mine + 1] << 32 | low[mine + 1]);
        if (pass == 0 && !count) {
            wanted = (u64)fmax(ceil((double)across_block<WARPS>(both, Sum()) * share), 1.0);
        }
        const u64 earlier = sum_of_earlier_threads(both);
        if (earlier < wanted && wanted <= earlier + both) {
            const bool second = wanted > earlier + first;
            found_bin = mine + second;
            found_wanted = wanted - earlier - (second ? first : 0);
        }
        __syncthreads();
        const u32 bin = found_bin;
        // Fewer than `count` tokens have any weight.
        if (bin == NONE) { __syncthreads(); return limit; }
        wanted = found_wanted;
        prefix |= bin << shift;
        decided |= digit << shift;
        __syncthreads();
    }
    return prefix;
}

// A token's noise, which is above 0 and below 1.
DEVICE float uniform_noise(const SampleRequest& sample, u32 token) {
    const float noise = (float)(u32)(hash(sample.noise_key, token) >> 32);
    return fminf((noise + 0.5f) * 0x1p-32f, 1.0f - 0x1p-23f);
}

// Gumbel-max, in the form of a race: each token draws an exponential waiting time, and the one
// with the most weight for its time wins.
DEVICE u32 gumbel_max(const Scores& scores, const SampleRequest& sample, float best) {
    const Gap gap = {best, fminf(1.0f / sample.temperature, 1e30f)};
    u32 limit = NONE;
    if (sample.top_k && sample.top_k < scores.vocab) limit = cut(scores, gap, limit, sample.top_k, 0.0f);
    if (sample.top_p < 1.0f) limit = cut(scores, gap, limit, 0, sample.top_p);
    float lead = -1.0f;
    u32 leader = 0;
    scores.each([&](u32 token, float score) {
        const float weight = gap.weight(score);
        if (gap.key(score) > limit || weight < sample.min_p) return;
        const float uniform = uniform_noise(sample, token);
        // The waiting time is at least `uniform`, which spares most tokens the logarithm.
        if (weight <= lead * uniform) return;
        const float pace = weight / -log1pf(-uniform);
        if (pace > lead) lead = pace, leader = token;
    });
    return token_of(across_block<WARPS>(rank(lead, leader), Max()));
}

DEVICE float penalised(float score, const LogitAdjustment& entry, const Penalties& penalties) {
    if (entry.in_prompt + entry.generated > 0) {
        score = score > 0.0f ? score / penalties.repetition : score * penalties.repetition;
    }
    if (entry.generated > 0) score -= penalties.presence + penalties.frequency * entry.generated;
    return score + entry.bias;
}

// A warp fetches 32 words of the mask at once, as they come from the host.
DEVICE void forbid(const Scores& scores, const u32* mask) {
    const u32 lane = threadIdx.x % 32, words = (scores.vocab + 31) / 32;
    for (u32 first = threadIdx.x - lane; first < words; first += THREADS) {
        const u32 own = first + lane < words ? mask[first + lane] : 0;
        for (u32 word = 0; word < 32; word++) {
            const u32 bits = __shfl_sync(WHOLE_WARP, own, word), token = (first + word) * 32 + lane;
            if (token < scores.vocab && !(bits >> lane & 1)) scores.values[token] = FORBIDDEN;
        }
    }
    __syncthreads();
}

// Applies penalties, bias and the mask in place, and gives the best rank. Each entry's bias is replaced by
// the raw logit; that of an `uncounted` token with no entry goes to `spare`.
DEVICE u64 adjust(const Scores& scores, const SampleRequest& sample, u32 uncounted, LogitAdjustment& spare) {
    bool listed = false;
    for (u32 i = threadIdx.x; i < sample.adjustment_count; i += THREADS) {
        LogitAdjustment entry = sample.adjustments[i];
        listed |= entry.token == uncounted;
        entry.generated += entry.token == uncounted;
        const float logit = scores.values[entry.token];
        sample.adjustments[i].bias = logit;
        scores.values[entry.token] = penalised(logit, entry, sample.penalties);
    }
    if (!__syncthreads_or(listed) && uncounted != NONE && threadIdx.x == 0) {
        spare = {uncounted, 0, 0, scores.values[uncounted]};
        scores.values[uncounted] = penalised(spare.bias, {uncounted, 0, 1, 0.0f}, sample.penalties);
    }
    __syncthreads();
    if (sample.mask) forbid(scores, sample.mask);
    return scores.best_below(~0ull);
}

// Grid: (samples). `outcomes` is host memory.
extern "C" __global__ void __launch_bounds__(THREADS)
sample_token(float* logits, const Summary* summaries, const SampleRequest* samples, const Token* tokens,
     const u32* count, u32* last_sampled, Outcome* outcomes, u32 vocab, u32 stride) {
    if (blockIdx.x >= *count) return;
    const SampleRequest sample = samples[blockIdx.x];
    const Token input = tokens[sample.token];
    const Scores scores = {logits + (u64)blockIdx.x * stride, vocab};
    Outcome& outcome = outcomes[blockIdx.x];
    await_inputs();

    // Every warp works out the same summary of the row, which saves sharing it.
    const u32 chunks = (vocab + CHUNK - 1) / CHUNK;
    summaries += blockIdx.x * chunks;
    u64 best = 0, digest = 0;
    float sum_exp = 0.0f;
    for (u32 chunk = threadIdx.x % 32; chunk < chunks; chunk += 32) best = max(best, summaries[chunk].best);
    best = across_lanes(best, Max());
    const float max_logit = score_of(best);
    for (u32 chunk = threadIdx.x % 32; chunk < chunks; chunk += 32) {
        digest += summaries[chunk].digest;
        sum_exp += summaries[chunk].sum_exp * __expf(score_of(summaries[chunk].best) - max_logit);
    }
    digest = across_lanes(digest, Sum());
    const float log_sum_exp = logf(across_lanes(sum_exp, Sum()));
    if (!isfinite(max_logit + log_sum_exp)) {
        if (threadIdx.x == 0) outcome.finite = last_sampled[input.result_slot] = 0;
        return;
    }

    const u32 top_count = min(sample.top_logprobs, vocab);
    u64 next = best;
    for (u32 i = 0; i < top_count; i++) {
        if (threadIdx.x == 0) outcome.top[i] = {token_of(next), score_of(next) - max_logit - log_sum_exp};
        next = scores.best_below(next);
    }

    const Penalties& p = sample.penalties;
    const bool counts = p.repetition != 1.0f || p.presence != 0.0f || p.frequency != 0.0f;
    const u32 uncounted = counts && input.id == NONE ? last_sampled[input.slot] : NONE;
    const bool adjusted = sample.adjustment_count || uncounted != NONE || sample.mask;
    LogitAdjustment spare = {NONE};
    if (adjusted) best = adjust(scores, sample, uncounted, spare);
    const u32 chosen = sample.temperature > 0.0f ? gumbel_max(scores, sample, score_of(best)) : token_of(best);

    __shared__ float logit;
    if (threadIdx.x == 0) logit = spare.token == chosen ? spare.bias : scores.values[chosen];
    if (adjusted) {
        __syncthreads();
        for (u32 i = threadIdx.x; i < sample.adjustment_count; i += THREADS) {
            if (sample.adjustments[i].token == chosen) logit = sample.adjustments[i].bias;
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        last_sampled[input.result_slot] = chosen;
        outcome.digest = digest;
        outcome.finite = 1;
        outcome.top_count = top_count;
        outcome.chosen = {chosen, logit - max_logit - log_sum_exp};
    }
}
