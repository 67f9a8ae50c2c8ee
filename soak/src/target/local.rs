//! A runtime in this process.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use actorlm::serve::proto::actorlm::{Audit, Sampling, Stats, TenantInfo};
use actorlm::{Error, Reply, Runtime, RuntimeBuilder, Session, SessionOptions, SortBy};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::{AdminCall, Origin, Outage, Outcome, Prompt, Target, Token, name_suffix};
use crate::tenants::{Counts, OpenReply, Tenants};
use crate::{Failure, pictures};

/// One agent in so many has labelled sessions, each of whose operations waits for the disk.
const DURABLE_SHARE: usize = 8;

pub struct Local {
    builder: RuntimeBuilder,
    runtime: Mutex<Runtime>,
    /// The sessions without a label, which would close if their handles were dropped.
    sessions: Mutex<HashMap<String, Session>>,
    opened: AtomicU64,
    folder: TempDir,
    tenants: Arc<Tenants>,
    /// How often a runtime has been stopped.
    stops: Arc<Mutex<u64>>,
}

/// A reply that enters its own counts in the harness's account when it is dropped.
struct CountedReply {
    reply: Option<Reply>,
    generated: u64,
    has_ended: bool,
    has_failed: bool,
    open: OpenReply,
    stops: Arc<Mutex<u64>>,
    stops_before: u64,
}

impl CountedReply {
    async fn next(&mut self) -> Option<Outcome<Token>> {
        let piece = self.reply.as_mut()?.next().await;
        match &piece {
            Some(Ok(_)) => self.generated += 1,
            Some(Err(_)) => self.has_failed = true,
            None => self.has_ended = true,
        }
        Some(piece?.map(|piece| Token::from(&piece)).map_err(Into::into))
    }
}

impl Drop for CountedReply {
    fn drop(&mut self) {
        let stops = self.stops.lock();
        let Some(reply) = self.reply.take() else {
            return;
        };
        let counts = Counts {
            prompt: reply.prompt_tokens() as u64,
            cached: reply.cached_tokens() as u64,
            generated: self.generated,
        };
        drop(reply);
        // A runtime that has stopped can no longer store the count of a reply that is dropped.
        if self.has_ended || *stops == self.stops_before {
            let counts_for_nothing = self.has_failed || (self.generated == 0 && !self.has_ended);
            self.open.acknowledge(if counts_for_nothing {
                Counts::default()
            } else {
                counts
            });
        }
    }
}

async fn start_runtime(builder: &RuntimeBuilder, tenants: &Tenants) -> Result<Runtime, Error> {
    let runtime = builder.clone().start().await?;
    for (name, policy) in tenants.policies() {
        runtime.admin().set_tenant_policy(&name, policy).await?;
    }
    Ok(runtime)
}

fn mirror<T: serde::de::DeserializeOwned>(value: impl serde::Serialize) -> T {
    serde_json::from_value(serde_json::json!(value)).expect("the message mirrors the type")
}

impl Local {
    pub async fn start(builder: RuntimeBuilder, tenants: Arc<Tenants>) -> Result<Self, Failure> {
        let folder = tempfile::tempdir()?;
        let builder = builder.allow_faults(true).state_dir(folder.path());
        Ok(Self {
            runtime: start_runtime(&builder, &tenants).await?.into(),
            tenants,
            stops: Arc::default(),
            builder,
            sessions: Mutex::default(),
            opened: 0.into(),
            folder,
        })
    }

    fn runtime(&self) -> Runtime {
        self.runtime.lock().clone()
    }

    fn runtime_of(&self, name: &str) -> Result<Runtime, Error> {
        self.runtime().for_tenant(&self.tenants.name_of(name))
    }

