// Which features and tokens one block of a linear takes.

struct BlockTile {
    u32 expert, first_feature;
    u32 tokens;  // With GROUPED how many it has, else the first of them.
};

#if GROUPED

typedef ExpertRows Rows;

__shared__ u32 slots[128];

// Says whether the block, of WIDTH features and HEIGHT tokens, has any work.
template <u32 WIDTH, u32 HEIGHT, bool FEATURES_FIRST = true>
DEVICE bool take_block_tile(BlockTile& block_tile, const Rows& rows) {
    static_assert(HEIGHT <= 128, "a tile has more tokens than there are slots");
    if (rows.follows_routing) await_inputs();
    release_next_kernel();
    const ExpertTile tile = rows.tiles[1 + blockIdx.y];
    if (blockIdx.y >= rows.tiles[0].live) return false;
    if (threadIdx.x < tile.live) slots[threadIdx.x] = rows.members[tile.first + threadIdx.x];
    __syncthreads();
    block_tile = {tile.expert, blockIdx.x * WIDTH, tile.live};
    return true;
}

DEVICE u32 live_tokens(const BlockTile& block_tile, const Rows&) { return block_tile.tokens; }
DEVICE u32 output_row(const BlockTile&, u32 token) { return slots[token]; }
DEVICE u32 input_row(const BlockTile&, const Rows& rows, u32 token) { return slots[token] / rows.slots_per_input; }

#else

struct Rows {
    const u32* count;
};

template <u32 WIDTH, u32 HEIGHT, bool FEATURES_FIRST = false>
DEVICE bool take_block_tile(BlockTile& block_tile, const Rows&) {
    release_next_kernel();
    block_tile = {0, (FEATURES_FIRST ? blockIdx.x : blockIdx.y) * WIDTH, (FEATURES_FIRST ? blockIdx.y : blockIdx.x) * HEIGHT};
    return true;
}

DEVICE u32 live_tokens(const BlockTile& block_tile, const Rows& rows) { return max(*rows.count, block_tile.tokens) - block_tile.tokens; }
DEVICE u32 output_row(const BlockTile& block_tile, u32 token) { return block_tile.tokens + token; }
DEVICE u32 input_row(const BlockTile& block_tile, const Rows&, u32 token) { return block_tile.tokens + token; }

#endif
