//! Finds the session in which a request runs. One that a key names only saves work, and never changes an answer.

use axum::http::HeaderMap;

use crate::{Error, Fields, Runtime, Session, SessionOptions};

/// Which sessions a request may use.
#[derive(Default)]
pub(super) struct SessionChoice {
    /// Names a long-lived session.
    pub key: Option<Vec<u8>>,
    /// If that session is new, it begins as a fork of the one with this key.
    pub parent_key: Option<Vec<u8>>,
    pub salt: Option<String>,
}

/// The session of a key.
pub(super) struct Keyed {
    pub session: Session,
    pub is_new: bool,
}

/// A request that finds its key's session taken runs in a fresh one.
pub(super) fn unless_taken<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error::Busy | Error::Closed | Error::LabelTaken(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl SessionChoice {
    pub fn parse(fields: &mut Fields<'_>) -> Result<Self, String> {
        let key: Option<String> = fields.take("prompt_cache_key", "a string")?;
        Ok(Self {
            key: key.filter(|key| !key.is_empty()).map(String::into_bytes),
            parent_key: None,
            salt: fields.take("cache_salt", "a string")?,
        })
    }

    /// A key that a gateway or a client has put in a header goes before one in the body.
    pub fn take_key_from(&mut self, headers: &HeaderMap) {
        let value =
            |name: &str| Some(headers.get(name)?.as_bytes()).filter(|value| !value.is_empty());
        let of_claude_code = value("x-claude-code-session-id")
            .map(|session| [session, value("x-claude-code-agent-id").unwrap_or_default()].concat());
        let given = value("x-session-id").or(value("x-smg-routing-key"));
        self.key = given.map(Vec::from).or(of_claude_code).or(self.key.take());
    }

    /// The label of a key's session. It shows the key if that is printable and has no salt. No gRPC session id begins like any of the forms.
    pub fn label_of(&self, key: &[u8]) -> String {
        match (str::from_utf8(key), &self.salt) {
            (_, Some(salt)) => format!(
                "http+{}",
                blake3::keyed_hash(blake3::hash(salt.as_bytes()).as_bytes(), key)
            ),
            (Ok(key), None) if key.len() <= 200 && !key.contains(char::is_control) => {
                format!("http:{key}")
            }
            _ => format!("http#{}", blake3::hash(key)),
        }
    }

    fn options(&self) -> SessionOptions {
        self.salt
            .iter()
            .fold(SessionOptions::default(), SessionOptions::cache_salt)
    }

    /// A session for this request alone.
    pub async fn spawn(&self, runtime: &Runtime) -> Result<Session, Error> {
        runtime.spawn_with(self.options()).await
    }

    pub async fn keyed(&self, runtime: &Runtime) -> Result<Option<Keyed>, Error> {
        let Some(key) = &self.key else {
            return Ok(None);
        };
        let label = self.label_of(key);
        match runtime.session(&label).await {
            // A damaged session has been set aside and logged, and the request has all that is needed.
            Err(Error::UnknownSession(_) | Error::Storage { .. }) => {}
            found => {
                return unless_taken(found.map(|session| Keyed {
                    session,
                    is_new: false,
                }));
            }
        }
        let session = match self.fork_parent(runtime, &label).await {
            Some(fork) => Ok(fork),
            None => {
                runtime
                    .spawn_with(self.options().label(label).evictable(true))
                    .await
            }
        };
        unless_taken(session.map(|session| Keyed {
            session,
            is_new: true,
        }))
    }

    /// If the parent is gone or busy, a fresh session still finds its full pages in the prefix cache.
    async fn fork_parent(&self, runtime: &Runtime, label: &str) -> Option<Session> {
        let parent = runtime
            .session(self.label_of(self.parent_key.as_ref()?))
            .await;
        parent.ok()?.fork_evictable(label).await.ok()
    }
}
