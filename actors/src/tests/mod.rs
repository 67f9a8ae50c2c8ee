//! The actors' promises, on a simulated device that is short of everything.

mod admin;
mod guided;
mod images;
mod memory;
mod random;
mod recurrent;
pub(crate) mod simulator;
mod supervision;
mod tenants;

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actorlm_backends::{Capacity, Dispatch, SampledToken, SamplingParams};

use crate::*;
use simulator::{Simulator, capacity, expected_digest, windows, with_sinks, with_state};

const PAGE_BYTES: u64 = 128;
const PATIENCE: Duration = Duration::from_secs(60);

fn settings() -> Settings {
    Settings {
        allow_faults: false,
        device_reason: String::new(),
        vision: Ok(images::tower()),
        dispatch: None,
        max_sessions: 1000,
        prefix_sharing: true,
        park_after: None,
        expire_after: None,
        parent: None,
        store: None,
        stored_sessions: Vec::new(),
        history_budget: MemoryBudget::new(0),
        tenants: Arc::default(),
    }
}

async fn start_with(settings: Settings, capacity: Capacity) -> Engine {
    start_drafting(settings, capacity, None).await
}

/// With `slips`, a second simulator drafts, and is wrong about once in so many tokens.
async fn start_drafting(settings: Settings, capacity: Capacity, slips: Option<u64>) -> Engine {
    let open = move || {
        let mut small = Simulator::new(capacity.clone());
        small.slips = slips;
        let drafting = if capacity.drafter.is_some() {
            Drafting::OnDevice {
                is_timed: false,
                fixed_length: None,
            }
        } else if slips.is_some() {
            Drafting::Model {
                backend: Box::new(small),
                is_timed: false,
            }
        } else {
            Drafting::Off
        };
        let target = Simulator::new(capacity);
        Ok((Box::new(target) as _, drafting))
    };
    Engine::start(settings, open).await.unwrap()
}

async fn start(pages: usize, host_pages: usize, streams: usize) -> Engine {
    start_with(settings(), capacity(pages, host_pages, streams)).await
}

fn init(engine: &Engine, history: &[u32]) -> SessionInit {
    let (tokens, images) = images::split(history);
    SessionInit {
        tenant: engine.tenants().get(DEFAULT_TENANT).unwrap(),
        cache_salt: Default::default(),
        label: None,
        is_evictable: false,
        tokens,
        images,
        policy: Policy::default(),
        attachment: Arc::new(()),
    }
}

fn generation(max_tokens: usize) -> Generation {
    Generation {
        params: SamplingParams::default(),
        logit_bias: vec![],
        max_tokens,
        min_tokens: 0,
        end_tokens: vec![],
        grammar: None,
    }
}

/// What these tests read of a token.
#[derive(Debug)]
struct Piece {
    token: u32,
    logits_digest: u64,
}

type Reader = crate::Reader<Piece>;

fn pieces() -> OutputProcessor<Piece> {
    Box::new(|_, sampled: SampledToken, finish_reason| {
        let item = Piece {
            token: sampled.chosen.token,
            logits_digest: sampled.logits_digest,
        };
        Ok(Output {
            item,
            finish_reason,
        })
    })
}

async fn next(reader: &mut Reader) -> Option<Result<Piece, Error>> {
    let piece = poll_fn(|context| reader.poll_next(context));
    tokio::time::timeout(PATIENCE, piece)
        .await
        .expect("the session is stuck")
}

/// A session, and the history that it should have.
struct Tracked {
    handle: SessionHandle,
    history: Vec<u32>,
    windows: &'static [actorlm_backends::AttentionWindow],
}

impl Tracked {
    async fn spawn(engine: &Engine) -> Self {
        Self::spawn_for(engine, DEFAULT_TENANT).await
    }

    async fn spawn_for(engine: &Engine, tenant: &str) -> Self {
        let init = SessionInit {
            tenant: engine.tenants().get_or_add(tenant).unwrap(),
            ..init(engine, &[])
        };
        Self {
            handle: engine.spawn(init).await.unwrap().establish(),
            history: Vec::new(),
            windows: windows(engine.kv_format()),
        }
    }

