//! What the allocator keeps. It is a program of its own, as it measures the whole process.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::hint::black_box;
use std::sync::Barrier;

const THREADS: usize = 8;
/// The KV of a few dozen tokens of a small model.
const SNAPSHOT_BYTES: usize = 700 << 10;

#[test]
fn short_snapshots_do_not_stay_in_the_arenas_of_threads() {
    actorlm_backends::return_large_blocks();
    // Threads that are alive together get an arena each.
    let together = Barrier::new(THREADS);
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                for _ in 0..3 {
                    drop(black_box(vec![1_u8; SNAPSHOT_BYTES]));
                    together.wait();
                }
            });
        }
    });
    // SAFETY: this only reads the allocator's counters, under its own locks.
    let kept = unsafe { libc::mallinfo2() }.fordblks;
    assert!(kept < THREADS * SNAPSHOT_BYTES / 2, "{kept} bytes are kept");
}
