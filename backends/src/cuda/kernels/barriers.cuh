// The mbarriers of a pipeline's stages, and the copies that signal them.
// A stage is `filled` by a number of `requests` and their bytes, and `drained` by a number of `departures` from it.

DEVICE void open_barriers(u64* filled, u64* drained, u32 departures, u32 requests = 2) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(filled)), "r"(requests));
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(drained)), "r"(departures));
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

DEVICE void await_barrier(const u64* barrier, u32 round) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                 :: "r"(shared_address(barrier)), "r"(round % 2) : "memory");
#else
    asm volatile("{ .reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p nanosleep.u32 20; @!p bra again; }"
                 :: "r"(shared_address(barrier)), "r"(round % 2) : "memory");
#endif
}

DEVICE void arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Makes one request for a whole warp. The barrier also waits for the copies that its lanes have started.
DEVICE void arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(barrier) : "memory");
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(barrier);
}

DEVICE void await_all_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// The rest needs sm_90.

// Whether this is the one lane of its warp that acts for it. The compiler knows that no other does, and keeps its values uniform.
DEVICE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

DEVICE void expect_bytes(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

DEVICE void request_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 :: "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}
