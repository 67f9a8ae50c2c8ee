// The gated delta net of model/program/recurrent.rs, token by token, so that replay, prefill and decode are the same code.
//
// Tiling: a block takes COLUMNS columns of one value head's matrix for one sequence, and keeps them in registers. Eight lanes share
// OWN columns, each with four of every 32 key dimensions. The block walks tiles of a page's rows: it convolves a tile in shared
// memory, and then runs the recurrence over it. A second kernel normalises and gates whole heads.
//
// Within a tile the matrix is held divided by the product of the decays so far, which spares a third of the arithmetic. That
// product is multiplied in at the tile's end, or when it gets small. Tiles lie at absolute positions, so a replay does the same.
//
// Order of summation: a lane adds its key dimensions in two interleaved ascending chains, and eight lanes meet in a fixed tree. A norm
// adds a lane's four values and then a warp's lanes. COLUMNS changes none of it.

constexpr u32 OWN = COLUMNS == 32 ? 2 : 4, THREADS = 8 * COLUMNS / OWN, WARPS = THREADS / 32;
constexpr u32 TILE = PAGE_TOKENS, TAPS = HISTORY_ROWS + 1, PIECES = KEY_DIM / 32;
// A block's channels are its queries', its keys' and its values', in groups of four.
constexpr u32 KEY_GROUPS = KEY_DIM / 4, GROUPS = 2 * KEY_GROUPS + COLUMNS / 4;
constexpr u32 INPUT_ROWS = HISTORY_ROWS + TILE, FETCHES = (INPUT_ROWS * GROUPS + THREADS - 1) / THREADS;
constexpr u32 OUTPUT_THREADS = 256;
// The last threads have the least else to do, so they compute a tile's gates.
constexpr u32 FIRST_GATE_THREAD = THREADS - TILE;
constexpr float LEAST_SCALE = 0x1p-40f;
// A narrow block runs alone, and hides latency by fetching ahead. Wide ones hide each other's.
constexpr bool FETCHES_AHEAD = COLUMNS == 32;
constexpr u32 RESIDENT_BLOCKS = FETCHES_AHEAD ? 1 : 2;
// A wide block prefetches its matrix, and loads it only after its first tile's inputs, so that those do not wait behind it.
constexpr bool LOADS_LATE = !FETCHES_AHEAD;

struct DeltaNet {
    const float4* conv;  // [channels] of four taps
    const float *rates, *time_biases, *gain;
    float* unnormed;  // [tokens, value_heads, VALUE_DIM], like out
    bf16* out;
    u32 key_heads, value_heads, head_run;
    float eps;
};

// What one block works on.
struct Work {
    const LayerState& layer;
    const DeltaNet& net;
    StateRecord record;
    u32 head, first_column;
    u32 first_channels[3];  // Of its queries, keys and values.
};

struct Tile {
    uint2 inputs[INPUT_ROWS][GROUPS];  // In bf16.
    float4 queries_and_keys[2][TILE][KEY_GROUPS];
    float values[TILE][COLUMNS];
    float2 gates[TILE];  // The decay and the strength.
};

// A thread's share of a tile's inputs from this step, and any gates of its own.
struct Fetch {
    float4 groups[FETCHES];
    u32 gates;
};

// A lane's share of its columns of the matrix.
typedef float4 Columns[OWN][PIECES];

DEVICE float sigmoid(float x) {
    return __fdividef(1.0f, 1.0f + __expf(fminf(-x, 80.0f)));
}

DEVICE float convolve(float4 weights, float oldest, float older, float old, float own) {
    const float sum = fmaf(weights.w, own, fmaf(weights.z, old, fmaf(weights.y, older, weights.x * oldest)));
    return sum * sigmoid(sum);
}

DEVICE float squared_length(float4 v) {
    return across_lanes(fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w), Sum());
}

DEVICE u32 channel_of(const Work& work, u32 group) {
    return group < KEY_GROUPS ? work.first_channels[0] + 4 * group
         : group < 2 * KEY_GROUPS ? work.first_channels[1] + 4 * (group - KEY_GROUPS)
                                  : work.first_channels[2] + 4 * (group - 2 * KEY_GROUPS);
}

// Starts copying the tile's rows that earlier steps have left in the ring. Rows before position 0 are zeros.
DEVICE void copy_kept_rows(const Work& work, u32 first, Tile& tile) {
    constexpr u32 ROWS_AT_ONCE = THREADS / GROUPS;
    if (first >= work.record.start + HISTORY_ROWS || threadIdx.x >= ROWS_AT_ONCE * GROUPS) return;
    const u32 rows = min(work.record.start + HISTORY_ROWS - first, INPUT_ROWS);
    const u32 group = threadIdx.x % GROUPS, word = channel_of(work, group) / 2;
#pragma unroll 2
    for (u32 row = threadIdx.x / GROUPS; row < rows; row += ROWS_AT_ONCE) {
        const u32* from = ring_word(work.layer, work.record.pages_before, first + row + RING_ROWS - HISTORY_ROWS, word);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                     :: "r"(shared_address(&tile.inputs[row][group])), "l"(from), "r"(first + row < HISTORY_ROWS ? 0 : 8));
    }
}

