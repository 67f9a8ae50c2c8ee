// Lines of 128 bytes in shared memory, and what Hopper's kernels share of TMA and wgmma.
// Piece i of 16 bytes lies at place i ^ (line % 8) of its line, so eight lines begin at a multiple of 1,024 bytes.

constexpr u32 LINE_BYTES = 128;

// A matrix, to be read in boxes that are one line wide.
struct __align__(64) TensorMap {
    u64 opaque[16];
};

// The descriptor of an operand of wgmma.
DEVICE u64 describe(u32 lines) {
    return (lines & 0x3ffff) >> 4 | 1ull << 16 | u64(8 * LINE_BYTES >> 4) << 32 | 1ull << 62;
}

DEVICE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <int STILL_PENDING>
DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(STILL_PENDING) : "memory");
}

DEVICE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving a use of the sums across this point.
template <u32 COUNT>
DEVICE void pin(float (&sums)[COUNT]) {
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i]) :: "memory");
}

template <u32 ROWS, u32 COUNT>
DEVICE void pin(float (&sums)[ROWS][COUNT]) {
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) pin(sums[row]);
}

// A wgmma names each of its sums. These are their places in its text, and their operands from sums[at] on.
#define PLACES_4 "%0, %1, %2, %3"
#define PLACES_8 PLACES_4 ", %4, %5, %6, %7"
#define PLACES_16 PLACES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PLACES_32 PLACES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLACES_64 PLACES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                            ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_8(at) SUMS_4(at), SUMS_4(at + 4)
#define SUMS_16(at) SUMS_8(at), SUMS_8(at + 8)
#define SUMS_32(at) SUMS_16(at), SUMS_16(at + 16)
#define SUMS_64(at) SUMS_32(at), SUMS_32(at + 32)