    async fn session(&self, name: &str) -> Result<Session, Error> {
        let known = self.sessions.lock().get(name).cloned();
        match known {
            Some(session) => Ok(session),
            None => self.runtime_of(name)?.session(name).await,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

#[tonic::async_trait]
impl Target for Local {
    async fn open(&self, agent: usize, origin: Origin<'_>) -> Outcome<String> {
        let name = format!(
            "{}-{}",
            self.opened.fetch_add(1, Ordering::Relaxed),
            name_suffix(agent)
        );
        let runtime = self.runtime_of(&name)?;
        let session = match (origin, self.is_durable(agent)) {
            (Origin::Empty, true) => {
                runtime
                    .spawn_with(SessionOptions::default().label(&name))
                    .await
            }
            (Origin::Empty, false) => runtime.spawn().await,
            (Origin::Fork(parent), true) => self.session(parent).await?.fork_as(&name).await,
            (Origin::Fork(parent), false) => self.session(parent).await?.fork().await,
            (Origin::Snapshot(file), true) => runtime.load_as(self.path(file), &name).await,
            (Origin::Snapshot(file), false) => runtime.load(self.path(file)).await,
        }?;
        if session.label().is_none() {
            self.sessions.lock().insert(name.clone(), session);
        }
        Ok(name)
    }

    async fn close(&self, name: &str) -> Outcome<()> {
        let session = self.session(name).await?;
        self.sessions.lock().remove(name);
        Ok(session.close().await.map(drop)?)
    }

    async fn append(&self, session: &str, tokens: Vec<u32>) -> Outcome<()> {
        Ok(self
            .session(session)
            .await?
            .append(tokens)
            .await
            .map(drop)?)
    }

    async fn generate(
        &self,
        session: &str,
        prompt: Prompt,
        sampling: Sampling,
    ) -> Outcome<BoxStream<'static, Outcome<Token>>> {
        let stops_before = *self.stops.lock();
        let max_tokens = sampling.max_tokens;
        let handle = self.session(session).await?;
        let reply = match prompt {
            Prompt::Tokens(tokens) => handle.complete(tokens, sampling.try_into()?).await?,
            Prompt::Picture(image) => {
                handle
                    .chat(pictures::question(image), sampling.try_into()?)
                    .await?
            }
        };
        let counted = CountedReply {
            reply: Some(reply),
            generated: 0,
            has_ended: false,
            has_failed: false,
            open: self.tenants.open_reply(session, max_tokens),
            stops: self.stops.clone(),
            stops_before,
        };
        Ok(futures_util::stream::unfold(counted, async |mut counted| {
            Some((counted.next().await?, counted))
        })
        .boxed())
    }

    async fn rewind(&self, session: &str, len: usize) -> Outcome<()> {
        Ok(self.session(session).await?.rewind(len).await?)
    }

    async fn history(&self, name: &str) -> Outcome<Vec<u32>> {
        let history = self.session(name).await?.history().await;
        // A handle on a runtime that has been replaced would keep its memory from being freed.
        if history.is_err() {
            self.sessions.lock().remove(name);
        }
        Ok(history?)
    }

    async fn is_busy(&self, session: &str) -> Outcome<bool> {
        Ok(self.session(session).await?.info().await?.busy)
    }

    async fn save(&self, session: &str, name: &str) -> Outcome<()> {
        Ok(self.session(session).await?.save(self.path(name)).await?)
    }

    async fn delete_snapshot(&self, name: &str) -> Outcome<()> {
        let path = self.path(name);
        Ok(std::fs::remove_file(&path).map_err(|cause| Error::Storage {
            path,
            cause: cause.to_string(),
        })?)
    }

    async fn list(&self) -> Outcome<Vec<String>> {
        let labelled = self
            .runtime()
            .admin()
            .list(SortBy::Id)
            .await?
            .into_iter()
            .filter_map(|info| info.label);
        Ok(labelled
            .chain(self.sessions.lock().keys().cloned())
            .collect())
    }

    async fn admin_call(&self, admin_call: AdminCall<'_>) -> Outcome<()> {
        let admin = self.runtime().admin();
        let id = async |name: String| self.session(&name).await.map(|session| session.id());
        Ok(match admin_call {
            AdminCall::Panic(name) => admin.crash(id(name.into()).await?).await,
            AdminCall::Kill(name) => admin.restart(id(name.into()).await?).await,
            AdminCall::Park(name) => admin.park(id(name.into()).await?).await,
            AdminCall::Cancel(name) => admin.cancel(id(name.into()).await?).await,
            AdminCall::Pause(name) => admin.pause(id(name.into()).await?).await,
            AdminCall::Resume(name) => admin.resume(id(name.into()).await?).await,
            AdminCall::PauseAll => admin.pause_all().await,
            AdminCall::ResumeAll => admin.resume_all().await,
            AdminCall::SetDispatch(dispatch) => admin.set_dispatch(dispatch).await,
            AdminCall::Inject(fault) => admin.inject(fault).await,
        }?)
    }

    async fn stats(&self) -> Outcome<Stats> {
        Ok(mirror(self.runtime().admin().stats().await?))
    }

    async fn audit(&self) -> Outcome<Audit> {
        Ok(mirror(self.runtime().admin().audit().await?))
    }

    async fn tenants(&self) -> Outcome<Vec<TenantInfo>> {
        Ok(mirror(self.runtime().admin().tenants().await?))
    }

    async fn cause_outage(&self, _: Outage) -> Result<(), Failure> {
        self.stop().await;
        let next = start_runtime(&self.builder, &self.tenants).await?;
        *self.runtime.lock() = next;
        self.sessions.lock().clear();
        Ok(())
    }

    async fn stop(&self) {
        *self.stops.lock() += 1;
        self.runtime().shutdown().await;
    }

    fn outages(&self) -> &[Outage] {
        &[Outage::Terminated]
    }

    fn is_remote(&self) -> bool {
        false
    }

    fn is_durable(&self, agent: usize) -> bool {
        agent.is_multiple_of(DURABLE_SHARE)
    }

    fn snapshot_path(&self, name: &str) -> Option<PathBuf> {
        Some(self.path(name))
    }

    fn pid(&self) -> Option<u32> {
        Some(std::process::id())
    }
}