// Calls `visit` with the index, the position and the group of each of this thread's inputs that come from this step.
template <typename Visit>
DEVICE void own_inputs(const Work& work, u32 first, Visit visit) {
    const u32 begin = max(first, work.record.start + HISTORY_ROWS) - HISTORY_ROWS, end = min(work.record.end, first + TILE);
#pragma unroll
    for (u32 i = 0, item = threadIdx.x; i < FETCHES; i++, item += THREADS) {
        if (!FETCHES_AHEAD && begin + i * THREADS / GROUPS >= end) break;
        if (begin + item / GROUPS < end) visit(i, begin + item / GROUPS, item % GROUPS);
    }
}

DEVICE void fetch_tile(const Work& work, u32 first, Fetch& fetch) {
    const LayerState& layer = work.layer;
    const StateRecord& record = work.record;
    own_inputs(work, first, [&](u32 i, u32 position, u32 group) {
        const u64 token = record.first_token + position - record.start;
        fetch.groups[i] = *(const float4*)(layer.first_inputs + token * layer.first_stride + channel_of(work, group));
    });
    const u32 position = first + threadIdx.x - FIRST_GATE_THREAD, word = layer.first_words + work.head;
    if (threadIdx.x >= FIRST_GATE_THREAD && position < record.end) {
        fetch.gates = position < record.start ? *ring_word(layer, record.pages_before, position, word)
                                              : own_input(layer, record.first_token + position - record.start, word);
    }
}

DEVICE void stage_tile(const Work& work, u32 first, const Fetch& fetch, Tile& tile) {
    own_inputs(work, first, [&](u32 i, u32 position, u32 group) {
        const float4 four = fetch.groups[i];
        tile.inputs[position + HISTORY_ROWS - first][group] = make_uint2(pack(four.x, four.y), pack(four.z, four.w));
    });
}

// Waits for the tile's inputs, and turns them into queries, keys, values and gates. The `replayed` first rows need no query.
// `start_loads` runs after the last load that this needs, so that what it loads arrives during the arithmetic.
template <typename StartLoads>
DEVICE void prepare_tile(const Work& work, u32 rows, u32 replayed, u32 gates, Tile& tile, StartLoads start_loads) {
    const u32 query_warps = 4 * (rows - replayed) <= rows ? 1 : WARPS / 2;
    const u32 warp = threadIdx.x / 32, is_key = warp >= query_warps, group = threadIdx.x % 32 % KEY_GROUPS;
    const bool is_live = threadIdx.x % 32 < KEY_GROUPS;
    const float4* weights = work.net.conv + channel_of(work, is_key * KEY_GROUPS + group);
    const float4 own_weights[4] = {weights[0], weights[1], weights[2], weights[3]};
    const u32 column = threadIdx.x % COLUMNS;
    const float4 value_weights = work.net.conv[work.first_channels[2] + column];
    const float rate = work.net.rates[work.head], time_bias = work.net.time_biases[work.head];
    commit_copies();
    start_loads();
    await_copies<0>();
    __syncthreads();

#pragma unroll 2
    for (u32 row = is_key ? warp - query_warps : replayed + warp; row < rows; row += is_key ? WARPS - query_warps : query_warps) {
        float2 low[TAPS], high[TAPS];
#pragma unroll
        for (u32 tap = 0; tap < TAPS; tap++) {
            const uint2 four = tile.inputs[row + tap][is_key * KEY_GROUPS + group];
            low[tap] = unpack(four.x), high[tap] = unpack(four.y);
        }
        const float4 v = make_float4(convolve(own_weights[0], low[0].x, low[1].x, low[2].x, low[3].x),
                                     convolve(own_weights[1], low[0].y, low[1].y, low[2].y, low[3].y),
                                     convolve(own_weights[2], high[0].x, high[1].x, high[2].x, high[3].x),
                                     convolve(own_weights[3], high[0].y, high[1].y, high[2].y, high[3].y));
        const float scale = rsqrtf((squared_length(is_live ? v : float4{}) + 1e-6f) * (is_key ? 1 : KEY_DIM));
        if (is_live) tile.queries_and_keys[is_key][row][group] = make_float4(v.x * scale, v.y * scale, v.z * scale, v.w * scale);
    }

#pragma unroll 2
    for (u32 row = threadIdx.x / COLUMNS; row < rows; row += THREADS / COLUMNS) {
        auto input = [&](u32 tap) { return unpack(((const bf16*)(tile.inputs[row + tap] + 2 * KEY_GROUPS))[column]).x; };
        tile.values[row][column] = convolve(value_weights, input(0), input(1), input(2), input(3));
    }
    if (threadIdx.x - FIRST_GATE_THREAD < rows) {
        const float time = unpack(gates).y + time_bias;
        const float softplus = fmaxf(time, 0.0f) + log1pf(expf(-fabsf(time)));
        tile.gates[threadIdx.x - FIRST_GATE_THREAD] = make_float2(expf(rate * softplus), sigmoid(unpack(gates).x));
    }
}