    async fn with(engine: &Engine, tokens: &[u32]) -> Self {
        let mut session = Self::spawn(engine).await;
        session
            .claim()
            .append(tokens.to_vec())
            .await
            .unwrap()
            .keep();
        session.history.extend(tokens);
        session
    }

    fn claim(&self) -> Claim {
        self.handle.claim().unwrap()
    }

    fn target(&self) -> Target {
        self.handle.id().into()
    }

    async fn info(&self) -> SessionInfo {
        self.handle.info().await.unwrap()
    }

    async fn fork(&self) -> Self {
        let handle = self
            .handle
            .fork(None, false, || Arc::new(()))
            .await
            .unwrap()
            .establish();
        Self {
            handle,
            history: self.history.clone(),
            windows: self.windows,
        }
    }

    async fn generate(&mut self, prompt: &[u32], max_tokens: usize) -> Reader {
        self.history.extend(prompt);
        self.claim()
            .generate(
                Prompt::Append(prompt.to_vec()),
                generation(max_tokens),
                pieces(),
            )
            .await
            .unwrap()
    }

    /// Reads up to `most` pieces, checking each against the history before it.
    async fn read(&mut self, reader: &mut Reader, most: usize) -> Result<(), Error> {
        for _ in 0..most {
            let Some(piece) = next(reader).await.transpose()? else {
                break;
            };
            assert_eq!(
                piece.logits_digest,
                expected_digest(self.windows, &self.history),
                "after {} tokens",
                self.history.len()
            );
            self.history.push(piece.token);
        }
        Ok(())
    }

    async fn run(&mut self, prompt: &[u32], max_tokens: usize) {
        let mut reader = self.generate(prompt, max_tokens).await;
        self.read(&mut reader, max_tokens).await.unwrap();
        self.assert_history();
    }

    fn assert_history(&self) {
        assert_eq!(
            (self.handle.history(), self.handle.images()),
            images::split(&self.history)
        );
    }

    /// Shortens the history that it should have, to where a tile begins if it would otherwise end in one.
    fn truncate(&mut self, len: usize) {
        self.history.truncate(len);
        while self.history.pop_if(|id| images::is_row(*id)).is_some() {}
    }
}

async fn until(engine: &Engine, holds: impl Fn(&Stats) -> bool) -> Stats {
    let started = Instant::now();
    loop {
        let stats = engine.admin(AdminMessage::Stats).await.unwrap();
        if holds(&stats) {
            return stats;
        }
        assert!(started.elapsed() < PATIENCE, "stuck at {stats:?}");
        tokio::task::yield_now().await;
    }
}

fn tickets(stats: &Stats) -> usize {
    stats.running + stats.waiting + stats.stalled + stats.held + stats.parking
}

async fn until_quiet(engine: &Engine) -> Stats {
    until(engine, |stats| tickets(stats) == 0).await
}

async fn until_empty(engine: &Engine) -> Stats {
    let is_empty = |s: &Stats| {
        tickets(s) + s.sessions + s.streams + s.parked == 0 && s.kv_bytes + s.host_bytes == 0
    };
    let stats = until(engine, is_empty).await;
    let nothing = Audit {
        driver_bytes: None,
        device_pages: 0,
        host_pages: 0,
        streams: 0,
        problems: vec![],
    };
    assert_eq!(engine.admin(AdminMessage::Audit).await.unwrap(), nothing);
    for tenant in engine.admin(AdminMessage::ListTenants).await.unwrap() {
        let held = tenant.kv_bytes
            + tenant.host_bytes
            + (tenant.sessions + tenant.running + tenant.waiting) as u64;
        assert_eq!(held, 0, "{tenant:?}");
    }
    stats
}

/// Sends an admin message that has no answer but its success.
async fn tell(engine: &Engine, message: impl FnOnce(ReplyTo<()>) -> AdminMessage) {
    engine.admin(message).await.unwrap();
}
