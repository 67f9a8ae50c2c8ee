// Gives each token the input row of the one before it. Both kernels have the grid (tokens, any).

constexpr u32 THREADS = 256;

// out: [tokens, row_words] of pairs.
extern "C" __global__ void __launch_bounds__(THREADS) token_shift(const __grid_constant__ LayerState layer, float2* out) {
    release_next_kernel();
    if (blockIdx.x >= *layer.token_count) return;
    await_inputs();
    const Token token = layer.tokens[blockIdx.x];
    const StateRecord record = record_of(layer, token.sequence);
    for (u32 word = blockIdx.y * THREADS + threadIdx.x; word < layer.row_words; word += gridDim.y * THREADS) {
        u32 pair = 0;
        if (token.position > record.start) pair = own_input(layer, blockIdx.x - 1, word);
        else if (token.position > 0) pair = *ring_word(layer, record.pages_before, token.position - 1, word);
        out[(u64)blockIdx.x * layer.row_words + word] = unpack(pair);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) keep_inputs(const __grid_constant__ LayerState layer) {
    release_next_kernel();
    if (blockIdx.x >= *layer.token_count) return;
    await_inputs();
    keep_token_inputs(layer);
}
