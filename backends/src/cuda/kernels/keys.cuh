// How attention.cu's tiles of keys and values reach shared memory, through STAGES buffers.
//
// In bf16 a buffer is the tile itself. With fewer BITS it holds codes and their scales, and each thread
// decodes the pieces that it fetched into the one tile.

constexpr u32 SLICES = HEAD_DIM / SLICE, THREADS = 32 * WARPS * SLICES * PARTS;
constexpr u32 LINE_BYTES = 2 * HEAD_DIM + 16;  // The padding spreads eight lines over all banks.
constexpr u32 TILE_BYTES = 2 * TILE * LINE_BYTES;
constexpr u32 BLOCK_BYTES = block_bytes(HEAD_DIM, BITS);
// Pieces of 16 bytes: in a line, in a page's keys, and in a tile's keys and values.
constexpr u32 ACROSS = HEAD_DIM * BITS / 128, PAGE_PIECES = PAGE_TOKENS * ACROSS, PIECES = 2 * TILE * ACROSS;
constexpr u32 STAGE_BYTES = BITS == 16 ? TILE_BYTES : 20 * PIECES;

// One KV head of one row.
struct Keys {
    const char* head_pages;
    const int* table;  // From the second page on. A sliding layer's has a gap before them.
    const int* first_page;
    u32 slot_bytes;
    u32 first_new;  // Keys from here on are written by this step.
    bool are_ready;  // Whether an earlier kernel has waited for them, and for the queries.
};

// Calls `visit` with the page in the tile and the piece of its keys, for each that this thread has.
template <typename Visit>
DEVICE void own_pieces(Visit visit) {
#pragma unroll
    for (u32 page = 0; page < TILE / PAGE_TOKENS; page++) {
#pragma unroll
        for (u32 done = 0; done < PAGE_PIECES; done += THREADS) {
            if (PAGE_PIECES % THREADS == 0 || done + threadIdx.x < PAGE_PIECES) visit(page, done + threadIdx.x);
        }
    }
}

// Keys outside `begin` to `end` become zeros without being read: a recycled page may hold NaN.
DEVICE void load_tile(const Keys& keys, u32 begin, u32 end, u32 first, u32 stage) {
    if (first + TILE > keys.first_new && !keys.are_ready) await_inputs();
    int pages[TILE / PAGE_TOKENS];
#pragma unroll
    for (u32 page = 0; page < TILE / PAGE_TOKENS; page++) {
        const u32 index = min(max(first + page * PAGE_TOKENS, begin), end - 1) / PAGE_TOKENS;
        pages[page] = SINKS && index == 0 ? *keys.first_page : keys.table[index];
    }
    own_pieces([&](u32 page, u32 piece) {
        const u32 line = page * PAGE_TOKENS + piece / ACROSS;
        const bool present = first + line >= begin && first + line < end;
#pragma unroll
        for (u32 is_value = 0; is_value < 2; is_value++) {
            const char* block = keys.head_pages + (u64)pages[page] * keys.slot_bytes + is_value * BLOCK_BYTES;
            if (BITS == 16) {
                const u32 to = stage + (is_value * TILE + line) * LINE_BYTES + piece % ACROSS * 16;
                if (WARPS == 1) copy_async_once(to, block + piece * 16, present);
                else copy_async(to, block + piece * 16, present);
                continue;
            }
            const u32 place = is_value * (PIECES / 2) + page * PAGE_PIECES + piece;
            const u32 group = piece % ACROSS * (128 / BITS) / scale_group(BITS);
            const char* scale = block + code_bytes(HEAD_DIM, BITS) + 4 * (group * PAGE_TOKENS + piece / ACROSS);
            copy_async(stage + 16 * place, block + piece * 16, present);
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                         :: "r"(stage + 16 * PIECES + 4 * place), "l"(scale), "r"(present ? 4 : 0) : "memory");
        }
    });
}

// Four codes, one in each byte, as bf16. A byte set into the bits of 2^15 gives 2^15 plus its value.
DEVICE uint2 decode(u32 bytes, float step, float base) {
    auto value = [&](u32 i) { return fmaf(__uint_as_float(__byte_perm(bytes, 0x47000000u, 0x7604 | i << 4)), step, base); };
    return make_uint2(pack(value(0), value(1)), pack(value(2), value(3)));
}

DEVICE void decode_tile(const char* stage, char* tile) {
    own_pieces([&](u32 page, u32 piece) {
#pragma unroll
        for (u32 is_value = 0; is_value < 2; is_value++) {
            const u32 place = is_value * (PIECES / 2) + page * PAGE_PIECES + piece;
            const uint4 codes = ((const uint4*)stage)[place];
            const float2 scale = unpack(((const u32*)(stage + 16 * PIECES))[place]);
            const float step = scale.x, base = fmaf(-32768.0f, step, scale.y);
            const u32 words[4] = {codes.x, codes.y, codes.z, codes.w}, NIBBLES = 0x0f0f0f0fu;
            uint4* to = (uint4*)(tile + place / ACROSS * LINE_BYTES + piece % ACROSS * (256 / BITS));
#pragma unroll
            for (u32 i = 0; i < 16 / BITS; i++) {
                const uint2 low = decode(BITS == 8 ? words[2 * i % 4] : words[i] & NIBBLES, step, base);
                const uint2 high = decode(BITS == 8 ? words[(2 * i + 1) % 4] : words[i] >> 4 & NIBBLES, step, base);
                to[i] = make_uint4(low.x, low.y, high.x, high.y);
            }
        }
    });
}
