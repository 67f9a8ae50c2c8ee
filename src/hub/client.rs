//! Asks the Hugging Face Hub, or the mirror in `HF_ENDPOINT`, for one model's files over HTTP.

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use reqwest::{Client, Method, Response, StatusCode, Url, header, redirect};

use super::cache::{PartialBlob, hf_home, is_hash, variable};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// How long a connection may be silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` gives other seconds.
const DEFAULT_TIMEOUT_SECONDS: u64 = 30;
/// The most that is taken of a file whose length the server does not tell.
const MAX_UNSIZED_BYTES: u64 = 64 << 30;
/// The longest `Retry-After` that is waited out.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(30);
const MAX_LISTING_BYTES: usize = 8 << 20;
const MAX_REDIRECTS: usize = 10;
/// A request fails when this many attempts in a row have brought no new byte.
const MAX_ATTEMPTS: u32 = 4;
/// The pause before the second attempt. It doubles with each further one.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub(super) enum HubError {
    /// The hub also answers so for a model that does not exist.
    #[error("{0}")]
    Denied(String),
    #[error("the hub has no {0}")]
    NotFound(String),
    /// Another attempt may succeed.
    #[error("{0}")]
    Transient(String),
    #[error("{0}")]
    Other(String),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

impl From<reqwest::Error> for HubError {
    fn from(failure: reqwest::Error) -> Self {
        // The URL can hold a signature, and only the innermost cause says what went wrong.
        let failure = failure.without_url();
        let mut cause: &dyn Error = &failure;
        while let Some(inner) = cause.source() {
            cause = inner;
        }
        Self::Transient(cause.to_string())
    }
}

pub(super) struct RemoteFile {
    pub commit: String,
    /// The hash of its contents, which names its blob.
    pub etag: String,
    name: String,
    pub size: Option<u64>,
}

pub(super) struct HubClient {
    http: Client,
    base: Url,
    owner: String,
    name: String,
    token: Option<String>,
}

