//! Saves and loads sessions, as snapshots and from the state folder.

use std::path::Path;

use actorlm_actors::{Claim, Found, SessionInit};

use crate::runtime::blocking;
use crate::session::data::SessionData;
use crate::session::transaction::Transaction;
use crate::storage::snapshot::Snapshot;
use crate::{Error, Runtime, Session, SessionOptions};

impl Session {
    /// Writes the conversation, its tokens and the KV that the session has to a file, for
    /// [`Runtime::load`]. The file is replaced in one step, so a save that fails leaves the old one.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), actorlm::Error> {
    /// # let runtime = actorlm::Runtime::builder("tests/fixtures/tiny-bf16").start().await?;
    /// # let folder = tempfile::tempdir().unwrap();
    /// let session = runtime.spawn().await?;
    /// let path = folder.path().join("trip.session");
    /// session.append("We leave for Oslo on Monday.").await?;
    /// session.save(&path).await?;
    ///
    /// assert_eq!(runtime.load(&path).await?.history().await?, session.history().await?);
    /// # Ok(()) }
    /// ```
    pub async fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.write_snapshot(path.as_ref(), true).await
    }

    /// The same as [`save`](Self::save), for a small file whose KV is computed again on first use.
    pub async fn save_without_kv(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.write_snapshot(path.as_ref(), false).await
    }

    async fn write_snapshot(&self, path: &Path, with_kv: bool) -> Result<(), Error> {
        let claim = self.handle.claim()?;
        let permit = self.runtime.snapshots.clone().acquire_owned().await;
        let exported = if with_kv {
            claim.export().await
        } else {
            Ok(None)
        };
        let kv = match exported {
            // KV can be computed again, so a failed device must not keep the tokens from being saved.
            Err(Error::Model(_)) => None,
            exported => exported?,
        };
        let snapshot = Snapshot {
            conversation: self.data.conversation.lock().clone(),
            tokens: self.handle.history(),
            images: self.handle.images(),
            kv,
        };
        let path = path.to_owned();
        let runtime = self.runtime.clone();
        blocking(move || {
            let _permit = permit;
            snapshot.write(
                &path,
                runtime.destination().origin(),
                runtime.engine.kv_format(),
            )
        })
        .await
    }
}

impl Runtime {
    /// The tenant's open session with this label. One that is only in the state folder is read from there.
    pub async fn session(&self, label: impl Into<String>) -> Result<Session, Error> {
        let label = label.into();
        let mut loading = None;
        let handle = loop {
            let id = match self.engine.find(self.stored_name(&label)).await? {
                Found::Loaded(handle) => break handle,
                Found::Stored(id) => id,
            };
            let state = self
                .state
                .as_ref()
                .expect("only a state folder stores sessions");
            if loading.as_ref().is_none_or(|(locked, _)| *locked != id) {
                // Another caller may be loading it, so look again once that has ended.
                drop(loading.take());
                loading = Some((id, state.lock_for_loading(id).await));
                continue;
            }
            let stored = match state.read(id, self.stored_name(&label)).await? {
                Ok(stored) => stored,
                Err(damage) => {
                    let _ = self.admin().close(id).await;
                    return Err(damage);
                }
            };
            let conversation = stored.contents.conversation.clone();
            let tokens = stored.contents.tokens.clone();
            let images = stored.contents.images.clone();
            let reservation = self.reserve_session(&conversation, tokens.len()).await?;
            let cache_salt = conversation.cache_salt;
            let data = SessionData::new(conversation, reservation);
            data.stored.set(stored);
            break self
                .engine
                .load(id, tokens, images, cache_salt, data)
                .await?;
        };
        Ok(Session::new(self.clone(), handle))
    }

    /// The session with this label, or if there is none, a new one with `options`. Callers that ask at the same time get the same one.
    pub async fn session_or_spawn(
        &self,
        label: impl Into<String>,
        options: SessionOptions,
    ) -> Result<Session, Error> {
        let label = label.into();
        let runtime = self.for_options(&options)?;
        loop {
            match runtime.session(&label).await {
                Err(Error::UnknownSession(_)) => {}
                found => return found,
            }
            match self.spawn_with(options.clone().label(&label)).await {
                Err(Error::LabelTaken(_)) => {}
                spawned => return spawned,
            }
        }
    }

    /// Spawns a session from a file that [`Session::save`] wrote with the same model. KV from
    /// another build or kind of device is computed again on first use.
    pub async fn load(&self, path: impl AsRef<Path>) -> Result<Session, Error> {
        self.load_with(path.as_ref(), None, false).await
    }

    /// The same as [`load`](Self::load), with a label for the new session.
    pub async fn load_as(
        &self,
        path: impl AsRef<Path>,
        label: impl Into<String>,
    ) -> Result<Session, Error> {
        self.load_with(path.as_ref(), Some(label.into()), false)
            .await
    }

    /// The same as [`load`](Self::load) or [`load_as`](Self::load_as), also for a file of another model. Its messages are then rendered
    /// again. One that has raw tokens is refused unless the two models have the same tokenizer. The file is not changed.
    pub async fn load_migrating(
        &self,
        path: impl AsRef<Path>,
        label: Option<&str>,
    ) -> Result<Session, Error> {
        self.load_with(path.as_ref(), label.map(String::from), true)
            .await
    }

    async fn load_with(
        &self,
        path: &Path,
        label: Option<String>,
        migrates: bool,
    ) -> Result<Session, Error> {
        let permit = self.snapshots.clone().acquire_owned().await;
        let path = path.to_owned();
        let runtime = self.clone();
        let read = blocking(move || {
            Snapshot::read(&path, &runtime, migrates).map(|snapshot| (snapshot, permit))
        });
        let (snapshot, _permit) = read.await?;
        let Snapshot {
            conversation,
            tokens,
            images,
            kv,
        } = snapshot;
        let reservation = self.reserve_session(&conversation, tokens.len()).await?;
        let data = SessionData::new(conversation, reservation);
        let claim = self
            .engine
            .spawn(SessionInit {
                images,
                ..data.into_init(self, label, tokens)
            })
            .await?;
        if let Some(kv) = kv {
            claim.import(kv).await?;
        }
        self.establish(claim).await
    }

    /// Stores a new session if it is to be kept, and hands it out.
    pub(crate) async fn establish(&self, claim: Claim) -> Result<Session, Error> {
        let session = Session::new(self.clone(), claim.session().clone());
        // An evictable session is worth keeping only once it has a history.
        if !session.handle.is_evictable() {
            session.check_storage()?;
            let mut transaction = Transaction::new(session.clone(), claim.clone());
            transaction.commit(None, |_| ()).await?;
        }
        claim.establish();
        Ok(session)
    }
}
