// The mbarriers that Hopper's TMA signals.
// A stage is `filled` by two requests and their bytes, and `drained` by a number of `departures` from it.

#if __CUDA_ARCH__ >= 900

DEVICE void open_barriers(u64* filled, u64* drained, u32 departures) {
    asm volatile("mbarrier.init.shared.b64 [%0], 2;" :: "r"(shared_address(filled)));
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(drained)), "r"(departures));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void await_barrier(const u64* barrier, u32 round) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                 :: "r"(shared_address(barrier)), "r"(round % 2) : "memory");
}

DEVICE void arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(barrier) : "memory");
}

DEVICE void expect_bytes(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

#endif
