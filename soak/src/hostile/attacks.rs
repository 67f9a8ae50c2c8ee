//! What a hostile client does, and which answers to that are right.

use std::time::Duration;

use actorlm::serve::proto::actorlm::{self as proto, sampling::Format};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use hyper::body::Bytes;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tonic::{Code, Status};

use super::client::{CHAT_ROUTE, Endpoints};
use super::{KEY_PREFIX, REFUSED, inputs};
use crate::Failure;

const LARGE_BYTES: usize = 8_000_000;
/// How long a client keeps a connection on which it is silent or does not read.
const LINGER: Duration = Duration::from_millis(500);
const SILENT_SOCKETS: usize = 150;
/// A costly request may be served, refused, or told to come back later.
const ANY_ANSWER: [u16; 3] = [200, 400, 429];

#[derive(Debug, Clone, Copy)]
pub enum Attack {
    ChainOfRefs,
    ExplodingSchema,
    SlowRegex,
    ExplodingGrammar,
    IrregularHistory,
    CacheKeys,
    RefusedKeys,
    LargeBodies,
    LongPrompts,
    CostlySampling,
    SilentSockets,
    UnreadReplies,
    LargeMessages,
    HeavyForks,
}

impl Attack {
    pub const ALL: [Self; 14] = [
        Self::ChainOfRefs,
        Self::ExplodingSchema,
        Self::SlowRegex,
        Self::ExplodingGrammar,
        Self::IrregularHistory,
        Self::CacheKeys,
        Self::RefusedKeys,
        Self::LargeBodies,
        Self::LongPrompts,
        Self::CostlySampling,
        Self::SilentSockets,
        Self::UnreadReplies,
        Self::LargeMessages,
        Self::HeavyForks,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::ChainOfRefs => "chain_of_refs",
            Self::ExplodingSchema => "exploding_schema",
            Self::SlowRegex => "slow_regex",
            Self::ExplodingGrammar => "exploding_grammar",
            Self::IrregularHistory => "irregular_history",
            Self::CacheKeys => "cache_keys",
            Self::RefusedKeys => "refused_keys",
            Self::LargeBodies => "large_bodies",
            Self::LongPrompts => "long_prompts",
            Self::CostlySampling => "costly_sampling",
            Self::SilentSockets => "silent_sockets",
            Self::UnreadReplies => "unread_replies",
            Self::LargeMessages => "large_messages",
            Self::HeavyForks => "heavy_forks",
        }
    }
}

pub struct Attacker<'a> {
    pub endpoints: &'a Endpoints,
    /// The server's longest history, in tokens.
    pub context: usize,
    pub random: fastrand::Rng,
}

fn is_refusal(status: &Status) -> bool {
    [Code::InvalidArgument, Code::ResourceExhausted].contains(&status.code())
}

