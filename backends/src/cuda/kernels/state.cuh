// How kernels reach a recurrent layer's state, which model/kv/state.rs lays out. A slot has SLOT_WORDS words.

constexpr u32 HISTORY_ROWS = 3;

// One sequence's record, as backend/states.rs writes it. The pages are places among the words of all records.
struct StateRecord {
    u32 first_token, start, end, stored_before, stored_after, pages_before, pages_after, writes_matrix;
};

// An input row is `first_words` pairs of values from one value, and then the rest from another.
struct LayerState {
    u32* pool;
    const u32* records;
    const u32* record_count;
    const Token* tokens;
    const u32* token_count;
    const float* first_inputs;
    const float* other_inputs;
    u32 first_stride, other_stride, first_words, row_words;
    u32 matrix, ring, row_stride, padding;
};

DEVICE StateRecord record_of(const LayerState& layer, u32 sequence) {
    return ((const StateRecord*)layer.records)[sequence];
}

DEVICE u32* state_word(const LayerState& layer, u32 pages, u32 word) {
    return layer.pool + (u64)__ldg(layer.records + pages + word / SLOT_WORDS) * SLOT_WORDS + word % SLOT_WORDS;
}

DEVICE u32* ring_word(const LayerState& layer, u32 pages, u32 position, u32 word) {
    return state_word(layer, pages, layer.ring + position % RING_ROWS * layer.row_stride + word);
}

// One pair of a token's input row, in bf16.
DEVICE u32 own_input(const LayerState& layer, u64 token, u32 word) {
    const float* pair = word < layer.first_words ? layer.first_inputs + token * layer.first_stride + 2 * word
                                                 : layer.other_inputs + token * layer.other_stride + 2 * (word - layer.first_words);
    return pack(((const float2*)pair)->x, ((const float2*)pair)->y);
}

// Writes the token blockIdx.x to the ring, if later steps need it. Where the state moves, a sequence's first token also brings the
// earlier rows along. It must run after the layer's kernels that read the ring.
DEVICE void keep_token_inputs(const LayerState& layer) {
    const Token token = layer.tokens[blockIdx.x];
    const StateRecord record = record_of(layer, token.sequence);
    const u32 first_kept = record.stored_after - min(record.stored_after, HISTORY_ROWS);
    const u32 thread = blockIdx.y * blockDim.x + threadIdx.x, threads = gridDim.y * blockDim.x;
    if (token.position >= first_kept) {
#pragma unroll 4
        for (u32 word = thread; word < layer.row_words; word += threads) {
            *ring_word(layer, record.pages_after, token.position, word) = own_input(layer, blockIdx.x, word);
        }
    }
    if (token.position != record.start || record.pages_before == record.pages_after) return;
    for (u32 position = first_kept; position < record.start; position++) {
        for (u32 word = 4 * thread; word < layer.row_words; word += 4 * threads) {
            *(uint4*)ring_word(layer, record.pages_after, position, word) = *(uint4*)ring_word(layer, record.pages_before, position, word);
        }
    }
}