DEVICE float product(const float4 (&column)[PIECES], const float4 (&vector)[PIECES]) {
    float even = 0.0f, odd = 0.0f;
#pragma unroll
    for (u32 i = 0; i < PIECES; i++) {
        even = fmaf(column[i].z, vector[i].z, fmaf(column[i].x, vector[i].x, even));
        odd = fmaf(column[i].w, vector[i].w, fmaf(column[i].y, vector[i].y, odd));
    }
    return across_lanes<8>(even + odd, Sum());
}

DEVICE void load_vector(float4 (&to)[PIECES], const float4* row) {
#pragma unroll
    for (u32 i = 0; i < PIECES; i++) to[i] = row[8 * i + threadIdx.x % 8];
}

// Where one of a lane's pairs of neighbouring columns lies in the block.
DEVICE u32 own_pair(u32 index) {
    return threadIdx.x / 32 * 4 * OWN + index * 8 + threadIdx.x % 32 / 8 * 2;
}

// Multiplies the pending decays into the matrix.
DEVICE void settle(Columns& columns, float& scale) {
#pragma unroll
    for (u32 i = 0; i < OWN * PIECES; i++) {
        float4& four = columns[i / PIECES][i % PIECES];
        four = make_float4(four.x * scale, four.y * scale, four.z * scale, four.w * scale);
    }
    scale = 1.0f;
}

// The matrix is `columns` times `scale`.
DEVICE void update(Columns& columns, float& scale, const Tile& tile, u32 row) {
    float4 key[PIECES];
    load_vector(key, tile.queries_and_keys[1][row]);
    scale *= tile.gates[row].x;
    if (scale < LEAST_SCALE) settle(columns, scale);
    const float strength = __fdividef(tile.gates[row].y, scale);
#pragma unroll
    for (u32 column = 0; column < OWN; column++) {
        const float2 values = *(const float2*)(tile.values[row] + own_pair(column / 2));
        const float correction = fmaf(-scale, product(columns[column], key), column % 2 ? values.y : values.x) * strength;
#pragma unroll
        for (u32 i = 0; i < PIECES; i++) {
            float4& four = columns[column][i];
            four = make_float4(fmaf(key[i].x, correction, four.x), fmaf(key[i].y, correction, four.y),
                               fmaf(key[i].z, correction, four.z), fmaf(key[i].w, correction, four.w));
        }
    }
}

// A head's matrix is [VALUE_DIM / 8, 2, PIECES, 32 lanes] of four values, so that a warp moves whole lines.
DEVICE float4* matrix_piece(const Work& work, u32 pages, u32 piece) {
    const u32 first = (work.head * VALUE_DIM + work.first_column + threadIdx.x / 32 * 4 * OWN) * KEY_DIM;
    return (float4*)state_word(work.layer, pages, work.layer.matrix + first + (piece * 32 + threadIdx.x % 32) * 4);
}

DEVICE void load_matrix(const Work& work, Columns& columns) {
    if (work.record.stored_before == 0) return;
#pragma unroll
    for (u32 i = 0; i < OWN * PIECES; i++) columns[i / PIECES][i % PIECES] = __ldcs(matrix_piece(work, work.record.pages_before, i));
}

// Starts bringing the matrix into the L2 cache, a line for each lane.
DEVICE void prefetch_matrix(const Work& work) {
    if (work.record.stored_before == 0) return;
    const u32 first = work.layer.matrix + (work.head * VALUE_DIM + work.first_column) * KEY_DIM;
#pragma unroll
    for (u32 word = 32 * threadIdx.x; word < COLUMNS * KEY_DIM; word += 32 * THREADS) {
        asm volatile("prefetch.global.L2 [%0];" :: "l"(state_word(work.layer, work.record.pages_before, first + word)));
    }
}

// Writes the matrix if it is that of the `position` which the state is to hold.
DEVICE void store_matrix(const Work& work, u32 position, const Columns& columns) {
    if (position != work.record.stored_after || !work.record.writes_matrix) return;
#pragma unroll
    for (u32 i = 0; i < OWN * PIECES; i++) __stcs(matrix_piece(work, work.record.pages_after, i), columns[i / PIECES][i % PIECES]);
}

