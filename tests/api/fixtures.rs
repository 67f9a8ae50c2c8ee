//! Models, and the few moves that most tests make.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use actorlm::{
    Completion, Device, Input, Runtime, RuntimeBuilder, Sampling, Session, SessionOptions, Stats,
};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const TINY: &str = "tests/fixtures/tiny-bf16";

pub fn smollm2() -> String {
    std::env::var("ACTORLM_TEST_MODEL").unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into())
}

pub fn builder(model: impl AsRef<Path>, device: Device) -> RuntimeBuilder {
    Runtime::builder(model)
        .device(device)
        .kv_budget(512 << 20)
        .host_budget(512 << 20)
}

/// A runtime in which each session computes all of its own tokens.
pub async fn unshared(model: impl AsRef<Path>, device: Device) -> Runtime {
    builder(model, device)
        .prefix_sharing(false)
        .start()
        .await
        .unwrap()
}

pub async fn start(model: impl AsRef<Path>, device: Device) -> Runtime {
    builder(model, device).start().await.unwrap()
}

pub async fn tiny() -> Runtime {
    start(TINY, Device::Cpu).await
}

pub async fn labelled(runtime: &Runtime, label: &str) -> Session {
    let options = SessionOptions::default().label(label);
    runtime.spawn_with(options).await.unwrap()
}

/// A schema of `len` objects in `$defs`, each of which refers to the next.
pub fn chain_of_refs(len: usize) -> Value {
    let link = |index| json!({ "$ref": format!("#/$defs/d{index}") });
    let mut schema = link(0);
    for index in 0..len {
        schema["$defs"][format!("d{index}")] = json!({ "properties": { "a": link(index + 1) } });
    }
    schema["$defs"][format!("d{len}")] = json!({ "type": "null" });
    schema
}

/// The size of a load. wgpu's tests run on a software rasteriser, where a step takes up to 30 ms.
pub fn sized<T>(device: Device, usual: T, on_wgpu: T) -> T {
    if device == Device::Wgpu {
        on_wgpu
    } else {
        usual
    }
}

pub fn tokens(seed: u64, len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u32(4..333)).collect()
}

/// Exactly `count` greedy tokens.
pub fn greedy(count: usize) -> Sampling {
    Sampling::greedy().max_tokens(count).ignore_eos(true)
}

/// Goes on from a session's history.
pub async fn go_on(session: &Session, sampling: Sampling) -> Completion {
    session
        .generate(sampling)
        .await
        .unwrap()
        .finish()
        .await
        .unwrap()
}

/// Runs in a fresh session.
pub async fn complete(
    runtime: &Runtime,
    input: impl Into<Input>,
    sampling: Sampling,
) -> Completion {
    let session = runtime.spawn().await.unwrap();
    session
        .complete(input, sampling)
        .await
        .unwrap()
        .finish()
        .await
        .unwrap()
}

/// Runs each job in its own session, all at once.
pub async fn complete_all(
    runtime: &Runtime,
    jobs: impl IntoIterator<Item = (Input, Sampling)>,
) -> Vec<Completion> {
    let spawn = |(input, sampling)| {
        let runtime = runtime.clone();
        tokio::spawn(async move { complete(&runtime, input, sampling).await })
    };
    let mut completions = Vec::new();
    for task in jobs.into_iter().map(spawn).collect::<Vec<_>>() {
        completions.push(task.await.unwrap());
    }
    completions
}

pub async fn until(runtime: &Runtime, holds: impl Fn(&Stats) -> bool) -> Stats {
    let started = Instant::now();
    loop {
        let stats = runtime.admin().stats().await.unwrap();
        if holds(&stats) {
            return stats;
        }
        assert!(
            started.elapsed() < Duration::from_secs(120),
            "stuck at {stats:?}"
        );
        tokio::task::yield_now().await;
    }
}

pub async fn until_quiet(runtime: &Runtime) -> Stats {
    until(runtime, |s| {
        s.running + s.waiting + s.stalled + s.held + s.parking == 0
    })
    .await
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// A copy of a model's folder, to alter.
pub struct Altered(TempDir);

impl Altered {
    pub fn of(model: &str) -> Self {
        let copy = Self(tempfile::tempdir().unwrap());
        for entry in std::fs::read_dir(model).unwrap().map(Result::unwrap) {
            std::fs::copy(entry.path(), copy.0.path().join(entry.file_name())).unwrap();
        }
        copy
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Sets the fields of `changes` in a JSON file, and removes those that are null.
    pub fn set(self, name: &str, changes: Value) -> Self {
        let mut json = read_json(self.file(name));
        let fields = json.as_object_mut().unwrap();
        fields.extend(changes.as_object().unwrap().clone());
        fields.retain(|_, value| !value.is_null());
        std::fs::write(self.file(name), json.to_string()).unwrap();
        self
    }
}

impl AsRef<Path> for Altered {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}

/// The model must fail to start, with all of `words` in the error.
pub async fn assert_refused(model: impl AsRef<Path>, words: &[&str]) {
    let refusal = builder(&model, Device::Cpu)
        .start()
        .await
        .unwrap_err()
        .to_string();
    assert!(words.iter().all(|word| refusal.contains(word)), "{refusal}");
}