fn token() -> Option<String> {
    if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some() {
        return None;
    }
    let path = variable("HF_TOKEN_PATH").map_or_else(|| hf_home().join("token"), PathBuf::from);
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(path).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn header_text<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Waits before another attempt, or gives up with `failure`.
async fn pause_or_give_up(failure: HubError, failed_attempts: u32) -> Result<(), HubError> {
    if !matches!(failure, HubError::Transient(_)) || failed_attempts == MAX_ATTEMPTS {
        return Err(failure);
    }
    tokio::time::sleep(FIRST_RETRY_PAUSE * (1 << (failed_attempts - 1))).await;
    Ok(())
}

impl HubClient {
    pub fn from_environment(owner: &str, name: &str) -> Result<Self, HubError> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let base = Url::parse(&endpoint);
        let base = base
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let base = base.ok_or_else(|| HubError::Other("HF_ENDPOINT is not an HTTP URL".into()))?;
        let token = token();
        if token
            .as_ref()
            .is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            return Err(HubError::Other(
                "HF_TOKEN, or the saved token, has a space or a character that is not ASCII".into(),
            ));
        }
        let seconds =
            variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let timeout = Duration::from_secs(seconds.map_or(DEFAULT_TIMEOUT_SECONDS, u64::from));
        let http = Client::builder()
            .user_agent(concat!("actorlm/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(timeout)
            .read_timeout(timeout)
            .redirect(redirect::Policy::none())
            .build()?;
        Ok(Self {
            http,
            base,
            owner: owner.into(),
            name: name.into(),
            token,
        })
    }

    fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.base.clone();
        url.path_segments_mut()
            .expect("an HTTP URL has a path")
            .pop_if_empty()
            .extend(segments);
        url
    }

    fn file_url(&self, file: &str, revision: &str) -> Url {
        let mut parts = vec![&self.owner, &self.name, "resolve", revision];
        parts.extend(file.split('/'));
        self.url(&parts)
    }

    /// The names of the files in a commit.
    pub async fn list_files(&self, commit: &str) -> Result<Vec<String>, HubError> {
        #[derive(serde::Deserialize)]
        struct Listing {
            siblings: Vec<Sibling>,
        }
        #[derive(serde::Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = self.url(&["api", "models", &self.owner, &self.name, "revision", commit]);
        let mut response = self.send(Method::GET, url, "list of files", 0).await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_LISTING_BYTES {
                return Err(HubError::Other("the list of files is too long".into()));
            }
        }
        let listing: Listing =
            serde_json::from_slice(&body).map_err(|cause| HubError::Other(cause.to_string()))?;
        Ok(listing
            .siblings
            .into_iter()
            .map(|file| file.rfilename)
            .collect())
    }

    /// Finds which commit and which contents `file` has at `revision`.
    pub async fn find(&self, file: &str, revision: &str) -> Result<RemoteFile, HubError> {
        let mut failed_attempts = 0;
        let response = loop {
            match self
                .send(Method::HEAD, self.file_url(file, revision), file, 0)
                .await
            {
                Ok(response) => break response,
                Err(failure) => {
                    failed_attempts += 1;
                    pause_or_give_up(failure, failed_attempts).await?;
                }
            }
        };
        let etag =
            header_text(&response, "x-linked-etag").or_else(|| header_text(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        // A redirect's own length is not the file's.
        let own_length =
            header_text(&response, "content-length").filter(|_| response.status().is_success());
        let size = header_text(&response, "x-linked-size").or(own_length);
        let commit = header_text(&response, "x-repo-commit").filter(|commit| is_hash(commit));
        let (Some(commit), Some(etag)) = (commit, etag) else {
            return Err(HubError::Other(format!(
                "the answer for {file} has no valid commit and ETag"
            )));
        };
        // A mirror's ETag can be any text, so one that cannot name a file gets a name that can.
        let etag = match is_hash(etag) {
            true => etag.into(),
            false => format!("etag-{}", blake3::hash(etag.as_bytes())),
        };
        Ok(RemoteFile {
            commit: commit.into(),
            etag,
            name: file.into(),
            size: size
                .and_then(|size| size.parse().ok())
                .filter(|size| *size > 0),
        })
    }

    /// Fills `blob`, and resumes after a broken connection. `report` gets the bytes so far and in all.
    pub async fn download(
        &self,
        remote: &RemoteFile,
        blob: &mut PartialBlob,
        report: impl Fn(u64, u64),
    ) -> Result<(), HubError> {
        let mut furthest = blob.len();
        let mut failed_attempts = 0;
        while let Err(failure) = self.download_rest(remote, blob, &report).await {
            failed_attempts = if blob.len() > furthest {
                1
            } else {
                failed_attempts + 1
            };
            furthest = furthest.max(blob.len());
            pause_or_give_up(failure, failed_attempts).await?;
        }
        Ok(())
    }

    async fn download_rest(
        &self,
        remote: &RemoteFile,
        blob: &mut PartialBlob,
        report: impl Fn(u64, u64),
    ) -> Result<(), HubError> {
        if remote.size.is_none_or(|size| blob.len() >= size) {
            blob.clear().await?;
        }
        let name = &remote.name;
        let mut response = match self
            .send(
                Method::GET,
                self.file_url(name, &remote.commit),
                name,
                blob.len(),
            )
            .await
        {
            Err(HubError::NotFound(_)) => {
                Err(HubError::Transient(format!("{name} is listed but missing")))
            }
            sent => sent,
        }?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            blob.clear().await?;
        }
        let size = remote.size.or(response.content_length());
        while let Some(chunk) = response.chunk().await? {
            if blob.len() + chunk.len() as u64 > size.unwrap_or(MAX_UNSIZED_BYTES) {
                blob.clear().await?;
                return Err(HubError::Transient(format!("{name} is too long")));
            }
            blob.append(&chunk).await?;
            report(blob.len(), size.unwrap_or(blob.len()));
        }
        // A broken connection has failed above. What is wrong after a whole answer cannot be resumed.
        if size.is_some_and(|size| blob.len() != size) || !blob.matches(&remote.etag).await? {
            blob.clear().await?;
            return Err(HubError::Transient(format!(
                "{name} does not have the length and the hash that the hub gave"
            )));
        }
        Ok(())
    }

    /// Sends a request and follows its redirects. The token goes to the hub alone.
    ///
    /// The hub redirects a large file to other storage, and describes the file in that redirect, so a
    /// `HEAD` request stops there.
    async fn send(
        &self,
        method: Method,
        mut url: Url,
        file: &str,
        offset: u64,
    ) -> Result<Response, HubError> {
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(token) = &self.token
                && url.origin() == self.base.origin()
            {
                request = request.bearer_auth(token);
            }
            if offset > 0 {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            let response = request.send().await?;
            let status = response.status();
            let describes_file =
                method == Method::HEAD && header_text(&response, "x-linked-etag").is_some();
            let location =
                header_text(&response, "location").and_then(|location| url.join(location).ok());
            let explanation = header_text(&response, "x-error-message").unwrap_or_default();
            let answer = format!(
                "{} answered {status} for {file} {explanation:.200}",
                url.host_str().unwrap_or_default()
            );
            let answer = answer.trim_end().to_owned();
            match (status.as_u16(), location) {
                (200..=299, _) => return Ok(response),
                (300..=399, _) if describes_file => return Ok(response),
                (300..=399, Some(location)) => url = location,
                (401 | 403, _) => return Err(HubError::Denied(answer)),
                (404, _) => return Err(HubError::NotFound(file.into())),
                (408 | 429 | 500.., _) => {
                    let asked = header_text(&response, "retry-after")
                        .and_then(|seconds| seconds.parse().ok());
                    tokio::time::sleep(
                        Duration::from_secs(asked.unwrap_or(0)).min(MAX_RETRY_AFTER),
                    )
                    .await;
                    return Err(HubError::Transient(answer));
                }
                _ => return Err(HubError::Other(answer)),
            }
        }
        Err(HubError::Other(format!(
            "{file} has more than {MAX_REDIRECTS} redirects"
        )))
    }
}