// Grid: (value_heads * VALUE_DIM / COLUMNS, sequences). Prompts are a step's last sequences and take the longest, so they start first.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
delta_rule(const __grid_constant__ LayerState layer, const __grid_constant__ DeltaNet net) {
    __shared__ Tile tile;
    release_next_kernel();
    if (blockIdx.y >= *layer.record_count) return;
    const u32 head = blockIdx.x / (VALUE_DIM / COLUMNS), first_column = blockIdx.x % (VALUE_DIM / COLUMNS) * COLUMNS;
    const u32 first_query = head / net.head_run % net.key_heads * KEY_DIM, key_width = net.key_heads * KEY_DIM;
    const Work work = {layer, net, record_of(layer, *layer.record_count - 1 - blockIdx.y), head, first_column,
                       {first_query, key_width + first_query, 2 * key_width + head * VALUE_DIM + first_column}};
    const StateRecord& record = work.record;
    Columns columns = {};
    if (!LOADS_LATE) load_matrix(work, columns);
    copy_kept_rows(work, record.stored_before, tile);
    if (LOADS_LATE) prefetch_matrix(work);
    await_inputs();

    Fetch ahead = {};
    if (FETCHES_AHEAD) fetch_tile(work, record.stored_before, ahead);
#pragma unroll 1
    for (u32 first = record.stored_before;; first += TILE) {
        const bool loads_now = LOADS_LATE && first == record.stored_before;
        if (!loads_now) store_matrix(work, first, columns);
        if (first >= record.end) return;
        const u32 rows = min(record.end - first, TILE), replayed = min(record.start - min(record.start, first), TILE);
        Fetch fetch = ahead;
        if (!FETCHES_AHEAD) fetch_tile(work, first, fetch);
        stage_tile(work, first, fetch, tile);
        if (FETCHES_AHEAD && first + TILE < record.end) fetch_tile(work, first + TILE, ahead);
        prepare_tile(work, rows, replayed, fetch.gates, tile, [&] {
            if (loads_now) load_matrix(work, columns);
        });
        __syncthreads();
        if (loads_now) store_matrix(work, first, columns);
        if (first + TILE < record.end) copy_kept_rows(work, first + TILE, tile);

        float scale = 1.0f;
#pragma unroll 2
        for (u32 row = 0; row < replayed; row++) update(columns, scale, tile, row);
#pragma unroll(8 / OWN)
        for (u32 row = replayed; row < rows; row++) {
            update(columns, scale, tile, row);
            float4 query[PIECES];
            load_vector(query, tile.queries_and_keys[0][row]);
            const u64 token = record.first_token + first + row - record.start;
            float* to = net.unnormed + (token * net.value_heads + head) * VALUE_DIM + first_column;
#pragma unroll
            for (u32 i = 0; i < OWN; i += 2) {
                const float2 pair = make_float2(product(columns[i], query) * scale, product(columns[i + 1], query) * scale);
                store_if(threadIdx.x % 8 == 0, to + own_pair(i / 2), pair);
            }
        }
        if (rows < TILE) return;
        settle(columns, scale);
    }
}

// A warp takes one head of one token. Grid: (tokens, value_heads / 8).
extern "C" __global__ void __launch_bounds__(OUTPUT_THREADS)
delta_output(const __grid_constant__ LayerState layer, const __grid_constant__ DeltaNet net) {
    release_next_kernel();
    if (blockIdx.x >= *layer.token_count) return;
    await_inputs();
    const u32 head = (blockIdx.y * OUTPUT_THREADS + threadIdx.x) / 32, column = threadIdx.x % 32 * 4 % VALUE_DIM;
    if (head < net.value_heads) {
        const bool is_live = threadIdx.x % 32 * 4 < VALUE_DIM;
        const u64 at = ((u64)blockIdx.x * net.value_heads + head) * VALUE_DIM + column;
        const float4 v = *(const float4*)(net.unnormed + at);
        const float4 z = *(const float4*)(layer.first_inputs + (u64)blockIdx.x * layer.first_stride + 2 * layer.first_words + head * VALUE_DIM + column);
        const float scale = rsqrtf(squared_length(is_live ? v : float4{}) / VALUE_DIM + net.eps);
        auto gated = [&](float value, u32 i, float gate) { return value * scale * net.gain[column + i] * (gate * sigmoid(gate)); };
        if (is_live) *(uint2*)(net.out + at) = make_uint2(pack(gated(v.x, 0, z.x), gated(v.y, 1, z.y)), pack(gated(v.z, 2, z.z), gated(v.w, 3, z.w)));
    }
    keep_token_inputs(layer);
}