/// `None` if the call was refused in good order.
fn unless_refused<T>(outcome: Result<T, Status>) -> Result<Option<T>, Status> {
    match outcome {
        Err(status) if is_refusal(&status) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Attacker<'_> {
    pub async fn perform(&mut self, attack: Attack) -> Result<(), Failure> {
        match attack {
            Attack::ChainOfRefs => {
                let len = self.random.usize(200..1100);
                self.send_schema(inputs::chain_of_refs(
                    len,
                    |next| json!({ "properties": { "a": next } }),
                ))
                .await
            }
            Attack::ExplodingSchema => {
                // A reference with a sibling is copied, so each level doubles the schema.
                let double = |mut next: Value| {
                    next["type"] = "object".into();
                    json!({ "properties": { "a": next, "b": next } })
                };
                let levels = self.random.usize(8..40);
                self.send_schema(inputs::chain_of_refs(levels, double))
                    .await
            }
            Attack::SlowRegex => self.slow_regex().await,
            Attack::ExplodingGrammar => {
                let grammar = inputs::doubling_grammar(self.random.usize(4..40));
                let body = inputs::chat(json!({ "guided_grammar": grammar, "min_tokens": 2 }));
                self.post_at_once(2, body.to_string(), &ANY_ANSWER).await
            }
            Attack::IrregularHistory => {
                let body = inputs::irregular_history(&mut self.random);
                self.post_at_once(1, body.to_string(), &[200, 429]).await
            }
            Attack::CacheKeys => {
                self.with_new_keys(inputs::chat(json!({ "max_tokens": 1 })), 200)
                    .await
            }
            Attack::RefusedKeys => {
                self.with_new_keys(inputs::chat_saying("9 ".repeat(self.context)), 400)
                    .await
            }
            Attack::LargeBodies => {
                // The smaller size has just under the most values that a request may have.
                let bytes = if self.random.bool() {
                    LARGE_BYTES
                } else {
                    500_000
                };
                let body = inputs::bulky_body(self.random.usize(..), bytes);
                self.post_at_once(8, body, &ANY_ANSWER).await
            }
            Attack::LongPrompts => {
                let bytes = if self.random.bool() {
                    3_800_000
                } else {
                    30 * self.context
                };
                let body = inputs::chat_saying("9 8 ".repeat(bytes.min(LARGE_BYTES) / 4));
                self.post_at_once(2, body.to_string(), &[400, 429]).await
            }
            Attack::CostlySampling => self.costly_sampling().await,
            Attack::SilentSockets => self.silent_sockets().await,
            Attack::UnreadReplies => self.unread_replies().await,
            Attack::LargeMessages => self.large_messages().await,
            Attack::HeavyForks => self.heavy_forks().await,
        }
    }

    async fn post_at_once(
        &self,
        count: usize,
        body: String,
        statuses: &[u16],
    ) -> Result<(), Failure> {
        let body = Bytes::from(body);
        let post = async |_| {
            self.endpoints
                .post_chat(body.clone())
                .await?
                .expect(statuses)
        };
        try_join_all((0..count).map(post)).await.map(drop)
    }

    /// As a response format, as a tool, or over gRPC.
    async fn send_schema(&mut self, schema: Value) -> Result<(), Failure> {
        let body = match self.random.u8(..3) {
            0 => inputs::chat_with_schema(schema),
            1 => inputs::chat(
                json!({ "tools": [inputs::tool(0, schema)], "tool_choice": "required" }),
            ),
            _ => {
                return self
                    .complete_over_grpc(Format::JsonSchema(schema.to_string()))
                    .await;
            }
        };
        self.post_at_once(1, body.to_string(), &ANY_ANSWER).await
    }

    async fn slow_regex(&mut self) -> Result<(), Failure> {
        // The shorter ones are just cheap enough to be compiled.
        let len = if self.random.bool() {
            15_000
        } else {
            self.random.usize(300..1400)
        };
        let regex = inputs::slow_regex(len);
        if self.random.u8(..3) == 0 {
            return self.complete_over_grpc(Format::Regex(regex)).await;
        }
        let body = inputs::chat(json!({ "response_format": { "type": "regex", "regex": regex } }));
        let timeout = Duration::from_millis(self.random.u64(..2000));
        let posted = self.post_at_once(2, body.to_string(), &ANY_ANSWER);
        tokio::time::timeout(timeout, posted)
            .await
            .unwrap_or(Ok(()))
    }

    async fn with_new_keys(&mut self, mut body: Value, status: u16) -> Result<(), Failure> {
        let infix = if status == 200 { "" } else { REFUSED };
        for _ in 0..16 {
            let key = format!("{KEY_PREFIX}{infix}{}", self.random.u64(..));
            body["prompt_cache_key"] = key.into();
            self.post_at_once(1, body.to_string(), &[status]).await?;
        }
        Ok(())
    }

    async fn costly_sampling(&mut self) -> Result<(), Failure> {
        let near_misses =
            Vec::from_iter((0..64).map(|index| format!("{}{index}", "a".repeat(1000))));
        let biases =
            serde_json::Map::from_iter((0..50_000).map(|token| (token.to_string(), 1.into())));
        let many_logprobs =
            json!({ "n": 16, "max_tokens": 16, "logprobs": true, "top_logprobs": 20 });
        let all_a = json!({ "type": "regex", "regex": "a+" });
        for (fields, status) in [
            (many_logprobs, 200),
            (
                json!({ "stop": near_misses, "response_format": all_a, "max_tokens": 32 }),
                200,
            ),
            (json!({ "logit_bias": biases, "n": 16 }), 400),
        ] {
            self.post_at_once(1, inputs::chat(fields).to_string(), &[status, 429])
                .await?;
        }
        Ok(())
    }

    async fn silent_sockets(&mut self) -> Result<(), Failure> {
        let Endpoints { http, grpc, .. } = self.endpoints;
        let address = if self.random.bool() { http } else { grpc };
        let mut sockets = Vec::new();
        for index in 0..SILENT_SOCKETS {
            let mut socket = TcpStream::connect(address).await?;
            let opening = [
                "",
                "POST / HTTP/1.1\r\nhost",
                "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            ][index % 3];
            // The server may have closed it already.
            let _ = socket.write_all(opening.as_bytes()).await;
            sockets.push(socket);
        }
        tokio::time::sleep(LINGER).await;
        Ok(())
    }

    /// Streams that are never read, and bodies that never end.
    async fn unread_replies(&mut self) -> Result<(), Failure> {
        let fields = json!({ "stream": true, "max_tokens": null, "ignore_eos": true, "logprobs": true, "top_logprobs": 20 });
        let body = inputs::chat(fields).to_string();
        let mut sockets = Vec::new();
        for length in [body.len(), body.len(), body.len() + 1, LARGE_BYTES] {
            let authorization = self.endpoints.authorization();
            let request = format!(
                "POST {CHAT_ROUTE} HTTP/1.1\r\nhost: x\r\nauthorization: {authorization}\r\ncontent-length: {length}\r\n\r\n{body}"
            );
            let mut socket = TcpStream::connect(&self.endpoints.http).await?;
            socket.write_all(request.as_bytes()).await?;
            sockets.push(socket);
        }
        tokio::time::sleep(LINGER).await;
        Ok(())
    }

    async fn complete_over_grpc(&self, format: Format) -> Result<(), Failure> {
        let mut sessions = self.endpoints.sessions()?;
        let session_id = sessions
            .create(proto::CreateRequest::default())
            .await?
            .into_inner()
            .session_id;
        let request = proto::CompleteRequest {
            session_id: session_id.clone(),
            input: Some(proto::Input {
                text: "Hello.".into(),
                token_ids: Vec::new(),
            }),
            sampling: Some(proto::Sampling {
                max_tokens: Some(2),
                format: Some(format),
                ..Default::default()
            }),
        };
        let outputs = async {
            sessions
                .complete(request)
                .await?
                .into_inner()
                .try_collect::<Vec<_>>()
                .await
        };
        unless_refused(outputs.await)?;
        self.close(vec![session_id]).await
    }

    async fn large_messages(&mut self) -> Result<(), Failure> {
        let mut sessions = self.endpoints.sessions()?;
        let text = "9 8 ".repeat(LARGE_BYTES / 4);
        let mut request = proto::CreateRequest::default();
        match self.random.u8(..4) {
            0 => drop(unless_refused(
                sessions.tokenize(proto::TokenizeRequest { text }).await,
            )?),
            1 => request.system = Some(text),
            2 => {
                request.template_arguments_json =
                    Some(format!("{{\"a\":{}}}", inputs::zeros(LARGE_BYTES)))
            }
            _ => request.tools = vec![proto::Tool::default(); LARGE_BYTES / 16],
        }
        let opened = unless_refused(sessions.create(request).await)?;
        self.close(Vec::from_iter(
            opened.map(|opened| opened.into_inner().session_id),
        ))
        .await
    }

    /// The largest conversation that is allowed, in many sessions.
    async fn heavy_forks(&mut self) -> Result<(), Failure> {
        let mut sessions = self.endpoints.sessions()?;
        let arguments = format!(
            "{{\"a\":{}}}",
            inputs::zeros((60 * self.context).min(500_000))
        );
        let request = proto::CreateRequest {
            template_arguments_json: Some(arguments),
            ..Default::default()
        };
        let Some(trunk) = unless_refused(sessions.create(request).await)? else {
            return Ok(());
        };
        let mut opened = vec![trunk.into_inner().session_id];
        for _ in 0..16 {
            let request = proto::ForkRequest {
                session_id: opened[0].clone(),
                client_label: String::new(),
            };
            opened.push(sessions.fork(request).await?.into_inner().session_id);
        }
        self.close(opened).await
    }

    async fn close(&self, sessions: Vec<String>) -> Result<(), Failure> {
        let mut admin = self.endpoints.admin()?;
        for session in sessions {
            admin.close(proto::Target { session }).await?;
        }
        Ok(())
    }
}
