//! Dropping a runtime gives back what it took. This counts the process's threads and memory, so it
//! has a process to itself.

#![cfg(target_os = "linux")]

use std::fs;
use std::time::{Duration, Instant};

use actorlm::{Device, Runtime, Sampling};

fn own_threads() -> usize {
    let name = |task: std::io::Result<fs::DirEntry>| {
        fs::read_to_string(task.ok()?.path().join("comm")).ok()
    };
    let names = fs::read_dir("/proc/self/task").unwrap().filter_map(name);
    names.filter(|name| name.starts_with("actorlm-")).count()
}

fn mapped_mib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmData:"))
        .unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

/// Starts a runtime, and drops it in the middle of a generation.
async fn use_and_drop(device: Device, kv_budget: Option<u64>) -> u64 {
    let builder = Runtime::builder("tests/fixtures/tiny-bf16")
        .device(device)
        .threads(2);
    let runtime = kv_budget
        .into_iter()
        .fold(builder, |builder, bytes| builder.kv_budget(bytes))
        .start()
        .await
        .unwrap();
    let budget = runtime.admin().stats().await.unwrap().kv_budget_bytes;
    let mut reply = runtime
        .spawn()
        .await
        .unwrap()
        .complete([5], Sampling::greedy())
        .await
        .unwrap();
    drop(runtime);
    reply.next().await.unwrap().unwrap();
    assert!(own_threads() > 0);
    drop(reply);

    let started = Instant::now();
    while own_threads() > 0 {
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "threads are left"
        );
        tokio::task::yield_now().await;
    }
    budget
}

#[tokio::test]
async fn a_dropped_runtime_frees_its_threads_and_memory() {
    let before = mapped_mib();
    for _ in 0..5 {
        use_and_drop(Device::Cpu, Some(512 << 20)).await;
    }
    assert!(mapped_mib() < before + 100);
}

#[tokio::test]
#[ignore = "needs an NVIDIA GPU and the cuda feature"]
async fn a_dropped_runtime_frees_the_gpu() {
    // The default budget follows the free memory, so it would shrink if anything were kept.
    let first = use_and_drop(Device::Cuda(0), None).await;
    for _ in 0..3 {
        assert!(use_and_drop(Device::Cuda(0), None).await + (16 << 20) > first);
    }
}
