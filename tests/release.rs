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

/// The counts are the whole process's, so tests take turns.
static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[tokio::test]
async fn a_dropped_runtime_frees_its_threads_and_memory() {
    let _turn = TURN.lock().await;
    let before = mapped_mib();
    for _ in 0..5 {
        use_and_drop(Device::Cpu, Some(512 << 20)).await;
    }
    assert!(mapped_mib() < before + 100);
}

#[tokio::test]
#[cfg_attr(not(feature = "wgpu"), ignore = "needs the wgpu feature")]
async fn sessions_and_runtimes_leave_wgpu_memory_where_it_was() {
    let _turn = TURN.lock().await;
    let builder = Runtime::builder("tests/fixtures/tiny-bf16").device(Device::Wgpu);
    let runtime = builder
        .kv_budget(8 << 20)
        .host_budget(8 << 20)
        .start()
        .await
        .unwrap();
    let admin = runtime.admin();
    let mut taken = Vec::new();
    for index in 0..1010 {
        let session = runtime.spawn().await.unwrap();
        let reply = session.complete([4 + index % 300; 2], Sampling::greedy().max_tokens(1));
        reply.await.unwrap().finish().await.unwrap();
        admin.park(session.id()).await.unwrap();
        session.close().await.unwrap();
        if index == 9 || index == 1009 {
            taken.push(admin.audit().await.unwrap().driver_bytes.unwrap());
        }
    }
    assert_eq!(taken[0], taken[1]);

    let other = Runtime::builder("tests/fixtures/tiny-bf16").device(Device::Wgpu);
    let other = other.kv_budget(512 << 20).start().await.unwrap();
    assert!(admin.audit().await.unwrap().driver_bytes.unwrap() >= taken[0] + (500 << 20));
    other.shutdown().await;
    assert!(admin.audit().await.unwrap().driver_bytes.unwrap() <= taken[0] + (16 << 20));
    runtime.shutdown().await;
}

#[tokio::test]
#[ignore = "needs an NVIDIA GPU and the cuda feature"]
async fn a_dropped_runtime_frees_the_gpu() {
    let _turn = TURN.lock().await;
    // The default budget follows the free memory, so it would shrink if anything were kept.
    let first = use_and_drop(Device::Cuda(0), None).await;
    for _ in 0..3 {
        assert!(use_and_drop(Device::Cuda(0), None).await + (16 << 20) > first);
    }
}
